"""The guard, which makes the jobs that are over their reservation bear a node's shortage of memory.

It protects each job's reservation from reclaim. When the node thrashes, it freezes the jobs that are furthest over
their reservation until there is room.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Optional

from jobcore.resources import number
from jobcore.units import MIB, format_mib, format_seconds
from jobstarter.cgroups.interface import Freeze, MemoryPool
from jobstarter.control import resident_cap, signals
from jobstarter.job import OPT_OUT, Job
from jobstarter.kernel import procfs
from jobstarter.measure.tracking import Activity, Tracker

TICK_S = 0.25
CALM_TICK_S = 2.0
TICK_SHARE, SLOWEST_TICK_S = 0.01, 1.0  # of a CPU, on a full node that is in no danger: its jobs need every one
SHORTEST_FREEZE_S = 4.0
TIGHT = resident_cap.TIGHT  # such a node is watched closely
SPARE = 0.03  # of the node's memory, left for page tables and the programs' own code
RETRY_S = 60.0  # of calm, before a job that seems not to fit is tried anyway: most of its demand may be cold
SIGNAL_GRACE_S = 120.0
ALIKE = 0.2  # excesses within this share of each other count as the same
UNKNOWN_LENGTH_SHARE = 0.1  # of the walltime, for a job whose run time nobody knows
STALLED = 0.4  # the share of their time that jobs wait for memory on a node that thrashes
READ_BACK = 0.5  # of what does not fit
READ_BACK_IF_COLD = 2.0
SHORTEST_S = 1.0
LONGEST_S = 60.0  # of stalls, after which it is thrashing however little has been read back
_IDLE = 0.02


@dataclass
class _Watch:
    freeze: Optional[Freeze] = None
    exempt_until: float = 0.0
    retry_s: float = RETRY_S


def spare_s(job: Job) -> float:
    """Return how much longer the job may stay frozen, should no more time be added to its limit."""
    walltime_s, tag, lost_s = job.allocation.walltime_s, job.allocation.tag, job.frozen_s - job.loan.credited_s
    if walltime_s is None or tag is None:
        return math.inf
    if tag.expected_s is None:
        return UNKNOWN_LENGTH_SHARE * walltime_s - lost_s
    # Half as long again as the longest run seen, or as this one has taken already, since it has been slowed.
    return 0.95 * walltime_s - 1.5 * max(tag.expected_s, job.ran_s) - lost_s


def may_freeze(job: Job) -> bool:
    """Return whether the job's tag allows a freeze, and the job has one host, an excess and walltime to spare."""
    tag = job.allocation.tag
    if tag is None or not (tag.enforced and tag.freezable) or job.killed_for:
        return False
    one_host = max(job.allocation.hosts, number(tag.granted.hosts) or 1) == 1
    return one_host and job.excess > 0 and spare_s(job) > SHORTEST_FREEZE_S


def furthest_over_first(jobs: Collection[Job]) -> list[Job]:
    """Sort jobs by their excess over their reservation, largest first.

    Of jobs with about the same excess, the youngest comes first, since it has the least to lose.
    """
    left, order = list(jobs), []
    while left:
        furthest = max(job.excess for job in left)
        alike = [job for job in left if job.excess >= furthest - ALIKE * abs(furthest)]
        order += sorted(alike, key=lambda job: job.began, reverse=True)
        left = [job for job in left if job not in alike]
    return order


