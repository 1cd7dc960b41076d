"""Picks a signature's runs from the store, and has `jobcache.learning` turn them into estimates."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from jobcache import codec
from jobcache.learning import r_opt, r_predict, walltime
from jobcache.learning.r_predict import Knowledge, Sample
from jobcache.records import Run, Tuned
from jobcache.store import groups


def knowledge_of(db: sqlite3.Connection, uid: int, signature: str) -> Knowledge:
    """From the signature's runs since it was last forgotten, for each server type."""
    if uid == r_predict.GROUPS_UID:
        return groups.knowledge_of(db, signature)
    label, pinned, since = db.execute(
        "SELECT label, pinned_mib, forgotten_at FROM signatures WHERE uid = ? AND signature = ?", (uid, signature)
    ).fetchone()
    estimates = (_estimate(db, uid, signature, name, since) for name in _server_types(db, uid, signature))
    return Knowledge(signature, label, tuple(filter(None, estimates)), pinned)


def _estimate(
    db: sqlite3.Connection, uid: int, signature: str, server_type: str, since: float
) -> Optional[r_predict.Estimate]:
    key, where = (uid, signature, server_type, since), "WHERE uid = ? AND signature = ? AND server_type = ?"

    def latest(count: int, which: str = "1", column: str = "body") -> list[str]:
        query = f"SELECT {column} FROM runs {where} AND ended > ? AND {which} ORDER BY ended DESC LIMIT {count}"
        return [text for (text,) in db.execute(query, key)][::-1]

    def runs(count: int, which: str = "1") -> list[Run]:
        return [codec.loads(Run, body) for body in latest(count, which)]

    def samples(count: int, which: str = "1") -> list[Sample]:
        rows = json.loads(f"[{','.join(latest(count, which, 'coalesce(sample, body)'))}]")
        return [Sample(*r) if isinstance(r, list) else r_predict.sample_of(codec.decode(Run, r)) for r in rows]

    history = samples(r_predict.HISTORY)
    if not history:
        return None
    anchors = samples(1, "anchors") if any(sample.saw_less for sample in history) else []
    estimate = r_predict.estimate_from(server_type, history, *(anchor.demand_mib for anchor in anchors))
    if history[-1].reruns:
        estimate = replace(estimate, walltime=walltime.plan(runs(r_predict.HISTORY)))
    tuned = db.execute(f"SELECT body FROM tunings {where} AND time > ?", key).fetchone()
    special = runs(r_opt.WINDOW, "evidence")
    if not (tuned or special):  # then no run has been let below its demand on purpose
        return estimate
    recent = list(filter(r_predict.is_usable, runs(r_predict.WINDOW)))
    return replace(estimate, evidence=r_opt.gather(recent, special, tuned and codec.loads(Tuned, tuned[0])))


def _server_types(db: sqlite3.Connection, uid: int, signature: str) -> Iterator[str]:
    # One index seek for each type, where DISTINCT would walk every run of the signature.
    following = "SELECT min(server_type) FROM runs WHERE uid = ? AND signature = ? AND server_type > ?"
    name = ""
    while (name := db.execute(following, (uid, signature, name)).fetchone()[0]) is not None:
        yield name
