"""One run of `simulate --apply-policy`.

The policy learns from jobs as they end, so their sizes are not known in advance and the compiled loops cannot be used.
"""

from __future__ import annotations

import array
import collections
import functools
import heapq
import marshal
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional

import numpy as np

from jobcache.learning import cpu_profile
from jobfit.plan.replay.deciding import Basis, Grant, Terms
from jobfit.plan.replay.learning import Source
from jobfit.plan.replay.playback import Playback
from jobfit.plan.replay.rows import Row, Rows, Shape
from jobfit.plan.simulation import lending
from jobfit.plan.simulation.backfill import Need
from jobfit.plan.simulation.engine import Floats
from jobfit.plan.simulation.model import PER_MIB, Schedule, Server, ranks
from jobfit.plan.simulation.waiting import Queue

Timeline = Sequence[tuple[float, int]]
_LEAST_BUSY_CPUS = 0.01  # a job that gets 0 CPUs is held
_LAST = -1


class Jobs(NamedTuple):
    """The jobs to simulate, in the order of their submission."""

    rows: Rows
    packed: Sequence[bytes]  # each job's row, which takes a third of the memory so
    submit_s: Floats
    timelines: Mapping[tuple[str, float], Timeline]  # by a job's id and start, which tell it from its other attempts

    def row(self, job: int) -> Row:
        return tuple.__new__(Row, marshal.loads(self.packed[job]))


@dataclass
class Losses:
    """What the jobs that have ended lost on their nodes."""

    work_s: float = 0.0
    held: int = 0
    held_s: float = 0.0
    longest_hold_s: float = 0.0
    shared_s: float = 0.0
    credited_s: float = 0.0

    def add(self, job: lending.Job) -> None:
        self.work_s += job.work_s
        self.shared_s += job.shared_s
        self.credited_s += job.credited_s
        if job.held_s > 0:
            self.held += 1
            self.held_s += job.held_s
            self.longest_hold_s = max(self.longest_hold_s, job.longest_hold_s)


@dataclass(eq=False)
class _Line:
    """Waiting jobs that get the same grant, oldest first. Only the first is in the queue."""

    key: Hashable
    first: int
    last: int
    terms: Terms
    need: Need
    expected_s: float  # the run time that backfill plans with


class _Watch:
    """Tells which of the lines that the steward resizes may have to be decided on again."""

    def __init__(self) -> None:
        self.rows: dict[_Line, Row] = {}
        self._bases: dict[_Line, Basis] = {}
        self._by_source: dict[Optional[Source], set[_Line]] = collections.defaultdict(set)
        self._ageing: list[tuple[float, int, _Line]] = []  # a heap, by when the age of its runs begins to count
        self._count = 0

    def add(self, line: _Line, row: Row, basis: Basis) -> None:
        self.rows[line], self._bases[line], self._count = row, basis, self._count + 1
        for source, _, _ in basis.answers:
            self._by_source[source].add(line)
        if basis.fresh_until < math.inf:
            heapq.heappush(self._ageing, (basis.fresh_until, self._count, line))
        if len(self._ageing) > 2 * len(self._bases) + 1000:
            self._ageing = sorted((each.fresh_until, -at, line) for at, (line, each) in enumerate(self._bases.items()))

    def remove(self, line: _Line) -> None:
        if basis := self._bases.pop(line, None):
            del self.rows[line]
            for source, _, _ in basis.answers:
                self._by_source[source].discard(line)

    def outdated(self, changed: set[Optional[Source]], now: float) -> list[_Line]:
        """Return the lines whose decision no longer holds, now that these sources have new runs."""
        doubted = set[_Line]().union(*[self._by_source.get(source, ()) for source in changed])
        while self._ageing and self._ageing[0][0] < now and self._ageing[0][2] not in self._bases:
            heapq.heappop(self._ageing)
        if self._ageing and self._ageing[0][0] < now:
            doubted.update(line for until, _, line in self._ageing if until < now and line in self._bases)
        return [line for line in doubted if not self._bases[line].holds(now)]


