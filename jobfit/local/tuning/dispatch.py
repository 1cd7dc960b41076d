"""Starts each job of a set once, and waits for it to end."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable

from esub.decision.job_variables import Probe
from jobcore.records import Run
from jobfit.local.tuning.backends import Backend
from jobfit.local.tuning.jobset import LOST, Job, JobSet


class Dispatcher:
    """Tracks which jobs wait and which run, including jobs that a stopped `tune` left running."""

    def __init__(self, jobset: JobSet, backend: Backend, advance: Callable[[int], object]) -> None:
        """Find the set's waiting and running jobs. `advance` is told how many more jobs have ended."""
        self._jobset, self._backend, self._advance = jobset, backend, advance
        handles = jobset.handles()
        earlier = {handles[job.line]: job for job in jobset.jobs if job.line in handles and jobset.status(job) is None}
        self._running = {handle: earlier[handle] for handle in backend.unfinished(earlier)} if earlier else {}
        backend.adopt(self._running)
        busy = set(self._running.values())
        self.waiting = collections.deque(job for job in jobset.jobs if job not in busy and not jobset.has_started(job))
        advance(len(jobset.jobs) - len(self.waiting) - len(busy))

    def batch(self, count: int, probe: Probe) -> list[Run]:
        """Run the next `count` jobs together, once all earlier ones have ended, and return their runs."""
        self._drain()
        started = self._backend.start(self._jobset, self._take(count), probe, together=True)
        self._running = dict(started)
        self._drain()
        return self._backend.runs(started)

    def rest(self, probe: Probe, spacing_s: float = 0.0) -> None:
        """Run all remaining jobs with this probe, and wait for them. The first jobs start `spacing_s` apart."""
        most, start = self._backend.room(probe.mib), time.monotonic()
        while self.waiting:
            room = min(most, 1 + int((time.monotonic() - start) / spacing_s)) if spacing_s else most
            if jobs := self._take(room - len(self._running)):
                self._running.update(self._backend.start(self._jobset, jobs, probe, together=False))
            self._reap()
        self._drain()

    def failures(self) -> list[tuple[Job, int]]:
        """Return each job that did not exit with 0, with its status, or with LOST if it left none."""
        statuses = ((job, self._jobset.status(job)) for job in self._jobset.jobs)
        return [(job, LOST if status is None else status) for job, status in statuses if status != 0]

    def _take(self, count: int) -> list[Job]:
        return [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]

    def _drain(self) -> None:
        while self._running:
            self._reap()

    def _reap(self) -> None:
        self._backend.pause()
        unfinished = self._backend.unfinished(self._running)
        self._advance(len(self._running) - len(unfinished))
        self._running = {handle: self._running[handle] for handle in unfinished}
