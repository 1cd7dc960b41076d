"""Turns runs into estimates. The collector, replay and simulation all learn through this module.

`estimate_from` is for one user's signature, `family_estimate_from` for a family and `pool_estimate_from` for a pool.
"""

from __future__ import annotations

import collections
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

from jobcache.learning import cpus, margin
from jobcache.learning.cpus import USUAL_BUDGETS, CpuNeed
from jobcache.learning.margin import HEADROOM_MIB, Fit, with_margin
from jobcache.learning.phases import Decline, decline_of, has_levelled_off
from jobcache.learning.prior import Prior
from jobcache.learning.r_opt import Evidence
from jobcache.learning.samples import FAILED, GOOD, KILLED, STOPPED, VOID, WINDOW, Sample
from jobcache.learning.walltime.planning import WalltimePlan
from jobcore.codec import changed
from jobcore.records import SchedulerLimits

MIN_RUNS = 3
HISTORY = 100  # this many runs count, since a rare peak shows only in many runs
MAX_AGE_S = 90 * 86400  # a run that ended this long before the latest no longer counts
ANY_SERVER_TYPE = "any"  # the server type of imported runs
HIGH_WASTE, HIGH_RISK = "high-waste", "high-risk"
GROUPS_UID = (1 << 32) - 1  # families, pools and priors are kept under this, which no user can have
_ALWAYS_KEPT = 5
_FAILURES_IN_A_ROW = 3
_SHIFT = 1.5
_WASTEFUL, _RISKY, _AFTER_KILL = 2.0, 0.9, 1.5
POOL_USERS = 10  # a pool counts the latest WINDOW runs of each of this many users, who ran it last
_OUTLIER, _FEWEST_TO_JUDGE = 2.0, 3
_VARIANT_RUNS = 2  # one run cannot tell its variant from chance
_EXPLAINED, _APART = 0.7, 1.5
_SHOWN = (GOOD, KILLED)  # the outcomes that always show a demand
_DEMAND = operator.attrgetter("demand_mib")
_Fields = dict[str, Any]  # some of an Estimate's


@dataclass(frozen=True)
class Variant:
    """The estimate from one variant's own runs."""

    name: str
    runs: int
    demand_mib: float
    predict_mib: int
    input_mib: Optional[float] = None  # the largest input of its runs


@dataclass(frozen=True)
class Estimate:
    """What has been learned about one signature on one server type."""

    server_type: str
    runs: int  # that still count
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
    input_mib: Optional[float] = None  # the largest input of its runs
    fit: Optional[Fit] = None
    walltime: Optional[WalltimePlan] = None
    failed_on_less: bool = False  # a run may have failed for being lowered, and none has had its request since
    scheduler_limits: SchedulerLimits = SchedulerLimits.NONE  # as its latest run found them
    early_mib: Optional[int] = None  # in place of R_predict, where only the number of runs withholds that
    cpu_need: Optional[CpuNeed] = None
    variants: tuple[Variant, ...] = ()
    decline: Optional[Decline] = None
    levelled_off: bool = False  # its demand has stopped growing with its input
    growth_mib_s: Optional[float] = None  # how fast its demand grows late in a run
    swap_tier: Optional[str] = None  # as its latest run found it
    swap_s_per_mib: Optional[float] = None  # what a MiB to or from swap costs on that tier
    latest_job: Optional[str] = None  # the id of its latest run, by which its user can tell it from others
    cut_short: int = 0  # of `runs`, those that were stopped or still run, and so may have needed more


@dataclass(frozen=True)
class Knowledge:
    """A signature's estimates on all server types, and its pinned reservation if it has one."""

    signature: str
    label: str = ""
    estimates: tuple[Estimate, ...] = ()
    pinned_mib: Optional[int] = None
    prior: Optional[Prior] = None  # under the names of `jobcache.learning.prior`, whose estimates tell only of nodes

    def on(self, server_type: str) -> Optional[Estimate]:
        """Return the estimate for this server type, if there is one."""
        for estimate in self.estimates:
            if estimate.server_type == server_type:
                return estimate
        return None


_BLANK = Estimate("", 0)  # a copy is much quicker to make than a new one
_LIMITS = {each.value: each for each in SchedulerLimits}


class _Demand(NamedTuple):
    """The runs that still count, and the memory that they needed."""

    good: list[Sample]  # see `Sample.counts`
    good_mib: list[float]  # their demands, from the least to the most
    killed: list[Sample]
    cut_short: int
    anchor_mib: float  # 0 unless a recent run could see a lowered reservation
    mib: Optional[float]  # the largest demand, or None with no runs
    latest: Optional[int]  # when the last of them ended


