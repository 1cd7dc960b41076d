"""Drops runs and decisions that are older than the site's `retention`."""

from __future__ import annotations

import json
import sqlite3

from jobcache.store import changes

_EXPIRED_AT_ONCE = 10_000


def expire(db: sqlite3.Connection, before: float) -> bool:
    """Drops some of the runs and decisions from before that time. Returns whether there may be more."""
    with db:
        # Without the ORDER BY, SQLite 3.26 finds no way to use that index, and fails.
        query = (
            "SELECT id, uid, serial, signature, family, pool FROM runs INDEXED BY runs_of_signature"
            " WHERE ended < ? ORDER BY uid LIMIT ?"
        )
        runs = db.execute(query, (before, _EXPIRED_AT_ONCE)).fetchall()
        for run, uid, serial, signature, *groups in runs:
            changes.touch_groups(db, groups)
            db.execute("DELETE FROM runs WHERE id = ?", (run,))
            db.execute("DELETE FROM parts WHERE run = ?", (run,))
            db.execute("DELETE FROM seen_parts WHERE run = ?", (run,))
            if serial >= 0:
                changes.touch_page(db, "runs", uid, serial)
            if signature:
                _expire_signature(db, uid, signature)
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
            changes.touch_page(db, "decisions", uid, serial)
            _expire_signature(db, uid, signature)
    return bool(runs or decisions)


def _expire_signature(db: sqlite3.Connection, uid: int, signature: str) -> None:
    changes.touch_signature(db, uid, signature)
    key = (uid, signature)
    if not db.execute("SELECT 1 FROM runs WHERE uid = ? AND signature = ?", key).fetchone():
        db.execute("DELETE FROM tunings WHERE uid = ? AND signature = ?", key)
        db.execute("UPDATE signatures SET label = '' WHERE uid = ? AND signature = ? AND pinned_mib IS NULL", key)
