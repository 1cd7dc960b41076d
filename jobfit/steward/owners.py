"""Lets a job's owner restore it from a login node, with no access to the shared directory."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from typing import Optional

from esub.policy.model import Policy
from esub.scheduler.queue import Queue, Queued, Stage
from esub.service.restores import Found
from esub.settings import VERSION, Settings
from esub.submitters import submitter_of
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.service.wire import Message
from jobfit.client.service_client import consult
from jobfit.context import Context
from jobfit.output import views
from jobfit.steward.changes import Record
from jobfit.steward.restoring import OwnRecords, Restorer


class ServedRecords:
    """The caller's own records, as this machine's submit service reads and writes them."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def by_ids(self, uid: int, ids: Collection[str]) -> Found:
        found = [self._find({"uid": str(uid), "decision": name}) for name in ids]
        return Found(tuple(decided for each in found for decided in each.decided))

    def by_time(self, uid: int, first: float, last: float) -> Found:
        """Find the decisions around `first`. An owner names one job, whose elements share their time."""
        return self._find({"uid": str(uid), "submitted": str(int(first))})

    def write(self, decision_id: str, record: Record) -> None:
        consult(self._context, {"op": "opt-out", "decision": decision_id, "record": codec.dumps(record)}, views.warn)

    def _find(self, message: Message) -> Found:
        return codec.decode(Found, json.loads(consult(self._context, {"op": "restorable", **message}, views.warn))[0])


def decision_of_unmarked(context: Context, queue: Queue, job_id: str) -> Optional[str]:
    """Return the id of the decision on a waiting job that names none, if the caller may see it and it can be found."""
    with contextlib.suppress(JobfitError, OSError):
        if waiting := [job for job in queue.look(job_id) if job.stage is Stage.WAITING]:
            with restorer_for(context, Settings(VERSION, context.site, Policy()), queue, waiting[0]) as restorer:
                seen = restorer.identify(waiting)
                return seen.case.record.id if seen else None
    return None


@contextlib.contextmanager
def restorer_for(context: Context, settings: Settings, queue: Queue, job: Queued) -> Iterator[Restorer]:
    """Provide the restorer of one job, if the caller is its owner or an admin. The service checks that too."""
    if context.owns_state:
        with context.places.as_account():
            yield Restorer(settings, queue, OwnRecords(context.places), everything=True)
    elif job.uid == os.geteuid():
        yield Restorer(settings, queue, ServedRecords(context), everything=True)
    else:
        owner = submitter_of(job.uid).name
        raise JobfitError(
            f"job {job.array_id} is {owner}'s; only its owner, root and the jobfit account may restore it"
        )
