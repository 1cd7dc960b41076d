"""The searches of Lin's thesis, and the guided search.

Each is a pure function of the batches so far, so a search resumes anywhere.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.r_opt import MIB_PER_OPERATION
from jobfit.local.tuning.cost import Batch, Node

_GOLDEN = (1 + math.sqrt(5)) / 2
SLACK = 0.15  # the share of cold memory kept resident, since the kernel needs room to tell hot from cold
NOISE = 0.03
DEFAULT_SWAP_IOPS = 20_000
_CHANCE = 0.5  # the chance that the model is right about a parallelism which has not been tried
_MISS = 0.5  # how much dearer a batch is if the model is wrong; the guard bounds that by freezing


@dataclass(frozen=True)
class Search:
    """All that a strategy knows: the node, the jobs' memory, and the batches so far."""

    node: Node
    upper_mib: int  # R_predict, or the user's own request where that is less
    demand_mib: float
    hot_mib: Optional[float]
    remaining: int  # jobs that have not been started
    batches: Sequence[Batch] = ()
    repeats: int = 1  # for the sweep
    lowest_mib: Optional[int] = None  # for the sweep
    swap_s_per_mib: Optional[float] = None  # as measured on this server type

    @property
    def least(self) -> int:
        """Return the parallelism at `upper_mib`, where a search starts."""
        return self.node.parallelism(self.upper_mib)

    @property
    def fitting(self) -> int:
        """Return the most jobs whose whole demand fits."""
        return max(self.node.parallelism(math.ceil(self.demand_mib)), self.least)

    def at(self, parallelism: int) -> list[Batch]:
        """Return the batches that ran at this parallelism."""
        return [batch for batch in self.batches if batch.parallelism == parallelism]

    def cost_s(self, parallelism: int) -> float:
        """Return the mean node-seconds for a job at this parallelism, or infinity if a batch was spoilt."""
        return statistics.fmean(math.inf if batch.spoilt else batch.cost_s for batch in self.at(parallelism))

    def unslowed_s(self) -> float:
        """Return a job's time with all the memory that it needs."""
        fit = [batch for batch in self.batches if batch.parallelism <= self.fitting and not batch.spoilt]
        batches = _calmest(fit or self.batches[:1])
        return max(statistics.fmean(batch.job_s - batch.foreign_s - batch.stall_s for batch in batches), 1e-3)

    def job_s(self, parallelism: int) -> float:
        """Return a job's mean time at this parallelism, which is less noisy than the time of a batch's slowest job."""
        if parallelism <= self.fitting or not self.at(parallelism):
            return self.unslowed_s()
        return statistics.fmean(batch.job_s for batch in _calmest(self.at(parallelism)))

    def cheapest(self) -> int:
        """Return the parallelism with the lowest cost so far, or `least` if no batch went well."""
        tried = {batch.parallelism for batch in self.batches if batch.parallelism >= self.least}
        best = min(sorted(tried), key=self.cost_s, default=self.least)
        return best if best in tried and self.cost_s(best) < math.inf else self.least


def _calmest(batches: Sequence[Batch]) -> Sequence[Batch]:
    return [batch for batch in batches if not batch.disturbed] or batches


@dataclass(frozen=True)
class Step:
    """A strategy's answer: the parallelism to try next or, if `final`, the one that it chooses and why."""

    parallelism: int
    final: bool = False
    reason: str = ""


def _try(search: Search, parallelism: int) -> Step:
    if parallelism > search.remaining:
        return Step(search.cheapest(), True, "too few jobs were left for another batch")
    return Step(parallelism)


def one_way(search: Search) -> Step:
    """Try one more job at a time, until the cost rises or the slots run out."""
    for parallelism in range(search.least, search.node.slots + 1):
        if not search.at(parallelism):
            return _try(search, parallelism)
        if parallelism > search.least and search.cost_s(parallelism) > search.cost_s(parallelism - 1):
            return Step(parallelism - 1, True, f"the cost rose at {parallelism} jobs")
    return Step(search.node.slots, True, "every slot is in use")


