"""Makes memory pressure, and the OOM killer, fall on the jobs that are over their reservation."""

from __future__ import annotations

import contextlib

from jobcore.units import MIB
from jobstarter.cgroups.interface import MemoryPool
from jobstarter.job import Job
from jobstarter.kernel import procfs

_ABOVE_DAEMONS = 50  # per mille of memory: a job at its reservation still goes before a small system process


def protect(job: Job) -> None:
    """Protect the job's reservation from reclaim. A frozen job gets no protection, so that its pages leave first."""
    if job.cgroup and job.allocation.enforced and job.allocation.reservation_mib:
        with contextlib.suppress(OSError):
            job.cgroup.protect(0 if job.frozen_since else job.allocation.reservation_mib * MIB)


def oom_adjustment(reservation: int, elsewhere: int, memory_pool: MemoryPool) -> int:
    """The oom_score_adj with which a job's largest process scores the job's excess over its reservation.

    The kernel scores a process by its own memory plus this many thousandths of all there is. So the reservation is
    taken off, and what the job's other processes hold (`elsewhere`) is added. For a job of one process, the result
    stays right however fast it grows.
    """
    thousandths = round(1000 * (elsewhere - reservation) / (memory_pool.limit + memory_pool.swap))
    return min(max(_ABOVE_DAEMONS + thousandths, -999), 1000)


def rank_for_oom(job: Job, memory_pool: MemoryPool) -> None:
    """Set oom_score_adj on the job's processes, so that the job furthest over its reservation is killed first."""
    if not job.allocation.enforced or not job.allocation.reservation_mib:
        return
    processes = job.counters.processes
    sizes = [memory.resident + memory.swapped for memory in map(procfs.memory, processes)] if len(processes) > 1 else []
    elsewhere = max(job.meter.current - max(sizes), 0) if sizes else 0
    adjustment = oom_adjustment(job.allocation.reservation_mib * MIB, elsewhere, memory_pool)
    if adjustment != job.oom_adjustment:  # a new process inherits it
        job.oom_adjustment = adjustment
        for pid in processes:
            with contextlib.suppress(OSError):
                procfs.write(f"/proc/{pid}/oom_score_adj", adjustment)
