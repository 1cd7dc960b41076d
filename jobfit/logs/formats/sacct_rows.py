"""Reads a job's request from its row of sacct, and its peak from those of its steps, which Slurm measures apart."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, Optional

from esub.request import HAS_DEADLINE, IN_ADVANCE_RESERVATION, Placement, Request, Unreadable, Work
from esub.slurm.syntax.options import read_options
from jobcore.resources import ABSENT, UNLIMITED, Amount, MemoryBasis, Notation, Resources, number
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.site.cluster import SlurmConfig
from jobcore.units import ceil_div
from jobfit.logs.past_job import Row, checked_mib
from jobfit.logs.tables.values import CellFormat

WHOLE_NODES, WHOLE_MEMORY = "it asks for whole nodes", "it asks for all of its nodes' memory"
NO_DEFAULT = "it names no memory, and Slurm has no default to lower"
_GPUS = re.compile(r"\bgres/gpu(?::([^=,]+))?=(\d{1,9})(?=,|$)")
_TRES = re.compile(r"(?:^|,)(cpu|mem|node)=([^,]+)")
_WRAP = re.compile(r" --wrap[= ](.+)", re.S)
_EXCLUSIVE = re.compile(r" --exclusive(?:=exclusive)?(?!\S)")
_ALL_MEMORY = re.compile(r" --mem(?:-per-cpu)?[= ]0+[KMGTB]{0,2}(?!\S)", re.I)
_LARGEST_DEFAULT_MIB = 16 * 1024  # for a CPU. A job with more by default was given all its node's memory
_LONGEST_LINE = 4096

_TOTAL = re.compile(r"(?:^|,)mem=([^,]+)")
_STEP_CPUS = re.compile(r"(?:^|,)cpu=(\d{1,9})(?=,|$)")
BATCH, EXTERN = "batch", "extern"
_WHOLE_JOB = (BATCH, EXTERN, "interactive")


class Cluster(NamedTuple):
    """What is known of the cluster beyond its log."""

    config: Optional[SlurmConfig] = None
    nodes: Collection[tuple[int, int]] = ()  # the CPUs and MiB of each kind


_FIXED_ENDS = {"deadline": HAS_DEADLINE, "reservation": IN_ADVANCE_RESERVATION}


class Typed(NamedTuple):
    """What a SubmitLine shows. It has lost its quotes, and lacks the script's own #SBATCH lines."""

    interactive: bool = False
    wrapped: Optional[str] = None
    arguments: str = ""  # of its script
    whole: Optional[str] = None  # why it holds whole nodes, or all their memory
    tasks: int = 1
    per_cpu: bool = False
    default_memory: bool = False
    fixed_end: Optional[str] = None  # why no time could be added to it


class _Size(NamedTuple):
    """What a job held, over all its hosts."""

    cpus: int
    asked_cpus: int
    hosts: int
    mib: Optional[float]
    stated_mib: Optional[float]  # in ReqMem


@functools.lru_cache(maxsize=4096)
def read_submit_line(line: str) -> Typed:
    """Return what a job's SubmitLine shows of its request."""
    wrap = _WRAP.search(line)
    program, *words = line[: wrap.start() if wrap else _LONGEST_LINE].split() or [""]
    if program.rpartition("/")[2] in ("srun", "salloc"):
        return Typed(interactive=True)
    try:
        options, rest = read_options("sbatch", words)
    except Unreadable:
        options, rest = {}, []
    tasks = options.get("ntasks") or options.get("ntasks-per-node", "")
    all_memory = WHOLE_MEMORY if _ALL_MEMORY.search(line) else None
    return Typed(
        wrapped=wrap[1] if wrap else None,
        arguments="" if wrap else " ".join(rest[1:]),
        whole=WHOLE_NODES if _EXCLUSIVE.search(line) else all_memory,
        tasks=int(tasks) if tasks.isdecimal() and len(tasks) < 10 else 1,
        per_cpu="mem-per-cpu" in options,
        default_memory=bool(wrap) and " --mem" not in line,
        fixed_end=next((reason for name, reason in _FIXED_ENDS.items() if name in options), None),
    )


def read_request(row: Row, cluster: Cluster) -> Request:
    """Return the request in a job's row. Raises ValueError."""
    typed, queues = read_submit_line(row.text("line")), tuple(filter(None, row.text("queue").split(",")))
    size = _size(row)
    whole = typed.whole or _whole(row, size, cluster)
    keeps = whole or (WHOLE_MEMORY if size.stated_mib == 0 else None)
    if not keeps and _lacks_memory(row, typed, size, queues, cluster):
        keeps = NO_DEFAULT
    memory: Amount = UNLIMITED if keeps == WHOLE_MEMORY else ABSENT
    if size.mib:
        memory = math.ceil(size.mib)
    gpus, gpu_types = _gpus(row, size.hosts)
    wckey = row.text("wckey").lstrip("*")  # the star marks a default
    cpu_step = min(max(typed.tasks, 2 if size.cpus > size.asked_cpus else 1), size.cpus)  # 2 for a core's threads
    per_cpu = typed.per_cpu or row.text("memory").rstrip("?").endswith("c")
    return Request(
        scheduler="slurm",
        resources=Resources(size.cpus, memory, ABSENT, _walltime(row), size.hosts, gpus=gpus or ABSENT),
        work=Work(typed.wrapped, cwd=row.text("directory"), name=row.text("name")),
        notation=Notation(MemoryBasis("cpus" if per_cpu else "host"), cpu_step=cpu_step, gpus_each=gpus),
        placement=Placement(
            queues,
            qos=row.text("qos") or None,
            constraint=row.text("constraint") or None,
            exclusive=whole == WHOLE_NODES,
            options=(("wckey", wckey),) if wckey else (),
        ),
        project=row.text("project") or None,
        interactive=typed.interactive,
        keeps_request=keeps or typed.fixed_end,
        gpu_types=gpu_types,
    )


