"""Turns the sidecars' reports into this round's tasks for running jobs."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.running import Bounds, Held, Wish, as_it_started, bounds_of, may_follow, next_reservation
from esub.scheduler.queue import Queued
from jobcache.shared_fs import following
from jobcache.shared_fs.following import Adjustment, Followed, Report, RunningJob
from jobcache.shared_fs.mirror import Mirror
from jobcore.schedulers.traits import traits_of
from jobfit.steward import observing
from jobfit.steward.apply import Journal, isolated
from jobfit.steward.changes import Closed, JobChange, Task, Urgency
from jobfit.steward.managed_job import ManagedJob
from jobfit.steward.observing import Observer, Seen
from jobfit.steward.planners import following as planner

_UNDER_WAY, _LAST = (True, 1 << 62), (False, 0)  # the urgency of a change that has begun, and of one that has failed
log = logging.getLogger(__name__)


class _Sighting(NamedTuple):
    host: str
    server_type: str
    job: RunningJob


class Follower:
    """Watches one scheduler's running jobs. It makes a task of whatever needs a call to the scheduler."""

    def __init__(self, observer: Observer, journal: Journal, mirror: Mirror) -> None:
        self._observer, self._journal, self._mirror = observer, journal, mirror
        self._places, self._queue = observer.places, observer.queue
        self._both_ways = traits_of(self._queue.name).raises_running_jobs
        self._earlier: dict[tuple[str, float], Optional[Followed]] = {}  # what was on disk at a job's first report

    def tasks(self, round_s: float, stopped: Optional[str]) -> list[Task]:
        """Return this round's tasks. If `stopped` gives a reason why no job may be lowered, lowered jobs are raised."""
        with isolated("the sidecars' reports"):
            following.set_wanted(self._places, wanted=not stopped)
        if stopped and not self._journal.followed:
            return []
        reports = following.read_reports(self._places)
        fresh = {h: r for h, r in reports.items() if abs(time.time() - r.time) <= 2 * following.patience_s(round_s)}
        seen = {} if stopped else _sightings(fresh)
        self._earlier = {(key, started): found for (key, started), found in self._earlier.items() if key in seen}
        tasks = []
        for unseen in [record for key, record in self._journal.followed.items() if key not in seen]:
            with isolated(f"job {unseen.job_id}"):
                tasks.append(self._parting(unseen, stopped, has_ended=not stopped and unseen.host in fresh))
        self._journal.catch_up()
        managed_jobs, bounds = self._managed_jobs_of(seen.values()), dict[tuple[str, str], Bounds]()
        for host, server_type, job in seen.values():
            managed = managed_jobs.get((job.uid, job.decision_id))
            with isolated(f"job {job.job_id}"):
                if record := self._record_of(host, job, managed):
                    if (job.decision_id, server_type) not in bounds:
                        bounds[job.decision_id, server_type] = self._bounds(record, managed, server_type)
                    tasks.append(self._task(record, job, managed, bounds[job.decision_id, server_type], round_s))
        return list(filter(None, tasks))

    def tasks_for_requeued(self, seen: Seen) -> list[Task]:
        """Return a task for each waiting job that still has the reservation to which an earlier attempt was lowered."""
        tasks = []
        for job in seen.jobs:
            record = seen.followed.get(job.job_id)
            if not record or record.left_alone or record.key in self._journal.followed or seen.now < record.retry_at:
                continue
            mib = self._queue.reservation_mib(job, seen.managed.memory_basis) or 0
            if mib in record.given_mibs[-2:] and mib < record.first_mib and (mib == record.mibs[-1] or record.sent):
                tasks.append(self._leaving(record, (True, record.first_mib - mib), ""))
        return tasks

    def _look(self, record: Followed) -> planner.Running:
        jobs = observing.look(self._queue, record.job_id, record.uid, record.decision_id)
        job: Optional[Queued] = next((job for job in jobs if job.job_id == record.job_id), None)
        return planner.settle(record, job, self._queue, observing.now())

    def _save(self, record: Followed) -> Followed:
        self._journal.write(record.decision_id, record)
        return record

    def _leaving(self, record: Followed, urgency: Urgency, reason: str) -> Task:
        """Return the task that gives a job back what was taken, and stops following it."""
        left = record if record.sent else replace(record, pending=None)
        return Task(record.job_id, urgency, lambda _: [planner.plan_leave(self._look(left), reason, self._queue)], True)

    def _parting(self, record: Followed, stopped: Optional[str], *, has_ended: bool) -> Optional[Task]:
        """Stop following a job that is no longer reported. Return a task if that needs a call to the scheduler."""
        is_lowered = self._both_ways and record.mibs[-1] < record.first_mib and not record.left_alone
        if not record.sent and (has_ended or not is_lowered):
            self._journal.write(record.decision_id, Closed(replace(record, pending=None)))
            return None
        urgency = _UNDER_WAY if time.time() >= record.retry_at else _LAST
        return self._leaving(record, urgency, stopped or "its sidecar no longer reports")

    def _managed_jobs_of(self, seen: Iterable[_Sighting]) -> dict[tuple[int, str], ManagedJob]:
        wanted, managed_jobs = collections.defaultdict(set), {}
        for _, _, job in seen:
            wanted[job.uid].add(job.decision_id)
        for uid, ids in wanted.items():
            with isolated(f"the decisions of uid {uid}"):
                managed_jobs.update(
                    {(uid, managed.record.id): managed for managed in self._observer.managed_jobs(uid, ids)}
                )
        return managed_jobs

    def _is_followed(self, managed: ManagedJob) -> bool:
        is_ours = managed.context.resizable and managed.record.scheduler == self._queue.name
        return is_ours and may_follow(
            managed.request, managed.rules.actions, managed.record.outcome, both_ways=self._both_ways
        )

    def _record_of(self, host: str, job: RunningJob, managed: Optional[ManagedJob]) -> Optional[Followed]:
        """Return a running job's record, or None if it is not followed. A new one is written at its first change."""
        record, is_followed = self._journal.followed.get(job.key), managed and self._is_followed(managed)
        if record and record.started == job.started:
            return record
        if not (managed and is_followed):
            if record:
                self._journal.write(record.decision_id, Closed(record))
            return None
        if (job.key, job.started) not in self._earlier:
            self._earlier[job.key, job.started] = following.read(self._places, job.decision_id, job.job_id)
        earlier = record or self._earlier[job.key, job.started]
        if earlier and earlier.started == job.started:  # its sidecar was away
            del self._earlier[job.key, job.started]
            return self._save(earlier)
        own_mib, named = managed.own.granted.memory_mib or job.first_mib, (job.job_id, job.uid, job.decision_id)
        new = Followed(following.VERSION, *named, host, job.started, job.first_mib, own_mib, managed.memory_basis)
        if earlier and (kept := earlier.given_mibs[-1:]) and kept[0] != job.first_mib:
            new = replace(new, pending=Adjustment(job.started, kept[0], "it kept that through a requeue"), sent=True)
        if earlier:
            self._save(new)
            del self._earlier[job.key, job.started]
        return new

    def _bounds(self, record: Followed, managed: Optional[ManagedJob], server_type: str) -> Bounds:
        if not (managed and self._is_followed(managed)):
            reason = "the policy no longer follows it" if managed else "its decision is no longer known"
            return as_it_started(record.own_mib, reason, both_ways=self._both_ways)
        inputs, actions = managed.inputs(managed.history(self._mirror)), managed.rules.actions
        return bounds_of(
            managed.request, actions, managed.site, inputs, managed.own, server_type, both_ways=self._both_ways
        )

    def _task(
        self, record: Followed, job: RunningJob, managed: Optional[ManagedJob], bounds: Bounds, round_s: float
    ) -> Optional[Task]:
        now, patience_s = time.time(), following.patience_s(round_s)
        if record.sent:
            return Task(job.job_id, _UNDER_WAY, lambda _: [planner.noting(self._look(record).record)])
        if record.left_alone:
            return None
        since_s = now - record.adjustments[-1].time if record.adjustments else job.use.watched_s
        wish = next_reservation(job.use, Held(record.mibs, since_s), bounds, round_s)
        if record.pending is None:
            if wish is None or (urgency := _urgency(record, wish.mib)) is None:
                return None
            return Task(job.job_id, urgency, lambda _: [self._begin(record, managed, wish)])
        if wish is None or wish.mib > record.pending.mib:
            self._save(replace(record, pending=None))
        elif now > record.pending.time + patience_s:
            self._save(planner.given_up(record, now))
        elif job.ready_for == record.pending.time:
            queue = self._queue
            return Task(
                job.job_id, _UNDER_WAY, lambda _: [planner.plan_announced(self._look(record), patience_s, queue)]
            )
        return None

    def _begin(self, record: Followed, managed: Optional[ManagedJob], wish: Wish) -> JobChange:
        running = self._look(record)
        if managed and running.job and not running.record.adjustments:
            seen = self._observer.observe(managed, [running.job])
            if reason := planner.why_left_alone(running.record, seen, self._queue):
                log.info("job %s is not followed: %s", record.job_id, reason)
                return planner.noting(replace(running.record, left_alone=reason))
        return planner.plan_begin(running, wish, self._queue)


def _urgency(record: Followed, mib: int) -> Optional[Urgency]:
    """Return how urgent a change is, or None if it must wait after a failure. Giving memory back need not wait."""
    present = record.mibs[-1]
    if time.time() < record.retry_at:
        return _LAST if present < min(mib, record.first_mib) else None
    return mib > present, abs(mib - present)


def _sightings(reports: dict[str, Report]) -> dict[str, _Sighting]:
    """Return the reported jobs by key. If two hosts report a requeued job, the later start wins."""
    every = (_Sighting(host, report.server_type, job) for host, report in reports.items() for job in report.jobs)
    by_start = sorted(every, key=lambda each: each.job.started)
    return {each.job.key: each for each in by_start if following.is_key(each.job.key)}
