"""Measures where a job's memory lies: on other NUMA nodes than its CPUs, or in swap, and what swap costs here."""

from __future__ import annotations

import collections
import math
import statistics
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.r_opt import MIB_PER_OPERATION, stall_s
from jobcore.records import DISK, ZSWAP, Run
from jobcore.units import MIB
from jobstarter.cgroups.interface import Cgroup
from jobstarter.kernel import numa, swap

_NEAR_PEAK = 0.99
_STEADY_INTERVAL_S = 10.0  # the kernel's NUMA balancing moves pages without changing their number
_RUNS = 9
_LEAST_MIB, _LEAST_SHARE = 4, 0.1  # of its demand; a run that swapped less is mostly noise


class Locality:
    """Keeps the share of a job's memory that lay on far NUMA nodes when the job last held about its most.

    The cgroup keeps a counter for each node, so this walks no page tables, as /proc/PID/numa_maps would.
    """

    def __init__(self, far_share: Optional[float] = None, most_resident: int = 0) -> None:
        self.far_share, self.most_resident = far_share, most_resident
        self._local: Optional[frozenset[int]] = None
        self._read_at = -math.inf

    def sample(self, cgroup: Cgroup, cpus: Collection[int], resident: int) -> None:
        """Read the far share if it may have changed. Call it after each sample of the job's `resident` bytes."""
        now = time.monotonic()
        has_grown = _NEAR_PEAK * resident > self.most_resident
        is_due = resident >= _NEAR_PEAK * self.most_resident and now >= self._read_at + _STEADY_INTERVAL_S
        if not (has_grown or is_due):
            return
        self._read_at, by_node = now, cgroup.resident_by_node()
        total = sum(by_node.values())
        if total and total >= _NEAR_PEAK * self.most_resident:
            self._local = self._local or numa.nodes_of(cpus)
            self.far_share = round(sum(size for node, size in by_node.items() if node not in self._local) / total, 4)
            self.most_resident = max(self.most_resident, total)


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
    """Estimates the seconds that a job loses on this node for each MiB that goes to swap or comes back."""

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
        """Return the median cost of the latest runs that swapped, or with none what `swap_iops` implies."""
        if seen := self._seen.get(tier):
            return round(statistics.median_low(seen), 6)
        return self._of_disk if tier == DISK else None
