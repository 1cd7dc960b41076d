"""Works out a job's peak from sacct's rows of its steps, which Slurm measures apart.

A step's peak is TRESUsageInTot, or else AveRSS x NTasks, or else MaxRSS x NTasks. `import` does not learn from a job
with a step whose number of tasks the log leaves open.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, Optional

from esub.request import Request
from jobcore.resources import number
from jobcore.units import ceil_div
from jobfit.logs.formats.sacct_order import BATCH, EXTERN
from jobfit.logs.formats.sacct_rows import read_nodes
from jobfit.logs.past_job import checked_mib
from jobfit.logs.tables.table import Cells, Table

_TOTAL = re.compile(r"(?:^|,)mem=([^,]+)")
_STEP_CPUS = re.compile(r"(?:^|,)cpu=(\d{1,9})(?=,|$)")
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


class StepReader:
    """Reads the rows of one table's steps."""

    def __init__(self, table: Table) -> None:
        notation, often = table.notation, functools.lru_cache(maxsize=4096)
        self._table, self._memory = table, table.getter("peak", "tasks", "total", "mean_peak")
        self._rest = table.getter("start", "end", "elapsed", "cpus", "asked_cpus", "allocated", "hosts")
        self._peak, self._mean = (table.reader(key, notation.mib, "b") for key in ("peak", "mean_peak"))
        self._start, self._end = (table.reader(key, notation.time) for key in ("start", "end"))
        self._elapsed = table.reader("elapsed", notation.seconds)
        self._tasks, self._cpus, self._asked_cpus = (
            often(table.reader(key, lambda text, _: notation.count(text))) for key in ("tasks", "cpus", "asked_cpus")
        )
        self._hosts = often(table.reader("hosts", lambda text, _: read_nodes(text)))

    def read(self, name: str, cells: Cells, job_hosts: int) -> Step:
        """Read a step of a job on so many hosts. Raises ValueError.

        MaxRSS is the largest task's, and stands for each task if the row has no total or mean.
        """
        peak, counted, totals, mean = self._memory(cells)
        largest, tasks = self._peak(peak) or 0, self._tasks(counted) or 1
        if total := totals and _TOTAL.search(totals):
            summed = max(self._table.notation.mib(total[1], "b"), largest)
        else:
            summed = max(tasks * (self._mean(mean) or largest), largest) if tasks > 1 else largest
        is_timed = summed and name not in _WHOLE_JOB
        if job_hosts == 1 and not is_timed:
            return Step._make((name, summed, summed, largest, None, None, None, False))  # faster than Step()
        start, end, elapsed, held_cpus, asked_cpus, allocated, listed_hosts = self._rest(cells)
        cpus = self._cpus(held_cpus) or self._asked_cpus(asked_cpus) or _cpus_in(allocated)
        host_mib, host_cpus = summed, None
        if job_hosts > 1:
            stated = self._hosts(listed_hosts)
            tasks = stated if stated and total and not counted else tasks
            hosts = min(stated or job_hosts, tasks)
            # The largest task shares its host with as many of the others as any host has.
            first = largest or summed / tasks
            host_mib = first + (summed - first) * (ceil_div(tasks, hosts) - 1) / max(tasks - 1, 1)
            host_cpus = cpus // (stated or hosts) or None
        started, elapsed_s = self._times(start, end, elapsed) if is_timed else (None, None)
        may_be_larger = bool(is_timed) and not (counted or total or cpus == 1)
        return Step(name, summed, host_mib, largest, host_cpus, started, elapsed_s, may_be_larger)

    def _times(self, start: str, end: str, elapsed: str) -> tuple[Optional[float], Optional[float]]:
        """Return a step's start and its length."""
        started, ended = self._start(start), self._end(end)
        if started is not None and ended is not None and ended >= started:
            return started, ended - started
        elapsed_s = self._elapsed(elapsed)
        if started is None and ended is not None and elapsed_s is not None:
            started = ended - elapsed_s
        return started, elapsed_s


def _cpus_in(tres: str) -> int:
    held = _STEP_CPUS.search(tres)
    return int(held[1]) if held else 0


def hosts_of(request: Request) -> int:
    return number(request.resources.hosts) or 1


def job_peak_mib(steps: Sequence[Step], job_s: float, request: Request) -> Optional[float]:
    """Return what the job needed to have reserved. Every host is reserved the same, so each counts as the fullest.

    The steps' peaks need not have coincided, so their sum alone never puts a job above its reservation.
    """
    hosts, launched = hosts_of(request), []
    throughout = on_one_host = known = 0.0
    for step in steps:
        name, peak_mib, host_mib = step.name, step.peak_mib, step.host_mib
        if peak_mib > known:
            known = peak_mib
        if name in _WHOLE_JOB:
            throughout, on_one_host = throughout + peak_mib, on_one_host + host_mib
        elif peak_mib:
            launched.append(step)
    needed = throughout + _at_once(launched, job_s) if launched else throughout
    if hosts > 1:
        fullest = on_one_host + _on_one_host(launched, job_s, request)
        needed = max(needed, hosts * fullest)
        if request.notation.reservation.per == "host":  # by the CPU, a host with more of them has more memory
            known = max(known, hosts * max(step.task_mib for step in steps))
    return checked_mib(max(min(needed, request.resources.memory_mib or needed), known))


def _on_one_host(launched: Sequence[Step], job_s: float, request: Request) -> float:
    """Return the most that these steps can have held on one host: all that ran together, as far as it has CPUs."""
    together = _at_once([step._replace(peak_mib=step.host_mib) for step in launched], job_s)
    if not launched or not all(step.host_cpus for step in launched):
        return together
    cpus = ceil_div(number(request.resources.cpus) or 1, hosts_of(request))
    return min(together, max(step.host_mib * max(cpus / (step.host_cpus or 1), 1) for step in launched))


def _at_once(launched: Sequence[Step], job_s: float) -> float:
    if len(launched) < 2:
        return launched[0].peak_mib if launched else 0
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
