"""Simulates the jobs on one node, which holds them, shares its CPUs, closes and credits by the sidecar's own rules."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional

from jobstarter.lending import holding_rule, rules
from jobstarter.lending.holding_rule import Claim
from jobstarter.lending.rules import Load

Curve = Sequence[tuple[float, int]]  # (share of its work done, MiB from then on), beginning at 0
FIRST_SHARE = 0.3  # of its peak, which a job with no timeline uses until it jumps
BURSTS = 4
_STRIDE_MIB = 64


def curve_of(job_id: str, peak_mib: int, timeline: Sequence[tuple[float, int]], elapsed_s: float) -> Curve:
    """Return a job's memory over its run: its timeline, or else one jump at a time that its id decides."""
    steps = [(at_s / elapsed_s, min(mib, peak_mib)) for at_s, mib in sorted(timeline) if at_s < elapsed_s]
    if not steps:
        return (0.0, math.ceil(FIRST_SHARE * peak_mib)), (random.Random(job_id).random(), peak_mib)
    return [(0.0, steps[0][1]), *steps[1:]]


def bursts_of(job_id: str, mean_cpus: float, own_cpus: int) -> list[tuple[float, float]]:
    """Return (share of its work done, busy CPUs) for a job that swings between one CPU and all, around this mean."""
    if not 1 < mean_cpus < own_cpus:
        return [(0.0, mean_cpus)]
    busy, chance, load = (mean_cpus - 1) / (own_cpus - 1), random.Random(f"{job_id} CPUs"), [(0.0, 1.0)]
    for period in range(BURSTS):
        begins = period + chance.random() * (1 - busy)
        load += [(begins / BURSTS, own_cpus), ((begins + busy) / BURSTS, 1.0)]
    return load


class Stage(NamedTuple):
    """What a job uses once it has done this share of its work."""

    done: float
    mib: int
    busy_cpus: float


def stages_of(curve: Curve, load: Sequence[tuple[float, float]]) -> list[Stage]:
    """Join a job's memory and its busy CPUs over its run. Both begin at 0."""
    if len(load) == 1:
        return [Stage(done, mib, load[0][1]) for done, mib in dict(curve).items()]
    marks = sorted({done for done, _ in (*curve, *load)})
    positions = ((bisect.bisect(curve, (done, math.inf)), bisect.bisect(load, (done, math.inf))) for done in marks)
    return [Stage(done, curve[memory - 1][1], load[cpus - 1][1]) for done, (memory, cpus) in zip(marks, positions)]


@dataclass(eq=False)
class Job:
    """A job from the moment that the scheduler puts it on a node."""

    number: int
    work_s: float  # how long it would run here with all that it asked for
    reserved_mib: int
    asked_mib: int
    stages: Sequence[Stage]
    cpus: int
    asked_cpus: int
    interactive: bool = False
    held_s: float = 0.0
    longest_hold_s: float = 0.0
    shared_s: float = 0.0
    credited_s: float = 0.0
    use_mib: int = 0
    grant_mib: int = 0
    is_held: bool = False
    stage: int = 0  # its place in `stages`
    got_cpus: float = 0.0  # 0 while it does not run
    since: float = 0.0  # when `got_cpus` last changed. `done_s` and the times that it has lost are up to then
    done_s: float = 0.0
    due: float = math.inf  # when it reaches its next stage, or its end

    def __post_init__(self) -> None:
        self.is_lowered, self.shares_cpus = self.reserved_mib < self.asked_mib, self.cpus < self.asked_cpus
        self.request_mib = max(self.asked_mib, self.reserved_mib)
        self.enter(0)
        self.take(0)

    @functools.cached_property
    def peak_claim(self) -> Claim:
        return self.claim(max([stage.mib for stage in self.stages]))

    def claim(self, use_mib: Optional[int] = None) -> Claim:
        """Return its claim as it is, or as it would be with this use."""
        firm, use_mib = self.interactive or not self.is_lowered, self.use_mib if use_mib is None else use_mib
        return Claim(use_mib, self.request_mib, _STRIDE_MIB, self.grant_mib, firm, self.interactive, self.is_held)

    def enter(self, stage: int) -> None:
        self.stage, (_, self.wanted_mib, self.busy_cpus) = stage, self.stages[stage]
        self.busy_share = self.busy_cpus / self.cpus
        self.cpu_load = Load(self.busy_cpus, self.cpus, self.shares_cpus)

    def take(self, use_mib: int) -> None:
        self.use_mib, self.memory_load = use_mib, Load(use_mib, self.reserved_mib, self.is_lowered)

    def grow_freely(self) -> None:
        """Take the memory of its stage, on a node that has room for that and for a further step."""
        self.take(self.wanted_mib)
        self.grant_mib, self.is_held = self.request_mib, False

    def run_with(self, got_cpus: float, now: float) -> None:
        """Let the job go on with so many CPUs, or hold it with 0, and work out when it is next due."""
        if got_cpus != self.got_cpus:
            self.count_time(now)
            self.got_cpus = got_cpus
        mark = self.stages[self.stage + 1].done if self.stage + 1 < len(self.stages) else 1.0
        pace = 1 - self._lost_s(1.0)
        self.due = max(self.since + (mark * self.work_s - self.done_s) / pace, now) if got_cpus else math.inf

    def count_time(self, now: float) -> None:
        """Add the time since the last change to what the job has done, lost and been credited."""
        span_s, self.since = now - self.since, now
        if self.got_cpus:
            lost_s = self._lost_s(span_s)
            self.shared_s += lost_s
            self.done_s += span_s - lost_s
        else:
            self.held_s += span_s
            self.longest_hold_s = max(self.longest_hold_s, span_s)
        if self.held_s or self.shared_s:
            self.credited_s += 60 * rules.minutes_to_credit(self.held_s + self.shared_s, self.credited_s)

    def _lost_s(self, span_s: float) -> float:
        if self.got_cpus == self.busy_cpus:
            return 0.0
        return rules.lost_to_sharing_s(span_s, self.got_cpus * span_s, self.busy_cpus * span_s, self.asked_cpus)


