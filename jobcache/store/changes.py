"""Marks the signatures and pages that have changed since they were published, and drops records that have expired."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable
from typing import Optional

from jobcache.learning import prior
from jobcache.learning.r_predict import GROUPS_UID
from jobcache.store import tallies

PAGE = 100  # records
_EXPIRED_AT_ONCE = 10_000


def next_serial(db: sqlite3.Connection, table: str, uid: int) -> int:
    """Return the number of the user's next run or decision. Imported runs have negative numbers."""
    last = db.execute(f"SELECT max(serial) FROM {table} WHERE uid = ?", (uid,)).fetchone()[0]
    return 0 if last is None else max(int(last) + 1, 0)


def touch_page(db: sqlite3.Connection, kind: str, uid: int, serial: int) -> None:
    """Mark the page that holds this record."""
    db.execute("INSERT OR IGNORE INTO stale_pages VALUES (?, ?, ?)", (kind, uid, serial // PAGE))


def touch_signature(db: sqlite3.Connection, uid: int, signature: str) -> None:
    """Mark a signature to be learned again."""
    db.execute("INSERT OR IGNORE INTO signatures (uid, signature) VALUES (?, ?)", (uid, signature))
    db.execute("INSERT OR IGNORE INTO stale_signatures VALUES (?, ?)", (uid, signature))


def touch_groups(db: sqlite3.Connection, names: Iterable[Optional[str]]) -> None:
    """Mark a run's family and pool, where it has them, to be learned again."""
    for name in filter(None, names):
        touch_signature(db, GROUPS_UID, name)


def touch_priors(db: sqlite3.Connection) -> None:
    """Mark the prior of each user who has a changed signature. Users with no account here have none."""
    users = db.execute("SELECT DISTINCT uid FROM stale_signatures WHERE uid < ?", (GROUPS_UID,)).fetchall()
    touch_groups(db, [prior.name_of(uid) for (uid,) in users])
    if db.execute(
        "SELECT 1 FROM stale_signatures WHERE uid = ? AND signature > ?", (GROUPS_UID, prior.SITE)
    ).fetchone():
        touch_signature(db, GROUPS_UID, prior.SITE)


def expire(db: sqlite3.Connection, before: float) -> bool:
    """Drop some of the runs and decisions from before that time. Return whether there may be more."""
    with db:
        # Without the ORDER BY, SQLite 3.26 finds no way to use that index, and fails.
        query = (
            "SELECT id, uid, serial, signature, ended, family, pool FROM runs INDEXED BY runs_of_signature"
            " WHERE ended < ? ORDER BY uid LIMIT ?"
        )
        runs = db.execute(query, (before, _EXPIRED_AT_ONCE)).fetchall()
        for run, uid, serial, signature, ended, *groups in runs:
            touch_groups(db, groups)
            db.execute("DELETE FROM runs WHERE id = ?", (run,))
            db.execute("DELETE FROM parts WHERE run = ?", (run,))
            db.execute("DELETE FROM seen_parts WHERE run = ?", (run,))
            if serial >= 0:
                touch_page(db, "runs", uid, serial)
                tallies.drop(db, uid, serial, signature, ended)
                tallies.drop_empty_groups(db, uid, signature)
            if signature:
                _expire_signature(db, uid, signature)
        for uid, signature in db.execute("SELECT uid, signature FROM running WHERE ended < ?", (before,)).fetchall():
            touch_signature(db, uid, signature)  # its node has never reported its end
        db.execute("DELETE FROM running WHERE ended < ?", (before,))
        # Decisions lie in the order in which they came, which is near enough that of their times.
        oldest = db.execute(
            "SELECT id, uid, serial, body FROM decisions d"
            " WHERE NOT EXISTS (SELECT 1 FROM runs WHERE decision = d.id)"
            " ORDER BY rowid LIMIT ?",
            (_EXPIRED_AT_ONCE,),
        ).fetchall()
        decisions = [(*row[:3], data["signature"]) for row in oldest if (data := json.loads(row[3]))["time"] < before]
        for decision, uid, serial, signature in decisions:
            db.execute("DELETE FROM decisions WHERE id = ?", (decision,))
            touch_page(db, "decisions", uid, serial)
            _expire_signature(db, uid, signature)
    return bool(runs or decisions)


def _expire_signature(db: sqlite3.Connection, uid: int, signature: str) -> None:
    touch_signature(db, uid, signature)
    key = (uid, signature)
    if not db.execute("SELECT 1 FROM runs WHERE uid = ? AND signature = ?", key).fetchone():
        db.execute("DELETE FROM tunings WHERE uid = ? AND signature = ?", key)
        db.execute("UPDATE signatures SET label = '' WHERE uid = ? AND signature = ? AND pinned_mib IS NULL", key)
