"""Whether what is known about a kind of job may size this one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision import below_demand
from esub.decision.probe import SLOWDOWN_LIMIT, Probe
from esub.policy import Actions
from esub.request import Placement, Request
from jobcache.learning import margin
from jobcache.learning.r_predict import ANY_SERVER_TYPE, MIN_RUNS, NO_REPORT, Estimate, Knowledge
from jobcache.records import Reruns
from jobcache.resources import UNKNOWN, UNLIMITED, describe, number
from jobcache.site import DEFAULT_SERVER_TYPE, Site
from jobcache.units import format_mib

PROBED = "asked for by `jobfit tune` or `jobfit profile`"
NOT_BELOW = "not below its demand, since "
HELD_BACK = "it is held back for the control group"
_WALLTIME_MARGIN = 1.2
_SAME_INPUT = 1.25


@dataclass(frozen=True)
class DecisionInputs:
    """Everything that the decision knows beyond the request."""

    knowledge: Optional[Knowledge] = None
    floor_mib: Optional[int] = None  # from a heap size or the like in the command
    unlearnable: Optional[str] = None
    opted_out: bool = False
    probe: Optional[Probe] = None
    swap_lack: Callable[[str], Optional[str]] = lambda server_type: NO_REPORT
    draw: float = 1.0  # a random number below 1, which picks the runs for trials
    imported: Optional[Knowledge] = None  # of jobs like it, from the scheduler's accounting
    input_mib: Optional[float] = None
    now: Optional[float] = None
    held_back: bool = False
    reruns: Optional[Reruns] = None
    no_reruns: str = "the job does not say that it may be run again"
    starts_steps: bool = False  # its script or its engine shows that it does

    def on(self, server_type: str) -> Optional[Estimate]:
        """Imported runs stand in while there are too few of its own, and those do not contradict them."""
        own = self.knowledge.on(server_type) if self.knowledge else None
        theirs = self.imported.on(ANY_SERVER_TYPE) if self.imported else None
        if own is None or theirs is None:
            return own or theirs
        agrees = not own.suspended and not own.failed_mib and (own.demand_mib or 0) <= (theirs.predict_mib or 0)
        return theirs if agrees and own.runs < MIN_RUNS else own


@dataclass(frozen=True)
class Recommendation:
    mib: Optional[int]
    reason: str  # the evidence, or why there is no value
    predict_mib: Optional[int] = None
    resident_cap: bool = False  # at the reservation
    gives_way: bool = False
    trial_cap_mib: Optional[int] = None
    slowdown_limit: Optional[float] = None
    note: Optional[str] = None
    needed_mib: Optional[int] = None  # of a high-risk signature


def possible_server_types(site: Site, placement: Placement) -> tuple[str, ...]:
    if not site.server_types:
        return (DEFAULT_SERVER_TYPE,)
    named = {site.server_type_of(host) for host in placement.hosts}
    if DEFAULT_SERVER_TYPE in named:  # perhaps a host group, which could hold anything
        named.clear()
    wanted = {name for name in placement.features if any(name in kind.features for kind in site.server_types)}
    possible = tuple(
        kind.name
        for kind in site.server_types
        if (not named or kind.name in named)
        and wanted.issubset(kind.features)
        and (not kind.queues or not placement.queues or any(queue in kind.queues for queue in placement.queues))
    )
    return possible or (next((kind.name for kind in site.server_types if not kind.hosts), DEFAULT_SERVER_TYPE),)


def learned_value(request: Request, site: Site, known: DecisionInputs, actions: Actions) -> Recommendation:
    if known.opted_out and actions.allow_opt_out is not False:
        return Recommendation(None, "the job opted out")
    types = possible_server_types(site, request.placement)
    if (probe := known.probe) and not (request.keeps_request or unfit_shape(request)):
        if probe.kind == "fits":
            return Recommendation(probe.mib, PROBED)
        refusal = _why_not_below_demand(request, site, known, actions, types)
        if refusal is None and types == (probe.server_type,):
            return Recommendation(probe.mib, PROBED, resident_cap=probe.kind == "cap", slowdown_limit=SLOWDOWN_LIMIT)
        learned = learned_value(request, site, replace(known, probe=None, draw=1.0), actions)
        return replace(learned, note=f"{NOT_BELOW}{refusal or 'it may land on another server type'}")
    if barrier := request.keeps_request or unfit_shape(request) or known.unlearnable:
        return Recommendation(None, barrier)
    if known.held_back:
        return Recommendation(None, HELD_BACK)
    if known.knowledge is None and known.imported is None:
        return Recommendation(None, "no run of this kind has finished yet")
    estimates = {name: known.on(name) for name in types}
    learned = _from_runs(request, site, known, actions, estimates)
    needed = max([estimate.needed_mib or 0 for estimate in estimates.values() if estimate], default=0)
    return replace(learned, needed_mib=needed) if needed else learned


def _from_runs(
    request: Request, site: Site, known: DecisionInputs, actions: Actions, estimates: dict[str, Optional[Estimate]]
) -> Recommendation:
    present = list(filter(None, estimates.values()))
    if retried := next(filter(None, (_retried(request, estimate) for estimate in present)), None):
        return Recommendation(None, retried)
    predicted = _predicted(request, known, estimates)
    pin = (known.knowledge and known.knowledge.pinned_mib) or (known.imported and known.imported.pinned_mib)
    learned = Recommendation(pin, f"pinned at {format_mib(pin)}", predicted.mib) if pin else predicted
    may_swap = not pin and predicted.mib and actions.reservation == "optimal" and not known.floor_mib
    if may_swap and all(_is_like_its_trials(estimate, known) for estimate in present):
        learned = _optimal(request, site, known, actions, predicted, present)
    if learned.mib is not None and known.floor_mib and known.floor_mib > learned.mib:
        reason = f"{learned.reason}; raised to {format_mib(known.floor_mib)} for the memory that its command names"
        return Recommendation(known.floor_mib, reason, learned.predict_mib)
    return learned


def _is_like_its_trials(estimate: Estimate, known: DecisionInputs) -> bool:
    fresh = margin.staleness(estimate.latest, known.now) == 1
    return fresh and not estimate.fit and _growth(estimate, known) <= _SAME_INPUT


def _growth(estimate: Estimate, known: DecisionInputs) -> float:
    if known.input_mib is None or estimate.input_mib is None:
        return 1.0
    return margin.growth(known.input_mib, estimate.input_mib, estimate.fit)


def _why_not_below_demand(
    request: Request, site: Site, known: DecisionInputs, actions: Actions, types: tuple[str, ...]
) -> Optional[str]:
    if actions.reservation != "optimal":
        return "the policy does not say `reservation: optimal` for it"
    if actions.memory_limit == "reservation":
        return "its limit is tied to its reservation"
    if request.scheduler == "slurm" and _limits_swap(site):
        return "Slurm limits its swap (ConstrainSwapSpace)"
    if (
        number(request.resources.hosts) or request.form.least_hosts
    ) > 1 or request.resources.reservation_mib is UNKNOWN:
        return "it may run on several hosts"
    return next(filter(None, map(known.swap_lack, types)), None)


def _limits_swap(site: Site) -> bool:
    config = site.slurm.config
    return config.swap_pct is not None if config else site.slurm.constrain_ram


def _optimal(
    request: Request,
    site: Site,
    known: DecisionInputs,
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
    caps = [below_demand.trial_cap_mib(estimate, budget, share, known.draw) for estimate in estimates]
    cap = max(filter(None, caps), default=None) if budget else None
    if best is None and cap is None:
        return predicted
    limit = max(2 * budget, best.slowdown if best else 0)
    refusal = _why_not_below_demand(request, site, known, actions, tuple(e.server_type for e in estimates))
    longest_s, walltime_s = max(e.elapsed_s or 0 for e in estimates), number(request.resources.walltime_s)
    if not refusal and walltime_s and _WALLTIME_MARGIN * (1 + limit) * longest_s > walltime_s:
        refusal = "a slowed run might not fit its walltime"
    if refusal:
        return replace(predicted, note=f"{NOT_BELOW}{refusal}" if best else None)
    learned = replace(predicted, mib=best.mib, reason=best.reason, resident_cap=best.capped) if best else predicted
    return replace(
        learned,
        gives_way=bool(best and not best.tuned),
        trial_cap_mib=cap,
        slowdown_limit=SLOWDOWN_LIMIT if best and best.tuned else limit,
        note=f"drawn for a trial under a resident cap of {format_mib(cap)}" if cap else None,
    )


def unfit_shape(request: Request) -> Optional[str]:
    asked = request.resources
    if request.interactive:
        return "an interactive job can do anything"
    if (number(asked.hosts) or request.form.least_hosts) > 1 and request.form.limit is not None:
        return "it runs on several hosts, and LSF starts the sidecar's watch on only the first"
    if asked.reservation_mib in (UNKNOWN, UNLIMITED) and asked.memory_mib is None:
        return f"its reservation is {describe('reservation_mib', asked.reservation_mib)}"
    return None


def _retried(request: Request, estimate: Estimate) -> Optional[str]:
    if estimate.failed_on_less:
        return estimate.withheld
    if estimate.failed_mib and (request.resources.memory_mib or 0) > estimate.failed_mib:
        return f"it asks for more than the {format_mib(estimate.failed_mib)} with which a run failed"
    return None


def _predicted(request: Request, known: DecisionInputs, estimates: dict[str, Optional[Estimate]]) -> Recommendation:
    """The safest value over the server types that the job may land on."""
    best = Recommendation(None, "")
    for name, estimate in estimates.items():
        where = "" if name == DEFAULT_SERVER_TYPE else f" on {name}"
        if estimate is None:
            return Recommendation(None, f"no run of this kind has finished{where} yet")
        if estimate.predict_mib is None:
            return Recommendation(None, f"{estimate.withheld}{where}")
        if estimate.usual_mib and (request.resources.memory_mib or 0) > estimate.usual_mib:
            return Recommendation(None, f"it asks for more than the usual {format_mib(estimate.usual_mib)}")
        if estimate.cpus and (number(request.resources.cpus) or 0) > estimate.cpus:
            return Recommendation(None, f"it asks for more CPUs than the {estimate.cpus} of its earlier runs")
        if _growth(estimate, known) > margin.REACH:
            sizes = f"{format_mib(known.input_mib or 0)} against {format_mib(estimate.input_mib or 0)}"
            return Recommendation(None, f"its input is more than twice the largest of its earlier runs, {sizes}")
        mib, reason = _r_predict(estimate, known, where)
        if mib > (best.mib or 0):
            best = Recommendation(mib, reason, mib)
    return best


def _r_predict(estimate: Estimate, known: DecisionInputs, where: str) -> tuple[int, str]:
    mib, demand = float(estimate.predict_mib or 0), format_mib(estimate.demand_mib or 0)
    reason = f"R_predict: the largest demand of {estimate.runs} runs{where} was {demand}, plus a margin"
    if estimate.imported:
        reason = f"R_predict: the largest peak of {estimate.runs} imported runs was {demand}, plus a wider margin"
    if estimate.fit and known.input_mib is not None:
        mib = estimate.fit.at(min(known.input_mib, estimate.input_mib or 0))
        size = format_mib(known.input_mib)
        reason = f"R_predict: the demand of {estimate.runs} runs{where} followed their input, and this one's is {size}"
    if (grown := _growth(estimate, known)) > 1:
        mib, reason = mib * grown, f"{reason}; times {grown:.2f} for a larger input than any of them had"
    if (stale := margin.staleness(estimate.latest, known.now)) > 1:
        mib, reason = mib * stale, f"{reason}; times {stale:.2f} since the latest is over a month old"
    return math.ceil(mib), reason


# Released names.
Known = DecisionInputs
Learned = Recommendation
