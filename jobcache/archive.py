"""Reads every run in the store, beside the collector and without holding it up."""

from __future__ import annotations

import contextlib
import math
import sqlite3
from collections.abc import Iterator

from jobcache import codec, collector
from jobcache.errors import JobfitError
from jobcache.places import Places
from jobcache.records import DecisionRecord, Run
from jobcache.snapshot import Story


def all_stories(places: Places, since: float = -math.inf, until: float = math.inf) -> Iterator[Story]:
    """Of the runs that ended between the two times, in no order."""
    query = (
        "SELECT r.body, d.body FROM runs r NOT INDEXED LEFT JOIN decisions d ON d.id = r.decision AND d.uid = r.uid"
        " WHERE r.ended >= ? AND r.ended < ?"
    )
    try:
        with contextlib.closing(collector.open_beside(places)) as db:
            for run, decision in db.execute(query, (since, until)):
                yield Story(codec.loads(Run, run), decision and codec.loads(DecisionRecord, decision))
    except sqlite3.Error as error:
        raise JobfitError(f"{places.store}: {error}; check the disk, or restore a backup") from None