def protected_mib(job: Job, held_mib: int, jobs: Collection[Job]) -> int:
    """Return how much of the reservation that the scheduler holds for a running job counts as the job's own.

    LSF grants a rise whether or not the host has room. What does not fit beside the reservations of `jobs` stays an
    excess, so that the job gives way to neighbours that are within theirs.
    """
    counted_mib = job.allocation.reservation_mib or 0
    if held_mib <= counted_mib or job.cgroup is None:
        return held_mib
    others = sum(
        (other.allocation.reservation_mib or 0) * MIB or other.meter.current for other in jobs if other is not job
    )
    return max(counted_mib, min(held_mib, (_room(job.cgroup.memory_pool(), jobs) - others) // MIB))


def _room(memory_pool: MemoryPool, jobs: Collection[Job]) -> int:
    return memory_pool.available + sum(job.meter.resident for job in jobs) - round(SPARE * memory_pool.limit)


class Guard:
    """Watches the memory that jobs share, and freezes and thaws them. Call `tick` when `next_tick` is due."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._watches: dict[Job, _Watch] = {}
        self._episodes: dict[str, Episode] = {}
        self._last_trouble = 0.0
        self.next_tick = 0.0
        self.tight = False
        self.urgent = False  # tight, and stalling or with no swap to fall back on
        self.spare = math.inf  # the bytes that the fullest memory pool can still give

    def admit(self, job: Job) -> None:
        """Start to watch a job that has a cgroup, and set its memory protection."""
        if job.cgroup:
            self._watches.setdefault(job, _Watch())
            protect(job)
            self.next_tick = 0.0

    def dismiss(self, job: Job, reason: str = "it ended") -> None:
        """Stop watching a job, and thaw it if it is frozen."""
        if job in self._watches:
            self._thaw(job, reason)
            del self._watches[job]
            self.next_tick = 0.0

    def renew_protection(self) -> None:
        """Set the ancestors' protection again, since jobs come and go and `systemctl daemon-reload` resets it."""
        protected = (job.cgroup for job in self._watches if job.cgroup and job.allocation.enforced)
        for cgroup in {cgroup.name.rpartition("/")[0]: cgroup for cgroup in protected}.values():
            with contextlib.suppress(OSError):
                cgroup.pass_protection_down()

    def tick(self) -> None:
        """Check each memory pool once, freeze or thaw jobs as needed, and set `next_tick`."""
        cpu_s = time.thread_time()
        by_parent: dict[str, list[Job]] = {}
        for job in self._watches:
            by_parent.setdefault(job.cgroup.name.rpartition("/")[0] if job.cgroup else "", []).append(job)
        nodes: dict[str, tuple[MemoryPool, list[Job]]] = {}
        for jobs in by_parent.values():
            if cgroup := jobs[0].cgroup:
                memory_pool = cgroup.memory_pool()
                nodes.setdefault(memory_pool.name, (memory_pool, []))[1].extend(jobs)
        self.tight = False
        self.spare = min((pool.available - SPARE * pool.limit for pool, _ in nodes.values()), default=math.inf)
        for memory_pool, jobs in nodes.values():
            self._guard(memory_pool, sorted(jobs, key=lambda job: job.began))
        now = time.monotonic()
        if not (self.tight or any(job.frozen_since or job.excess > 0 for job in self._watches)):
            self.urgent, self.next_tick = False, now + (CALM_TICK_S if self._watches else math.inf)
            return
        safe = now - self._last_trouble > CALM_TICK_S and not any(job.frozen_since for job in self._watches)
        safe = safe and all(memory_pool.swap for memory_pool, _ in nodes.values()) and resident_cap.swap_has_room()
        self.urgent = self.tight and not safe
        sparing_s = (time.thread_time() - cpu_s) / TICK_SHARE if safe else 0
        self.next_tick = now + min(max(sparing_s, TICK_S), SLOWEST_TICK_S)

    def _guard(self, memory_pool: MemoryPool, jobs: list[Job]) -> None:
        """Freeze and thaw the jobs of one memory pool. `jobs` are oldest first."""
        tight = memory_pool.available < TIGHT * memory_pool.limit
        self.tight |= tight
        for job in jobs:
            if job.frozen_since:
                self._thaw_if_it_must_run(job)
        room = _room(memory_pool, jobs)
        running = [job for job in jobs if not job.is_stopped]
        if not tight or _need(running) <= room:
            self._episodes.pop(memory_pool.name, None)
        else:
            episode = self._episodes.setdefault(memory_pool.name, Episode(self._tracker))
            if episode.thrashes(running, _need(running), room):
                self._freeze_until_there_is_room(running, room)
            self._last_trouble = max(self._last_trouble, episode.last_stall)
        self._thaw_what_fits(jobs, running, room)

    def _freeze_until_there_is_room(self, running: list[Job], room: int) -> None:
        # A job that was not lowered is never stopped in place of one that was.
        for job in sorted(furthest_over_first(running), key=lambda job: not job.allocation.is_lowered):
            need, watch = _need(running), self._watches[job]
            if need <= room or len(running) == 1:
                return
            if job.cgroup and may_freeze(job) and time.monotonic() >= watch.exempt_until:
                try:
                    freezers = job.cgroup.freezers(job.live_roots() or job.counters.processes)
                    watch.freeze = Freeze(freezers, job.cgroup.evictor(), job.meter.current)
                except OSError as error:
                    watch.exempt_until = math.inf
                    job.note("not-applied", f"it could not be frozen: {error.strerror or error}")
                    continue
                job.frozen_since = time.monotonic()
                running.remove(job)
                protect(job)
                job.note(
                    "frozen",
                    f"the node thrashed, with {format_mib(need / MIB)} of demand in {format_mib(max(room, 0) / MIB)}, "
                    f"and this job was the furthest over its reservation (by {format_mib(job.excess / MIB)})",
                )
                if not job.thawed_s:
                    job.tell(
                        f"this job is paused until its node has room, since the node ran short of memory and the job "
                        f"was {format_mib(job.excess / MIB)} over its reservation. {OPT_OUT}"
                    )

    def _thaw_if_it_must_run(self, job: Job) -> None:
        if job.killed_for or signals.is_waiting(job):
            self._watches[job].exempt_until = time.monotonic() + SIGNAL_GRACE_S
            self._thaw(job, "a signal was waiting for it")
        elif spare_s(job) <= 2 * TICK_S:
            self._thaw(job, "its walltime could spare no more")

    def _thaw_what_fits(self, jobs: list[Job], running: list[Job], room: int) -> None:
        """Thaw the jobs that have room, oldest first. No younger job passes one that does not fit yet."""
        for job in [job for job in jobs if job.frozen_since]:
            watch = self._watches[job]
            if not running or _need([*running, job]) <= room:
                self._thaw(job, "there was room again")
            elif time.monotonic() - self._last_trouble >= watch.retry_s:
                self._last_trouble = time.monotonic()
                watch.retry_s *= 2
                self._thaw(job, "the node had been calm for a while")
            else:
                return
            running.append(job)

    def _thaw(self, job: Job, reason: str) -> None:
        watch = self._watches[job]
        if watch.freeze and job.frozen_since:
            watch.freeze.thaw()
            frozen_s = time.monotonic() - job.frozen_since
            watch.freeze = job.frozen_since = None
            job.thawed_s += frozen_s
            protect(job)
            job.note("thawed", f"after {format_seconds(round(frozen_s, 1))}, since {reason}")


def _need(jobs: Collection[Job]) -> int:
    return sum(job.meter.resident if job.capped else job.meter.current for job in jobs)


def protect(job: Job) -> None:
    """Protect the job's reservation from reclaim. A frozen job gets no protection, so that its pages leave first."""
    if job.cgroup and job.allocation.enforced and job.allocation.reservation_mib:
        with contextlib.suppress(OSError):
            job.cgroup.protect(0 if job.frozen_since else job.allocation.reservation_mib * MIB)


def mark_if_overrunning(job: Job) -> None:
    """Have a job that is past its own request die before any other, should the kernel run out of memory."""
    if job.overran or job.excess <= 0 or not job.allocation.enforced:
        return
    if job.meter.current > (job.allocation.request_mib or 0) * MIB:
        job.overran = True
        for pid in job.counters.processes:  # a new process inherits it
            with contextlib.suppress(OSError):
                procfs.write(f"/proc/{pid}/oom_score_adj", 1000)


class Episode:
    """Watches a node while its jobs hold more memory than fits, and decides whether they thrash.

    Stalls alone do not show it. Jobs also stall while their cold pages go to swap, and while the few hot ones that went
    with them come back, and that ends by itself. So stalls count as thrashing once the jobs have read back from swap a
    good part of what does not fit, or else after LONGEST_S. If the jobs' known hot sets do not fit together, nothing
    has to be read back. If all are known and they fit, more has to be.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._seen: dict[Job, Activity] = {}
        self._seen_at = self._stalled_since = self.last_stall = 0.0
        self._read_back = 0

    def thrashes(self, running: Collection[Job], need: int, room: int) -> bool:
        """Take a reading, and return whether the jobs thrash. They hold `need` bytes, and `room` bytes fit."""
        now = time.monotonic()
        # A job under a resident cap waits for its pages whatever its neighbours do.
        seen = {job: activity for job in running if not job.capped and (activity := self._activity(job))}
        shares, read_back = [], 0
        for job in seen.keys() & self._seen.keys():
            new, old, span_s = seen[job], self._seen[job], now - self._seen_at
            stalled, working = (new.stalled_s - old.stalled_s) / span_s, (new.cpu_s - old.cpu_s) / span_s
            read_back += new.swapin_bytes - old.swapin_bytes
            if stalled + working > _IDLE:
                shares.append(min(stalled / job.allocation.cpus, 1.0))
        self._seen, self._seen_at = seen, now
        if not shares or statistics.fmean(shares) < STALLED:
            return False
        if now - self.last_stall > 2 * SHORTEST_S:
            self._stalled_since, self._read_back = now, 0
        self.last_stall = now
        self._read_back += read_back
        stalled_s = now - self._stalled_since
        return stalled_s >= LONGEST_S or (stalled_s >= SHORTEST_S and self._read_back >= _enough(running, need, room))

    def _activity(self, job: Job) -> Optional[Activity]:
        activity = self._tracker.activity(job.counters)
        if activity is None and job.cgroup and "memory" in (pressure := job.cgroup.pressure_s()):
            return Activity(pressure["memory"] * job.allocation.cpus, pressure["cpu"], 0)
        return activity


def _enough(running: Collection[Job], need: int, room: int) -> float:
    """Return the bytes that jobs have to read back from swap before their stalls count as thrashing."""
    hot = [job.hot.hot() or job.earlier_hot for job in running]
    if sum(hot) > room:
        return 0
    return (READ_BACK_IF_COLD if all(hot) else READ_BACK) * (need - room)
