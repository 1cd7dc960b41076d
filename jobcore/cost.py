"""Counts node-hours: the share of a node that a job keeps from other jobs, times the hours for which it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Holding(NamedTuple):
    """The CPUs and memory that a job keeps from other jobs, and for how long."""

    cpus: float
    mib: float
    seconds: float


class Node(NamedTuple):
    """The size of the node that node-hours are counted in."""

    cpus: int
    mib: int

    def share(self, cpus: Any, mib: Any, maximum: Callable[[Any, Any], Any] = max) -> Any:
        """Return the larger of a job's shares of the node's CPUs and memory. For arrays, pass `numpy.maximum`."""
        return maximum(cpus / self.cpus, mib / self.mib)

    def hours(self, held: Holding) -> float:
        """Return the node-hours that a job costs."""
        return held.seconds / 3600 * float(self.share(held.cpus, held.mib))


class CpuOnlyNode(Node):
    """A node whose scheduler sets no memory aside, so that only CPUs count."""

    def hours(self, held: Holding) -> float:
        return held.seconds / 3600 * held.cpus / self.cpus


class UnsharedNode(Node):
    """A node that a job always has to itself, so that whole nodes count."""

    def hours(self, held: Holding) -> float:
        return held.seconds / 3600 * math.ceil(held.cpus / self.cpus)


DEFAULT_NODE = Node(64, 256 * 1024)
