"""Takes a job on: when its starter calls, or from the journal after a restart."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Optional

from jobcache.shared_fs import ledger, off_switch
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore import tag
from jobcore.errors import JobfitError
from jobcore.records import RESUMED
from jobcore.resources import ABSENT, Resources, number
from jobcore.schedulers.traits import LOCAL
from jobcore.service.background import BackgroundCalls
from jobcore.service.faults import FaultCounter
from jobcore.service.server import Client, Server
from jobcore.service.wire import Message
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation
from jobstarter.callers import TagOpener
from jobstarter.cgroups.interface import switch_off
from jobstarter.control import attach, memory_limits, resident_cap
from jobstarter.job import ErrorOutput, Job
from jobstarter.kernel import numa, procfs
from jobstarter.lending import pausing
from jobstarter.loan import Loan
from jobstarter.measure.tracking import descendants
from jobstarter.schedulers import registry
from jobstarter.schedulers.interface import JobLimits, Kept
from jobstarter.sidecar.journal import Journal
from jobstarter.sidecar.watcher import Watcher

MAX_JOBS = 4096
_MAX_WAITING = 64  # reads, while the shared filesystem hangs
_OK, _WAIT = {"status": "ok"}, {"status": "wait"}


class Registrar:
    """Opens a job's tag, gives it its cgroup and controls, and hands it to the watcher."""

    def __init__(
        self,
        site: Site,
        places: Places,
        server: Server,
        watcher: Watcher,
        journal: Journal,
        faults: FaultCounter,
        cgroup_parent: Optional[str],
        *,
        lasting: bool,
        stands_in: bool = False,
    ) -> None:
        self._stands_in = stands_in
        self.tags = TagOpener(places)
        self.keepers = registry.LimitKeepers(site, server, watcher.lender.coverer, lasting=lasting)
        self._site, self._places, self._server, self._cgroup_parent = site, places, server, cgroup_parent
        self._watcher, self._journal, self._faults = watcher, journal, faults
        self._background = BackgroundCalls(server.call_soon)
        self._amendments = Amendments(places, self._background)

    def start(self, client: Client, pid: int, scheduler: str, environment: Message) -> Optional[Message]:
        """Register a starter's process, and return the reply, or None if the reply comes later.

        While jobfit is off, and in a stand-in, a job is taken on only if it or a neighbour may have been lowered. Its
        limits are set to its request all the same, also when it asks a second time.
        """
        opened = self.tags.open(environment, client.uid)
        fresh = registry.issue(scheduler, client.uid, pid, environment, opened, self._site)
        limits = self.keepers.find(fresh.scheduler, pid)
        if limits and not limits.is_of_job(fresh.job_id):
            return {"status": "error", "error": "the process is of another job"}
        may_be_lowered = fresh.is_on_loan or (limits and fresh.in_doubt) or (opened and opened.amendable)
        is_needed = may_be_lowered or fresh.has_time_estimate or self._watcher.lender.is_lending
        jobs, off = self._watcher.jobs, not is_needed and (self._stands_in or off_switch.is_off(self._places))
        owner = self._watcher.tracker.owner(pid)  # a starter inside a job starts no new one
        job = next((job for job in jobs.values() if job.counters is owner), None) if owner else None
        # A user may take only as many places as are still free, so that none can take the last from the others.
        has_room = sum(other.allocation.uid == client.uid for other in jobs.values()) < MAX_JOBS - len(jobs)
        if not owner and not off and has_room:
            if environment.get(tag.VARIABLE) and opened is None:
                self._faults.count("invalid-tag")
            job = self._register(client, pid, fresh, limits)
        if limits:
            done = partial(self._limits_set, client, job, pid)
            limits.keep(job.allocation if job else fresh, environment, done)
            return None
        if job and pid in job.counters.roots:
            self._admit(client, job, pid, _OK)
            return None
        return _OK if owner or off else {"status": "error", "error": "too many jobs"}

    def _admit(self, client: Client, job: Job, pid: int, reply: Message) -> None:
        """Send the reply once the process may go on. Until then its starter is told to ask again."""

        def answer(may_go_on: bool) -> None:
            if may_go_on and job.unsaved:  # or the next sidecar would take a job that runs for one that waits
                self._journal.save(job)
            self._server.reply(client, reply if may_go_on else _WAIT)

        self._watcher.lender.admit(job, pid, answer)

    def recover(self) -> None:
        """Carry on with the jobs in the journal, and report those that have ended meanwhile."""
        for job, last_seen in self._journal.load():
            self._watcher.jobs[job.allocation.part] = job
            with self._watcher.isolating(job):
                self._recover(job, last_seen)
        self._watcher.lender.take_over()

    def _recover(self, job: Job, last_seen: float) -> None:
        watcher, roots = self._watcher, job.live_roots()
        family = {pid for root in roots for pid in (root, *descendants(root))}
        if job.cgroup and job.cgroup.holds_only_the_job():
            family |= job.cgroup.processes()
        for pid in family:
            watcher.tracker.add(job.counters, pid, None)
        if job.is_over():
            if job.loan.is_waiting:
                pausing.resume(job)
            elif job.cgroup:  # what it has left running may be frozen
                switch_off(job.cgroup.freezers(family))
            job.loan.waiting_since = None  # the monotonic clock may have started anew since
            watcher.finish(job, last_seen)
            return
        watcher.lender.holder.take_up(job)
        if job.cgroup and not job.loan.is_held:  # the guard may have frozen it
            switch_off(job.cgroup.freezers(family))
        for pid in roots:
            watcher.watch_root(job, pid)
        with contextlib.suppress(OSError):  # it has just ended
            memory_limits.take_up(job)
        if roots:
            self._take_up(job, roots[0])
        watcher.put_under_guard(job)

    def _register(self, client: Client, pid: int, fresh: Allocation, limits: Optional[JobLimits]) -> Optional[Job]:
        status, watcher = procfs.stat(pid), self._watcher
        if status is None:
            return None
        job = None if fresh.leads else watcher.find(client.uid, fresh.scheduler, fresh.job_id)
        first = job is None
        if job is None:
            bound = os.sched_getaffinity(pid) < numa.online_cpus() & os.sched_getaffinity(1)
            fresh = replace(fresh, ceiling_mib=None) if limits else fresh
            job = Job(fresh, group=status.group, bound=bound, delays_on=procfs.delay_accounting_is_on())
            job.loan = Loan(started=False)
            if limits:
                limits.attach(job)
            job.error_output = ErrorOutput(pid) if fresh.enforced else None
            watcher.jobs[fresh.part] = job
        job.counters.roots[pid] = status.start
        watcher.tracker.add(job.counters, pid, pid if status.parent == client.pid else client.pid)
        watcher.watch_root(job, pid)
        self._give_cgroup(job, pid)
        if first:
            job.sample_cpus(watcher.tracker)
            self._apply_controls(job)
            if fresh.in_doubt and not limits:
                confirm = partial(registry.get(fresh.scheduler).confirm, fresh, self._site)
                self._background.run(confirm, partial(self._confirmed, job))
            elif fresh.leads and not fresh.in_doubt:
                self._amendments.fetch(job, self._amend)
        watcher.put_under_guard(job)
        self._journal.save(job)
        return job

    def _apply_controls(self, job: Job) -> None:
        attach.apply_limits(job)
        resident_cap.start(job, self._watcher.jobs.values())
        self._watcher.cpusets.place(job, self._watcher.jobs.values())
        job.next_sample = time.monotonic() + 0.01

    def _give_cgroup(self, job: Job, pid: int) -> None:
        if self._cgroup_parent is not None:
            try:
                attach.attach(job, pid, self._cgroup_parent)
            except OSError as error:
                job.unknown[:] = {*job.unknown, f"it has no cgroup ({error.strerror or error}), so no PSI either"}

    def _take_up(self, job: Job, root: int) -> None:
        """Find a recovered job's error output and its scheduler's limits, which the journal cannot hold."""
        job.error_output = ErrorOutput(root) if job.allocation.enforced else None
        if limits := self.keepers.find(job.allocation.scheduler, root):
            limits.attach(job)
            limits.keep(job.allocation, None, partial(self._limits_set, None, job, root))

    def _limits_set(self, client: Optional[Client], job: Optional[Job], pid: int, kept: Kept) -> None:
        if job:
            job.scheduler_limits, job.unsaved = kept.limits, True
            if job.allocation.in_doubt:
                self._confirmed(job, kept.allocation)
        reply = _OK if kept.certain else {**_OK, "limits": "not raised"}
        if client and job and pid in job.counters.roots and job.allocation.part in self._watcher.jobs:
            self._admit(client, job, pid, reply)
        elif client:
            self._server.reply(client, reply)

    def _confirmed(self, job: Job, confirmed: Allocation) -> None:
        """Take in the allocation once the scheduler's controller has answered, or has failed to."""
        self._amend(job, confirmed)
        if confirmed.leads:
            self._amendments.fetch(job, self._amend)

    def _amend(self, job: Job, amended: Allocation) -> None:
        if job.allocation.part in self._watcher.jobs:
            job.allocation, job.unsaved = amended, True
            attach.apply_backstop(job)
            self._watcher.put_under_guard(job)


