"""Watches the registered jobs: samples each in turn, lets the controls act on it, and notices its end."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Optional

from jobcore.records import Ending, Run
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server, Turns
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.control import ceiling, resident_cap, signals
from jobstarter.control.cpusets import CpuSets
from jobstarter.control.guard import Guard, mark_if_overrunning
from jobstarter.control.hotset_sampler import HotSampler
from jobstarter.control.pager import Pager
from jobstarter.job import Job
from jobstarter.kernel import procfs, swap
from jobstarter.lending.lender import Lender
from jobstarter.measure.locality import SwapCost
from jobstarter.measure.tracking import open_tracker
from jobstarter.schedulers import registry
from jobstarter.sidecar.gpu_sampler import GpuSampler
from jobstarter.sidecar.reporter import Inquiries, Reporter
from jobstarter.sidecar.run_record import to_run

DRAIN_S = 0.1  # events are read in batches: waking for each would cost more than reading it
_BATCH_S = 0.1  # a sample may come this much early, as a share of its job's age, to share a wake-up
_ROUND_S, _SHORTEST_ROUND_S = 0.1, 0.01
_AFTER_FAULT_S = 5.0
_LONG_S = 3600.0
log = logging.getLogger(__name__)


class Watcher:
    """Holds the node's jobs from their registration to their run."""

    def __init__(
        self,
        site: Site,
        places: Places,
        home: Path,
        server: Server,
        reporter: Reporter,
        finished: Callable[[Job, Run], None],
    ) -> None:
        """Make a watcher that works in the loop of `server`, and calls `finished` for each job that has ended."""
        self.jobs: dict[str, Job] = {}  # by the part of their allocation
        self.tracker = open_tracker()
        self.guard = Guard(self.tracker)
        self.cpusets = CpuSets(site.node.system_cpus)
        self._site, self._server, self._reporter, self._finished = site, server, reporter, finished
        self._background = BackgroundCalls(server.call_soon)
        self.lender = Lender(
            site, places, home, self.jobs.values(), self._sample_now, self._background, reporter.faults
        )
        self._hot = HotSampler(self._background)
        self._inquiries = Inquiries(site, self._background)
        self._pager = Pager(server)
        self._gpus = GpuSampler(self.jobs.values(), self.tracker, server)
        self._swap_cost = SwapCost(site.server_type(site.server_type_of(os.uname().nodename)).swap_iops)
        self._pidfds: dict[int, int] = {}
        self._next_drain = 0.0
        self._turns: Turns[Job] = Turns()  # the jobs whose sample is due
        self._lined_up: set[str] = set()

    def work(self) -> float:
        """Do what is due, and return the monotonic time at which more is due."""
        now = time.monotonic()
        if now >= self._next_drain:
            self._next_drain = math.inf
            self.tracker.update()
            for descriptor in self.tracker.descriptors():
                self._server.watch(descriptor, self._events_arrived)
        if self._turns or any(job.next_sample <= now for job in self.jobs.values()):
            self.tracker.update()
            self._sample_those_due(now)
        if self._site.node.guard and now >= self.guard.next_tick:
            self.guard.tick()
        tick = self.guard.next_tick if self._site.node.guard else math.inf
        tick = min(tick, self._lend(), self._gpus.work())
        return now if self._turns else min(self._next_drain, tick, *(job.next_sample for job in self.jobs.values()))

    def _lend(self) -> float:
        try:
            return self.lender.work()
        except Exception:  # the measuring goes on
            log.exception("fault while looking after the lowered jobs")
            self._reporter.faults.count("internal-error")
            return time.monotonic() + 1.0

    def _sample_now(self, job: Job) -> None:
        """Sample the job out of turn. Its next regular look is not put off."""
        due = job.next_sample
        with self.isolating(job):
            self._measure(job, thorough=False)
            job.next_sample = min(due, job.next_sample)

    def _sample_those_due(self, now: float) -> None:
        """Sample the jobs that are due, with users taking turns. A long round ends early, and goes on later."""
        for job in self.jobs.values():
            early_s = 0 if self.guard.urgent else min(_BATCH_S * (now - job.began), 0.5)
            if job.next_sample <= now + early_s and job.allocation.part not in self._lined_up:
                self._lined_up.add(job.allocation.part)
                self._turns.add(job.allocation.uid, job)
        end = max(
            min(time.monotonic() + _ROUND_S, self.lender.holder.next_glance), time.monotonic() + _SHORTEST_ROUND_S
        )
        while self._turns and (began := time.monotonic()) < end:
            job = self._turns.take()
            self._lined_up.discard(job.allocation.part)
            if job.allocation.part in self.jobs:
                self.look_at(job)
                self._turns.charge(job.allocation.uid, time.monotonic() - began)

    def find(self, uid: int, scheduler: str, job_id: str) -> Optional[Job]:
        """Return the user's job of this id, if it runs here."""
        for job in self.jobs.values():
            if (job.allocation.uid, job.allocation.scheduler, job.allocation.job_id) == (uid, scheduler, job_id):
                return job
        return None

    def put_under_guard(self, job: Job) -> None:
        """Hand the job to the guard, if that is on. Call it again whenever the job's reservation changes."""
        self.lender.reconsider()
        if self._site.node.guard:
            self.guard.admit(job)

    def watch_root(self, job: Job, pid: int) -> None:
        """Watch for a registered process's end. Before Linux 5.3 it is noticed only at the next sample."""
        with contextlib.suppress(OSError, AttributeError):
            self._pidfds[pid] = os.pidfd_open(pid)
            self._server.watch(self._pidfds[pid], partial(self._root_ended, job, pid))

    def unwatch_root(self, pid: int) -> None:
        if pid in self._pidfds:
            self._server.unwatch(self._pidfds[pid])
            os.close(self._pidfds.pop(pid))

    def sample(self, job: Job, *, thorough: bool = False) -> None:
        """Measure the job, and act on a kill by the kernel or a passed ceiling."""
        self._measure(job, thorough=thorough)
        registry.advance_ending(job, self._site, self._background)

    def measure_anew(self, job: Job) -> None:
        """Sample the job even if its figures seem unchanged. Its next regular look is not put off."""
        due = job.next_sample
        with self.isolating(job):
            self.sample(job, thorough=True)
            job.next_sample = min(due, job.next_sample)

    def look_at(self, job: Job) -> None:
        """Sample the job, and then finish it or review its controls. One that cannot be sampled still finishes."""
        with self.isolating(job):
            self.sample(job)
            if time.monotonic() >= job.cpu_profile.next_reading:
                job.sample_cpus(self.tracker)
                self.lender.sharing.review(job)
        with self.isolating(job):
            running = any(pid in self._pidfds for pid in job.counters.roots)
            if not running and job.is_over():
                self.finish(job)
                return
            resident_cap.review(job, self.tracker, tight=self.guard.tight)
            self._hot.advance(job)
            signals.ask_for_checkpoint(job)
            self._pager.advance(job, self.guard.spare)

    def finish(self, job: Job, ended: Optional[float] = None) -> None:
        """Report a job that is over. `ended` is for one that ended while no sidecar ran.

        A fault in one stage marks the run as incomplete, and skips none of the other stages.
        """
        if self.jobs.pop(job.allocation.part, None) is None:
            return
        dismissals = (self.guard.dismiss, self.lender.dismiss)
        for stage in (self._measure_last, self._end_daemons, *dismissals, self._let_go, self._free_cpus):
            with self.isolating(job):
                stage(job)
        run = None
        with self.isolating(job):
            run, tier = to_run(job, self._site, self.tracker.limitation, ended), swap.tier()
            self._swap_cost.add(run, tier)
            run = replace(run, swap_tier=tier, swap_s_per_mib=self._swap_cost.s_per_mib(tier))
        with self.isolating(job):
            run = run or to_run(Job(job.allocation, gaps=job.gaps), self._site, self.tracker.limitation, ended)
            self._inquiries.settle(job.allocation, run, partial(self._report, job))

    def report_long_jobs(self) -> None:
        """Report what each job on one host has used so far, after an hour and whenever its run time has doubled."""
        for job in self.jobs.values():
            ran_s, allocation = job.ran_s, job.allocation
            if (
                ran_s >= max(2 * job.reported_s, _LONG_S)
                and allocation.tag
                and allocation.leads
                and allocation.hosts == 1
            ):
                job.reported_s = ran_s
                with self.isolating(job):
                    run = to_run(job, self._site, self.tracker.limitation)
                    self._reporter.add_running(replace(run, ending=Ending.SIGNALLED, goes_on=False))

    def close(self) -> None:
        """Thaw the jobs that the guard has frozen, report the runs that were held back, and stop watching."""
        for job in self.jobs.values():
            with self.isolating(job):
                self.guard.dismiss(job, "the sidecar stopped")
        self._inquiries.give_up()
        for pid in list(self._pidfds):
            self.unwatch_root(pid)
        self._pager.close()
        self._gpus.close()
        self.lender.close()
        self.tracker.close()

    def _measure_last(self, job: Job) -> None:
        self.tracker.update()
        self._measure(job, thorough=True)
        job.sample_cpus(self.tracker)

    def _end_daemons(self, job: Job) -> None:
        if job.killed_for is Ending.CEILING:
            signals.send(job, signal.SIGKILL)

    def _let_go(self, job: Job) -> None:
        for pid in job.counters.roots:
            self._read_status(job, pid)
            self.unwatch_root(pid)
        if job.error_output:
            job.error_output.close()
        self.tracker.finish(job.counters)

    def _free_cpus(self, job: Job) -> None:
        if job.cpus:
            self.cpusets.share_out(self.jobs.values(), self.jobs.values())

    def _report(self, job: Job, run: Run) -> None:
        for tell in (self._reporter.add_run, self._finished):
            with self.isolating(job):
                tell(job, run)

    def _read_status(self, job: Job, pid: int) -> None:
        """Note how a registered process ended, for a sidecar that gets no exit records."""
        if pid in self._pidfds and pid not in job.counters.statuses:
            status = procfs.exit_status(pid, job.counters.roots[pid], self._pidfds[pid])
            if status is not None:
                job.counters.statuses[pid] = status

    def _measure(self, job: Job, *, thorough: bool) -> None:
        if job.sample(thorough=thorough, tight=self.guard.urgent):
            ceiling.explain_oom_kill(job)
        ceiling.check(job)
        if self._site.node.guard:
            mark_if_overrunning(job)

    @contextlib.contextmanager
    def isolating(self, job: Job) -> Iterator[None]:
        """Log and count a fault in the work on one job, so that the work on the others goes on."""
        try:
            yield
        except Exception:
            log.exception("fault while watching job %s", job.allocation.job_id)
            self._reporter.faults.count("internal-error")
            job.gaps[:] = {*job.gaps, "the sidecar met a fault"}
            job.next_sample = time.monotonic() + _AFTER_FAULT_S

    def _events_arrived(self) -> None:
        for descriptor in self.tracker.descriptors():
            self._server.unwatch(descriptor)
        self._next_drain = time.monotonic() + DRAIN_S

    def _root_ended(self, job: Job, pid: int) -> None:
        with self.isolating(job):
            self._read_status(job, pid)
            self.tracker.read_ended(job.counters)
            self.tracker.update()
            job.sample_cpus(self.tracker)  # /proc shows it only until its parent has waited for it
        self.unwatch_root(pid)
        if job.allocation.job_id.startswith("local-"):  # `jobfit run` is about to say what only a parent can know
            job.next_sample = time.monotonic() + 1.0
        else:
            self.look_at(job)
