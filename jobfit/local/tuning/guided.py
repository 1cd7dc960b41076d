"""The guided search. It knows from the hot set where to look, and tries only what the remaining jobs can repay.

Each MiB that does not fit has to be written out once, so while the hot sets fit, a job's time grows in a straight
line with the number of jobs. The cost then falls all the way to the cliff where they stop fitting, or not at all.
"""

from __future__ import annotations

import math

from jobcache.learning.r_opt import MIB_PER_OPERATION
from jobfit.local.tuning.strategies import Search, Step

SLACK = 0.15  # the share of cold memory kept resident, since the kernel needs room to tell hot from cold
NOISE = 0.03
DEFAULT_SWAP_IOPS = 20_000
_CHANCE = 0.5  # the chance that the model is right about a parallelism which has not been tried
_MISS = 0.5  # how much dearer a batch is if the model is wrong; the guard bounds that by freezing


def guided(search: Search) -> Step:
    """Return the next parallelism to try, or the final one when another batch is not expected to repay its cost."""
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
