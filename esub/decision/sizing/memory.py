"""Chooses the learned reservation for one job from the estimates for its kind: R_predict, R_opt or a pin."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.probe import SLOWDOWN_LIMIT
from esub.decision.server_types import possible_server_types
from esub.decision.sizing import below_demand
from esub.decision.stand_ins import Basis, Chosen
from esub.policy.model import Actions, MemoryLimit, Reservation
from esub.request import Request
from esub.scheduler import registry
from jobcache.learning import margin
from jobcache.learning.r_predict import MIN_RUNS, Estimate
from jobcore.records import Source
from jobcore.resources import UNKNOWN, number
from jobcore.site.model import DEFAULT_SERVER_TYPE, Site
from jobcore.units import format_mib

PROBED = "asked for by `jobfit tune` or `jobfit profile`"
NOT_BELOW = "not below its demand, since "
HELD_BACK = "it is held back for the control group"
_WALLTIME_MARGIN = 1.2
_SAME_INPUT = 1.25


@dataclass(frozen=True)
class Recommendation:
    """A learned reservation, with what the sidecar has to do to a job that gets it."""

    mib: Optional[int]
    reason: str  # the evidence, or why there is no value
    predict_mib: Optional[int] = None
    resident_cap: bool = False  # at the reservation
    gives_way: bool = False
    trial_cap_mib: Optional[int] = None
    slowdown_limit: Optional[float] = None
    note: Optional[str] = None
    needed_mib: Optional[int] = None  # of a high-risk signature
    source: Optional[Source] = None
    not_below_demand: Optional[str] = None  # why not, where it could have gone there
    below_demand: bool = False
    demand_mib: Optional[int] = None  # of a job that gives way


def learned_value(request: Request, site: Site, inputs: DecisionInputs, actions: Actions) -> Recommendation:
    """The reservation that history supports for this job, or the reason why there is none."""
    types = possible_server_types(site, request.placement)
    # A probe measures one command for its own user, so it needs no signature that could be learned from.
    if barrier := (replace(inputs, unlearnable=None) if inputs.probe else inputs).barrier(request, actions):
        return Recommendation(None, barrier)
    if probe := inputs.probe:
        if probe.kind == "fits":
            return Recommendation(probe.mib, PROBED, source=Source.PROBED)
        refusal = _why_not_below_demand(request, site, inputs, actions, types)
        if refusal is None and types == (probe.server_type,):
            probed = Recommendation(probe.mib, PROBED, source=Source.PROBED, below_demand=True)
            return replace(probed, resident_cap=probe.kind == "cap", slowdown_limit=SLOWDOWN_LIMIT)
        learned = learned_value(request, site, replace(inputs, probe=None, draw=1.0), actions)
        return _kept_above_demand(learned, refusal or "it may land on another server type")
    if inputs.held_back:
        return Recommendation(None, HELD_BACK)
    if not inputs.sources:
        return Recommendation(None, "no run of this kind has finished yet")
    choices = {name: inputs.choose(name) for name in types}
    learned = _from_runs(request, site, inputs, actions, choices)
    needed = max([chosen.estimate.needed_mib or 0 for chosen in choices.values() if chosen], default=0)
    return replace(learned, needed_mib=needed) if needed else learned


def _kept_above_demand(learned: Recommendation, refusal: str) -> Recommendation:
    return replace(learned, note=f"{NOT_BELOW}{refusal}", not_below_demand=refusal)


def _from_runs(
    request: Request, site: Site, inputs: DecisionInputs, actions: Actions, choices: dict[str, Optional[Chosen]]
) -> Recommendation:
    present = [chosen.estimate for chosen in choices.values() if chosen]
    if retried := next(filter(None, (_retried(request, estimate) for estimate in present)), None):
        return Recommendation(None, retried)
    predicted, pin = _predicted(request, inputs, choices), inputs.pinned_mib
    learned = (
        Recommendation(pin, f"pinned at {format_mib(pin)}", predicted.mib, source=Source.PINNED) if pin else predicted
    )
    may_swap = not pin and predicted.mib and actions.reservation == Reservation.OPTIMAL and not inputs.floor_mib
    if may_swap and all(_is_like_its_trials(estimate, inputs) for estimate in present):
        learned = _optimal(request, site, inputs, actions, predicted, present)
    if learned.mib is not None and inputs.floor_mib and inputs.floor_mib > learned.mib:
        reason = f"{learned.reason}; raised to {format_mib(inputs.floor_mib)} for the memory that its command names"
        return Recommendation(inputs.floor_mib, reason, learned.predict_mib, source=learned.source)
    return learned


def _is_like_its_trials(estimate: Estimate, inputs: DecisionInputs) -> bool:
    fresh = margin.staleness(estimate.latest, inputs.now) == 1
    enough = estimate.runs >= min(inputs.min_runs, MIN_RUNS)
    return fresh and enough and not estimate.fit and input_growth(estimate, inputs) <= _SAME_INPUT


def input_growth(estimate: Estimate, inputs: DecisionInputs) -> float:
    """The size of the job's input over the largest of the estimate's runs, and 1 where either is unknown."""
    if inputs.input_mib is None or not estimate.input_mib:
        return 1.0
    return inputs.input_mib / estimate.input_mib


def _why_not_below_demand(
    request: Request, site: Site, inputs: DecisionInputs, actions: Actions, types: tuple[str, ...]
) -> Optional[str]:
    if actions.reservation != Reservation.OPTIMAL:
        return "the policy does not say `reservation: optimal` for it"
    if actions.memory_limit == MemoryLimit.RESERVATION:
        return "its limit is tied to its reservation"
    if no_swap := registry.get(request.scheduler).memory_limits.why_no_swap(site, inputs.measured):
        return no_swap
    if (
        number(request.resources.hosts) or request.notation.least_hosts
    ) > 1 or request.resources.reservation_mib is UNKNOWN:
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
    """The safest R_opt over the server types, and perhaps a trial of a lower one."""
    if not any(estimate.evidence or estimate.hot_mib for estimate in estimates):
        return predicted
    budget = below_demand.DEFAULT_BUDGET if actions.slowdown_budget is None else actions.slowdown_budget
    share = below_demand.DEFAULT_TRIAL_SHARE if actions.trial_share is None else actions.trial_share
    optima = [below_demand.optimum(estimate, budget) for estimate in estimates]
    best = max(filter(None, optima), key=lambda found: found.mib) if all(optima) else None
    caps = [below_demand.trial_cap_mib(estimate, budget, share, inputs.draw) for estimate in estimates]
    cap = max(filter(None, caps), default=None) if budget else None
    if best is None and cap is None:
        return predicted
    limit = max(2 * budget, best.slowdown if best else 0)
    refusal = _why_not_below_demand(request, site, inputs, actions, tuple(e.server_type for e in estimates))
    longest_s, walltime_s = max(e.elapsed_s or 0 for e in estimates), number(request.resources.walltime_s)
    if not refusal and walltime_s and _WALLTIME_MARGIN * (1 + limit) * longest_s > walltime_s:
        refusal = "a slowed run might not fit its walltime"
    if refusal:
        return _kept_above_demand(predicted, refusal) if best else predicted
    learned = predicted
    if best:
        learned = replace(predicted, mib=best.mib, reason=best.reason, resident_cap=best.capped, source=Source.OPTIMAL)
    gives_way = bool(best and not best.tuned)
    return replace(
        learned,
        below_demand=best is not None,
        gives_way=gives_way,
        demand_mib=math.ceil(max(e.demand_mib or 0 for e in estimates)) if gives_way else None,
        trial_cap_mib=cap,
        slowdown_limit=SLOWDOWN_LIMIT if best and best.tuned else limit,
        note=f"drawn for a trial under a resident cap of {format_mib(cap)}" if cap else None,
    )


def _retried(request: Request, estimate: Estimate) -> Optional[str]:
    if estimate.failed_on_less:
        return estimate.withheld
    if estimate.failed_mib and (request.resources.memory_mib or 0) > estimate.failed_mib:
        return f"it asks for more than the {format_mib(estimate.failed_mib)} with which a run failed"
    return None


def why_not_sized(
    request: Request, inputs: DecisionInputs, server_type: str, chosen: Optional[Chosen]
) -> Optional[str]:
    """Why the runs on this server type cannot size the job, or None if they can."""
    where = _where(server_type)
    if chosen is None:
        return f"no run of this kind has finished{where} yet"
    if chosen.estimate.predict_mib is None:
        return f"{chosen.estimate.withheld}{where}"
    unlike = _retried(request, chosen.estimate) or _unlike(request, inputs, chosen.estimate)
    if unlike and chosen.basis is Basis.POOL:  # the figures are other users'
        return "it has no runs of its own, and is larger than the shared ones"
    if unlike and chosen.basis is Basis.FAMILY:
        return f"it has no runs of its own, and is unlike its family: {unlike}"
    return unlike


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


def _predicted(request: Request, inputs: DecisionInputs, choices: dict[str, Optional[Chosen]]) -> Recommendation:
    """The safest value over the server types that the job may land on."""
    best = Recommendation(None, "")
    for name, chosen in choices.items():
        if (refusal := why_not_sized(request, inputs, name, chosen)) or chosen is None:
            return Recommendation(None, refusal or "")
        mib, reason = r_predict_for(chosen.estimate, inputs, _where(name), chosen.basis)
        if mib > (best.mib or 0):
            best = Recommendation(mib, reason, mib, source=Source.PREDICTED)
    return best


def whose_runs(count: int, basis: Basis, where: str = "") -> str:
    """Words for the runs behind a value. They give no figure of a pool."""
    runs = f"{count} run{'s' * (count != 1)}"
    others = {
        Basis.VARIANT: f"{runs} on the same data",
        Basis.FAMILY: f"{runs} of its family",
        Basis.POOL: "shared runs",
    }
    return others.get(basis, runs) + where


def r_predict_for(
    estimate: Estimate, inputs: DecisionInputs, where: str = "", basis: Basis = Basis.OWN
) -> tuple[int, str]:
    """An estimate's R_predict, adjusted for this job's input and for its own age, with the reason."""
    mib, demand = float(estimate.predict_mib or 0), format_mib(estimate.demand_mib or 0)
    runs = whose_runs(estimate.runs, basis, where)
    reason = f"R_predict: the largest demand of {runs} was {demand}, plus a {'wider ' * (basis is Basis.FAMILY)}margin"
    if basis is Basis.POOL:
        reason = f"R_predict: from {runs}, plus a wider margin"
    if estimate.imported:
        reason = f"R_predict: the largest peak of {estimate.runs} imported runs was {demand}, plus a wider margin"
    if estimate.fit and inputs.input_mib is not None:
        mib = estimate.fit.at(min(inputs.input_mib, estimate.input_mib or 0))
        reason = (
            f"R_predict: the demand of {runs} followed their input, and this one's is {format_mib(inputs.input_mib)}"
        )
    if (grown := input_growth(estimate, inputs)) > 1:
        mib *= grown
        reason += f"; times {grown:.2f} for a larger input than any of them had" if grown > 1.005 else ""
    if (stale := margin.staleness(estimate.latest, inputs.now)) > 1:
        mib, reason = mib * stale, f"{reason}; times {stale:.2f} since the latest is over a month old"
    return math.ceil(mib), reason
