"""Says why a decision left a job as it asked, in words that many jobs share."""

from __future__ import annotations

from esub.decision.ceiling import lowest_safe
from esub.decision.decide import Decision
from esub.decision.inputs import DecisionInputs
from esub.decision.server_types import possible_server_types
from esub.decision.sizing.memory import learned_value
from esub.policy.model import Actions
from esub.request import Request
from jobcore.resources import Resources, number
from jobcore.site.model import Site

TOO_FEW = "too few runs of its kind had finished"


def is_lowered(asked: Resources, granted: Resources) -> bool:
    less_memory = (granted.memory_mib or asked.memory_mib or 0) < (asked.memory_mib or 0)
    return less_memory or (number(granted.cpus) or 1) < (number(asked.cpus) or 1)


def why_kept(request: Request, actions: Actions, site: Site, inputs: DecisionInputs, decision: Decision) -> str:
    if decision.outcome.rejected:
        return "the policy refuses it"
    if not actions.learns:
        return "no rule of the policy sizes it"
    if barrier := inputs.barrier(request, actions):
        return barrier
    learned_mib, asked_mib = learned_value(request, site, inputs, actions).mib, request.resources.memory_mib or 0
    if learned_mib is None:
        estimates = [inputs.on(name) for name in possible_server_types(site, request.placement)]
        if all(estimate and estimate.predict_mib for estimate in estimates):
            return "it asks for more than its earlier runs did, or has more input"
        failed = any(estimate and (estimate.suspended or estimate.failed_on_less) for estimate in estimates)
        return "an earlier run of its kind failed" if failed else TOO_FEW
    if learned_mib >= asked_mib:
        return "it needs about what it asks for"
    floor = lowest_safe(request, actions, site, inputs, asked_mib)
    if floor is None or floor.mib < asked_mib:
        return "a minimum or a ratio of the policy holds it up"
    return "it starts steps, at each of which Slurm limits it to its reservation" if floor.for_steps else floor.reason
