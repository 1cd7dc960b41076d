"""Picks the runs of a signature, family, pool or prior from the store, for `jobcache.learning` to learn from."""

from __future__ import annotations

import heapq
import json
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Optional

from jobcache.learning import prior, r_opt, r_predict
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.learning.samples import WINDOW, Sample, is_usable, sample_of
from jobcache.learning.walltime import planning
from jobcache.store.decoding import decoded_samples
from jobcore import codec
from jobcore.records import Run, SchedulerLimits, Tuned

_GOES_ON = """instr(body, '"goes_on":true')"""
_JOB_ID = re.compile(r'"job_id":("[^"]*")')
_MOST_STOPS = 5000  # the latest attempts that a walltime plan ended, among which a job's earlier ones are sought
_NOT_FORGOTTEN = (
    "NOT EXISTS (SELECT 1 FROM signatures s"
    " WHERE s.uid = r.uid AND s.signature = r.signature AND s.forgotten_at >= r.ended)"
)


def knowledge_of(db: sqlite3.Connection, uid: int, signature: str) -> Knowledge:
    """Return the estimates for each server type, from the signature's runs since it was last forgotten."""
    if uid == r_predict.GROUPS_UID and signature == prior.SITE:
        return _site_prior(db)
    if uid == r_predict.GROUPS_UID and (of_uid := prior.uid_in(signature)) is not None:
        return _user_prior(db, of_uid)
    if uid == r_predict.GROUPS_UID:
        return _knowledge_of_group(db, signature)
    label, pinned, since = db.execute(
        "SELECT label, pinned_mib, forgotten_at FROM signatures WHERE uid = ? AND signature = ?", (uid, signature)
    ).fetchone()
    server_types = list(_distinct(db, "server_type", "uid = ? AND signature = ?", uid, signature))
    server_types += _distinct(db, "server_type", "uid = ? AND signature = ?", uid, signature, table="running")
    estimates = (_estimate(db, uid, signature, name, since) for name in sorted(set(server_types)))
    return Knowledge(signature, label, tuple(filter(None, estimates)), pinned)


def _estimate(db: sqlite3.Connection, uid: int, signature: str, server_type: str, since: float) -> Optional[Estimate]:
    key, where = (uid, signature, server_type, since), "WHERE uid = ? AND signature = ? AND server_type = ?"

    def latest(count: int, which: str = "1", column: str = "body") -> list[str]:
        query = f"SELECT {column} FROM runs {where} AND ended > ? AND {which} ORDER BY ended DESC LIMIT {count}"
        return [text for (text,) in db.execute(query, key)][::-1]

    def runs(count: int, which: str = "1") -> list[Run]:
        return [codec.loads(Run, body) for body in latest(count, which)]

    def samples(count: int, which: str = "1") -> list[Sample]:
        return decoded_samples(latest(count, which, "coalesce(sample, body)"))

    history = samples(r_predict.HISTORY)
    query = f"SELECT sample FROM running {where} AND ended > ? ORDER BY ended DESC LIMIT {WINDOW // 2}"
    running = decoded_samples([text for (text,) in db.execute(query, key)])
    if not history:
        return r_predict.estimate_from(server_type, running[::-1]) if running else None
    attempts = runs(r_predict.HISTORY) if any(sample.reruns for sample in history) else []
    if any(run.attempt or run.goes_on for run in attempts):
        # Many jobs that are still under way must not crowd out those that have ended.
        ends = runs(r_predict.HISTORY, f"NOT {_GOES_ON}")
        earlier = _earlier_attempts(ends, latest(_MOST_STOPS, _GOES_ON))
        attempts = sorted({run.id: run for run in (*attempts, *ends, *earlier)}.values(), key=lambda run: run.ended)
        history = list(map(sample_of, planning.joined(attempts)))
    history = sorted(history + running, key=lambda sample: sample.ended) if running else history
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


def _user_prior(db: sqlite3.Connection, uid: int) -> Knowledge:
    """Return a user's prior, with what the latest run on each server type found of the scheduler's limits."""
    rows = []
    for which, order in (("serial >= 0", "DESC"), ("serial < 0", "ASC")):  # the latest measured, and imported
        rows += db.execute(
            f"SELECT ended, server_type, coalesce(sample, body) FROM runs r INDEXED BY runs_of_user WHERE uid = ?"
            f" AND {which} AND {_NOT_FORGOTTEN} ORDER BY serial {order} LIMIT {prior.HISTORY}",
            (uid,),
        ).fetchall()
    query = f"SELECT ended, server_type, sample FROM running r WHERE uid = ? AND {_NOT_FORGOTTEN}"
    rows = sorted(rows + db.execute(query, (uid,)).fetchall())[-prior.HISTORY :]
    samples = decoded_samples([text for _, _, text in rows])
    limits = {row[1]: sample.scheduler_limits for row, sample in zip(rows, samples) if sample.asked_mib}
    limits.pop(r_predict.ANY_SERVER_TYPE, None)
    return Knowledge(prior.name_of(uid), estimates=_nodes(limits), prior=prior.of_user(samples))


def _site_prior(db: sqlite3.Connection) -> Knowledge:
    """Return the site's prior from the users', which have to be up to date, and the limits that any has met."""
    query = "SELECT knowledge FROM signatures WHERE uid = ? AND signature > ? AND signature < ? AND knowledge NOT NULL"
    bodies = db.execute(query, (r_predict.GROUPS_UID, f"{prior.SITE}-", f"{prior.SITE}."))
    users = [codec.loads(Knowledge, body) for (body,) in bodies]
    found = [estimate for user in users for estimate in user.estimates]
    found.sort(key=lambda estimate: estimate.scheduler_limits is not SchedulerLimits.NONE)
    limits = {estimate.server_type: estimate.scheduler_limits.value for estimate in found}
    priors = [user.prior for user in users if user.prior]
    return Knowledge(prior.SITE, estimates=_nodes(limits), prior=prior.of_site(priors))


def _nodes(limits: Mapping[str, str]) -> tuple[Estimate, ...]:
    """Return estimates that say only whether the scheduler limits memory on each server type.

    Limits that a sidecar cannot change are left to the nodes' own reports, since a user's latest run may be old.
    """
    kinds = {SchedulerLimits.NONE.value: SchedulerLimits.NONE}
    return tuple(
        Estimate(name, 0, scheduler_limits=kinds.get(found, SchedulerLimits.CHANGEABLE))
        for name, found in sorted(limits.items())
    )


def _samples(db: sqlite3.Connection, count: int, where: str, *values: object) -> list[Sample]:
    """Return the samples of the latest `count` runs that match the condition, oldest first."""
    query = f"SELECT sample FROM runs r WHERE {where} AND {_NOT_FORGOTTEN} ORDER BY ended DESC LIMIT {count}"
    return decoded_samples([text for (text,) in db.execute(query, values)])[::-1]


def _distinct(db: sqlite3.Connection, column: str, where: str, *values: object, table: str = "runs") -> Iterator[Any]:
    """Yield a column's distinct values with one index seek for each, where DISTINCT would walk every run."""
    query, value = f"SELECT min({column}) FROM {table} WHERE {where} AND {column} > ?", -1 if column == "uid" else ""
    while (value := db.execute(query, (*values, value)).fetchone()[0]) is not None:
        yield value
