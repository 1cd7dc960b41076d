"""Gives a job the fewest CPUs that keep its time within the budget, under `cpus: predicted`."""

from __future__ import annotations

import math
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import possible_server_types
from esub.decision.rewrite import Rewrite
from esub.decision.sizing import below_demand
from esub.decision.sizing.memory import HELD_BACK, PROBED, input_growth, whose_runs, why_not_sized
from esub.decision.stand_ins import MARGINS, Basis, Chosen
from esub.policy.matching import MergedRules
from esub.policy.model import Actions
from jobcache.learning.r_predict import MIN_RUNS
from jobcore.records import Source
from jobcore.resources import ABSENT, number
from jobcore.site.model import Site
from jobcore.units import round_up

_STARVED = 2  # a run that was slowed by this many times the budget had too few CPUs
_ALL_TOLD = 0.2  # the share of the budget by which all runs together may be slowed
_WALLTIME_MARGIN = 2  # a walltime must be this many times the longest run


class _Advice(NamedTuple):
    cpus: Optional[int]
    reason: str  # the evidence, or why there is no number


def size_cpus(
    rewrite: Rewrite, rules: MergedRules, site: Site, inputs: DecisionInputs, default_s: Optional[int]
) -> None:
    """Lower the job's CPUs, or note why not. `default_s` is the walltime that it gets if it names none."""
    asked, step = number(rewrite.now.cpus) or 0, rewrite.request.notation.cpu_step
    if not rules.actions.sizes_cpus or asked <= 1:
        return
    if asked <= step:
        rewrite.keep_cpus("it has one for each task, and tasks are never changed")
        return
    if refusal := _why_kept(rewrite, rules.actions, inputs):
        rewrite.keep_cpus(refusal)
        return
    walltime_s = default_s if rewrite.now.walltime_s is ABSENT else number(rewrite.now.walltime_s)
    types = possible_server_types(site, rewrite.request.placement)
    each = [_advise(rewrite, rules.actions, inputs, name, walltime_s) for name in types]
    cpus, reason = max(each, key=lambda advice: advice.cpus or float("inf"))
    if cpus is None:
        rewrite.keep_cpus(reason)
    elif round_up(cpus, step) >= asked:
        rewrite.keep_cpus("fewer would slow it by more than the budget")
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
    if request.traits.counts_tasks and request.notation.cpu_step > 1:
        return "it lays out its tasks on cores"
    if inputs.starts_steps or not request.notation.cpus_may_shrink:
        return "it starts steps or tasks, which may ask for all of them"
    if now.memory_mib is None and not request.traits.reservation_is_optional:
        return "it names no memory, and its default may follow its CPUs"
    if (limit := request.notation.limit) and limit.per == "cpus":
        if number(now.limit_mib) is None:
            return "it names no memory limit, and its queue's would follow its CPUs"
        return rewrite.why_fixed("limit_mib")
    return None


def _advise(
    rewrite: Rewrite, actions: Actions, inputs: DecisionInputs, server_type: str, walltime_s: Optional[int]
) -> _Advice:
    chosen = inputs.choose(server_type)
    if refusal := why_not_sized(rewrite.request, inputs, server_type, chosen):
        return _Advice(None, refusal.reason)
    assert chosen
    estimate, need = chosen.estimate, chosen.estimate.cpu_need
    runs_needed = max(inputs.min_runs, MIN_RUNS) if chosen.basis is Basis.FAMILY else inputs.min_runs
    if need is None or need.runs < runs_needed:
        return _Advice(None, f"{need.runs if need else 0} of the {runs_needed} runs with a CPU profile needed")
    if estimate.steps is not False:
        return _Advice(None, "its earlier runs may have started steps, which may ask for all of them")
    budget = below_demand.budget_of(actions)
    if need.starved > _STARVED * budget:
        return _Advice(None, f"a run with fewer took {need.starved:.0%} longer, so it has its own until one ends well")
    allowed = _allowed(walltime_s, inputs, chosen, budget)
    if allowed < 0:
        return _Advice(None, "its walltime is under twice the time that it may need")
    cpus = need.fewest(allowed, _ALL_TOLD * budget)
    if chosen.basis in MARGINS and walltime_s:  # it must fit even if, unlike those jobs, it uses all that it asks for
        cpus = max(cpus, math.ceil((number(rewrite.now.cpus) or 1) * _longest_s(inputs, chosen) / walltime_s))
    runs = whose_runs(need.runs, Basis.OWN if chosen.basis is Basis.VARIANT else chosen.basis)
    return _Advice(cpus, f"by the CPU profile of {runs}, {cpus} would add at most {need.extra(cpus):.1%} to its time")


def _allowed(walltime_s: Optional[int], inputs: DecisionInputs, chosen: Chosen, budget: float) -> float:
    """Return the share by which the job may be slowed, which is never more than its walltime can spare.

    The budget is halved for a job that has no walltime, or that is sized from other jobs' runs.
    """
    if chosen.basis in MARGINS or walltime_s is None:
        budget /= 2
    return budget if walltime_s is None else min(budget, walltime_s / _longest_s(inputs, chosen) - 1)


def _longest_s(inputs: DecisionInputs, chosen: Chosen) -> float:
    """Return the seconds that the job's walltime has to leave room for, before any slowdown."""
    return _WALLTIME_MARGIN * max(chosen.estimate.elapsed_s or 0, 1) * max(input_growth(chosen.estimate, inputs), 1)
