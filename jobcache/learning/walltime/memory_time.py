"""Finds the attempts that reserve the least memory-time, when each asks only for the memory of its own phase.

The cost model is that of `sequences`, but alpha is charged only for the share of the job's peak that an attempt
reserves. So a cost is in seconds at the peak's memory, and both models agree for a job whose memory is flat.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

from jobcache.learning.walltime import sequences
from jobcache.learning.walltime.sequences import ALWAYS, NEVER, Costs, Discrete, Law, Step

MOMENTS = 500
Timeline = Sequence[tuple[float, float]]  # from each time on, so many MiB
_Line = tuple[float, float, int]  # slope, height, and the point that it stands for
_Self = TypeVar("_Self", bound="Envelope")


@dataclass(frozen=True)
class Envelope:
    """The most memory that any run of a job has held in each interval of its work."""

    SHARE_ABOVE: ClassVar[float] = 0.0  # the share of the runs still going that may hold more than the envelope

    times: Sequence[float]  # the end of each interval
    mib: Sequence[float]

    @classmethod
    def of(cls: type[_Self], runs: Sequence[tuple[float, Timeline]], moments: int = MOMENTS) -> _Self:
        """Build from each run's length and timeline, in equal intervals, also cut at changes if those are few."""
        longest_s = max(length_s for length_s, _ in runs)
        changes = {time for _, timeline in runs for time, _ in timeline if 0 < time < longest_s}
        even = (longest_s * n / moments for n in range(1, moments))
        times = sorted({longest_s, *(round(time, 9) for time in even), *(changes if len(changes) <= moments else ())})
        held: list[list[float]] = [[] for _ in times]
        for length_s, timeline in runs:
            peaks = [0.0] * (bisect.bisect_left(times, length_s) + 1)
            between = [min(time, length_s) for time, _ in timeline[1:]]
            for (_, mib), start_s, end_s in zip(timeline, [0, *between], [*between, length_s]):
                last = bisect.bisect_left(times, end_s)
                for at in range(min(bisect.bisect_right(times, start_s), last), last + 1):
                    peaks[at] = max(peaks[at], mib)
            for sizes, peak in zip(held, peaks):
                sizes.append(peak)
        return cls(times, [sorted(sizes, reverse=True)[int(cls.SHARE_ABOVE * len(sizes))] for sizes in held])

    def until(self: _Self, longest_s: float) -> _Self:
        """Extend to a run that is longer than any seen, which is taken to go through the same phases more slowly."""
        seen_s = self.times[-1]
        if longest_s <= seen_s:
            return self
        later_mib = self.most_mib(seen_s * seen_s / longest_s, seen_s)
        return replace(self, times=[*self.times, longest_s], mib=[*self.mib, later_mib])

    @property
    def peak_mib(self) -> float:
        return max(self.mib)

    def most_mib(self, from_s: float, to_s: float) -> float:
        """Return the most held between two milestones. What is held at the first counts, since a restart loads it."""
        first, last = (min(bisect.bisect_left(self.times, time), len(self.times) - 1) for time in (from_s, to_s))
        return max(self.mib[first : last + 1])

    def turns_s(self, factor: float = 1.0) -> list[float]:
        """Return the milestones just before the memory grows, and just after it falls, by more than this factor."""
        pairs = list(enumerate(zip(self.mib, self.mib[1:])))
        rises = [self.times[at] for at, (now, then) in pairs if then > factor * now]
        return sorted({*rises, *(self.times[at + 1] for at, (now, then) in pairs if now > factor * then)})


def memory_mib(steps: Iterable[Step], envelope: Envelope) -> list[float]:
    """Return the memory of each attempt, which works from the last checkpoint to its milestone."""
    saved_s, sizes = 0.0, []
    for milestone_s, checkpoint in steps:
        sizes.append(envelope.most_mib(saved_s, milestone_s))
        saved_s = milestone_s if checkpoint else saved_s
    return sizes


def reserved_mib_s(steps: Sequence[Step], sizes_mib: Iterable[float], law: Law, costs: Costs) -> float:
    """Return the mean memory-time that a job reserves, if its attempts have these sizes."""
    chances = [1.0, *law.survival([step.milestone_s for step in steps[:-1]])]
    attempts = zip(chances, sequences.requests_s(steps, costs), sizes_mib)
    return sum(chance * request_s * mib for chance, request_s, mib in attempts)


