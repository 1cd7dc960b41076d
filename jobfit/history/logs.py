"""Tells a log's format, reads its jobs, and keeps count of the rows that gave none."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from esub.lsf.accounting import is_lsb_acct, read_lsb_acct
from esub.scheduler.accounting import Entry, PastJob, Skipped
from esub.slurm import accounting as sacct
from jobcache.errors import InputError
from jobcache.site import Site
from jobcache.tables.lines import Lines, open_lines
from jobcache.tables.table import Header, Table, find_header
from jobfit import views
from jobfit.history import plain, swf

MAX_LISTED, MAX_SHOWN = 1000, 20
_HOPELESS = 1000  # bad rows before the first good one


@dataclass
class Log:
    """A file of past jobs. Iterating over it reads them, and counts what is skipped or bad."""

    path: Path
    site: Site
    dates: Optional[str] = None
    format: Optional[str] = None
    jobs: int = 0
    untimed: int = 0
    bad: int = 0
    bad_rows: list[Skipped] = field(default_factory=list)  # the first ones
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)

    def __iter__(self) -> Iterator[PastJob]:
        with open_lines(self.path) as lines:
            yield from self.read(lines)

    def read(self, lines: Lines) -> Iterator[PastJob]:
        for entry in self._entries(lines):
            if isinstance(entry, PastJob):
                self.jobs += 1
                self.untimed += entry.ended is None
                yield entry
            elif not entry.bad:
                self.skipped[entry.cause] += 1
            else:
                self.bad += 1
                self.bad_rows += [entry] if self.bad <= MAX_LISTED else []
                if self.bad >= _HOPELESS and not self.jobs and self.format != "sacct":
                    break
        if self.bad and not self.jobs:
            first = self.bad_rows[0]
            raise InputError(
                views.printable(f"{self.path}:{first.line}: {first.cause}. No job in the file could be read")
            )

    def _entries(self, lines: Lines) -> Iterator[Entry]:
        tables = {"sacct": sacct.NAMES, "nextflow": plain.NEXTFLOW_NAMES, "csv": plain.NAMES}
        self.format = self.format or format_of(lines)
        if self.format not in tables:
            return (read_lsb_acct if self.format == "lsb.acct" else swf.read_swf)(lines, self.site)
        header = _complete(self.path, self.format, find_header(lines, tables[self.format]))
        table = Table(lines, header, dates=self.dates, free=("line", "name"))
        if self.format == "sacct":
            return sacct.read_sacct(table)
        return (plain.read_nextflow if self.format == "nextflow" else plain.read_plain)(table, self.site)

    def warn(self) -> None:
        """Tell the user of the bad rows."""
        for row in self.bad_rows[:MAX_SHOWN]:
            views.warn(f"{self.path}:{row.line}: {row.cause}")
        if self.bad:
            more = f"; --json lists the first {MAX_LISTED}" if self.bad > MAX_SHOWN else ""
            views.warn(f"{self.path}: bad rows left out: {self.bad}{more}")
        if self.untimed:
            views.warn(f"{self.path}: {self.untimed} jobs have no times, and are taken as running one after another")

    def to_json(self) -> views.Json:
        return {
            "file": str(self.path),
            "format": self.format,
            "bad_rows": self.bad,
            "bad": [{"line": row.line, "cause": row.cause} for row in self.bad_rows],
            "skipped": dict(self.skipped),
        }


def timed(jobs: Iterator[PastJob]) -> Iterator[tuple[PastJob, float, float, float]]:
    """Each job with its submission, start and end. Those with no times follow each other."""
    clock = 1.0
    for job in jobs:
        if job.submitted is None or job.started is None or job.ended is None:
            yield job, clock, clock, clock + job.elapsed_s
            clock += job.elapsed_s + 1
        else:
            yield job, job.submitted, job.started, job.ended


def format_of(lines: Lines) -> str:
    """Tell the format from the first lines. Raises InputError."""
    if is_lsb_acct(lines):
        return "lsb.acct"
    slurm, nextflow, table = (find_header(lines, names) for names in (sacct.NAMES, plain.NEXTFLOW_NAMES, plain.NAMES))
    if (
        slurm
        and "job" in slurm.columns
        and slurm.columns["job"].title.lower().replace(" ", "") in ("jobid", "jobidraw")
    ):
        peak = slurm.columns.get("peak")
        if (peak and peak.unit is None and "state" in slurm.columns) or not (table and "peak" in table.columns):
            return "sacct"
    if nextflow and "elapsed" in nextflow.columns and nextflow.columns.keys() & {"job", "hash", "native", "process"}:
        return "nextflow"
    if any(line.split()[:1] == ["JobID"] and "  " in line for _, line in lines.head[:30]):
        return "sacct"
    return "swf" if swf.is_swf(lines) and not (table and len(table.columns) > 2) else "csv"


def is_plain_log(lines: Lines) -> bool:
    header = find_header(lines, plain.NAMES)
    return bool(header and "peak" in header.columns)


def _complete(path: Path, kind: str, header: Optional[Header]) -> Header:
    have = header.columns.keys() if header else set[str]()
    timed = "elapsed" in have or {"start", "end"} <= have
    if header and "peak" in have and timed and (kind != "sacct" or {"job", "state"} <= have):
        return header
    where = f"{path}:{header.line}" if header else path
    if kind == "sacct":
        raise InputError(
            f"{where}: it needs `|` between columns, and JobID, State, MaxRSS and Elapsed; "
            f"run: sacct -a -P -o {sacct.FORMAT}"
        )
    if kind == "nextflow":
        raise InputError(f"{where}: the trace needs peak_rss and realtime; add them to trace.fields, with memory")
    lacking = "peak memory, such as peak_mib" if "peak" not in have else "run time, such as elapsed_s, or start and end"
    raise InputError(
        f"{where}: no column of {lacking}. Give lsb.acct, the output of `sacct -P`, a Nextflow trace, SWF, "
        "or a CSV with a header"
    )
