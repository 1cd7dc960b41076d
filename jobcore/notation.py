"""How a user wrote a request: what its memory is given for, and what a rewrite has to leave as it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from jobcore.resources import Amount, Resources, number
from jobcore.units import ceil_div, round_up


@dataclass(frozen=True)
class MemoryBasis:
    """How a job total is written: for the job, each host, each group of CPUs or each GPU, in whole steps."""

    per: str = "job"  # job, host, cpus or gpus
    count: int = 1  # CPUs in a group, or GPUs in the job
    step_mib: int = 1

    def parts(self, resources: Resources) -> Optional[int]:
        """Return how many times the job's total holds the written number. None if its CPUs or hosts are open."""
        if self.per == "cpus":
            cpus = number(resources.cpus)
            return cpus and ceil_div(cpus, self.count)
        return number(resources.hosts) if self.per == "host" else self.count

    def each(self, total_mib: int, resources: Resources) -> int:
        """Return the number to write for a job total. It is rounded up, and never zero."""
        return round_up(max(ceil_div(total_mib, self.parts(resources) or 1), 1), self.step_mib)

    def fit(self, total_mib: int, resources: Resources, *, down: bool = False) -> int:
        """Return the nearest total that can be written, rounding up unless `down` is set."""
        grain = self.step_mib * (self.parts(resources) or 1)
        return max(total_mib // grain * grain if down else round_up(total_mib, grain), grain)


@dataclass(frozen=True)
class Notation:
    """What can be written back to the scheduler, in the way that the user chose."""

    reservation: MemoryBasis = MemoryBasis()
    limit: Optional[MemoryBasis] = None  # None where the scheduler has no limit apart from the reservation
    cpu_step: int = 1  # CPUs change in multiples of this, such as one for each task
    cpus_stated: bool = True
    most_cpus: Optional[int] = None  # the top of a range
    least_hosts: int = 1
    on_one_host: Optional[tuple[Amount, Amount]] = None  # reservation and limit, were the job held to one host
    fixed: tuple[tuple[str, str], ...] = ()  # fields of Resources that must stay, each with the reason
    cpus_may_shrink: bool = True
    gpus_each: int = 0  # the number of GPUs as it is written: for the job, each task or each host
    gpus_per_host: bool = False
    cpus_per_gpu: bool = False  # its CPUs are written for each GPU
    tasks_per_host: Optional[int] = None  # the most, where the job says

    def why_fixed(self, field: str) -> Optional[str]:
        """Return why this field of Resources cannot be changed, or None if it can."""
        return next((reason for name, reason in self.fixed if name == field), None)

    def gpu_parts(self, asked: Resources, now: Resources) -> int:
        """Return how many times the job's GPUs hold the number that is written."""
        if self.gpus_per_host:
            return number(now.hosts) or 1
        return (number(asked.gpus) or 0) // (self.gpus_each or 1) or 1

    def written_gpus(self, asked: Resources, granted: Resources) -> int:
        """Return the number to write for the granted GPUs."""
        gpus = number(granted.gpus)
        return gpus // self.gpu_parts(asked, granted) if gpus and self.gpus_each else self.gpus_each
