"""Takes past jobs through the real decision, each with only the runs that had finished at the time, and scores them.

Families learn nothing from each other, so the jobs are sorted on disk and taken one family after another. Under a
policy that uses none, each signature is a family of its own. Under one with a prior, all jobs are taken together.
"""

from __future__ import annotations

import abc
import collections
import heapq
import itertools
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from esub.decision.decide import Decision
from esub.request import Request
from esub.settings import Settings
from jobcache.learning.samples import GOOD, KILLED, VOID, Sample
from jobcore.cost import DEFAULT_NODE, Holding, Node
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobfit.logs.asking.cluster import main_kind
from jobfit.logs.past_job import PastJob
from jobfit.plan.replay import following, waits
from jobfit.plan.replay.deciding import Decider, Effects, Row, sample_under
from jobfit.plan.replay.learning import Learning, Names
from jobfit.plan.replay.score import GBH, Score, Shares, if_known, is_in_band
from jobfit.plan.replay.timelines import Span, Timelines, cpu_profile_of
from jobfit.plan.replay.waits import Waits

ASSUMED_MIB = 15259  # 16 GB
Grant = tuple[str, float, Optional[int], Optional[int]]  # a job's id, seconds into its run, CPUs and reservation
_CHUNK = 5000
_AT_ONCE = "SELECT '', rowid, * FROM jobs ORDER BY decided, rowid"
_BY_SIGNATURE = "SELECT user || ' ' || signature, rowid, * FROM jobs ORDER BY user, signature, decided, rowid"
_BY_FAMILY = """
    SELECT coalesce(max(family) OVER (PARTITION BY user, signature), signature) AS lot, rowid, * FROM jobs
    ORDER BY lot, decided, rowid"""


class Playback(abc.ABC):
    """The event loop of `replay`, which starts jobs as logged, and of `simulate --apply-policy`, which has nodes."""

    def __init__(self) -> None:
        self.learning = Learning()
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def play(self, arrivals: Iterable[tuple[float, int, Row]]) -> None:
        """Play jobs until all have ended. Each arrival is a time, a job's number and its row, in the order of time.

        At each instant the events come first, then the arrivals, and then the starts.
        """
        coming = iter(arrivals)
        arrival = next(coming, None)
        while arrival or self._events:
            if arrival and arrival[0] < self._next_event():
                now, job, row = arrival
                self.learning.advance(now)
                self.submit(job, row, now)
                arrival = next(coming, None)
            else:
                now, _, _, action = heapq.heappop(self._events)
                self.learning.advance(now)
                action()
            if now < min(self._next_event(), arrival[0] if arrival else math.inf):
                self.start_waiting(now)
        self.learning.advance(math.inf)

    def at(self, time: float, action: Callable[[], None], rank: int = 0) -> None:
        """Have `action` called at this time. Events of one time go by `rank`, and then in the order of these calls."""
        heapq.heappush(self._events, (time, rank, next(self._order), action))

    def _next_event(self) -> float:
        return self._events[0][0] if self._events else math.inf

    @abc.abstractmethod
    def submit(self, job: int, row: Row, now: float) -> None:
        """Decide on a job that has arrived."""

    @abc.abstractmethod
    def start_waiting(self, now: float) -> None:
        """Start the waiting jobs that can start now."""


class Kind(NamedTuple):
    """One user's signature, with the score of its jobs that ended well, and that of all of them."""

    user: str
    signature: str
    name: str
    verdict: Optional[str]
    score: Score
    every: Score


class _Job(NamedTuple):
    """A job between its decision and its end."""

    position: int  # in the log
    row: Row
    decision: Decision
    spans: list[Span]
    held: following.Reservations
    why_kept: Optional[str]


