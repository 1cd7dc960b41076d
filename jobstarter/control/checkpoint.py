"""Tells a job to write its checkpoint, in time before an attempt of its walltime plan ends."""

from __future__ import annotations

import contextlib
import os
import signal

from jobcache.learning.walltime.planning import START_S
from jobcore.records import CHECKPOINT
from jobstarter.job import Job
from jobstarter.kernel import procfs


def review(job: Job) -> None:
    """Send the checkpoint signal if it is due. Only processes that handle it get it, since it would kill the others."""
    allocation, tag = job.allocation, job.allocation.tag
    if (
        not (tag and tag.reruns and allocation.leads)
        or allocation.attempt is None
        or allocation.attempt >= len(tag.attempts)
    ):
        return
    request_s, wanted = tag.attempts[allocation.attempt]
    due_s = max(request_s - (tag.reruns.checkpoint_s or 0) - START_S, 0)
    if not wanted or job.age_s < due_s or any(action.kind == CHECKPOINT for action in job.actions):
        return
    number = tag.reruns.signal
    willing = [
        pid for pid in job.counters.processes if procfs.real_uid(pid) == allocation.uid and procfs.catches(pid, number)
    ]
    for pid in willing:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    if willing:
        job.note(CHECKPOINT, f"it was sent {signal.Signals(number).name}, as its walltime plan says")
