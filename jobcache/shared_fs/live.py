"""What runs now: `live/` on the shared filesystem, as JSON. Everything here blocks while that hangs.

    nodes/HOST       a sidecar's latest report. The first line has the format's version, the Node and its Jobs, each as
                     a list of its fields, since `top` reads every job of a cluster. Then each job has a line of Curves
    idle/SCHEDULER   what the steward has done about idle jobs

A later release may add fields at the end of those lists.
"""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Optional

from jobcore import codec
from jobcore.files import finished_files, make_directory, read_replaceable, write_atomic
from jobcore.records import Curve
from jobcore.site.paths import Places

VERSION = 1
RUNNING, HELD, FROZEN = "running", "held", "frozen"
KEPT_S = 7 * 86400  # after which a silent node is taken to be gone, and a note is dropped
_MISSED_REPORTS = 3  # after which a node is silent
_READERS, _FILES_A_TURN = 16, 32  # each file costs NFS a few round trips
log = logging.getLogger(__name__)


class Node(NamedTuple):
    """A node at its latest report. Memory is in MiB."""

    host: str
    interval_s: float  # the longest until its next report
    cpus: int
    used_cpus: float
    memory_mib: int
    used_mib: int
    is_full: bool
    is_closed: bool
    heard_s: float = 0.0  # the age of the report, by its file, so that a node's own clock does not matter

    @property
    def is_silent(self) -> bool:
        return self.heard_s > _MISSED_REPORTS * self.interval_s


class Job(NamedTuple):
    """A running job, or in a report its part on one host. None is for a figure that is not known."""

    id: str  # the same on each of its hosts
    job_id: str  # as the scheduler lists it
    uid: int
    scheduler: str
    decision_id: Optional[str]
    started: float
    hosts: str  # with commas between them
    expected_hosts: int
    state: str
    elapsed_s: float
    held_s: float
    credited_s: float
    asked_cpus: int
    reserved_cpus: int
    used_cpus: Optional[float]
    asked_mib: Optional[int]
    reserved_mib: Optional[int]
    used_mib: Optional[int]
    demand_mib: Optional[int]
    gpus: int
    gpu_util_pct: Optional[float]
    gpu_mem_mib: Optional[int]
    cpu_idle_s: Optional[float]  # in which its GPUs did nothing either
    gpu_idle_s: Optional[float]
    heard_s: float = 0.0
    is_silent: bool = False


@dataclass(frozen=True)
class Curves:
    """A job's use on one host so far, as in a run."""

    id: str
    timeline: Curve = ()
    cpu_timeline: Curve = ()
    gpu_timeline: Curve = ()


MAILING, MAILED, CANCELLED = "mailing", "mailed", "cancelled"


@dataclass(frozen=True)
class IdleNote:
    """The latest step that the steward has taken on an idle job, or in shadow mode would have taken."""

    id: str  # of the Job
    job_id: str
    uid: int
    decision_id: str
    rule: str
    of: str
    step: str
    time: float
    enforced: bool
    cancel_after_s: Optional[float] = None  # None under a rule that only mails

    @property
    def what(self) -> str:
        return "GPUs" if self.of == "gpus" else "CPUs"

    @property
    def word(self) -> str:
        """The step in a word or three."""
        done = "warned" if self.step == MAILED and self.cancel_after_s else self.step
        return done if self.enforced else f"would be {done}"

    def __str__(self) -> str:
        was = "was" if self.enforced else "would have been"
        done = f"it {was} cancelled" if self.step == CANCELLED else f"its owner {was} mailed"
        if self.step == MAILING:
            done = "a mail to its owner was begun"
        return f'{done}, by rule "{self.rule}", since its {self.what} were idle'


@dataclass(frozen=True)
class _Notes:
    jobfit_live: int
    notes: tuple[IdleNote, ...] = ()


class Cluster(NamedTuple):
    """The nodes' latest reports, with each job's parts put together."""

    nodes: list[Node]
    jobs: list[Job]


def write_report(places: Places, node: Node, jobs: Sequence[Job], curves: Iterable[Curves]) -> None:
    lines = [codec.dumps([VERSION, node, jobs]), *map(codec.dumps, curves), ""]
    write_atomic(make_directory(places.live / "nodes") / node.host, "\n".join(lines).encode(), sync=False)