@dataclass
class Result:
    """The scores of a replay: in all, for each user, and for the signatures that stand out."""

    total: Score = field(default_factory=Score)  # of the jobs that ended well, as are `users`
    every: Score = field(default_factory=Score)  # however they ended
    users: dict[str, Score] = field(default_factory=lambda: collections.defaultdict(Score))
    kinds: list[Kind] = field(default_factory=list)  # those that waste most as asked, and those that are hurt most
    signatures: int = 0
    verdicts: collections.Counter[str] = field(default_factory=collections.Counter)
    left_out: collections.Counter[str] = field(default_factory=collections.Counter)  # of `total`
    waits: Optional[Waits] = None
    no_swap: bool = False
    assumed: int = 0
    assumed_mib: Optional[int] = None
    without_cpu_use: int = 0  # jobs with several CPUs and no record of their use, which `cpus: predicted` needs
    above_node: int = 0  # jobs on one host that ask for more than the node has
    uncounted_gpus: int = 0  # jobs with GPUs, in a node that has none
    with_timeline: int = 0
    followable: int = 0  # jobs with a timeline that the policy lets the steward follow
    effects: Effects = field(default_factory=Effects)
    shares: Shares = field(default_factory=Shares)
    savers: list[Kind] = field(default_factory=list)  # the signatures that save the most node-hours

    def add(self, kind: Kind) -> None:
        """Count a signature whose jobs are all played."""
        self.every.add(kind.every)
        self.savers.append(kind)
        if not kind.score.jobs:
            return
        self.signatures += 1
        if kind.verdict:
            self.verdicts[kind.verdict] += 1
        self.total.add(kind.score)
        self.users[kind.user].add(kind.score)
        self.kinds.append(kind)

    @property
    def extra_time(self) -> float:
        """Return the share by which fewer CPUs lengthen the run time of all jobs, scored or not."""
        extra_hours = self.every.hours - self.every.requested_hours
        return extra_hours / self.shares.run_hours if self.shares.run_hours else 0.0


@dataclass
class Replay:
    """Replays past jobs under one policy. Give it every job with `add`, and then call `finish`."""

    settings: Settings
    resize_pending: bool
    node: Node = DEFAULT_NODE
    queue_nodes: Mapping[str, Node] = field(default_factory=dict)  # in place of `node`, for the jobs of these queues
    timelines: Optional[Timelines] = None
    follow: Optional[str] = None  # "both" or "down", for the jobs that have a timeline
    on_outcome: Optional[Callable[[float, Outcome], object]] = None  # is told of each decision, with its time
    on_grants: Optional[Callable[[Iterator[Grant]], object]] = None  # is told of all grants, in the log's order
    tells_waits: bool = False
    no_swap: bool = False  # the nodes are known to have none

    def __post_init__(self) -> None:
        self.decider = Decider(
            self.settings, self.node_of, resize_pending=self.resize_pending, swaps=False if self.no_swap else None
        )
        self.db = sqlite3.connect("")  # a temporary file
        self.db.execute(f"CREATE TABLE jobs ({', '.join(Row._fields)})")
        self.db.execute("CREATE TABLE grants (number, job, at_s, cpus, mib)")
        self.db.execute("CREATE TABLE held (submitted, started, asked_nodes, asked_s, nodes, seconds)")
        self._unwritten: list[Row] = []
        self._any_request = self._any_relatives = False

    def node_of(self, request: Request) -> Node:
        """Return the node in which the job's cost is counted. One with GPUs has to have run on a node with GPUs."""
        node = self.queue_nodes.get("".join(request.placement.queues[:1]), self.node)
        if node.gpus or not number(request.resources.gpus):
            return node
        with_gpus = [each for each in (self.node, *self.queue_nodes.values()) if each.gpus]
        return type(node)(*main_kind(with_gpus)) if with_gpus else node

    def add(self, job: PastJob, times: tuple[float, float, float], *, named: bool = False) -> None:
        """Store a job for the replay. A `named` job keeps its signature, whatever the policy would call it."""
        if self.timelines and (profile := cpu_profile_of(self.timelines.of(job.log_id or job.job_id, job.elapsed_s))):
            job = job._replace(cpu_profile=profile)
        row = self.decider.row(job, times, named=named)
        self._any_request |= bool(job.request.resources.memory_mib)
        self._any_relatives |= bool(row.family or row.pool)
        self._unwritten.append(row)
        if len(self._unwritten) >= _CHUNK:
            self._write()

    def _write(self) -> None:
        self.db.executemany(f"INSERT INTO jobs VALUES ({', '.join('?' * len(Row._fields))})", self._unwritten)
        self._unwritten.clear()

    def finish(self, request_mib: Optional[int], top: int, advance: Callable[[int], object]) -> Result:
        """Replay the stored jobs and return their scores. Jobs that made no request are given `request_mib`."""
        self._write()
        result = Result(no_swap=self.no_swap, assumed_mib=request_mib or (None if self._any_request else ASSUMED_MIB))
        self.decider.assumed_mib, result.effects.unjudged = result.assumed_mib, self.decider.router.unjudged()
        by_lots = _BY_FAMILY if self._any_relatives else _BY_SIGNATURE
        stored = self.db.execute(_AT_ONCE if self.decider.uses_prior else by_lots)
        for _, lot in itertools.groupby(stored, key=lambda values: values[0]):
            rows = ((values[1], Row._make(values[2:])) for values in lot)
            family = _AsLogged(self, result, advance)
            family.play((row.decided, position, row) for position, row in rows)
            for kind in family.kinds():
                result.add(kind)
            if len(result.savers) > 4 * top + _CHUNK:
                _keep_leaders(result, top)
        _keep_leaders(result, top)
        if self.on_grants:
            self.on_grants(self.db.execute("SELECT job, at_s, cpus, mib FROM grants ORDER BY number, at_s"))
        if self.tells_waits:
            result.waits = self._waits()
        self.db.close()
        return result

    def _waits(self) -> Waits:
        def held(time: str, amounts: str) -> Iterator[tuple[float, float, float]]:
            return self.db.execute(f"SELECT {time}, {amounts} FROM held ORDER BY {time}, started, rowid")

        nodes = waits.most_nodes(held("started", "asked_nodes, asked_s"))
        asked_s = waits.mean_wait_s(held("submitted", "asked_nodes, asked_s"), nodes)
        return Waits(nodes, asked_s, waits.mean_wait_s(held("submitted", "nodes, seconds"), nodes))


