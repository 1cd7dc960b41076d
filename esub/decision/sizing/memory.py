"""Chooses the learned reservation for one job: a pin, R_opt, R_predict or the prior."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import least_hosts
from esub.decision.job_variables import SLOWDOWN_LIMIT
from esub.decision.sizing import below_demand, prior
from esub.decision.stand_ins import Basis, Chosen
from esub.policy.model import Actions, Reservation
from esub.request import Request
from esub.scheduler import registry
from jobcache.learning import margin
from jobcache.learning.r_predict import MIN_RUNS, Estimate
from jobcore.records import Kept, Source
from jobcore.resources import UNKNOWN, number
from jobcore.site.model import DEFAULT_SERVER_TYPE, Site
from jobcore.units import format_mib

PROBED = "asked for by `jobfit tune` or `jobfit profile`"
NOT_BELOW = "not below its demand, since "
HELD_BACK = "it is held back for the control group"
FALLS_TO_PRIOR = (Kept.TOO_FEW_RUNS, Kept.LARGER, Kept.CANNOT_LEARN)  # the job is of no known kind
_WALLTIME_MARGIN = 1.2
_SAME_INPUT = 1.25


class Recommendation(NamedTuple):
    """A learned reservation, with what the sidecar has to do to a job that gets it."""

    mib: Optional[int]
    reason: str  # the evidence, or why there is no value
    predict_mib: Optional[int] = None
    resident_cap: bool = False  # whether to cap resident memory at the reservation
    gives_way: bool = False
    trial_cap_mib: Optional[int] = None
    slowdown_limit: Optional[float] = None
    note: Optional[str] = None
    needed_mib: Optional[int] = None  # what a high-risk signature should ask for
    source: Optional[Source] = None
    not_below_demand: Optional[str] = None  # why it stays above its demand, if it could have gone below
    below_demand: bool = False
    demand_mib: Optional[int] = None  # set for a job that gives way
    kept: Optional[Kept] = None  # why the job keeps its request, if it does


NOTHING = Recommendation(None, "")


def no_value(kept: Kept, reason: str) -> Recommendation:
    """Return the recommendation for a job that gets no learned value."""
    return Recommendation(None, reason, kept=kept)


class Grounds(NamedTuple):
    """The runs that stand for a job on one server type."""

    chosen: Optional[Chosen]
    refusal: Optional[Recommendation]  # why they cannot size it


def grounds_for(request: Request, inputs: DecisionInputs, server_types: Iterable[str]) -> dict[str, Grounds]:
    """Return the grounds on each server type, by which the job's memory, CPUs and time are all sized."""
    found = {}
    for name in server_types:
        chosen = inputs.choose(name)
        found[name] = Grounds(chosen, why_not_sized(request, inputs, name, chosen))
    return found


def learned_value(
    request: Request, site: Site, inputs: DecisionInputs, actions: Actions, grounds: dict[str, Grounds]
) -> Recommendation:
    """Return the reservation that history supports for this job, or the reason why there is none."""
    types = tuple(grounds)
    # A probe measures one command for its own user, so it needs no signature that could be learned from.
    judged = replace(inputs, unlearnable=None) if inputs.probe else inputs
    if barrier := judged.barrier(request, actions):
        return no_value(Kept.CANNOT_LEARN, barrier)
    if inputs.out_of_bounds:
        return no_value(Kept.SCHEDULER_LIMITS, inputs.out_of_bounds)
    if probe := inputs.probe:
        if probe.kind == "fits":
            return Recommendation(probe.mib, PROBED, source=Source.PROBED)
        refusal = _why_not_below_demand(request, site, inputs, actions, types)
        if refusal is None and types == (probe.server_type,):
            probed = Recommendation(probe.mib, PROBED, source=Source.PROBED, below_demand=True)
            return probed._replace(resident_cap=probe.kind == "cap", slowdown_limit=SLOWDOWN_LIMIT)
        unprobed = replace(inputs, probe=None, draw=1.0)
        learned = learned_value(request, site, unprobed, actions, grounds_for(request, unprobed, types))
        return _kept_above_demand(learned, refusal or "it may land on another server type")
    if inputs.held_back:
        return no_value(Kept.CONTROL, HELD_BACK)
    present = [chosen.estimate for chosen, _ in grounds.values() if chosen]
    learned = _from_runs(request, site, inputs, actions, grounds, present)
    if learned.kept in FALLS_TO_PRIOR and (guessed := prior.memory_mib(request.resources, inputs)):
        learned = Recommendation(*guessed, predict_mib=guessed[0], source=Source.PRIOR)
    if learned.mib is not None and inputs.floor_mib and inputs.floor_mib > learned.mib:
        reason = f"{learned.reason}; raised to {format_mib(inputs.floor_mib)} for the memory that its command names"
        learned = Recommendation(inputs.floor_mib, reason, learned.predict_mib, source=learned.source)
    needed = max([estimate.needed_mib or 0 for estimate in present], default=0)
    return learned._replace(needed_mib=needed) if needed else learned


