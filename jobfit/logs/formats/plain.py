"""Reads a plain table of finished jobs, and Nextflow's traces."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Optional, TypeVar

from esub.request import Placement, Request, Work
from esub.signature import imported
from esub.signature.identify import Identity
from jobcache.learning.cpu_profile import Profile
from jobcore.notation import MemoryBasis, Notation
from jobcore.records import Ending
from jobcore.resources import ABSENT, Resources
from jobcore.schedulers.traits import LSF, SLURM
from jobcore.site.model import Site
from jobfit.logs.past_job import (
    UNFINISHED,
    Entry,
    PastJob,
    Row,
    Skipped,
    by_command,
    by_name,
    by_step,
    checked_mib,
    steady_profile,
    timing,
)
from jobfit.logs.tables.lines import Lines
from jobfit.logs.tables.table import Column, Header, Table
from jobfit.logs.tables.values import CellFormat

T = TypeVar("T")
NAMES = {
    "job": "jobid job id taskid",
    "user": "user username owner",
    "queue": "queue partition",
    "project": "project account",
    "kind": "signature process namestem kind tool",
    "command": "command cmd",
    "name": "name jobname",
    "directory": "workdir cwd directory",
    "cpus": "cpus ncpus cores tasks slots",
    "memory": "request requested reqmem memreq memrequest requestedmem requestedmemory reservation memory mem",
    "peak": "peak demand peakrss maxrss maxmem peakmem peakmemory maxmemory memused usedmem",
    "input": "input inputsize",
    "submit": "submit submitted submittime",
    "start": "start started starttime",
    "end": "end ended endtime finish finished finishtime complete",
    "elapsed": "elapsed runtime realtime duration",
    "cpu_time": "cputime totalcpu cpuused",
    "cpu_pct": "%cpu cpu% cpupercent",
    "status": "status state stat jobstatus jobstate",
    "exit": "exit exitcode exitstatus returncode rc",
    "reason": "term reason",
}
NEXTFLOW_NAMES = {
    **{name: name for name in ("hash", "process", "name", "status", "exit", "cpus", "memory", "queue", "duration")},
    **{"job": "taskid", "native": "nativeid", "peak": "peakrss", "elapsed": "realtime", "walltime": "time"},
    **{"submit": "submit", "start": "start", "end": "complete", "cpu_pct": "%cpu"},
}
_SHOWN = {key: key for key in ("queue", "project", "memory", "walltime")}
_UNFINISHED = frozenset("new submitted pending pend running run queued suspended".split())
_ENDINGS = {
    word: ending
    for words, ending in (
        ("completed complete done cached ok success succeeded successful finished", Ending.COMPLETED),
        ("failed fail failure exit exited error", Ending.FAILED),
        ("aborted cancelled canceled killed preempted node_fail", Ending.SIGNALLED),
        ("timeout term_runlimit", Ending.WALLTIME),
        ("oom out_of_memory term_memlimit", Ending.SCHEDULER_LIMIT),
    )
    for word in words.split()
}
_KILLED = "137"  # by SIGKILL, which nf-core too takes for a lack of memory


@functools.lru_cache(maxsize=4096)
def neutral_request(
    site: Site, cpus: int, mib: Optional[float], queue: str = "", project: str = "", walltime_s: Optional[float] = None
) -> Request:
    """For a log that names no scheduler."""
    traits = SLURM if site.slurm.constrain_ram else LSF
    return Request(
        traits.name,
        Resources(cpus, math.ceil(mib) if mib else ABSENT, ABSENT, math.ceil(walltime_s) if walltime_s else ABSENT),
        notation=Notation(limit=MemoryBasis() if traits.has_separate_limit else None),
        placement=Placement((queue,) if queue else ()),
        project=project or None,
    )


def with_status(lines: Lines, header: Header) -> tuple[Header, Optional[str]]:
    """The header with a column of outcomes that goes by another name, and what to tell the user."""
    if header.columns.keys() & {"status", "exit"} or not header.unused:
        return header, None
    rows = [header.split(line) for number, line in lines.head if number > header.line]
    used = {column.position for column in header.columns.values()}
    for at, title in enumerate(header.titles):
        words = [row[at].strip().lower().partition(" ")[0] for row in rows if at < len(row) and row[at].strip()]
        if at not in used and 2 * sum(word in _ENDINGS or word in _UNFINISHED for word in words) > len(words):
            columns = {**header.columns, "status": Column(title.strip(), at)}
            return replace(header, columns=columns), f'the column "{title.strip()[:40]}" is taken as the status'
    unused = ", ".join(header.unused[:8])
    return header, f"every job counts as completed, since no column is named status; not used: {unused}"


def read_plain(table: Table, site: Site) -> Iterator[Entry]:
    return _read(table, site, _plain_job)


def read_nextflow(table: Table, site: Site) -> Iterator[Entry]:
    return _read(table, site, _nextflow_job)


def _read(table: Table, site: Site, make: Callable[[Row, CellFormat, Site, int], PastJob]) -> Iterator[Entry]:
    for line, cells in table:
        if isinstance(cells, str):
            yield Skipped(line, cells)
        elif cells.get("status", "").lower() in _UNFINISHED:
            yield Skipped(line, UNFINISHED, bad=False)
        else:
            try:
                row = Row(cells, table.columns)
                yield make(row, table.notation, site, line)._replace(shows=row.shown(_SHOWN))
            except ValueError as error:
                yield Skipped(line, str(error))


def _ending(row: Row) -> Ending:
    status, code = row.text("status").lower().partition(" ")[0], row.text("exit")
    if status and status not in _ENDINGS:
        raise ValueError(f'"{status[:40]}" is not a status; write completed, failed, cancelled, timeout or oom')
    ending = _ENDINGS[status] if status else Ending.COMPLETED if code in ("", "0", "0:0") else Ending.FAILED
    if ending is not Ending.FAILED:
        return ending
    return Ending.SCHEDULER_LIMIT if code == _KILLED else _ENDINGS.get(row.text("reason").lower(), ending)


@functools.lru_cache(maxsize=4096)
def _by_kind(kind: str, directory: str) -> Identity:
    return Identity(imported.of_kind(kind, directory), "a named job", portable=imported.of_kind(kind) if kind else None)


def _cpu_profile(row: Row, notation: CellFormat, elapsed_s: float) -> Profile:
    """A use of 100% is one CPU."""
    percent = row.read("cpu_pct", lambda text: notation.amount(text.rstrip("% ")))
    if percent is not None:
        return ((percent / 100, elapsed_s),) if percent and elapsed_s else ()
    return steady_profile(row.measure("cpu_time", notation.seconds, "s"), elapsed_s)


def _plain_job(row: Row, notation: CellFormat, site: Site, line: int) -> PastJob:
    submitted, started, ended = (row.measure(key, notation.time, None) for key in ("submit", "start", "end"))
    times = timing(submitted, started, ended, row.measure("elapsed", notation.seconds, "s"))
    memory, peak, size = (checked_mib(row.measure(key, notation.mib, None)) for key in ("memory", "peak", "input"))
    request = neutral_request(
        site, row.read("cpus", notation.count) or 1, memory, row.text("queue"), row.text("project")
    )
    kind, name, directory = row.text("kind"), row.text("name"), row.text("directory")
    work = Work(row.text("command") or None, cwd=directory, name=name or kind)
    request = Request(**{**vars(request), "work": work})
    if work.text and not kind:
        identity, name = by_command(request), ""
    else:
        identity = by_name(name, directory) if name and not kind else _by_kind(kind, directory)
    if size:
        identity = Identity(**{**vars(identity), "input_mib": size})
    shown = " in ".join(filter(None, [kind or name, directory])) if kind or name else ""
    return PastJob(
        *(row.text("job") or f"line-{line}", row.text("user"), request, identity, _ending(row), peak, *times),
        name=shown,
        cpu_profile=_cpu_profile(row, notation, times[0]),
    )


_by_step = functools.lru_cache(maxsize=4096)(by_step)


def _if_readable(read: Callable[..., T], *arguments: object) -> Optional[T]:
    """For a value that a job can do without. Where two machines' clocks differ, Nextflow writes negative ones."""
    try:
        return read(*arguments)
    except ValueError:
        return None


