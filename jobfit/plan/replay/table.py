"""Keeps the rows of past jobs on disk, and gives them back in lots that learn nothing from each other.

A lot is a family. Under a policy that uses none, each signature is a lot. Under one with a prior, all jobs are one.
"""

from __future__ import annotations

import itertools
import marshal
import operator
import sqlite3
from collections.abc import Iterator
from typing import Any

from jobfit.logs.past_job import PastJob
from jobfit.plan.replay.rows import Row, Rows

_CHUNK = 5000
_AT_ONCE = "SELECT 0, {time}, rowid, row FROM jobs ORDER BY {time}, rowid"
_BY_SIGNATURE = """
    SELECT user || ' ' || signature, {time}, rowid, row FROM jobs ORDER BY user, signature, {time}, rowid"""
_BY_FAMILY = """
    SELECT coalesce(max(family) OVER (PARTITION BY user, signature), signature) AS lot, {time}, rowid, row FROM jobs
    ORDER BY lot, {time}, rowid"""
Arrival = tuple[float, int, Row]  # when a job is decided on, its position in the log, and its row


class JobTable:
    """The jobs of a replay under one policy. Several replays may read it."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.db = sqlite3.connect("")  # a temporary file
        self.db.execute("CREATE TABLE jobs (user, signature, family, submitted, resized, row)")
        self._unwritten: list[tuple[Any, ...]] = []
        self._any_relatives = False

    def add(self, job: PastJob, times: tuple[float, float, float], *, named: bool = False) -> None:
        """Store a job with its submission, start and end. A `named` job keeps its signature under any policy."""
        values, may_resize = self.rows.values(job, times, named)
        (user, signature, family, pool), (submitted, started, _) = values[0], times
        if family or pool:
            self._any_relatives = True
        resized = started if may_resize and started > submitted else submitted
        # sqlite3 looks for an adapter for None and for bytes, which takes longer than storing them.
        self._unwritten.append((user, signature, family or "", submitted, resized, bytearray(marshal.dumps(values))))
        if len(self._unwritten) >= _CHUNK:
            self._write()

    def _write(self) -> None:
        self.db.executemany("INSERT INTO jobs VALUES (?, ?, nullif(?, ''), ?, ?, ?)", self._unwritten)
        self._unwritten.clear()

    def lots(self, *, resize_pending: bool) -> Iterator[Iterator[Arrival]]:
        """Yield each lot's jobs in the order of their decisions. With `resize_pending`, those come as they start."""
        self._write()
        query = _AT_ONCE if self.rows.uses_prior else _BY_FAMILY if self._any_relatives else _BY_SIGNATURE
        stored = self.db.execute(query.format(time="resized" if resize_pending else "submitted"))
        for _, lot in itertools.groupby(stored, key=operator.itemgetter(0)):
            yield ((time, position, tuple.__new__(Row, marshal.loads(row))) for _, time, position, row in lot)
