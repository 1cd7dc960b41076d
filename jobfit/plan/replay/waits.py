"""Estimates how long jobs would have waited, on a cluster that is taken as one pool of nodes."""

from __future__ import annotations

import array
import heapq
from collections.abc import Iterable
from typing import NamedTuple

_ROUNDING = 1e-9


class Waits(NamedTuple):
    """The mean wait as asked and under the policy, on so many nodes."""

    nodes: float
    asked_s: float
    granted_s: float


class HeldNodes:
    """The nodes that each job held as asked and under the policy, and for how long."""

    def __init__(self) -> None:
        self._values = array.array("d")

    def add(
        self, submitted: float, started: float, asked_hours: float, asked_s: float, hours: float, seconds: float
    ) -> None:
        self._values.extend(
            (submitted, started, 3600 * asked_hours / asked_s, asked_s, 3600 * hours / seconds, seconds)
        )

    def waits(self) -> Waits:
        submitted, started, asked, asked_s, granted, granted_s = (self._values[at::6] for at in range(6))
        order = sorted(range(len(started)), key=started.__getitem__)

        def jobs(*columns: array.array[float]) -> Iterable[tuple[float, float, float]]:
            times, nodes, seconds = (map(column.__getitem__, order) for column in columns)
            return zip(times, nodes, seconds)

        pool = most_nodes(jobs(started, asked, asked_s))
        order.sort(key=submitted.__getitem__)
        as_asked, under_policy = jobs(submitted, asked, asked_s), jobs(submitted, granted, granted_s)
        return Waits(pool, mean_wait_s(as_asked, pool), mean_wait_s(under_policy, pool))


def most_nodes(jobs: Iterable[tuple[float, float, float]]) -> float:
    """Return the most nodes that were held at once. Each job is a start, a number of nodes and a run time, by start."""
    running: list[tuple[float, float]] = []
    held = most = 0.0
    for started, nodes, elapsed_s in jobs:
        while running and running[0][0] <= started:
            held -= heapq.heappop(running)[1]
        heapq.heappush(running, (started + elapsed_s, nodes))
        held += nodes
        most = max(most, held)
    return most


def mean_wait_s(jobs: Iterable[tuple[float, float, float]], pool_nodes: float) -> float:
    """Return the mean wait if jobs start in turn. Each is a submission, a number of nodes and a run time, in order."""
    running: list[tuple[float, float]] = []
    free, now, waited_s, count = pool_nodes, 0.0, 0.0, 0
    for submitted, nodes, elapsed_s in jobs:
        now = max(now, submitted)
        while running and (running[0][0] <= now or free < nodes - _ROUNDING):
            ended, freed = heapq.heappop(running)
            now, free = max(now, ended), free + freed
        heapq.heappush(running, (now + elapsed_s, nodes))
        free, waited_s, count = free - nodes, waited_s + now - submitted, count + 1
    return waited_s / count if count else 0.0
