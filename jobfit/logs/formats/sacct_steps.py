"""Works out a job's peak from those of its steps, which Slurm measures each on its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, Optional

from esub.request import Request
from jobcore.resources import number
from jobcore.units import ceil_div
from jobfit.logs.formats.sacct_requests import read_nodes
from jobfit.logs.past_job import Row, checked_mib

_TOTAL = re.compile(r"(?:^|,)mem=([^,]+)")
_CPUS = re.compile(r"(?:^|,)cpu=(\d{1,9})(?=,|$)")
BATCH, EXTERN = "batch", "extern"
_WHOLE_JOB = (BATCH, EXTERN, "interactive")


class Step(NamedTuple):
    """One step of a job."""

    name: str
    peak_mib: float  # over all its hosts
    host_mib: float = 0  # on the host where it held most
    task_mib: float = 0  # of its largest task
    host_cpus: Optional[int] = None  # the fewest that it had on a host
    started: Optional[float] = None
    elapsed_s: Optional[float] = None
    may_be_larger: bool = False  # it may have had more tasks than the one that is counted

    @property
    def is_launched(self) -> bool:
        """Return whether srun or a similar launcher started the step."""
        return self.name not in _WHOLE_JOB


def read_step(name: str, row: Row, request: Request) -> Step:
    """Read a step of the job with this request. Raises ValueError."""
    step = _with_peaks(name, row, _hosts(request))
    if not (step.is_launched and step.peak_mib):
        return step
    started, ended = row.time("start"), row.time("end")
    elapsed_s = row.seconds("elapsed")
    if started is None and ended is not None and elapsed_s is not None:
        started = ended - elapsed_s
    if started is not None and ended is not None and ended >= started:
        elapsed_s = ended - started
    counted = row.text("tasks") or _TOTAL.search(row.text("total"))
    one_cpu = _cpus(row) == 1
    return step._replace(started=started, elapsed_s=elapsed_s, may_be_larger=not (counted or one_cpu))


def own_peak_mib(row: Row, request: Request) -> Optional[float]:
    """Return the peak that a job's own row gives, as where its steps have been folded into it."""
    if not (row.text("peak") or row.text("total")):
        return None
    return job_peak_mib([_with_peaks("", row, _hosts(request))], 0, request)


def _hosts(request: Request) -> int:
    return number(request.resources.hosts) or 1


def _cpus(row: Row) -> Optional[int]:
    held = _CPUS.search(row.text("allocated"))
    return row.count("cpus") or row.count("asked_cpus") or (int(held[1]) if held else None)


def _with_peaks(name: str, row: Row, job_hosts: int) -> Step:
    """Read a row's peaks. MaxRSS is the largest task's, and stands for each task if the row has no total or mean."""
    largest, tasks = row.mib("peak", "b") or 0, row.count("tasks") or 1
    if total := _TOTAL.search(row.text("total")):
        summed = row.notation.mib(total[1], "b")
    else:
        mean = row.mib("mean_peak", "b") if tasks > 1 else None
        summed = tasks * (mean or largest)
    summed = checked_mib(max(summed, largest)) or 0
    if job_hosts == 1:
        return Step(name, summed, summed, largest)
    stated = row.read("hosts", read_nodes)
    if stated and total and not row.text("tasks"):
        tasks = stated
    hosts = min(stated or job_hosts, tasks)
    # The largest task shares its host with as many of the others as any host has.
    first = largest or summed / tasks
    host_mib = first + (summed - first) * (ceil_div(tasks, hosts) - 1) / max(tasks - 1, 1)
    return Step(name, summed, host_mib, largest, (_cpus(row) or 0) // (stated or hosts) or None)


def job_peak_mib(steps: Sequence[Step], job_s: float, request: Request) -> Optional[float]:
    """Return what the job needed to have reserved. Every host is reserved the same, so each counts as the fullest.

    The steps' peaks need not have coincided, so their sum alone never puts a job above its reservation.
    """
    hosts = _hosts(request)
    launched = [step for step in steps if step.is_launched and step.peak_mib]
    throughout = [step for step in steps if not step.is_launched]
    needed = sum(step.peak_mib for step in throughout) + _at_once(launched, job_s)
    known = max(step.peak_mib for step in steps)
    if hosts > 1:
        fullest = sum(step.host_mib for step in throughout) + _on_one_host(launched, job_s, request)
        needed = max(needed, hosts * fullest)
        if request.notation.reservation.per == "host":  # by the CPU, a host with more of them has more memory
            known = max(known, hosts * max(step.task_mib for step in steps))
    return checked_mib(max(min(needed, request.resources.memory_mib or needed), known))


def _on_one_host(launched: Sequence[Step], job_s: float, request: Request) -> float:
    """Return the most that these steps can have held on one host: all that ran together, as far as it has CPUs."""
    together = _at_once([step._replace(peak_mib=step.host_mib) for step in launched], job_s)
    if not launched or not all(step.host_cpus for step in launched):
        return together
    cpus = ceil_div(number(request.resources.cpus) or 1, _hosts(request))
    return min(together, max(step.host_mib * max(cpus / (step.host_cpus or 1), 1) for step in launched))


def _at_once(launched: Sequence[Step], job_s: float) -> float:
    timed = all(step.started is not None and step.elapsed_s is not None for step in launched)
    return _most_at_once(launched) if timed else _surely_at_once(launched, job_s)


def _most_at_once(steps: Sequence[Step]) -> float:
    """Return the most memory that steps with known times held together.

    Within one second, steps end first, then the steps that take no time run, and then the others start.
    """
    events = []
    for step in steps:
        start, mib = step.started or 0, step.peak_mib
        events += [(start, 2, mib), (start + step.elapsed_s, 0, -mib)] if step.elapsed_s else [(start, 1, mib)]
    most = held = 0.0
    for _, order, mib in sorted(events):
        most = max(most, held + mib)
        if order != 1:
            held += mib
    return most


def _surely_at_once(steps: Sequence[Step], job_s: float) -> float:
    """Return the memory of the steps that ran too long not to overlap, for a log with no start times."""
    most = held = idle_s = 0.0
    for step in sorted(steps, key=lambda step: -(step.elapsed_s or 0)):
        overlaps_all = idle_s < (step.elapsed_s or 0)
        most = max(most, step.peak_mib + held if overlaps_all else step.peak_mib)
        held, idle_s = held + step.peak_mib, idle_s + max(job_s - (step.elapsed_s or 0), 0)
    halfway = sum(step.peak_mib for step in steps if (step.elapsed_s or 0) > job_s / 2)
    return max(most, halfway)
