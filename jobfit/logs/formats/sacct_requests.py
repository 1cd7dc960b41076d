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
_LARGEST_DEFAULT_MIB = 16 * 1024  # for a CPU. A job with more than that by default was given its node's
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


@functools.lru_cache(maxsize=4096)
def read_submit_line(line: str) -> Typed:
    wrap = _WRAP.search(line)
    program, *words = line[: wrap.start() if wrap else _LONGEST_LINE].split() or [""]
    if program.rpartition("/")[2] in ("srun", "salloc"):
        return Typed(interactive=True)
    try:
        options, rest = read_options("sbatch", words)
    except Unreadable:
        options, rest = {}, []
    tasks = options.get("ntasks") or options.get("ntasks-per-node", "")
    return Typed(
        wrapped=wrap[1] if wrap else None,
        arguments="" if wrap else " ".join(rest[1:]),
        whole=WHOLE_NODES if _EXCLUSIVE.search(line) else WHOLE_MEMORY if _ALL_MEMORY.search(line) else None,
        tasks=int(tasks) if tasks.isdecimal() and len(tasks) < 10 else 1,
        per_cpu="mem-per-cpu" in options,
        default_memory=bool(wrap) and " --mem" not in line,
    )


def read_request(row: Row, notation: CellFormat, cluster: Cluster) -> Request:
    """Raises ValueError."""
    typed, queues = read_submit_line(row.text("line")), tuple(filter(None, row.text("queue").split(",")))
    asked, held = (dict(_TRES.findall(row.text(key))) for key in ("tres", "allocated"))
    asked_cpus = row.read("asked_cpus", notation.count) or notation.count(asked.get("cpu", "0"))
    cpus = row.read("cpus", notation.count) or notation.count(held.get("cpu", "0")) or asked_cpus or 1
    hosts = row.read("hosts", read_nodes) or read_nodes(held.get("node") or asked.get("node", "1")) or 1

    def total_mib(text: str) -> float:
        """The job's total. Before Slurm 21.08, a trailing n or c marks an amount for each node or CPU."""
        each = text.rstrip("?")
        parts = {"n": hosts, "c": cpus}.get(each[-1:].lower())
        return notation.mib(each[:-1] if parts else each, "m") * (parts or 1)

    stated = row.read("memory", total_mib)
    mib = checked_mib(total_mib(held["mem"]) if "mem" in held else stated or total_mib(asked.get("mem", "0")))
    whole = typed.whole or _whole(row, cpus, asked_cpus or cpus, hosts, mib, cluster)
    keeps = whole or (WHOLE_MEMORY if stated == 0 else None)
    if not keeps and (not _has_default(cluster, queues, mib, cpus) if typed.default_memory else _names_none(row, mib)):
        keeps = NO_DEFAULT
    counts = dict(_GPUS.findall(row.text("tres")))  # by type, and with none their total
    gpus = int(counts.pop("", 0)) or sum(map(int, counts.values()))
    wckey = row.text("wckey").lstrip("*")  # the star marks a default
    memory: Amount = math.ceil(mib) if mib else UNLIMITED if keeps == WHOLE_MEMORY else ABSENT
    threads = 2 if cpus > (asked_cpus or cpus) else 1
    per_cpu = typed.per_cpu or row.text("memory").rstrip("?").endswith("c")
    return Request(
        scheduler="slurm",
        resources=Resources(cpus, memory, ABSENT, _walltime(row, notation), hosts, gpus=gpus or ABSENT),
        work=Work(typed.wrapped, cwd=row.text("directory"), name=row.text("name")),
        notation=Notation(
            MemoryBasis("cpus" if per_cpu else "host"), cpu_step=min(max(typed.tasks, threads), cpus), gpus_each=gpus
        ),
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


def read_nodes(text: str) -> int:
    """Read a number of nodes. sacct writes 2,048 as 2K."""
    return round(CellFormat().amount(text[:-1]) * 1024) if text[-1:] == "K" else CellFormat().count(text)


def _walltime(row: Row, notation: CellFormat) -> Amount:
    if "UNLIMITED" in (row.text("walltime").upper(), row.text("minutes").upper()):
        return UNLIMITED
    if row.text("walltime")[:1].isdigit():
        return round(row.measure("walltime", notation.seconds, "min") or 0) or ABSENT
    return (60 * int(row.text("minutes")) if row.text("minutes").isdecimal() else 0) or ABSENT


def _whole(row: Row, cpus: int, asked_cpus: int, hosts: int, mib: Optional[float], cluster: Cluster) -> Optional[str]:
    """A script's --exclusive shows as more CPUs than a core's second thread explains, and its --mem=0 as a node's."""
    by_threads = cpus <= asked_cpus + hosts or cpus == 2 * asked_cpus
    fills_nodes = cpus > asked_cpus and any(cpus == each * hosts for each, _ in cluster.nodes)
    if row.text("exclusive").upper() == "NODE" or fills_nodes or not by_threads:
        return WHOLE_NODES
    return (
        WHOLE_MEMORY if mib and any(math.isclose(mib, each * hosts, abs_tol=8) for _, each in cluster.nodes) else None
    )


def _names_none(row: Row, mib: Optional[float]) -> bool:
    return not mib and bool(row.shown({"memory": "memory", "tres": "tres"}))


def _has_default(cluster: Cluster, queues: tuple[str, ...], mib: Optional[float], cpus: int) -> bool:
    """Whether Slurm has a default for the job's memory, which the hooks take for its request."""
    known = [each for each in cluster.config.default_memory if each.partition in queues] if cluster.config else []
    if known:
        return all(each.per_cpu or each.per_host for each in known)
    return 0 < (mib or 0) <= _LARGEST_DEFAULT_MIB * cpus
