"""Picks the runs of a family or a pool from the store, and has `jobcache.learning` turn them into estimates."""

from __future__ import annotations

import heapq
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Optional

from jobcache.learning import pool, r_predict
from jobcache.learning.r_predict import Estimate, Knowledge, Sample

_NOT_FORGOTTEN = (
    "NOT EXISTS (SELECT 1 FROM signatures s"
    " WHERE s.uid = r.uid AND s.signature = r.signature AND s.forgotten_at >= r.ended)"
)


def knowledge_of(db: sqlite3.Connection, name: str) -> Knowledge:
    """For each server type. A name is that of a family or of a pool, never of both."""
    families = [_of_family(db, name, server_type) for server_type in _distinct(db, "server_type", "family = ?", name)]
    pools = [_of_pool(db, name, server_type) for server_type in _distinct(db, "server_type", "pool = ?", name)]
    return Knowledge(name, estimates=tuple(filter(None, [*families, *pools])))


def _of_family(db: sqlite3.Connection, name: str, server_type: str) -> Optional[Estimate]:
    samples = _samples(db, r_predict.HISTORY, "family = ? AND server_type = ?", name, server_type)
    return replace(r_predict.estimate_from(server_type, samples), variants=()) if samples else None


def _of_pool(db: sqlite3.Connection, name: str, server_type: str) -> Optional[Estimate]:
    of_pool = "pool = ? AND server_type = ?"
    of_user = f"{of_pool} AND uid = ?"

    def last_ended(uid: int) -> float:
        return float(db.execute(f"SELECT max(ended) FROM runs WHERE {of_user}", (name, server_type, uid)).fetchone()[0])

    users = heapq.nlargest(pool.MOST_USERS, _distinct(db, "uid", of_pool, name, server_type), key=last_ended)
    return pool.estimate_of(
        server_type, [_samples(db, r_predict.WINDOW, of_user, name, server_type, uid) for uid in users]
    )


def _samples(db: sqlite3.Connection, count: int, where: str, *values: object) -> list[Sample]:
    """The latest so many, oldest first."""
    query = f"SELECT sample FROM runs r WHERE {where} AND {_NOT_FORGOTTEN} ORDER BY ended DESC LIMIT {count}"
    rows = json.loads(f"[{','.join([text for (text,) in db.execute(query, values)])}]")
    return [Sample(*row) for row in reversed(rows)]


def _distinct(db: sqlite3.Connection, column: str, where: str, *values: object) -> Iterator[Any]:
    """One index seek for each value, where DISTINCT would walk every run."""
    query, value = f"SELECT min({column}) FROM runs WHERE {where} AND {column} > ?", -1 if column == "uid" else ""
    while (value := db.execute(query, (*values, value)).fetchone()[0]) is not None:
        yield value
