"""What a job asks for or is granted, as job totals, and the notation in which its user wrote that."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Optional, Union

from jobcore.units import ceil_div, format_mib, format_seconds, round_up


class Missing(enum.Enum):
    """The three ways for a request to have no number."""

    ABSENT = "absent"
    UNLIMITED = "unlimited"
    UNKNOWN = "unknown"

    __hash__ = object.__hash__  # Enum's is written in Python, and each decision hashes dozens of amounts


ABSENT, UNLIMITED, UNKNOWN = Missing.ABSENT, Missing.UNLIMITED, Missing.UNKNOWN
Amount = Union[int, Missing]

JSON_KEYS = {
    "cpus": "cpus",
    "reservation_mib": "mem_reserve_mib",
    "limit_mib": "mem_limit_mib",
    "walltime_s": "walltime_s",
}
WORDS = {
    "cpus": "CPUs",
    "reservation_mib": "reservation",
    "limit_mib": "limit",
    "walltime_s": "walltime",
    "hosts": "hosts",
    "host_reservation_mib": "reservation on each host",
    "gpus": "GPUs",
}


@dataclass(frozen=True)
class Resources:
    """A job's CPUs, memory, walltime, hosts and GPUs. Each is a number, or says why there is none."""

    cpus: Amount = 1
    reservation_mib: Amount = ABSENT
    limit_mib: Amount = ABSENT
    walltime_s: Amount = ABSENT
    hosts: Amount = 1
    host_reservation_mib: Amount = ABSENT  # only where it is given for each host, and their number is open
    gpus: Amount = ABSENT

    @property
    def memory_mib(self) -> Optional[int]:
        """The user's statement of need: the reservation, or the limit where there is no reservation.

        Where the number of hosts is open, it is the reservation on each.
        """
        if isinstance(self.reservation_mib, int):
            return self.reservation_mib
        if self.reservation_mib is UNKNOWN:
            return number(self.host_reservation_mib)
        return number(self.limit_mib) if self.reservation_mib is ABSENT else None

    def to_json(self) -> dict[str, Optional[int]]:
        return {key: number(getattr(self, field)) for field, key in JSON_KEYS.items()}

    def missing(self) -> dict[str, str]:
        """Return for each key that is null in `to_json` whether it is absent, unlimited or unknown."""
        amounts = {key: getattr(self, field) for field, key in JSON_KEYS.items()}
        return {key: amount.value for key, amount in amounts.items() if isinstance(amount, Missing)}


NOTHING_KNOWN = Resources(UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, gpus=UNKNOWN)


def number(amount: Amount) -> Optional[int]:
    """Return the amount as a number, or None if it is missing in any way."""
    return amount if isinstance(amount, int) else None


def times(amount: Amount, factor: Amount) -> Amount:
    """Multiply an amount. A missing amount is returned as it is, and a missing factor gives UNKNOWN."""
    if not isinstance(amount, int):
        return amount
    return amount * factor if isinstance(factor, int) else UNKNOWN


def describe(field: str, amount: Amount) -> str:
    """Format an amount for people, in the unit that the name of its field ends in."""
    if isinstance(amount, Missing):
        return amount.value
    if field.endswith("_mib"):
        return format_mib(amount)
    return format_seconds(amount) if field.endswith("_s") else str(amount)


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
    fits_steps: bool = True  # false where nothing would fit its steps into fewer CPUs, or show it its own
    gpus_each: int = 0  # the number of GPUs as it is written: for the job, each task or each host
    gpus_per_host: bool = False
    cpus_per_gpu: bool = False  # its CPUs are written for each GPU
    tasks_per_host: Optional[int] = None  # the most, where the job says

    def why_fixed(self, field: str) -> Optional[str]:
        """Return why this field of Resources cannot be changed, or None if it can."""
        return next((reason for name, reason in self.fixed if name == field), None) if self.fixed else None

    def gpu_parts(self, asked: Resources, now: Resources) -> int:
        """Return how many times the job's GPUs hold the number that is written."""
        if self.gpus_per_host:
            return number(now.hosts) or 1
        return (number(asked.gpus) or 0) // (self.gpus_each or 1) or 1

    def written_gpus(self, asked: Resources, granted: Resources) -> int:
        """Return the number to write for the granted GPUs."""
        gpus = number(granted.gpus)
        return gpus // self.gpu_parts(asked, granted) if gpus and self.gpus_each else self.gpus_each
