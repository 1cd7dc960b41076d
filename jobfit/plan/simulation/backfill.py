"""EASY backfill for `simulate --apply-policy`: a later job may start only if it does not delay the first that waits."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jobfit.plan.simulation.engine import Floats


class _Running(NamedTuple):
    need: tuple[float, ...]
    expected: float  # when the scheduler was told that it would end
    latest: float  # when its time limit ends it

    def end(self, now: float) -> float:
        """Return when it is expected to end. Past its estimate that is halfway to its limit, as in Slurm."""
        return self.expected if self.expected > now else (now + max(self.latest, now)) / 2


class Plan:
    """The running jobs as the scheduler sees them."""

    def __init__(self, capacity: Floats) -> None:
        """`capacity` has the memory, CPUs and GPUs of each node."""
        self._capacity = capacity
        self._running: list[dict[int, _Running]] = [{} for _ in capacity]

    def start(self, job: int, node: int, need: tuple[float, ...], expected: float, latest: float) -> None:
        self._running[node][job] = _Running(need, expected, latest)

    def end(self, job: int, node: int) -> None:
        del self._running[node][job]

    def allows(self, needs: Floats, expected_s: Floats, now: float) -> NDArray[np.bool_]:
        """Return, for each waiting job and each node, whether a start now would leave the first job's start alone."""
        earliest = [self._earliest(node, needs[0], now) for node in range(len(self._running))]
        node = min(range(len(earliest)), key=lambda each: earliest[each][0])
        time, spare = earliest[node]
        allowed = np.ones((len(needs), len(earliest)), bool)
        allowed[:, node] = (now + expected_s <= time) | (needs <= spare).all(axis=1)
        return allowed

    def _earliest(self, node: int, need: Floats, now: float) -> tuple[float, Floats]:
        """Return when a job could start on this node, and what it would then leave free."""
        running = sorted(self._running[node].values(), key=lambda job: job.end(now))
        ends = [now, *(job.end(now) for job in running)]
        freed = np.cumsum([(0.0, 0.0, 0.0), *(job.need for job in running)], axis=0)
        spare = self._capacity[node] - freed[-1] + freed - need
        fitting = np.flatnonzero((spare >= 0).all(axis=1))
        return (ends[fitting[0]], spare[fitting[0]]) if len(fitting) else (math.inf, spare[-1])
