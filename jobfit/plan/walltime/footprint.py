"""How much memory a job is likely to hold at each moment, and so how long its checkpoint would take then."""

from __future__ import annotations

from typing import ClassVar

from jobcache.learning.walltime import memory_time
from jobcache.learning.walltime.memory_time import Envelope
from jobcore.units import MIB

LIKELY = 0.1  # a size counts if more than this share of the runs that are still going hold as much
_RISE = 1.25


class Footprint(Envelope):
    """A job's likely memory in each interval of its run."""

    SHARE_ABOVE: ClassVar[float] = LIKELY

    def gigabytes(self, milestone_s: float) -> float:
        """The likely size of a checkpoint after so many seconds of work."""
        return self.most_mib(milestone_s, milestone_s) * MIB / 1e9

    def rises_s(self) -> list[float]:
        """The times just before the memory grows by more than a quarter."""
        return [time for time, now, then in zip(self.times, self.mib, self.mib[1:]) if then > _RISE * now]


# Released names.
MOMENTS, Timeline = memory_time.MOMENTS, memory_time.Timeline
