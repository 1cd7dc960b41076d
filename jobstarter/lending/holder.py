"""Applies the holding rule to this node: watches the lowered jobs grow, and holds and releases them."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import Optional

from jobcore.records import HELD, RELEASED
from jobcore.schedulers.traits import LOCAL
from jobcore.units import MIB, format_mib, format_seconds
from jobstarter.control import memory_limits, signals
from jobstarter.job import Job
from jobstarter.lending import capacity, holding_rule, pausing
from jobstarter.lending.holding_rule import Claim
from jobstarter.lending.idleness import Idleness
from jobstarter.lending.watchdog import Watchdog

_GLANCE_S, _BUSY_GLANCE_S = 0.1, 0.02  # between readings of the whole node, while it is still and while it moves
_LOOK_S = 1.0  # between looks at each job, if the node is still
_RECKON_S = 30.0  # between decisions, if no job is near its grant
_MOVED = 8 * MIB
_FASTEST = 8  # strides between two glances, by which a job that is far from its grant is watched less often
_SHARE_OF_A_CPU = 0.05  # for looking at jobs that move
# What a job can take between two glances: for each of its CPUs up to a number, and as a share of what it has.
_STRIDE_FOR_A_CPU, _MOST_CPUS, _STRIDE_SHARE = 64 * MIB, 8, 0.05
_ROOM_FOR_A_SIGNAL = 16 * MIB
_TRIES = 3


class Holder:
    """Keeps the node safe. Call `work` when `next_glance` is due, and `reconsider` when a job's claim has changed."""

    def __init__(
        self,
        jobs: Collection[Job],
        sample: Callable[[Job], None],
        watchdog: Watchdog,
        stated_mib: Optional[int],
        longest_wait_s: float,
    ) -> None:
        """`jobs` is a live view of the node's jobs, and `sample` measures one's memory."""
        self._all, self._sample, self._watchdog, self._stated_mib = jobs, sample, watchdog, stated_mib
        self._idleness = Idleness(longest_wait_s)
        self._watched: list[Job] = []  # those that may have to be held
        self._notable, self._glance_s = _MOVED, _GLANCE_S  # the node's movement, and the time, that call for a look
        self._taken = self._left_behind = self._reserve = 0
        self._next_look = self._next_reckoning = self._last_move = self._measured = 0.0
        self.next_glance = math.inf
        self.capacity = 0
        self.unseen = 0  # the bytes that the scheduler has set aside for jobs that have not registered

    def reconsider(self) -> None:
        """Have the next `work` decide anew."""
        self.next_glance = self._next_reckoning = 0.0

    def work(self) -> None:
        """Look at as much as has to be looked at, and set `next_glance`."""
        now, cpu_s, taken = time.monotonic(), time.thread_time(), capacity.taken_on_node()
        moved = abs(taken - self._taken) > self._notable
        self.next_glance = now + _LOOK_S  # should this fail
        if moved:
            self._last_move = now
        if moved or now >= min(self._next_look, self._next_reckoning):
            self._taken, self._next_look = taken, now + _LOOK_S
            self._look(now, moved=moved)
            self._set_pace()
        if self._watched:
            is_busy = now - self._last_move < _LOOK_S and self._glance_s == _GLANCE_S
            longest_s = _LOOK_S / 2 if all(job.loan.fence for job in self._watched) else _GLANCE_S
            sparing_s = min((time.thread_time() - cpu_s) / _SHARE_OF_A_CPU, longest_s)
            self.next_glance = now + max(_BUSY_GLANCE_S if is_busy else self._glance_s, sparing_s)
        elif not any(job.allocation.is_lowered or job.loan.is_waiting for job in self._all):
            self.next_glance = math.inf

    def try_start(self, job: Job, *, last_resort: bool = False) -> bool:
        """Let a job start its first command if the node stays safe, and return whether it may.

        As a `last_resort` it is enough that the job has room to begin.
        """
        others = self._counted()
        has_lowered = any(each.allocation.is_lowered for each in (job, *others))
        if has_lowered and others and job.allocation.enforced:
            if time.monotonic() > self._measured + _GLANCE_S:  # a crowd of waiting jobs shares one measurement
                self._measure([*others, job])
            claims, newcomer = self._claims(others), self._claim(job)
            fits = holding_rule.may_start(claims, newcomer, self.capacity, has_lowered=has_lowered)
            if not (fits or (last_resort and holding_rule.has_first_step(claims, newcomer, self.capacity))):
                return False
        self.start(job)
        return True

    def start(self, job: Job) -> None:
        """Let a job start its first command, whether or not that is safe."""
        job.loan.started, job.unsaved = True, True
        if job.loan.is_waiting:
            self._end_wait(job)
        if any(each.allocation.is_lowered for each in self._all):
            self._reckon()
            self.next_glance = 0.0

    def is_stalled(self) -> bool:
        """Return whether no job here can be counted on to end."""
        return all(claim.lasting for claim in self._claims(self._counted()))

    def take_up(self, job: Job) -> None:
        """Carry on with a job from the journal. One that was watched is held until the node has been reckoned anew.

        The journal may be behind, so that its grants and fences are not safe together, and none of them is used. A job
        that was watched keeps what it has, and the fence that the kernel shows. Any other had its whole request.
        """
        loan = job.loan
        if loan.started and not loan.is_held and self._watchdog.was_watching(job):
            loan.waited_s += self._watchdog.stopped_for_s(job)
            loan.begin_wait(job.meter.peak or 0)
            job.note(HELD, "while the sidecar started again")
        if loan.is_held:
            pausing.stop(job)
            self._sample(job)
            loan.grant, loan.fence = max(job.meter.total, 1), _fence_in_force(job)
        elif loan.started:
            loan.grant, loan.fence = _request(job), None
        self.reconsider()

    def dismiss(self, job: Job) -> None:
        """Stop watching a job that has ended. What it has left running is let go."""
        if job.loan.is_held:
            pausing.resume(job)
        job.loan.end_wait()
        if job in self._watched:
            self._watched.remove(job)
        self._watchdog.forget(job)
        self.reconsider()

    def notice_step(self, job: Job) -> None:
        """Take in that the job has a further registered process."""
        if self._watchdog.watches(job):
            self._watchdog.watch(job)

    def _counted(self) -> list[Job]:
        """Return the jobs that have a claim, oldest first."""
        counted = (job for job in self._all if job.loan.started and job.allocation.traits is not LOCAL)
        return sorted(counted, key=lambda job: job.began)

    def _look(self, now: float, *, moved: bool) -> None:
        is_due = now >= self._next_reckoning
        for job in self._watched:
            if moved or job.loan.is_held:  # otherwise the regular samples will do
                self._sample(job)
            if job.loan.is_held:
                self._keep_held(job)
            elif _room(job) <= 0:
                is_due = True
            elif job.loan.fence and abs(_fence(job) - job.loan.fence) > _stride(job) // 2:
                _set_fence(job, _fence(job))
        if is_due:
            self._reckon()

    def _set_pace(self) -> None:
        """Work out how soon, and after how much movement on the node, some running job could have to be held."""
        rooms = [(_room(job), _stride(job)) for job in self._watched if not job.loan.is_held]
        self._notable = max(min((room for room, _ in rooms), default=0) // 2, _MOVED)
        glances = min((room / (_FASTEST * stride) for room, stride in rooms), default=0.0)
        self._glance_s = min(max(glances, 1.0) * _GLANCE_S, _LOOK_S)

    def _measure(self, jobs: Collection[Job]) -> None:
        """Measure the jobs and the capacity, until a rise in that has been seen twice.

        Memory that one job frees and another takes during a measurement counts twice. Grants that rested on it would
        leave every job short of its request, with none able to finish.
        """
        for _ in range(_TRIES):
            before = self.capacity
            self._measure_once(jobs)
            if self.capacity <= before + _MOVED:
                break

    def _measure_once(self, jobs: Collection[Job]) -> None:
        before = capacity.memory_pool(jobs)
        for job in jobs:
            self._sample(job)
        self._left_behind = capacity.left_behind(jobs, before)
        pools = [before, capacity.memory_pool(jobs)]
        self.capacity = capacity.of_node(jobs, pools, self._stated_mib) + self._left_behind
        is_as_stated = self.capacity >= (self._stated_mib or math.inf) * MIB
        self._reserve = 0 if is_as_stated else capacity.spare(before) // 2
        self._measured = time.monotonic()

    def _reckon(self) -> None:
        """Work out every job's grant, and put it in force."""
        jobs, now = self._counted(), time.monotonic()
        is_anyone_waiting = any(job.loan.is_waiting for job in self._all)
        self._next_reckoning = now + (_LOOK_S if is_anyone_waiting else _RECKON_S)
        self._idleness.update(jobs, is_anyone_waiting=is_anyone_waiting)
        if not (self._watched or any(job.allocation.is_lowered or job.loan.is_held for job in jobs)):
            return
        claims, grants = self._take_back(jobs)
        self._watched = []
        for job, claim, grant in zip(jobs, claims, grants):
            job.loan.grant = grant
            is_held = holding_rule.is_held(claim, grant, self.capacity)
            is_fenced = not claim.firm and grant < min(claim.request, self.capacity)
            if is_fenced or not (claim.firm or _has_limit(job)):
                self._watched.append(job)
            if not (is_fenced or is_held):
                self._watchdog.forget(job)
            elif not self._watchdog.watches(job):
                self._watchdog.watch(job)
            self._enforce(job, is_held=is_held, is_fenced=is_fenced)

    def _take_back(self, jobs: Sequence[Job]) -> tuple[list[Claim], list[int]]:
        """Return the claims and the new grants, once the jobs that are to have less are fenced within that.

        A fast job may have used what is being taken from it, so no other job gets that memory until this is known.
        """
        for _ in range(_TRIES):
            self._measure(jobs)
            claims = self._claims(jobs)
            grants = holding_rule.grants(claims, self.capacity, self._reserve)
            cut = [
                (job, most) for job, claim, most in zip(jobs, claims, grants) if most < claim.grant and not claim.firm
            ]
            for job, grant in cut:
                if not self._watchdog.watches(job):  # before any other job gets more, as `take_up` goes by this
                    self._watchdog.watch(job)
                job.loan.grant = grant
                _set_fence(job, _fence(job))
                self._sample(job)
            if all(job.meter.total <= grant for job, grant in cut):
                break
        return claims, grants

    def _claims(self, jobs: Collection[Job]) -> list[Claim]:
        """Return the claims of these jobs, and then those of unregistered jobs and of what ended jobs have left."""
        claims = [self._claim(job) for job in jobs]
        if self.unseen:
            claims.append(Claim(0, self.unseen, firm=True))
        if self._left_behind:
            claims.append(holding_rule.left_behind(self._left_behind))
        return claims

    def _claim(self, job: Job) -> Claim:
        allocation, tag = job.allocation, job.allocation.tag
        lasting = bool(tag and tag.lasting) or self._idleness.is_idle(job)
        if not allocation.is_lowered:
            return Claim(job.meter.total, (allocation.reservation_mib or 0) * MIB, firm=True, lasting=lasting)
        firm = job.loan.is_firm or allocation.hosts > 1 or not (tag is None or tag.freezable)
        return Claim(job.meter.total, _request(job), _stride(job), job.loan.grant, firm, lasting, job.loan.has_stopped)

    def _enforce(self, job: Job, *, is_held: bool, is_fenced: bool) -> None:
        if is_held and not job.loan.is_held and not job.frozen_since:
            pausing.stop(job)
            self._begin_wait(job)
        if is_held and job.loan.fence:  # if it followed a job that creeps on, the kernel would hardly slow that job
            _set_fence(job, min(_fence(job), job.loan.fence))
        else:
            _set_fence(job, _fence(job) if is_fenced else None)
        if job.loan.is_held and not is_held:
            pausing.resume(job)
            self._end_wait(job)

    def _begin_wait(self, job: Job) -> None:
        job.loan.begin_wait(job.meter.total)
        job.note(HELD, f"it had {format_mib(job.meter.total / MIB)}, and the node could not give it more yet")
        self._watchdog.watch(job)
        self._next_reckoning = min(self._next_reckoning, time.monotonic() + _LOOK_S)

    def _end_wait(self, job: Job) -> None:
        job.note(RELEASED, f"after {format_seconds(round(job.loan.end_wait(), 1))}")

    def _keep_held(self, job: Job) -> None:
        """Let a held job act on a signal, and stop it harder if it grows all the same."""
        loan, use = job.loan, job.meter.total
        if loan.braked and use < loan.highest:  # it is ending, which takes CPU time
            pausing.release_brake(job)
            loan.braked = False
        is_signalled = signals.is_waiting(job)
        if is_signalled and not loan.signal_limit:
            loan.signal_limit = use + _ROOM_FOR_A_SIGNAL
        must_end = job.killed_for or (is_signalled and signals.is_waiting(job, only=signal.SIGKILL))
        if must_end or (is_signalled and use < loan.signal_limit):
            pausing.resume(job)
            loan.braked = False
        elif use > max(loan.highest + MIB, loan.signal_limit):
            loan.braked, job.unsaved = True, True
            pausing.brake(job)
            self._watchdog.watch(job)
        loan.notice_use(use)


def _request(job: Job) -> int:
    """Return the bytes that a lowered job may use, which is more than it asked for where the site allows that."""
    own = job.limits.own if job.limits else None
    return (job.allocation.request_mib or 0) * MIB * (own.limit_pct if own else 100) // 100


def _has_limit(job: Job) -> bool:
    """Return whether the kernel ends the job before its memory and swap together pass its request."""
    total = job.limits.written.total if job.limits else None
    return total is not None and total <= _request(job)


def _stride(job: Job) -> int:
    stride = _STRIDE_FOR_A_CPU * min(job.allocation.request_cpus, _MOST_CPUS)
    has_fence = job.limits is not None and job.limits.files.unified
    return max(stride if has_fence else 2 * stride, round(_STRIDE_SHARE * job.meter.total))


def _room(job: Job) -> int:
    """Return the bytes that a job can take before its grant has to be reconsidered."""
    if job.loan.grant == _request(job):
        return job.loan.grant + 1 - job.meter.total
    return job.loan.grant - _stride(job) - job.meter.total


def _fence(job: Job) -> int:
    """Return the memory.high at which the kernel slows a job that the sidecar is too late to stop.

    It lies half a stride below the grant, since a job passes it a little. It leaves room for the page cache, or the
    sidecar would have to wait for that to be dropped.
    """
    return job.loan.grant - _stride(job) // 2 + job.meter.cache


def _fence_in_force(job: Job) -> Optional[int]:
    return job.limits.files.read().soft if job.limits and job.limits.files.unified else None


def _set_fence(job: Job, fence: Optional[int]) -> None:
    if fence != job.loan.fence and job.limits and job.limits.files.unified:
        job.loan.fence = fence
        with contextlib.suppress(OSError):  # it has ended
            memory_limits.apply(job)
