"""A job's memory over time, as a staircase of a few steps that never lies below a sample."""

from __future__ import annotations

from collections.abc import Iterable

MAX_STEPS = 48
_NOTABLE = 0.03


class Timeline:
    """At most MAX_STEPS pairs of (seconds, MiB), each of which holds until the next."""

    def __init__(self, steps: Iterable[tuple[float, int]] = ()) -> None:
        self.steps = list(steps)
        self._first_mib = self.steps[-1][1] if self.steps else 0  # what the last step was when it began

    def add(self, at_s: float, mib: int) -> None:
        """Add a sample. A small change extends the last step, and with too many steps two neighbours are merged."""
        steps = self.steps
        if steps and abs(mib - self._first_mib) <= max(_NOTABLE * self._first_mib, 1):
            steps[-1] = steps[-1][0], max(steps[-1][1], mib)
            return
        steps.append((round(at_s, 2), mib))
        self._first_mib = mib
        if len(steps) > MAX_STEPS:
            cheapest = min(range(len(steps) - 2), key=self._area_added)
            steps[cheapest : cheapest + 2] = [(steps[cheapest][0], max(steps[cheapest][1], steps[cheapest + 1][1]))]

    def _area_added(self, index: int) -> float:
        """Return the MiB-seconds that are added by merging this step with the next at the higher level."""
        (start, first), (middle, second), (end, _) = self.steps[index : index + 3]
        return (second - first) * (middle - start) if first < second else (first - second) * (end - middle)
