"""Finds the cheapest sequence of walltime requests for a job of unknown length (Gainaru, Honoré and others, 2020).

A job is tried until it finishes. Attempt k reaches milestone t[k] of its work, from the last checkpoint, or else from
the start. It costs alpha for each second reserved, beta for each second used, and gamma.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional, Protocol

NEVER, ALWAYS, WHERE_IT_PAYS = "never", "always", "where it pays"


@dataclass(frozen=True)
class Costs:
    """The cost model: alpha per second reserved, beta per second used, and gamma per attempt.

    The time to write a checkpoint, and to restart from it, depends on the milestone at which it is written.
    """

    alpha: float = 1.0
    beta: float = 0.0
    gamma: float = 0.0
    checkpoint_s: Callable[[float], float] = lambda milestone: 0.0
    restart_s: Callable[[float], float] = lambda milestone: 0.0

    def overhead_s(self, saved_s: float, step: Step) -> float:
        """Return the seconds that an attempt spends on its restart from `saved_s` of work, and on its checkpoint."""
        restart_s = self.restart_s(saved_s) if saved_s else 0
        return restart_s + (self.checkpoint_s(step.milestone_s) if step.checkpoint else 0)


class Step(NamedTuple):
    """One attempt: the seconds of work done by its end, and whether it ends in a checkpoint."""

    milestone_s: float
    checkpoint: bool = False


class Law(Protocol):
    """A probability distribution of the run time."""

    @property
    def low_s(self) -> float: ...

    @property
    def high_s(self) -> float: ...

    @property
    def mean_s(self) -> float: ...

    def survival(self, times: Sequence[float]) -> Sequence[float]:
        """Return, for each time, the chance that a run is longer."""


@dataclass(frozen=True)
class Discrete:
    """A distribution of the run time over a finite set of times."""

    times: Sequence[float]  # they rise, and are above 0
    beyond: Sequence[float]  # the chance of a run that is longer than each time, so the last is 0
    mean_s: float

    @classmethod
    def of(cls, masses: Iterable[tuple[float, float]]) -> Discrete:
        """Build a distribution from (time, weight) pairs."""
        ordered = sorted(masses)
        total = math.fsum(weight for _, weight in ordered)
        left = itertools.accumulate((weight / total for _, weight in reversed(ordered)), initial=0.0)
        beyond = {time: share for (time, _), share in zip(ordered, list(left)[-2::-1]) if time > 0}
        return cls(list(beyond), list(beyond.values()), math.fsum(time * weight for time, weight in ordered) / total)

    @classmethod
    def at(cls, times: Iterable[float], law: Law) -> Discrete:
        """Discretise `law`, rounding each run time up to the next of `times`."""
        kept = sorted({law.high_s, *(time for time in times if 0 < time < law.high_s)})
        return cls(kept, [*law.survival(kept[:-1]), 0.0], law.mean_s)

    @property
    def low_s(self) -> float:
        return self.times[0]

    @property
    def high_s(self) -> float:
        return self.times[-1]

    def survival(self, times: Sequence[float]) -> Sequence[float]:
        return [self.beyond[at - 1] if (at := bisect.bisect_right(self.times, time)) else 1.0 for time in times]

    def coarsened(self, points: int) -> Discrete:
        """Reduce to about `points` times: half evenly spread over time, and half over the runs."""
        if len(self.times) <= points:
            return self
        half, span_s = max(points // 2, 1), self.high_s - self.low_s
        evenly = (bisect.bisect_right(self.times, self.low_s + span_s * n / half) - 1 for n in range(1, half))
        by_rank = (len(self.times) * n // half for n in range(1, half))
        return Discrete.at((self.times[at] for at in (*evenly, *by_rank)), self)


def from_runs(runs: Iterable[tuple[float, bool]], most_s: Optional[float] = None) -> Discrete:
    """Estimate a distribution from (seconds, whether the run was stopped then), by Kaplan and Meier's method.

    A stopped run's weight goes to longer ones. With `most_s`, one more run is assumed, longer than all that were seen
    and at most that long.
    """
    ordered = sorted(runs)
    left, masses, longest_s = 1.0, [], ordered[-1][0]
    unseen = most_s is not None and most_s > longest_s
    count = len(ordered) + 1 if unseen else len(ordered)
    for done, (seconds, stopped) in enumerate(ordered):
        if not stopped:
            masses.append((seconds, left / (count - done)))
            left -= masses[-1][1]
    if unseen or ordered[-1][1]:
        top_s = most_s if most_s and unseen else 2 * longest_s
        tail = {min(factor * longest_s, top_s) for factor in (1.5, 3, math.inf)}
        masses += [(seconds, left / len(tail)) for seconds in tail]
    return Discrete.of(masses)


def requests_s(steps: Iterable[Step], costs: Costs) -> list[float]:
    """Return the walltime to request for each attempt, including its restart and its checkpoint."""
    saved_s, requests = 0.0, []
    for step in steps:
        requests.append(step.milestone_s - saved_s + costs.overhead_s(saved_s, step))
        saved_s = step.milestone_s if step.checkpoint else saved_s
    return requests


def expected_cost(steps: Sequence[Step], law: Law, costs: Costs) -> float:
    """Return the mean cost of a job that follows these steps. The last milestone must cover the longest run."""
    total, saved_s, reached = costs.beta * law.mean_s, 0.0, 1.0
    survival = law.survival([step.milestone_s for step in steps])
    for (milestone_s, checkpoint), request_s, failed in zip(steps, requests_s(steps, costs), survival):
        restart_s = costs.restart_s(saved_s) if saved_s else 0
        lost_s = costs.checkpoint_s(milestone_s) if checkpoint else milestone_s - saved_s
        attempt = costs.alpha * request_s + costs.beta * restart_s + costs.gamma
        total += attempt * reached + costs.beta * lost_s * failed
        saved_s, reached = milestone_s if checkpoint else saved_s, failed
    return total


def cheapest(law: Discrete, costs: Costs, checkpoints: str = NEVER) -> list[Step]:
    """Return the sequence of attempts with the lowest expected cost.

    `checkpoints` says which attempts end in one. NEVER is the No-Checkpoint algorithm of Gainaru, Honoré and others
    (2020), in linear time. ALWAYS is their All-Checkpoint and WHERE_IT_PAYS their Discrete-Ckpt, in quadratic time.
    """
    return _Programme(law, costs, checkpoints).solve()


def trace_steps(times: Sequence[float], choices_from: Callable[[int], dict[int, int]]) -> list[Step]:
    """Follow a dynamic programme's choices from the start of the job to the last of `times`.

    `choices_from(saved)` maps each point to the next one, which is negative if it ends in a checkpoint.
    """
    steps, point, choices = [], 0, choices_from(0)
    while point < len(times) - 1:
        choice = choices[point]
        point = abs(choice)
        steps.append(Step(times[point], choice < 0))
        if choice < 0:
            choices = choices_from(point)
    return steps


class _Programme:
    """The dynamic programme behind `cheapest`.

    In state (saved, passed), work is saved up to point `saved` and the run is longer than point `passed`.
    """

    def __init__(self, law: Discrete, costs: Costs, checkpoints: str) -> None:
        self._times, self._beyond, self._last = [0.0, *law.times], [1.0, *law.beyond], len(law.times)
        self._costs, self._checkpoints = costs, checkpoints
        # For each `passed`, the best next checkpoint: its cost without the part that depends on `saved`, and its point.
        self._onward = [(math.inf, 0)] * self._last

    def solve(self) -> list[Step]:
        times, beyond, costs = self._times, self._beyond, self._costs
        lines: list[tuple[float, float, int]] = []
        for point in range(self._last - 1, 0, -1) if self._checkpoints != NEVER else ():
            write_s = costs.checkpoint_s(times[point])
            rest = costs.beta * write_s * beyond[point] + self._row(point)[0]
            lines.append((costs.alpha * (times[point] + write_s), rest, point))
            chance = beyond[point - 1]
            self._onward[point - 1] = min([(slope * chance + height, at) for slope, height, at in lines])
        return trace_steps(times, lambda saved: self._row(saved)[1])

    def _row(self, saved: int) -> tuple[float, dict[int, int]]:
        """Return the cost of state (saved, saved), and for each `passed` the next point, negative for a checkpoint.

        Going on to point j with no checkpoint costs a straight line in the chance of getting that far. The lines come
        by falling slope and the chances rise, so the lowest is found by one walk along their lower envelope.
        """
        times, beyond, last, onward = self._times, self._beyond, self._last, self._onward
        alpha, beta, saved_s = self._costs.alpha, self._costs.beta, times[saved]
        fixed = (alpha + beta) * (self._costs.restart_s(saved_s) if saved else 0) - alpha * saved_s + self._costs.gamma
        if self._checkpoints == ALWAYS:
            cost, choice = min((alpha * times[last] * beyond[saved], last), (onward[saved][0], -onward[saved][1]))
            return fixed * beyond[saved] + cost, {saved: choice}
        envelope: list[tuple[float, float, int]] = []
        choices, cost, best = {}, 0.0, 0
        for point in range(last, saved, -1):
            slope, height = alpha * times[point], beta * (times[point] - saved_s) * beyond[point] + cost
            while len(envelope) > best + 1:
                (slope1, height1, _), (slope2, height2, _) = envelope[-2], envelope[-1]
                if (height - height1) * (slope1 - slope2) > (height2 - height1) * (slope1 - slope):
                    break
                envelope.pop()
            if not envelope or slope < envelope[-1][0] or height < envelope[-1][1]:
                envelope.append((slope, height, point))
            chance = beyond[point - 1]
            slope, height, choice = envelope[best]
            cost = slope * chance + height
            while best + 1 < len(envelope) and (lower := envelope[best + 1][0] * chance + envelope[best + 1][1]) < cost:
                best, cost, choice = best + 1, lower, envelope[best + 1][2]
            if onward[point - 1][0] < cost:
                cost, choice = onward[point - 1][0], -onward[point - 1][1]
            choices[point - 1], cost = choice, cost + fixed * chance
        return cost, choices
