"""Measures how much memory a node's jobs can have in all, counting the swap that they can use."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Optional

from jobcore.records import ZRAM
from jobcore.units import KIB, MIB
from jobstarter.cgroups.interface import MemoryPool, machine_pool
from jobstarter.job import Job
from jobstarter.kernel import procfs, swap

_SPARE, _LEAST_SPARE = 0.02, 64 * MIB
_NOTABLE_LEFTOVER = 0.1
_WORST_POOL_SHARE = 0.5  # of a page in zram, which still takes memory
_TAKEN = re.compile(rb"^SwapFree: +(\d+).*^AnonPages: +(\d+).*^Shmem: +(\d+)", re.M | re.S)


def taken_on_node() -> int:
    """Return a figure in bytes that is cheap to read, and that moves whenever any job's demand does."""
    found = _TAKEN.search(procfs.read("/proc/meminfo"))
    return (int(found[2]) + int(found[3]) - int(found[1])) * KIB if found else 0


def memory_pool(jobs: Collection[Job]) -> MemoryPool:
    """Return the memory that the jobs share."""
    cgroup = next((job.cgroup for job in jobs if job.cgroup), None)
    return cgroup.memory_pool() if cgroup else machine_pool()


def spare(pool: MemoryPool) -> int:
    """Return the bytes that are left out of the capacity, for programs' own code and for jobs that overshoot."""
    return max(round(_SPARE * pool.limit), _LEAST_SPARE)


def of_node(jobs: Collection[Job], pools: Collection[MemoryPool], stated_mib: Optional[int]) -> int:
    """Return the bytes that the jobs hold and can still get. `stated_mib` is the node's memory by site.yaml.

    `pools` were read before and after the jobs, so that memory which one took or freed meanwhile does not count twice.
    """
    pool = min(pools, key=lambda each: each.available)
    in_ram = min(pool.available + sum(job.meter.resident + job.meter.kernel for job in jobs), pool.limit) - spare(pool)
    swapped = sum(job.meter.swapped for job in jobs)
    if stated_mib:
        in_ram = min(in_ram, stated_mib * MIB)
    return in_ram + swapped + _usable_swap([job for job in jobs if job.allocation.is_lowered], pool.swap - swapped)


def left_behind(jobs: Collection[Job], pool: MemoryPool) -> int:
    """Return the bytes in tmpfs and shared memory that are no job's, if they are more than any node has by itself."""
    shared = [job.meter.shared for job in jobs]
    if None in shared:
        return 0
    size = procfs.meminfo()["Shmem"] - sum(filter(None, shared))
    return size if size > _NOTABLE_LEFTOVER * pool.limit else 0


def _usable_swap(lowered: Collection[Job], allowed: int) -> int:
    """Return the free swap that counts. None does unless every lowered job could put all its memory there."""
    machine = procfs.meminfo()
    free = min(machine["SwapFree"] - round(swap.RESERVE * machine["SwapTotal"]), allowed)
    if free <= 0 or not all(map(_can_swap, lowered)):
        return 0
    if swap.tier() == ZRAM:
        return round(min(free, machine["MemTotal"]) * (1 - max(swap.pool_share(ZRAM), _WORST_POOL_SHARE)))
    return free


def _can_swap(job: Job) -> bool:
    limit = job.limits.written.swap if job.limits else None
    if limit is not None and limit < (job.allocation.request_mib or 0) * MIB:
        return False
    return (
        job.cgroup is not None and job.cgroup.swaps()
    )  # with no cgroups, its neighbours would go to swap in its place
