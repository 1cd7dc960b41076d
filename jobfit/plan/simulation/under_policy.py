"""Runs the jobs of a log or of the store on a cluster twice: as they asked, and under the policy.

The policy learns from jobs as they end, so their sizes are not known in advance and the compiled loops cannot be used.
"""

from __future__ import annotations

import collections
import functools
import json
import math
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

import numpy as np

from esub.decision.decide import Decision
from esub.request import Request
from jobcache.learning import cpu_profile
from jobcache.learning.samples import Sample
from jobcache.store import reader
from jobcore.cost import Node
from jobcore.errors import InputError
from jobcore.resources import number
from jobfit.context import Context
from jobfit.logs import stored
from jobfit.logs.log import Log, timed
from jobfit.options.values import period_of
from jobfit.output import views
from jobfit.plan.replay.deciding import Decider, Row, sample_under
from jobfit.plan.replay.engine import Playback
from jobfit.plan.simulation import backfill, lending, traces
from jobfit.plan.simulation.model import PER_MIB, Schedule, Server, Simulator, Trace

ASKED, POLICY = "asked", "policy"
Timeline = Sequence[tuple[float, int]]
_LEAST_BUSY_CPUS = 0.01  # a job that gets 0 CPUs is held


class Result(NamedTuple):
    """One run of the simulation. The simulator's trace has what each job was granted."""

    simulator: Simulator
    schedule: Schedule
    jobs: Sequence[lending.Job]  # those that ran
    lost: list[str]  # the jobs that a full node would have killed
    rejected: int


@dataclass(eq=False)
class _Line:
    """Waiting jobs that get the same grant, oldest first."""

    row: Row
    is_resized: bool  # whether the steward decides on them again while they wait
    expected_s: float  # the run time that backfill plans with
    decision: Optional[Decision] = None  # None for as asked
    state: Hashable = None
    need: tuple[float, float, float] = (0, 0, 0)  # memory, CPUs and GPUs
    jobs: collections.deque[int] = field(default_factory=collections.deque)


