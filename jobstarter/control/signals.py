"""Signals a job's processes on this node: to end the job, or to have it write a checkpoint."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Collection, Sequence
from typing import Optional

from jobcache.learning.walltime.planning import START_S
from jobcore.records import CHECKPOINT
from jobstarter.job import Job
from jobstarter.kernel import procfs

_HARMLESS = (signal.SIGCHLD, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGURG, signal.SIGWINCH)
_URGENT = ~sum(1 << (number - 1) for number in (*_HARMLESS, signal.SIGSTOP))


def is_waiting(job: Job, only: Optional[signal.Signals] = None) -> bool:
    """Return whether a stopped job has to run to act on a signal, or on this one `only`."""
    mask = 1 << (only - 1) if only else _URGENT
    return any(procfs.pending_signals(pid) & mask for pid in [*job.counters.roots, *job.counters.processes][:256])


def send(job: Job, number: signal.Signals, *, first: Sequence[int] = (), spared: Collection[int] = ()) -> None:
    """Signal all of the job's processes but the `spared`, each after a SIGCONT.

    `first` are further processes of the job's user, which get the signal before the job's own.
    """
    whole = job.cgroup.processes() if job.cgroup and job.cgroup.holds_only_the_job() else set()
    # Roots before the rest, so that a script cannot go on to its next command and end well.
    for pid in dict.fromkeys((*first, *job.live_roots(), *(whole | job.counters.processes))):
        if pid not in spared and (pid in whole or procfs.real_uid(pid) == job.allocation.uid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
                os.kill(pid, number)


def ask_for_checkpoint(job: Job) -> None:
    """Send the checkpoint signal if the attempt is about to end, to the processes that handle the signal."""
    allocation, tag = job.allocation, job.allocation.tag
    if not (tag and tag.reruns and allocation.leads):
        return
    if allocation.attempt is None or allocation.attempt >= len(tag.attempts):
        return
    request_s, wanted = tag.attempts[allocation.attempt]
    due_s = max(request_s + job.loan.credited_s - (tag.reruns.checkpoint_s or 0) - START_S, 0)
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
