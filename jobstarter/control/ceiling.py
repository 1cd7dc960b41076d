"""Marks a job that has passed its ceiling or was killed by the kernel, and tells its user why."""

from __future__ import annotations

from jobcore.records import Ending
from jobcore.units import MIB, format_mib
from jobstarter.job import OPT_OUT, Job


def check(job: Job) -> None:
    """Mark the job for ending if its latest sample is above its ceiling."""
    ceiling_mib = job.allocation.ceiling_mib
    if ceiling_mib and job.meter.current > ceiling_mib * MIB and job.killed_for is not Ending.CEILING:
        demand = format_mib(job.meter.current / MIB)
        mark(job, f"its demand of {demand} passed its ceiling of {format_mib(ceiling_mib)}")


def mark(job: Job, reason: str) -> None:
    """Record that the job is to be ended, and tell its user why."""
    job.killed_for = Ending.CEILING
    job.note("killed", reason)
    job.tell(f"this job is being ended, since {reason}. Ask for more memory.")


def explain_oom_kill(job: Job) -> None:
    """Record why the OOM killer killed in the job, and tell its user.

    Call it as soon as a sample has shown a kill, while the job's cgroup still exists.
    """
    if job.killed_for is not None or job.cgroup is None:
        return
    demand, reservation = format_mib((job.meter.peak or 0) / MIB), job.allocation.reservation_mib
    if not job.cgroup.hit_own_limit():
        job.killed_for = Ending.NODE_FULL
        held = f"{demand} on a reservation of {format_mib(reservation)}" if reservation else demand
        job.note("killed", f"the node ran out of memory while the job held {held}, and the kernel killed in it")
        job.tell(f"the node ran out of memory while this job held {held}, and the kernel killed in it. {OPT_OUT}")
    elif job.allocation.ceiling_mib:
        mark(job, f"the kernel stopped it just past its ceiling of {format_mib(job.allocation.ceiling_mib)}")
    else:
        job.killed_for = Ending.SCHEDULER_LIMIT
        job.note("killed", f"it reached the scheduler's own memory limit with a demand of {demand}")
