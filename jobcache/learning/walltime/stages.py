"""Plans attempts in whole minutes that each reserve only the memory of their own phase."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jobcache.learning import margin
from jobcache.learning.walltime import memory_time
from jobcache.learning.walltime.memory_time import Envelope, Timeline
from jobcache.learning.walltime.sequences import Costs, Discrete, Step

_MOMENTS = 100
_NOTABLE = 1.1  # a change of memory, or a saving, by less than this factor is not worth an attempt


@dataclass(frozen=True)
class Stage:
    """One attempt."""

    request_s: int
    checkpoint: bool
    share: float  # of the reservation that would cover the whole job


def blurred(runs: Sequence[tuple[float, Timeline]], pace: float, slack_s: float) -> Envelope:
    """The envelope of these runs, were each faster or slower by the factor `pace`, and `slack_s` early or late."""
    seen = Envelope.of(runs, _MOMENTS)
    times = [time * pace + slack_s for time in seen.times]
    return Envelope(times, [seen.most_mib(a, b * pace + slack_s) for a, b in zip([0, *seen.times], times)])


def plan(law: Discrete, costs: Costs, envelope: Envelope, checkpoints: str, most: int, to_beat: float) -> list[Stage]:
    """At most `most` attempts, before the one that has all the time and memory.

    There are none unless they cost notably less than `to_beat`.
    """
    envelope = envelope.until(law.high_s)
    milestones = Discrete.at([*law.times, *envelope.turns_s(_NOTABLE)], law)
    stages, steps, saved_s = list[Stage](), list[Step](), 0.0
    for milestone_s, checkpoint in memory_time.cheapest(milestones, costs, envelope, checkpoints)[:-1]:
        if len(steps) == most or (steps and milestone_s <= steps[-1].milestone_s):
            continue
        extra_s = (costs.restart_s(saved_s) if saved_s else 0) + checkpoint * costs.checkpoint_s(milestone_s)
        request_s = 60 * math.ceil((milestone_s - saved_s + extra_s) / 60)
        # Rounding up must not take the attempt into a larger phase.
        shorter_mib, mib = (
            envelope.most_mib(saved_s, saved_s + max(s - extra_s, 0)) for s in (request_s - 60, request_s)
        )
        if request_s - 60 > extra_s and mib > _NOTABLE * shorter_mib:
            request_s, mib = request_s - 60, shorter_mib
        share = min((_NOTABLE * mib + margin.HEADROOM_MIB) / envelope.peak_mib, 1)
        stages.append(Stage(request_s, checkpoint, math.ceil(100 * share) / 100))
        steps.append(Step(saved_s + request_s - extra_s, checkpoint))
        saved_s = steps[-1].milestone_s if checkpoint else saved_s
    whole = Step(max(law.high_s, saved_s))
    pays = _NOTABLE * memory_time.expected_cost([*steps, whole], law, costs, envelope) < to_beat
    return stages if pays and any(stage.share < 1 for stage in stages) else []
