"""Chooses a running job's next reservation from its use so far and from earlier runs, for the steward and replay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional

from esub.decision import job_bounds, within_bounds
from esub.decision.inputs import DecisionInputs
from esub.decision.protection import why_unprotected
from esub.decision.sizing.memory import input_growth, r_predict_for, why_not_sized
from esub.decision.stand_ins import Basis
from esub.policy.model import Actions
from esub.request import Request
from jobcache.learning import margin
from jobcache.learning.phases import WINDOW_ROUNDS, Decline, Use
from jobcache.learning.r_predict import MIN_RUNS, Estimate
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobcore.site.bounds import Per
from jobcore.site.model import Site
from jobcore.units import format_mib, format_seconds

MARGIN, HEADROOM_MIB = 1.25, 128
NEAR = 0.9
# Where a reservation can rise again, a wider gap keeps it from going to and fro.
WORTH_LOWERING_BOTH_WAYS, WORTH_LOWERING = 0.8, 0.9
MOST_CHANGES = 64  # to the reservation of one job


@dataclass(frozen=True)
class Bounds:
    """The range in which a running job's reservation may move, and what earlier runs suggest for it."""

    least_mib: int
    most_mib: int  # its own request
    both_ways: bool  # whether the scheduler can also raise a running job
    predict_mib: Optional[int] = None  # what a submission would get now, from runs of its own kind
    predict_reason: str = ""
    decline: Optional[Decline] = None
    least_reason: str = "the least that the policy allows"


class Held(NamedTuple):
    """A job's reservations so far, the first being the one that it started with, and the age of the last."""

    mibs: Sequence[int]
    since_s: float


class Wish(NamedTuple):
    """A new reservation, with its evidence."""

    mib: int
    reason: str


def next_reservation(use: Use, held: Held, bounds: Bounds, round_s: float) -> Optional[Wish]:
    """Return a running job's new reservation, or None while the present one will do."""
    present, least = held.mibs[-1], min(bounds.least_mib, held.mibs[0])
    if bounds.both_ways and (rise := _rise(use, held, bounds)) and rise.mib >= least:
        return rise
    if bounds.both_ways and present < least:
        return Wish(least, bounds.least_reason)
    if len(held.mibs) >= MOST_CHANGES - 1 or min(use.watched_s, held.since_s) < _settling_s(held, round_s):
        return None
    wish = _by_own_use(use, round_s) if bounds.both_ways else _by_earlier_runs(use, bounds)
    worth = WORTH_LOWERING_BOTH_WAYS if bounds.both_ways else WORTH_LOWERING
    if wish is None or max(wish.mib, bounds.least_mib) > min(worth * present, present - HEADROOM_MIB):
        return None
    return wish if wish.mib >= bounds.least_mib else Wish(bounds.least_mib, f"{wish.reason}; it may go no lower")


def _covering(mib: float) -> int:
    return math.ceil(MARGIN * mib) + HEADROOM_MIB


def _rise(use: Use, held: Held, bounds: Bounds) -> Optional[Wish]:
    first, present, heading = held.mibs[0], held.mibs[-1], use.now_mib + use.growth_mib
    # The first reservation may be a learned one, which its job is meant to come close to.
    has_room = use.now_mib <= present if present == first else heading < NEAR * present
    if has_room or present >= bounds.most_mib:
        return None
    if len(held.mibs) >= MOST_CHANGES:
        return Wish(bounds.most_mib, f"its own request, since its reservation has changed {MOST_CHANGES} times")
    most = min(first, bounds.most_mib) if use.now_mib <= first and present < first else bounds.most_mib
    growing = ", and is growing" if use.growth_mib > HEADROOM_MIB else ""
    return Wish(min(_covering(heading), most), f"it holds {format_mib(use.now_mib)}{growing}")


