"""Writes sizes as bare numbers in the site's unit, which every LSF reads."""

from __future__ import annotations

import math

from jobcore.site.model import LsfSite
from jobcore.units import MIB, unit_bytes


def bare_unit_mib(unit: str) -> int:
    """Return the MiB of a bare number in a requirement. Under KB, LSF's unset default, those are still in MB."""
    return max(unit_bytes(unit[0]) // MIB, 1)


def bare_amount(mib: float, lsf: LsfSite) -> str:
    """Return the size in the site's unit, rounded up."""
    units = mib / bare_unit_mib(lsf.unit)
    return f"{math.ceil(units * 1024) / 1024:.10f}".rstrip("0").rstrip(".")


def reserved_amount(host_mib: int, tasks: int, lsf: LsfSite) -> str:
    """For `rusage[mem]`, so that this much is reserved on a host that runs so many of the job's tasks."""
    return bare_amount(host_mib / (tasks if lsf.reserve_per == "task" else 1), lsf)
