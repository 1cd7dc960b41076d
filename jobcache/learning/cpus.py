"""Learns from a signature's runs how many CPUs it uses, and what fewer would cost it in time."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.cpu_profile import COUNTS, extra_times
from jobcache.learning.samples import WINDOW, Sample

USUAL_BUDGETS = 0.1, 0.02  # for `CpuNeed.fewest`, where no policy is at hand
_ANY_NUMBER = 1 << 31  # of CPUs


@dataclass(frozen=True)
class CpuNeed:
    """How many CPUs one kind of job uses on one server type, and how fewer would slow it if it could borrow none."""

    runs: int
    extras: tuple[float, ...] = ()  # the most that each of COUNTS would have lengthened a run, up to the first 0
    mean_extras: tuple[float, ...] = ()  # how much each of COUNTS would have lengthened all runs together
    steady_extras: Optional[tuple[float, ...]] = None  # likewise, had each run kept to its mean use; None if unrecorded

    def to_reserve(self, budget: float) -> Optional[int]:
        """Return the fewest CPUs that, at each run's mean use, lengthen the total time by `budget` at most."""
        if self.steady_extras is None:
            return None
        too_few = len([extra for extra in self.steady_extras if extra > budget])
        return COUNTS[too_few] if too_few < len(COUNTS) else _ANY_NUMBER

    def extra(self, cpus: int) -> float:
        """Return the share by which so many CPUs would lengthen the job."""
        position = bisect.bisect_right(COUNTS, cpus) - 1
        return self.extras[position] if position < len(self.extras) else 0.0

    def fewest(self, budget: float, mean_budget: float) -> int:
        """Return the fewest CPUs that lengthen no run beyond `budget`, and the total time not beyond `mean_budget`."""
        for_one = len([extra for extra in self.extras if extra > budget])
        for_all = len([extra for extra in self.mean_extras if extra > mean_budget])
        too_few = max(for_one, for_all)
        return COUNTS[too_few] if too_few < len(COUNTS) else _ANY_NUMBER


def need_of(samples: Sequence[Sample]) -> Optional[CpuNeed]:
    """Estimate the CPUs needed from samples, oldest first. Return None if none that worked has a CPU profile."""
    runs = [sample for sample in samples if sample.has_worked and sample.cpu_use is not None]
    if not runs:
        return None
    latest = runs[-WINDOW:]
    means = sorted([(run.cpu_use or 0, _own_s(run)) for run in latest])
    steady = extra_times(means, _ANY_NUMBER, _ANY_NUMBER)
    return CpuNeed(len(runs), _worst(latest, statistics.median(map(_own_s, latest))), _mean(latest), steady)


def _own_s(run: Sample) -> float:
    return max(run.unshared_s, 0.001)


def _weight(run: Sample, usual_s: float) -> float:
    """Return the run's weight, which is less if it is shorter than usual, so that seconds do not veto hours."""
    return min(_own_s(run) / usual_s, 1)


def _weighted(runs: Sequence[Sample], weights: Sequence[float]) -> Iterator[tuple[float, ...]]:
    """Yield, for each of COUNTS, every run's extra time multiplied by its weight."""
    each = [[weight * extra for extra in run.cpu_extras] for run, weight in zip(runs, weights)]
    return itertools.zip_longest(*each, fillvalue=0.0)


def _worst(runs: Sequence[Sample], usual_s: float) -> tuple[float, ...]:
    return tuple([round(max(extras), 3) for extras in _weighted(runs, [_weight(run, usual_s) for run in runs])])


def _mean(runs: Sequence[Sample]) -> tuple[float, ...]:
    times_s = list(map(_own_s, runs))
    return tuple([round(sum(extras_s) / sum(times_s), 3) for extras_s in _weighted(runs, times_s)])
