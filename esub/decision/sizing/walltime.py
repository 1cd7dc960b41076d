"""Gives a job that may be run again a planned sequence of attempts, each with its walltime and perhaps its memory."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import least_hosts, possible_server_types
from esub.decision.rewrite import Rewrite
from esub.decision.sizing.memory import Recommendation
from esub.policy.model import Actions
from esub.request import Request
from jobcache.learning.walltime.planning import MIN_JOBS, Stage, WalltimePlan
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobcore.site.model import Site
from jobcore.units import format_seconds, round_up

Attempts = tuple[tuple[int, bool], ...]


def in_minutes(planned: Attempts, own_s: int) -> Attempts:
    """Round the attempts up to whole minutes, and keep only those that are shorter than the job's own walltime."""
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
    """Set the walltime of the plan's first attempt. Return all attempts, of which the last has the job's own.

    `by_memory` takes the place of the plan's own attempts.
    """
    own_s = number(rewrite.now.walltime_s)
    knowledge, types = inputs.knowledge or inputs.earlier, possible_server_types(site, rewrite.request.placement)
    estimates = [knowledge.on(name) if knowledge else None for name in types]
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
    listed = ", ".join(_describe(*attempt) for attempt in attempts)
    reason = f"the first of a sequence planned from {slowest.jobs} jobs: {listed}"
    return tuple(attempts) if rewrite.set("walltime_s", attempts[0][0], rule, reason) else ()


def _describe(seconds: int, checkpoint: bool) -> str:
    return f"{format_seconds(seconds)} with a checkpoint" if checkpoint else format_seconds(seconds)


class Phase(NamedTuple):
    """A plan whose attempts have their own memory, and the share of R_predict that one of its attempts needs."""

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
    """Return the planned attempts that have their own memory and are shorter than the job's walltime.

    `whole` is what the job gets without them. There are none for a job that swaps, or that may run on another server
    type or with other CPUs than the plan was made for, since its phases would come at other times.
    """
    if not (inputs.reruns and inputs.by_phase and learned and learned.source is Source.PREDICTED):
        return []
    if learned.trial_cap_mib or actions.ties_limit:  # a tied ceiling would fall too
        return []
    plan, granted = _sole_plan(request, site, inputs), whole.granted
    own_s = whole.attempts[-1][0] if whole.attempts else number(granted.walltime_s)
    if not (plan and own_s and number(granted.reservation_mib)):
        return []
    is_spread = least_hosts(request, granted) > 1 or request.notation.reservation.per == "gpus"
    if is_spread or (number(granted.cpus) or 1) != (plan.cpus or 1):
        return []
    return list(itertools.takewhile(lambda stage: stage.request_s < own_s, plan.stages))


def _sole_plan(request: Request, site: Site, inputs: DecisionInputs) -> Optional[WalltimePlan]:
    """Return the job's own plan, if it can land on only one server type and the plan was made for its consent."""
    types = possible_server_types(site, request.placement)
    estimate = inputs.knowledge.on(types[0]) if inputs.knowledge and len(types) == 1 else None
    plan = estimate.walltime if estimate and estimate.predict_mib else None
    return plan if plan and plan.reruns == inputs.reruns else None


def for_phase(learned: Recommendation, phase: Optional[Phase], inputs: DecisionInputs) -> Recommendation:
    """Scale a learned value down to what one attempt's phase needs."""
    if not (phase and learned.mib and phase.share < 1):
        return learned
    mib = min(max(math.ceil(phase.share * learned.mib), inputs.floor_mib or 0), learned.mib)
    return learned._replace(mib=mib, reason=f"{learned.reason}; its first attempt needs {phase.share:.0%} of that")