def _nextflow_job(row: Row, notation: CellFormat, site: Site, line: int) -> PastJob:
    """Its `rchar` is known only after the run, and so is no input size."""
    submitted, started, ended = (row.measure(key, notation.time, None) for key in ("submit", "start", "end"))
    elapsed_s = row.measure("elapsed", notation.seconds, "ms")
    whole_s, walltime_s = (_if_readable(row.measure, key, notation.seconds, "ms") for key in ("duration", "walltime"))
    if ended is None and submitted is not None and whole_s is not None:
        ended = submitted + whole_s
    ending = _ending(row)
    if elapsed_s is None and ending is not Ending.COMPLETED and (started is None or ended is None):
        elapsed_s = 0.0
    process = row.text("process") or re.sub(r" ?\(.*", "", row.text("name"))
    if not process:
        raise ValueError("it names no process")
    memory, peak = (checked_mib(row.measure(key, notation.mib, "b")) for key in ("memory", "peak"))
    queue = row.read("queue", str) or ""
    request = neutral_request(site, row.read("cpus", notation.count) or 1, memory, queue, "", walltime_s)
    job_id = row.read("native", str) or row.text("hash") or row.text("job") or f"line-{line}"
    times = timing(submitted, started, ended, elapsed_s)
    return PastJob(
        *(job_id, "", request, _by_step(process), ending, peak, *times),
        name=process,
        cpu_profile=_if_readable(_cpu_profile, row, notation, times[0]) or (),
        log_id=row.text("job"),
    )
