"""Reserves for a job the CPUs that it uses on average, under `cpus: predicted`. Its bursts borrow the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.decision.sizing import below_demand, prior
from esub.decision.sizing.memory import (
    FALLS_TO_PRIOR,
    HELD_BACK,
    PROBED,
    Grounds,
    Recommendation,
    whose_runs,
    why_retried,
)
from esub.decision.stand_ins import Basis, Chosen
from esub.policy.matching import MergedRules
from esub.policy.model import Actions
from esub.scheduler.interface import Unprotected
from jobcore.records import Kept, Source
from jobcore.resources import ABSENT, number
from jobcore.units import round_up

_CPUS_IN_A_CORE = 2
_GPU_BUDGET = 0.02  # the share of a run for which its GPUs may have to wait for its CPUs


class _Advice(NamedTuple):
    cpus: Optional[int]
    reason: str  # the evidence, or why there is no number
    source: Source = Source.PREDICTED


def size_cpus(
    rewrite: Rewrite,
    rules: MergedRules,
    inputs: DecisionInputs,
    grounds: Iterable[Grounds],
    unprotected: Optional[Unprotected],
) -> None:
    """Lower the job's CPUs to what it needs on any of the server types, or note why not."""
    asked, step = number(rewrite.now.cpus) or 0, rewrite.request.notation.cpu_step
    if not rules.actions.sizes_cpus or asked <= 1:
        return
    if asked <= step:
        rewrite.keep_cpus("it has one for each task, and tasks are never changed")
        return
    if refusal := _why_kept(rewrite, rules.actions, inputs):
        rewrite.keep_cpus(refusal)
        return
    each = [_advise(rewrite, rules.actions, inputs, *each) for each in grounds]
    cpus, reason, source = max(each, key=lambda advice: advice.cpus or float("inf"))
    gpus = number(rewrite.now.gpus) or 0
    if cpus and gpus > 1 and cpus < gpus * _CPUS_IN_A_CORE:
        # Steps that have a GPU each cannot overlap, so each needs a core of its own to run beside the others.
        cpus, reason = gpus * _CPUS_IN_A_CORE, f"{reason}, but it keeps a core for each GPU"
    if cpus is None or round_up(cpus, step) >= asked:
        rewrite.keep_cpus(reason)
    elif unprotected:
        rewrite.keep_cpus(unprotected.reason)
    else:
        rewrite.set("cpus", cpus, rules.source["cpus"].name, reason, source=source)


def _why_kept(rewrite: Rewrite, actions: Actions, inputs: DecisionInputs) -> Optional[str]:
    """Return what rules out fewer CPUs whatever the job's runs show, or None."""
    request, now = rewrite.request, rewrite.now
    if barrier := inputs.barrier(request, actions) or inputs.out_of_bounds or rewrite.why_fixed("cpus"):
        return barrier
    if inputs.held_back or inputs.probe:
        return HELD_BACK if inputs.held_back else f"its size is {PROBED}"
    if retried := why_retried(request, inputs):
        return retried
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


def _advise(
    rewrite: Rewrite,
    actions: Actions,
    inputs: DecisionInputs,
    chosen: Optional[Chosen],
    refusal: Optional[Recommendation],
) -> _Advice:
    """Return the CPUs by the runs that size the job's memory, or else by the prior with half the budget.

    A job with GPUs keeps the CPUs for its bursts too, since those feed its GPUs, and no prior can tell what they need.
    """
    has_gpus = rewrite.now.gpus not in (ABSENT, 0)
    request, budget = rewrite.request, below_demand.budget_of(actions)
    if refusal and refusal.kept not in FALLS_TO_PRIOR:
        return _Advice(None, refusal.reason)
    # Runs that failed leave the memory in doubt, but show how busy the job keeps its CPUs.
    is_own = chosen is not None and chosen.basis is Basis.OWN
    is_telling = not refusal or (is_own and inputs.guesses_for_all and refusal.kept is Kept.TOO_FEW_RUNS)
    need = chosen.estimate.cpu_need if chosen and is_telling else None
    if chosen and need and need.runs >= inputs.min_runs and (cpus := need.to_reserve(budget)):
        runs = whose_runs(need.runs, Basis.OWN if chosen.basis is Basis.VARIANT else chosen.basis)
        if has_gpus and (feeding := need.fewest(_GPU_BUDGET, _GPU_BUDGET)) > cpus:
            return _Advice(feeding, f"by {runs}, its GPUs would wait for it with fewer than {feeding}")
        return _Advice(cpus, f"by the mean use of {runs}, it needs {cpus}")
    if not has_gpus and (guessed := prior.guess(request.resources, inputs, "cpus")):
        cpus = math.ceil(guessed.share * (number(request.resources.cpus) or 1) / (1 + budget / 2))
        return _Advice(max(cpus, 1), guessed.reason("CPUs"), Source.PRIOR)
    runs_text = f"{need.runs if need else 0} of the {inputs.min_runs} runs with a CPU profile needed"
    return _Advice(None, refusal.reason if refusal else runs_text)
