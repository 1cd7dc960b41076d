"""Finds the records of decisions: in the snapshot, which has each user's latest 10,000, and on their way to it."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator

from cachetools import LRUCache, TTLCache

from jobcache.shared_fs import snapshot, spool
from jobcore.files import finished_files
from jobcore.records import DecisionRecord
from jobcore.site.paths import Places

_RECENT_PAGES = 5
log = logging.getLogger(__name__)


class Decisions:
    """Finds published decisions by id, and remembers them. Several threads may use one."""

    def __init__(self, places: Places) -> None:
        self._snapshot, self._lock = places.snapshot, threading.Lock()
        self._found: LRUCache[tuple[int, str], DecisionRecord] = LRUCache(100_000)
        self._sought: TTLCache[tuple[int, str], bool] = TTLCache(1_000_000, ttl=3600)

    def find(self, uid: int, ids: Collection[str]) -> dict[str, DecisionRecord]:
        """Return the user's decisions that have these ids, by id. A page that cannot be read is passed over."""
        with self._lock:
            found = {name: self._found[uid, name] for name in ids if (uid, name) in self._found}
            wanted = set(ids) - found.keys()
            if not wanted:
                return found
            # One that was not there before can only have come since.
            most_pages = _RECENT_PAGES if all((uid, name) in self._sought for name in wanted) else None
            pages = snapshot.pages(self._snapshot, uid, "decisions")[:most_pages]
            # A run carries its decision, however many jobs its user has submitted since.
            for page in (*pages, *snapshot.pages(self._snapshot, uid, "runs")[:_RECENT_PAGES]):
                try:
                    for record in snapshot.decisions_on(page, wanted):
                        found[record.id] = self._found[uid, record.id] = record
                except OSError as error:
                    log.warning("%s", error)
                    most_pages = _RECENT_PAGES  # so that the rest do not count as sought
                wanted -= found.keys()
                if not wanted:
                    break
            if most_pages is None:
                self._sought.update({(uid, name): True for name in wanted})
            return found


def uncollected(places: Places) -> Iterator[DecisionRecord]:
    """Yield the decisions in this machine's outbox and in the spool, which the collector has not taken yet."""
    for directory in (places.outbox, places.spool):
        for path in finished_files(directory):
            with contextlib.suppress(OSError, ValueError, spool.NewerFormat):  # it has moved on, or is of no use here
                yield from (record for record in spool.read_batch(path) if isinstance(record, DecisionRecord))


def published(places: Places, uid: int) -> Iterator[DecisionRecord]:
    """Yield a user's decisions in the snapshot, newest first."""
    histories = snapshot.job_histories(places.snapshot, uid, "decisions")
    return (each.decision for each in histories if each.decision)


def has_dropped_some(places: Places, uid: int) -> bool:
    """Return whether the snapshot may no longer have this user's oldest decisions."""
    return len(snapshot.pages(places.snapshot, uid, "decisions")) >= snapshot.KEPT_PAGES