def _settling_s(held: Held, round_s: float) -> float:
    """Return how long a job waits to be lowered: a window, doubled for each lowering that was taken back."""
    mibs = held.mibs
    taken_back = sum(before > low < after for before, low, after in zip(mibs, mibs[1:], mibs[2:]))
    return WINDOW_ROUNDS * round_s * 2.0**taken_back


def _by_own_use(use: Use, round_s: float) -> Wish:
    span = format_seconds(WINDOW_ROUNDS * round_s)
    return Wish(
        _covering(use.recent_mib + use.growth_mib), f"it has held at most {format_mib(use.recent_mib)} for {span}"
    )


def _by_earlier_runs(use: Use, bounds: Bounds) -> Optional[Wish]:
    """Choose a reservation that cannot rise again from earlier runs. Return None if the job has outgrown them."""
    decline = bounds.decline
    if decline and decline.has_begun(use) and use.peak_mib <= MARGIN * decline.peak_mib:
        reason = f"its peak is past, and after theirs {decline.runs} runs held at most {format_mib(decline.after_mib)}"
        return Wish(_covering(max(decline.after_mib, use.now_mib)), reason)
    if bounds.predict_mib and use.peak_mib + use.growth_mib <= bounds.predict_mib:
        return Wish(bounds.predict_mib, bounds.predict_reason)
    return None


def may_follow(request: Request, actions: Actions, outcome: Outcome, *, both_ways: bool) -> bool:
    """Return whether the policy asks to follow the job, and the job has one reservation that can change alone."""
    granted = outcome.granted
    if not (actions.follow_running and number(granted.reservation_mib)) or outcome.rejected:
        return False
    if outcome.attempt_mib:  # its walltime plan follows its phases already
        return False
    chosen = (change.source for change in outcome.changes if change.field == "reservation_mib")
    if any(source in (Source.OPTIMAL, Source.PINNED, Source.PROBED) for source in chosen):
        return False
    if job_bounds.least_hosts(request, granted) > 1:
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
    """Return the bounds of a running job. `own` is the decision on the job with nothing learned."""
    own_mib, estimate = own.granted.memory_mib or 0, inputs.knowledge.on(server_type) if inputs.knowledge else None
    site_limits = job_bounds.bounds_of(request, site)
    barrier = inputs.barrier(request, actions) or within_bounds.why_not_lowered(request, own.granted, site_limits)
    if reason := barrier or _why_kept(inputs, estimate, own_mib):
        return as_it_started(own_mib, reason, both_ways=both_ways)
    if unprotected := why_unprotected(request, site, inputs, [server_type], site_limits, own.granted.walltime_s):
        return as_it_started(own_mib, unprotected.reason, both_ways=both_ways)
    least_mib = max(_policy_floor(actions, own), _scheduler_floor(request, own, site_limits), inputs.floor_mib or 0)
    if both_ways:
        return Bounds(least_mib, own_mib, both_ways=True)
    chosen = inputs.choose(server_type)
    is_own = chosen and chosen.basis in (Basis.OWN, Basis.VARIANT) and estimate and _has_enough(estimate)
    if not (is_own and chosen and estimate) or why_not_sized(request, inputs, server_type, chosen):
        return Bounds(least_mib, own_mib, both_ways=False)
    if estimate.levelled_off and 1 < input_growth(chosen.estimate, inputs) <= margin.REACH:
        inputs = replace(inputs, input_mib=chosen.estimate.input_mib)
    predict_mib, reason = r_predict_for(chosen.estimate, inputs, basis=chosen.basis)
    return Bounds(least_mib, own_mib, False, predict_mib, reason, estimate.decline)


def _has_enough(estimate: Estimate) -> bool:
    """Return whether enough runs have completed. One that was cut short, or still runs, may not have had its peak."""
    return estimate.runs - estimate.cut_short >= MIN_RUNS


def as_it_started(own_mib: int, reason: str, *, both_ways: bool) -> Bounds:
    """Return bounds under which a job is not lowered, and gets back what was taken if the scheduler allows."""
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
