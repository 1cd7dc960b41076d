"""Keeps the tally of each measured run, in the tables `tallies` and `tally_groups` that a report adds up."""

from __future__ import annotations

import logging
import sqlite3
import time
from typing import Optional

from cachetools import LRUCache

from jobcache.accounting.tally import COLUMNS, Accounted, Group, tally_of
from jobcache.store.decoding import checked_history
from jobcore.records import DecisionRecord, Run

UNREADABLE = "unreadable"  # the trait of a run that is damaged or out of bounds, and counts in no figure
_CACHED = 20_000
_ADD_GROUP = f"INSERT INTO tally_groups ({', '.join(Group._fields)}) VALUES ({', '.join('?' * len(Group._fields))})"
_FIND_GROUP = f"SELECT id FROM tally_groups WHERE {' AND '.join(f'{name} = ?' for name in Group._fields)}"
_KEY = ("group_id", "ended", "serial", "period")
_ADD_ROW = f"INSERT INTO tallies ({', '.join(_KEY + COLUMNS)}) VALUES ({', '.join('?' * len(_KEY + COLUMNS))})"
STORED_RUN = (
    "SELECT r.signature, r.ended, r.body, d.body FROM runs r"
    " LEFT JOIN decisions d ON d.id = r.decision AND d.uid = r.uid WHERE r.uid = ? AND r.serial = ?"
)
log = logging.getLogger(__name__)


class TallyWriter:
    """Writes tallies within one transaction. A run is known by its user and its serial."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._group_ids: LRUCache[Group, int] = LRUCache(_CACHED)

    def add(
        self, serial: int, run: Run, decision: Optional[DecisionRecord], accounted: Optional[Accounted] = None
    ) -> None:
        """Add the tally of a run that has none."""
        try:
            group, rows = tally_of(run, decision, accounted)
        except (ArithmeticError, ValueError):  # one odd record must not stop the collector
            log.exception("cannot add up job %s of uid %d", run.job_id, run.uid)
            self._add_unreadable(run.uid, serial, run.signature, run.ended)
            return
        group_id = self._id_of(group)
        for period, row in enumerate(rows):
            self._db.execute(_ADD_ROW, (group_id, run.ended, serial, period, *row))

    def renew(self, uid: int, serial: int, accounted: Optional[Accounted] = None) -> None:
        """Make a stored run's tally anew, from the run and its decision as they are now."""
        if (found := self._db.execute(STORED_RUN, (uid, serial)).fetchone()) is None:
            return
        signature, ended, *bodies = found
        drop(self._db, uid, serial, signature, ended)
        try:
            run, decision = checked_history(*bodies)
        except ValueError:
            self._add_unreadable(uid, serial, signature, ended)
        else:
            self.add(serial, run, decision, accounted)

    def _add_unreadable(self, uid: int, serial: int, signature: Optional[str], ended: float) -> None:
        group_id = self._id_of(Group(uid, signature or "", traits=f" {UNREADABLE} "))
        self._db.execute(f"INSERT INTO tallies ({', '.join(_KEY)}) VALUES (?, ?, ?, 0)", (group_id, ended, serial))

    def _id_of(self, group: Group) -> int:
        if (group_id := self._group_ids.get(group)) is None:
            found = self._db.execute(_FIND_GROUP, group).fetchone()
            group_id = self._group_ids[group] = (
                found[0] if found else self._db.execute(_ADD_GROUP, group).lastrowid or 0
            )
        return group_id


def drop(db: sqlite3.Connection, uid: int, serial: int, signature: Optional[str], ended: float) -> None:
    """Drop the tally of a run, if it has one."""
    db.execute(
        "DELETE FROM tallies WHERE group_id IN (SELECT id FROM tally_groups WHERE uid = ? AND signature = ?)"
        " AND ended = ? AND serial = ?",
        (uid, signature or "", ended, serial),
    )


def drop_empty_groups(db: sqlite3.Connection, uid: int, signature: Optional[str]) -> None:
    db.execute(
        "DELETE FROM tally_groups WHERE uid = ? AND signature = ?"
        " AND NOT EXISTS (SELECT 1 FROM tallies WHERE group_id = tally_groups.id)",
        (uid, signature or ""),
    )


def is_behind(db: sqlite3.Connection) -> bool:
    """Return whether an upgrade has left runs that have no tally yet."""
    return bool(db.execute("SELECT 1 FROM untallied").fetchone())


def catch_up(db: sqlite3.Connection, seconds: float) -> None:
    """Tally the runs that an upgrade has left, for at most so many seconds."""
    end, writer = time.monotonic() + seconds, TallyWriter(db)
    while time.monotonic() < end and (runs := db.execute("SELECT uid, serial FROM untallied LIMIT 100").fetchall()):
        for uid, serial in runs:
            writer.renew(uid, serial)
        db.executemany("DELETE FROM untallied WHERE uid = ? AND serial = ?", runs)
