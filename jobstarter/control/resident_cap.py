"""Sets and lifts resident caps: the policy's, a trial's, and that of a job held to its reservation on a full node."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection
from typing import Optional

from jobcore.records import POOL_TOO_LARGE
from jobcore.units import MIB, format_mib
from jobstarter.control import memory_limits
from jobstarter.job import Job
from jobstarter.kernel import procfs, swap
from jobstarter.measure.tracking import Tracker

TIGHT = 0.15  # a node with less than this share of its memory available is nearly full
ZSWAP_SHARE = 0.1  # of what a job may keep in memory. Unbounded, pages that hardly compress crowd out its hot set
_MOST_POOL, _POOL_STEP = 0.8, 0.02  # of a cap
_TRIAL_ELEMENTS = 10  # an array has one tag, so one in this many of its elements takes the trial
_GRACE_S = 1.0
_STUCK_S = 2.0


def swap_has_room() -> bool:
    machine = procfs.meminfo()
    return machine["SwapFree"] > swap.RESERVE * machine["SwapTotal"]


def start(job: Job, jobs: Collection[Job]) -> None:
    """Put a new job under the resident cap or the trial cap that its tag names. `jobs` are all on this node."""
    controls, element = job.allocation.controls, job.allocation.element
    if controls.resident_cap_mib:
        _hold(job, controls.resident_cap_mib, "held to {} in memory, and the rest in swap")
    elif controls.trial_cap_mib and (element is None or element % _TRIAL_ELEMENTS == 1):
        if any(other.capped for other in jobs):  # they would share the swap device, and blur each other's delay
            job.note("not-applied", "its trial was left out, since another job on the node is under a resident cap")
        else:
            _hold(job, controls.trial_cap_mib, "held to {} in memory, as a trial of a lower reservation")
    if controls.below_demand and job.allocation.enforced and job.allocation.reservation_mib and not job.capped:
        _limit_pool(job, job.allocation.reservation_mib)
    _give_way_in_time(job, jobs)
    if sum(other.capped for other in jobs) > 1:
        for other in jobs:
            other.crowded |= other.capped


def _give_way_in_time(new: Job, jobs: Collection[Job]) -> None:
    """Hold jobs to their reservations before they grow, if their known demands will fill the node.

    A job can fill it between two samples, and by then it has pushed out its neighbours' pages.
    """
    yielding = [job for job in jobs if job.allocation.controls.gives_way and not job.cap_tried]
    if not (yielding and new.cgroup):
        return
    memory_pool = new.cgroup.memory_pool()
    if memory_pool.available - sum(map(_still_to_come, jobs)) < TIGHT * memory_pool.limit:
        for job in yielding:
            if job.allocation.reservation_mib:
                job.crowded = True
                _hold(
                    job, job.allocation.reservation_mib, "held to its reservation of {}, since the node is filling up"
                )


def _still_to_come(job: Job) -> int:
    """Return the bytes that the job is expected to take beyond what it has now."""
    expected_mib = job.cap_mib if job.capped else job.allocation.controls.demand_mib or job.allocation.reservation_mib
    return max((expected_mib or 0) * MIB - job.meter.resident, 0)


def review(job: Job, tracker: Tracker, *, tight: bool) -> None:
    """Cap the job if its node is `tight` and its tag says so, or lift a cap that does harm.

    Call it after each sample of the job's memory.
    """
    controls = job.allocation.controls
    job.crowded |= tight
    if not job.capped:
        if tight and controls.gives_way and not job.cap_tried and job.excess > 0 and job.allocation.reservation_mib:
            _hold(job, job.allocation.reservation_mib, "held to its reservation of {}, since the node is nearly full")
    elif not (controls.resident_cap_mib or controls.trial_cap_mib or controls.gives_way):
        job.cap_mib = None
        _lift(job, "it has been given its own request back")
    elif not swap_has_room():  # the cap would stall the job for good on v2, and kill it on v1
        job.cap_mib = None
        _lift(job, "swap is nearly full")
    elif _is_stuck(job):
        job.cap_mib = None
        _lift(job, "its memory could not be moved to swap")
    elif not _count_pool(job):
        job.note(POOL_TOO_LARGE, f"its compressed pages took {format_mib(job.swapping.uncharged / MIB)}")
        _lift(job, "its memory does not compress enough")
    elif controls.slowdown_limit and (stalled_s := _stalled_s(job, tracker)):
        expected_s = (job.allocation.tag and job.allocation.tag.expected_s) or 0
        if stalled_s > controls.slowdown_limit * max(expected_s, job.age_s - stalled_s) + _GRACE_S:
            _lift(job, f"it had slowed the job by more than {controls.slowdown_limit:.0%}")


def _count_pool(job: Job) -> bool:
    """Lower the job's cap by its compressed pages that its cgroup does not count. False if too little is left."""
    cap, pool = (job.cap_mib or 0) * MIB, job.swapping.uncharged
    if not (cap and job.cgroup) or abs(pool - job.pool_allowance) < _POOL_STEP * cap:
        return True
    if pool > _MOST_POOL * cap or cap - pool < job.earlier_hot < cap:
        return False
    before, job.pool_allowance = job.pool_allowance, pool
    try:
        memory_limits.apply(job)
    except OSError:  # v1 refuses a limit that it cannot reach at once
        job.pool_allowance = before
    return True


def _limit_pool(job: Job, mib: int) -> None:
    if job.cgroup:
        with contextlib.suppress(OSError):
            job.cgroup.limit_pool(round(ZSWAP_SHARE * mib * MIB))


def _is_stuck(job: Job) -> bool:
    """Return whether the job has waited at its cap for a while with nothing going to swap.

    Locked or pinned memory cannot leave. The job then sleeps at its cap, which delay accounting does not show.
    """
    if not (job.cgroup and job.cgroup.waits_at_resident_cap(job.resident_cap() or 0)):
        job.stuck_since = None
        return False
    if job.stuck_since is None or job.meter.swapped > job.stuck_since[1] + MIB:
        job.stuck_since = time.monotonic(), job.meter.swapped
    return time.monotonic() - job.stuck_since[0] >= _STUCK_S


def _stalled_s(job: Job, tracker: Tracker) -> Optional[float]:
    activity = tracker.activity(job.counters)
    if activity is None:
        return None
    return activity.stalled_s / max(min((activity.stalled_s + activity.cpu_s) / job.age_s, job.allocation.cpus), 1)


def _hold(job: Job, mib: int, text: str) -> None:
    job.cap_tried = True
    try:
        if job.cgroup is None:
            raise OSError("the job has no cgroup")
        if not swap_has_room():
            raise OSError("this node has no swap to spare")
        lockable = max(map(procfs.lockable, job.counters.roots), default=0)
        if reason := job.cgroup.why_no_resident_cap(mib * MIB, lockable, has_gpus=job.gpus.count > 0):
            raise OSError(reason)
        job.capped, job.cap_mib = True, mib
        memory_limits.apply(job)
    except OSError as error:
        job.capped, job.cap_mib = False, None
        job.note("not-applied", f"its resident cap could not be set: {error.strerror or error}")
    else:
        _limit_pool(job, mib)
        job.note("resident-cap", text.format(format_mib(mib)))


def _lift(job: Job, reason: str) -> None:
    job.capped = False
    try:
        memory_limits.apply(job)
    except OSError:
        job.capped = True  # so that the next review tries again
    else:
        job.note("cap-lifted", f"its resident cap was lifted, since {reason}")
