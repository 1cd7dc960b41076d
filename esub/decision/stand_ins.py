"""Chooses whose runs size a job: its own, or while those are too few, the runs of jobs like it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Optional

from jobcache.learning import margin
from jobcache.learning.r_predict import ANY_SERVER_TYPE, MIN_RUNS, Estimate, Knowledge


class Basis(enum.Enum):
    """Whose runs an estimate is made of, the most telling first."""

    OWN = "own"
    VARIANT = "variant"  # those of its own that had the same data
    EARLIER = "earlier"  # under the signature that release ab691ba gave it
    IMPORTED = "imported"
    POOL = "pool"
    FAMILY = "family"


class Chosen(NamedTuple):
    """An estimate as it applies to one job."""

    basis: Basis
    estimate: Estimate


MARGINS = {Basis.POOL: margin.POOL, Basis.FAMILY: margin.FAMILY}  # the bases that are other jobs


def choose(
    server_type: str,
    own: Optional[Knowledge],
    others: Iterable[tuple[Basis, Optional[Knowledge]]],
    min_runs: int,
    variant: Optional[str],
) -> Optional[Chosen]:
    """Others stand in only where they have a value, and the job's own runs do not contradict it."""
    mine = own.on(server_type) if own else None
    chosen = _of_own(mine, min_runs, variant) if mine else None
    if mine and (mine.runs >= max(min_runs, MIN_RUNS) or mine.suspended or mine.failed_mib):
        return chosen
    for basis, knowledge in others:
        theirs = knowledge.on(ANY_SERVER_TYPE if basis is Basis.IMPORTED else server_type) if knowledge else None
        if theirs is None:
            continue
        theirs = _after(theirs, min_runs)
        if basis in MARGINS:
            if theirs.predict_mib is None or (chosen and (chosen.estimate.predict_mib or chosen.estimate.suspended)):
                continue
            theirs = _widened(theirs, MARGINS[basis])
        own_runs, own_mib = (mine.runs, mine.demand_mib or 0) if mine else (0, 0)
        if theirs.predict_mib and theirs.runs > own_runs and theirs.predict_mib >= own_mib:
            return Chosen(basis, theirs)
        chosen = chosen or Chosen(basis, theirs)
    return chosen


def _of_own(estimate: Estimate, min_runs: int, variant: Optional[str]) -> Chosen:
    estimate = _after(estimate, min_runs)
    for each in estimate.variants if estimate.predict_mib else ():
        if each.name == variant and each.runs >= min_runs and each.predict_mib < (estimate.predict_mib or 0):
            sized = replace(estimate, runs=each.runs, demand_mib=each.demand_mib, predict_mib=each.predict_mib)
            # What trials and a line found is of all variants together.
            return Chosen(
                Basis.VARIANT, replace(sized, input_mib=each.input_mib, fit=None, evidence=None, hot_mib=None)
            )
    return Chosen(Basis.OWN, estimate)


def _after(estimate: Estimate, min_runs: int) -> Estimate:
    """The collector estimates for MIN_RUNS, and the policy may ask for another number."""
    value = estimate.predict_mib or estimate.early_mib
    if value is None:
        return estimate
    if estimate.runs < min_runs:
        return replace(estimate, predict_mib=None, withheld=f"{estimate.runs} of the {min_runs} good runs needed")
    return estimate if estimate.predict_mib else replace(estimate, predict_mib=value, withheld=None)


def _widened(estimate: Estimate, factor: float) -> Estimate:
    """Other jobs' runs give no line, no trials and no raise."""
    predict_mib = math.ceil(factor * (estimate.predict_mib or 0))
    return replace(estimate, predict_mib=predict_mib, fit=None, evidence=None, hot_mib=None, needed_mib=None)
