"""Tells a log's format, reads its jobs, and keeps count of the rows that gave none."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from jobcore import codec
from jobcore.errors import InputError
from jobcore.masking import encodable
from jobcore.schedulers.lsf_configuration import for_logs
from jobcore.site.model import Site
from jobfit.logs import diagnosis
from jobfit.logs.formats import bjobs, grid_engine, json_logs, lsb_acct, pbs, plain, sacct, swf
from jobfit.logs.formats.sacct_rows import Cluster
from jobfit.logs.past_job import Entry, PastJob, Skipped, read_rows
from jobfit.logs.tables.lines import Lines, open_lines
from jobfit.logs.tables.table import Column, Header, Table, find_header
from jobfit.output import views

MAX_LISTED, MAX_SHOWN = 1000, 20
OUTSIDE = "ended outside the period"
_HOPELESS = 1000  # bad rows before the first good one
MAX_BAD = 100_000  # rows, beyond one for each good one
_TABLES = {
    "sacct": sacct.NAMES,
    "bjobs": bjobs.NAMES,
    "nextflow": plain.NEXTFLOW_NAMES,
    "snakemake": plain.SNAKEMAKE_NAMES,
    "csv": plain.NAMES,
}
_RECORDS: dict[str, tuple[Callable[[Lines], bool], Callable[[Lines, Site], Iterator[Entry]]]] = {
    "lsb.acct": (lsb_acct.is_lsb_acct, lsb_acct.read_lsb_acct),
    "pbs": (pbs.is_pbs, pbs.read_pbs),
    "sge": (grid_engine.is_grid_engine, grid_engine.read_grid_engine),
}
_ROW_READERS = {"bjobs": bjobs.bjobs_job, "nextflow": plain.nextflow_job, "csv": plain.plain_job}
_PRINTED = {"sacct": sacct.cells_of, "bjobs": bjobs.cells_of}  # by a scheduler, which quotes nothing
REPEATED = "listed more than once"
_OWN_IDS = ("sacct", "lsb.acct", "bjobs", "pbs", "sge", "nextflow")  # formats whose ids are a scheduler's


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
    bad_rows: list[Skipped] = field(default_factory=list)  # the first MAX_LISTED
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)
    needs_peak: bool = True
    nodes: Collection[tuple[int, int]] = ()  # the CPUs and MiB of each kind of node that the site file lacks
    period: tuple[float, float] = (-math.inf, math.inf)  # in which a job must have ended, if it has times
    delimiter: str = ""  # empty unless it is known beforehand
    notes: list[str] = field(default_factory=list)  # on the whole file
    remarks: collections.Counter[str] = field(default_factory=collections.Counter)  # with the number of jobs
    _plausibility: diagnosis.Plausibility = field(default_factory=diagnosis.Plausibility)

    def __iter__(self) -> Iterator[PastJob]:
        with open_lines(self.path) as lines:
            yield from self.read(lines)

    def read(self, lines: Lines) -> Iterator[PastJob]:
        for entry in self._entries(lines):
            if isinstance(entry, PastJob):
                if entry.ended is not None and not self.period[0] <= entry.ended <= self.period[1]:
                    self.skipped[OUTSIDE] += 1
                    continue
                self.jobs += 1
                if entry.ended is None:
                    self.untimed += 1
                self._plausibility.add(entry)
                for remark in entry.remarks:
                    self.remarks[remark] += 1
                yield _with_encodable_names(entry)
            elif not entry.bad:
                self.skipped[entry.cause] += 1
            else:
                self.bad += 1
                if self.bad <= MAX_LISTED:
                    self.bad_rows.append(entry)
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
        if lines.is_json:
            self.format, table = json_logs.table_of(lines)
            if not isinstance(table, Table):
                return grid_engine.read_json(table, self.site)
            if lack := diagnosis.lack(self.format, table.columns, needs_peak=self.needs_peak, needs_state=True):
                raise InputError(f"{self.path}: as json, {lack}")
        else:
            self.format = self.format or format_of(lines)
            if self.format in _RECORDS:
                return _RECORDS[self.format][1](lines, self.site)
            if self.format == "swf":
                return swf.read_swf(lines, self.site)
            table = self._table(lines, self.format)
        if note := diagnosis.lack_of_cpus(self.format, table.columns):
            self.notes.append(note)
        if self.format == "sacct":
            return sacct.read_sacct(table, Cluster(self.site.slurm.config, self._node_sizes()))
        if self.format == "snakemake":
            return read_rows(table, functools.partial(plain.snakemake_job, site=self.site, path=self.path))
        site = for_logs(self.site) if self.format == "bjobs" else self.site
        return read_rows(table, functools.partial(_ROW_READERS[self.format], site=site))

    def _node_sizes(self) -> set[tuple[int, int]]:
        stated = ((kind.slots, kind.memory_mib) for kind in self.site.server_types)
        return {*self.nodes, *((cpus, mib) for cpus, mib in stated if cpus and mib)}

    def _table(self, lines: Lines, kind: str) -> Table:
        header = find_header(lines, _TABLES[kind], printed=True, separator=self.delimiter)
        have = header.columns if header else {}
        # Whoever has sacct's own output can run it again, and get the State that tells the failed jobs.
        needs_state = header is None or header.separator.strip() in ("|", "")
        lack = diagnosis.lack(kind, have, needs_peak=self.needs_peak, needs_state=needs_state)
        if header is None or lack:
            other = diagnosis.other_form(lines, header.line if header and len(have) > 1 else None)
            where = f"{self.path}:{header.line}" if header and not other else self.path
            raise InputError(f"{where}: {other or lack}")
        if kind == "csv":
            header, remark = plain.with_status(lines, header)
            if remark:
                self.notes.append(remark)
        cells = _PRINTED[kind](header) if kind in _PRINTED else None
        return Table(lines, header, dates=self.dates, free=("command", "name"), cells=cells)

    def warnings(self) -> list[str]:
        """Return what the user should know before believing figures from this log, apart from its bad rows."""
        untimed = {"no times, so that they are taken as running one after another": self.untimed}
        counted = {**untimed, **self.remarks} if self.format != "snakemake" else self.remarks
        return [
            *self.notes,
            *(f"{views.counted(count, 'job')}: {remark}" for remark, count in counted.items() if count),
            *self._plausibility.warnings(may_count_cache=self.format in (*_PRINTED, "lsb.acct", "pbs")),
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


def timed(jobs: Iterator[PastJob]) -> Iterator[tuple[PastJob, float, float, float]]:
    """Yield each job with its submission, start and end. Jobs with no times are put one after another."""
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
    if kind := next((kind for kind, (is_one, _) in _RECORDS.items() if is_one(lines)), None):
        return kind
    headers = {kind: find_header(lines, names, printed=True) for kind, names in _TABLES.items()}
    slurm, lsf, nextflow, benchmark, table = (header.columns if header else {} for header in headers.values())
    if lsf.keys() >= {"job", "status"} and "peak" not in slurm and ("peak" in lsf or "peak" not in table):
        return "bjobs"
    if "job" in lsf and "peak" not in table and len(lsf) > max(len(slurm), len(table)):
        return "bjobs"
    if "job" in slurm and ("peak" not in table or _has_peaks_of_sacct(slurm, lines)):
        return "sacct"
    if "elapsed" in nextflow and nextflow.keys() & {"job", "hash", "native", "process"}:
        return "nextflow"
    if benchmark.keys() >= {"elapsed", "clock"} or benchmark.keys() >= {"elapsed", "peak", "cpu_pct"}:
        return "snakemake"
    return "swf" if swf.is_swf(lines) and len(table) <= 2 else "csv"


def _has_peaks_of_sacct(columns: Mapping[str, Column], lines: Lines) -> bool:
    """Return whether a table has a MaxRSS with no unit in its title, and either states or rows of steps."""
    if "peak" not in columns or columns["peak"].unit is not None:
        return False
    return "state" in columns or any(re.search(r"\d\.(?:batch|extern)\b", line[:2000], re.I) for _, line in lines.head)


def is_plain_log(lines: Lines) -> bool:
    """Return whether a file is a table with a column of peak memory, or with starts and ends."""
    header = find_header(lines, plain.NAMES)
    return bool(header and ("peak" in header.columns or header.columns.keys() >= {"start", "end"}))


def is_sacct_without_ids(lines: Lines, other: Optional[Header]) -> bool:
    """Return whether a table has requests as sacct writes them, and no column that only `other` has found."""
    header = find_header(lines, sacct.NAMES, printed=True)
    if header is None or not header.columns.keys() & {"memory", "tres"}:
        return False
    titles = {column.title for column in header.columns.values()}
    if other and any(column.title not in titles for column in other.columns.values()):
        return False
    return any(re.search(r"\d[KMGT][cn]?\b|\bmem=", line[:2000], re.I) for at, line in lines.head if at > header.line)


def distinct_jobs(logs: Iterable[Log]) -> Iterator[PastJob]:
    """Yield each job once, from logs that may overlap. A repeat counts among its log's skipped rows."""
    seen: set[int] = set()
    for log in logs:
        alike = []  # rows of one file with no scheduler's id may be alike by chance, and so count only against the next
        for job in log:
            by_id = _key_by_id(job, log.format)
            key = _key_by_figures(job, log.format) if by_id is None else by_id
            if key in seen:
                log.jobs -= 1
                log.skipped[REPEATED] += 1
                continue
            if by_id is not None:
                seen.add(by_id)
            elif key is not None:
                alike.append(key)
            yield job
        seen.update(alike)


def _own_id(job: PastJob, kind: Optional[str]) -> str:
    """Return a job's id, or "" if it is only a row's number or the number that Nextflow gives afresh in each run."""
    is_number = job.job_id.startswith("line-") or (kind == "nextflow" and job.job_id == job.log_id)
    return "" if is_number else job.job_id


def _key_by_id(job: PastJob, kind: Optional[str]) -> Optional[int]:
    """Return a key from a scheduler's id and the start, since ids come round again and a requeued job keeps its id."""
    if kind not in _OWN_IDS or not _own_id(job, kind):
        return None
    return hash((job.job_id, job.user, (job.elapsed_s, job.peak_mib) if job.started is None else job.started))


def _key_by_figures(job: PastJob, kind: Optional[str]) -> Optional[int]:
    if not _own_id(job, kind) and job.started is None:
        return None
    figures = (job.submitted, job.started, job.elapsed_s, job.request.resources, job.peak_mib)
    return hash((_own_id(job, kind), job.user, job.identity.digest, figures))
