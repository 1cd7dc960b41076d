"""Reads the runs in the store and what was learned from them, beside the collector and without holding it up."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sqlite3
from collections.abc import Callable, Iterator
from typing import Optional

from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs.snapshot import JobHistory
from jobcache.store import collector, schema
from jobcache.store.decoding import checked_history
from jobcore import codec
from jobcore.site.paths import Places

log = logging.getLogger(__name__)


def all_job_histories(places: Places, since: float = -math.inf, until: float = math.inf) -> Iterator[JobHistory]:
    """Yield the runs that ended between the two times, in no order. Log and skip any that is out of bounds."""
    query = (
        "SELECT r.body, d.body FROM runs r NOT INDEXED LEFT JOIN decisions d ON d.id = r.decision AND d.uid = r.uid"
        " WHERE r.ended >= ? AND r.ended < ?"
    )
    left_out = 0
    try:
        with contextlib.closing(collector.open_beside(places)) as db:
            for run, decision in db.execute(query, (since, until)):
                try:
                    job_history = JobHistory(*checked_history(run, decision))
                except ValueError:
                    left_out += 1
                else:
                    yield job_history
        if left_out:
            warn_of_unreadable(places, left_out)
    except sqlite3.Error as error:
        raise schema.explained(places.store, error) from None


def warn_of_unreadable(places: Places, count: int) -> None:
    log.warning("%s: %d stored runs are unreadable or out of bounds, and are left out", places.store, count)


@contextlib.contextmanager
def knowledge_lookup(places: Places) -> Iterator[Callable[[int, str], Optional[Knowledge]]]:
    """Yield a function that returns what the store has learned of a uid and a signature."""
    with contextlib.closing(collector.open_beside(places)) as db:

        @functools.lru_cache(maxsize=20_000)
        def lookup(uid: int, signature: str) -> Optional[Knowledge]:
            query = "SELECT knowledge FROM signatures WHERE uid = ? AND signature = ? AND knowledge IS NOT NULL"
            return next((codec.loads(Knowledge, body) for (body,) in db.execute(query, (uid, signature))), None)

        yield lookup
