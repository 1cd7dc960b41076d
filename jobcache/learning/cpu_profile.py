"""Works out from a run's CPU profile how much longer it would take on fewer CPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional

Profile = Sequence[tuple[float, float]]  # (busy or waiting CPUs, seconds)

# The numbers of CPUs that are considered: each up to 16, and then eight in every doubling.
COUNTS = (*range(1, 16), *(base * eighths // 8 for base in (16, 32, 64, 128, 256, 512) for eighths in range(8, 16)))
_DIGITS = 3


def mean_use(profile: Profile, own: int) -> Optional[float]:
    """Return the mean number of its `own` CPUs that a run had work for, or None for a run with no profile."""
    whole_s = sum([seconds for _, seconds in profile])
    used_s = sum([min(cpus, own) * seconds for cpus, seconds in profile])
    return round(used_s / whole_s, _DIGITS) if whole_s else None


def moved(profile: Profile, had: int, cpus: int) -> Profile:
    """Return the profile that a run which `had` so many CPUs would show on `cpus`.

    Each part of the run did work at the pace of the CPUs that it could use, and that work stays the same.
    """
    return [(level, seconds * (min(level, had) / min(level, cpus)) if level else seconds) for level, seconds in profile]


def without_sharing(profile: Profile, reserved: int, own: int, lost_s: float) -> Profile:
    """Return the profile that a run would have shown on its `own` CPUs, without the `lost_s` that sharing cost it.

    It can have lost time only while it wanted more CPUs than were `reserved`, and at most as if it had had no others.
    """
    least_s = [seconds for _, seconds in moved(profile, reserved, own)]
    most_lost_s = sum([seconds for _, seconds in profile]) - sum(least_s)
    share = min(lost_s / most_lost_s, 1) if most_lost_s > 0 else 0
    return [(level, seconds - share * (seconds - least)) for (level, seconds), least in zip(profile, least_s)]


def stretch(profile: Profile, had: int, cpus: int) -> float:
    """Return the factor by which `cpus` would lengthen the run. It is 1 for a run with no profile."""
    whole_s = sum([seconds for _, seconds in profile])
    return sum([seconds for _, seconds in moved(profile, had, cpus)]) / whole_s if whole_s else 1.0


def extra_times(profile: Profile, had: int, own: int) -> tuple[float, ...]:
    """Return the share by which each of COUNTS would lengthen the run against its `own` CPUs, up to the first 0."""
    on_own, extras = stretch(profile, had, own), []
    for cpus in COUNTS:
        extra = round(stretch(profile, had, cpus) / on_own - 1, _DIGITS) if cpus < own else 0
        if extra <= 0:
            break
        extras.append(extra)
    return tuple(extras)
