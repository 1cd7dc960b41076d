"""Chooses whose runs size a job: its own, or while those are too few, the runs of jobs like it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple, Optional

from jobcache.learning import margin
from jobcache.learning.r_predict import ANY_SERVER_TYPE, Estimate, Knowledge
from jobcore.codec import changed


class Basis(enum.Enum):
    """Whose runs an estimate is made of, the most telling first. After these comes the prior."""

    VARIANT = "variant"  # its own runs that had the same data
    OWN = "own"
    EARLIER = "earlier"  # under the signature that it had before an upgrade
    IMPORTED = "imported"
    POOL = "pool"
    FAMILY = "family"

    @property
    def is_of_other_jobs(self) -> bool:
        return self is Basis.POOL or self is Basis.FAMILY


class Chosen(NamedTuple):
    """An estimate as it applies to one job."""

    basis: Basis
    estimate: Estimate


def choose(
    server_type: str,
    sources: Iterable[tuple[Basis, Optional[Knowledge]]],
    min_runs: int,
    variant: Optional[str],
    *,
    is_harmless: bool,
) -> Optional[Chosen]:
    """Return the first estimate that has a value, and that covers all that the ones before it have seen.

    One of the job's own that is suspended ends the search. With no such estimate it returns the job's first, which says
    why it has no value. Unless a low guess `is_harmless`, only the job's own completed runs count.
    """
    first: Optional[Chosen] = None
    seen_mib = 0.0
    for basis, knowledge in sources:
        found = knowledge and knowledge.on(ANY_SERVER_TYPE if basis is Basis.IMPORTED else server_type)
        if not found or (not is_harmless and basis.is_of_other_jobs):
            continue
        chosen = _as_it_applies(basis, _for_min_runs(found, min_runs, is_harmless=is_harmless), min_runs, variant)
        if (chosen.estimate.predict_mib or -1) >= seen_mib:
            return chosen
        if not basis.is_of_other_jobs:
            if found.suspended:
                return chosen
            first, seen_mib = first or chosen, max(seen_mib, found.demand_mib or 0)
    return first


def _as_it_applies(basis: Basis, estimate: Estimate, min_runs: int, variant: Optional[str]) -> Chosen:
    """Narrow the job's own estimate to its variant. Other jobs' runs get a wider margin, and no line or trials."""
    if basis.is_of_other_jobs and estimate.predict_mib:
        mib = math.ceil(margin.BORROWED * estimate.predict_mib)
        return Chosen(basis, changed(estimate, predict_mib=mib, fit=None, evidence=None, hot_mib=None, needed_mib=None))
    for each in estimate.variants if basis is Basis.OWN else ():
        if each.name == variant and each.runs >= min_runs and each.predict_mib < (estimate.predict_mib or 0):
            sized = changed(estimate, runs=each.runs, demand_mib=each.demand_mib, predict_mib=each.predict_mib)
            # The trials and the fitted line cover all variants together, so they do not hold for one.
            return Chosen(
                Basis.VARIANT, changed(sized, input_mib=each.input_mib, fit=None, evidence=None, hot_mib=None)
            )
    return Chosen(basis, estimate)


def _for_min_runs(estimate: Estimate, min_runs: int, *, is_harmless: bool) -> Estimate:
    """Give or withhold R_predict by the policy's `min_runs`, since the collector estimates for MIN_RUNS."""
    value, runs = estimate.predict_mib or estimate.early_mib, estimate.runs - (0 if is_harmless else estimate.cut_short)
    if value is None:
        return estimate
    if runs < min_runs:
        return changed(estimate, runs=runs, predict_mib=None, withheld=f"{runs} of the {min_runs} good runs needed")
    return estimate if estimate.predict_mib else changed(estimate, predict_mib=value, withheld=None)
