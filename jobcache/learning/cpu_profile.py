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
    whole_s = used_s = 0.0
    for level, seconds in profile:
        whole_s += seconds
        used_s += (level if level < own else own) * seconds
    return round(used_s / whole_s, _DIGITS) if whole_s else None


def moved(profile: Profile, had: int, cpus: int) -> Profile:
    """Return the profile that a run which `had` so many CPUs would show on `cpus`."""
    return [(level, _times_s([(level, seconds)], had, cpus)[1]) for level, seconds in profile]


def _times_s(profile: Profile, had: int, cpus: int) -> tuple[float, float]:
    """Return the seconds that a run took on the CPUs that it `had`, and those that it would take on `cpus`.

    Each part of the run did work at the pace of the CPUs that it could use, and that work stays the same.
    """
    whole_s = moved_s = 0.0
    for level, seconds in profile:
        whole_s += seconds
        if level > had or level > cpus:
            seconds *= (level if level < had else had) / (level if level < cpus else cpus)
        moved_s += seconds
    return whole_s, moved_s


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
    whole_s, moved_s = _times_s(profile, had, cpus)
    return moved_s / whole_s if whole_s else 1.0


def extra_time(profile: Profile, had: int, cpus: int, on_own: float = 1.0) -> float:
    """Return the share by which `cpus` would lengthen the run, against the stretch `on_own` CPUs."""
    return round(stretch(profile, had, cpus) / on_own - 1, _DIGITS)


def extra_times(profile: Profile, had: int, own: int) -> tuple[float, ...]:
    """Return the share by which each of COUNTS would lengthen the run against its `own` CPUs, up to the first 0."""
    on_own, extras = stretch(profile, had, own), []
    for cpus in COUNTS:
        extra = extra_time(profile, had, cpus, on_own) if cpus < own else 0
        if extra <= 0:
            break
        extras.append(extra)
    return tuple(extras)
