"""How much memory a job is likely to hold at each moment, and so how long its checkpoint would take then."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jobcache.units import MIB

LIKELY = 0.1  # a size counts if more than this share of the runs that are still going hold as much
MOMENTS = 500
_RISE = 1.25
Timeline = Sequence[tuple[float, float]]  # from each time on, so many MiB


@dataclass(frozen=True)
class Footprint:
    """A job's likely memory in each of MOMENTS equal intervals of its run."""

    times: Sequence[float]  # the end of each interval
    mib: Sequence[float]  # the most within it

    @classmethod
    def of(cls, runs: Sequence[tuple[float, Timeline]]) -> Footprint:
        """Build a footprint from each run's length and timeline."""
        step_s = max(length_s for length_s, _ in runs) / MOMENTS
        held: list[list[float]] = [[] for _ in range(MOMENTS)]
        for length_s, timeline in runs:
            peaks = [0.0] * min(math.ceil(length_s / step_s), MOMENTS)
            for (start_s, mib), end_s in zip(timeline, [*(time for time, _ in timeline[1:]), length_s]):
                for at in range(int(start_s / step_s), min(int(end_s / step_s) + 1, len(peaks))):
                    peaks[at] = max(peaks[at], mib)
            for sizes, peak in zip(held, peaks):
                sizes.append(peak)
        likely = [sorted(sizes, reverse=True)[int(LIKELY * len(sizes))] if sizes else 0 for sizes in held]
        return cls([step_s * (at + 1) for at in range(MOMENTS)], likely)

    def gigabytes(self, milestone_s: float) -> float:
        """The likely size of a checkpoint after so many seconds of work."""
        return self.mib[min(bisect.bisect_left(self.times, milestone_s), MOMENTS - 1)] * MIB / 1e9

    def rises_s(self) -> list[float]:
        """The times just before the memory grows by more than a quarter."""
        return [time for time, now, then in zip(self.times, self.mib, self.mib[1:]) if then > _RISE * now]
