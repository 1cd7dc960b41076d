"""Tells whether an imported job is one that the sidecar has measured."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import MutableMapping
from typing import Optional

from cachetools import LRUCache

from jobcore.records import Run

_SAME_END_S = 300  # a scheduler logs a job's end a little after the sidecar
Memory = MutableMapping[tuple[int, int], dict[str, list[float]]]  # the ends, by uid and stretch, and then by job id


def new_memory() -> Memory:
    return LRUCache(20_000)


class MeasuredJobs:
    """Reads the ids of a user's measured runs once for each stretch of time that an import touches."""

    def __init__(self, db: sqlite3.Connection, memory: Optional[Memory] = None) -> None:
        """An import that takes several transactions passes the same `memory` to each."""
        self._db, self._ends = db, new_memory() if memory is None else memory

    def has(self, imported: Run) -> bool:
        stretch = int(imported.ended // _SAME_END_S)
        nearby = (self._stretch(imported.uid, each) for each in (stretch - 1, stretch, stretch + 1))
        return any(abs(end - imported.ended) <= _SAME_END_S for ends in nearby for end in ends.get(imported.job_id, ()))

    def add(self, measured: Run) -> None:
        """Take note of a run that has come since its stretch was read."""
        if self._ends and (ends := self._ends.get((measured.uid, int(measured.ended // _SAME_END_S)))) is not None:
            for job_id in (measured.job_id, *measured.job_aliases):
                ends.setdefault(job_id, []).append(measured.ended)

    def _stretch(self, uid: int, stretch: int) -> dict[str, list[float]]:
        if (ends := self._ends.get((uid, stretch))) is None:
            ends = self._ends[uid, stretch] = {}
            for (body,) in self._db.execute(
                "SELECT body FROM runs INDEXED BY measured_runs"
                " WHERE uid = ? AND serial >= 0 AND ended >= ? AND ended < ?",
                (uid, stretch * _SAME_END_S, (stretch + 1) * _SAME_END_S),
            ):
                run = json.loads(body)
                for job_id in (run["job_id"], *run.get("job_aliases", ())):
                    ends.setdefault(job_id, []).append(run["ended"])
        return ends
