"""Reads a job's row as the request that the hooks would have seen, with what Slurm really set aside for it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection
from typing import NamedTuple, Optional

from esub.request import Placement, Request, Unreadable, Work
from esub.slurm.syntax.options import read_options
from jobcore.notation import MemoryBasis, Notation
from jobcore.resources import ABSENT, UNLIMITED, Amount, Resources
from jobcore.site.cluster import SlurmConfig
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


class Cluster(NamedTuple):
    """What is known of the cluster beyond its log."""

    config: Optional[SlurmConfig] = None
    nodes: Collection[tuple[int, int]] = ()  # the CPUs and MiB of each kind


class Typed(NamedTuple):
    """What a SubmitLine shows. It has lost its quotes, and lacks the script's own #SBATCH lines."""

    interactive: bool = False
    wrapped: Optional[str] = None
    arguments: str = ""  # of its script
    whole: Optional[str] = None  # why it holds whole nodes, or all their memory
    tasks: int = 1
    per_cpu: bool = False
    default_memory: bool = False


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
    counts = dict(_GPUS.findall(row.text("tres")))  # by type; the entry with no type is their total
    gpus = int(counts.pop("", 0)) or sum(map(int, counts.values()))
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
        keeps_request=keeps,
        gpu_types=tuple(counts),
    )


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