def expected_cost(steps: Sequence[Step], law: Law, costs: Costs, envelope: Envelope) -> float:
    """Return the mean cost of a job that follows these steps, each with its own memory."""
    reserved_s = reserved_mib_s(steps, memory_mib(steps, envelope), law, costs) / envelope.peak_mib
    return costs.alpha * reserved_s + sequences.expected_cost(steps, law, replace(costs, alpha=0))


def cheapest(law: Discrete, costs: Costs, envelope: Envelope, checkpoints: str = NEVER) -> list[Step]:
    """Return the attempts with the lowest expected cost, choosing milestones among the law's times.

    A checkpoint can pay where no run ends, so the law should have the envelope's turns among its times.
    """
    return _Programme(law, costs, envelope, checkpoints).solve()


class _Programme:
    """The dynamic programme behind `cheapest`. Its states are those of the programme in `sequences`."""

    def __init__(self, law: Discrete, costs: Costs, envelope: Envelope, checkpoints: str) -> None:
        self._times, self._beyond, self._last = [0.0, *law.times], [1.0, *law.beyond], len(law.times)
        self._costs, self._checkpoints, peak_mib = costs, checkpoints, envelope.peak_mib
        self._shares = [envelope.most_mib(*stretch) / peak_mib for stretch in zip(self._times, law.times)]
        self._write_s = [costs.checkpoint_s(time) for time in self._times]
        self._from_checkpoint = [0.0] * self._last  # the cost of (point, point)

    def solve(self) -> list[Step]:
        for point in range(self._last - 1, 0, -1) if self._checkpoints != NEVER else ():
            self._from_checkpoint[point] = self._row(point)[0]
        return sequences.trace_steps(self._times, lambda saved: self._row(saved)[1])

    def _row(self, saved: int) -> tuple[float, dict[int, int]]:
        """Return the cost of state (saved, saved), and for each point the next one, negative for a checkpoint.

        Going on to a point costs a straight line in the chance of getting that far.
        """
        times, beyond, last, costs = self._times, self._beyond, self._last, self._costs
        restart_s = costs.restart_s(times[saved]) if saved else 0
        shares = list(itertools.accumulate(self._shares[saved:], max))
        lines, choices, cost = _LowestLines(), {}, 0.0
        for point in range(last, saved, -1):
            rate, work_s = costs.alpha * shares[point - saved - 1], times[point] - times[saved]
            if self._checkpoints != ALWAYS or point == last:
                lines.add((rate * (restart_s + work_s), costs.beta * work_s * beyond[point] + cost, point))
            if self._checkpoints != NEVER and point < last:
                write_s = self._write_s[point]
                rest = costs.beta * write_s * beyond[point] + self._from_checkpoint[point]
                lines.add((rate * (restart_s + work_s + write_s), rest, -point))
            cost, choices[point - 1] = lines.lowest_at(beyond[point - 1])
            cost += (costs.beta * restart_s + costs.gamma) * beyond[point - 1]
        return cost, choices


class _LowestLines:
    """A set of straight lines that finds the lowest at a given place. Places must be asked for in rising order."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []  # by rising slope, and only those that may yet be the lowest

    def add(self, line: _Line) -> None:
        lines, at = self._lines, bisect.bisect_left(self._lines, line)
        lines.insert(at, line)
        if self._is_hidden(at):
            del lines[at]
            return
        while at + 1 < len(lines) and self._is_hidden(at + 1):
            del lines[at + 1]
        while at and self._is_hidden(at - 1):
            at -= 1
            del lines[at]

    def _is_hidden(self, at: int) -> bool:
        if not at:
            return False
        (slope1, height1, _), (slope, height, _) = self._lines[at - 1 : at + 1]
        if height1 <= height or at + 1 == len(self._lines):
            return height1 <= height
        slope2, height2, _ = self._lines[at + 1]
        return (height - height1) * (slope2 - slope1) >= (height2 - height1) * (slope - slope1)

    def lowest_at(self, place: float) -> tuple[float, int]:
        lines = self._lines
        while len(lines) > 1 and lines[-2][0] * place + lines[-2][1] < lines[-1][0] * place + lines[-1][1]:
            lines.pop()
        slope, height, point = lines[-1]
        return slope * place + height, point
