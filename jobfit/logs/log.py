"""Tells a log's format, reads its jobs, and keeps count of the rows that gave none."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from jobcore import codec
from jobcore.errors import InputError
from jobcore.masking import encodable
from jobcore.site.model import Site
from jobfit.logs import refusals
from jobfit.logs.formats import bjobs, json_logs, plain, sacct, sacct_columns, snakemake, swf
from jobfit.logs.formats.lsb_acct import is_lsb_acct, read_lsb_acct
from jobfit.logs.past_job import Entry, PastJob, Skipped
from jobfit.logs.plausibility import Plausibility
from jobfit.logs.tables.lines import Lines, open_lines
from jobfit.logs.tables.table import Table, find_header
from jobfit.output import views

MAX_LISTED, MAX_SHOWN = 1000, 20
OUTSIDE = "ended outside the period"
_HOPELESS = 1000  # bad rows before the first good one
MAX_BAD = 100_000  # rows, beyond one for each good one
_TABLES = {
    "sacct": sacct.NAMES,
    "bjobs": bjobs.NAMES,
    "nextflow": plain.NEXTFLOW_NAMES,
    "snakemake": snakemake.NAMES,
    "csv": plain.NAMES,
}
_PRINTED = ("sacct", "bjobs")  # by a scheduler, which quotes nothing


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
    needs_peak: bool = True
    nodes: Collection[tuple[int, int]] = ()  # the CPUs and MiB of each kind, beyond those of the site file
    period: tuple[float, float] = (-math.inf, math.inf)  # in which a job must have ended, if it has times
    delimiter: str = ""  # where it is known
    notes: list[str] = field(default_factory=list)  # on the whole file
    remarks: collections.Counter[str] = field(default_factory=collections.Counter)  # with the number of jobs
    _plausibility: Plausibility = field(default_factory=Plausibility)

    def __iter__(self) -> Iterator[PastJob]:
        with open_lines(self.path) as lines:
            yield from self.read(lines)

    def read(self, lines: Lines) -> Iterator[PastJob]:
        for entry in self._entries(lines):
            if isinstance(entry, PastJob) and not is_within(entry, self.period):
                self.skipped[OUTSIDE] += 1
            elif isinstance(entry, PastJob):
                self.jobs += 1
                self.untimed += entry.ended is None
                self._plausibility.add(entry)
                for remark in entry.remarks:
                    self.remarks[remark] += 1
                yield _with_encodable_names(entry)
            elif not entry.bad:
                self.skipped[entry.cause] += 1
            else:
                self.bad += 1
                self.bad_rows += [entry] if self.bad <= MAX_LISTED else []
                if self.bad >= _HOPELESS and not (self.jobs or self.skipped[OUTSIDE]) and self.format != "sacct":
                    break
                if self.bad > MAX_BAD + self.jobs + sum(self.skipped.values()):
                    first = self.bad_rows[0]
                    raise InputError(
                        f"{self.path}:{first.line}: {first.cause}. Over {MAX_BAD:,} rows are bad; mend those"
                    )
        if self.bad and not (self.jobs or self.skipped[OUTSIDE] or self.delimiter):
            first = self.bad_rows[0]
            raise InputError(f"{self.path}:{first.line}: {first.cause}. No job in the file could be read")

    def _entries(self, lines: Lines) -> Iterator[Entry]:
        table: Table
        if lines.is_json:
            self.format, table = json_logs.table_of(lines)
            if lack := refusals.lack(self.format, table.columns, needs_peak=self.needs_peak, needs_state=True):
                raise InputError(f"{self.path}: as json, {lack}")
        else:
            self.format = self.format or format_of(lines)
            if self.format not in _TABLES:
                return (read_lsb_acct if self.format == "lsb.acct" else swf.read_swf)(lines, self.site)
            table = self._table(lines, self.format)
        self.notes += filter(None, [refusals.lack_of_cpus(self.format, table.columns)])
        if self.format == "sacct":
            return sacct.read_sacct(table, sacct.Cluster(self.site.slurm.config, self._node_sizes()))
        if self.format == "snakemake":
            return snakemake.read_benchmark(table, self.site, self.path)
        readers = {"nextflow": plain.read_nextflow, "bjobs": bjobs.read_bjobs, "csv": plain.read_plain}
        return readers[self.format](table, self.site)

    def _node_sizes(self) -> set[tuple[int, int]]:
        stated = ((kind.slots, kind.memory_mib) for kind in self.site.server_types)
        return {*self.nodes, *((cpus, mib) for cpus, mib in stated if cpus and mib)}

    def _table(self, lines: Lines, kind: str) -> Table:
        header = find_header(lines, _TABLES[kind], printed=True, separator=self.delimiter)
        have = header.columns if header else {}
        # Whoever has sacct's own output can run it again, and get the State that tells the failed jobs.
        needs_state = header is None or header.separator.strip() in ("|", "")
        lack = refusals.lack(kind, have, needs_peak=self.needs_peak, needs_state=needs_state)
        if header is None or lack:
            other = refusals.other_form(lines, header.line if header and len(have) > 1 else None)
            where = f"{self.path}:{header.line}" if header and not other else self.path
            raise InputError(f"{where}: {other or lack}")
        if kind == "csv":
            header, remark = plain.with_status(lines, header)
            self.notes += filter(None, [remark])
        cells = {"sacct": sacct_columns.cells_of, "bjobs": bjobs.cells_of}[kind](header) if kind in _PRINTED else None
        return Table(lines, header, dates=self.dates, free=("command", "name"), cells=cells)

    def warnings(self) -> list[str]:
        """What the user should know before believing figures from this log. Bad rows are apart."""
        untimed = {"no times, so that they are taken as running one after another": self.untimed}
        counted = {**untimed, **self.remarks} if self.format != "snakemake" else self.remarks
        return [
            *self.notes,
            *(f"{views.counted(count, 'job')}: {remark}" for remark, count in counted.items() if count),
            *self._plausibility.warnings(may_count_cache=self.format in (*_PRINTED, "lsb.acct")),
        ]

    def warn(self) -> None:
        """Tell the user of the bad rows, and of all else that is doubtful."""
        for row in self.bad_rows[:MAX_SHOWN]:
            views.warn(f"{self.path}:{row.line}: {row.cause}")
        if self.bad:
            more = f"; --json lists the first {MAX_LISTED}" if self.bad > MAX_SHOWN else ""
            views.warn(f"{self.path}: bad rows left out: {self.bad}{more}")
        for warning in self.warnings():
            views.warn(f"{self.path}: {warning}")

    def to_json(self) -> views.Json:
        return {
            "file": str(self.path),
            "format": self.format,
            "bad_rows": self.bad,
            "bad": [{"line": row.line, "cause": row.cause} for row in self.bad_rows],
            "skipped": dict(self.skipped),
            "warnings": self.warnings(),
        }


def _with_encodable_names(job: PastJob) -> PastJob:
    """Return the job with names that can be stored. Its signature has been made from their own bytes by now."""
    project, label = job.request.project or "", job.identity.label
    if f"{job.job_id}{job.log_id}{job.user}{job.name}{project}{label}".isascii():
        return job
    return job._replace(
        job_id=encodable(job.job_id),
        log_id=encodable(job.log_id),
        user=encodable(job.user),
        name=encodable(job.name),
        request=codec.changed(job.request, project=encodable(project) or None),
        identity=codec.changed(job.identity, label=encodable(label)),
    )


def is_within(job: PastJob, period: tuple[float, float]) -> bool:
    return job.ended is None or period[0] <= job.ended <= period[1]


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
    """Tell the format from the first lines. Which log a file of JSON is shows only once it is read."""
    if lines.is_json:
        return "json"
    if is_lsb_acct(lines):
        return "lsb.acct"
    headers = {kind: find_header(lines, names, printed=True) for kind, names in _TABLES.items()}
    slurm, lsf, nextflow, benchmark, table = (header.columns if header else {} for header in headers.values())
    if lsf.keys() >= {"job", "status"} and "peak" not in slurm and ("peak" in lsf or "peak" not in table):
        return "bjobs"
    if "job" in slurm and "peak" in slurm and slurm["peak"].unit is None and ("state" in slurm or _has_steps(lines)):
        return "sacct"
    if "job" in slurm and "peak" not in table:
        return "sacct"
    if "elapsed" in nextflow and nextflow.keys() & {"job", "hash", "native", "process"}:
        return "nextflow"
    if benchmark.keys() >= {"elapsed", "clock"} or benchmark.keys() >= {"elapsed", "peak", "cpu_pct"}:
        return "snakemake"
    return "swf" if swf.is_swf(lines) and len(table) <= 2 else "csv"


def _has_steps(lines: Lines) -> bool:
    return any(re.search(r"\d\.(?:batch|extern)\b", line[:2000], re.I) for _, line in lines.head)


def is_plain_log(lines: Lines) -> bool:
    header = find_header(lines, plain.NAMES)
    return bool(header and "peak" in header.columns)