def estimate_from(
    server_type: str, samples: Sequence[Sample], anchor_mib: float = 0, *, to_store: bool = True
) -> Estimate:
    """Estimate from samples, oldest first. `anchor_mib` is the need of the latest run that saw its whole request.

    The anchor counts however old it is, so that a program that takes a share of what it sees cannot ratchet down.
    An estimate that is not `to_store` serves only for decisions; see `cpus.need_of`.
    """
    recent, worked = samples[-WINDOW:], [sample for sample in samples if sample.outcome == GOOD or sample.has_worked]
    if anchor_mib and not any(sample.saw_less for sample in recent):
        anchor_mib = 0
    demand, failed_on_less = _demand_of(_still_telling(samples, worked), anchor_mib), _failed_on_less(samples)
    suspension = _why_suspended(demand, failed_on_less=failed_on_less)
    withheld, habits = suspension or _why_unconfirmed(demand, recent), _habits(demand.good)
    imported = server_type == ANY_SERVER_TYPE
    weakness = margin.BORROWED if imported else 1
    return changed(
        _BLANK,
        server_type=server_type,
        runs=len(demand.good),
        demand_mib=demand.mib,
        withheld=withheld,
        failed_mib=_failed_request(recent),
        latest=demand.latest,
        suspended=suspension is not None,
        imported=imported,
        failed_on_less=failed_on_less,
        cpu_need=cpus.need_of(worked, to_store=to_store),
        cut_short=demand.cut_short,
        **habits,
        **_nodes(recent),
        **_reservation(demand, weakness, habits.get("usual_mib"), withheld=bool(withheld), suspended=bool(suspension)),
        **_inputs(demand, weakness, withheld=bool(withheld)),
    )


def steady_predict(demand: Any, units_per_mib: int = 1) -> Any:
    """Return the unrounded R_predict of a job that has had this same demand in many runs. It takes an array too."""
    return demand * margin.factor(1, HISTORY, 0) + HEADROOM_MIB * units_per_mib


def family_estimate_from(server_type: str, samples: Sequence[Sample], *, to_store: bool = True) -> Optional[Estimate]:
    """Estimate from the samples of a family, oldest first. Variants are told apart only within one signature."""
    return changed(estimate_from(server_type, samples, to_store=to_store), variants=()) if samples else None


def pool_estimate_from(server_type: str, runs_by_user: Iterable[Sequence[Sample]]) -> Optional[Estimate]:
    """Estimate from several users' runs."""
    return pooled(server_type, [member_estimate_from(server_type, samples) for samples in runs_by_user])


def member_estimate_from(server_type: str, samples: Sequence[Sample], *, to_store: bool = True) -> Optional[Estimate]:
    """Estimate from one user's runs in a pool. Failures suspend only the user's own signature, and are left out."""
    runs = [run if run.outcome == GOOD else run._replace(given_less=False) for run in samples if run.counts]
    return estimate_from(server_type, runs, to_store=to_store) if runs else None


def pooled(server_type: str, members: Iterable[Optional[Estimate]]) -> Optional[Estimate]:
    """Join the estimates of a pool's users. The neediest counts, so that small runs, however many, lower nothing.

    Among three users or more, one who needs over twice as much as any other is left out.
    """
    each = list(filter(None, members))
    if not each:
        return None
    memory = _neediest(each, lambda estimate: estimate.demand_mib or 0)
    cpus = _neediest(each, lambda estimate: (estimate.cpu_need and estimate.cpu_need.to_reserve(USUAL_BUDGETS[0])) or 0)
    runs = sum([estimate.runs for estimate in each])
    return Estimate(
        server_type=server_type,
        runs=runs,
        demand_mib=memory.demand_mib,
        predict_mib=memory.predict_mib or memory.early_mib,
        usual_mib=_largest([estimate.usual_mib for estimate in each]),
        cpus=_largest([estimate.cpus for estimate in each]),
        elapsed_s=_neediest(each, lambda estimate: estimate.elapsed_s or 0).elapsed_s,
        latest=memory.latest,
        input_mib=min([estimate.input_mib for estimate in each if estimate.input_mib is not None], default=None),
        scheduler_limits=max([estimate.scheduler_limits for estimate in each], key=list(SchedulerLimits).index),
        cpu_need=cpus.cpu_need and changed(cpus.cpu_need, runs=runs),
    )


