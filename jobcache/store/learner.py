"""Picks the runs of a signature, family or pool from the store, and has `jobcache.learning` make estimates of them."""

from __future__ import annotations

import heapq
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Optional

from jobcache.learning import r_opt, r_predict
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.learning.samples import WINDOW, Sample, is_usable, sample_of
from jobcache.learning.walltime import planning
from jobcore import codec
from jobcore.records import Run, Tuned

_GOES_ON = """instr(body, '"goes_on":true')"""
_JOB_ID = re.compile(r'"job_id":("[^"]*")')
_MOST_STOPS = 5000  # the latest attempts that a walltime plan ended, among which a job's earlier ones are sought
_NOT_FORGOTTEN = (
    "NOT EXISTS (SELECT 1 FROM signatures s"
    " WHERE s.uid = r.uid AND s.signature = r.signature AND s.forgotten_at >= r.ended)"
)


def knowledge_of(db: sqlite3.Connection, uid: int, signature: str) -> Knowledge:
    """Return the estimates for each server type, from the signature's runs since it was last forgotten."""
    if uid == r_predict.GROUPS_UID:
        return _knowledge_of_group(db, signature)
    label, pinned, since = db.execute(
        "SELECT label, pinned_mib, forgotten_at FROM signatures WHERE uid = ? AND signature = ?", (uid, signature)
    ).fetchone()
    server_types = _distinct(db, "server_type", "uid = ? AND signature = ?", uid, signature)
    estimates = (_estimate(db, uid, signature, name, since) for name in server_types)
    return Knowledge(signature, label, tuple(filter(None, estimates)), pinned)


def _estimate(db: sqlite3.Connection, uid: int, signature: str, server_type: str, since: float) -> Optional[Estimate]:
    key, where = (uid, signature, server_type, since), "WHERE uid = ? AND signature = ? AND server_type = ?"

    def latest(count: int, which: str = "1", column: str = "body") -> list[str]:
        query = f"SELECT {column} FROM runs {where} AND ended > ? AND {which} ORDER BY ended DESC LIMIT {count}"
        return [text for (text,) in db.execute(query, key)][::-1]

    def runs(count: int, which: str = "1") -> list[Run]:
        return [codec.loads(Run, body) for body in latest(count, which)]

    def samples(count: int, which: str = "1") -> list[Sample]:
        rows = json.loads(f"[{','.join(latest(count, which, 'coalesce(sample, body)'))}]")
        return [Sample(*r) if isinstance(r, list) else sample_of(codec.decode(Run, r)) for r in rows]

    history = samples(r_predict.HISTORY)
    if not history:
        return None
    attempts = runs(r_predict.HISTORY) if any(sample.reruns for sample in history) else []
    if any(run.attempt or run.goes_on for run in attempts):
        # Many jobs that are still under way must not crowd out those that have ended.
        ends = runs(r_predict.HISTORY, f"NOT {_GOES_ON}")
        earlier = _earlier_attempts(ends, latest(_MOST_STOPS, _GOES_ON))
        attempts = sorted({run.id: run for run in (*attempts, *ends, *earlier)}.values(), key=lambda run: run.ended)
        history = list(map(sample_of, planning.joined(attempts)))
    anchors = samples(1, "anchors") if any(sample.saw_less for sample in history) else []
    estimate = r_predict.estimate_from(server_type, history, *(anchor.demand_mib for anchor in anchors))
    estimate = codec.changed(estimate, latest_job=json.loads(latest(1)[0])["job_id"])
    if attempts:
        estimate = replace(estimate, walltime=planning.plan(attempts))
    tuned = db.execute(f"SELECT body FROM tunings {where} AND time > ?", key).fetchone()
    special = runs(r_opt.WINDOW, "evidence")
    if not (tuned or special):  # then no run has been let below its demand on purpose
        return estimate
    recent = list(filter(is_usable, runs(WINDOW)))
    return replace(estimate, evidence=r_opt.gather(recent, special, tuned and codec.loads(Tuned, tuned[0])))


def _earlier_attempts(ends: Sequence[Run], bodies: Sequence[str]) -> Iterator[Run]:
    """Yield the runs among `bodies` that belong to the jobs of `ends`. Decoding all would take too long."""
    jobs = {json.dumps(run.job_id) for run in ends if run.attempt}
    return (codec.loads(Run, body) for body in bodies if (job := _JOB_ID.search(body)) and job[1] in jobs)


def _knowledge_of_group(db: sqlite3.Connection, name: str) -> Knowledge:
    """Return the estimates of a family or a pool for each server type. No name belongs to both."""
    families = [_of_family(db, name, server_type) for server_type in _distinct(db, "server_type", "family = ?", name)]
    pools = [_of_pool(db, name, server_type) for server_type in _distinct(db, "server_type", "pool = ?", name)]
    return Knowledge(name, estimates=tuple(filter(None, [*families, *pools])))


def _of_family(db: sqlite3.Connection, name: str, server_type: str) -> Optional[Estimate]:
    samples = _samples(db, r_predict.HISTORY, "family = ? AND server_type = ?", name, server_type)
    return r_predict.family_estimate_from(server_type, samples)


def _of_pool(db: sqlite3.Connection, name: str, server_type: str) -> Optional[Estimate]:
    of_pool = "pool = ? AND server_type = ?"
    of_user = f"{of_pool} AND uid = ?"

    def last_ended(uid: int) -> float:
        return float(db.execute(f"SELECT max(ended) FROM runs WHERE {of_user}", (name, server_type, uid)).fetchone()[0])

    users = heapq.nlargest(r_predict.POOL_USERS, _distinct(db, "uid", of_pool, name, server_type), key=last_ended)
    return r_predict.pool_estimate_from(
        server_type, [_samples(db, WINDOW, of_user, name, server_type, uid) for uid in users]
    )


def _samples(db: sqlite3.Connection, count: int, where: str, *values: object) -> list[Sample]:
    """Return the samples of the latest `count` runs that match the condition, oldest first."""
    query = f"SELECT sample FROM runs r WHERE {where} AND {_NOT_FORGOTTEN} ORDER BY ended DESC LIMIT {count}"
    rows = json.loads(f"[{','.join([text for (text,) in db.execute(query, values)])}]")
    return [Sample(*row) for row in reversed(rows)]


def _distinct(db: sqlite3.Connection, column: str, where: str, *values: object) -> Iterator[Any]:
    """Yield a column's distinct values with one index seek for each, where DISTINCT would walk every run."""
    query, value = f"SELECT min({column}) FROM runs WHERE {where} AND {column} > ?", -1 if column == "uid" else ""
    while (value := db.execute(query, (*values, value)).fetchone()[0]) is not None:
        yield value
