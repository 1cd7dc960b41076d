"""Sends a command's requests to the submit service, or runs the service's code in this process."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import sqlite3
from collections.abc import Callable, Iterator
from typing import Optional

from esub.pipeline import Pipeline
from esub.request import Submitter
from esub.scheduler.cluster_watch import ask_and_apply
from esub.service import queries, running_jobs
from esub.service.access import Refused
from esub.service.running_jobs import Running
from esub.settings import Settings
from esub.submit import answer
from esub.submitters import submitter_of
from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs import keys, live, off_switch, spool
from jobcache.shared_fs.mirror import Mirror
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import codec
from jobcore.errors import InputError, JobfitError
from jobcore.records import DecisionRecord, Reports
from jobcore.service import wire
from jobcore.service.wire import Message
from jobfit.context import Context

Transport = Callable[[Message], Message]
Warn = Callable[[str], None]
_TIMEOUT_S = 30.0


@contextlib.contextmanager
def _warning(warn: Warn, consequence: str) -> Iterator[None]:
    """Turn a failure of the state's files into a warning that names its `consequence`."""
    try:
        yield
    except (JobfitError, OSError, sqlite3.Error, ValueError) as error:
        warn(f"{error}; {consequence}")


def plain_transport(
    pipeline: Pipeline, submitter: Submitter, record: Optional[Callable[[DecisionRecord], None]] = None
) -> Transport:
    """Return a transport that decides in this process, and calls `record` with each decision to keep."""

    def serve(message: Message) -> Message:
        answered = answer(pipeline, submitter, message)
        if result := answered.result:
            answered.reply["record"] = codec.dumps(result.record)
            if record and not result.repeat and "dry" not in message:
                record(result.record)
        return answered.reply

    return serve


def service_transport(context: Context) -> Transport:
    """Return a transport that has this machine's submit service decide."""
    return lambda message: _call(context, {**message, "wants_record": "1"})


def decision_transport(context: Context, settings: Settings, warn: Warn) -> Transport:
    """Return the transport that this caller should use: the service, or this process with the history.

    A broken store causes a warning, and the decision is then made with no learned values.
    """
    places, submitter = context.places, submitter_of(os.getuid())
    if off_switch.is_off(places):
        return lambda message: {"status": "pass", "reason": "jobfit is switched off"}
    if not context.owns_state:
        if not context.names_own_settings and wire.answers(places.submit_socket):
            return service_transport(context)
        warn(f"{places.state} is another user's, so there are no learned values")
        return plain_transport(Pipeline(settings), submitter)
    key, mirror = None, Mirror(places)
    with _warning(warn, "nothing is learned until that is mended"):
        places.prepare()
        key = keys.shared_key(places)
        context.collect()
    with _warning(warn, "learned values may be out of date"), places.as_account():
        if key:
            mirror.refresh()

    def lookup(uid: int, signature: str) -> Optional[Knowledge]:
        with _warning(warn, "there are no learned values"), places.as_account():
            return mirror.lookup(uid, signature)
        return None

    def reports() -> Reports:
        with _warning(warn, "what the nodes report is not known"), places.as_account():
            return mirror.reports()
        return ()

    def record(decision: DecisionRecord) -> None:
        with _warning(warn, "the decision is not recorded"), places.as_account():
            spool.write_batch(places.outbox, [decision])

    pipeline = Pipeline(ask_and_apply(settings), key, lookup if key else None, reports, keys.tag_keys(places))
    return plain_transport(pipeline, submitter, record)


def whose(user: Optional[str]) -> Message:
    """Return the field that makes a query about `user`, or no field if `user` is None."""
    if user is None:
        return {}
    try:
        return {"uid": user if user.isdecimal() else str(pwd.getpwnam(user).pw_uid)}
    except KeyError:
        raise InputError(f"there is no user {user}; give a login name or a uid") from None


def consult(context: Context, message: Message, warn: Warn) -> str:
    """Run a query on the history, and return its result as JSON text."""
    if context.owns_state:
        places = context.places
        with _warning(warn, "the latest runs may be missing"):
            context.collect()
        with places.as_account(), contextlib.closing(Mirror(places)) as mirror:
            with _warning(warn, "learned values may be out of date"):
                mirror.refresh()
            reply = queries.consult(places, os.getuid(), message, context.site)
        if message["op"] in queries.WRITING:
            context.collect()
    else:
        reply = _call(context, message)
    return _result(reply)


def _result(reply: Message) -> str:
    if "refused" in reply:
        raise Refused(reply["error"])
    if reply.get("status") != "ok":
        raise (InputError if reply.get("exit") == "2" else JobfitError)(reply.get("error", "no proper reply"))
    return reply["result"]


def job_histories_of(
    context: Context, job: str, warn: Warn, user: Optional[str] = None, element: str = ""
) -> list[JobHistory]:
    """Return the records of a job, newest first.

    If `job` is a decision id, `element` may give the scheduler's id of one of that decision's jobs.
    """
    result = consult(context, {"op": "why", "job": job, "element": element, **whose(user)}, warn)
    return [codec.decode(JobHistory, job_history) for job_history in json.loads(result)[0]]


def running_now(context: Context, user: Optional[str]) -> Running:
    """Return the nodes, and the running jobs of `user`, or with None all that the caller may see."""
    named = whose(user)
    if not context.owns_state:
        return _ask_running(context, named)
    with context.places.as_account():
        return running_jobs.of_user(context.places, int(named["uid"]) if named else None)


def running_job(context: Context, uid: int, job_id: str, *, runs: bool) -> Running:
    """Return the steward's notes on a job, and if it still `runs` its latest report."""
    if not context.owns_state:
        return _ask_running(context, {"uid": str(uid), "job": job_id, **({"runs": "1"} if runs else {})})
    with context.places.as_account():
        return running_jobs.one(context.places, uid, job_id, runs=runs)


def _ask_running(context: Context, fields: Message) -> Running:
    nodes, jobs, notes, curves = json.loads(_result(_call(context, {"op": "running", **fields})))
    return Running(
        nodes=list(map(live.Node._make, nodes)),
        jobs=list(map(live.Job._make, jobs)),
        notes=[codec.decode(live.IdleNote, note) for note in notes],
        curves=tuple(codec.decode(live.Curves, each) for each in curves),
    )


def _call(context: Context, message: Message) -> Message:
    try:
        return wire.call(context.places.submit_socket, message, _TIMEOUT_S)
    except OSError as error:
        raise JobfitError(
            f"the submit service does not answer at {context.places.submit_socket} ({error.strerror or error}); "
            "ask an admin to start `jobfit serve submit` on this machine"
        ) from None
