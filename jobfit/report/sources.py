"""Fetches a report's runs from the store, or from the submit service for a caller who cannot open the store."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple, Optional

from jobcache.shared_fs import snapshot
from jobcache.shared_fs.snapshot import JobHistory
from jobcache.store import collector
from jobcache.store.reader import all_job_histories
from jobcore import bounds, codec
from jobcore.errors import InputError
from jobcore.records import Fault
from jobcore.service.faults import told_by_hooks
from jobfit.client.service_client import Warn, consult, whose
from jobfit.context import Context

_CLOCKS_DIFFER_S = 600
_MOST_UID = 1 << 62  # that the store can hold


class Source(NamedTuple):
    """The runs that ended in a period."""

    job_histories: Iterator[JobHistory]
    since: float
    until: float
    is_store: bool  # or else the runs come from the submit service
    uid: Optional[int]  # None for every user's
    faults: list[Fault]
    cut_short: list[int]  # the users who have older runs than it reaches; filled as `job_histories` is read


def open_source(context: Context, user: Optional[str], since: float, until: float, warn: Warn) -> Source:
    """Return the runs of `user`. With no user, they are everybody's if the caller may see them, or the caller's own."""
    places, named = context.places, whose(user)
    if float(named.get("uid", 0)) > _MOST_UID:
        raise InputError(f"there is no user {named['uid'][:30]}; give a login name or a uid")
    if context.owns_state:
        context.catch_up()
        with places.as_account():
            has_store = collector.collects_here(places)
        if has_store or not named:
            return _from_store(context, int(named["uid"]) if named else None, since, until)
    everybody, uids, faults = json.loads(consult(context, {"op": "users", **named}, warn))
    cut_short: list[int] = []

    def job_histories() -> Iterator[JobHistory]:
        for uid in uids:
            for job_history in _published(context, uid, since, cut_short, warn):
                if job_history.run and since <= job_history.run.ended < until and not bounds.fault_of(job_history.run):
                    yield job_history

    decoded = [codec.decode(Fault, each) for each in faults]
    return Source(job_histories(), since, until, False, None if everybody else uids[0], decoded, cut_short)


def _from_store(context: Context, uid: Optional[int], since: float, until: float) -> Source:
    places = context.places
    job_histories = (
        job_history
        for job_history in all_job_histories(places, since, until)
        if job_history.run and uid in (None, job_history.run.uid)
    )
    with places.as_account():
        faults = [*snapshot.read_faults(places.snapshot), *told_by_hooks(places)]
    return Source(job_histories, since, until, True, uid, faults if uid is None else [], [])


def _published(context: Context, uid: int, since: float, cut_short: list[int], warn: Warn) -> Iterator[JobHistory]:
    """Yield a user's runs, newest first. Each query asks for one page, so that it holds up no submission."""
    message, pages = {"op": "runs", "uid": str(uid)}, 0
    while True:
        number, written, lines = json.loads(consult(context, message, warn))
        if number < 0 and pages >= snapshot.KEPT_PAGES and message["before"] != "0":
            cut_short.append(uid)
        if number < 0 or written < since - _CLOCKS_DIFFER_S:
            return
        yield from (snapshot.parse_job_history(line) for line in lines.encode().splitlines())
        message, pages = {**message, "before": str(number)}, pages + 1
