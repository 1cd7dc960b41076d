"""Keeps how busy a job's CPUs or GPUs are: lately, over its whole run, and for how long they have done nothing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Optional

from jobcore.records import Curve

_MOST_BINS = 32
_RECENT_S = 30.0
_KNOWN_ENOUGH = 0.8  # of the time, for a mean. A GPU is unknown mostly while it is busy, so less would mislead


class Activity:
    """Takes a level for each stretch of a job's time. None is for a stretch that was not measured.

    The job is idle until it has used more than `burst` above the `quiet` level, so that one which only wakes now and
    then to look at a file or a socket stays idle.
    """

    def __init__(self, quiet: float = 0.0, burst: float = 0.0) -> None:
        self.at_s = 0.0  # the end of the latest stretch
        self.recent: Optional[float] = None  # the level over about the last half minute
        self.idle_s: Optional[float] = None  # None while the latest stretch is unknown
        self.bin_s = 1.0
        self.bins: list[tuple[float, float]] = []  # the seconds that are known in each, and the use in those
        self._quiet, self._burst, self._excess = quiet, burst, 0.0

    def restore(self, bin_s: float, bins: Iterable[tuple[float, float]], at_s: float) -> None:
        """Carry on from saved bins. What the job did between their end and `at_s` is unknown."""
        self.bin_s, self.bins, self.at_s = bin_s, list(bins), at_s

    def add(self, at_s: float, level: Optional[float]) -> None:
        """Take in the mean level from the end of the latest stretch up to `at_s`."""
        start_s, span_s = self.at_s, at_s - self.at_s
        if span_s <= 0:
            return
        self.at_s = at_s
        if level is None:
            self.recent = self.idle_s = None
            return
        self._count(start_s, at_s, level)
        weight = 1.0 if self.recent is None else min(span_s / min(_RECENT_S, at_s), 1.0)
        self.recent = (self.recent or 0.0) * (1 - weight) + level * weight
        self._excess = max(self._excess + (level - self._quiet) * span_s, 0.0)
        if self._excess > self._burst:
            self.idle_s = self._excess = 0.0
        else:
            self.idle_s = (self.idle_s or 0.0) + span_s

    def mean(self) -> Optional[float]:
        """Return the mean level, or None if too little of the job's time is known."""
        known_s = sum(seconds for seconds, _ in self.bins)
        is_known = known_s and known_s >= _KNOWN_ENOUGH * self.at_s
        return sum(use for _, use in self.bins) / known_s if is_known else None

    def curve(self) -> Curve:
        """Return the level over the job's time."""
        steps: list[tuple[float, Optional[float]]] = []
        for number, (seconds, use) in enumerate(self.bins):
            level = round(use / seconds, 1) if seconds else None
            if not steps or steps[-1][1] != level:
                steps.append((number * self.bin_s, level))
        if steps and (end_s := len(self.bins) * self.bin_s) < self.at_s:
            steps.append((end_s, None))
        return tuple(steps)

    def _count(self, start_s: float, end_s: float, level: float) -> None:
        bins = self.bins
        while end_s > _MOST_BINS * self.bin_s:
            pairs = zip(bins[::2], [*bins[1::2], (0.0, 0.0)])
            bins[:] = [(first[0] + second[0], first[1] + second[1]) for first, second in pairs]
            self.bin_s *= 2
        while start_s < end_s:
            number = int(start_s // self.bin_s)
            bins += [(0.0, 0.0)] * (number + 1 - len(bins))
            until_s = min(end_s, (number + 1) * self.bin_s)
            known_s, use = bins[number]
            bins[number] = known_s + until_s - start_s, use + level * (until_s - start_s)
            start_s = until_s
