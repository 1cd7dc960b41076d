"""Answers a user's queries of the history: `why`, `top`, `report`, `cache` and `off --restore JOBID`."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from dataclasses import replace
from typing import Optional

from esub.service import job_search, restores, running_jobs
from esub.service.access import Caller, Refused
from esub.service.job_search import MAX_HISTORIES
from jobcache.learning.r_predict import Knowledge
from jobcache.learning.walltime.planning import durations
from jobcache.shared_fs import snapshot, spool
from jobcache.shared_fs.mirror import Mirror
from jobcore import codec
from jobcore.errors import InputError, JobfitError
from jobcore.records import Forget, Pin, Tuned
from jobcore.service.wire import Message
from jobcore.site.model import Site
from jobcore.site.paths import Places

WRITING = ("pin", "forget", "tuned")
_OF_JOBS = ("why", "claimants", "users", "runs", "running")
OPERATIONS = (*_OF_JOBS, "list", "show", "durations", "restorable", "opt-out", *WRITING)
MAX_LISTED = 10_000  # in one reply; the next goes on `after` its last signature
MAX_TUNED = 100
MAX_TIMED = 1000


def consult(places: Places, caller_uid: int, message: Message, site: Optional[Site] = None) -> Message:
    """Answer a query, with JSON under `result`. `esub.service.access` says who may name another user."""
    try:
        caller = Caller(caller_uid, places, site or Site())
        named = _number(message, "uid")
        uid = caller_uid if named is None else named
        if message["op"] in _OF_JOBS:
            caller.require_sight_of(uid)
            return _jobs(places, caller, named, message)
        caller.require_control_of(uid)
        if message["op"] == "restorable":
            return _ok(_restorable(places, uid, message))
        if message["op"] == "opt-out":
            restores.record_opt_out(places, caller, uid, message.get("decision", ""), message.get("record", ""))
            return _ok()
        if message["op"] == "tuned":
            spool.write_batch(places.outbox, _tunings(uid, message))
            return _ok()
        with contextlib.closing(Mirror(places)) as mirror:
            return _cache(places, mirror, uid, message)
    except JobfitError as error:
        refused = {"refused": "1"} if isinstance(error, Refused) else {}
        return {"status": "error", "error": str(error), "exit": str(error.exit_status), **refused}


def _number(message: Message, name: str) -> Optional[int]:
    return int(message[name]) if re.fullmatch(r"\d{1,20}", message.get(name, ""), re.A) else None


def _ok(*results: object) -> Message:
    return {"status": "ok", "result": codec.dumps(results)}


def _jobs(places: Places, caller: Caller, named: Optional[int], message: Message) -> Message:
    uid, job = caller.uid if named is None else named, message.get("job", "")
    if message["op"] == "runs":
        return _ok(*job_search.page_of_runs(places, uid, _number(message, "before")))
    if message["op"] == "running":
        if job:
            return _ok(*running_jobs.one(places, uid, job, runs="runs" in message))
        return _ok(*running_jobs.of_user(places, None if named is None and caller.sees_all_jobs else uid))
    if message["op"] == "claimants":
        return _ok(job_search.claimants(places, job) if caller.sees_all_jobs else [])
    if message["op"] == "users":  # whom a report covers, with the faults if that is everybody
        if named is None and caller.sees_all_jobs:
            return _ok(True, snapshot.users(places.snapshot), snapshot.read_faults(places.snapshot))
        return _ok(False, [uid], [])
    found = job_search.find(places, [uid], job, message.get("element"))
    # Most callers mean a job of their own, and the scheduler need not be asked who they are.
    is_settled = named is not None or (found and (job == job_search.LAST or not caller.is_admin))
    if not is_settled and (caller.is_admin if job == job_search.LAST else caller.sees_all_jobs):
        found = job_search.find(places, snapshot.users(places.snapshot), job, message.get("element"))
    return _ok(found)


def _restorable(places: Places, uid: int, message: Message) -> restores.Found:
    submitted = _number(message, "submitted")
    if submitted is None:
        return restores.by_ids(places, uid, [message.get("decision", "")])
    return restores.by_time(places, uid, submitted, submitted, restores.MAX_IN_REPLY)


def _cache(places: Places, mirror: Mirror, uid: int, message: Message) -> Message:
    if message["op"] == "list":
        return _ok(tuple(mirror.of_user(uid, limit=MAX_LISTED, after=message.get("after", "")[:64])))
    knowledge = _find(mirror, uid, message.get("signature", ""))
    if message["op"] == "show":
        histories = snapshot.job_histories(places.snapshot, uid, "runs", knowledge.signature)
        return _ok((knowledge,), tuple(itertools.islice(histories, MAX_HISTORIES)))
    if message["op"] == "durations":
        histories = snapshot.job_histories(places.snapshot, uid, "runs", knowledge.signature)
        runs = (history.run for history in histories if history.run and history.run.signature == knowledge.signature)
        return _ok(tuple(durations(itertools.islice(runs, MAX_TIMED))))
    if message["op"] == "forget":
        spool.write_batch(places.outbox, [Forget(time.time(), uid, knowledge.signature)])
    else:
        spool.write_batch(places.outbox, [Pin(time.time(), uid, knowledge.signature, _pinned_mib(message))])
    return _ok((knowledge,))


def _tunings(uid: int, message: Message) -> list[Tuned]:
    """Return a result of `tune` for each signature. It is taken on trust, since it sizes only the caller's jobs."""
    try:
        tuned = codec.loads(Tuned, message.get("tuned", ""))
    except (ValueError, RecursionError):
        raise InputError("that is not a result of `jobfit tune`") from None
    signatures = re.findall(r"\b[0-9a-f]{16}\b", message.get("signatures", ""))[:MAX_TUNED]
    figures = (
        tuned.parallelism,
        tuned.demand_mib,
        tuned.slowdown,
        tuned.hot_mib or 0,
        tuned.cpu_s or 0,
        tuned.elapsed_s or 0,
    )
    named = len(tuned.server_type) <= 200 and tuned.server_type.isprintable()
    if not (named and 0 < tuned.reservation_mib < 1e9 and all(0 <= figure < 1e9 for figure in figures)):
        raise InputError("that result of `jobfit tune` is out of range")
    return [replace(tuned, time=time.time(), uid=uid, signature=signature) for signature in signatures]


def _pinned_mib(message: Message) -> Optional[int]:
    text = message.get("mib")
    if text is not None and not re.fullmatch(r"[1-9]\d{0,8}", text, re.A):
        raise InputError("a pinned reservation must lie between 1 MiB and 900 TiB")
    return None if text is None else int(text)


def _find(mirror: Mirror, uid: int, prefix: str) -> Knowledge:
    if not re.fullmatch(r"[0-9a-f]{4,16}", prefix):
        raise InputError(
            f"{prefix[:40]!r} is not a signature; give its first 4 or more digits from `jobfit cache list`"
        )
    found = mirror.of_user(uid, prefix, limit=2)
    if not found:
        raise JobfitError(f"nothing is known of signature {prefix}; see `jobfit cache list`")
    if len(found) > 1:
        raise InputError(f"several signatures start with {prefix}; give more digits")
    return found[0]
