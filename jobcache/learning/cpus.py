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
_SLOWER, _LESS_BUSY = 1.25, 0.75  # a run that is slower and less busy has sized itself from its CPUs
_MUCH_SLOWER, _SATURATED = 3.0, 0.9  # a run that is much slower and saturated was short of CPUs


@dataclass(frozen=True)
class CpuNeed:
    """How fewer CPUs would slow one kind of job on one server type."""

    runs: int
    extras: tuple[float, ...] = ()  # the most that each of COUNTS would have lengthened a run, up to the first 0
    mean_extras: tuple[float, ...] = ()  # how much each of COUNTS would have lengthened all runs together
    least: int = 1  # its runs show nothing about fewer CPUs than this
    starved: float = 0.0  # the most that a run was lengthened, since the last that had all its CPUs

    def extra(self, cpus: int) -> float:
        """Return the share by which so many CPUs would lengthen the job."""
        return _extra(self.extras, cpus)

    def fewest(self, budget: float, mean_budget: float) -> int:
        """Return the fewest CPUs that lengthen no run beyond `budget`, and the total time not beyond `mean_budget`."""
        for_one = len([extra for extra in self.extras if extra > budget])
        for_all = len([extra for extra in self.mean_extras if extra > mean_budget])
        too_few = max(for_one, for_all)
        return max(COUNTS[too_few] if too_few < len(COUNTS) else 1 << 31, self.least)


def _extra(extras: Sequence[float], cpus: int) -> float:
    position = bisect.bisect_right(COUNTS, cpus) - 1
    return extras[position] if position < len(extras) else 0.0


def need_of(samples: Sequence[Sample]) -> Optional[CpuNeed]:
    """Estimate the CPUs needed from samples, oldest first. Return None if no good run has a CPU profile.

    A program that starts a thread for each CPU looks content with any number. So the latest run that had all its CPUs
    counts however old it is, and with no such run there is no going below what the others had.
    """
    good = [sample for sample in samples if sample.outcome == GOOD and sample.cpu_use is not None]
    if not good:
        return None
    whole, counted = [sample for sample in good if sample.fewer_cpus is None], good[-WINDOW:]
    usual_s = statistics.median(map(_own_s, counted))
    if not whole:
        least = min([run.fewer_cpus or 1 for run in counted])
        return CpuNeed(len(good), _worst(counted, usual_s), _mean(counted), least)
    if not any(run is whole[-1] for run in counted):
        counted.append(whole[-1])
    longest_s = max([run.elapsed_s for run in whole])
    since = itertools.takewhile(lambda sample: sample.fewer_cpus is not None, reversed(good))
    starved = max([_lengthening(run, longest_s, usual_s) for run in since], default=0.0)
    return CpuNeed(len(good), _worst(counted, usual_s), _mean(counted), _least(good, whole, longest_s), starved)


def _own_s(run: Sample) -> float:
    """Return the seconds that the run would have taken with all its CPUs."""
    return max(run.elapsed_s / (1 + _extra(run.cpu_extras, run.fewer_cpus or COUNTS[-1])), 0.001)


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


def _least(good: Sequence[Sample], whole: Sequence[Sample], longest_s: float) -> int:
    """Return the CPUs asked for by the runs that started fewer threads when they got fewer CPUs, or 1 if none did."""
    idlest = min([run.cpu_use or 0 for run in whole])
    slower = [run for run in good if run.fewer_cpus and run.elapsed_s > _SLOWER * longest_s]
    return max([run.cpus or 1 for run in slower if (run.cpu_use or 0) < _LESS_BUSY * idlest], default=1)


def _lengthening(run: Sample, longest_s: float, usual_s: float) -> float:
    """Return the share by which fewer CPUs lengthened a run.

    Threads that were never started show no wait in the profile, so the elapsed time is checked too.
    """
    had = run.fewer_cpus or 1
    if (run.cpu_use or 0) >= _SATURATED * had and run.elapsed_s > _MUCH_SLOWER * longest_s > 0:
        return round(run.elapsed_s / longest_s - 1, 3)
    return round(_extra(run.cpu_extras, had) * _weight(run, usual_s), 3)
