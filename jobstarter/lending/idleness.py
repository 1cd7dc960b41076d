"""Finds the jobs that do nothing while another job waits for their memory. They may be waiting for that very job."""

from __future__ import annotations

import time
from collections.abc import Collection

from jobstarter.job import Job

_IDLE = 0.02  # of a CPU


class Idleness:
    """Calls a job idle once it has hardly run for `span_s` of another's wait, and until it runs again."""

    def __init__(self, span_s: float) -> None:
        self._span_s = span_s
        self._since: dict[Job, tuple[float, float]] = {}  # the time, and the job's CPU seconds then

    def is_idle(self, job: Job) -> bool:
        return job in self._since and time.monotonic() - self._since[job][0] >= self._span_s

    def update(self, jobs: Collection[Job], *, is_anyone_waiting: bool) -> None:
        now, since = time.monotonic(), {}
        for job in jobs:
            if (is_anyone_waiting or self.is_idle(job)) and not job.is_stopped:
                began, ran_s = self._since.get(job, (now, job.counters.ran_s))
                has_run = job.counters.ran_s - ran_s > _IDLE * max(now - began, self._span_s)
                since[job] = (now, job.counters.ran_s) if has_run else (began, ran_s)
        self._since = since
