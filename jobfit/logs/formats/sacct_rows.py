"""Reads a job's request from its row of sacct."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import NamedTuple, Optional

from esub.request import Placement, Request
from jobcore.resources import ABSENT, UNLIMITED, Amount, MemoryBasis, Notation, Resources, number
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.site.cluster import SlurmConfig
from jobfit.logs.formats.submit_line import WHOLE_MEMORY, Asks
from jobfit.logs.past_job import WHOLE_NODES, checked_mib
from jobfit.logs.tables.table import Row
from jobfit.logs.tables.values import CellFormat

NO_DEFAULT = "it names no memory, and Slurm has no default to lower"
_GPUS = re.compile(r"\bgres/gpu(?::([^=,]+))?=(\d{1,9})(?=,|$)")
_TRES = re.compile(r"(?:^|,)(cpu|mem|node)=([^,]+)")
_LARGEST_DEFAULT_MIB = 16 * 1024  # for a CPU. A job with more by default was given all its node's memory
_NAMING = {"job-name": "name", "partition": "queue", "account": "project", "qos": "qos", "chdir": "directory"}
# The columns that `read_request` reads.
KEYS = (
    *("queue", "project", "qos", "constraint", "wckey", "exclusive", "walltime", "minutes"),
    *("cpus", "asked_cpus", "hosts", "memory", "tres", "allocated", "gres", "allocated_gres"),
)


class Cluster(NamedTuple):
    """What is known of the cluster beyond its log."""

    config: Optional[SlurmConfig] = None
    nodes: Collection[tuple[int, int]] = ()  # the CPUs and MiB of each kind


class _Size(NamedTuple):
    """What a job held, over all its hosts."""

    cpus: int
    asked_cpus: int
    hosts: int
    mib: Optional[float]
    stated_mib: Optional[float]  # in ReqMem


def read_request(row: Row, typed: Asks, cluster: Cluster) -> Request:
    """Return the request in a job's row, without its work. Raises ValueError."""
    queues = tuple(filter(None, row.text("queue").split(",")))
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


def _lacks_memory(row: Row, typed: Asks, size: _Size, queues: tuple[str, ...], cluster: Cluster) -> bool:
    """Return whether the job names no memory, and Slurm has no default that the hooks would take for its request."""
    if not typed.default_memory:
        return not size.mib and bool(row.shown({"memory": "memory", "tres": "tres"}))
    defaults = [each for each in cluster.config.default_memory if each.partition in queues] if cluster.config else []
    if defaults:
        return not all(each.per_cpu or each.per_host for each in defaults)
    return not 0 < (size.mib or 0) <= _LARGEST_DEFAULT_MIB * size.cpus


def agrees(row: Row, option: str, value: str) -> Optional[bool]:
    """Return whether the job had this value of one of sbatch's options, or None if its row does not say."""
    try:
        if option in _NAMING and row.text(_NAMING[option]):
            return row.text(_NAMING[option]) in (value, *value.split(","))
        if option == "time" and (walltime_s := number(_walltime(row))):
            return 0 <= walltime_s - row.notation.seconds(value, "min") < 60
        if option == "nodes" and row.text("hosts") and value.isdecimal():
            return None if _size(row).hosts == int(value) else False
        if option == "mem" and (size := _size(row)).mib and (mib := row.notation.mib(value, "m")):
            return math.isclose(mib * size.hosts, size.mib, rel_tol=0.01)
    except ValueError:
        return False
    return None
