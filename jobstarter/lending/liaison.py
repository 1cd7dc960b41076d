"""Makes a node's calls to one scheduler in the background, and decides when each is due."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Optional

from jobcore.service.background import BackgroundCalls
from jobcore.service.faults import FaultCounter
from jobstarter.job import Job
from jobstarter.lending import rules
from jobstarter.schedulers.control import NodeControl, NodeFacts

_RENEW_S = 30.0  # a closing, and the wait after a call that failed
_MOST_CALLS = 8  # for credit, at once
log = logging.getLogger(__name__)


class Liaison:
    """Asks the scheduler about this node, credits its jobs, requeues them, and closes the node."""

    def __init__(self, control: NodeControl, background: BackgroundCalls, faults: FaultCounter) -> None:
        self._control, self._background, self._faults = control, background, faults
        self.facts = NodeFacts()
        self._heard = -math.inf
        self._listeners: Optional[list[Callable[[], None]]] = None  # while a question is open
        self._crediting: set[Job] = set()
        self._after_credit: dict[Job, Callable[[], None]] = {}
        self._next_credit: dict[Job, float] = {}
        self._is_uncut: dict[Job, bool] = {}
        self.is_closed, self._next_closing = False, 0.0

    @property
    def age_s(self) -> float:
        """The time since the scheduler last answered, or failed to."""
        return time.monotonic() - self._heard

    def ask(self, then: Callable[[], None]) -> None:
        """Ask for new facts, unless that is under way. Calls `then` once they are in, or the attempt has failed."""
        if self._listeners is None:
            self._listeners = [then]
            self._background.run(self._control.ask, self._answered)

    def _answered(self, facts: Optional[NodeFacts]) -> None:
        listeners, self._listeners = self._listeners or [], None
        self.facts, self._heard = facts or self.facts, time.monotonic()
        for listener in listeners:
            listener()

    def credit(self, job: Job) -> None:
        """Add to the job's time limit, if it has lost more than it has been given."""
        minutes = rules.minutes_to_credit(job.frozen_s + job.loan.shared_s, job.loan.credited_s)
        is_futile = self.facts.no_credit and job.allocation.walltime_s is None
        if not minutes or is_futile or job in self._crediting or len(self._crediting) >= _MOST_CALLS:
            return
        if time.monotonic() >= self._next_credit.get(job, 0.0):
            self._crediting.add(job)
            add = partial(self._control.add_time, job.allocation, minutes)
            self._background.run(add, partial(self._credited, job, minutes))

    def _credited(self, job: Job, minutes: int, worked: bool) -> None:
        if job not in self._crediting:  # it has ended
            return
        self._crediting.remove(job)
        if worked:
            job.loan.credited_s += 60 * minutes
            job.note("credited", f"{minutes} min was added to its time limit")
        else:
            if job not in self._next_credit:
                log.error("job %s: the scheduler did not add %d min to its time limit", job.allocation.job_id, minutes)
                self._faults.count("not-credited")
            self._next_credit[job] = time.monotonic() + _RENEW_S
        if job in self._after_credit:
            self._after_credit.pop(job)()

    def has_own_walltime(self, job: Job, then: Callable[[], None]) -> bool:
        """Return False while a limit that may have been cut to the job's time estimate is put right.

        Calls `then` once that is done.
        """

        def done(was_cut: Optional[bool]) -> None:
            if was_cut:
                job.note("uncut", "the scheduler had cut its time limit for the estimate, so it got its own back")
            if job in self._is_uncut:
                self._is_uncut[job] = True
                then()

        allocation = job.allocation
        is_shorter = (allocation.time_limit_s or math.inf) <= (allocation.walltime_s or 0) - 60
        if allocation.has_time_estimate and allocation.leads and is_shorter and job not in self._is_uncut:
            self._is_uncut[job] = False
            self._background.run(partial(self._control.uncut_time, allocation), done)
        return self._is_uncut.get(job, True)

    def meets_maintenance(self, job: Job) -> bool:
        """Return whether maintenance begins before the walltime of a job that starts now is over."""
        return (self.facts.maintenance or math.inf) < time.time() + (job.allocation.walltime_s or 0)

    def send_back(self, job: Job, then: Callable[[bool], None]) -> None:
        """Requeue the job with its own request, and call `then` with whether that worked."""
        if job in self._crediting:  # that time has to be taken off again
            self._after_credit[job] = partial(self.send_back, job, then)
            return
        self._background.run(partial(self._control.send_back, job.allocation, round(job.loan.credited_s / 60)), then)

    def keep_closed(self, *, closed: bool) -> None:
        """Close the node, renew that, or reopen it. Call it every second or so."""
        now = time.monotonic()
        is_due = now >= self._next_closing or (closed != self.is_closed and self._next_closing < math.inf)
        if is_due and (closed or self.is_closed):
            self.is_closed, self._next_closing = closed, math.inf
            self._background.run(self._control.close if closed else self._control.reopen, self._closing_done)

    def _closing_done(self, _worked: object) -> None:
        self._next_closing = time.monotonic() + _RENEW_S

    def dismiss(self, job: Job) -> None:
        self._crediting.discard(job)
        self._after_credit.pop(job, None)
        self._is_uncut.pop(job, None)
        with contextlib.suppress(KeyError):
            del self._next_credit[job]