class LendingNode:
    """One node. After `add` or `advance`, `is_closed` and `due` are up to date."""

    def __init__(self, memory_mib: int, swap_mib: int, cpus: int) -> None:
        self._memory_mib, self._capacity_mib, self._cpus = memory_mib, memory_mib + swap_mib, cpus
        self._started: list[Job] = []
        self._waiting: list[Job] = []  # before their first command
        self.lost: set[int] = set()  # the numbers of the jobs that the kernel would have killed
        self.is_closed = False
        self.due = math.inf  # when to call `advance`
        self._is_roomy = True  # its jobs could all be at their peaks, so none is held until another job comes
        self._has_no_cpus = False

    def add(self, job: Job, now: float) -> None:
        job.since = now
        self._waiting.append(job)
        self._is_roomy = self._is_roomy and self._has_room_for_peaks()
        self._settle(now, [], cpus_changed=True)

    def advance(self, now: float) -> list[Job]:
        """Take the jobs that are due to their next stage, and return those that have ended."""
        ended, moved, cpus_changed = [], [], False
        for job in [job for job in self._started if job.due <= now]:
            job.count_time(now)
            if job.stage + 1 < len(job.stages):
                cpus_changed |= job.busy_cpus != job.stages[job.stage + 1].busy_cpus
                job.enter(job.stage + 1)
                moved.append(job)
            else:
                self._started.remove(job)
                ended.append(job)
        if ended and not self._is_roomy and self._has_room_for_peaks():
            self._is_roomy, moved = True, list(self._started)
        self._settle(now, moved, cpus_changed=cpus_changed or bool(ended))
        return ended

    def _has_room_for_peaks(self) -> bool:
        jobs = self._started + self._waiting
        if sum([job.request_mib for job in jobs]) <= self._capacity_mib:
            return True
        return holding_rule.can_all_step([job.peak_claim for job in jobs], self._capacity_mib)

    def _settle(self, now: float, changed: list[Job], *, cpus_changed: bool) -> None:
        """Give the jobs their memory and their CPUs, after those that have `changed` have gone to another stage."""
        jobs = self._started
        if self._is_roomy:
            changed += self._waiting
            jobs += self._waiting
            self._waiting.clear()
            for job in changed:
                job.grow_freely()
        else:
            self._share_memory()
            changed, cpus_changed = jobs, True
        if cpus_changed:
            self._share_cpus(now)
            self._has_no_cpus = rules.is_full([job.cpu_load for job in jobs], self._cpus)
        for job in changed:
            job.run_with(0.0 if job.is_held else job.got_cpus if job.shares_cpus else job.busy_cpus, now)
        self.due = min([job.due for job in jobs], default=math.inf)
        has_waits = not self._is_roomy and (bool(self._waiting) or any(job.is_held for job in jobs))
        self.is_closed = (
            has_waits or self._has_no_cpus or rules.is_full([job.memory_load for job in jobs], self._memory_mib)
        )

    def _share_memory(self) -> None:
        self._grow()
        for job in list(self._waiting):
            if self._may_start(job):
                self._waiting.remove(job)
                self._started.append(job)
                self._grow()
        if sum([job.use_mib for job in self._started]) > self._capacity_mib:
            self.lost.add(max(self._started, key=lambda job: job.use_mib - job.reserved_mib).number)

    def _may_start(self, newcomer: Job) -> bool:
        claims, capacity = [job.claim() for job in self._started], self._capacity_mib
        has_lowered = any(job.is_lowered for job in (newcomer, *self._started))
        if holding_rule.may_start(claims, newcomer.claim(), capacity, has_lowered=has_lowered):
            return True
        is_last_resort = all(claim.lasting for claim in claims)
        return is_last_resort and holding_rule.has_first_step(claims, newcomer.claim(), capacity)

    def _grow(self) -> None:
        """Let each job take the memory of its stage, deciding anew whenever one comes near its grant."""
        capacity, has_changed = self._capacity_mib, True
        if holding_rule.can_all_step([job.claim(max(job.wanted_mib, job.use_mib)) for job in self._started], capacity):
            for job in self._started:
                job.grow_freely()
            return
        while has_changed:
            claims, has_changed = [job.claim() for job in self._started], False
            for job, claim, grant in zip(self._started, claims, holding_rule.grants(claims, capacity)):
                job.grant_mib, job.is_held = grant, holding_rule.is_held(claim, grant, capacity)
                if not job.is_held and job.use_mib != job.wanted_mib:
                    is_past_fence = holding_rule.is_held(claim._replace(use=job.wanted_mib), grant, capacity)
                    job.take(grant - claim.stride if is_past_fence else job.wanted_mib)
                    has_changed = True

    def _share_cpus(self, now: float) -> None:
        """Let the running jobs with fewer CPUs share, by their reservations, those that no other running job owns."""
        sharers, left, weights = [], float(self._cpus), 0
        for job in self._started:
            if job.is_held:
                continue
            if job.shares_cpus:
                sharers.append(job)
                weights += job.cpus
            else:
                left -= job.cpus
        sharers.sort(key=operator.attrgetter("busy_share"))
        for job in sharers:
            share = left * job.cpus / weights
            got = job.busy_cpus if job.busy_cpus < share else share
            left, weights = left - got, weights - job.cpus
            if got != job.got_cpus:
                job.run_with(got, now)