class Amendments:
    """Reads the steward's ledger for a job that starts, in the background."""

    def __init__(self, places: Places, background: BackgroundCalls) -> None:
        self._places, self._background, self._waiting = places, background, 0

    def fetch(self, job: Job, amend: Callable[[Job, Allocation], None]) -> None:
        allocation = job.allocation
        amendable = allocation.tag and allocation.tag.amendable and allocation.traits is not LOCAL
        if not amendable or self._waiting >= _MAX_WAITING:
            return

        def apply(entries: Optional[Ledger]) -> None:
            self._waiting -= 1
            if entries and (amended := as_amended(job, entries)) != job.allocation:
                amend(job, amended)

        self._waiting += 1
        self._background.run(lambda: self._read(allocation), apply)

    def _read(self, allocation: Allocation) -> Optional[Ledger]:
        try:
            with self._places.as_account():
                return ledger.read(self._places, allocation.decision_id or "") or Ledger(ledger.VERSION, ())
        except (OSError, ValueError, JobfitError):
            return None


def as_amended(job: Job, entries: Ledger) -> Allocation:
    """Return the job's allocation with the changes that its decision's ledger has for it."""
    job_ids = (job.allocation.job_id, *job.allocation.aliases)
    found = entries.of_job(job_ids, job.allocation.started)
    allocation = _with_attempt(job, _with_reservation(job, found), found)
    if any(map(entries.opt_out_of, job_ids)) or any(entry.kind == ledger.REQUEUED for entry in found):
        return _without_learned_caps(allocation)
    return allocation


