"""Learns from a signature's runs what fewer CPUs would cost it in time."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.cpu_profile import COUNTS
from jobcache.learning.samples import GOOD, WINDOW, Sample

USUAL_BUDGETS = 0.1, 0.02  # for `CpuNeed.fewest`, where no policy is at hand


@dataclass(frozen=True)
class CpuNeed:
    """How fewer CPUs would slow one kind of job on one server type."""

    runs: int
    extras: tuple[float, ...] = ()  # the most that each of COUNTS would have lengthened a run, up to the first 0
    mean_extras: tuple[float, ...] = ()  # how much each of COUNTS would have lengthened all runs together

    def extra(self, cpus: int) -> float:
        """Return the share by which so many CPUs would lengthen the job."""
        position = bisect.bisect_right(COUNTS, cpus) - 1
        return self.extras[position] if position < len(self.extras) else 0.0

    def fewest(self, budget: float, mean_budget: float) -> int:
        """Return the fewest CPUs that lengthen no run beyond `budget`, and the total time not beyond `mean_budget`."""
        for_one = len([extra for extra in self.extras if extra > budget])
        for_all = len([extra for extra in self.mean_extras if extra > mean_budget])
        too_few = max(for_one, for_all)
        return COUNTS[too_few] if too_few < len(COUNTS) else 1 << 31


def need_of(samples: Sequence[Sample]) -> Optional[CpuNeed]:
    """Estimate the CPUs needed from samples, oldest first. Return None if no good run has a CPU profile."""
    good = [sample for sample in samples if sample.outcome == GOOD and sample.cpu_use is not None]
    if not good:
        return None
    counted = good[-WINDOW:]
    return CpuNeed(len(good), _worst(counted, statistics.median(map(_own_s, counted))), _mean(counted))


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
