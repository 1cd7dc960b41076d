"""The collector's SQLite database, on its own disk: every run and decision, and what is learned from them."""

from __future__ import annotations

import collections
import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Optional

from jobcache.shared_fs.snapshot import Obstacles
from jobcache.shared_fs.spool import Entry
from jobcache.store import changes, intake, learner, schema, tallies
from jobcache.store.changes import PAGE
from jobcache.store.intake import KnownEnds
from jobcore import codec
from jobcore.records import Fault, KilledRun, Run

NODE_SILENCE_S = 3 * 86400  # after which a host no longer counts towards its server type
MAX_CASUALTIES = 1000  # of each user
_CACHE_KIB = 170_000  # the indexes of a million runs
log = logging.getLogger(__name__)


class Store:
    """A connection to the store. Each method is one transaction."""

    def __init__(self, path: Path) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._db = sqlite3.connect(path)
        schema.upgrade(self._db, path)
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    def close(self) -> None:
        self._db.close()

    def add(self, batches: Iterable[tuple[str, Iterable[Entry]]]) -> None:
        """Take in named batches, all or none. A batch that was taken in before is skipped."""
        with self._db:
            writer = intake.Writer(self._db)
            for name, records in batches:
                if self._db.execute("INSERT OR IGNORE INTO batches VALUES (?)", (name,)).rowcount:
                    for record in records:
                        writer.add(record)
            writer.finish()

    def has_batch(self, name: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM batches WHERE name = ?", (name,)).fetchone())

    def is_new(self) -> bool:
        """Return whether the store has just been made, and `mark_used` has not been called since."""
        return bool(self._db.execute("SELECT 1 FROM unused").fetchone())

    def mark_used(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM unused")

    def add_imported(self, runs: Iterable[Run], memory: Optional[KnownEnds] = None) -> int:
        """Add imported runs, and return how many were new."""
        with self._db:
            return sum(map(intake.Writer(self._db, memory).add_imported, runs))

    def tally_older_runs(self, seconds: float) -> bool:
        """Tally runs that an upgrade has left, for at most so many seconds. Return whether any are still left."""
        with self._db:
            tallies.catch_up(self._db, seconds)
        return tallies.is_behind(self._db)

    def relearn(self) -> int:
        """Bring the changed signatures up to date, and return how many there are."""
        count = 0
        with self._db:
            changes.touch_priors(self._db)
            # In this order the site's prior comes after the users', of which it is made.
            query = "SELECT uid, signature FROM stale_signatures ORDER BY uid, signature DESC"
            for uid, signature in self._db.execute(query):
                body = self._learned(uid, signature)
                self._db.execute(
                    "UPDATE signatures SET knowledge = ? WHERE uid = ? AND signature = ?", (body, uid, signature)
                )
                count += 1
        return count

    def _learned(self, uid: int, signature: str) -> Optional[str]:
        try:
            knowledge = learner.knowledge_of(self._db, uid, signature)
        except (ArithmeticError, ValueError, TypeError, LookupError):  # its jobs then keep their requests
            log.exception("cannot learn from the runs of signature %s of uid %d", signature, uid)
            intake.Writer(self._db).add(Fault.here("not-learned"))
            return None
        return codec.dumps(knowledge) if knowledge.estimates or knowledge.pinned_mib or knowledge.prior else None

    def newly_learned(self) -> Iterator[tuple[int, str, Optional[str]]]:
        """Yield the uid, signature and Knowledge as JSON of each signature changed since the last snapshot."""
        yield from self._db.execute(
            "SELECT uid, signature, knowledge FROM stale_signatures CROSS JOIN signatures USING (uid, signature)"
        )

    def everything_learned(self) -> Iterator[tuple[int, str, Optional[str]]]:
        """Yield the uid, signature and Knowledge as JSON of every signature of which anything is known."""
        yield from self._db.execute("SELECT uid, signature, knowledge FROM signatures WHERE knowledge IS NOT NULL")

    def stale_pages(self) -> list[tuple[str, int, int]]:
        """Return the kind, uid and number of each page that has changed since it was published."""
        return self._db.execute("SELECT kind, uid, page FROM stale_pages ORDER BY kind, uid, page").fetchall()

    def touch_all_pages(self, latest: int) -> None:
        """Mark each user's latest pages as unpublished, for a snapshot that starts from nothing."""
        with self._db:
            for kind in ("runs", "decisions"):
                for uid, last in self._db.execute(f"SELECT uid, max(serial) FROM {kind} GROUP BY uid").fetchall():
                    for page in range(max(0, last // PAGE - latest + 1), last // PAGE + 1):
                        changes.touch_page(self._db, kind, uid, page * PAGE)

    def touch_page(self, kind: str, uid: int, page: int) -> None:
        """Mark a page to be published again."""
        with self._db:
            changes.touch_page(self._db, kind, uid, page * PAGE)

    def page(self, kind: str, uid: int, page: int) -> list[str]:
        """Return a page's lines: JSON `[run, decision]` for each run, or `[null, decision]` for each decision."""
        query = {
            "runs": "SELECT t.body, d.body FROM runs t LEFT JOIN decisions d ON d.id = t.decision AND d.uid = t.uid",
            "decisions": "SELECT NULL, t.body FROM decisions t",
        }[kind]
        rows = self._db.execute(
            f"{query} WHERE t.uid = ? AND t.serial BETWEEN ? AND ? ORDER BY t.serial",
            (uid, page * PAGE, page * PAGE + PAGE - 1),
        )
        return [f"[{run or 'null'},{decision or 'null'}]" for run, decision in rows]

    def is_full(self, kind: str, uid: int, page: int) -> bool:
        """Return whether the user's next record goes on a later page than this one."""
        return changes.next_serial(self._db, kind, uid) >= (page + 1) * PAGE

    def mark_published(self, but: Iterable[tuple[str, int, int]] = ()) -> None:
        """Forget what has changed, except for the pages in `but`, which are still to be written."""
        with self._db:
            self._db.execute(
                "DELETE FROM signatures WHERE (uid, signature) IN (SELECT uid, signature FROM stale_signatures)"
                " AND knowledge IS NULL AND label = '' AND pinned_at = 0 AND forgotten_at = 0"
            )
            self._db.execute("DELETE FROM stale_signatures")
            self._db.execute("DELETE FROM stale_pages")
            self._db.executemany("INSERT INTO stale_pages VALUES (?, ?, ?)", but)

    def expire(self, before: float) -> bool:
        """Drop some of the runs and decisions from before that time. Return whether there may be more."""
        return changes.expire(self._db, before)

    def forget_batches(self, before: str) -> None:
        """Forget the names of batches that sort before this one. Such a batch would be taken in again."""
        with self._db:
            self._db.execute("DELETE FROM batches WHERE name < ?", (before,))

    def killed_runs(self) -> list[KilledRun]:
        """Return the runs that were killed within an hour of the latest one, newest first, and drop the rest."""
        kept: list[KilledRun] = []
        counts: collections.Counter[int] = collections.Counter()
        with self._db:
            query = "DELETE FROM casualties WHERE ended < (SELECT min(max(ended), ?) FROM casualties) - 3600"
            self._db.execute(query, (time.time(),))
            for run, body in self._db.execute("SELECT run, body FROM casualties ORDER BY ended DESC").fetchall():
                killed = codec.loads(KilledRun, body)
                counts[killed.uid] += 1
                if counts[killed.uid] <= MAX_CASUALTIES:
                    kept.append(killed)
                else:
                    self._db.execute("DELETE FROM casualties WHERE run = ?", (run,))
                    intake.Writer(self._db).add(Fault.here("kill-unheard"))
        return kept

    def faults(self) -> list[Fault]:
        rows = self._db.execute("SELECT last, host, kind, count FROM faults ORDER BY host, kind")
        return [Fault(*row) for row in rows]

    def swapping(self) -> tuple[tuple[str, str], ...]:
        """Return each server type with why its jobs cannot go below their demand, or with "" if they can."""
        return self._by_server_type(
            "coalesce(min(lack || ' on ' || host), CASE WHEN min(swap_tier) < max(swap_tier)"
            " THEN 'its nodes swap in different ways, such as ' || min(swap_tier || ' on ' || host) || ' and '"
            " || max(swap_tier || ' on ' || host) END, '')"
        )

    def unprotected(self) -> Obstacles:
        """Return each server type with a node that cannot protect a lowered job, and one that cannot add time."""
        found = self._by_server_type("min(host || ': ' || no_lending), min(host || ': ' || no_credit)")
        return tuple(row for row in found if any(row[1:]))

    def _by_server_type(self, columns: str) -> tuple[Any, ...]:
        """Return a row for each server type, with these aggregates over its nodes that are still heard from."""
        query = (
            f"SELECT server_type, {columns} FROM nodes WHERE heard > (SELECT max(heard) FROM nodes) - ?"
            " GROUP BY server_type ORDER BY server_type"
        )
        return tuple(self._db.execute(query, (NODE_SILENCE_S,)))
