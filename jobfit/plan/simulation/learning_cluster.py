"""Schedules past jobs under a policy that learns from them as they end.

A job's size is not known in advance here, as it is in `engine`, so this loop is not compiled.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Optional

import numpy as np

from esub.decision.decide import Decision
from jobcache.learning.samples import KILLED, Sample
from jobcore.resources import number
from jobfit.plan.replay.deciding import Decider, Row, sample_under
from jobfit.plan.replay.learning import Learning
from jobfit.plan.simulation.model import PER_MIB, Schedule, Server

SCHEDULERS = ("best-fit", "fcfs", "sjf")


@dataclass(eq=False)
class _Line:
    """Waiting jobs that get the same grant, oldest first."""

    row: Row
    follows: bool  # what is learned, as under the steward
    decision: Optional[Decision] = None  # None for as asked
    state: Hashable = None
    need: tuple[float, float] = (0, 0)  # memory and CPUs
    jobs: collections.deque[int] = field(default_factory=collections.deque)


class LearningCluster:
    """One run of the simulation. Each job uses its peak, or its request if that is less, from its start to its end.

    A node whose jobs use more than it has loses the one that is furthest over its reservation. That job runs again as
    asked, so that the work stays the same.
    """

    def __init__(self, rows: Sequence[Row], decider: Decider, nodes: Sequence[Server], scheduler: str) -> None:
        """`rows` are in the order of their submission."""
        self.lost: list[int] = []
        self.rejected = 0
        self.held = np.zeros((len(rows), 2))  # the memory and CPUs of each job's last attempt
        self.schedule = Schedule(
            np.full(len(rows), np.nan), np.full(len(rows), np.nan), np.full(len(rows), -1, np.int64)
        )
        self._rows, self._decider, self._nodes, self._scheduler = rows, decider, nodes, scheduler
        self._capacity = np.array([(node.memory, node.cpus) for node in nodes], float)
        self._free, self._learning = self._capacity.copy(), Learning()
        self._lines: dict[Hashable, _Line] = {}
        self._ends: list[tuple[float, int]] = []
        self._running: dict[int, Sample] = {}
        self._demands: list[dict[int, float]] = [{} for _ in nodes]  # of each node's jobs

    def run(self, advance: Callable[[int], object], *, as_asked: bool) -> None:
        """Fill in `schedule`. A job that is rejected, or fits no node as it is decided on at submission, never runs."""
        arrived = 0
        while arrived < len(self._rows) or self._ends:
            next_arrival = self._rows[arrived].submitted if arrived < len(self._rows) else math.inf
            now = min(next_arrival, self._ends[0][0] if self._ends else math.inf)
            while self._ends and self._ends[0][0] <= now:
                ended, job = heapq.heappop(self._ends)
                if job in self._running and ended == self.schedule.end_s[job]:
                    self._learning.expect(self._rows[job].names, self._release(job))
                    advance(1)
            self._learning.advance(now)
            while arrived < len(self._rows) and self._rows[arrived].submitted <= now:
                self._submit(arrived, now, as_asked=as_asked)
                arrived += 1
            for line in self._lines.values():
                if line.follows and line.state != (state := self._decider.state(line.row, self._learning, now)):
                    line.state = state
                    self._size(line, self._decider.decide(line.row, self._learning, now))
            while self._start_one(now):
                pass

    def _submit(self, job: int, now: float, *, as_asked: bool) -> None:
        row = self._rows[job]
        decision = None if as_asked else self._decider.decide(row, self._learning, now)
        line = _Line(row, follows=not as_asked and self._decider.is_resized(row))
        self.rejected += bool(decision and decision.outcome.rejected)
        self.held[job] = self._need(row, decision)
        if self._size(line, decision):
            follows = line.follows and self._decider.request(row).resources.memory_mib
            key = (row.case, as_asked, None if follows else line.need)
            self._lines.setdefault(key, line).jobs.append(job)

    def _size(self, line: _Line, decision: Optional[Decision]) -> bool:
        """Give the line this decision, unless its jobs could then never run."""
        need = self._need(line.row, decision)
        if (decision and decision.outcome.rejected) or not (self._capacity >= need).all(axis=1).any():
            return False
        line.decision, line.need = decision, need
        return True

    def _need(self, row: Row, decision: Optional[Decision]) -> tuple[float, float]:
        """A job that reserves nothing holds what it uses."""
        granted = decision.outcome.granted if decision else self._decider.request(row).resources
        return (granted.memory_mib or math.ceil(row.peak_mib)) * PER_MIB, number(granted.cpus) or 1

    def _start_one(self, now: float) -> bool:
        """Start the job that the scheduler would, if there is one."""
        waiting = sorted(self._lines.items(), key=lambda entry: self._rank(entry[1]))
        if not waiting:
            return False
        needs = np.array([line.need for _, line in waiting[: 1 if self._scheduler == "fcfs" else None]])
        left = (self._free[None] - needs[:, None]) / self._capacity[None]
        scores = np.where((left >= 0).all(axis=2), left.mean(axis=2) * (self._scheduler == "best-fit"), np.inf)
        position, node = divmod(int(scores.argmin()), len(self._nodes))
        if scores[position, node] == np.inf:
            return False
        key, line = waiting[position]
        job = line.jobs.popleft()
        if not line.jobs:
            del self._lines[key]
        self._start(job, line, node, now)
        return True

    def _rank(self, line: _Line) -> tuple[float, int]:
        row = self._rows[line.jobs[0]]
        estimate_s = row.walltime_s if isinstance(row.walltime_s, int) else row.elapsed_s
        return estimate_s if self._scheduler == "sjf" else 0, line.jobs[0]

    def _start(self, job: int, line: _Line, node: int, now: float) -> None:
        row, request = self._rows[job], self._decider.request(self._rows[job])
        sample = sample_under(row, request, line.decision)
        elapsed_s = sample.elapsed_s / self._nodes[node].speed
        self._running[job] = sample._replace(started=now, ended=now + elapsed_s, elapsed_s=elapsed_s)
        self.schedule.start_s[job], self.schedule.end_s[job], self.schedule.host[job] = now, now + elapsed_s, node
        heapq.heappush(self._ends, (now + elapsed_s, job))
        self.held[job] = line.need
        self._free[node] -= line.need
        demands = self._demands[node]
        demands[job] = min(row.peak_mib, request.resources.memory_mib or math.inf) * PER_MIB
        while sum(demands.values()) > self._capacity[node, 0]:
            victim = max(demands, key=lambda each: demands[each] - self.held[each, 0])
            self.lost.append(victim)
            self._learning.expect(self._rows[victim].names, self._release(victim)._replace(outcome=KILLED, ended=now))
            self.schedule.host[victim] = -1
            self._submit(victim, now, as_asked=True)

    def _release(self, job: int) -> Sample:
        node = self.schedule.host[job]
        self._free[node] += self.held[job]
        del self._demands[node][job]
        return self._running.pop(job)
