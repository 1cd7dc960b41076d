"""The node side's interface to a scheduler, and to the memory limits that the scheduler puts on its jobs."""

from __future__ import annotations

import abc
import signal
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Optional

from jobcore.records import Ending, SchedulerLimits
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server
from jobcore.site.model import Site
from jobstarter.allocation import Allocation
from jobstarter.cgroups.covers import Coverer
from jobstarter.control import signals
from jobstarter.job import Job
from jobstarter.schedulers.control import NodeControl


@dataclass(frozen=True)
class Kept:
    """The result of `JobLimits.keep` for one task."""

    allocation: Allocation
    limits: SchedulerLimits
    certain: bool  # false if the job may have been lowered and still have the scheduler's limits


class JobLimits(abc.ABC):
    """The limits on the job and the step that one process is in."""

    @abc.abstractmethod
    def is_of_job(self, job_id: str) -> bool:
        """Return whether these limits are this job's. They are not if the process has named another job."""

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
        """Return the limits on the process's job, or None if the scheduler does not limit this process."""
        return None

    def prepare_resize(self, job: Job) -> bool:
        """Keep a coming change of the job's reservation from cutting its limits, and return whether that worked."""
        return True

    def forget_ended(self) -> None:
        """Drop what is held for jobs that have ended."""

    def close(self) -> None:
        """Release the keeper's descriptors."""


class NodeScheduler(abc.ABC):
    """All that the sidecar has to know of one scheduler, apart from its `jobcore.schedulers.traits.Traits`."""

    job_id_variable: str  # the starter passes on NAME_JOB_ID for any scheduler NAME
    ending_signals: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGKILL)  # with which it ends a job
    signal_wait_s = 10.0  # between them, unless the tag says otherwise
    control: type[NodeControl] = NodeControl

    @abc.abstractmethod
    def allocate(self, tagged: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
        """Complete what the tag says of a job with what the scheduler tells its process `pid`."""

    def confirm(self, allocation: Allocation, site: Site) -> Allocation:
        """Ask the scheduler's controller about an allocation that is `in_doubt`. It may block."""
        return allocation

    def ask_ending(self, allocation: Allocation, site: Site) -> Optional[Ending]:
        """Ask the scheduler how the job ended. None if it has yet to hear of the end. It may block."""
        return Ending.UNKNOWN

    def limit_keeper(self, site: Site, server: Server, coverer: Coverer, *, lasting: bool) -> LimitKeeper:
        """Return the keeper of this scheduler's limits. `lasting` is for a sidecar that stays with its jobs."""
        return LimitKeeper()

    def is_starting_step(self, processes: Collection[int]) -> bool:
        """Return whether one of a job's processes has asked for a step that does not run yet."""
        return False

    def send_ending_signal(self, job: Job, number: signal.Signals, site: Site, background: BackgroundCalls) -> bool:
        """Signal the job so that the scheduler counts it as failed.

        Returns whether it needs time to act on the signal.
        """
        signals.send(job, number)
        return number is not signal.SIGKILL