class LearningCluster(Playback):
    """One run of the simulation. The scheduler goes by reservations alone, and passes over closed nodes."""

    def __init__(
        self,
        rows: Sequence[Row],
        decider: Decider,
        nodes: Sequence[Server],
        scheduler: str,
        advance: Callable[[int], object],
        *,
        as_asked: bool,
        swap: float,
        bursts: bool,
        timelines: Mapping[str, Timeline],
    ) -> None:
        """Take `rows` in the order of their submission. `advance` is told of each job that ends.

        `swap` is a share of a node's memory, and `timelines` go by the keys of `_key_of`.
        """
        super().__init__()
        self._advance, self._as_asked, self._timelines, self._bursts = advance, as_asked, timelines, bursts
        self.ended: list[lending.Job] = []
        self.rejected = 0
        self.held = np.zeros((len(rows), 3))  # the memory, CPUs and GPUs that each job reserves
        self.schedule = Schedule.empty(len(rows))
        self._rows, self._decider, self._nodes, self._scheduler = rows, decider, nodes, scheduler
        self._capacity = np.array([(node.memory, node.cpus, node.gpus) for node in nodes], float)
        self._free = self._capacity.copy()
        self._lines: dict[Hashable, _Line] = {}
        self._running: dict[int, Sample] = {}
        self._plan = backfill.Plan(self._capacity)
        self._lenders = [_lender(node, swap) for node in nodes]
        self._is_open = np.ones(len(nodes), bool)
        self._resized_after = 0  # so many runs
        self._has_news = False  # since the last try to start jobs

    @property
    def lost(self) -> list[int]:
        """The jobs that a full node would have killed."""
        return sorted(job for lender in self._lenders for job in lender.lost)

    def run(self) -> None:
        """Fill in `schedule`. A job that is rejected, or fits no node as it is decided on at submission, never runs."""
        self.play((row.submitted, job, row) for job, row in enumerate(self._rows))

    def start_waiting(self, now: float) -> None:
        if not self._has_news:
            return
        self._has_news = False
        self.learning.advance(now)
        if self._resized_after != self.learning.count:
            self._resized_after = self.learning.count
            self._resize(now)
        while self._start_one(now):
            pass

    def _resize(self, now: float) -> None:
        for line in self._lines.values():
            if line.is_resized and line.state != (state := self._decider.state(line.row, self.learning, now)):
                line.state = state
                self._size(line, self._decider.decide(line.row, self.learning, now))

    def submit(self, job: int, row: Row, now: float) -> None:
        self._has_news = True
        # The hooks lower no job that the scheduler would refuse as it asks.
        as_asked = self._as_asked or not (self._capacity >= self._need(row, None)).all(axis=1).any()
        decision = None if as_asked else self._decider.decide(row, self.learning, now)
        estimate_s = decision.outcome.estimate_s if decision and self._scheduler == "easy" else None
        line = _Line(row, not as_asked and self._decider.is_resized(row), estimate_s or _limit_s(row))
        if decision and decision.outcome.rejected:
            self.rejected += 1
        self.held[job] = self._need(row, decision)
        if self._size(line, decision):
            is_resized = line.is_resized and self._decider.request(row).resources.memory_mib
            key = (row.decision_key, None if is_resized else line.need, self._scheduler == "easy" and line.expected_s)
            self._lines.setdefault(key, line).jobs.append(job)

    def _size(self, line: _Line, decision: Optional[Decision]) -> bool:
        """Give the line this decision and return True, unless its jobs could then never run."""
        need = self._need(line.row, decision)
        if (decision and decision.outcome.rejected) or not (self._capacity >= need).all(axis=1).any():
            return False
        line.decision, line.need = decision, need
        return True

    def _need(self, row: Row, decision: Optional[Decision]) -> tuple[float, float, float]:
        """Return the memory, CPUs and GPUs that a job holds. A job that reserves no memory holds its peak."""
        granted = decision.outcome.granted if decision else self._decider.request(row).resources
        gpus = (number(granted.gpus) or 0) if self._capacity[:, 2].any() else 0
        return (granted.memory_mib or math.ceil(row.peak_mib)) * PER_MIB, number(granted.cpus) or 1, gpus

    def _start_one(self, now: float) -> bool:
        """Start the job that the scheduler would start next, and return whether there was one."""
        waiting = sorted(self._lines.items(), key=lambda entry: self._rank(entry[1]))
        if not waiting:
            return False
        needs = np.array([line.need for _, line in waiting[: 1 if self._scheduler == "fcfs" else None]])
        left = (self._free[None] - needs[:, None]) / np.maximum(self._capacity[None], 1)
        asks = needs[:, None, 2] > 0
        score = (
            (left[..., 0] + left[..., 1] + asks * left[..., 2]) / (2 + asks) if self._scheduler == "best-fit" else 0.0
        )
        fits = (left >= 0).all(axis=2) & self._is_open
        if self._scheduler == "easy" and not fits[0].any():
            fits &= self._plan.allows(needs, np.array([line.expected_s for _, line in waiting]), now)
        scores = np.where(fits, score, np.inf)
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
        return _limit_s(self._rows[line.jobs[0]]) if self._scheduler == "sjf" else 0, line.jobs[0]

    def _start(self, job: int, line: _Line, node: int, now: float) -> None:
        row = self._rows[job]
        self._running[job] = sample_under(row, self._decider.request(row), line.decision)
        self.schedule.start_s[job], self.schedule.host[job] = now, node
        self.held[job] = line.need
        self._free[node] -= line.need
        self._plan.start(job, node, line.need, now + line.expected_s, now + _limit_s(row))
        self._lenders[node].add(self._on_node(job, line, self._nodes[node].speed), now)
        self._follow(node)

    def _on_node(self, job: int, line: _Line, speed: float) -> lending.Job:
        """Return the job as its node sees it. It can borrow the CPUs that were predicted away, but no others."""
        row, request = self._rows[job], self._decider.request(self._rows[job])
        reserved_mib, cpus = round(line.need[0] / PER_MIB), round(line.need[1])
        asked_mib, logged_cpus = request.resources.memory_mib or reserved_mib, number(request.resources.cpus) or 1
        own_cpus = max((line.decision and line.decision.own_cpus) or cpus, cpus)
        profile = json.loads(row.cpu_profile) if row.cpu_profile else ()
        mean_cpus = cpu_profile.mean_use(profile, own_cpus)
        stretch = cpu_profile.stretch(profile, logged_cpus, own_cpus) if own_cpus < logged_cpus else 1.0
        peak_mib = min(math.ceil(row.peak_mib), asked_mib)
        curve: lending.Curve = [(0.0, peak_mib)]  # a job that was not lowered counts whole, whatever it uses
        if reserved_mib < asked_mib:
            curve = lending.curve_of(row.job_id, peak_mib, self._timelines.get(_key_of(row), ()), row.elapsed_s)
        busy_cpus = own_cpus if mean_cpus is None else max(mean_cpus, _LEAST_BUSY_CPUS)
        load = lending.bursts_of(row.job_id, busy_cpus, own_cpus) if self._bursts else [(0.0, busy_cpus)]
        return lending.Job(
            number=job,
            work_s=row.elapsed_s * stretch / speed,
            reserved_mib=reserved_mib,
            asked_mib=asked_mib,
            stages=lending.stages_of(curve, load),
            cpus=cpus,
            asked_cpus=own_cpus,
            interactive=request.interactive,
        )

    def _follow(self, node: int) -> None:
        """Take note of a change on a node, and arrange for its next one."""
        lender = self._lenders[node]
        self._is_open[node] = not lender.is_closed
        if lender.due < math.inf:
            self.at(lender.due, functools.partial(self._advance_node, node, lender.due), rank=node)

    def _advance_node(self, node: int, now: float) -> None:
        lender = self._lenders[node]
        if now != lender.due:  # a later change has moved it
            return
        was_closed = lender.is_closed
        for job in lender.advance(now):
            self._end(job, node, now)
        if was_closed and not lender.is_closed:
            self._has_news = True
        self._follow(node)

    def _end(self, job: lending.Job, node: int, now: float) -> None:
        started = float(self.schedule.start_s[job.number])
        sample = self._running.pop(job.number)._replace(started=started, ended=now, elapsed_s=job.work_s + job.shared_s)
        self.learning.expect(self._rows[job.number].names, sample._replace(shared_s=job.shared_s))
        self.schedule.end_s[job.number] = now
        self._free[node] += self.held[job.number]
        self._plan.end(job.number, node)
        self.ended.append(job)
        self._has_news = True
        self._advance(1)


