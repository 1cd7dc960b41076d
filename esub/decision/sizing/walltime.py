"""Gives a job that may be run again a planned sequence of attempts, each with its walltime and perhaps its memory."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.decision.server_types import possible_server_types
from esub.decision.sizing.memory import Recommendation
from esub.policy.model import Actions, MemoryLimit
from esub.request import Request
from jobcache.learning.walltime.planning import MIN_JOBS, Stage
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobcore.site.model import Site
from jobcore.units import format_seconds, round_up

Attempts = tuple[tuple[int, bool], ...]


def in_minutes(planned: Attempts, own_s: int) -> Attempts:
    """The attempts as a scheduler takes them, up to the first that is as long as the job's own walltime."""
    attempts: list[tuple[int, bool]] = []
    for request_s, checkpoint in planned:
        minutes_s = round_up(request_s, 60)
        if minutes_s >= own_s:
            break
        if not attempts or attempts[-1][1] or minutes_s > attempts[-1][0]:  # rounding can make two the same
            attempts.append((minutes_s, checkpoint))
    return tuple(attempts)


def plan_walltime(
    rewrite: Rewrite, rule: str, site: Site, inputs: DecisionInputs, by_memory: Attempts = ()
) -> Attempts:
    """Asks for the first length of the collector's plan. Returns every attempt, the last at the walltime as it was.

    `by_memory` takes the place of the plan's own attempts.
    """
    own_s = number(rewrite.now.walltime_s)
    knowledge = inputs.knowledge or inputs.earlier
    estimates = [knowledge and knowledge.on(name) for name in possible_server_types(site, rewrite.request.placement)]
    plans = [e.walltime for e in estimates if e and e.walltime and e.walltime.reruns == inputs.reruns]
    if own_s is None or len(plans) < len(estimates):
        lack = "it asks for no walltime to end at" if own_s is None else f"it takes {MIN_JOBS} jobs like it to make one"
        rewrite.notes.append(f"no walltime plan: {lack}")
        return ()
    slowest = max(plans, key=lambda plan: plan.attempts[:1] or ((own_s, False),))
    attempts = list(in_minutes(by_memory or slowest.attempts, own_s))
    if not attempts:
        rewrite.notes.append("no walltime plan: its own request is cheapest")
        return ()
    attempts.append((own_s, False))
    listed = ", ".join(format_seconds(seconds) + " with a checkpoint" * checkpoint for seconds, checkpoint in attempts)
    reason = f"the first of a sequence planned from {slowest.jobs} jobs: {listed}"
    return tuple(attempts) if rewrite.set("walltime_s", attempts[0][0], rule, reason) else ()


class Phase(NamedTuple):
    """A plan by memory, and the share of R_predict that one of its attempts needs."""

    attempts: Attempts
    share: float


def stages_for(
    request: Request,
    actions: Actions,
    site: Site,
    inputs: DecisionInputs,
    learned: Optional[Recommendation],
    whole: Outcome,
) -> list[Stage]:
    """The collector's attempts by memory, as far as they are shorter than the job's own walltime.

    `whole` is what the job gets without them. Phases come at other times on another server type or with other CPUs,
    and a job that swaps has a slowdown to answer for, so none of those has any.
    """
    if not (inputs.reruns and inputs.by_phase and inputs.knowledge and learned and learned.source is Source.PREDICTED):
        return []
    if actions.memory_limit == MemoryLimit.RESERVATION:  # its ceiling would not stay
        return []
    types, granted = possible_server_types(site, request.placement), whole.granted
    estimate = inputs.knowledge.on(types[0]) if len(types) == 1 else None
    plan = estimate.walltime if estimate and estimate.predict_mib else None
    own_s = whole.attempts[-1][0] if whole.attempts else number(granted.walltime_s)
    if not (estimate and plan and plan.reruns == inputs.reruns and own_s and number(granted.reservation_mib)):
        return []
    is_spread = (
        number(granted.hosts) or request.notation.least_hosts
    ) > 1 or request.notation.reservation.per == "gpus"
    if is_spread or learned.trial_cap_mib or (number(granted.cpus) or 1) != (plan.cpus or 1):
        return []
    too_long = [at for at, stage in enumerate(plan.stages) if stage.request_s >= own_s]
    return list(plan.stages[: min(too_long, default=None)])


def for_phase(learned: Recommendation, phase: Optional[Phase], inputs: DecisionInputs) -> Recommendation:
    """The learned value for one attempt."""
    if not (phase and learned.mib and phase.share < 1):
        return learned
    mib = min(max(math.ceil(phase.share * learned.mib), inputs.floor_mib or 0), learned.mib)
    return replace(learned, mib=mib, reason=f"{learned.reason}; its first attempt needs {phase.share:.0%} of that")
