"""Works out how far above the demands seen so far a reservation has to lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

HEADROOM_MIB = 16
BORROWED = 1.15  # on other jobs' runs, which are a weaker guide, and on a scheduler's samples, which miss short peaks
REACH = 2.0  # nothing is predicted for an input over this many times the largest seen
_FRESH_S, _STALE_S = 30 * 86400, 365 * 86400
_EARLIEST_DATE = 946684800  # times before 2000 count from the start of some log, and give no age
_FITTED_RUNS, _FITTED_RANGE, _FITTED_SHARE = 5, 1.25, 0.7


def factor(demand_mib: float, runs: int, spread: float) -> float:
    """Return the factor by which a reservation exceeds the largest demand seen.

    It is higher with few runs, and higher the more they differ (`spread`). It is also higher for small jobs, which vary
    most and cost least to be generous to. The constants were chosen on the four traces of `bench.waste`.
    """
    return 1.02 + min(1.45 / runs**1.5, 0.68) + spread * (8 / runs + 35 / math.sqrt(max(demand_mib, 1)))


def with_margin(demand_mib: float, runs: int, spread: float = 0.0) -> int:
    """Return the reservation in MiB for a job whose largest demand in `runs` runs was `demand_mib`."""
    return math.ceil(demand_mib * factor(demand_mib, runs, spread)) + HEADROOM_MIB


def with_thin_margin(demand_mib: float) -> int:
    """Return the reservation in MiB under a policy that guesses for every job, however few its runs."""
    return math.ceil(BORROWED * demand_mib) + HEADROOM_MIB


def spread_of(values: Sequence[float]) -> float:
    """Return how far the median lies below the largest value, as a share of the largest."""
    ordered = sorted(values)
    return 1 - ordered[(len(ordered) - 1) // 2] / ordered[-1] if ordered and ordered[-1] > 0 else 0.0


def fresh_until(latest: Optional[float]) -> float:
    """Return the time up to which the age of the latest run does not matter."""
    return math.inf if latest is None or latest < _EARLIEST_DATE else latest + _FRESH_S


def staleness(latest: Optional[float], now: Optional[float]) -> float:
    """Return a factor for the age of the latest run: 1 for the first month, rising to 2 after a year."""
    if now is None or now <= (until := fresh_until(latest)):
        return 1.0
    return 1 + min((now - until) / (_STALE_S - _FRESH_S), 1)


@dataclass(frozen=True)
class Fit:
    """A line over the size of the input that covers every run, margin included."""

    base_mib: float
    slope: float
    least_input_mib: float

    def at(self, input_mib: float) -> float:
        """Return the reservation in MiB for an input of this size."""
        return self.base_mib + self.slope * max(input_mib, self.least_input_mib)


def fit_line(points: Sequence[tuple[float, float]], bounds: Sequence[tuple[float, float]] = ()) -> Optional[Fit]:
    """Fit a line to (input, demand) points. Return None unless the input explains most of the demand.

    `bounds` are the points of killed runs, which the line must also cover.
    """
    if len(points) < _FITTED_RUNS:
        return None
    inputs, demands = zip(*points)
    least, count = min(inputs), len(points)
    if max(inputs) <= _FITTED_RANGE * least:
        return None
    mean_x, mean_y = sum(inputs) / count, sum(demands) / count
    xx, yy = sum((x - mean_x) ** 2 for x in inputs), sum((y - mean_y) ** 2 for y in demands)
    xy = sum((x - mean_x) * (y - mean_y) for x, y in points)
    if xy <= 0 or xy**2 < _FITTED_SHARE * xx * yy:
        return None
    slope = xy / xx
    line = Fit(max(mean_y - slope * mean_x, min(demands) - slope * least, 1 - slope * least), slope, least)
    ratios = [y / line.at(x) for x, y in points]
    scale = max([*ratios, *(y / line.at(x) for x, y in bounds)]) * factor(max(demands), count - 1, spread_of(ratios))
    return Fit(round(line.base_mib * scale + HEADROOM_MIB, 1), float(f"{slope * scale:.6g}"), least)
