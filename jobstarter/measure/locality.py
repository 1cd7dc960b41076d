"""Measures how much of a job's memory lies on other NUMA nodes than its own CPUs.

The cgroup keeps a counter for each node, so this walks no page tables, as /proc/PID/numa_maps would.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import Optional

from jobstarter.cgroups.interface import Cgroup
from jobstarter.kernel import numa

_NEAR_PEAK = 0.99
_STEADY_INTERVAL_S = 10.0  # the kernel's NUMA balancing moves pages without changing their number


class Locality:
    """Keeps the far share of the latest reading at which the job held about its most."""

    def __init__(self, far_share: Optional[float] = None, most_resident: int = 0) -> None:
        self.far_share, self.most_resident = far_share, most_resident
        self._local: Optional[frozenset[int]] = None
        self._read_at = -math.inf

    def sample(self, cgroup: Cgroup, cpus: Collection[int], resident: int) -> None:
        """Call it after each sample of the job's `resident` bytes. It reads only if that could change the result."""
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
