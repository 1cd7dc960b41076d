"""Learns R_predict from runs, for one user's signature on each server type."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning import cpus, margin
from jobcache.learning.cpus import CpuNeed
from jobcache.learning.margin import HEADROOM_MIB as HEADROOM_MIB
from jobcache.learning.margin import Fit
from jobcache.learning.margin import with_margin as with_margin
from jobcache.learning.phases import Decline, decline_of, has_levelled_off
from jobcache.learning.r_opt import Evidence
from jobcache.learning.samples import FAILED as FAILED
from jobcache.learning.samples import GOOD as GOOD
from jobcache.learning.samples import KILLED as KILLED
from jobcache.learning.samples import VOID as VOID
from jobcache.learning.samples import WINDOW as WINDOW
from jobcache.learning.samples import Sample as Sample
from jobcache.learning.samples import is_usable as is_usable
from jobcache.learning.samples import need_mib as need_mib
from jobcache.learning.samples import outcome_of as outcome_of
from jobcache.learning.samples import sample_of as sample_of
from jobcache.learning.samples import saw_less as saw_less
from jobcache.learning.samples import was_given_less as was_given_less
from jobcache.learning.variants import Variant, variants_of
from jobcache.learning.walltime.planning import WalltimePlan
from jobcore.records import Run, SchedulerLimits

MIN_RUNS = 3
HISTORY = 100  # the runs whose peaks count, since a rare peak shows only in many runs
MAX_AGE_S = 90 * 86400  # before the latest run
ANY_SERVER_TYPE = "any"  # that of imported runs
NO_REPORT = "no sidecar has reported swap"
HIGH_WASTE, HIGH_RISK = "high-waste", "high-risk"
GROUPS_UID = (1 << 32) - 1  # families and pools are kept under this, which no user can have
SwapLacks = tuple[tuple[str, Optional[str]], ...]  # each server type, with why it cannot swap or None if it can
_ALWAYS_KEPT = 5
_SHIFT = 1.5
_WASTEFUL, _RISKY, _AFTER_KILL = 2.0, 0.9, 1.5


@dataclass(frozen=True)
class Estimate:
    """What has been learned about one signature on one server type."""

    server_type: str
    runs: int  # usable ones that still count
    demand_mib: Optional[float] = None
    predict_mib: Optional[int] = None
    withheld: Optional[str] = None  # why there is no R_predict
    usual_mib: Optional[int] = None  # the median request
    failed_mib: Optional[int] = None  # a request that failed, with no success above it since
    cpus: Optional[int] = None
    elapsed_s: Optional[int] = None
    hot_mib: Optional[float] = None
    hot_runs: int = 0
    evidence: Optional[Evidence] = None  # for R_opt
    latest: Optional[int] = None  # when its latest run ended
    suspended: bool = False
    imported: bool = False
    verdict: Optional[str] = None  # HIGH_WASTE or HIGH_RISK
    needed_mib: Optional[int] = None  # what a high-risk job should ask for
    input_mib: Optional[float] = None  # the largest
    fit: Optional[Fit] = None
    walltime: Optional[WalltimePlan] = None
    failed_on_less: bool = False  # and no run at its own request has ended well since
    steps: Optional[bool] = False  # whether its runs start Slurm steps; None where none of them tells
    scheduler_limits: SchedulerLimits = SchedulerLimits.NONE  # as its latest run found them
    early_mib: Optional[int] = None  # in place of R_predict, where only the number of runs withholds that
    cpu_need: Optional[CpuNeed] = None
    variants: tuple[Variant, ...] = ()
    decline: Optional[Decline] = None
    levelled_off: bool = False  # its demand has stopped growing with its input
    growth_mib_s: Optional[float] = None  # of its demand, late in a run
    swap_tier: Optional[str] = None  # as its latest run found it
    swap_s_per_mib: Optional[float] = None  # what a MiB to or from swap costs there
    latest_job: Optional[str] = None  # the id of its latest run, by which its user can tell it from others


@dataclass(frozen=True)
class Knowledge:
    """A signature's estimates on all server types, and its pinned reservation if it has one."""

    signature: str
    label: str = ""
    estimates: tuple[Estimate, ...] = ()
    pinned_mib: Optional[int] = None

    def on(self, server_type: str) -> Optional[Estimate]:
        """The estimate for this server type, if there is one."""
        return next((estimate for estimate in self.estimates if estimate.server_type == server_type), None)


