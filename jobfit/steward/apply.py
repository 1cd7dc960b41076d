"""The one place where jobfit changes a submitted job: it records the intent, calls the scheduler, records the result.

A crash or a failed call therefore leaves an open intent, which `planners.finishing` or `planners.following` settles
from what the scheduler then shows.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from esub.scheduler.queue import Queue
from jobcore.errors import JobfitError
from jobfit.steward.changes import Call, JobChange, Record, Release, Requeue

Write = Callable[[str, Record], None]  # takes the id of the decision
log = logging.getLogger(__name__)


def apply(change: JobChange, queue: Queue, write: Write) -> None:
    """Make a change. A failed call stops the later calls for its own job only, and is raised at the end."""
    if any(call.job.uid != os.geteuid() for call in change.calls):
        queue.require_rights()
    if change.intent:
        write(change.decision_id, change.intent)
    errors: dict[str, JobfitError] = {}
    for call in change.calls:
        if call.job.job_id not in errors:
            try:
                _send(call, queue)
            except JobfitError as error:
                errors[call.job.job_id] = error
    if errors:
        raise next(iter(errors.values()))
    write(change.decision_id, change.result)
    if change.calls and change.reason:
        log.info("job %s: %s", ", ".join(dict.fromkeys(call.job.job_id for call in change.calls)), change.reason)


def _send(call: Call, queue: Queue) -> None:
    if isinstance(call, Requeue):
        queue.requeue_held(call.job)
    elif isinstance(call, Release):
        queue.release(call.job)
    else:
        queue.change(call.job, call.share, call.old, call.new, call.place)
