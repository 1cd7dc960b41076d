"""Ends a job that has passed its ceiling as its scheduler would: the same signals, in the same order."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Optional

from jobcache.records import Ending
from jobcache.schedulers import slurm_commands
from jobcache.service.background import BackgroundCalls
from jobcache.site import Site
from jobstarter.job import Job
from jobstarter.kernel import procfs


@dataclass(frozen=True)
class Manner:
    signals: tuple[signal.Signals, ...]
    wait_s: float  # between them, by default


MANNERS = {
    "lsf": Manner((signal.SIGINT, signal.SIGTERM, signal.SIGKILL), 10.0),  # JOB_TERMINATE_INTERVAL
    "slurm": Manner((signal.SIGTERM, signal.SIGKILL), 30.0),  # KillWait
    "local": Manner((signal.SIGTERM, signal.SIGKILL), 10.0),
}


def advance(job: Job, site: Site, errands: BackgroundCalls) -> None:
    """Send the next signal if it is due. Call it after each sample of the job's memory."""
    if job.killed_for is not Ending.CEILING or time.monotonic() < job.next_signal:
        return
    manner = MANNERS[job.ticket.scheduler]
    number = manner.signals[min(job.signals_sent, len(manner.signals) - 1)]
    job.signals_sent += 1
    wait_s = job.ticket.kill_wait_s or manner.wait_s
    shell = _job_file_shell(job) if job.signals_sent <= len(manner.signals) else None
    if shell or number is not signal.SIGKILL:  # which goes again at each sample, for what has forked meanwhile
        job.next_signal = time.monotonic() + wait_s * (2 if number is signal.SIGKILL else 1)
    traps = any(procfs.catches(pid, number) for pid in job.live_roots())
    if job.ticket.scheduler == "slurm" and job.signals_sent == 1 and traps:
        # A trap can end with status 0. Slurm sends the same signals, and does not count the job as completed.
        cancel = partial(slurm_commands.query, site, "scancel", job.ticket.job_id)
        errands.run(cancel, partial(_send_unless_cancelled, job, number))
    elif shell:
        _forbid_commands(shell, job.ticket.uid)
        send(job, number, spared=(job.group, shell) if number is signal.SIGKILL else (job.group,))
    else:
        send(job, number)


def _job_file_shell(job: Job) -> Optional[int]:
    """The shell that runs LSF's job file, under the `res` that leads the job's process group.

    It traps LSF's signals and goes on to the next command, and if it or `res` is killed, `bsub -K` exits with 0.
    So the job fails for certain only if this shell itself exits with an error.
    """
    if job.ticket.scheduler != "lsf" or procfs.read(f"/proc/{job.group}/comm") != b"res\n":
        return None
    return next((pid for pid in job.live_roots() if procfs.read(f"/proc/{pid}/cmdline").startswith(b"/bin/sh\0")), None)


def _forbid_commands(shell: int, uid: int) -> None:
    """A shell that cannot fork exits with an error. Root is exempt from that limit, but needs a pipe as well."""
    limit = resource.RLIMIT_NPROC if uid else resource.RLIMIT_NOFILE
    with contextlib.suppress(OSError):
        resource.prlimit(shell, limit, (0, resource.prlimit(shell, limit)[1]))


def _send_unless_cancelled(job: Job, number: signal.Signals, said: Optional[str]) -> None:
    if said is None:
        send(job, number)


def send(job: Job, number: signal.Signals, spared: Collection[int] = ()) -> None:
    """To all the job's processes on this node."""
    whole = job.cgroup.processes() if job.cgroup and job.cgroup.holds_only_the_job() else set()
    roots = job.live_roots()
    # Volclava reports a job as done if its shell dies of a signal that the `res` which leads its group does not get.
    leader = [job.group] if job.ticket.scheduler == "lsf" and roots and job.group > 1 else []
    # Roots first, so that a script cannot go on to its next command and end well.
    for pid in dict.fromkeys((*leader, *roots, *(whole | job.tally.processes))):
        if pid not in spared and (pid in whole or procfs.real_uid(pid) == job.ticket.uid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
                os.kill(pid, number)