def _kept_above_demand(learned: Recommendation, refusal: str) -> Recommendation:
    return learned._replace(note=f"{NOT_BELOW}{refusal}", not_below_demand=refusal)


def _from_runs(
    request: Request,
    site: Site,
    inputs: DecisionInputs,
    actions: Actions,
    grounds: dict[str, Grounds],
    present: list[Estimate],
) -> Recommendation:
    if retried := why_retried(request, inputs):
        return no_value(Kept.AFTER_FAILURE, retried)
    learned = predicted = _predicted(inputs, grounds)
    if pin := inputs.pinned_mib:
        learned = Recommendation(pin, f"pinned at {format_mib(pin)}", predicted.mib, source=Source.PINNED)
    may_swap = not pin and predicted.mib and actions.reservation == Reservation.OPTIMAL and not inputs.floor_mib
    has_trials = may_swap and any(estimate.evidence or estimate.hot_mib for estimate in present)
    if has_trials and all(_is_like_its_trials(estimate, inputs) for estimate in present):
        learned = _optimal(request, site, inputs, actions, predicted, present)
    return learned


def _is_like_its_trials(estimate: Estimate, inputs: DecisionInputs) -> bool:
    fresh = margin.staleness(estimate.latest, inputs.now) == 1
    enough = estimate.runs >= min(inputs.min_runs, MIN_RUNS)
    return fresh and enough and not estimate.fit and input_growth(estimate, inputs) <= _SAME_INPUT


def input_growth(estimate: Estimate, inputs: DecisionInputs) -> float:
    """Return the job's input divided by the largest input of the estimate's runs, or 1 if either is unknown."""
    if inputs.input_mib is None or not estimate.input_mib:
        return 1.0
    return inputs.input_mib / estimate.input_mib


def _why_not_below_demand(
    request: Request, site: Site, inputs: DecisionInputs, actions: Actions, types: tuple[str, ...]
) -> Optional[str]:
    if actions.reservation != Reservation.OPTIMAL:
        return "the policy does not say `reservation: optimal` for it"
    if actions.ties_limit:
        return "its limit is tied to its reservation"
    if not inputs.may_go_below_demand:
        return "the steward goes no lower than R_predict"
    if no_swap := registry.get(request.scheduler).memory_limits.why_no_swap(site, inputs.measured):
        return no_swap
    if least_hosts(request, request.resources) > 1 or request.resources.reservation_mib is UNKNOWN:
        return "it may run on several hosts"
    return next(filter(None, map(inputs.swap_lack, types)), None)


def _optimal(
    request: Request,
    site: Site,
    inputs: DecisionInputs,
    actions: Actions,
    predicted: Recommendation,
    estimates: list[Estimate],
) -> Recommendation:
    """Return the safest R_opt over the server types, perhaps with a trial of a lower one, or else `predicted`."""
    budget = below_demand.budget_of(actions)
    best = below_demand.safest_optimum(estimates, budget)
    cap = below_demand.safest_trial_cap_mib(estimates, actions, inputs.draw)
    if best is None and cap is None:
        return predicted
    limit = max(2 * budget, best.slowdown if best else 0)
    types = tuple(estimate.server_type for estimate in estimates)
    refusal = _why_not_below_demand(request, site, inputs, actions, types) or _why_too_slow(request, estimates, limit)
    if refusal:
        return _kept_above_demand(predicted, refusal) if best else predicted
    note = f"drawn for a trial under a resident cap of {format_mib(cap)}" if cap else None
    learned = predicted._replace(trial_cap_mib=cap, slowdown_limit=limit, note=note)
    return _at_optimum(learned, best, estimates) if best else learned


def _why_too_slow(request: Request, estimates: list[Estimate], slowdown: float) -> Optional[str]:
    longest_s = max(estimate.elapsed_s or 0 for estimate in estimates)
    walltime_s = number(request.resources.walltime_s)
    if walltime_s and _WALLTIME_MARGIN * (1 + slowdown) * longest_s > walltime_s:
        return "a slowed run might not fit its walltime"
    return None


def _at_optimum(learned: Recommendation, best: below_demand.Optimum, estimates: list[Estimate]) -> Recommendation:
    learned = learned._replace(
        mib=best.mib, reason=best.reason, resident_cap=best.capped, source=Source.OPTIMAL, below_demand=True
    )
    if best.tuned:
        return learned._replace(slowdown_limit=SLOWDOWN_LIMIT)
    demand_mib = math.ceil(max(estimate.demand_mib or 0 for estimate in estimates))
    return learned._replace(gives_way=True, demand_mib=demand_mib)


def why_retried(request: Request, inputs: DecisionInputs) -> Optional[str]:
    """Return why the job may be another try after a failure, and so has to get what it asks for, or None."""
    for estimate in inputs.own_estimates:
        if estimate.failed_on_less:
            return estimate.withheld
        if estimate.failed_mib and (request.resources.memory_mib or 0) > estimate.failed_mib:
            return f"it asks for more than the {format_mib(estimate.failed_mib)} with which a run failed"
    return None