def _demand_of(kept: Sequence[Sample], anchor_mib: float) -> _Demand:
    others = [sample for sample in kept if sample.outcome != GOOD]
    good = [sample for sample in kept if sample.outcome == GOOD or sample.counts] if others else list(kept)
    good_mib = sorted(map(_DEMAND, good))
    return _Demand(
        good,
        good_mib,
        [sample for sample in others if sample.outcome == KILLED],
        len(good) - (len(kept) - len(others)),
        anchor_mib,
        max(*good_mib[-1:], *map(_DEMAND, others), anchor_mib) if kept else None,
        int(kept[-1].ended) if kept else None,
    )


def _why_suspended(demand: _Demand, *, failed_on_less: bool) -> Optional[str]:
    if demand.killed:
        since = len([sample for sample in demand.good if sample.started >= demand.killed[-1].ended])
        if since < MIN_RUNS:
            return (
                f"suspended after a run was killed or sent back for memory, with {since} of {MIN_RUNS} good runs since"
            )
    if failed_on_less:
        return "a run may have failed for being given less, so the next gets its own request"
    return None


def _why_unconfirmed(demand: _Demand, recent: Sequence[Sample]) -> Optional[str]:
    if len(demand.good) < MIN_RUNS:
        return f"{len(demand.good)} of the {MIN_RUNS} good runs needed"
    if len(recent) == WINDOW and all(s.saw_less and s.demand_mib < demand.anchor_mib / 2 for s in recent):
        return "demand fell once the reservation was lowered, so a run at the full request must confirm it"
    return None


def _nodes(recent: Sequence[Sample]) -> _Fields:
    """Return what the latest runs found on their nodes: the scheduler's limits, and the swap tier with its cost."""
    if not recent:
        return {}
    tier, limits = recent[-1].swap_tier, recent[-1].scheduler_limits
    costs = [sample.swap_s_per_mib for sample in recent if sample.swap_s_per_mib and sample.swap_tier == tier]
    return {"scheduler_limits": _LIMITS[limits], "swap_tier": tier, "swap_s_per_mib": costs[-1] if costs else None}


def _habits(good: Sequence[Sample]) -> _Fields:
    """Return what the good runs asked for, how long they took, and how their memory behaved."""
    if not good:
        return {}
    latest = good[-WINDOW:]
    hot = [sample.hot_mib for sample in latest if sample.hot_mib is not None]
    growth = [sample.growth_mib_s for sample in latest if sample.growth_mib_s is not None]
    phases = [(sample.demand_mib, sample.after_peak_mib) for sample in good if sample.after_peak_mib is not None]
    return {
        "usual_mib": _median_request(latest),
        "cpus": _largest([sample.cpus for sample in latest]),
        "elapsed_s": math.ceil(max([sample.unshared_s for sample in latest])),
        "hot_mib": max(hot) if hot else None,
        "hot_runs": len(hot),
        "growth_mib_s": max(growth) if growth else None,
        "decline": decline_of(phases),
    }


def _reservation(
    demand: _Demand, weakness: float, usual_mib: Optional[int], *, withheld: bool, suspended: bool
) -> _Fields:
    """Return R_predict, and the verdict on the usual request."""
    runs, spread, mib = len(demand.good), margin.spread_of(demand.good_mib), weakness * (demand.mib or 0)
    covering = with_margin(mib, max(runs, MIN_RUNS), spread)
    predict_mib, needed_mib = None if withheld else covering, None
    verdict = _verdict(usual_mib or _median_request(demand.killed), demand.mib, predict_mib)
    if verdict == HIGH_RISK:
        needed_mib = max(covering, math.ceil(_AFTER_KILL * max(map(_DEMAND, demand.killed), default=0)))
    return {
        "predict_mib": predict_mib,
        "early_mib": with_margin(mib, runs, spread) if 0 < runs < MIN_RUNS and not suspended else None,
        "verdict": verdict,
        "needed_mib": needed_mib,
    }


def _inputs(demand: _Demand, weakness: float, *, withheld: bool) -> _Fields:
    """Return how demand follows the size of the input, and the variants whose demands differ."""
    sized = [(s.input_mib, weakness * s.demand_mib) for s in demand.good if s.input_mib is not None]
    fields: _Fields = {"input_mib": max(sized)[0], "levelled_off": has_levelled_off(sized)} if sized else {}
    # A line or a variant must not hide the anchor, or a kill that it cannot account for.
    if withheld or demand.anchor_mib > demand.good_mib[-1]:
        return fields
    kills = [(sample.input_mib, sample.demand_mib) for sample in demand.killed if sample.input_mib]
    if sized and len(kills) == len(demand.killed):
        fields["fit"] = margin.fit_line(sized, kills)
    if not demand.killed and demand.good_mib[-1] > _APART * demand.good_mib[0]:
        fields["variants"] = _variants_of(demand.good)
    return fields