def _gpus(row: Row, hosts: int) -> tuple[int, tuple[str, ...]]:
    """Return the GPUs that the job held, and the types that it asked for. Before 20.11 Slurm had columns of GRES."""
    asked, held = (dict(_GPUS.findall(row.text(key))) for key in ("tres", "allocated"))
    counts = held or asked  # by type; the entry with no type is their total
    gpus = int(counts.get("", 0)) or sum(map(int, counts.values()))
    return gpus or gpus_in(row.text("allocated_gres")) or hosts * gpus_in(row.text("gres")), tuple(filter(None, asked))


def _size(row: Row) -> _Size:
    notation = row.notation
    asked, held = (dict(_TRES.findall(row.text(key))) for key in ("tres", "allocated"))
    asked_cpus = row.count("asked_cpus") or notation.count(asked.get("cpu", "0"))
    cpus = row.count("cpus") or notation.count(held.get("cpu", "0")) or asked_cpus or 1
    hosts = row.read("hosts", read_nodes) or read_nodes(held.get("node") or asked.get("node", "1")) or 1

    def total_mib(text: str) -> float:
        """Return the job's total. Before Slurm 21.08, a trailing n or c marks an amount for each node or CPU."""
        each = text.rstrip("?")
        parts = {"n": hosts, "c": cpus}.get(each[-1:].lower())
        return notation.mib(each[:-1] if parts else each, "m") * (parts or 1)

    stated = row.read("memory", total_mib)
    mib = checked_mib(total_mib(held["mem"]) if "mem" in held else stated or total_mib(asked.get("mem", "0")))
    return _Size(cpus, asked_cpus or cpus, hosts, mib, stated)


def read_nodes(text: str) -> int:
    """Read a number of nodes. sacct writes 2,048 as 2K."""
    return round(CellFormat().amount(text[:-1]) * 1024) if text[-1:] == "K" else CellFormat().count(text)


def _walltime(row: Row) -> Amount:
    if "UNLIMITED" in (row.text("walltime").upper(), row.text("minutes").upper()):
        return UNLIMITED
    if row.text("walltime")[:1].isdigit():
        return round(row.seconds("walltime", "min") or 0) or ABSENT
    return (60 * int(row.text("minutes")) if row.text("minutes").isdecimal() else 0) or ABSENT


def _whole(row: Row, size: _Size, cluster: Cluster) -> Optional[str]:
    """Return WHOLE_NODES or WHOLE_MEMORY if the job's size shows that its script asked for that.

    --exclusive shows as more CPUs than a core's second thread explains, and --mem=0 as the memory of a whole node.
    """
    cpus, asked_cpus, hosts, mib, _ = size
    by_threads = cpus <= asked_cpus + hosts or cpus == 2 * asked_cpus
    fills_nodes = cpus > asked_cpus and any(cpus == each * hosts for each, _ in cluster.nodes)
    if row.text("exclusive").upper() == "NODE" or fills_nodes or not by_threads:
        return WHOLE_NODES
    if mib and any(math.isclose(mib, each * hosts, abs_tol=8) for _, each in cluster.nodes):
        return WHOLE_MEMORY
    return None


def _lacks_memory(row: Row, typed: Typed, size: _Size, queues: tuple[str, ...], cluster: Cluster) -> bool:
    """Return whether the job names no memory, and Slurm has no default that the hooks would take for its request."""
    if not typed.default_memory:
        return not size.mib and bool(row.shown({"memory": "memory", "tres": "tres"}))
    defaults = [each for each in cluster.config.default_memory if each.partition in queues] if cluster.config else []
    if defaults:
        return not all(each.per_cpu or each.per_host for each in defaults)
    return not 0 < (size.mib or 0) <= _LARGEST_DEFAULT_MIB * size.cpus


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
    one_cpu = _step_cpus(row) == 1
    return step._replace(started=started, elapsed_s=elapsed_s, may_be_larger=not (counted or one_cpu))


def own_peak_mib(row: Row, request: Request) -> Optional[float]:
    """Return the peak that a job's own row gives, as where its steps have been folded into it."""
    if not (row.text("peak") or row.text("total")):
        return None
    return job_peak_mib([_with_peaks("", row, _hosts(request))], 0, request)


def _hosts(request: Request) -> int:
    return number(request.resources.hosts) or 1


def _step_cpus(row: Row) -> Optional[int]:
    held = _STEP_CPUS.search(row.text("allocated"))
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
    return Step(name, summed, host_mib, largest, (_step_cpus(row) or 0) // (stated or hosts) or None)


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
