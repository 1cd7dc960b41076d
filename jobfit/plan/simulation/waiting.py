"""The queue of `simulate --apply-policy`, which finds the next start without looking at each job that waits.

Once nothing more can start, no waiting job fits on any open node. So the next start is either of a job that is new or
has changed, or on a node that has gained room.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import numpy as np

from jobfit.plan.simulation.backfill import Booking, Need, Plan

_NODES_FOR_A_JOB = 8  # to search the queue for so many nodes takes as long as to search the nodes for one job


class Start(NamedTuple):
    """A job on a node. Of several, the scheduler takes the least."""

    score: float
    rank: int
    node: int


class _Entry(NamedTuple):
    need: Need
    expected_s: float  # 0 unless the scheduler backfills


class _Group:
    """The waiting jobs with equal CPUs and GPUs, in order of their memory and then of their expected time."""

    def __init__(self) -> None:
        self.sizes: list[tuple[float, float]] = []
        self.ranks: list[list[int]] = []  # of the jobs of each size, in order
        self.firsts: list[int] = []  # the first of each of those

    def add(self, size: tuple[float, float], rank: int) -> None:
        at = bisect.bisect_left(self.sizes, size)
        if at == len(self.sizes) or self.sizes[at] != size:
            self.sizes.insert(at, size)
            self.ranks.insert(at, [])
            self.firsts.insert(at, rank)
        bisect.insort(self.ranks[at], rank)
        self.firsts[at] = self.ranks[at][0]

    def remove(self, size: tuple[float, float], rank: int) -> None:
        at = bisect.bisect_left(self.sizes, size)
        ranks = self.ranks[at]
        del ranks[bisect.bisect_left(ranks, rank)]
        if ranks:
            self.firsts[at] = ranks[0]
        else:
            del self.sizes[at], self.ranks[at], self.firsts[at]

    def within(self, memory: float) -> int:
        """Return how many of the sizes need no more than this memory."""
        return bisect.bisect(self.sizes, (memory, math.inf))


class Queue:
    """The waiting jobs, each known by its rank in the scheduler's order, and what is free on each node."""

    def __init__(self, capacity: Sequence[Need], scheduler: str) -> None:
        self.plan = Plan(len(capacity)) if scheduler == "easy" else None
        self._packs, self._only_first = scheduler == "best-fit", scheduler == "fcfs"
        self._free = list(capacity)
        self._whole = [(max(memory, 1), max(cpus, 1), max(gpus, 1)) for memory, cpus, gpus in capacity]
        # The same again as columns, in which a closed node has no CPUs, to search all nodes at once.
        self._free_columns, self._whole_columns = np.array(capacity, float).T.copy(), np.array(self._whole, float).T
        self._closed: set[int] = set()
        self._entries: dict[int, _Entry] = {}
        self._groups: dict[tuple[float, float], _Group] = {}
        self._in_order: list[int] = []  # a heap, which may have ranks that no longer wait
        self._new_jobs: set[int] = set()
        self._roomier_nodes: set[int] = set()
        self._outdated: set[int] = set()  # the nodes that have changed since the columns were last read

    def add(self, rank: int, need: Need, expected_s: float) -> None:
        entry = self._entries[rank] = _Entry(need, expected_s if self.plan else 0)
        if self._only_first or self.plan:
            heapq.heappush(self._in_order, rank)
        if not self._only_first:
            group = self._groups.get(need[1:]) or self._groups.setdefault(need[1:], _Group())
            group.add((need[0], entry.expected_s), rank)
            self._new_jobs.add(rank)

    def remove(self, rank: int) -> None:
        need, expected_s = self._entries.pop(rank)
        if not self._only_first:
            group = self._groups[need[1:]]
            group.remove((need[0], expected_s), rank)
            if not group.sizes:
                del self._groups[need[1:]]
            self._new_jobs.discard(rank)

    def take(self, node: int, need: Need) -> None:
        memory, cpus, gpus = self._free[node]
        self._free[node] = (memory - need[0], cpus - need[1], gpus - need[2])
        self._outdated.add(node)

    def release(self, node: int, need: Need) -> None:
        self.take(node, (-need[0], -need[1], -need[2]))
        self._roomier_nodes.add(node)

    def close(self, node: int) -> None:
        self._closed.add(node)
        self._outdated.add(node)

    def reopen(self, node: int) -> None:
        self._closed.discard(node)
        self._outdated.add(node)
        self._roomier_nodes.add(node)

    def next_start(self, now: float) -> Optional[Start]:
        """Return the job that the scheduler would start now, with its node, or None if there is none."""
        if not self._entries:
            self._roomier_nodes.clear()
            return None
        if self._only_first:
            return self._for_job(self._first(), None, now)
        if len(self._new_jobs) * _NODES_FOR_A_JOB > len(self._free):
            self._new_jobs.clear()
            self._roomier_nodes.update(range(len(self._free)))
        best = self._best(None, now)
        if best and self.plan and best.rank != (first := self._first()):
            booking = self.plan.book(self._entries[first].need, self._free, now)
            if best.node == booking.node:
                return self._best(booking, now)
        return best

    def _first(self) -> int:
        while self._in_order[0] not in self._entries:
            heapq.heappop(self._in_order)
        return self._in_order[0]

    def _best(self, booking: Optional[Booking], now: float) -> Optional[Start]:
        """Return the best start. Without a `booking`, forget each job and node for which there is none."""
        best = None
        for searched, search in ((self._new_jobs, self._for_job), (self._roomier_nodes, self._for_node)):
            for each in list(searched):
                if start := search(each, booking, now):
                    best = start if best is None or start < best else best
                elif booking is None:
                    searched.remove(each)
        return best

    def _for_job(self, rank: int, booking: Optional[Booking], now: float) -> Optional[Start]:
        """Return the best start of this job on any node."""
        for node in self._outdated:
            self._free_columns[:, node] = (0, 0, 0) if node in self._closed else self._free[node]
        self._outdated.clear()
        (need, expected_s), free = self._entries[rank], self._free_columns
        fits = (free[0] >= need[0]) & (free[1] >= need[1]) & (free[2] >= need[2])
        if booking and not booking.allows(need, now + expected_s):
            fits[booking.node] = False
        node = int(fits.argmax())
        if not fits[node]:
            return None
        if not self._packs:
            return Start(0.0, rank, node)
        scores = np.where(fits, _left(need, free, self._whole_columns), np.inf)
        node = int(scores.argmin())
        return Start(float(scores[node]), rank, node)

    def _for_node(self, node: int, booking: Optional[Booking], now: float) -> Optional[Start]:
        """Return the best start of any job on this node."""
        free, best = self._free[node], None
        if node in self._closed or free[1] < 1:
            return None
        for (cpus, gpus), group in self._groups.items():
            if cpus > free[1] or gpus > free[2] or not (end := group.within(free[0])):
                continue
            if self._packs:
                found = _left((group.sizes[end - 1][0], cpus, gpus), free, self._whole[node]), group.firsts[end - 1]
            elif not booking or booking.node != node:
                found = 0.0, min(group.firsts[:end])
            else:
                spare = booking.spare[0] if booking.allows((0, cpus, gpus), math.inf) else -1
                pairs = zip(group.sizes[:end], group.firsts)
                allowed = [rank for (memory, span_s), rank in pairs if memory <= spare or now + span_s <= booking.time]
                if not allowed:
                    continue
                found = 0.0, min(allowed)
            if best is None or found < best:
                best = found
        return Start(*best, node) if best else None


def _left(need: Need, free: Any, whole: Any) -> Any:
    """Return the mean share of a node that a job would leave free, of what it asks for. It takes columns too."""
    left = (free[0] - need[0]) / whole[0] + (free[1] - need[1]) / whole[1]
    return (left + (free[2] - need[2]) / whole[2]) / 3 if need[2] else left / 2
