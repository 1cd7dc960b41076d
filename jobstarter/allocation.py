"""Who a job is and what it is held to, from its tag and from what its scheduler says."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Optional

from jobcore.resources import number
from jobcore.schedulers.traits import LOCAL, Traits, traits_of
from jobcore.site.model import Site
from jobcore.tag import Controls, OwnMemory, Tag


@dataclass(frozen=True)
class Allocation:
    """A job's share of this host. Its journal entry holds this, so a field is never renamed."""

    id: str  # the same on every host of the job
    part: str
    uid: int
    scheduler: str
    job_id: str
    started: float
    aliases: tuple[str, ...] = ()
    hosts: int = 1
    leads: bool = True
    tag: Optional[Tag] = None
    decision_id: Optional[str] = None
    cpus: int = 1  # the CPUs, the reservation and the ceiling are for this host
    reservation_mib: Optional[int] = None
    ceiling_mib: Optional[int] = None
    element: Optional[int] = None  # of an array
    attempt: Optional[int] = None  # of its walltime plan, from 0; None while that is not known
    restarted: bool = False
    kill_wait_s: Optional[float] = None  # between the scheduler's signals; None for its default
    node: str = ""  # the scheduler's name for this host
    own_memory: Optional[OwnMemory] = None
    own_mib: Optional[int] = None  # what that comes to on this host
    in_doubt: bool = False  # only the scheduler's controller can say what the job has here
    cpus_told: bool = False  # `cpus` is the scheduler's word, and not only the tag's
    first_mib: Optional[int] = None  # the reservation that it started with, once the steward sets out to change that
    project: Optional[str] = None
    restarts: int = 0  # how often Slurm has started the job before
    gpus: int = 0  # on this host
    time_limit_s: Optional[int] = None  # that the scheduler told the job at its start

    @property
    def listed_id(self) -> str:
        """The id by which the scheduler lists it: for an element of a Slurm array, that is not its own number."""
        return next((alias for alias in self.aliases if "_" in alias), self.job_id)

    @property
    def traits(self) -> Traits:
        return traits_of(self.scheduler)

    @property
    def enforced(self) -> bool:
        """Whether the job's decision is enforced, which it is not in shadow mode. True with no tag."""
        return self.tag is None or self.tag.enforced

    @property
    def request_mib(self) -> Optional[int]:
        """The memory that the job asked for on this host, which is never less than its reservation."""
        asked = self.own_mib
        if self.tag and self.tag.enforced and self.traits.has_separate_limit and self.hosts == 1:
            asked = self.tag.requested.memory_mib
            asked = asked and min(asked, number(self.tag.granted.limit_mib) or asked)
        return max(asked or 0, self.first_mib or 0, self.reservation_mib or 0) or None

    @property
    def request_cpus(self) -> int:
        """The CPUs that the job would have had on this host without `cpus: predicted`."""
        is_whole = self.enforced and self.leads and self.hosts == 1
        return max(self.tag.own_cpus or 0, self.cpus) if self.tag and is_whole else self.cpus

    @property
    def is_lowered(self) -> bool:
        """Whether the scheduler sets aside less memory on this host than the job asked for."""
        return 0 < (self.reservation_mib or 0) < (self.request_mib or 0)

    @property
    def shares_cpus(self) -> bool:
        """Whether the scheduler sets aside fewer CPUs than the job asked for."""
        return self.cpus < self.request_cpus

    @property
    def is_on_loan(self) -> bool:
        """Whether a scheduler sets aside less memory or fewer CPUs than the job asked for."""
        return self.traits is not LOCAL and (self.is_lowered or self.shares_cpus)

    @property
    def controls(self) -> Controls:
        return self.tag.controls if self.tag else Controls()

    @property
    def has_time_estimate(self) -> bool:
        """Whether jobfit has told the scheduler to expect a shorter run than the job's walltime."""
        return bool(self.tag and self.tag.estimate_s)

    @property
    def walltime_s(self) -> Optional[int]:
        """The walltime of this attempt, or of the plan's last one if the attempt is not known. It has no credit."""
        if self.tag and self.tag.attempts:
            return self.tag.attempts[-1 if self.attempt is None else min(self.attempt, len(self.tag.attempts) - 1)][0]
        return (number(self.tag.granted.walltime_s) if self.tag else None) or self.time_limit_s


def integer(environment: Mapping[str, str], name: str) -> Optional[int]:
    """Return a variable as a number, or None if it is missing or is not one."""
    text = environment.get(name, "")
    return int(text) if re.fullmatch(r"\d{1,12}", text, re.A) else None


def is_ceiling_asked(allocation: Allocation, site: Site) -> bool:
    """Return whether the admin wants the sidecar to end this job at its ceiling.

    That needs a valid tag, since nothing else shows that the job is not in shadow mode.
    """
    if allocation.tag is None or not allocation.tag.enforced or not site.node.ceilings:
        return False
    controls = allocation.controls
    # A tag from before `ceiling_asked` shows the policy's `ceiling` as one that is not the job's limit.
    by_policy = controls.ceiling_asked or bool(controls.ceiling_mib and not controls.ceiling_is_limit)
    return by_policy or site.asks_for_ceilings(allocation.scheduler)


def without_unasked_ceiling(allocation: Allocation, site: Site) -> Allocation:
    """Return the allocation with no ceiling for the sidecar to hold, unless the admin asked for one."""
    return allocation if is_ceiling_asked(allocation, site) else replace(allocation, ceiling_mib=None)
