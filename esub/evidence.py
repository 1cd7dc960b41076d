"""Whether what is known about a kind of job may size this one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from esub.request import Placement, Request
from jobcache.predict import Estimate, Knowledge
from jobcache.resources import UNKNOWN, UNLIMITED, describe, number
from jobcache.site import DEFAULT_SERVER_TYPE, Site
from jobcache.units import format_mib


@dataclass(frozen=True)
class Known:
    """Everything that the decision knows beyond the request."""

    knowledge: Optional[Knowledge] = None
    floor_mib: Optional[int] = None  # from a heap size or the like in the command
    unlearnable: Optional[str] = None
    opted_out: bool = False


@dataclass(frozen=True)
class Learned:
    mib: Optional[int]
    reason: str  # the evidence, or why there is no value
    predict_mib: Optional[int] = None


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


def learned_value(request: Request, site: Site, known: Known, may_opt_out: bool) -> Learned:
    if known.opted_out and may_opt_out:
        return Learned(None, "the job opted out")
    if barrier := request.keeps_request or _unfit_shape(request) or known.unlearnable:
        return Learned(None, barrier)
    if known.knowledge is None:
        return Learned(None, "no run of this kind has finished yet")
    estimates = {name: known.knowledge.on(name) for name in possible_server_types(site, request.placement)}
    predicted = _predicted(request, estimates)
    retried = next(filter(None, (_retried(request, estimate) for estimate in estimates.values() if estimate)), None)
    if retried:
        return Learned(None, retried)
    pin = known.knowledge.pinned_mib
    learned = Learned(pin, f"pinned at {format_mib(pin)}", predicted.mib) if pin else predicted
    if learned.mib is not None and known.floor_mib and known.floor_mib > learned.mib:
        reason = f"{learned.reason}; raised to {format_mib(known.floor_mib)} for the memory that its command names"
        return Learned(known.floor_mib, reason, learned.predict_mib)
    return learned


def _unfit_shape(request: Request) -> Optional[str]:
    asked = request.resources
    if request.interactive:
        return "an interactive job can do anything"
    if (number(asked.hosts) or request.form.least_hosts) > 1:
        return "it runs on several hosts"
    if asked.reservation_mib in (UNKNOWN, UNLIMITED):
        return f"its reservation is {describe('reservation_mib', asked.reservation_mib)}"
    return None


def _retried(request: Request, estimate: Estimate) -> Optional[str]:
    if estimate.failed_mib and (request.resources.memory_mib or 0) > estimate.failed_mib:
        return f"it asks for more than the {format_mib(estimate.failed_mib)} with which a run failed"
    return None


def _predicted(request: Request, estimates: dict[str, Optional[Estimate]]) -> Learned:
    """The safest value over the server types that the job may land on."""
    best = Learned(None, "")
    for name, estimate in estimates.items():
        where = "" if name == DEFAULT_SERVER_TYPE else f" on {name}"
        if estimate is None:
            return Learned(None, f"no run of this kind has finished{where} yet")
        if estimate.predict_mib is None:
            return Learned(None, f"{estimate.withheld}{where}")
        if estimate.usual_mib and (request.resources.memory_mib or 0) > estimate.usual_mib:
            return Learned(None, f"it asks for more than the usual {format_mib(estimate.usual_mib)}")
        if estimate.cpus and (number(request.resources.cpus) or 0) > estimate.cpus:
            return Learned(None, f"it asks for more CPUs than the {estimate.cpus} of its earlier runs")
        if estimate.predict_mib > (best.mib or 0):
            demand = format_mib(estimate.demand_mib or 0)
            reason = f"R_predict: the largest demand of {estimate.runs} runs{where} was {demand}, plus a margin"
            best = Learned(estimate.predict_mib, reason, estimate.predict_mib)
    return best
