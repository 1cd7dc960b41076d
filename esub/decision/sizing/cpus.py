"""Gives a job the fewest CPUs that keep its time within the budget, under `cpus: predicted`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.decision.sizing import below_demand
from esub.decision.sizing.memory import HELD_BACK, PROBED, whose_runs, why_not_sized
from esub.decision.stand_ins import MARGINS, Basis
from esub.policy.matching import MergedRules
from esub.policy.model import Actions
from esub.scheduler.interface import Unprotected
from jobcache.learning.r_predict import MIN_RUNS
from jobcore.records import Source
from jobcore.resources import number
from jobcore.units import round_up

_ALL_TOLD = 0.2  # the share of the budget by which all runs together may be slowed
_CPUS_IN_A_CORE = 2


class _Advice(NamedTuple):
    cpus: Optional[int]
    reason: str  # the evidence, or why there is no number


def size_cpus(
    rewrite: Rewrite,
    rules: MergedRules,
    inputs: DecisionInputs,
    server_types: Iterable[str],
    unprotected: Optional[Unprotected],
) -> None:
    """Lower the job's CPUs to what it needs on any of these server types, or note why not."""
    asked, step = number(rewrite.now.cpus) or 0, rewrite.request.notation.cpu_step
    if not rules.actions.sizes_cpus or asked <= 1:
        return
    if asked <= step:
        rewrite.keep_cpus("it has one for each task, and tasks are never changed")
        return
    if refusal := _why_kept(rewrite, rules.actions, inputs):
        rewrite.keep_cpus(refusal)
        return
    each = [_advise(rewrite, rules.actions, inputs, name) for name in server_types]
    cpus, reason = max(each, key=lambda advice: advice.cpus or float("inf"))
    gpus = number(rewrite.now.gpus) or 0
    if cpus and gpus > 1 and cpus < gpus * _CPUS_IN_A_CORE:
        # Steps that have a GPU each cannot overlap, so each needs a core of its own to run beside the others.
        cpus, reason = gpus * _CPUS_IN_A_CORE, f"{reason}, but it keeps a core for each GPU"
    if cpus is None:
        rewrite.keep_cpus(reason)
    elif round_up(cpus, step) >= asked:
        rewrite.keep_cpus("fewer would slow it by more than the budget")
    elif unprotected:
        rewrite.keep_cpus(unprotected.reason)
    else:
        rewrite.set("cpus", cpus, rules.source["cpus"].name, reason, source=Source.PREDICTED)


def _why_kept(rewrite: Rewrite, actions: Actions, inputs: DecisionInputs) -> Optional[str]:
    """Return what rules out fewer CPUs whatever the job's runs show, or None."""
    request, now = rewrite.request, rewrite.now
    if barrier := inputs.barrier(request, actions) or inputs.out_of_bounds or rewrite.why_fixed("cpus"):
        return barrier
    if inputs.held_back or inputs.probe:
        return HELD_BACK if inputs.held_back else f"its size is {PROBED}"
    if now.hosts != 1:
        return "it may run on several hosts"
    if not request.notation.fits_steps:
        return "its steps could ask for all of them, which needs jobfit's cli_filter"
    if request.traits.counts_tasks and request.notation.cpu_step > 1:
        return "it lays out its tasks on cores"
    if now.memory_mib is None and not request.traits.reservation_is_optional:
        return "it names no memory, and its default may follow its CPUs"
    if (limit := request.notation.limit) and limit.per == "cpus":
        if number(now.limit_mib) is None:
            return "it names no memory limit, and its queue's would follow its CPUs"
        return rewrite.why_fixed("limit_mib")
    return None


def _advise(rewrite: Rewrite, actions: Actions, inputs: DecisionInputs, server_type: str) -> _Advice:
    chosen = inputs.choose(server_type)
    if refusal := why_not_sized(rewrite.request, inputs, server_type, chosen):
        return _Advice(None, refusal.reason)
    assert chosen
    need = chosen.estimate.cpu_need
    runs_needed = max(inputs.min_runs, MIN_RUNS) if chosen.basis is Basis.FAMILY else inputs.min_runs
    if need is None or need.runs < runs_needed:
        return _Advice(None, f"{need.runs if need else 0} of the {runs_needed} runs with a CPU profile needed")
    budget = below_demand.budget_of(actions)
    cpus = need.fewest(budget / 2 if chosen.basis in MARGINS else budget, _ALL_TOLD * budget)
    runs = whose_runs(need.runs, Basis.OWN if chosen.basis is Basis.VARIANT else chosen.basis)
    return _Advice(cpus, f"by the CPU profile of {runs}, {cpus} would add at most {need.extra(cpus):.1%} to its time")
