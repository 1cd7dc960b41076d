"""Works out whether a running job may be followed, and between which reservations."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Optional

from esub.decision import job_bounds, within_bounds
from esub.decision.inputs import DecisionInputs
from esub.decision.sizing.memory import input_growth, r_predict_for, why_not_sized
from esub.decision.stand_ins import Basis
from esub.policy.model import Actions
from esub.request import Request
from esub.scheduler import registry
from jobcache.learning import margin
from jobcache.learning.r_predict import MIN_RUNS, Estimate
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobcore.site.bounds import Per
from jobcore.site.model import Site
from jobfit.steward.following.rule import Bounds


def may_follow(request: Request, actions: Actions, outcome: Outcome, *, both_ways: bool) -> bool:
    """Whether the policy asks for it, and the job's decision left it one reservation that can change by itself."""
    granted = outcome.granted
    if not (actions.follow_running and number(granted.reservation_mib)) or outcome.rejected:
        return False
    if outcome.attempt_mib:  # its walltime plan follows its phases already
        return False
    chosen = (change.source for change in outcome.changes if change.field == "reservation_mib")
    if any(source in (Source.OPTIMAL, Source.PINNED, Source.PROBED) for source in chosen):
        return False
    if (number(granted.hosts) or request.notation.least_hosts) > 1:
        return False
    # An update turns Slurm's memory for each CPU or GPU into one for the node, and a requeue would keep it so.
    return both_ways or (actions.keeps_limit and request.notation.reservation.per not in ("cpus", "gpus"))


def bounds_of(
    request: Request,
    actions: Actions,
    site: Site,
    inputs: DecisionInputs,
    own: Outcome,
    server_type: str,
    *,
    both_ways: bool,
) -> Bounds:
    """`own` is the decision on the job with nothing learned."""
    own_mib, estimate = own.granted.memory_mib or 0, inputs.knowledge.on(server_type) if inputs.knowledge else None
    site_limits = job_bounds.bounds_of(request, site)
    barrier = inputs.barrier(request, actions) or within_bounds.why_not_lowered(request, own.granted, site_limits)
    if reason := barrier or _why_kept(inputs, estimate, own_mib):
        return as_it_started(own_mib, reason, both_ways=both_ways)
    least_mib = max(_policy_floor(actions, own), _scheduler_floor(request, own, site_limits), inputs.floor_mib or 0)
    # A scheduler that holds limits writes them anew at a change, as it does for a step, and kills what lies above.
    limits = registry.get(request.scheduler).memory_limits
    if floor := limits.floor(site, inputs.knowledge, {server_type: estimate}, own_mib, starts_steps=True):
        least_mib = max(least_mib, floor.mib)
    if both_ways:
        return Bounds(least_mib, own_mib, both_ways=True)
    chosen = inputs.choose(server_type)
    is_own = chosen and chosen.basis in (Basis.OWN, Basis.VARIANT) and estimate and estimate.runs >= MIN_RUNS
    if not (is_own and chosen and estimate) or why_not_sized(request, inputs, server_type, chosen):
        return Bounds(least_mib, own_mib, both_ways=False)
    if estimate.levelled_off and 1 < input_growth(chosen.estimate, inputs) <= margin.REACH:
        inputs = replace(inputs, input_mib=chosen.estimate.input_mib)
    predict_mib, reason = r_predict_for(chosen.estimate, inputs, basis=chosen.basis)
    return Bounds(least_mib, own_mib, False, predict_mib, reason, estimate.decline)


def as_it_started(own_mib: int, reason: str, *, both_ways: bool) -> Bounds:
    """For a job that is not to be lowered, and that gets back what has been taken wherever it can."""
    return Bounds(own_mib, own_mib, both_ways, least_reason=f"what it started with, since {reason}")


def _why_kept(inputs: DecisionInputs, estimate: Optional[Estimate], own_mib: int) -> Optional[str]:
    if inputs.pinned_mib:
        return "its signature is pinned"
    if estimate and (estimate.suspended or own_mib > (estimate.failed_mib or math.inf)):
        return "a run of its kind has failed"
    return None


def _scheduler_floor(request: Request, own: Outcome, limits: job_bounds.JobBounds) -> int:
    """Return the least reservation that the job's queue, QOS and association take."""
    minima = (bound for bound, _ in limits.bounds if bound.field == "reservation_mib" and bound.per is not Per.MINUTES)
    return max(((bound.least or 0) * job_bounds.parts_of(bound, request, own.granted) for bound in minima), default=0)


def _policy_floor(actions: Actions, own: Outcome) -> int:
    floors = []
    if isinstance(actions.never_below, float):
        floors.append(math.ceil(actions.never_below * (own.granted.memory_mib or 0)))
    elif isinstance(actions.never_below, int):
        floors.append(actions.never_below)
    if isinstance(actions.min_memory_mib, int):
        floors.append(actions.min_memory_mib)
    if isinstance(actions.memory_per_cpu_mib, int):
        floors.append(actions.memory_per_cpu_mib * (number(own.granted.cpus) or 1))
    return max(floors, default=0)
