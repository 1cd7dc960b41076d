"""Keeps the promise to lowered jobs on this node: decides when a job may start, and what a wait leads to."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Optional

from jobcore.records import HELD, LONG_WAIT, SENT_BACK, SchedulerLimits
from jobcore.schedulers.traits import LOCAL
from jobcore.service.background import BackgroundCalls
from jobcore.service.faults import FaultCounter
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.units import MIB, format_seconds
from jobstarter.cgroups.covers import Coverer
from jobstarter.job import OPT_OUT, Job
from jobstarter.lending import rules
from jobstarter.lending.holder import Holder
from jobstarter.lending.liaison import Liaison
from jobstarter.lending.rules import Load
from jobstarter.lending.sharing import Sharing
from jobstarter.lending.watchdog import Watchdog
from jobstarter.schedulers import registry

_ROUND_S, _CALM_ROUND_S = 1.0, 5.0
# How old the scheduler's word on the node may be: while a job waits, while one borrows, and when one starts.
_FACTS_WHILE_WAITING_S, _FACTS_WHILE_BORROWING_S, _FACTS_AT_A_START_S, _FACTS_S = 10.0, 30.0, 300.0, 3600.0
_WORTH_TELLING_S = 2.0
_STARTER_GONE_S = 30.0
_UNCREDITED_WAIT = 0.05  # of its time limit: the longest that a job waits for its start if that time is lost to it
log = logging.getLogger(__name__)


class Lender:
    """Call `admit` for each process that registers, `work` when it is due, and `dismiss` when a job has ended."""

    def __init__(
        self,
        site: Site,
        places: Places,
        home: Path,
        jobs: Collection[Job],
        sample: Callable[[Job], None],
        background: BackgroundCalls,
        faults: FaultCounter,
    ) -> None:
        """`jobs` is a live view of the node's jobs, and `sample` measures one's memory."""
        self._site, self._places, self._jobs, self._background, self._faults = site, places, jobs, background, faults
        self.coverer = Coverer(places.limits_socket, site.start_deadline_s)
        self.sharing = Sharing(jobs, self.coverer, site.node.system_cpus)
        # A sidecar that serves a single command must leave the node's file alone.
        self._marker = places.lending if home == places.node else home / places.lending.name
        self._watchdog = Watchdog(home, self._marker)
        stated_mib = site.server_type(site.server_type_of(os.uname().nodename)).memory_mib
        self.holder = Holder(jobs, sample, self._watchdog, stated_mib, site.node.longest_wait_s)
        self._liaisons: dict[str, Liaison] = {}
        self._callers: list[tuple[Job, float, Callable[[bool], None]]] = []  # each with the time to answer it by
        self._last_asked: dict[Job, float] = {}  # by the starters of the jobs that have not started
        self._leaving: set[Job] = set()  # the scheduler is being asked to requeue them
        self._next_round, self.is_lending = math.inf, False

    @property
    def no_credit(self) -> Optional[str]:
        """Why time cannot be added to a job here, as far as a scheduler has been asked."""
        return next(filter(None, (liaison.facts.no_credit for liaison in self._liaisons.values())), None)

    @property
    def is_closed(self) -> bool:
        """Whether this node has been closed to new jobs."""
        return any(liaison.is_closed for liaison in self._liaisons.values())

    def admit(self, job: Job, pid: int, answer: Callable[[bool], None]) -> None:
        """Call `answer` with whether a registered process may go on. One that may not has to ask again."""
        if job.allocation.traits is LOCAL:
            job.loan.started = True
            answer(True)
            return
        if not job.loan.started and not job.loan.is_waiting:
            self.holder.unseen = max(self.holder.unseen - (job.allocation.reservation_mib or 0) * MIB, 0)
        self._last_asked[job] = time.monotonic()
        self._mark_node()
        self.sharing.widen(job, pid)
        self.holder.notice_step(job)
        self._callers.append((job, time.monotonic() + self._site.start_deadline_s / 2, answer))
        self._try_start(job)
        self._answer_callers()
        self._next_round = min(self._next_round, time.monotonic() + _ROUND_S)

    def take_over(self) -> None:
        """Carry on from an earlier sidecar, once the holder has taken up each of its jobs."""
        self._watchdog.take_over()
        self.reconsider()

    def reconsider(self) -> None:
        """Take in that a job's reservation or request has changed."""
        self.holder.reconsider()
        self._next_round = 0.0

    def dismiss(self, job: Job) -> None:
        self.holder.dismiss(job)
        self.sharing.dismiss(job)
        self._leaving.discard(job)
        self._last_asked.pop(job, None)
        if job.allocation.scheduler in self._liaisons:
            self._liaisons[job.allocation.scheduler].dismiss(job)
        self._callers = [caller for caller in self._callers if caller[0] is not job]
        self._next_round = 0.0

    def close(self) -> None:
        self._watchdog.close()

    def work(self) -> float:
        """Do what is due, and return the monotonic time at which more is due."""
        now = time.monotonic()
        if now >= self.holder.next_glance:
            self.holder.work()
        if now >= self._next_round:
            self._next_round = now + _ROUND_S  # should this fail
            self._round(now)
        if self._callers:
            self._answer_callers()
        return min(self.holder.next_glance, self._next_round, *(due for _, due, _ in self._callers))

    def _round(self, now: float) -> None:
        jobs = [job for job in self._jobs if job.allocation.traits is not LOCAL]
        self._mark_node()
        for job in jobs:
            if not job.loan.started:
                if now - self._last_asked.setdefault(job, now) > _STARTER_GONE_S + self._site.start_deadline_s:
                    self.holder.start(job)  # its starter has died, so it runs already and has to be counted
                self._try_start(job)
            if job.loan.is_waiting:
                self._attend(job)
            if job.allocation.enforced and (job.loan.shared_s or job.frozen_s) and job not in self._leaving:
                self._liaison(job).credit(job)
        is_anyone_waiting = any(job.loan.is_waiting for job in jobs)
        for name, liaison in self._liaisons.items():
            own = [job for job in jobs if job.allocation.scheduler == name]
            liaison.keep_closed(closed=is_anyone_waiting or (self.is_lending and self._is_full(own, liaison)))
            if is_anyone_waiting:
                self._refresh(liaison, _FACTS_WHILE_WAITING_S)
            elif self.is_lending and any(job.allocation.is_lowered and job.excess > 0 for job in own):
                self._refresh(liaison, _FACTS_WHILE_BORROWING_S)
        if not is_anyone_waiting:
            self._next_round = now + _CALM_ROUND_S

    def _is_full(self, jobs: Collection[Job], liaison: Liaison) -> bool:
        memory = [Load(j.meter.total, (j.allocation.reservation_mib or 0) * MIB, j.allocation.is_lowered) for j in jobs]
        cpus = [Load(self.sharing.busy_cpus(job), job.allocation.cpus, job.allocation.shares_cpus) for job in jobs]
        node_cpus = liaison.facts.cpus or os.cpu_count() or 1
        return rules.is_full(memory, self.holder.capacity or math.inf) or rules.is_full(cpus, node_cpus)

    def _mark_node(self) -> None:
        """Keep the file that tells the hooks and the limits service whether this node has lowered jobs."""
        # A job that the steward has set out to lower counts, since this sidecar may not live to hear of the change.
        self.is_lending = any(job.allocation.is_on_loan or job.allocation.first_mib for job in self._jobs)
        if self.is_lending != self._marker.exists():
            with contextlib.suppress(OSError), self._places.as_account():
                if self.is_lending:
                    self._marker.touch()
                else:
                    self._marker.unlink()

    def _liaison(self, job: Job) -> Liaison:
        name = job.allocation.scheduler
        if name not in self._liaisons:
            control = registry.get(name).control(self._site, self._places, job.allocation.node)
            self._liaisons[name] = Liaison(control, self._background, self._faults)
        return self._liaisons[name]

    def _refresh(self, liaison: Liaison, most_age_s: float) -> bool:
        """Ask the scheduler about the node if its last word is older than this. Returns whether it is recent."""
        if liaison.age_s > most_age_s:
            liaison.ask(partial(self._heard, liaison, list(self._jobs)))
        return liaison.age_s <= most_age_s

    def _heard(self, liaison: Liaison, before: list[Job]) -> None:
        """Count the memory of the jobs that the scheduler has here and that have not registered, as with salloc."""
        known_mib = sum(job.allocation.reservation_mib or 0 for job in {*before, *self._jobs})
        self.holder.unseen = max((liaison.facts.reserved_mib or 0) - known_mib, 0) * MIB
        self.reconsider()

    def _try_start(self, job: Job) -> None:
        """Let a job start if it can do so safely. Otherwise it waits, or is sent back if waiting could cost it."""
        loan, liaison = job.loan, self._liaison(job)
        if loan.started or job in self._leaving or not liaison.has_own_walltime(job, self.reconsider):
            return
        if job.allocation.is_on_loan or job.allocation.has_time_estimate:
            if not self._refresh(liaison, _FACTS_AT_A_START_S):
                return
        elif job.allocation.tag and job.allocation.enforced:  # so that a missing right is known before any is lowered
            self._refresh(liaison, _FACTS_S)
        loan.is_firm = not self._can_be_credited(job, liaison)
        if job.allocation.is_lowered and job.scheduler_limits is SchedulerLimits.FIXED:
            self._send_back(job, "this node cannot keep its memory limit at its request")
        elif loan.is_firm and job.allocation.shares_cpus:
            self._send_back(job, "time that it lost to sharing CPUs could not be added to its limit")
        elif job.allocation.has_time_estimate and liaison.meets_maintenance(job):
            self._send_back(job, "it was started by its estimate, and its time limit reaches into maintenance")
        last_resort = loan.is_reported and loan.was_sent_back and self.holder.is_stalled()
        if job in self._leaving or self.holder.try_start(job, last_resort=last_resort):
            return
        if not loan.is_waiting:
            loan.begin_wait(0)
            job.note(HELD, "before its first command, since the node had no room for it yet")
            self.reconsider()
        if loan.is_firm:
            self._send_back(job, "the node had no room for it, and a wait could not be added to its time limit")
            if job not in self._leaving and loan.wait_s > _UNCREDITED_WAIT * (job.allocation.walltime_s or 0):
                self.holder.start(job)

    def _can_be_credited(self, job: Job, liaison: Liaison) -> bool:
        allocation, facts = job.allocation, liaison.facts
        if allocation.walltime_s is None:
            return True
        maintenance_in_s = facts.maintenance and facts.maintenance - time.time()
        factor = allocation.request_cpus / allocation.cpus
        return not (facts.no_credit or rules.could_run_into(maintenance_in_s, allocation.walltime_s, factor))

    def _attend(self, job: Job) -> None:
        """Tell a waiting job's owner, and requeue the job or report its wait once that is long."""
        loan, tag = job.loan, job.allocation.tag
        if loan.wait_s >= _WORTH_TELLING_S and not loan.is_told:
            loan.is_told = True
            remedy = f" {OPT_OUT}" if job.allocation.is_lowered else ""
            self._tell(
                job, f"this job is waiting for memory on its node, and the time does not count against it.{remedy}"
            )
        is_long = rules.is_long_wait(loan.wait_s, job.ran_s, self._site.node.longest_wait_s)
        if not is_long or job in self._leaving:
            return
        waited = format_seconds(round(loan.wait_s))
        # A job that has run nothing needs no consent, but is sent back only if it might otherwise wait for good.
        if (tag and tag.may_requeue) or (not loan.started and self.holder.is_stalled()):
            self._send_back(job, f"it had waited {waited} for memory")
        if job not in self._leaving and not loan.is_reported:
            loan.is_reported = True
            job.note(LONG_WAIT, f"it had waited {waited} for memory")
            log.warning("job %s of uid %d has waited %s for memory", job.allocation.job_id, job.allocation.uid, waited)
            self._faults.count(LONG_WAIT)
            self._tell(job, f"this job has waited {waited} for memory. It goes on when other jobs on its node end.")

    def _send_back(self, job: Job, reason: str) -> None:
        """Have the scheduler requeue the job with its own request. That is tried once."""
        was_tried, job.loan.was_sent_back = job.loan.was_sent_back, True
        if was_tried or not job.allocation.leads:
            return
        job.note(SENT_BACK, reason)  # now, since the job may end before the scheduler has answered
        action = job.actions[-1]
        self._leaving.add(job)
        self._tell(job, f"this job goes back to the queue with its own request if it can, since {reason}.")

        def done(worked: bool) -> None:
            if not worked and job in self._leaving:
                self._leaving.remove(job)
                job.actions.remove(action)
                self._next_round = 0.0

        self._liaison(job).send_back(job, done)

    def _tell(self, job: Job, text: str) -> None:
        self._background.run(partial(job.tell, text), lambda _: None)

    def _answer_callers(self) -> None:
        callers, self._callers, now = self._callers, [], time.monotonic()
        for job, due, answer in callers:
            may_go_on = job.loan.started and not job.loan.is_waiting
            if may_go_on or now >= due:
                answer(may_go_on)
            else:
                self._callers.append((job, due, answer))