def estimate(server_type: str, runs: Sequence[Run], anchor: Optional[Run] = None) -> Estimate:
    """Estimate from `runs`, the latest HISTORY of them, oldest first.

    `anchor` is the latest usable run that saw its whole request.
    """
    return estimate_from(server_type, list(map(sample_of, runs)), need_mib(anchor) if anchor else 0)


def estimate_from(server_type: str, samples: Sequence[Sample], anchor_mib: float = 0) -> Estimate:
    """Estimate from samples, oldest first. `anchor_mib` is the need of the latest run that saw its whole request.

    The anchor counts however old it is, so that a program that takes a share of what it sees cannot ratchet down.
    """
    recent, kept = samples[-WINDOW:], _still_telling(samples)
    good, killed = [s for s in kept if s.outcome == GOOD], [s for s in kept if s.outcome == KILLED]
    demands, bound = [s.demand_mib for s in good], max([s.demand_mib for s in killed], default=0)
    lowered = [s.saw_less for s in recent]
    anchor_mib = anchor_mib if any(lowered) else 0
    demand = max(*demands, bound, anchor_mib) if kept else None
    since_kill = sum(s.started >= killed[-1].ended for s in good) if killed else MIN_RUNS
    withheld, failed_on_less = None, _failed_on_less(samples)
    suspended = since_kill < MIN_RUNS or failed_on_less
    if since_kill < MIN_RUNS:
        withheld = f"suspended after a run was killed for memory, with {since_kill} of {MIN_RUNS} good runs since"
    elif failed_on_less:
        withheld = "a run that was given less failed, so it gets its own request until one ends well"
    elif len(good) < MIN_RUNS:
        withheld = f"{len(good)} of the {MIN_RUNS} good runs needed"
    elif sum(lowered) == WINDOW and max(s.demand_mib for s in recent) < anchor_mib / 2:
        withheld = "demand fell once the reservation was lowered, so a run at the full request must confirm it"
    imported, latest = server_type == ANY_SERVER_TYPE, good[-WINDOW:]
    weakness = margin.IMPORTED if imported else 1
    spread = margin.spread_of(demands)
    covering = with_margin(weakness * (demand or 0), max(len(good), MIN_RUNS), spread)
    is_early = 0 < len(good) < MIN_RUNS and not suspended
    usual = _median_request(latest)
    verdict = _verdict(usual or _median_request(killed), demand, None if withheld else covering)
    sized = [(s.input_mib, weakness * s.demand_mib) for s in good if s.input_mib is not None]
    # A line would hide a kill of unknown input, and the anchor.
    fits = not withheld and all(s.input_mib for s in killed) and anchor_mib <= max(demands)
    hot = [s.hot_mib for s in latest if s.hot_mib is not None]
    tier = samples[-1].swap_tier if samples else None
    swap_costs = [s.swap_s_per_mib for s in recent if s.swap_s_per_mib and s.swap_tier == tier]
    return Estimate(
        server_type=server_type,
        runs=len(good),
        demand_mib=demand,
        predict_mib=None if withheld else covering,
        withheld=withheld,
        usual_mib=usual,
        failed_mib=_failed_request(recent),
        cpus=max([s.cpus for s in latest if s.cpus], default=None),
        elapsed_s=math.ceil(max([s.elapsed_s for s in latest])) if latest else None,
        hot_mib=max(hot, default=None),
        hot_runs=len(hot),
        latest=int(kept[-1].ended) if kept else None,
        suspended=suspended,
        imported=imported,
        verdict=verdict,
        needed_mib=max(covering, math.ceil(_AFTER_KILL * bound)) if verdict == HIGH_RISK else None,
        input_mib=max(sized)[0] if sized else None,
        fit=margin.fit_line(sized, [(s.input_mib or 0, s.demand_mib) for s in killed]) if sized and fits else None,
        failed_on_less=failed_on_less,
        steps=_start_steps(samples),
        scheduler_limits=SchedulerLimits(samples[-1].scheduler_limits) if samples else SchedulerLimits.NONE,
        early_mib=with_margin(weakness * (demand or 0), len(good), spread) if is_early else None,
        cpu_need=cpus.need_of(samples),
        variants=() if withheld or killed or anchor_mib > max(demands) else variants_of(good),
        decline=decline_of([(s.demand_mib, s.after_peak_mib) for s in good if s.after_peak_mib is not None]),
        levelled_off=has_levelled_off(sized),
        growth_mib_s=max([s.growth_mib_s for s in latest if s.growth_mib_s is not None], default=None),
        swap_tier=tier,
        swap_s_per_mib=swap_costs[-1] if swap_costs else None,
    )