def _limit_s(row: Row) -> float:
    """Return the job's walltime, or its run time if it has none."""
    return row.walltime_s if isinstance(row.walltime_s, int) else row.elapsed_s


def _lender(node: Server, swap: float) -> lending.LendingNode:
    memory_mib = int(node.memory // PER_MIB)
    return lending.LendingNode(memory_mib, 0 if node.swap_iops == 0 else int(swap * memory_mib), node.cpus)


def _key_of(row: Row) -> str:
    """Return a key that tells a run from the other attempts of its job."""
    return f"{row.job_id} {row.started}"


def simulate(context: Context, arguments: Namespace, nodes: Sequence[Server]) -> dict[str, Result]:
    """Return the results of the two runs, under the keys ASKED and POLICY."""
    if arguments.what_if or arguments.reservation != ASKED:
        raise InputError("--apply-policy takes the place of --what-if and --reservation; give one of them")
    kinds = sorted(
        dict.fromkeys(Node(each.cpus, int(each.memory // PER_MIB), each.gpus) for each in nodes),
        key=lambda kind: kind.mib / kind.cpus,
    )

    def node_of(request: Request) -> Node:
        return next((kind for kind in kinds if kind.gpus >= (number(request.resources.gpus) or 0)), kinds[0])

    swaps = bool(arguments.swap) and all(each.swap_iops != 0 for each in nodes)
    decider = Decider(context.settings, node_of, resize_pending=arguments.resize_pending, swaps=swaps)
    timelines: dict[str, Timeline] = {}
    rows, assumed = _select(_read(context, arguments, decider, timelines), arguments)
    if not any(node.gpus for node in nodes):
        assumed[0] += ", and no job needs a GPU"
    results = {}
    with views.progress(2 * len(rows), "job") as (advance, _):
        for name in (ASKED, POLICY):
            cluster = LearningCluster(
                rows,
                decider,
                nodes,
                arguments.scheduler,
                advance,
                as_asked=name == ASKED,
                swap=arguments.swap or 0,
                bursts=arguments.bursts,
                timelines=timelines,
            )
            cluster.run()
            simulator = Simulator(_trace(rows, cluster, assumed), nodes, arguments.scheduler)
            results[name] = Result(
                simulator, cluster.schedule, cluster.ended, [rows[j].job_id for j in cluster.lost], cluster.rejected
            )
    return results


def _read(context: Context, arguments: Namespace, decider: Decider, timelines: dict[str, Timeline]) -> Iterator[Row]:
    """Yield the jobs of the log or the store, and put the timeline of each that has one in `timelines`."""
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
            row = decider.row(*past, named=True)
            if job_history.run and job_history.run.timeline:
                timelines[_key_of(row)] = job_history.run.timeline
            yield row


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
        "the policy starts with no history",
        f"a job does its parallel work in {lending.BURSTS} bursts on all its CPUs, and the rest on one"
        if arguments.bursts
        else "a job uses its mean CPUs throughout; see --bursts",
        f"a job with no timeline jumps from {lending.FIRST_SHARE:.0%} of its peak to all of it, at a random time",
        f"nodes have swap of {arguments.swap:.0%} of their memory, and paging costs no time"
        if arguments.swap
        else "nodes have no swap; see --swap",
        "a node closes at once, and no held job is requeued",
    ]
    if arguments.scheduler == "easy":
        assumed.append("backfill goes by a job's time estimate where the policy gives one, and else by its walltime")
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
        gpus=cluster.held[:, 2],
        **dict.fromkeys(("demand", "hot", "r_predict", "r_opt", "slowdown", "swap_iops"), unknown),
        measured=["submissions, requests, run times, peaks, and CPU use where it is recorded"],
        assumed=assumed,
    )
