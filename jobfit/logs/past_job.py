"""Describes a finished job as read from a log, for `import` and `replay`, with helpers for the logs' readers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple, Optional, TypeVar, Union

from esub.request import Request, Unreadable
from esub.signature import digests, engines, imported
from esub.signature.findings import PILOT
from esub.signature.identify import Identity, plain_label, variant_of
from jobcache.learning.cpu_profile import Profile
from jobcore import codec
from jobcore.records import Ending
from jobfit.logs.tables.table import Column, Table
from jobfit.logs.tables.values import CellFormat, is_missing

T = TypeVar("T")
UNFINISHED, NEVER_RAN = "not finished", "never started"
CUT_SHORT, OTHER_RECORD = "the record is cut short", "another kind of record"
WHOLE_NODES = "it asks for whole nodes"
SEVERAL_HOSTS = "ran on several hosts, and the log does not say what each of them held"
_LARGEST_MIB, _LONGEST_S, _CLOCK_CHANGE_S = 1 << 30, 1 << 32, 3600
_USUAL = CellFormat()
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)  # a workflow's run gives it to all its jobs
# The names that portals and pilots give their jobs. The hooks would find the server or the worker in the script.
_SESSION = re.compile(
    r"jupyter|rstudio|rserver|code[-_]?server|vscode|(?<![a-z])(?:vnc|ood|tunnel|desktop|salloc|parsl)(?![a-z])|interactive"
    r"|sys/dashboard|ondemand|dask[-_ ]?worker|ipengine|glidein|^hq-",
    re.I,
)


class PastJob(NamedTuple):
    """A finished job, as a log records it."""

    job_id: str
    user: str  # empty if the log does not say
    request: Request
    identity: Identity  # its digest is that of its imported runs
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


class Skipped(NamedTuple):
    """A line of a log that gave no job, and why."""

    line: int
    cause: str
    bad: bool = True  # False for a valid line that has nothing to learn from


Entry = Union[PastJob, Skipped]


class Row:
    """One row of a table. An error in reading a cell names its column."""

    def __init__(self, cells: Mapping[str, str], columns: Mapping[str, Column], notation: CellFormat = _USUAL) -> None:
        self._cells, self._columns, self.notation = cells, columns, notation

    def text(self, key: str) -> str:
        return self._cells.get(key, "")

    def shown(self, keys: Mapping[str, str]) -> frozenset[str]:
        """Return a PastJob's `shows`: the keys of `match` whose column, as `keys` gives it, is in the table."""
        return frozenset([key for key, column in keys.items() if column in self._columns])

    def read(self, key: str, reader: Callable[[str], T]) -> Optional[T]:
        """Parse a cell with `reader`. Return None if the cell is absent, empty or marked as missing."""
        text = self._cells.get(key)
        if not text or is_missing(text):
            return None
        try:
            return reader(text)
        except ValueError as error:
            raise ValueError(f"{self._columns[key].title}: {error}") from None

    def measure(self, key: str, reader: Callable[[str, Optional[str]], T], unit: Optional[str]) -> Optional[T]:
        """Parse a cell that has a unit: its own, or else that in the column's name, or else `unit`."""
        if key not in self._cells:
            return None
        return self.read(key, lambda text: reader(text, self._columns[key].unit or unit))

    def count(self, key: str) -> Optional[int]:
        return self.read(key, self.notation.count)

    def mib(self, key: str, unit: Optional[str]) -> Optional[float]:
        return self.measure(key, self.notation.mib, unit)

    def seconds(self, key: str, unit: str = "s") -> Optional[float]:
        return self.measure(key, self.notation.seconds, unit)

    def time(self, key: str) -> Optional[float]:
        return self.measure(key, self.notation.time, None)

    def times(self) -> tuple[Optional[float], Optional[float], Optional[float]]:
        return self.time("submit"), self.time("start"), self.time("end")


def read_rows(table: Table, read_row: Callable[[Row, int], Entry]) -> Iterator[Entry]:
    """Yield what `read_row` makes of each row and its line number, and a `Skipped` for each row that is bad."""
    for line, cells in table:
        if isinstance(cells, str):
            yield Skipped(line, cells)
            continue
        try:
            yield read_row(Row(cells, table.columns, table.notation), line)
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


def with_gpus(request: Request, hosts: int, held: Optional[int] = None) -> Request:
    """Return an LSF job's request with the GPUs that it `held`, or else with those of each host on all its hosts."""
    if not held and request.notation.gpus_per_host:
        held = request.notation.gpus_each * max(hosts, request.notation.least_hosts)
    return codec.changed(request, resources=codec.changed(request.resources, gpus=held)) if held else request


def steady_profile(cpu_s: Optional[float], elapsed_s: float) -> Profile:
    """Return the CPU profile of a job of which only the CPU time is known. Logs write 0 or less for none."""
    return ((cpu_s / elapsed_s, elapsed_s),) if cpu_s and cpu_s > 0 and elapsed_s > 0 else ()


def by_command(request: Request) -> Identity:
    """Return the identity of a job whose command is in the log."""
    identity = imported.without_files(request.work)
    return codec.changed(identity, digest=imported.of_command(identity), inputs=())


@functools.lru_cache(maxsize=4096)
def by_step(name: str) -> Identity:
    """Return the identity of a Nextflow task, from the name of its step."""
    step = name.replace(":", "_")
    digest, label, family = imported.of_step(step), plain_label(f"nextflow {step}"), imported.family_of_step(name)
    return Identity(digest, label, ("nextflow",), step=step, family=family, portable=digest, in_workflow=True)


def by_rule(rule: str, directory: str, wildcards: str) -> Identity:
    """Return the identity of a Snakemake job, from its rule."""
    return Identity(
        imported.of_rule(rule, directory),
        plain_label(f"snakemake {rule}"),
        ("snakemake",),
        family=digests.family_of_step("snakemake", f"{rule} Snakefile"),
        variant=variant_of([wildcards] if wildcards.strip("{}") else []),
        in_workflow=True,
    )


@functools.lru_cache(maxsize=4096)
def by_name(name: str, directory: str) -> Identity:
    """Return the identity of a job of which only the name and directory are known.

    The name is stored only if it is a script's, as Slurm's default name is.
    """
    if name.startswith("nf-") and (step := engines.workflow_step("NEXTFLOW", name, directory)):
        return by_step(step.name)
    digest = None if _UUID.search(name[:256]) else imported.of_name(name[:256], directory)
    if digest is None:
        return Identity(imported.of_kind(""), "unknown", unlearnable="the log does not say what it ran")
    if _SESSION.search(name[:256]):
        return Identity(digest, "a session or a pilot", unlearnable=PILOT)
    script = name.rpartition(".")[2] in ("sh", "bash", "slurm", "sbatch", "sl", "job", "py", "R")
    return Identity(digest, plain_label(name) if script else "a named job", (name,) if script else ())
