"""Reads the memory and CPU use of past jobs over time, and keeps it on disk for the replay to look up."""

from __future__ import annotations

import collections
import re
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Optional, Union

from jobcache.learning.cpu_profile import Profile
from jobcore.bounds import LONGEST_S, MOST_COUNT, MOST_MIB
from jobcore.errors import InputError
from jobcore.masking import encodable
from jobfit.logs.log import MAX_LISTED, MAX_SHOWN
from jobfit.logs.past_job import PastJob, Skipped
from jobfit.logs.tables.lines import open_lines
from jobfit.logs.tables.table import Table, find_header
from jobfit.logs.tables.values import is_missing
from jobfit.output import views
from jobstarter.measure.cpu_profile import CpuProfile

NAMES = {"job": "jobid job id taskid", "at": "t time elapsed", "memory": "mem memory rss", "cpus": "cpusused cpus"}
_HOPELESS = 1000  # bad rows before the first good one
_FAR_APART = 10  # a factor. Units that get mixed up differ by 60 or more
_TOO_LATE = "the samples go on long after the log's end; t_s must be seconds since the job's start"
_OTHER_PEAK = "the samples are far from the log's peak; give the memory column its unit, as in mem_gib"


class Span(NamedTuple):
    """A stretch of a run, with the most memory and the mean CPUs that the job used in it."""

    start_s: float
    end_s: float
    mib: float
    cpus: Optional[float]


def spans_of(samples: Sequence[tuple[float, float, Optional[float]]], elapsed_s: float) -> list[Span]:
    """Return a run's spans from its (seconds, MiB, CPUs) samples in order, leaving out any after the run's end."""
    within = [sample for sample in samples if sample[0] < elapsed_s]
    ends = [*(at_s for at_s, _, _ in within[1:]), elapsed_s]
    return [Span(at_s, end_s, mib, cpus) for (at_s, mib, cpus), end_s in zip(within, ends)]


class Timelines:
    """A file of samples, in any order. Each holds until its job's next one, or until the job ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.bad = path, 0
        self.bad_rows: list[Skipped] = []  # the first ones
        self._compared, self._doubts = 0, {_TOO_LATE: 0, _OTHER_PEAK: 0}
        self._db = sqlite3.connect("")  # a temporary file
        self._db.execute("CREATE TABLE samples (job, at_s, mib, cpus)")
        self._db.executemany("INSERT INTO samples VALUES (?, ?, ?, ?)", self._read())
        self._db.execute("CREATE INDEX of_job ON samples (job, at_s, mib, cpus)")

    def _read(self) -> Iterator[tuple[str, float, float, Optional[float]]]:
        good = 0
        with open_lines(self.path) as lines:
            header = find_header(lines, NAMES)
            if header is None or not {"job", "at", "memory"} <= header.columns.keys():
                where = f"{self.path}:{header.line}" if header else self.path
                raise InputError(f"{where}: timelines need the columns job, t_s and mem_mib, and may have cpus_used")
            table = Table(lines, header)
            for number, cells in table:
                try:
                    yield _sample(table, cells)
                    good += 1
                except ValueError as error:
                    self.bad += 1
                    if self.bad <= MAX_LISTED:
                        self.bad_rows.append(Skipped(number, str(error)))
                    if self.bad >= _HOPELESS and not good:
                        break
        if not good:
            where = f"{self.path}:{self.bad_rows[0].line}: {self.bad_rows[0].cause}." if self.bad else f"{self.path}:"
            raise InputError(f"{where} No sample in the file could be read")

    def of(self, job_id: str, elapsed_s: float) -> list[Span]:
        """Return a job's memory and CPU use as one span for each sample before `elapsed_s`, which is the job's end.

        The list is empty if the job has no such sample. Of two samples at one time, the one with more memory counts.
        """
        rows = self._db.execute(
            "SELECT at_s, max(mib), cpus FROM samples WHERE job = ? GROUP BY at_s ORDER BY at_s", (_plain_id(job_id),)
        ).fetchall()
        return spans_of(rows, elapsed_s)

    def compare(self, job: PastJob) -> None:
        """Note where the log contradicts the job's samples, as it does if the samples are in another unit."""
        last_s, most_mib = self._db.execute(
            "SELECT max(at_s), max(mib) FROM samples WHERE job = ?", (_plain_id(job.log_id or job.job_id),)
        ).fetchone()
        if last_s is None:
            return
        self._compared += 1
        if last_s > _FAR_APART * job.elapsed_s + 60:
            self._doubts[_TOO_LATE] += 1
        if job.peak_mib and not job.peak_mib / _FAR_APART <= most_mib <= job.peak_mib * _FAR_APART:
            self._doubts[_OTHER_PEAK] += 1

    def warn(self) -> None:
        """Tell the user of the bad rows, and of what most jobs' samples have wrong."""
        for doubt, jobs in self._doubts.items():
            if jobs > self._compared / 2:
                views.warn(f"{self.path}: for {jobs:,} of {views.counted(self._compared, 'job')}, {doubt}")
        for row in self.bad_rows[:MAX_SHOWN]:
            views.warn(f"{self.path}:{row.line}: {row.cause}")
        if self.bad:
            views.warn(f"{self.path}: bad rows left out: {self.bad}")

    def close(self) -> None:
        self._db.close()


def _plain_id(text: str) -> str:
    """Return a job id without the decimals that a spreadsheet or a data frame may have added, as in 7.0."""
    whole = re.fullmatch(r"(\d+)[.,]0+", text)
    return whole[1] if whole else encodable(text)


def _sample(table: Table, cells: Union[dict[str, str], str]) -> tuple[str, float, float, Optional[float]]:
    if isinstance(cells, str):
        raise ValueError(cells)
    notation, columns = table.notation, table.columns
    if not cells["job"]:
        raise ValueError("it names no job")
    at_s, mib = notation.seconds(cells["at"], columns["at"].unit), notation.mib(cells["memory"], columns["memory"].unit)
    cpus = None if is_missing(cells.get("cpus", "")) else notation.amount(cells["cpus"])
    if at_s > LONGEST_S or mib > MOST_MIB or (cpus or 0) > MOST_COUNT:
        raise ValueError("no job can have such a time, memory or number of CPUs")
    return _plain_id(cells["job"]), at_s, mib, cpus


def cpu_profile_of(spans: list[Span]) -> Profile:
    """Return the CPU profile that a sidecar would have made. It is empty unless every span has its CPU use."""
    seconds_at: dict[float, float] = collections.defaultdict(float)
    for span in spans:
        if span.cpus is None:
            return ()
        seconds_at[span.cpus] += span.end_s - span.start_s
    return CpuProfile(seconds_at.items()).entries()
