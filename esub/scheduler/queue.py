"""The interface to a scheduler's queue, as an operator sees and changes it. The steward works through this."""

from __future__ import annotations

import abc
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Optional

from esub.scheduler.attempts import array_id
from jobcache.shared_fs.ledger import JOB_ID
from jobcore.findings import Finding, note, ok
from jobcore.resources import MemoryBasis, Resources
from jobcore.site.model import Site

TIMEOUT_S = 120.0
Placing = Mapping[str, str]  # by the keys of a rule's `set`, with "" for the scheduler's default
STAYS: Placing = MappingProxyType({})
NO_FOLLOWING = "`follow_running` has no effect here, and the rest of the policy applies"


class Stage(enum.Enum):
    """A job's state, as far as it matters to the steward."""

    WAITING = "waiting"
    REQUEUEABLE = "requeueable"  # it has ended badly, and a requeue would still keep its dependants
    OTHER = "other"


@dataclass(frozen=True)
class Queued:
    """A job or an array element that may have a jobfit decision, as the scheduler lists it."""

    job_id: str
    uid: int
    decision_id: str  # "" for an unmarked job, such as one on LSF with a description of its own
    stage: Stage
    queue: str
    cpus: int
    memory: str  # in the scheduler's own words
    limit_mib: Optional[float] = None  # as written, before it is multiplied by tasks or hosts
    walltime_s: Optional[int] = None  # without the time that it has been credited
    rerunnable: bool = False
    held: bool = False
    out_of_memory: bool = False  # the scheduler says so itself
    hosts: Optional[int] = None  # None where the scheduler does not show it
    restarted: bool = False  # it has run before
    overwritten: tuple[tuple[str, str], ...] = ()  # each output file that another run would empty, after its option
    cpus_per_task: Optional[int] = None  # as asked for, even once it has started; None where tasks are not shown apart
    limit_per_host: bool = False  # its memory limit is per host, not per task; only its decision knows this
    running: bool = False
    suspended: bool = False  # on LSF, where such a job still counts as running
    changing: bool = False  # an update to the running job is under way, and may yet fail
    timed: bool = False  # its reservation has a duration, from its own request or from its queue
    failed: bool = False  # it is over and has ended badly, but could still be requeued without its dependants
    submitted: float = 0.0  # to the second; known only of an unmarked job
    sent_back: bool = False  # its node has requeued it with its own request, which it is to keep

    @property
    def array_id(self) -> str:
        """Return the id of the job's whole array, or its own if it is in none."""
        return array_id(self.job_id)


class Queue(abc.ABC):
    """Lists and changes the jobs of all users on one scheduler.

    A method's `basis` is how the job's reservation is written. For one per host, its `count` is the number of hosts.
    """

    name: str
    movable: tuple[str, ...] = ()  # the keys of a `Placing` that `change` takes

    def __init__(self, site: Site) -> None:
        self._site = site

    def use_site(self, site: Site) -> None:
        """Go by this site from now on, since what the scheduler says of itself can change."""
        self._site = site

    @abc.abstractmethod
    def waiting(self) -> list[Queued]:
        """Return all users' waiting jobs that carry a jobfit decision, or that are unmarked."""

    @abc.abstractmethod
    def look(self, job_id: str) -> list[Queued]:
        """Return one job, or the elements of an array, as they are now."""

    @abc.abstractmethod
    def reservation_mib(self, job: Queued, basis: MemoryBasis) -> Optional[int]:
        """Return the job's total reservation: 0 if it has none, and None if it cannot be read."""

    def is_job_id(self, text: str) -> bool:
        """Return whether the text names one job or array element, and so is safe to pass to a command."""
        return bool(JOB_ID.fullmatch(text))

    def basis_of(self, job: Queued, granted: Resources) -> MemoryBasis:
        """Return how the job's reservation is written, for a decision that did not record it."""
        return MemoryBasis()

    def require_rights(self) -> None:  # noqa: B027
        """Raise if this account's updates would have side effects. Call it before a step that cannot be undone."""

    def may_resize(self, job: Queued) -> bool:
        """Return whether the job can be updated without being freed from the site's limits."""
        return True

    def check_following(self) -> list[Finding]:
        """Check for `doctor` whether the reservations of running jobs can be changed."""
        if obstacle := self.following_obstacle():
            return [obstacle]
        return [ok("the steward can change the reservations of running jobs")]

    def following_obstacle(self) -> Optional[Finding]:
        """Return why the scheduler can change no running job's reservation, or None if it can."""
        return note(f"running jobs cannot be followed on {self.name}", NO_FOLLOWING)

    def why_not_followed(self, job: Queued) -> Optional[str]:
        """Return why this one running job's reservation must not change, or None if it may."""
        return None

    def writable_mib(self, job: Queued, basis: MemoryBasis, mib: int) -> int:
        """Return the reservation that a resize to the learned value `mib` will set, after the scheduler's rounding."""
        return mib

    @abc.abstractmethod
    def updates(self, jobs: Sequence[Queued], others: Sequence[Queued]) -> list[Queued]:
        """Return the fewest targets for `change` that reach `jobs`, which are of one array, and no `others`."""

    @abc.abstractmethod
    def change(self, job: Queued, basis: MemoryBasis, old: Resources, new: Resources, place: Placing = STAYS) -> None:
        """Update the job, setting only the fields that differ between `old` and `new`, and move it to `place`.

        Memory that is written for each CPU or task is written anew for new CPUs, so that its total is that of `new`.
        """

    @abc.abstractmethod
    def cancel(self, job: Queued) -> None:
        """End a job as its owner would."""

    @abc.abstractmethod
    def requeue_held(self, job: Queued) -> None:
        """Put a job that has ended back in the queue, held, so that it can be changed before it starts."""

    @abc.abstractmethod
    def release(self, job: Queued) -> None:
        """Let a requeued job start, with the output of its earlier run kept."""
