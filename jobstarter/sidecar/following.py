"""Reports the use of running jobs to the steward, and takes in the changes that it makes to their reservations."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Optional

from jobcache.learning.phases import use_of
from jobcache.shared_fs import following
from jobcache.shared_fs.following import Followed, Report, RunningJob
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.records import SchedulerLimits
from jobcore.service.background import BackgroundCalls
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.units import MIB, ceil_div
from jobstarter.control import memory_limits
from jobstarter.control.guard import protected_mib
from jobstarter.job import Job
from jobstarter.schedulers import registry
from jobstarter.sidecar.watcher import Watcher

log = logging.getLogger(__name__)


@dataclass
class _Watch:
    since_s: float  # the job's age when this sidecar took it on
    announced: float = 0.0  # the time of the latest announced change
    ready: bool = False  # for that change
    waits_until: float = 0.0  # by this node's clock


def can_be_followed(job: Job) -> bool:
    """Return whether all of the job is measured here, and would keep its ceiling through a change."""
    allocation, controls = job.allocation, job.allocation.controls
    if not (allocation.tag and allocation.tag.enforced and allocation.tag.amendable):
        return False
    if not (allocation.first_mib or allocation.reservation_mib):
        return False
    if not (allocation.leads and job.loan.started) or allocation.hosts > 1 or allocation.in_doubt:
        return False
    if controls.resident_cap_mib or controls.trial_cap_mib or controls.gives_way:
        return False
    if job.limits and job.limits.has_steps:
        return job.scheduler_limits is SchedulerLimits.CHANGEABLE and job.limits.own is not None
    return True


class Following:
    """Writes this host's report and reads its notice, in the background, twice in each of the steward's rounds."""

    def __init__(
        self, site: Site, places: Places, watcher: Watcher, keepers: registry.LimitKeepers, background: BackgroundCalls
    ) -> None:
        self._keepers = keepers
        self._site, self._places, self._watcher, self._background = site, places, watcher, background
        self._host, self._round_s = os.uname().nodename, site.steward.interval_s
        self._shares = StepShares(places)
        self._watches: dict[Job, _Watch] = {}
        self._next, self._is_wanted, self._is_busy, self._has_reported = 0.0, False, False, False
        self._complaint = ""

    def work(self) -> float:
        """Do what is due, and return the monotonic time at which more is due."""
        if (now := time.monotonic()) < self._next:
            return self._next
        self._next = now + self._round_s / 2
        jobs = list(filter(can_be_followed, self._watcher.jobs.values()))
        self._watches = {job: self._watches.get(job) or _Watch(job.ran_s) for job in jobs}
        for job in jobs:
            if job.allocation.first_mib:
                self._hold(job)
        self._shares.keep_only(self._watcher.jobs.values())
        if (jobs or self._has_reported) and not self._is_busy:
            self._is_busy, self._has_reported = True, bool(jobs)
            report = self._report(jobs) if self._is_wanted else None
            self._background.run(partial(self._exchange, report), self._heard)
        return self._next

    def _hold(self, job: Job) -> None:
        """Undo the scheduler's rewrite of the job's limits, and let the guard count as much of a rise as fits."""
        memory_limits.undo_resize(job)
        mib = job.reservations[-1][1] if job.reservations else job.allocation.first_mib or 0
        if (mib := protected_mib(job, mib, self._watcher.jobs.values())) != job.allocation.reservation_mib:
            job.allocation, job.unsaved = replace(job.allocation, reservation_mib=mib or None), True
            self._watcher.put_under_guard(job)

    def _report(self, jobs: Collection[Job]) -> Report:
        for job in jobs:  # an idle job gives no sample, and its last may have been a spike or a figure that lagged
            self._watcher.measure_anew(job)
        server_type = self._site.server_type_of(self._host)
        running = tuple(self._running(job, self._watches[job]) for job in jobs if job.timeline.steps)
        return Report(following.VERSION, round(time.time(), 3), server_type, running)

    def _running(self, job: Job, watch: _Watch) -> RunningJob:
        allocation, age_s = job.allocation, job.ran_s
        mapped_mib = ceil_div(job.meter.mapped or 0, MIB)
        return RunningJob(
            job_id=allocation.listed_id,
            uid=allocation.uid,
            decision_id=allocation.decision_id or "",
            started=round(allocation.started, 3),
            first_mib=allocation.first_mib or allocation.reservation_mib or 0,
            use=use_of(job.timeline.steps, age_s, age_s - watch.since_s, self._round_s, mapped_mib),
            ready_for=watch.announced if watch.ready else 0.0,
        )

    def _exchange(self, report: Optional[Report]) -> Optional[tuple[bool, tuple[Followed, ...]]]:
        try:
            with self._places.as_account():
                if (is_wanted := following.is_wanted(self._places)) and report:
                    following.write_report(self._places, self._host, report)
                return is_wanted, following.read_notice(self._places, self._host)
        except OSError as error:
            if str(error.strerror) != self._complaint:
                log.error("cannot report running jobs to the steward: %s", error)
            self._complaint = str(error.strerror)
            return None

    def _heard(self, news: Optional[tuple[bool, tuple[Followed, ...]]]) -> None:
        self._is_busy = False
        if news is None:
            return
        self._is_wanted, self._complaint = news[0], ""
        records = {(r.uid, r.decision_id, r.job_id, r.started): r for r in news[1]}
        for job, watch in self._watches.items():
            allocation = job.allocation
            record = records.get(
                (allocation.uid, allocation.decision_id or "", allocation.listed_id, round(allocation.started, 3))
            )
            if record and allocation.part in self._watcher.jobs:
                self._take_in(job, watch, record)

    def _take_in(self, job: Job, watch: _Watch, record: Followed) -> None:
        changes = tuple((round(max(each.time - record.started, 0), 1), each.mib) for each in record.adjustments)
        first_mib = record.first_mib if changes or record.pending else None
        if (changes, first_mib) != (job.reservations, job.allocation.first_mib):
            job.reservations, job.allocation, job.unsaved = changes, replace(job.allocation, first_mib=first_mib), True
            if first_mib:
                self._hold(job)
        if job.allocation.traits.has_steps:
            with contextlib.suppress(OSError):  # then it is not ready, and no change is made
                self._prepare_steps(job, watch, record)

    def _prepare_steps(self, job: Job, watch: _Watch, record: Followed) -> None:
        """Have new steps wait for an announced change. A step that is already starting goes first."""
        pending, present_mib = record.pending, record.mibs[-1]
        if pending and pending.time != watch.announced and not (record.sent and watch.ready):
            watch.announced, watch.ready = pending.time, False
            watch.waits_until = time.time() + 2 * following.patience_s(self._round_s)
        if pending and (record.sent or time.time() < watch.waits_until):
            self._shares.set(job, record.first_mib, min(pending.mib, present_mib), watch.waits_until)
            if record.sent or watch.ready:
                return
            self._watcher.tracker.update()
            is_starting = registry.get(job.allocation.scheduler).is_starting_step(job.counters.processes)
            if not is_starting and self._keepers.prepare_resize(job):
                watch.ready, self._next = True, 0.0
                return
        watch.ready = False
        self._shares.set(job, record.first_mib, present_mib, 0)


class StepShares:
    """Tells a job's sruns how much of its reservation is left, so that cli_filter can fit each step into it.

    The file `following/UID.JOB` in the run directory holds the job's first and its present reservation, and the time
    until which a new step has to wait for a change. The files outlast the sidecar.
    """

    def __init__(self, places: Places) -> None:
        self._places, self._directory = places, places.run / "following"
        self._written = {path.name: "" for path in finished_files(self._directory)}

    def set(self, job: Job, first_mib: int, present_mib: int, wait_until: float) -> None:
        """Write the job's file, if its figures have changed. Raises OSError."""
        name, text = _name(job), f"{first_mib} {present_mib} {round(wait_until)}\n"
        if not job.allocation.job_id.isdecimal():
            raise OSError("the job's id is not a number")
        if self._written.get(name) != text:
            with self._places.as_account():
                write_atomic(make_directory(self._directory, 0o755) / name, text.encode(), 0o644, sync=False)
            self._written[name] = text

    def keep_only(self, jobs: Iterable[Job]) -> None:
        """Remove the files of the jobs that have ended."""
        if not self._written:
            return
        for name in self._written.keys() - {_name(job) for job in jobs if job.allocation.first_mib}:
            with contextlib.suppress(OSError), self._places.as_account():
                (self._directory / name).unlink(missing_ok=True)
                del self._written[name]


def _name(job: Job) -> str:
    return f"{job.allocation.uid}.{job.allocation.job_id}"
