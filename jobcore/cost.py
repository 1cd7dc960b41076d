"""Counts node-hours: the share of a node that a job keeps from other jobs, times the hours for which it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Holding(NamedTuple):
    """The CPUs, memory and GPUs that a job keeps from other jobs, and for how long."""

    cpus: float
    mib: float
    seconds: float
    gpus: float = 0


class Node(NamedTuple):
    """The size of the node that node-hours are counted in."""

    cpus: int
    mib: int
    gpus: int = 0  # 0 for none, or where their number is not known; a job's GPUs then do not count

    def share(self, cpus: Any, mib: Any, gpus: Any = 0, maximum: Callable[[Any, Any], Any] = max) -> Any:
        """Return the largest of a job's shares of the node's CPUs, memory and GPUs. For arrays pass `numpy.maximum`."""
        share = maximum(cpus / self.cpus, mib / self.mib)
        return maximum(share, gpus / self.gpus) if self.gpus else share

    def taken(self, cpus: float, mib: float, gpus: float) -> float:
        """Return how much of the node a job keeps from others."""
        return float(self.share(cpus, mib, gpus))

    def hours(self, held: Holding) -> float:
        """Return the node-hours that a job costs."""
        return held.seconds / 3600 * self.taken(held.cpus, held.mib, held.gpus)


class CpuOnlyNode(Node):
    """A node whose scheduler sets no memory aside, so that only CPUs and GPUs count."""

    def taken(self, cpus: float, mib: float, gpus: float) -> float:
        return float(self.share(cpus, 0, gpus))


class UnsharedNode(Node):
    """A node that a job always has to itself, so that whole nodes count."""

    def taken(self, cpus: float, mib: float, gpus: float) -> float:
        return math.ceil(float(self.share(cpus, 0, gpus)))


DEFAULT_NODE = Node(64, 256 * 1024)
