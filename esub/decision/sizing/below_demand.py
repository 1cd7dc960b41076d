"""Finds R_opt, the lowest reservation below demand that the evidence supports, and picks runs to try a lower one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Optional

from esub.policy.model import Actions
from jobcache.learning.r_opt import Evidence, Trial
from jobcache.learning.r_predict import Estimate
from jobcore.units import format_mib

DEFAULT_BUDGET = 0.1
DEFAULT_TRIAL_SHARE = 0.2
STEP = 0.8
GOOD_TRIALS = 2
HOT_MARGIN = 1.15
GROWTH_S = 2.0  # memory that was only just allocated is in use, although no hot set counts it
_LEAST_STEP = 0.95
_SETTLED_SHARE = 0.1  # this share of the trials goes on once no lower step is left, to notice a change
_EASY, _HARM = 0.5, 2.0  # slowdowns, as multiples of the budget, that count as easy and as harm


@dataclass(frozen=True)
class Optimum:
    """An R_opt, with the slowdown that was measured at it."""

    mib: int
    reason: str
    slowdown: float
    tuned: bool = False
    capped: bool = False  # it was found with a resident cap, and holds only with one


def budget_of(actions: Actions) -> float:
    """Return the share by which the policy lets less memory or fewer CPUs slow a job."""
    return DEFAULT_BUDGET if actions.slowdown_budget is None else actions.slowdown_budget


def safest_optimum(estimates: list[Estimate], budget: float) -> Optional[Optimum]:
    """Return the largest R_opt of these estimates, or None unless each has one."""
    optima = [optimum(estimate, budget) for estimate in estimates]
    return max(filter(None, optima), key=lambda found: found.mib) if all(optima) else None


def safest_trial_cap_mib(estimates: list[Estimate], actions: Actions, draw: float) -> Optional[int]:
    """Return the largest resident cap that any of these estimates would try, or None for no trial."""
    budget, share = budget_of(actions), DEFAULT_TRIAL_SHARE if actions.trial_share is None else actions.trial_share
    if not budget:
        return None
    return max(filter(None, [trial_cap_mib(estimate, budget, share, draw) for estimate in estimates]), default=None)


def optimum(estimate: Estimate, budget: float) -> Optional[Optimum]:
    """Return the estimate's R_opt, or None if nothing is known to be cheaper than R_predict."""
    evidence, predicted = estimate.evidence, estimate.predict_mib
    if evidence is None or predicted is None:
        return None
    if (tuned := evidence.tuned) and tuned.reservation_mib < predicted:
        gone = predicted / tuned.reservation_mib - 1  # the slowdown at which nothing is gained
        if tuned.reservation_mib > _barred_mib(evidence, math.inf, max(gone, _HARM * tuned.slowdown)):
            reason = f"R_opt: `jobfit tune` found it cheapest, at {tuned.parallelism} jobs to a node"
            return Optimum(tuned.reservation_mib, reason, tuned.slowdown, tuned=True, capped=tuned.capped)
    floor = max(_barred_mib(evidence, budget, _HARM * budget), estimate.hot_mib or 0)
    good = _good_trials(evidence, budget)
    candidates = (_supported(mib, good) for mib in {trial.mib for trial in good if trial.mib > floor})
    gains = [found for found in candidates if found and _cost(found) < (estimate.demand_mib or 0)]
    return min(gains, key=_cost, default=None)


def first_estimate_mib(estimate: Estimate, budget: float) -> Optional[int]:
    """Guess R_opt from ordinary runs, or return None if they suggest no gain. No job gets the guess without trials.

    The job keeps its hot set and what it has just allocated, and pays for each MiB that has to go to swap.
    """
    if estimate.hot_mib is None or not estimate.demand_mib:
        return None
    mib = _least_mib(estimate)
    if estimate.swap_s_per_mib and estimate.elapsed_s:
        mib = max(mib, estimate.demand_mib - budget * estimate.elapsed_s / estimate.swap_s_per_mib)
    return math.ceil(mib) if mib <= _LEAST_STEP * estimate.demand_mib else None


def trial_cap_mib(estimate: Estimate, budget: float, share: float, draw: float) -> Optional[int]:
    """Return the resident cap to try on this run, a step below the present value and above the hot set, or None."""
    present = optimum(estimate, budget)
    if estimate.hot_mib is None or estimate.predict_mib is None or draw >= share or (present and present.tuned):
        return None
    evidence, settled = estimate.evidence or Evidence(), present.mib if present else estimate.demand_mib or 0
    barred = _barred_mib(evidence, budget, _HARM * budget)
    good = _good_trials(evidence, budget)
    # One easy trial is enough to look further: the next, on less, confirms it as well.
    level = min([settled, *(trial.mib for trial in good if trial.slowdown <= _EASY * budget and trial.mib > barred)])
    least = _least_mib(estimate) if good else first_estimate_mib(estimate, budget) or level
    lower = math.ceil(max(STEP * level, least))
    if barred >= lower:
        lower = math.ceil((barred + level) / 2)
    if lower <= _LEAST_STEP * level:
        return lower
    if level < settled:
        return math.ceil(level)
    return present.mib if present and draw < _SETTLED_SHARE * share else None


def side_of(draw: float, share: Optional[float]) -> tuple[bool, bool]:
    """Return whether a draw picks its run for a trial, before and after R_opt has settled."""
    share = DEFAULT_TRIAL_SHARE if share is None else share
    return draw < share, draw < _SETTLED_SHARE * share


def _good_trials(evidence: Evidence, budget: float) -> list[Trial]:
    return [trial for trial in evidence.trials if trial.kind != "packed" and trial.slowdown <= budget]


def _least_mib(estimate: Estimate) -> float:
    return HOT_MARGIN * (estimate.hot_mib or 0) + GROWTH_S * (estimate.growth_mib_s or 0)


def _barred_mib(evidence: Evidence, in_trial: float, when_packed: float) -> int:
    """Return the highest reservation that has been seen to do harm."""
    most = {"capped": in_trial, "packed": when_packed}
    slowed = (trial.mib for trial in evidence.trials if trial.slowdown > most.get(trial.kind, math.inf))
    return max([evidence.harm_mib or 0, *slowed])


def _supported(mib: int, good: list[Trial]) -> Optional[Optimum]:
    """Estimate the slowdown at `mib` from good trials at or below it. Return None if there are too few."""
    nearest = sorted((trial for trial in good if trial.mib <= mib), key=lambda trial: -trial.mib)[:GOOD_TRIALS]
    if len(nearest) < GOOD_TRIALS:
        return None
    slowdown = max(trial.slowdown for trial in nearest)
    reason = f"R_opt: {GOOD_TRIALS} runs held to {format_mib(mib)} or less were slowed by at most {slowdown:.0%}"
    return Optimum(mib, reason, slowdown)


def _cost(found: Optimum) -> float:
    return found.mib * (1 + found.slowdown)
