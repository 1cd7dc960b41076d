"""Runs the jobs of a log or of the store on a cluster twice: as they asked, and under the policy.

The policy learns from jobs as they end, so their sizes are not known in advance and the compiled loops cannot be used.
"""

from __future__ import annotations

import collections
import functools
import math
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

import numpy as np

from esub.decision.decide import Decision
from jobcache.learning.samples import KILLED, Sample
from jobcache.store import reader
from jobcore.errors import InputError
from jobcore.resources import number
from jobfit.context import Context
from jobfit.logs import stored
from jobfit.logs.log import Log, timed
from jobfit.options.values import period_of
from jobfit.output import views
from jobfit.plan.replay.deciding import Decider, Row, sample_under
from jobfit.plan.replay.engine import Playback
from jobfit.plan.simulation import traces
from jobfit.plan.simulation.model import PER_MIB, Schedule, Server, Simulator, Trace

ASKED, POLICY = "asked", "policy"
SCHEDULERS = ("best-fit", "fcfs", "sjf")


class Result(NamedTuple):
    """One run of the simulation. The simulator's trace has what each job was granted."""

    simulator: Simulator
    schedule: Schedule
    lost: list[str]  # the jobs that a full node killed
    rejected: int


@dataclass(eq=False)
class _Line:
    """Waiting jobs that get the same grant, oldest first."""

    row: Row
    is_resized: bool  # whether the steward decides on them again while they wait
    decision: Optional[Decision] = None  # None for as asked
    state: Hashable = None
    need: tuple[float, float] = (0, 0)  # memory and CPUs
    jobs: collections.deque[int] = field(default_factory=collections.deque)