def read_cluster(places: Places) -> Cluster:
    """Read every node's report. One that is damaged, or in a later format, is left out with a warning."""
    paths = finished_files(places.live / "nodes")
    turns = (paths[at : at + _FILES_A_TURN] for at in range(0, len(paths), _FILES_A_TURN))
    with ThreadPoolExecutor(_READERS) as readers:
        found = [each for turn in readers.map(lambda turn: list(_first_lines(turn)), turns) for each in turn]
    nodes, parts = [], []
    for path, heard_s, line in found:
        try:
            node, jobs = _parse(line, heard_s)
        except (ValueError, TypeError) as error:
            log.warning("%s is left out: %s", path, error)
        else:
            nodes.append(node)
            parts += jobs
    return Cluster(nodes, _joined(parts))


def _first_lines(paths: Iterable[Path]) -> Iterator[tuple[Path, float, bytes]]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            line = read_replaceable(path).partition(b"\n")[0]
            if (age_s := time.time() - path.stat().st_mtime) < KEPT_S:
                yield path, round(max(age_s, 0.0), 1), line


def _parse(line: bytes, heard_s: float) -> tuple[Node, list[Job]]:
    version, fields, rows = json.loads(line)
    if version > VERSION:
        raise ValueError("a later jobfit wrote it; upgrade this machine")
    node = Node._make([*fields[: len(Node._fields) - 1], heard_s])
    age, reported = [heard_s, node.is_silent], len(Job._fields) - 2
    jobs = [Job._make(row[:reported] + age) for row in rows]
    if node.is_silent:  # nothing is known of what its jobs do now
        jobs = [job._replace(cpu_idle_s=None, gpu_idle_s=None) for job in jobs]
    return node, jobs


def _joined(parts: Iterable[Job]) -> list[Job]:
    alone, spread = [], dict[tuple[int, str], list[Job]]()
    for part in parts:
        if part.expected_hosts > 1:
            spread.setdefault((part.uid, part.id), []).append(part)
        else:
            alone.append(part)
    return alone + list(map(_whole, spread.values()))


def _whole(parts: Sequence[Job]) -> Job:
    """Add up a job's parts. It is idle only if each of its hosts has reported that."""

    def total(field: str, among: Sequence[Job] = parts) -> Any:
        values = [getattr(part, field) for part in among]
        return round(sum(values), 2) if values and None not in values else None

    def idle_s(values: Sequence[Optional[float]]) -> Optional[float]:
        is_known = values and None not in values and len(parts) >= first.expected_hosts
        return min(value or 0.0 for value in values) if is_known else None

    first, with_gpus = min(parts, key=lambda part: part.started), [part for part in parts if part.gpus]
    sums = ("asked_cpus", "reserved_cpus", "used_cpus", "asked_mib", "reserved_mib", "used_mib", "demand_mib", "gpus")
    busy_pct = sum(part.gpus * (part.gpu_util_pct or 0) for part in with_gpus)
    return first._replace(
        **{field: total(field) for field in sums},
        hosts=",".join(part.hosts for part in parts),
        state=next((part.state for part in parts if part.state != RUNNING), RUNNING),
        gpu_util_pct=None if total("gpu_util_pct", with_gpus) is None else round(busy_pct / total("gpus"), 1),
        gpu_mem_mib=total("gpu_mem_mib", with_gpus),
        cpu_idle_s=idle_s([part.cpu_idle_s for part in parts]),
        gpu_idle_s=idle_s([part.gpu_idle_s for part in with_gpus]),
        heard_s=max(part.heard_s for part in parts),
        is_silent=any(part.is_silent for part in parts),
    )


def read_curves(places: Places, job: Job) -> Curves:
    """Return a job's use so far on the first of its hosts."""
    with contextlib.suppress(OSError, ValueError):
        lines = read_replaceable(places.live / "nodes" / job.hosts.partition(",")[0]).splitlines()[1:]
        return next((each for line in lines if (each := codec.loads(Curves, line)).id == job.id), Curves(job.id))
    return Curves(job.id)


def write_notes(places: Places, scheduler: str, notes: Iterable[IdleNote]) -> None:
    text = codec.dumps(_Notes(VERSION, tuple(notes)))
    write_atomic(make_directory(places.live / "idle") / scheduler, text.encode())


def read_notes(places: Places, scheduler: Optional[str] = None) -> list[IdleNote]:
    """Return the notes of one scheduler's steward, or of all. A damaged file counts as empty."""
    notes: list[IdleNote] = []
    for path in finished_files(places.live / "idle"):
        try:
            if scheduler in (None, path.name):
                notes += codec.loads(_Notes, read_replaceable(path)).notes
        except (FileNotFoundError, ValueError) as error:
            log.warning("%s is left out: %s", path, error)
    return notes
