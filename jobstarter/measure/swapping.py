"""What swapping takes from a job, and what a MiB of it costs on this node."""

from __future__ import annotations

import collections
import statistics
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.r_opt import MIB_PER_OPERATION, stall_s
from jobcore.records import DISK, ZSWAP, Run
from jobcore.units import MIB
from jobstarter.kernel import swap

_RUNS = 9
_LEAST_MIB, _LEAST_SHARE = 4, 0.1  # of its demand; a run that swapped less is mostly noise


@dataclass
class Swapping:
    """One job's use of swap. Sizes are in bytes."""

    uncharged: int = 0  # the memory that its pages take in a compressed pool which its cgroup does not count
    most_swapped: int = 0
    most_pool: int = 0  # charged or not
    paging_cpu_s: float = 0.0  # that the pager spent on it
    growth_per_s: float = 0.0  # of its demand, between the last two samples

    def add(self, swapped: int, charged_pool: Optional[int]) -> None:
        """Add a sample. `charged_pool` is the job's part of zswap, where its cgroup counts that."""
        tier = swap.tier() if swapped else None
        counted = tier == ZSWAP and charged_pool is not None
        self.uncharged = 0 if counted else round(swapped * swap.pool_share(tier))
        self.most_swapped = max(self.most_swapped, swapped)
        self.most_pool = max(self.most_pool, self.uncharged + (charged_pool or 0))


class SwapCost:
    """The seconds that a job loses on this node for each MiB that goes to swap or comes back."""

    def __init__(self, swap_iops: Optional[int]) -> None:
        self._of_disk = 1 / (swap_iops * MIB_PER_OPERATION) if swap_iops else None
        self._seen: dict[Optional[str], collections.deque[float]] = {}

    def add(self, run: Run, tier: Optional[str]) -> None:
        usage, stalled_s = run.usage, stall_s(run)
        swapped_mib = usage.swapped_mib or 0
        telling = swapped_mib >= max(_LEAST_MIB, _LEAST_SHARE * (usage.demand_mib or 0))
        if telling and stalled_s and not (usage.frozen_s or run.incomplete):
            cost_s = (stalled_s + (usage.paging_cpu_s or 0)) / (swapped_mib + (usage.swapin_bytes or 0) / MIB)
            self._seen.setdefault(tier, collections.deque(maxlen=_RUNS)).append(cost_s)

    def s_per_mib(self, tier: Optional[str]) -> Optional[float]:
        """The median of the latest runs that swapped. Until there is one, what `swap_iops` says of a disk."""
        if seen := self._seen.get(tier):
            return round(statistics.median_low(seen), 6)
        return self._of_disk if tier == DISK else None
