"""What a job asks for or is granted, as job totals."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Optional, Union

from jobcore.units import format_mib, format_seconds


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
        if self.reservation_mib is UNKNOWN:
            return number(self.host_reservation_mib)
        return number(self.limit_mib if self.reservation_mib is ABSENT else self.reservation_mib)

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
