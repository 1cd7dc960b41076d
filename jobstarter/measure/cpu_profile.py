"""How long a job had each number of busy or waiting CPUs, as a histogram of at most 41 bins."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Optional

# The kernel books a wait only when it ends, and running time at each tick, so a shorter interval is mostly noise.
SHORTEST_INTERVAL_S = 0.25
_BINS_UP_TO_ONE, _BINS_TO_DOUBLE, _TOP_LEVEL = 8, 4, 256


def _bin(level: float) -> int:
    """1, 2, 4 and so on lie in the middle of a bin, so the noise around a steady load cancels out."""
    if level <= 1:
        return round(level * _BINS_UP_TO_ONE)
    return _BINS_UP_TO_ONE + round(math.log2(min(level, _TOP_LEVEL)) * _BINS_TO_DOUBLE)


class CpuProfile:
    """Built from readings of a job's runnable time: that which its threads have spent on a CPU or waiting for one."""

    def __init__(self, entries: Iterable[tuple[float, float]] = ()) -> None:
        self.next_reading = 0.0
        self._bins: dict[int, tuple[float, float]] = {}  # seconds, and runnable seconds
        self._last: Optional[tuple[float, float]] = None  # the latest reading
        self._open_s = self._open_runnable_s = 0.0  # the latest interval, which a short one after it still joins
        for level, seconds in entries:
            _count(self._bins, seconds, level * seconds)

    def add(self, at_s: float, runnable_s: float) -> None:
        """Add a reading. The first only marks where the profile starts."""
        last, self._last = self._last, (at_s, runnable_s)
        if last is None:
            return
        seconds, used_s = max(at_s - last[0], 0.0), max(runnable_s - last[1], 0.0)
        still_idle = not (used_s or self._open_runnable_s)
        if still_idle or min(seconds, self._open_s) < SHORTEST_INTERVAL_S / 2:
            self._open_s += seconds
            self._open_runnable_s += used_s
        else:
            _count(self._bins, self._open_s, self._open_runnable_s)
            self._open_s, self._open_runnable_s = seconds, used_s

    def entries(self) -> tuple[tuple[float, float], ...]:
        """Each bin's mean level and its seconds, by rising level."""
        bins = dict(self._bins)
        _count(bins, self._open_s, self._open_runnable_s)
        return tuple((round(used_s / seconds, 3), round(seconds, 3)) for _, (seconds, used_s) in sorted(bins.items()))


def _count(bins: dict[int, tuple[float, float]], seconds: float, runnable_s: float) -> None:
    if seconds >= 0.001:
        index = _bin(runnable_s / seconds)
        before = bins.get(index, (0.0, 0.0))
        bins[index] = before[0] + seconds, before[1] + runnable_s
