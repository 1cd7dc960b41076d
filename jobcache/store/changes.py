"""Marks what has changed in the store since it was last published: signatures, and pages of a user's records."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from typing import Optional

from jobcache.learning.r_predict import GROUPS_UID

PAGE = 100  # records


def next_serial(db: sqlite3.Connection, table: str, uid: int) -> int:
    """The number of the user's next run or decision. Imported runs have negative ones."""
    last = db.execute(f"SELECT max(serial) FROM {table} WHERE uid = ?", (uid,)).fetchone()[0]
    return 0 if last is None else max(int(last) + 1, 0)


def touch_page(db: sqlite3.Connection, kind: str, uid: int, serial: int) -> None:
    """Mark the page that holds this record."""
    db.execute("INSERT OR IGNORE INTO stale_pages VALUES (?, ?, ?)", (kind, uid, serial // PAGE))


def touch_signature(db: sqlite3.Connection, uid: int, signature: str) -> None:
    """Mark it to be learned again."""
    db.execute("INSERT OR IGNORE INTO signatures (uid, signature) VALUES (?, ?)", (uid, signature))
    db.execute("INSERT OR IGNORE INTO stale_signatures VALUES (?, ?)", (uid, signature))


def touch_groups(db: sqlite3.Connection, names: Iterable[Optional[str]]) -> None:
    """Mark a run's family and pool, where it has them, to be learned again."""
    for name in filter(None, names):
        touch_signature(db, GROUPS_UID, name)