def _largest(amounts: Iterable[Optional[int]]) -> Optional[int]:
    return max(filter(None, amounts), default=None)


def _failed_on_less(samples: Sequence[Sample]) -> bool:
    """Return whether jobfit may have harmed a run since the last one that had its own request.

    It may have if a lowered run was killed, or ended badly after it was hindered. A plain failure is the job's own,
    unless the last three lowered runs have all failed and the last one at its own request did not.
    """
    latest: list[int] = []  # the outcomes of the last lowered runs
    fails_anyway = False
    for sample in reversed(samples):
        outcome = sample.outcome
        if not sample.given_less:
            fails_anyway = outcome == FAILED
            break
        if outcome == GOOD:
            latest.append(outcome)
        elif outcome == KILLED or (sample.hindered and outcome in (FAILED, STOPPED)):
            return True
        elif outcome != VOID:
            latest.append(outcome)
    return not fails_anyway and latest[:_FAILURES_IN_A_ROW] == [FAILED] * _FAILURES_IN_A_ROW


def _still_telling(samples: Sequence[Sample], worked: list[Sample]) -> list[Sample]:
    """Return the runs that show a demand, without any that are too old or from before demand fell for good.

    Of those that did not get to their work, only one that is above all the others is kept.
    """
    kept = worked
    if len(worked) < len(samples):
        highest_mib = max(map(_DEMAND, worked), default=math.inf)
        kept = [run for run in samples if run.outcome in _SHOWN or run.has_worked or run.demand_mib > highest_mib]
    if kept and kept[0].ended < (oldest := kept[-1].ended - MAX_AGE_S):
        kept = kept[-max(sum(sample.ended >= oldest for sample in kept), _ALWAYS_KEPT) :]
    if len(kept) <= WINDOW:
        return kept
    demands = list(map(_DEMAND, kept))
    since = max(demands[-WINDOW:])
    if max(demands) <= _SHIFT * since + HEADROOM_MIB:
        return kept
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
    """Return the smallest request that has failed, leaving out those after which a run that counts asked for more."""
    failed: list[int] = []
    for sample in samples:
        if (sample.outcome == GOOD and not failed) or sample.asked_mib is None:
            continue
        if failed and sample.has_worked:
            failed = [amount for amount in failed if amount >= sample.asked_mib]
        if sample.outcome in (KILLED, FAILED):
            failed.append(sample.asked_mib)
    return min(failed, default=None)


def _neediest(estimates: Sequence[Estimate], need: Callable[[Estimate], float]) -> Estimate:
    ranked = sorted(estimates, key=need, reverse=True)
    has_outlier = len(ranked) >= _FEWEST_TO_JUDGE and need(ranked[0]) > _OUTLIER * need(ranked[1]) > 0
    return ranked[1] if has_outlier else ranked[0]


def _variants_of(good: Sequence[Sample]) -> tuple[Variant, ...]:
    """Estimate each variant that has run more than once, if the variants explain most of how the demands differ."""
    by_name = collections.defaultdict(list)
    for sample in good:
        if sample.variant:
            by_name[sample.variant].append(sample)
    repeated = {name: runs for name, runs in by_name.items() if len(runs) >= _VARIANT_RUNS}
    if len(repeated) < 2:
        return ()
    demands = [[run.demand_mib for run in runs] for runs in repeated.values()]
    peaks, whole = list(map(max, demands)), _scatter([demand for each in demands for demand in each])
    if max(peaks) <= _APART * min(peaks) or sum(map(_scatter, demands)) > (1 - _EXPLAINED) * whole:
        return ()
    return tuple([_variant(name, runs) for name, runs in repeated.items()])


def _scatter(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum([(value - mean) ** 2 for value in values])


def _variant(name: str, runs: Sequence[Sample]) -> Variant:
    demands = [run.demand_mib for run in runs]
    predict_mib = margin.with_margin(max(demands), len(runs), margin.spread_of(demands))
    input_mib = max([run.input_mib for run in runs if run.input_mib is not None], default=None)
    return Variant(name, len(runs), max(demands), predict_mib, input_mib)
