"""The interface to a scheduler's own memory limits on a job, which the sidecar sets back to the job's request."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Optional

from jobcore.records import SchedulerLimits
from jobstarter.allocation import Allocation
from jobstarter.job import Job


@dataclass(frozen=True)
class Kept:
    """The result of `JobLimits.keep` for one task."""

    allocation: Allocation
    limits: SchedulerLimits
    certain: bool  # false if the job may have been lowered and still have the scheduler's limits

    @property
    def reply(self) -> dict[str, str]:
        """The answer to the task's starter."""
        return {"status": "ok"} if self.certain else {"status": "ok", "limits": "not raised"}


class JobLimits(abc.ABC):
    """The limits on the job and the step that one process is in."""

    @abc.abstractmethod
    def is_of_job(self, job_id: str) -> bool:
        """Whether these are the limits of this job. False if the process has named another job than its own."""

    @abc.abstractmethod
    def attach(self, job: Job) -> None:
        """Make these the limits of a registered job, so that its resident cap outlasts the scheduler's rewrites."""

    @abc.abstractmethod
    def keep(
        self, allocation: Allocation, environment: Optional[Mapping[str, str]], done: Callable[[Kept], None]
    ) -> None:
        """Set the job's limits and, given a task's `environment`, its step's. `done` may be called much later."""


class LimitKeeper:
    """Looks after the limits of all of one scheduler's jobs here. This base class is for one that sets none."""

    def find(self, pid: int) -> Optional[JobLimits]:
        """The limits on the process's job, or None if the scheduler does not limit this process."""
        return None

    def forget_ended(self) -> None:
        """Drop what is held for jobs that have ended."""

    def close(self) -> None:
        """Release its descriptors."""
