"""EASY backfill for `simulate --apply-policy`: a later job may start only if it does not delay the first that waits."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

Need = tuple[float, float, float]  # memory, CPUs and GPUs


class _Running(NamedTuple):
    need: Need
    expected: float  # when the scheduler was told that it would end
    latest: float  # when its time limit ends it

    def end(self, now: float) -> float:
        """Return when it is expected to end. Past its estimate that is halfway to its limit, as in Slurm."""
        return self.expected if self.expected > now else (now + max(self.latest, now)) / 2


class Booking(NamedTuple):
    """When and where the first waiting job is to start, and what it will leave free there."""

    time: float
    node: int
    spare: Need

    def allows(self, need: Need, end: float) -> bool:
        """Return whether a job that is expected to `end` then may start on the booked node."""
        return end <= self.time or all(amount <= spare for amount, spare in zip(need, self.spare))


class Plan:
    """The running jobs as the scheduler sees them."""

    def __init__(self, nodes: int) -> None:
        self._running: list[dict[int, _Running]] = [{} for _ in range(nodes)]

    def start(self, job: int, node: int, need: Need, expected: float, latest: float) -> None:
        self._running[node][job] = _Running(need, expected, latest)

    def end(self, job: int, node: int) -> None:
        del self._running[node][job]

    def book(self, need: Need, free: Sequence[Need], now: float) -> Booking:
        """Return the earliest start of a job, given what is `free` on each node. Some node must be large enough."""
        best = Booking(math.inf, 0, need)
        for node, running in enumerate(self._running):
            time, (memory, cpus, gpus) = now, (have - wanted for have, wanted in zip(free[node], need))
            ends = sorted([(job.end(now), job.need) for job in running.values()], key=operator.itemgetter(0))
            for end, (its_memory, its_cpus, its_gpus) in ends:
                if time >= best.time or (memory >= 0 and cpus >= 0 and gpus >= 0):
                    break
                time, memory, cpus, gpus = end, memory + its_memory, cpus + its_cpus, gpus + its_gpus
            if time < best.time and min(memory, cpus, gpus) >= 0:
                best = Booking(time, node, (memory, cpus, gpus))
        return best
