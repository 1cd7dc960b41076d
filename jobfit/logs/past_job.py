"""Describes a finished job as read from a log, for `import` and `replay`, with helpers for the logs' readers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple, Optional, Union

from esub.request import Request, Unreadable, Work
from esub.signature.identify import Identity
from jobcache.learning.cpu_profile import Profile
from jobcore import codec
from jobcore.records import Ending
from jobfit.logs.tables.table import Row, Table

UNFINISHED, NEVER_RAN = "not finished", "never started"
CUT_SHORT, OTHER_RECORD = "the record is cut short", "another kind of record"
WHOLE_NODES = "it asks for whole nodes"
SEVERAL_HOSTS = "ran on several hosts, and the log does not say what each of them held"
_LARGEST_MIB, _LONGEST_S, _CLOCK_CHANGE_S = 1 << 30, 1 << 32, 3600
_NO_WORK = Work()


class PastJob(NamedTuple):
    """A finished job, as a log records it."""

    job_id: str
    user: str  # empty if the log does not say
    request: Request
    identity: Identity
    ending: Ending
    peak_mib: Optional[float]
    elapsed_s: float
    submitted: Optional[float]  # these three are None together
    started: Optional[float]
    ended: Optional[float]
    uid: Optional[int] = None
    name: str = ""  # shown for its signature. It may be the job's name, so it is never stored
    doubt: Optional[str] = None  # why its peak is too weak to learn from
    cpu_profile: Profile = ()  # on all its own CPUs. From a log it is one level, the mean
    log_id: str = ""  # where the log numbers its rows apart from the scheduler
    shows: frozenset[str] = frozenset()  # keys of `match` for which the log would have a value if the job had one
    arguments: str = ""  # of a script that is known only by its name. The hooks tell its jobs apart by them
    remarks: tuple[str, ...] = ()  # what the user should be warned of
    imported_as: str = ""  # the digest under which the hooks seek its imported runs, if that is not its identity's


class Skipped(NamedTuple):
    """A line of a log that gave no job, and why."""

    line: int
    cause: str
    bad: bool = True  # False for a valid line that has nothing to learn from


Entry = Union[PastJob, Skipped]


def read_rows(table: Table, read_row: Callable[[Row, int], Entry]) -> Iterator[Entry]:
    """Yield what `read_row` makes of each row and its line number, and a `Skipped` for each row that is bad."""
    for line, cells in table.rows():
        if isinstance(cells, str):
            yield Skipped(line, cells)
            continue
        try:
            yield read_row(table.row(cells), line)
        except (ValueError, Unreadable) as error:
            yield Skipped(line, str(error))


def timing(
    submitted: Optional[float], started: Optional[float], ended: Optional[float], elapsed_s: Optional[float]
) -> tuple[float, Optional[float], Optional[float], Optional[float]]:
    """Return the elapsed time, submission, start and end, each worked out from the others if it is missing."""
    if started is not None and ended is not None and 0 < started - ended <= _CLOCK_CHANGE_S:
        ended = _after_clock_change(started, ended, elapsed_s)
    if elapsed_s is None:
        if started is None or ended is None:
            raise ValueError("it has neither a run time nor a start and an end")
        elapsed_s = ended - started
    if started is None:
        started = submitted if ended is None else ended - elapsed_s
    if started is not None and ended is None:
        ended = started + elapsed_s
    if elapsed_s < 0 or (ended or 0) < (started or 0):
        raise ValueError("it ends before it starts")
    if elapsed_s > _LONGEST_S:
        raise ValueError("it ran for over a century; check the unit")
    return elapsed_s, started if submitted is None else submitted, started, ended


def _after_clock_change(started: float, ended: float, elapsed_s: Optional[float]) -> float:
    """Correct an end that lies before its start because the clocks were put back between the two."""
    if elapsed_s is not None and abs(started + elapsed_s - ended - _CLOCK_CHANGE_S) < 120:  # in whatever zone
        return ended + _CLOCK_CHANGE_S
    return datetime.fromtimestamp(ended).replace(fold=1).timestamp()


def checked_mib(mib: Optional[float]) -> Optional[float]:
    """Return a size, or None for 0, which logs write for "not measured". Raises ValueError over 1 PiB."""
    if mib and mib > _LARGEST_MIB:
        raise ValueError("it has a size of over 1 PiB; check the unit")
    return mib or None


def with_work(
    request: Request, text: Optional[str], cwd: str, name: str, environment: tuple[tuple[str, str], ...] = ()
) -> Request:
    """Return the request with what the job ran."""
    return codec.changed(request, work=codec.changed(_NO_WORK, text=text, cwd=cwd, name=name, environment=environment))


def with_gpus(request: Request, hosts: int, held: Optional[int] = None) -> Request:
    """Return an LSF job's request with the GPUs that it `held`, or else with those of each host on all its hosts."""
    if not held and request.notation.gpus_per_host:
        held = request.notation.gpus_each * max(hosts, request.notation.least_hosts)
    return codec.changed(request, resources=codec.changed(request.resources, gpus=held)) if held else request


def steady_profile(cpu_s: Optional[float], elapsed_s: float) -> Profile:
    """Return the CPU profile of a job of which only the CPU time is known. Logs write 0 or less for none."""
    return ((cpu_s / elapsed_s, elapsed_s),) if cpu_s and cpu_s > 0 and elapsed_s > 0 else ()