def why_not_sized(
    request: Request, inputs: DecisionInputs, server_type: str, chosen: Optional[Chosen]
) -> Optional[Recommendation]:
    """Return why the runs on this server type cannot size the job, or None if they can."""
    where = _where(server_type)
    if unknown := None if inputs.probe else inputs.why_no_signature(request):
        return no_value(Kept.CANNOT_LEARN, unknown)
    if chosen is None:
        return no_value(Kept.TOO_FEW_RUNS, f"no run of this kind has finished{where if inputs.sources else ''} yet")
    estimate = chosen.estimate
    if estimate.predict_mib is None:
        is_too_few = not estimate.suspended and estimate.runs < max(inputs.min_runs, MIN_RUNS)
        return no_value(Kept.TOO_FEW_RUNS if is_too_few else Kept.AFTER_FAILURE, f"{estimate.withheld}{where}")
    if retried := why_retried(request, inputs):
        return no_value(Kept.AFTER_FAILURE, retried)
    unlike = _unlike(request, inputs, estimate)
    if not unlike:
        return None
    if chosen.basis is Basis.POOL:  # the figures are other users'
        return no_value(Kept.TOO_FEW_RUNS, "it has no runs of its own, and is larger than the shared ones")
    if chosen.basis is Basis.FAMILY:
        return no_value(Kept.TOO_FEW_RUNS, f"it has no runs of its own, and is unlike its family: {unlike}")
    return no_value(Kept.LARGER, unlike)


def _where(server_type: str) -> str:
    return "" if server_type == DEFAULT_SERVER_TYPE else f" on {server_type}"


def _unlike(request: Request, inputs: DecisionInputs, estimate: Estimate) -> Optional[str]:
    if estimate.usual_mib and (request.resources.memory_mib or 0) > estimate.usual_mib:
        return f"it asks for more than the usual {format_mib(estimate.usual_mib)}"
    if estimate.cpus and (number(request.resources.cpus) or 0) > estimate.cpus:
        return f"it asks for more CPUs than the {estimate.cpus} of its earlier runs"
    # A workflow's step stays the same work from a pilot to the real data, so its value grows with them.
    if (grown := input_growth(estimate, inputs)) > margin.REACH and not inputs.in_workflow:
        return f"its input is more than twice the largest of its earlier runs: {grown:,.1f} times as large"
    return None


def _predicted(inputs: DecisionInputs, grounds: dict[str, Grounds]) -> Recommendation:
    """Return the largest R_predict over the server types that the job may land on."""
    best = NOTHING
    for name, (chosen, refusal) in grounds.items():
        if refusal:
            return refusal
        assert chosen
        mib, reason = r_predict_for(chosen.estimate, inputs, _where(name), chosen.basis)
        if mib > (best.mib or 0):
            best = Recommendation(mib, reason, mib, source=Source.PREDICTED)
    return best


def whose_runs(count: int, basis: Basis, where: str = "") -> str:
    """Describe the runs behind a value. The size of a pool is left out, since its runs are other users'."""
    runs = "1 run" if count == 1 else f"{count} runs"
    if basis is Basis.POOL:
        return f"shared runs{where}"
    whose = " on the same data" if basis is Basis.VARIANT else " of its family" if basis is Basis.FAMILY else ""
    return f"{runs}{whose}{where}"


def r_predict_for(
    estimate: Estimate, inputs: DecisionInputs, where: str = "", basis: Basis = Basis.OWN
) -> tuple[int, str]:
    """Return the R_predict in MiB, adjusted for the job's input and the estimate's age, and the reason."""
    mib, demand = float(estimate.predict_mib or 0), format_mib(estimate.demand_mib or 0)
    runs = whose_runs(estimate.runs, basis, where)
    added = "a wider margin" if basis is Basis.FAMILY else "a margin"
    reason = f"R_predict: the largest demand of {runs} was {demand}, plus {added}"
    if basis is Basis.POOL:
        reason = f"R_predict: from {runs}, plus a wider margin"
    if estimate.imported:
        runs = f"{estimate.runs} imported runs"
        reason = f"R_predict: the largest peak of {runs} was {demand}, plus a wider margin"
    if estimate.fit and inputs.input_mib is not None:
        mib = estimate.fit.at(min(inputs.input_mib, estimate.input_mib or 0))
        reason = (
            f"R_predict: the demand of {runs} followed their input, and this one's is {format_mib(inputs.input_mib)}"
        )
    if inputs.guesses_for_all and (thin_mib := margin.with_thin_margin(estimate.demand_mib or 0)) < mib:
        of_runs = f"from {runs}" if basis is Basis.POOL else f"the largest demand of {runs} was {demand}"
        mib, reason = thin_mib, f"{of_runs}, plus 15%"
    if (grown := input_growth(estimate, inputs)) > 1:
        mib *= grown
    if grown > 1.005:
        reason += f"; times {grown:.2f} for a larger input than any of them had"
    if (stale := margin.staleness(estimate.latest, inputs.now)) > 1:
        mib, reason = mib * stale, f"{reason}; times {stale:.2f} since the latest is over a month old"
    return math.ceil(mib), reason
