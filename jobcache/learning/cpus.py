"""Learns from a signature's runs how many CPUs it uses, and what fewer would cost it in time."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.cpu_profile import COUNTS, Profile, extra_time, extra_times
from jobcache.learning.samples import WINDOW, Sample
from jobcore.codec import changed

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
        return _count_at(len([extra for extra in self.steady_extras if extra > budget]))

    def extra(self, cpus: int) -> float:
        """Return the share by which so many CPUs would lengthen the job."""
        position = bisect.bisect_right(COUNTS, cpus) - 1
        return self.extras[position] if position < len(self.extras) else 0.0

    def fewest(self, budget: float, mean_budget: float) -> int:
        """Return the fewest CPUs that lengthen no run beyond `budget`, and the total time not beyond `mean_budget`."""
        for_one = len([extra for extra in self.extras if extra > budget])
        for_all = len([extra for extra in self.mean_extras if extra > mean_budget])
        return _count_at(max(for_one, for_all))


class _PendingNeed(CpuNeed):
    """A need that answers from its latest runs. A decision asks one question, and a whole need answers a hundred."""

    latest: Sequence[Sample]

    def __init__(self, runs: int, latest: Sequence[Sample]) -> None:
        self.__dict__.update(runs=runs, latest=latest)

    def _means(self) -> Profile:
        return sorted([(run.cpu_use or 0, _own_s(run)) for run in self.latest])

    def to_reserve(self, budget: float) -> Optional[int]:
        means = self._means()
        enough = bisect.bisect_left(COUNTS, means[-1][0])
        while enough and extra_time(means, _ANY_NUMBER, COUNTS[enough - 1]) <= budget:
            enough -= 1
        return _count_at(enough)

    def extra(self, cpus: int) -> float:
        return self._with_bursts().extra(cpus)

    def fewest(self, budget: float, mean_budget: float) -> int:
        return self._with_bursts().fewest(budget, mean_budget)

    def _with_bursts(self) -> CpuNeed:
        latest = self.latest
        return CpuNeed(self.runs, _worst(latest, statistics.median(map(_own_s, latest))), _mean(latest))

    def whole(self) -> CpuNeed:
        return changed(self._with_bursts(), steady_extras=extra_times(self._means(), _ANY_NUMBER, _ANY_NUMBER))


def need_of(worked: Sequence[Sample], *, to_store: bool) -> Optional[CpuNeed]:
    """Estimate the CPUs needed from runs that got to their work, oldest first. None if none has a CPU profile.

    Unless it is `to_store`, the need has only its methods and `runs`, and works out each answer when it is asked.
    """
    runs = [sample for sample in worked if sample.cpu_use is not None]
    if not runs:
        return None
    need = _PendingNeed(len(runs), runs[-WINDOW:])
    return need.whole() if to_store else need


def _count_at(position: int) -> int:
    return COUNTS[position] if position < len(COUNTS) else _ANY_NUMBER


def _own_s(run: Sample) -> float:
    seconds = run.unshared_s
    return seconds if seconds > 0.001 else 0.001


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