def _failed_on_less(samples: Sequence[Sample]) -> bool:
    for sample in reversed(samples):
        if sample.given_less and sample.outcome in (KILLED, FAILED):
            return True
        if not sample.given_less and sample.outcome in (GOOD, VOID):
            return False
    return False


def _start_steps(samples: Sequence[Sample]) -> Optional[bool]:
    """Whether the runs start steps, or None if that is not known.

    One run with a step is enough to say so. To say that there are none takes a run that was seen to its end.
    """
    if any(sample.steps for sample in samples):
        return True
    return False if any(sample.steps is False and sample.outcome == GOOD for sample in samples) else None


def _still_telling(samples: Sequence[Sample]) -> list[Sample]:
    """The good and the killed runs, less those that are too old, or from before demand fell for good."""
    kept = [sample for sample in samples if sample.outcome <= KILLED]
    if kept and kept[0].ended < (oldest := kept[-1].ended - MAX_AGE_S):
        kept = kept[-max(sum(sample.ended >= oldest for sample in kept), _ALWAYS_KEPT) :]
    if len(kept) <= WINDOW:
        return kept
    demands = [sample.demand_mib for sample in kept]
    since = max(demands[-WINDOW:])
    for position in range(len(kept) - WINDOW - 1, -1, -1):
        if demands[position] > since:
            # One peak may come again. A level that most runs had, and none since, will not.
            if statistics.median_low(demands[max(position - 4, 0) : position + 1]) > _SHIFT * since + HEADROOM_MIB:
                return kept[position + 1 :]
            since = demands[position]
    return kept


def _median_request(samples: Sequence[Sample]) -> Optional[int]:
    asked = sorted([sample.asked_mib for sample in samples if sample.asked_mib])
    return asked[(len(asked) - 1) // 2] if asked else None


def _verdict(usual_mib: Optional[int], demand_mib: Optional[float], predict_mib: Optional[int]) -> Optional[str]:
    if not usual_mib or not demand_mib:
        return None
    if demand_mib >= _RISKY * usual_mib:
        return HIGH_RISK
    return HIGH_WASTE if predict_mib and usual_mib >= _WASTEFUL * predict_mib else None


def _failed_request(samples: Sequence[Sample]) -> Optional[int]:
    failed: list[int] = []
    for sample in samples:
        if sample.asked_mib is None:
            continue
        if sample.outcome in (KILLED, FAILED):
            failed.append(sample.asked_mib)
        elif failed and sample.outcome == GOOD:
            failed = [amount for amount in failed if amount >= sample.asked_mib]
    return min(failed, default=None)
