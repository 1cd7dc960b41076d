"""The strategies of Honoré's thesis (2020), by name.

no-checkpoint             The optimum with no checkpoints. It is the default for a job that cannot write one.
discrete-ckpt             The optimum with checkpoints where they pay. It is the default for a job that can.
dyn-prog-count            The same on a grid, for a continuous distribution.
all-checkpoint            The optimum when every attempt but the last ends in a checkpoint.
*-periodic                Equal periods, with a checkpoint after each or with none.
mem-all-ckpt              As all-checkpoint, where a checkpoint's time follows the memory that the job then holds.
mem-all-ckpt-v2           That, with further milestones on either side of a peak, and each attempt's own memory.
last-five-max, -mean      The baselines, which start from the last five runs and grow by half after each timeout.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Optional

from jobcache.learning.walltime import memory_time
from jobcache.learning.walltime.memory_time import Envelope
from jobcache.learning.walltime.sequences import (
    ALWAYS,
    NEVER,
    WHERE_IT_PAYS,
    Costs,
    Discrete,
    Law,
    Step,
    cheapest,
    expected_cost,
)
from jobcore.errors import InputError
from jobcore.units import MIB

MOST_POINTS = {NEVER: 200_000, ALWAYS: 3000, WHERE_IT_PAYS: 2000}
MOST_PERIODS = 1000
MEMORY_PER_ATTEMPT = "mem-all-ckpt-v2"  # the strategy under which each attempt reserves only its own memory
_GRID = {NEVER: 20_000, ALWAYS: 1000, WHERE_IT_PAYS: 1000}
_GROWTH = 1.5
LIKELY = 0.1  # a size counts if more than this share of the runs that are still going hold as much
_RISE = 1.25


class Footprint(Envelope):
    """A job's likely memory in each interval of its run, and so the size of a checkpoint then."""

    SHARE_ABOVE: ClassVar[float] = LIKELY

    def gigabytes(self, milestone_s: float) -> float:
        """Return the likely size of a checkpoint after so many seconds of work."""
        return self.most_mib(milestone_s, milestone_s) * MIB / 1e9

    def rises_s(self) -> list[float]:
        """Return the times just before the memory grows by more than a quarter."""
        return [time for time, now, then in zip(self.times, self.mib, self.mib[1:]) if then > _RISE * now]


@dataclass(frozen=True)
class Problem:
    """A strategy's input: the distribution of the run time, the costs, and the user's options."""

    law: Law
    costs: Costs
    can_checkpoint: bool = False
    recent_s: Sequence[float] = ()  # the latest run times, oldest first
    rises_s: Sequence[float] = ()  # moments just before the job's memory grows
    points: Optional[int] = None
    periods: Optional[int] = None
    epsilon: float = 0.1
    envelope: Optional[Envelope] = None  # with one, an attempt is charged only for the memory of its own phase
    turns_s: Sequence[float] = ()  # moments just before that memory, or a checkpoint, grows and just after it falls

    def cost(self, steps: Sequence[Step]) -> float:
        """Return the mean cost of a job that follows these steps."""
        if self.envelope:
            return memory_time.expected_cost(steps, self.law, self.costs, self.envelope)
        return expected_cost(steps, self.law, self.costs)


@dataclass(frozen=True)
class Solution:
    """The attempts that a strategy chose."""

    steps: Sequence[Step]
    points: Optional[int] = None  # `points` and `rounding_s` are set if the problem's law was coarsened
    rounding_s: Optional[float] = None
    periods: Optional[int] = None