class _AsLogged(Playback):
    """Plays the jobs of one family, each at the start that the log gives it, and counts them in the result."""

    def __init__(self, replay: Replay, result: Result, advance: Callable[[int], object]) -> None:
        super().__init__()
        self._replay, self._decider, self._result, self._advance = replay, replay.decider, result, advance
        self._names: dict[tuple[str, str], str] = {}
        self._good: dict[tuple[str, str], Score] = collections.defaultdict(Score)  # of the jobs that ended well
        self._others: dict[tuple[str, str], Score] = collections.defaultdict(Score)

    def submit(self, job: int, row: Row, now: float) -> None:
        self._advance(1)
        replay, decision = self._replay, self._decider.decide(row, self.learning, now)
        if replay.on_outcome:
            replay.on_outcome(now, decision.outcome)
        self._result.effects.count(row.user, decision.outcome)
        self._names[row.user, row.signature] = row.name
        spans = replay.timelines.of(row.job_id, row.elapsed_s) if replay.timelines else []
        held: following.Reservations = [(0, decision.outcome.granted.memory_mib or 0)]
        why_kept = self._decider.why_kept(row, decision)
        running = _Job(job, row, decision, spans, held, why_kept)
        self._next_round(running, self._rounds(running))

    def start_waiting(self, now: float) -> None:
        """Do nothing, since the log says when each job starts."""

    def kinds(self) -> Iterator[Kind]:
        """Yield the signatures that have a score, once all jobs are played."""
        for (user, signature), name in self._names.items():
            good, every = self._good[user, signature], self._others[user, signature]
            every.add(good)
            if every.jobs:
                final = self.learning.own(Names(user, signature, None, None)).estimate
                yield Kind(user, signature[:16], name, final.verdict if final else None, good, every)

    def _rounds(self, job: _Job) -> Iterator[float]:
        """Return the steward's rounds over the job, which are none unless it is followed."""
        replay, both_ways = self._replay, self._replay.follow == "both"
        if job.spans:
            self._result.with_timeline += 1
        if not (replay.follow and job.spans and self._decider.follows(job.row, job.decision, both_ways=both_ways)):
            return iter(())
        self._result.followable += 1
        bounds_at = following.bounds_over_time(self._decider, job.row, self.learning, both_ways=both_ways)
        round_s = replay.settings.site.steward.interval_s
        return following.rounds(job.spans, job.row.started, job.held, bounds_at, round_s)

    def _next_round(self, job: _Job, rounds: Iterator[float]) -> None:
        """Play the job up to its next round, or end it if it has no more."""
        if (time := next(rounds, None)) is not None:
            self.at(time, lambda: self._next_round(job, rounds))
            return
        if self._replay.on_grants:
            cpus = number(job.decision.outcome.granted.cpus)
            grants = [(job.position, job.row.job_id, at_s, cpus, mib or None) for at_s, mib in job.held]
            self._replay.db.executemany("INSERT INTO grants VALUES (?, ?, ?, ?, ?)", grants)
        self._end(job)

    def _end(self, job: _Job) -> None:
        """Score the job, and hand its run to the learning. With no request or no peak it counts as it asked."""
        row, result, request = job.row, self._result, self._decider.request(job.row)
        sample, node = sample_under(row, request, job.decision), self._replay.node_of(request)
        if job.spans:
            sample = following.with_timeline(sample, job.spans, job.held)
        gpus = number(request.resources.gpus) or 0
        asked = Holding(number(request.resources.cpus) or 1, request.resources.memory_mib or 0, row.elapsed_s, gpus)
        if gpus and not node.gpus:
            result.uncounted_gpus += 1
        asked_hours = node.hours(asked)
        result.shares.requested_gbh += asked.mib * asked.seconds * GBH
        if row.outcome != GOOD or not asked.mib:
            result.left_out[_why_not_good(row)] += 1
        if asked.mib and row.peak_mib:
            hours = self._score(job, request, node, asked, sample)
            result.shares.count(row, None if job.held[1:] else job.why_kept, asked_hours, hours)
            known = if_known(asked, row.peak_mib, sample.cpu_use if row.hosts == 1 else None)
        else:
            hours, known = asked_hours, asked
            result.shares.leave_out(row, "made no request" if row.peak_mib else "have no peak", asked_hours)
            self.learning.expect(row.names, sample)
        result.shares.bound_node_hours += node.hours(known)
        if self._replay.tells_waits and row.elapsed_s:
            amounts = (3600 * asked_hours / row.elapsed_s, row.elapsed_s, 3600 * hours / sample.elapsed_s)
            values = (row.submitted, row.started, *amounts, sample.elapsed_s)
            self._replay.db.execute("INSERT INTO held VALUES (?, ?, ?, ?, ?, ?)", values)

    def _score(self, job: _Job, request: Request, node: Node, asked: Holding, sample: Sample) -> float:
        """Count a job that has a request and a peak, hand its runs to the learning, and return its node-hours."""
        row, ceiling_mib = job.row, job.decision.outcome.ceiling_mib
        score = (self._good if row.outcome == GOOD else self._others)[row.user, row.signature]
        before = score.node_hours
        self._count(job, score, node, asked, sample.elapsed_s)
        own_limit_mib = number(request.resources.limit_mib) or asked.mib
        if ceiling_mib and ceiling_mib < min(row.peak_mib, asked.mib, own_limit_mib):
            score.killed += 1  # and it runs again as asked
            score.node_hours += node.hours(asked)
            self.learning.expect(row.names, sample._replace(outcome=KILLED, demand_mib=ceiling_mib))
            sample = sample_under(row, request, None)._replace(started=sample.ended, ended=sample.ended + row.elapsed_s)
        self.learning.expect(row.names, sample)
        return score.node_hours - before

    def _count(self, job: _Job, score: Score, node: Node, asked: Holding, elapsed_s: float) -> None:
        """Count a job that runs for `elapsed_s` under its decision."""
        row, result, outcome = job.row, self._result, job.decision.outcome
        granted = Holding(
            number(outcome.granted.cpus) or asked.cpus,
            outcome.granted.memory_mib or asked.mib,
            elapsed_s,
            number(outcome.granted.gpus) or 0,
        )
        pieces = []
        if job.spans:
            reservations = [(0, int(granted.mib)), *job.held[1:]]
            pieces = list(following.pieces(job.spans, reservations, elapsed_s / row.elapsed_s))
        score.count(asked.mib, granted.mib, row.peak_mib, row.elapsed_s)
        score.count_held(node, asked, granted, row.peak_mib, pieces, len(job.held) - 1)
        if (job.decision.own_cpus or 0) > 1 and not row.cpu_profile:
            result.without_cpu_use += 1
        if row.hosts == 1 and (asked.cpus > node.cpus or asked.mib > node.mib or asked.gpus > node.gpus > 0):
            result.above_node += 1
        if self._decider.is_assumed(row):
            result.assumed += 1
        if outcome.rejected:
            score.rejected += 1
        if predicted_mib := _predicted_mib(outcome):
            score.predictions += 1
            if is_in_band(predicted_mib, row.peak_mib):
                score.in_band += 1


def _why_not_good(row: Row) -> str:
    """Return why a job is not among those that ended well with a request and a peak."""
    if row.outcome == VOID:
        return "have no known ending" if row.peak_mib else "have no peak"
    return "made no request" if row.outcome == GOOD else "did not end well"


def _predicted_mib(outcome: Outcome) -> Optional[int]:
    of_memory = (change for change in outcome.changes if change.field != "cpus")
    return next((number(change.after) for change in of_memory if change.source is Source.PREDICTED), None)


def _keep_leaders(result: Result, top: int) -> None:
    kinds = result.kinds
    wasteful = heapq.nlargest(top, kinds, key=lambda kind: kind.score.requested_waste_gbh)
    hurt = heapq.nlargest(top, (k for k in kinds if k.score.newly_undersized), key=lambda k: k.score.newly_undersized)
    result.kinds = list({kind[:2]: kind for kind in (*wasteful, *hurt)}.values())
    result.savers = heapq.nlargest(top, result.savers, key=lambda kind: kind.every.saved_node_hours)
