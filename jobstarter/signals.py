"""Sends a signal to all of a job's processes on this node."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Collection, Sequence

from jobstarter.job import Job
from jobstarter.kernel import procfs


def send(job: Job, number: signal.Signals, *, first: Sequence[int] = (), spared: Collection[int] = ()) -> None:
    """Signal all of the job's processes but the `spared`, each after a SIGCONT.

    `first` are further processes of its user's, which get the signal before the job's own.
    """
    whole = job.cgroup.processes() if job.cgroup and job.cgroup.holds_only_the_job() else set()
    # Roots before the rest, so that a script cannot go on to its next command and end well.
    for pid in dict.fromkeys((*first, *job.live_roots(), *(whole | job.counters.processes))):
        if pid not in spared and (pid in whole or procfs.real_uid(pid) == job.allocation.uid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
                os.kill(pid, number)
