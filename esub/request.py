"""The scheduler-neutral request that the LSF and Slurm adapters read and the decision works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from jobcache.resources import Amount, Resources, number
from jobcache.units import ceil_div, round_up


class Unreadable(Exception):
    """The submission cannot be understood, so it passes untouched and the scheduler has the last word."""


@dataclass(frozen=True)
class Submitter:
    uid: int
    name: str = ""
    groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Work:
    """What the job runs."""

    text: Optional[str] = None  # a shell command or a whole script; None where the scheduler does not show it
    arguments: tuple[str, ...] = ()  # of the script
    cwd: str = ""
    name: str = ""
    container: str = ""
    environment: tuple[tuple[str, str], ...] = ()  # only the variables that jobfit looks at


@dataclass(frozen=True)
class MemoryBasis:
    """How a job total is written: for the job, each host, each group of CPUs or each GPU, in whole steps."""

    per: str = "job"
    count: int = 1  # CPUs in a group, or GPUs in the job
    step_mib: int = 1

    def parts(self, resources: Resources) -> Optional[int]:
        if self.per == "cpus":
            cpus = number(resources.cpus)
            return cpus and ceil_div(cpus, self.count)
        return number(resources.hosts) if self.per == "host" else self.count

    def each(self, total_mib: int, resources: Resources) -> int:
        """The number to write: rounded up, and never zero."""
        return round_up(max(ceil_div(total_mib, self.parts(resources) or 1), 1), self.step_mib)

    def fit(self, total_mib: int, resources: Resources, *, down: bool = False) -> int:
        """The nearest total that can be written."""
        grain = self.step_mib * (self.parts(resources) or 1)
        return max(total_mib // grain * grain if down else round_up(total_mib, grain), grain)


@dataclass(frozen=True)
class Notation:
    """What the adapter can write back in the notation that the user chose."""

    reservation: MemoryBasis = MemoryBasis()
    limit: Optional[MemoryBasis] = None  # None on Slurm, which has no limit apart from the reservation
    cpu_step: int = 1
    cpus_stated: bool = True
    most_cpus: Optional[int] = None  # the top of a range
    least_hosts: int = 1
    on_one_host: Optional[tuple[Amount, Amount]] = None  # reservation and limit, were the job held to one host
    fixed: tuple[tuple[str, str], ...] = ()  # fields of Resources that must stay, each with the reason
    cpus_may_shrink: bool = True

    def why_fixed(self, field: str) -> Optional[str]:
        return next((reason for name, reason in self.fixed if name == field), None)


@dataclass(frozen=True)
class Placement:
    """What narrows down the hosts that the job may get."""

    queues: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    scheduler: str
    resources: Resources
    work: Work = Work()
    form: Notation = Notation()
    placement: Placement = Placement()
    project: Optional[str] = None
    interactive: bool = False
    holds_licence: bool = False
    not_understood: Optional[str] = None  # why its CPUs and memory are left alone
    keeps_request: Optional[str] = None  # why it must not get a learned value
    rerunnable: Optional[bool] = None  # None where the submission does not say
    keeps_output: bool = True  # if it is run again


# Released names.
Form = Notation
Share = MemoryBasis