def _programme(problem: Problem, checkpoints: str, extra_s: Sequence[float] = ()) -> Solution:
    law, most = problem.law, MOST_POINTS[checkpoints]
    if (problem.points or 0) > most:
        raise InputError(f"this strategy can take at most {most} points; lower --points")
    if isinstance(law, Discrete):
        coarse = law.coarsened(problem.points or (most if checkpoints == NEVER else most // 2))
        following = dict(zip(law.times, law.times[1:])) if coarse is not law else {}
        lowest = [law.low_s, *(following.get(time, time) for time in coarse.times)]
        rounding_s = max(time - low for time, low in zip(coarse.times, lowest))
    else:
        coarse = _grid(law, problem.points or _GRID[checkpoints])
        rounding_s = (law.high_s - law.low_s) / len(coarse.times)
    extra_s = [*extra_s, *problem.turns_s] if checkpoints != NEVER else ()
    milestones = Discrete.at([*coarse.times, *extra_s], law) if extra_s else coarse
    if problem.envelope:
        steps = memory_time.cheapest(milestones, problem.costs, problem.envelope, checkpoints)
    else:
        steps = cheapest(milestones, problem.costs, checkpoints)
    return Solution(steps) if coarse is law else Solution(steps, len(coarse.times), rounding_s)


def _grid(law: Law, points: int) -> Discrete:
    return Discrete.at((law.low_s + n * (law.high_s - law.low_s) / points for n in range(1, points)), law)


def dyn_prog_count(problem: Problem) -> Solution:
    """Solve Discrete-Ckpt on an even grid, fine enough for a cost within 1 + epsilon of the least if that fits."""
    law, costs, epsilon = problem.law, problem.costs, problem.epsilon
    # The paper's bound compares epsilon with times, which it gives in hours.
    shortest_s = min(max(law.low_s, 3600 * epsilon / 3), costs.restart_s(law.high_s), costs.checkpoint_s(law.high_s))
    density = min(1 / max(shortest_s, 1e-9), (costs.alpha + costs.beta) / costs.gamma if costs.gamma else math.inf)
    wanted = min(math.ceil(3 * (law.high_s - law.low_s) * density / epsilon), _GRID[WHERE_IT_PAYS])
    points = max(problem.points or wanted, 1)
    solution = _programme(
        replace(problem, law=_grid(law, min(points, MOST_POINTS[WHERE_IT_PAYS])), points=points), WHERE_IT_PAYS
    )
    return Solution(solution.steps, points, (law.high_s - law.low_s) / points)


def periodic_steps(law: Law, periods: int, *, checkpoint: bool) -> list[Step]:
    """Return attempts with evenly spaced milestones, up to the longest run time."""
    period_s = (law.high_s - law.low_s) / periods
    return [
        *(Step(law.low_s + n * period_s, checkpoint) for n in range(1, periods if period_s else 0)),
        Step(law.high_s),
    ]


def _periodic(problem: Problem, *, checkpoint: bool) -> Solution:
    if (problem.periods or 0) > 100 * MOST_PERIODS:
        raise InputError(f"there can be at most {100 * MOST_PERIODS} periods; lower --periods")

    def cost(periods: int) -> float:
        return problem.cost(periodic_steps(problem.law, periods, checkpoint=checkpoint))

    periods = problem.periods or min(range(1, MOST_PERIODS + 1), key=cost)
    return Solution(periodic_steps(problem.law, periods, checkpoint=checkpoint), periods=periods)


def _last_five(problem: Problem, summary: Callable[[Sequence[float]], float]) -> Solution:
    """Plan as users do: go by the last five runs, and after each timeout aim half as far again."""
    if not any(problem.recent_s[-5:]):
        raise InputError("this strategy needs past runs; give --samples or --signature")
    steps, milestone_s = [], summary(problem.recent_s[-5:])
    while milestone_s < problem.law.high_s:
        steps.append(Step(milestone_s, problem.can_checkpoint))
        milestone_s *= _GROWTH
    return Solution([*steps, Step(milestone_s)])


STRATEGIES: dict[str, Callable[[Problem], Solution]] = {
    "no-checkpoint": lambda problem: _programme(problem, NEVER),
    "all-checkpoint": lambda problem: _programme(problem, ALWAYS),
    "discrete-ckpt": lambda problem: _programme(problem, WHERE_IT_PAYS),
    "dyn-prog-count": dyn_prog_count,
    "all-checkpoint-periodic": lambda problem: _periodic(problem, checkpoint=True),
    "no-checkpoint-periodic": lambda problem: _periodic(problem, checkpoint=False),
    "mem-all-ckpt": lambda problem: _programme(replace(problem, turns_s=()), ALWAYS),
    MEMORY_PER_ATTEMPT: lambda problem: _programme(problem, ALWAYS, problem.rises_s),
    "last-five-max": lambda problem: _last_five(problem, max),
    "last-five-mean": lambda problem: _last_five(problem, statistics.fmean),
}
