"""Reads memory timelines for following: a running job's use so far, and how earlier runs went on from there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

Steps = Sequence[tuple[float, int]]  # (seconds, MiB), each of which holds until the next

# Following counts time in the steward's rounds, so that one setting gives its pace.
NOW_ROUNDS, TREND_ROUNDS, WINDOW_ROUNDS = 2, 4, 20
_NEAR_PEAK, _FALLEN = 2 / 3, 0.5
_LASTING = 0.05  # a fall in this last share of a run is only its exit
_SHORTEST_FALL_S = 2.0  # the kernel's figures can lag by this much, and the steward would not see a shorter one
_LEAST_RUNS = 3
_LEVEL_RUNS, _LEVEL_DEMAND, _LEVEL_INPUT = 4, 0.98, 1.1


@dataclass(frozen=True)
class Use:
    """What a running job has held so far, in MiB."""

    watched_s: float  # how long it has been measured without a break
    now_mib: int  # the most in the last NOW_ROUNDS
    recent_mib: int  # the most in the last WINDOW_ROUNDS
    peak_mib: int
    growth_mib: int = 0  # in the last TREND_ROUNDS


def use_of(steps: Steps, age_s: float, watched_s: float, round_s: float, mapped_mib: int = 0) -> Use:
    """Summarise the timeline of a running job of this age, adding the mapped files that it keeps using."""

    def most(from_rounds: float, to_rounds: float = -math.inf) -> int:
        found = 0
        for at_s, mib in reversed(steps):
            if at_s <= age_s - to_rounds * round_s:
                found = max(found, mib)
            if at_s <= age_s - from_rounds * round_s:
                break
        return found + mapped_mib

    now_mib, has_trend = most(NOW_ROUNDS), watched_s > (TREND_ROUNDS + NOW_ROUNDS) * round_s
    growth_mib = max(now_mib - most(TREND_ROUNDS + NOW_ROUNDS, TREND_ROUNDS), 0) if has_trend else 0
    return Use(round(watched_s, 1), now_mib, most(WINDOW_ROUNDS), most(math.inf), growth_mib)


def after_peak_mib(steps: Steps, elapsed_s: float) -> Optional[int]:
    """Return the most that a run held after it had come near its peak and fallen to half.

    The result is its peak if it never fell, and None if it has no timeline.
    """
    peak, so_far, fell_s = max([mib for _, mib in steps], default=None), 0, math.inf
    for position, (at_s, mib) in enumerate(steps):
        so_far, end_s = max(so_far, mib), steps[position + 1][0] if position + 1 < len(steps) else elapsed_s
        fell_s = min(fell_s, at_s) if _has_fallen(mib, so_far, peak or 0) else math.inf
        if fell_s <= min(end_s - _SHORTEST_FALL_S, (1 - _LASTING) * elapsed_s):
            return max([later for _, later in steps[position:]])
    return peak


def late_growth_mib_s(steps: Steps, elapsed_s: float) -> Optional[float]:
    """Return how fast a run's peak rose in its second half, or None for a run with no timeline."""
    if not (steps and elapsed_s):
        return None
    halfway = max([mib for at_s, mib in steps if at_s <= elapsed_s / 2], default=steps[0][1])
    return round((max([mib for _, mib in steps]) - halfway) / (elapsed_s / 2), 4)


def _has_fallen(now_mib: float, so_far_mib: float, peak_mib: float) -> bool:
    return so_far_mib >= _NEAR_PEAK * peak_mib and now_mib <= _FALLEN * so_far_mib


@dataclass(frozen=True)
class Decline:
    """The finding that every run fell from its peak, and never again held more than `after_mib`."""

    runs: int
    peak_mib: int  # the largest of their peaks
    after_mib: int

    def has_begun(self, use: Use) -> bool:
        """Return whether a running job has come near the earlier runs' peak, and has fallen from it."""
        return _has_fallen(use.now_mib, use.peak_mib, self.peak_mib)


def decline_of(runs: Sequence[tuple[float, float]]) -> Optional[Decline]:
    """Find a decline in (peak, `after_peak_mib`) pairs. Return None with too few runs, or if one stayed high."""
    if len(runs) < _LEAST_RUNS or any(after >= _NEAR_PEAK * peak for peak, after in runs):
        return None
    return Decline(len(runs), *(math.ceil(max(column)) for column in zip(*runs)))


def has_levelled_off(runs: Sequence[tuple[float, float]]) -> bool:
    """Return whether the runs with the largest inputs all had the same demand. `runs` are (input, demand) pairs."""
    most, inputs = max([demand for _, demand in runs], default=0), []
    for input_mib, demand in sorted(runs, reverse=True):
        if demand < _LEVEL_DEMAND * most:
            break
        inputs.append(input_mib)
    return len(inputs) >= _LEVEL_RUNS and inputs[0] > _LEVEL_INPUT * inputs[-1]