def golden(search: Search) -> Step:
    """Search by golden section from 0 to R_predict. Reservations with the same parallelism share one batch."""
    low, high, parallelism = 0.0, float(search.upper_mib), search.node.parallelism
    while parallelism(low) - parallelism(high) > 1 and high - low > 1:
        left, right = high - (high - low) / _GOLDEN, low + (high - low) / _GOLDEN
        for reservation in (right, left):
            if not search.at(parallelism(reservation)):
                return _try(search, parallelism(reservation))
        if search.cost_s(parallelism(left)) < search.cost_s(parallelism(right)):
            high = right
        else:
            low = left
    for end in (high, low):
        if not search.at(parallelism(end)):
            return _try(search, parallelism(end))
    return Step(search.cheapest(), True, "the interval holds no other parallelism")


def sweep(search: Search) -> Step:
    """Try every parallelism in turn, each as often as asked."""
    most = search.node.parallelism(search.lowest_mib or 1)
    for repeat in range(search.repeats):
        for parallelism in range(search.least, most + 1):
            if len(search.at(parallelism)) <= repeat:
                return _try(search, parallelism)
    return Step(search.cheapest(), True, "it was the cheapest of all")


def guided(search: Search) -> Step:
    """Return the next parallelism to try, or the final one when another batch is not expected to repay its cost.

    The hot set says where to look. Each MiB that does not fit has to be written out once, so while the hot sets fit,
    a job's time grows in a straight line with the number of jobs. The cost then falls all the way to the cliff where
    they stop fitting, or not at all.
    """
    fitting = search.fitting
    if not search.batches:
        return Step(min(fitting, search.remaining))
    tried = sorted({batch.parallelism for batch in search.batches if batch.parallelism > fitting})
    best = fitting
    for parallelism in tried:
        if _is_cheaper(search, parallelism, best):
            best = parallelism
    for parallelism in tried:  # a disturbed batch that lost gets a second chance
        batches = search.at(parallelism)
        doubtful = parallelism > best and len(batches) == 1 and batches[0].disturbed and not batches[0].frozen
        if doubtful and _pays(search, parallelism, best):
            return Step(parallelism)

    # With no hot set, as for jobs too short to sample, it raises the parallelism by half at a time.
    hot_limit = math.ceil(1.5 * best)
    if hot_mib := search.hot_mib:
        hot_limit = search.node.parallelism(hot_mib + SLACK * max(search.demand_mib - hot_mib, 0))
    lost = min((parallelism for parallelism in tried if parallelism > best), default=None)
    candidate = min(hot_limit, search.node.slots, search.remaining // 2) if lost is None else (best + lost) // 2
    if candidate > best and _pays(search, candidate, best):
        return Step(candidate)
    if best == search.node.slots:
        return Step(best, True, "every slot is in use")
    if hot_limit <= best:
        return Step(best, True, "no more hot sets fit in memory")
    return Step(best, True, "the remaining jobs could not earn back another batch")


def _is_cheaper(search: Search, parallelism: int, than: int) -> bool:
    batches = search.at(parallelism)
    if any(batch.spoilt or batch.frozen for batch in batches):
        return False
    doubt_s = max(NOISE * search.job_s(parallelism), *(batch.job_error_s for batch in batches))
    return (search.job_s(parallelism) + doubt_s) / parallelism < search.job_s(than) / than


def _overflow_mib(search: Search, parallelism: int) -> float:
    return max(parallelism * search.demand_mib - search.node.memory_mib, 1e-3)


def _expected_s(search: Search, parallelism: int, best: int) -> float:
    """Return a job's expected time at this parallelism, from the best batch so far or else from what swapping costs."""
    unslowed_s = search.unslowed_s()
    if best > search.fitting:
        s_per_mib = max(search.job_s(best) - unslowed_s, 0) / _overflow_mib(search, best)
    else:
        s_per_mib = search.swap_s_per_mib or 1 / ((search.node.swap_iops or DEFAULT_SWAP_IOPS) * MIB_PER_OPERATION)
    return unslowed_s + s_per_mib * _overflow_mib(search, parallelism)


def _pays(search: Search, parallelism: int, best: int) -> bool:
    now_s = search.job_s(best) / best
    gain_s = now_s - _expected_s(search, parallelism, best) / parallelism
    if gain_s < NOISE * now_s or parallelism > search.remaining:
        return False
    return _CHANCE * gain_s * search.remaining > (1 - _CHANCE) * _MISS * now_s * parallelism