class LearningCluster(Playback):
    """One run of the simulation. Each job uses its peak, or its request if that is less, from its start to its end.

    A node whose jobs use more than it has loses the one that is furthest over its reservation. That job runs again as
    asked, so that the work stays the same.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        decider: Decider,
        nodes: Sequence[Server],
        scheduler: str,
        advance: Callable[[int], object],
        *,
        as_asked: bool,
    ) -> None:
        """Take `rows` in the order of their submission. `advance` is told of each job that ends."""
        super().__init__()
        self._advance, self._as_asked = advance, as_asked
        self.lost: list[int] = []
        self.rejected = 0
        self.held = np.zeros((len(rows), 2))  # the memory and CPUs of each job's last attempt
        self.schedule = Schedule.empty(len(rows))
        self._rows, self._decider, self._nodes, self._scheduler = rows, decider, nodes, scheduler
        self._capacity = np.array([(node.memory, node.cpus) for node in nodes], float)
        self._free = self._capacity.copy()
        self._lines: dict[Hashable, _Line] = {}
        self._running: dict[int, Sample] = {}
        self._demands: list[dict[int, float]] = [{} for _ in nodes]  # of each node's jobs

    def run(self) -> None:
        """Fill in `schedule`. A job that is rejected, or fits no node as it is decided on at submission, never runs."""
        self.play((row.submitted, job, row) for job, row in enumerate(self._rows))

    def submit(self, job: int, row: Row, now: float) -> None:
        self._enqueue(job, now, as_asked=self._as_asked)

    def start_waiting(self, now: float) -> None:
        self.learning.advance(now)
        for line in self._lines.values():
            if line.is_resized and line.state != (state := self._decider.state(line.row, self.learning, now)):
                line.state = state
                self._size(line, self._decider.decide(line.row, self.learning, now))
        while self._start_one(now):
            pass

    def _enqueue(self, job: int, now: float, *, as_asked: bool) -> None:
        row = self._rows[job]
        decision = None if as_asked else self._decider.decide(row, self.learning, now)
        line = _Line(row, is_resized=not as_asked and self._decider.is_resized(row))
        if decision and decision.outcome.rejected:
            self.rejected += 1
        self.held[job] = self._need(row, decision)
        if self._size(line, decision):
            is_resized = line.is_resized and self._decider.request(row).resources.memory_mib
            key = (row.decision_key, as_asked, None if is_resized else line.need)
            self._lines.setdefault(key, line).jobs.append(job)

    def _size(self, line: _Line, decision: Optional[Decision]) -> bool:
        """Give the line this decision and return True, unless its jobs could then never run."""
        need = self._need(line.row, decision)
        if (decision and decision.outcome.rejected) or not (self._capacity >= need).all(axis=1).any():
            return False
        line.decision, line.need = decision, need
        return True

    def _need(self, row: Row, decision: Optional[Decision]) -> tuple[float, float]:
        """Return the memory and CPUs that a job holds. A job that reserves no memory holds its peak."""
        granted = decision.outcome.granted if decision else self._decider.request(row).resources
        return (granted.memory_mib or math.ceil(row.peak_mib)) * PER_MIB, number(granted.cpus) or 1

    def _start_one(self, now: float) -> bool:
        """Start the job that the scheduler would start next, and return whether there was one."""
        waiting = sorted(self._lines.items(), key=lambda entry: self._rank(entry[1]))
        if not waiting:
            return False
        needs = np.array([line.need for _, line in waiting[: 1 if self._scheduler == "fcfs" else None]])
        left = (self._free[None] - needs[:, None]) / self._capacity[None]
        score = left.mean(axis=2) if self._scheduler == "best-fit" else 0.0
        scores = np.where((left >= 0).all(axis=2), score, np.inf)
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
        self.at(now + elapsed_s, functools.partial(self._end, job, now + elapsed_s), rank=job)
        self.held[job] = line.need
        self._free[node] -= line.need
        demands = self._demands[node]
        demands[job] = min(row.peak_mib, request.resources.memory_mib or math.inf) * PER_MIB
        while sum(demands.values()) > self._capacity[node, 0]:
            victim = max(demands, key=lambda each: demands[each] - self.held[each, 0])
            self.lost.append(victim)
            self.learning.expect(self._rows[victim].names, self._release(victim)._replace(outcome=KILLED, ended=now))
            self.schedule.host[victim] = -1
            self._enqueue(victim, now, as_asked=True)

    def _end(self, job: int, now: float) -> None:
        """End a job, unless a full node has killed the attempt that was to end now."""
        if job in self._running and now == self.schedule.end_s[job]:
            self.learning.expect(self._rows[job].names, self._release(job))
            self._advance(1)

    def _release(self, job: int) -> Sample:
        node = self.schedule.host[job]
        self._free[node] += self.held[job]
        del self._demands[node][job]
        return self._running.pop(job)


def simulate(context: Context, arguments: Namespace, nodes: Sequence[Server]) -> dict[str, Result]:
    """Return the results of the two runs, under the keys ASKED and POLICY."""
    if arguments.scheduler not in SCHEDULERS:
        raise InputError(f"--apply-policy has no {arguments.scheduler} scheduler; choose from {', '.join(SCHEDULERS)}")
    if arguments.what_if or arguments.reservation != ASKED:
        raise InputError("--apply-policy takes the place of --what-if and --reservation; give one of them")
    decider = Decider(context.settings, resize_pending=arguments.resize_pending)
    rows, assumed = _select(_read(context, arguments, decider), arguments)
    results = {}
    with views.progress(2 * len(rows), "job") as (advance, _):
        for name in (ASKED, POLICY):
            cluster = LearningCluster(rows, decider, nodes, arguments.scheduler, advance, as_asked=name == ASKED)
            cluster.run()
            simulator = Simulator(_trace(rows, cluster, assumed), nodes, arguments.scheduler)
            results[name] = Result(
                simulator, cluster.schedule, [rows[j].job_id for j in cluster.lost], cluster.rejected
            )
    return results


def _read(context: Context, arguments: Namespace, decider: Decider) -> Iterator[Row]:
    if arguments.jobs:
        log = Log(arguments.jobs, context.site, arguments.dates)
        yield from (
            decider.row(job, (submitted, started, ended)) for job, submitted, started, ended in timed(iter(log))
        )
        traces.refuse_or_warn(
            log.path, [(row.line, row.cause) for row in log.bad_rows], log.bad, arguments.skip_bad_rows
        )
        return
    traces.open_store(context)
    for job_history in reader.all_job_histories(context.places):
        if past := stored.past_job(job_history, context.site):
            yield decider.row(*past, named=True)


def _select(every: Iterator[Row], arguments: Namespace) -> tuple[list[Row], list[str]]:
    """Return the jobs to simulate in the order of their submission, and notes on what is assumed of them."""
    (since, until), rows, spread = period_of(arguments), list[Row](), 0
    for row in every:
        if since <= row.submitted < until:
            if isinstance(row.hosts, int) and row.hosts > 1:
                spread += 1
            else:
                rows.append(row)
        if len(rows) > traces.MAX_JOBS:
            raise InputError(f"there are over {traces.MAX_JOBS:,} jobs; simulate a shorter time")
    if not rows:
        raise InputError(
            "no job on one host was submitted in that time; widen --since and --until, or give another log"
        )
    rows.sort(key=lambda row: row.submitted)
    first = rows[0].submitted
    assumed = [
        "the policy starts with no history, and no job needs a GPU",
        "a job uses its peak, or its request if that is less, all the time, and nodes have no swap",
    ]
    if spread:
        assumed.append(f"{views.counted(spread, 'job')} on several hosts left out")
    if arguments.load != 1:
        assumed.append(f"jobs arrive {arguments.load:g} times as fast")
    return [row._replace(submitted=first + (row.submitted - first) / arguments.load) for row in rows], assumed


def _trace(rows: Sequence[Row], cluster: LearningCluster, assumed: Sequence[str]) -> Trace:
    run_s, unknown = np.array([row.elapsed_s for row in rows], float), np.full(len(rows), np.nan)
    return Trace(
        names=[row.job_id for row in rows],
        submit_s=np.array([row.submitted for row in rows], float),
        run_s=run_s,
        estimate_s=run_s,
        memory=cluster.held[:, 0],
        cpus=cluster.held[:, 1],
        gpus=np.zeros(len(rows)),
        **dict.fromkeys(("demand", "hot", "r_predict", "r_opt", "slowdown", "swap_iops"), unknown),
        measured=["submissions, requests, run times, peaks, and CPU use where it is recorded"],
        assumed=assumed,
    )
