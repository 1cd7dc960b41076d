"""Reads the runs in the store and what was learned from them, beside the collector and without holding it up."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Optional

from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs.snapshot import JobHistory
from jobcache.store import collector, schema
from jobcore import bounds, codec
from jobcore.records import DecisionRecord, Run, Source
from jobcore.site.paths import Places

_OPENINGS = {
    Source.PREDICTED: "R_predict",
    Source.OPTIMAL: "R_opt",
    Source.PINNED: "pinned",
    Source.PROBED: "asked for",
}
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
                    job_history = _checked(run, decision)
                except ValueError:
                    left_out += 1
                else:
                    yield job_history
        if left_out:
            log.warning("%s: %d stored runs are unreadable or out of bounds, and are left out", places.store, left_out)
    except sqlite3.Error as error:
        raise schema.explained(places.store, error) from None


def _checked(run_json: str, decision_json: Optional[str]) -> JobHistory:
    """Decode a stored run and its decision, and check their bounds, which release ab691ba did not do."""
    run, decision = codec.loads(Run, run_json), codec.loads(DecisionRecord, decision_json) if decision_json else None
    bounds.check(run)
    return JobHistory(run, _upgraded(decision) if decision and not bounds.fault_of(decision) else None)


def _upgraded(record: DecisionRecord) -> DecisionRecord:
    """Return a decision with the source of each learned value, which ab691ba stored only in the reason's words."""
    if record.notation or not record.outcome.changes:
        return record
    changes = tuple(
        replace(change, source=next((kind for kind, text in _OPENINGS.items() if change.reason.startswith(text)), None))
        for change in record.outcome.changes
    )
    return replace(record, outcome=replace(record.outcome, changes=changes))


@contextlib.contextmanager
def knowledge_lookup(places: Places) -> Iterator[Callable[[int, str], Optional[Knowledge]]]:
    """Yield a function that returns what the store has learned of a uid and a signature."""
    with contextlib.closing(collector.open_beside(places)) as db:

        @functools.lru_cache(maxsize=20_000)
        def lookup(uid: int, signature: str) -> Optional[Knowledge]:
            query = "SELECT knowledge FROM signatures WHERE uid = ? AND signature = ? AND knowledge IS NOT NULL"
            return next((codec.loads(Knowledge, body) for (body,) in db.execute(query, (uid, signature))), None)

        yield lookup