class LearningCluster(Playback):
    """One run of the simulation. The scheduler goes by reservations alone, and passes over closed nodes."""

    def __init__(
        self,
        jobs: Jobs,
        nodes: Sequence[Server],
        scheduler: str,
        advance: Callable[[int], object],
        *,
        as_asked: bool,
        resize_pending: bool,
        swap: float,
        bursts: bool,
    ) -> None:
        """`advance` is told of each job that ends, and `swap` is a share of a node's memory."""
        super().__init__(jobs.rows, swaps=bool(swap) and all(node.swap_iops != 0 for node in nodes))
        self._jobs, self._nodes, self._advance, self._as_asked, self._bursts = jobs, nodes, advance, as_asked, bursts
        count, capacity = len(jobs.packed), [(node.memory, node.cpus, node.gpus) for node in nodes]
        self.losses, self.rejected = Losses(), 0
        self.held = np.zeros((count, 3))  # the memory, CPUs and GPUs that each job reserves
        self.schedule = Schedule.empty(count)
        self._kinds, self._has_gpus = set(capacity), any(node.gpus for node in nodes)
        self._fits_somewhere = functools.lru_cache(maxsize=4096)(self._fits_some_node)
        self._queue = Queue(capacity, scheduler)
        self._rank_of: Sequence[int] = range(count)
        if scheduler == "sjf":
            limits = [_limit_s(row, jobs.rows.shape(row.shape)) for row in map(jobs.row, range(count))]
            self._rank_of = array.array("q", ranks(np.array(limits)).tolist())
        self._lines: dict[Hashable, _Line] = {}
        self._line_of: dict[int, _Line] = {}  # by the rank of its first job
        self._behind = array.array("q", [_LAST]) * count  # the next job in each one's line
        self._watch = _Watch() if resize_pending and not as_asked else None
        if self._watch:
            self.learning.news = []
        self._running: dict[int, tuple[Row, Shape, Terms, Need, float]] = {}
        self._lenders = [_lender(node, swap) for node in nodes]
        self._awaited = [math.inf] * len(nodes)  # the time of each node's next event
        self._has_news = False  # since the last try to start jobs

    @property
    def lost(self) -> list[int]:
        """The jobs that a full node would have killed."""
        return sorted(job for lender in self._lenders for job in lender.lost)

    def run(self) -> None:
        """Fill in `schedule`. A job that is rejected, or fits no node as it is decided on at submission, never runs."""
        self.play((float(time), job, self._jobs.row(job)) for job, time in enumerate(self._jobs.submit_s))

    def submit(self, job: int, row: Row, now: float) -> None:
        self._has_news, shape, grant = True, self._jobs.rows.shape(row.shape), None
        terms = Terms(shape.asked)
        need = self._need(row, terms)
        # The hooks lower no job that the scheduler would refuse as it asks.
        if not self._as_asked and self._fits_somewhere(need):
            grant = self.decider.grant(row, shape, now)
            terms, need = grant.terms, self._need(row, grant.terms)
            self.rejected += bool(grant.decision.outcome.rejected)
        if not self._can_run(grant, need):
            self.held[job] = need
            return
        expected_s = self._queue.plan and ((grant and grant.decision.outcome.estimate_s) or _limit_s(row, shape))
        watch = self._watch if grant and shape.may_resize else None
        key = (row.decision_key, None if watch and shape.asked.mib else need, expected_s)
        if line := self._lines.get(key):
            self._behind[line.last], line.last = job, job
            return
        line = self._lines[key] = _Line(key, job, job, terms, need, expected_s or 0)
        self._enter(line)
        if watch and grant:
            watch.add(line, row, grant.basis)

    def start_waiting(self, now: float) -> None:
        if not self._has_news:
            return
        self._has_news = False
        self.learning.advance(now)
        if self._watch and self.learning.news:
            changed = {source for names in self.learning.news for source in self.learning.sources_of(names)}
            self.learning.news.clear()
            for line in self._watch.outdated(changed, now):
                self._resize(self._watch, line, now)
        while start := self._queue.next_start(now):
            line = self._leave(start.rank)
            job, line.first = line.first, self._behind[line.first]
            if line.first != _LAST:
                self._enter(line)
            else:
                del self._lines[line.key]
                if self._watch:
                    self._watch.remove(line)
            self._start(job, line, start.node, now)

    def _enter(self, line: _Line) -> None:
        rank = self._rank_of[line.first]
        self._line_of[rank] = line
        self._queue.add(rank, line.need, line.expected_s)

    def _leave(self, rank: int) -> _Line:
        self._queue.remove(rank)
        return self._line_of.pop(rank)

    def _resize(self, watch: _Watch, line: _Line, now: float) -> None:
        """Decide on a line again. It keeps what it has if its jobs could otherwise never run."""
        row = watch.rows[line]
        grant = self.decider.grant(row, self._jobs.rows.shape(row.shape), now)
        watch.remove(line)
        watch.add(line, row, grant.basis)
        if grant.terms != line.terms and self._can_run(grant, need := self._need(row, grant.terms)):
            self._leave(self._rank_of[line.first])
            line.terms, line.need = grant.terms, need
            self._enter(line)

    def _can_run(self, grant: Optional[Grant], need: Need) -> bool:
        return not (grant and grant.decision.outcome.rejected) and self._fits_somewhere(need)

    def _fits_some_node(self, need: Need) -> bool:
        return any(all(amount <= most for amount, most in zip(need, kind)) for kind in self._kinds)

    def _need(self, row: Row, terms: Terms) -> Need:
        """Return what a job holds. One that reserves no memory holds its peak."""
        cpus, mib, gpus, _ = terms.size
        return (mib or math.ceil(row.peak_mib)) * PER_MIB, cpus, gpus if self._has_gpus else 0

    def _start(self, job: int, line: _Line, node: int, now: float) -> None:
        row, lender = self._jobs.row(job), self._lenders[node]
        shape, was_closed = self._jobs.rows.shape(row.shape), lender.is_closed
        self._running[job] = (row, shape, line.terms, line.need, now)
        self.schedule.start_s[job], self.schedule.host[job], self.held[job] = now, node, line.need
        self._queue.take(node, line.need)
        if self._queue.plan:
            self._queue.plan.start(job, node, line.need, now + line.expected_s, now + _limit_s(row, shape))
        lender.add(self._on_node(job, row, shape, line, self._nodes[node].speed), now)
        self._follow(node, was_closed=was_closed)

    def _on_node(self, job: int, row: Row, shape: Shape, line: _Line, speed: float) -> lending.Job:
        """Return the job as its node sees it. It can borrow the CPUs that were predicted away, but no others."""
        reserved_mib, cpus = round(line.need[0] / PER_MIB), round(line.need[1])
        asked_mib, logged_cpus, profile = shape.asked.mib or reserved_mib, shape.asked.cpus, row.cpu_profile
        own_cpus = max(line.terms.own_cpus or cpus, cpus)
        mean_cpus = cpu_profile.mean_use(profile, own_cpus)
        stretch = cpu_profile.stretch(profile, logged_cpus, own_cpus) if own_cpus < logged_cpus else 1.0
        peak_mib = min(math.ceil(row.peak_mib), asked_mib)
        curve: lending.Curve = [(0.0, peak_mib)]  # a job that was not lowered counts whole, whatever it uses
        if reserved_mib < asked_mib:
            timeline = self._jobs.timelines.get((row.job_id, row.started), ())
            curve = lending.curve_of(row.job_id, peak_mib, timeline, row.elapsed_s)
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
            interactive=shape.request.interactive,
        )

    def _follow(self, node: int, *, was_closed: bool) -> None:
        """Take note of a change on a node, and arrange for its next one."""
        lender = self._lenders[node]
        if lender.is_closed and not was_closed:
            self._queue.close(node)
        elif was_closed and not lender.is_closed:
            self._queue.reopen(node)
            self._has_news = True
        if lender.due != self._awaited[node]:
            self._awaited[node] = lender.due
            if lender.due < math.inf:
                self.at(lender.due, functools.partial(self._advance_node, node, lender.due), rank=node)

    def _advance_node(self, node: int, now: float) -> None:
        lender = self._lenders[node]
        if now != lender.due:  # a later change has moved it
            return
        was_closed, self._awaited[node] = lender.is_closed, math.inf
        for job in lender.advance(now):
            self._end(job, node, now)
        self._follow(node, was_closed=was_closed)

    def _end(self, job: lending.Job, node: int, now: float) -> None:
        row, shape, terms, need, started = self._running.pop(job.number)
        if not self._as_asked:
            sample, elapsed_s = self.decider.sample(row, shape, terms), job.work_s + job.shared_s
            sample = sample._replace(started=started, ended=now, elapsed_s=elapsed_s, shared_s=job.shared_s)
            self.learning.expect(row.names, sample)
        self.schedule.end_s[job.number] = now
        self._queue.release(node, need)
        if self._queue.plan:
            self._queue.plan.end(job.number, node)
        self.losses.add(job)
        self._has_news = True
        self._advance(1)


def _limit_s(row: Row, shape: Shape) -> float:
    """Return the job's walltime, or its run time if it has none."""
    return row.elapsed_s if shape.walltime_s is None else shape.walltime_s


def _lender(node: Server, swap: float) -> lending.LendingNode:
    memory_mib = int(node.memory // PER_MIB)
    return lending.LendingNode(memory_mib, 0 if node.swap_iops == 0 else int(swap * memory_mib), node.cpus)