def _without_learned_caps(allocation: Allocation) -> Allocation:
    """Return the allocation of a job that has its own request back, and so is no longer held to a learned value."""
    if allocation.tag is None:
        return allocation
    controls = replace(allocation.tag.controls, trial_cap_mib=None, gives_way=False, below_demand=False)
    if controls.resident_cap_mib == allocation.tag.granted.reservation_mib != allocation.tag.requested.reservation_mib:
        controls = replace(controls, resident_cap_mib=None)
    return replace(allocation, tag=replace(allocation.tag, controls=controls))


def _in_force(allocation: Allocation, found: list[Amendment]) -> list[Amendment]:
    """Return the changes of size that agree with what the scheduler has told the job."""
    found = [entry for entry in found if entry.kind != ledger.EXTENDED or entry.reservation_mib]
    if allocation.traits.tells_reservation:
        told_mib = (allocation.reservation_mib or 0) * allocation.hosts
        return [entry for entry in found if entry.reservation_mib == told_mib]
    if allocation.cpus_told:  # it may have started just before the update
        return [entry for entry in found if entry.cpus in (0, allocation.cpus)]
    return found


def _with_reservation(job: Job, found: list[Amendment]) -> Allocation:
    allocation, found = job.allocation, _in_force(job.allocation, found)
    if not found:
        return allocation
    if found[-1].kind != ledger.EXTENDED:  # which is noted with the attempt
        job.note(found[-1].kind, str(found[-1]))
    if (tag := allocation.tag) and not tag.own_cpus and any(entry.cpus for entry in found):
        # The policy came to say `cpus: predicted` while the job waited.
        allocation = replace(allocation, tag=replace(tag, own_cpus=number(tag.granted.cpus)))
    if allocation.traits.tells_reservation:
        return allocation
    size = Resources(allocation.cpus, allocation.reservation_mib or ABSENT)
    for entry in found:
        size = entry.applied_to(size)
    return replace(allocation, reservation_mib=number(size.reservation_mib), cpus=number(size.cpus) or allocation.cpus)


def _with_attempt(job: Job, allocation: Allocation, found: list[Amendment]) -> Allocation:
    """Return the allocation with `attempt` set to the job's place in its walltime plan, counting from 0.

    The number comes from the latest change of walltime in `found`, which is also noted on `job`. It is None for a
    requeued job with no amendment, since Slurm's epilog may have given it its whole walltime. If the job may have
    resumed from a checkpoint, RESUMED is added to `job.gaps`.
    """
    if not (allocation.tag and allocation.tag.attempts):
        return allocation
    latest = next((entry for entry in reversed(found) if entry.kind == ledger.EXTENDED), None)
    if latest:
        job.note(latest.kind, str(latest))
        attempt: Optional[int] = latest.attempt
    else:
        attempt = None if allocation.restarted and not found else 0
    if any(checkpoint for _, checkpoint in allocation.tag.attempts[:attempt]):
        job.gaps.append(RESUMED)
    return replace(allocation, attempt=attempt)
