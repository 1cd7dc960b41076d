"""Brings each job's row of sacct together with those of its steps, in whatever order the rows come."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
import json
import math
import operator
import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Optional, Union

from jobcore.errors import InputError
from jobfit.logs.past_job import Skipped
from jobfit.logs.tables.table import Cells, Table

BATCH, EXTERN = "batch", "extern"
# The rows whose order is checked together. The later chunks are small so that they stay in the CPU's cache.
FIRST_CHUNK, CHUNK = 10_000, 200
NO_JOB = "the step's job has no row; do not filter the output, and give each sorted part as a file of its own"
_STEP_ID = re.compile(r"([^.,\[]*)[.,](.*)", re.S)  # a spreadsheet may take it for a number, and write a comma
Part = tuple[int, str, Cells]  # a row's line, the id of its job or the name of its step, and its cells
Group = list[Part]  # a job's own row, and then those of its steps
_Rows = Iterable[tuple[int, Union[Cells, str]]]


class Grouper:
    """Yields each job's rows, and a `Skipped` for each row that is bad or has no job.

    Rows in sacct's own order are read as they come. From the first chunk that is in another, they are sorted on disk.
    """

    def __init__(self, table: Table) -> None:
        self._table, self._id_at = table, table.place("job")
        self._own_cells = table.getter("user", "memory", "queue", "walltime")  # which a step leaves empty
        self._peak, self._tasks, self._name = map(table.place, ("peak", "tasks", "name"))

    def __iter__(self) -> Iterator[Union[Group, Skipped]]:
        rows, last, size = self._table.rows(), Group(), FIRST_CHUNK
        while chunk := list(itertools.islice(rows, size)):
            before, size = len(last), CHUNK
            groups = self._in_order(chunk, last)
            if groups is None:
                held = [(line, cells) for line, _, cells in last[:before]]
                yield from self._sorted(itertools.chain(held, chunk, rows))
                return
            last = next(each for each in reversed(groups) if isinstance(each, list))
            yield from [each for each in groups if each and each is not last]
        if last:
            yield last

    def _in_order(self, chunk: _Rows, group: Group) -> Optional[list[Union[Group, Skipped]]]:
        """Return `group` and the chunk's further groups, or None if steps are not directly under their jobs."""
        groups: list[Union[Group, Skipped]] = [group]
        at, latest = self._id_at, group[0][1] if group else ""
        has_peaks = bool(group) or "peak" not in self._table.columns  # a file may have all its jobs before any step
        for line, cells in chunk:
            if isinstance(cells, str):
                groups.append(Skipped(line, cells))
                continue
            job_id, _, step = cells[at].partition(".")
            if not (step in (BATCH, EXTERN) or (job_id != latest and cells[at].replace("_", "").isdecimal())):
                job_id, step = self._ids(line, cells, group)
            if not step:
                group, latest = [(line, job_id, cells)], job_id
                groups.append(group)
            elif job_id == latest and group:
                group.append((line, step, cells))
            else:
                return None
            if not has_peaks:
                has_peaks = bool(step or cells[self._peak])
        return groups if has_peaks and self._are_with_their_attempts(groups) else None

    def _are_with_their_attempts(self, groups: list[Union[Group, Skipped]]) -> bool:
        """Return whether each step of a requeued job stands under the attempt that started it."""
        by_job = collections.defaultdict(list)
        for group in groups:
            if group and isinstance(group, list):
                by_job[group[0][1]].append(group)
        for attempts in (each for each in by_job.values() if len(each) > 1):
            rows = [row for (line, _, cells), *steps in attempts for row in ((line, "", cells), *steps)]
            if list(self._of_one_job(rows)) != attempts:
                return False
        return True

    def _start(self, cells: Cells) -> float:
        try:
            return self._table.row(cells).time("start") or 0
        except ValueError:  # whoever reads the row reports it
            return 0

    def _moment(self, step: Part) -> tuple[float, float]:
        """Return what places a step among its job's attempts: its start, or without that its line."""
        started = self._start(step[2])
        return started, math.inf if started else step[0]

    def _ids(self, line: int, cells: Cells, group: Group) -> tuple[str, str]:
        """Return the id of the row's job and the name of its step, which is empty for a job's own row."""
        text, latest = cells[self._id_at], group[0][1] if group else ""
        if "job" not in self._table.columns:
            is_step = group and (cells[self._name] in (BATCH, EXTERN) or self._lacks(cells, group[0][2]))
            return (latest, "0") if is_step else (f"line-{line}", "")
        if text.endswith("+") and latest.startswith(text[:-1]) and (cells[self._tasks] or cells[self._peak]):
            text = f"{latest}.+"  # a fixed width has cut off the step
        if parts := _STEP_ID.fullmatch(text):
            step = parts[2].lower()
            if step.endswith("+"):  # cut short by the column's width
                names = (cells[self._name].lower(), *(name for name in (BATCH, EXTERN) if name[0] == step[0]))
                step = next((name for name in names if name in (BATCH, EXTERN)), step)
            return parts[1], step
        # A spreadsheet saves step 71.0 as 71.
        return text, "0" if group and text == latest and cells[self._peak] and self._lacks(cells, group[0][2]) else ""

    def _lacks(self, cells: Cells, of_job: Cells) -> bool:
        return any(own and not other for own, other in zip(self._own_cells(of_job), self._own_cells(cells)))

    def _sorted(self, rows: _Rows) -> Iterator[Union[Group, Skipped]]:
        """Yield the groups in the order in which their jobs first appear."""
        try:
            with contextlib.closing(sqlite3.connect("")) as db:
                db.execute("CREATE TABLE rows (job TEXT, line INTEGER, cells TEXT)")
                group = Group()
                for line, cells in rows:
                    if isinstance(cells, str):
                        yield Skipped(line, cells)
                        continue
                    job_id, step = self._ids(line, cells, group)
                    group = group if step else [(line, job_id, cells)]
                    db.execute("INSERT INTO rows VALUES (?, ?, ?)", (ascii(job_id), line, json.dumps([step, cells])))
                db.execute("CREATE INDEX rows_of_job ON rows (job)")
                query = """SELECT job, line, cells FROM rows AS r
                    ORDER BY (SELECT min(rowid) FROM rows WHERE job = r.job), rowid"""
                for _, found in itertools.groupby(db.execute(query), operator.itemgetter(0)):
                    yield from self._of_one_job([(line, *json.loads(text)) for _, line, text in found])
        except sqlite3.OperationalError as error:
            raise InputError(f"the rows of sacct cannot be sorted ({error}); make room in $TMPDIR") from None

    def _of_one_job(self, rows: list[Part]) -> Iterator[Union[Group, Skipped]]:
        """Yield a group for each attempt of a job. A step belongs to the last that had started by its own start."""
        own = sorted((row for row in rows if not row[1]), key=lambda row: bool(row[2][self._peak]))
        attempts, steps = list[Group](), [row for row in rows if row[1]]
        for line, _, cells in own:
            job_id, step = self._ids(line, cells, attempts[0] if attempts else [])
            if step:
                steps.append((line, step, cells))
            else:
                attempts.append([(line, job_id, cells)])
        if not attempts:
            yield from (Skipped(line, NO_JOB) for line, _, _ in steps)
            return
        starts = sorted((self._start(group[0][2]), group[0][0], at) for at, group in enumerate(attempts))
        for row in steps:
            before = bisect.bisect(starts, self._moment(row)) if starts[1:] else 0
            attempts[starts[max(before - 1, 0)][2]].append(row)
        for started, alike in itertools.groupby(starts, operator.itemgetter(0)):
            copies = [attempts[at] for _, _, at in alike]
            if started and copies[1:]:
                self._share_steps(copies)
        yield from attempts

    def _share_steps(self, copies: list[Group]) -> None:
        """Give every step, once, to each listing of one attempt, as in exports that overlap and were joined."""
        listed = sorted((row for copy in copies for row in copy[1:]), key=lambda row: bool(row[2][self._peak]))
        steps = {(row[1], self._start(row[2])): row for row in listed}
        for copy in copies:
            copy[1:] = steps.values()
