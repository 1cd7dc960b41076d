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
    VARIANT = "variant"  # its own runs that had the same data
    EARLIER = "earlier"  # under the signature that it had before an upgrade
    IMPORTED = "imported"
    POOL = "pool"
    FAMILY = "family"


class Chosen(NamedTuple):
    """An estimate as it applies to one job."""

    basis: Basis
    estimate: Estimate


MARGINS = {Basis.POOL: margin.POOL, Basis.FAMILY: margin.FAMILY}  # the extra margin on the runs of other jobs


def choose(
    server_type: str,
    own: Optional[Knowledge],
    others: Iterable[tuple[Basis, Optional[Knowledge]]],
    min_runs: int,
    variant: Optional[str],
) -> Optional[Chosen]:
    """Choose the estimate for a job. A stand-in is used only if it has a value that the job's own runs support."""
    mine = own.on(server_type) if own else None
    chosen = _of_own(mine, min_runs, variant) if mine else None
    if mine and (mine.runs >= max(min_runs, MIN_RUNS) or mine.suspended or mine.failed_mib):
        return chosen
    for basis, knowledge in others:
        theirs = _stand_in(basis, knowledge, server_type, min_runs)
        if theirs is None:
            continue
        if basis in MARGINS and chosen and (chosen.estimate.predict_mib or chosen.estimate.suspended):
            continue
        own_runs, own_mib = (mine.runs, mine.demand_mib or 0) if mine else (0, 0)
        if theirs.predict_mib and theirs.runs > own_runs and theirs.predict_mib >= own_mib:
            return Chosen(basis, theirs)
        chosen = chosen or Chosen(basis, theirs)
    return chosen


def _stand_in(basis: Basis, knowledge: Optional[Knowledge], server_type: str, min_runs: int) -> Optional[Estimate]:
    """Return the estimate of a stand-in. Other jobs' runs get a wider margin, and no line, trials or raise."""
    found = knowledge.on(ANY_SERVER_TYPE if basis is Basis.IMPORTED else server_type) if knowledge else None
    if found is None:
        return None
    estimate = _for_min_runs(found, min_runs)
    if basis not in MARGINS:
        return estimate
    if estimate.predict_mib is None:
        return None
    predict_mib = math.ceil(MARGINS[basis] * estimate.predict_mib)
    return replace(estimate, predict_mib=predict_mib, fit=None, evidence=None, hot_mib=None, needed_mib=None)


def _of_own(estimate: Estimate, min_runs: int, variant: Optional[str]) -> Chosen:
    estimate = _for_min_runs(estimate, min_runs)
    for each in estimate.variants:
        if each.name == variant and each.runs >= min_runs and each.predict_mib < (estimate.predict_mib or 0):
            sized = replace(estimate, runs=each.runs, demand_mib=each.demand_mib, predict_mib=each.predict_mib)
            # The trials and the fitted line cover all variants together, so they do not hold for one.
            return Chosen(
                Basis.VARIANT, replace(sized, input_mib=each.input_mib, fit=None, evidence=None, hot_mib=None)
            )
    return Chosen(Basis.OWN, estimate)


def _for_min_runs(estimate: Estimate, min_runs: int) -> Estimate:
    """Give or withhold R_predict by the policy's `min_runs`, since the collector estimates for MIN_RUNS."""
    value = estimate.predict_mib or estimate.early_mib
    if value is None:
        return estimate
    if estimate.runs < min_runs:
        return replace(estimate, predict_mib=None, withheld=f"{estimate.runs} of the {min_runs} good runs needed")
    return estimate if estimate.predict_mib else replace(estimate, predict_mib=value, withheld=None)
