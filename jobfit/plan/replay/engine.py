"""Takes past jobs through the real decision, each with only the runs that had finished at the time, and scores them.

Families learn nothing from each other, so the jobs are sorted on disk and taken one family after another. Under a
policy that uses none, each signature is a family of its own.
"""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from esub.decision.decide import Decision
from esub.settings import Settings
from jobcache.learning.samples import GOOD, KILLED, VOID
from jobcore.cost import DEFAULT_NODE, Holding, Node
from jobcore.records import Outcome, Source
from jobcore.resources import number
from jobfit.logs.past_job import PastJob
from jobfit.plan.replay import following
from jobfit.plan.replay.admitting import Effects
from jobfit.plan.replay.deciding import Decider, Row, sample_under
from jobfit.plan.replay.learning import Learning, Names
from jobfit.plan.replay.score import GBH, Piece, Score, is_in_band
from jobfit.plan.replay.shares import Shares
from jobfit.plan.replay.timelines import Span, Timelines, cpu_profile_of

ASSUMED_MIB = 15259  # 16 GB
OnOutcome = Callable[[float, Outcome], object]
Grant = tuple[str, Optional[int], Optional[int]]  # a job's id, CPUs and reservation
TimedGrant = tuple[str, float, Optional[int], Optional[int]]  # the same, with seconds into its run after the id
_CHUNK = 5000
_LEFT_OUT = {GOOD: "made no request", VOID: "have no peak"}
_BY_SIGNATURE = "SELECT user || ' ' || signature, rowid, * FROM jobs ORDER BY user, signature, decided, rowid"
_BY_FAMILY = """
    SELECT coalesce(max(family) OVER (PARTITION BY user, signature), signature) AS lot, rowid, * FROM jobs
    ORDER BY lot, decided, rowid"""


class Kind(NamedTuple):
    """One user's signature, with its score."""

    user: str
    signature: str
    name: str
    verdict: Optional[str]
    score: Score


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

    total: Score = field(default_factory=Score)
    users: dict[str, Score] = field(default_factory=lambda: collections.defaultdict(Score))
    kinds: list[Kind] = field(default_factory=list)  # those that waste most as asked, and those that are hurt most
    signatures: int = 0
    verdicts: collections.Counter[str] = field(default_factory=collections.Counter)
    left_out: collections.Counter[str] = field(default_factory=collections.Counter)
    assumed: int = 0
    assumed_mib: Optional[int] = None
    without_cpu_use: int = 0  # jobs with several CPUs that `cpus: predicted` could not size for that reason
    above_node: int = 0  # jobs on one host that ask for more than the node has
    with_timeline: int = 0
    followable: int = 0  # of those, the ones that the policy lets the steward follow
    effects: Effects = field(default_factory=Effects)
    shares: Shares = field(default_factory=Shares)
    savers: list[Kind] = field(default_factory=list)  # the signatures that save the most node-hours
    lowered_with_steps: int = 0  # under a scheduler whose limits would forbid that, were they on

    @property
    def extra_time(self) -> float:
        """The share by which fewer CPUs lengthen the run time of all jobs, with those that have no score."""
        extra_hours = self.total.hours - self.total.requested_hours
        return extra_hours / self.shares.run_hours if self.shares.run_hours else 0.0


class Replay:
    """Give it every job with `add`, and then call `finish`."""

    def __init__(
        self,
        settings: Settings,
        *,
        resize_pending: bool,
        on_outcome: Optional[OnOutcome] = None,
        node: Node = DEFAULT_NODE,
        on_grants: Optional[Callable[[Iterator[Grant]], object]] = None,
        timelines: Optional[Timelines] = None,
        follow: Optional[str] = None,
        on_timed_grants: Optional[Callable[[Iterator[TimedGrant]], object]] = None,
        queue_nodes: Optional[Mapping[str, Node]] = None,
    ) -> None:
        """`on_outcome` is told of each decision with its time, and `on_grants` of all, in the log's order.

        `follow` is "both" or "down", for the jobs that have a timeline. `on_timed_grants` is told of those changes too.
        `queue_nodes` take the place of `node` for the jobs of those queues.
        """
        self._timelines, self._follow, self._on_timed_grants = timelines, follow, on_timed_grants
        self._round_s = settings.site.steward.interval_s
        self._on_outcome, self._on_grants, self._node = on_outcome, on_grants, node
        self._queue_nodes = queue_nodes or {}
        self._decider = Decider(settings, resize_pending=resize_pending)
        self._db = sqlite3.connect("")  # a temporary file
        self._db.execute(f"CREATE TABLE jobs ({', '.join(Row._fields)})")
        self._db.execute("CREATE TABLE grants (number, job, at_s, cpus, mib)")
        self._unwritten: list[Row] = []
        self._any_request = self._any_relatives = False

    def add(self, job: PastJob, times: tuple[float, float, float], *, named: bool = False) -> None:
        """`named` is for a job whose signature is settled, whatever the policy would call it."""
        if self._timelines and (profile := cpu_profile_of(self._timelines.of(job.log_id or job.job_id, job.elapsed_s))):
            job = job._replace(cpu_profile=profile)
        row = self._decider.row(job, times, named=named)
        self._any_request |= bool(job.request.resources.memory_mib)
        self._any_relatives |= bool(row.family or row.pool)
        self._unwritten.append(row)
        if len(self._unwritten) >= _CHUNK:
            self._write()

    def _write(self) -> None:
        self._db.executemany(f"INSERT INTO jobs VALUES ({', '.join('?' * len(Row._fields))})", self._unwritten)
        self._unwritten.clear()

    def finish(self, request_mib: Optional[int], top: int, advance: Callable[[int], object]) -> Result:
        """`request_mib` is for the jobs that made no request."""
        self._write()
        result = Result(assumed_mib=request_mib or (None if self._any_request else ASSUMED_MIB))
        self._decider.assumed_mib, result.effects.unjudged = result.assumed_mib, self._decider.router.unjudged()
        stored = self._db.execute(_BY_FAMILY if self._any_relatives else _BY_SIGNATURE)
        for _, lot in itertools.groupby(stored, key=lambda values: values[0]):
            for kind in self._walk(((values[1], Row._make(values[2:])) for values in lot), result, advance):
                result.signatures += 1
                result.verdicts.update(filter(None, [kind.verdict]))
                result.total.add(kind.score)
                result.users[kind.user].add(kind.score)
                result.kinds.append(kind)
                result.savers.append(kind)
            if len(result.kinds) > 4 * top + _CHUNK:
                _keep_leaders(result, top)
        _keep_leaders(result, top)
        if self._on_grants:
            self._on_grants(self._db.execute("SELECT job, cpus, mib FROM grants WHERE at_s = 0 ORDER BY number"))
        if self._on_timed_grants:
            self._on_timed_grants(self._db.execute("SELECT job, at_s, cpus, mib FROM grants ORDER BY number, at_s"))
        self._db.close()
        return result

    def _walk(self, rows: Iterable[tuple[int, Row]], result: Result, advance: Callable[[int], object]) -> list[Kind]:
        """Replay the jobs of one family, each with its number in the log. Returns the signatures that have a score."""
        learning, shown = Learning(), dict[tuple[str, str], str]()
        scores: dict[tuple[str, str], Score] = collections.defaultdict(Score)
        running = following.RunningJobs(learning.advance)
        for position, row in rows:
            advance(1)
            running.play_until(row.decided)
            learning.advance(row.decided)
            decision = self._decider.decide(row, learning, row.decided)
            if self._on_outcome:
                self._on_outcome(row.decided, decision.outcome)
            result.effects.count(row.user, decision.outcome)
            shown[row.user, row.signature] = row.name
            spans = self._timelines.of(row.job_id, row.elapsed_s) if self._timelines else []
            held: following.Reservations = [(0, decision.outcome.granted.memory_mib or 0)]
            job = _Job(position, row, decision, spans, held, self._decider.why_kept(row, decision, learning))
            ended = functools.partial(self._end, job, learning, scores[row.user, row.signature], result)
            running.add(self._rounds(job, learning, result), ended)
        running.play_until(float("inf"))
        learning.advance(float("inf"))
        kinds = []
        for (user, signature), score in scores.items():
            if score.jobs:
                final = learning.own(Names(user, signature, None, None)).estimate
                kinds.append(
                    Kind(user, signature[:16], shown[user, signature], final.verdict if final else None, score)
                )
        return kinds

    def _rounds(self, job: _Job, learning: Learning, result: Result) -> Iterator[float]:
        both_ways = self._follow == "both"
        result.with_timeline += bool(job.spans)
        if not (self._follow and job.spans and self._decider.follows(job.row, job.decision, both_ways=both_ways)):
            return iter(())
        result.followable += 1
        bounds_at = following.bounds_over_time(self._decider, job.row, learning, both_ways=both_ways)
        return following.rounds(job.spans, job.row.started, job.held, bounds_at, self._round_s)

    def _end(self, job: _Job, learning: Learning, score: Score, result: Result) -> None:
        if self._on_grants or self._on_timed_grants:
            cpus = number(job.decision.outcome.granted.cpus)
            grants = [(job.position, job.row.job_id, at_s, cpus, mib or None) for at_s, mib in job.held]
            self._db.executemany("INSERT INTO grants VALUES (?, ?, ?, ?, ?)", grants)
        self._run(job, learning, score, result)

    def _run(self, job: _Job, learning: Learning, score: Score, result: Result) -> None:
        """Score the job, and have its run learned from."""
        row, decision = job.row, job.decision
        request, outcome = self._decider.request(row), decision.outcome
        sample, asked_mib = sample_under(row, request, decision), request.resources.memory_mib
        if job.spans:
            sample = following.with_timeline(sample, job.spans, job.held)
        node = self._queue_nodes.get("".join(request.placement.queues[:1]), self._node)
        asked_cpus = number(request.resources.cpus) or 1
        asked, before = Holding(asked_cpus, asked_mib or 0, row.elapsed_s), score.node_hours
        result.shares.requested_gbh += asked.mib * asked.seconds * GBH
        if row.outcome != GOOD or not asked_mib:
            cause = _LEFT_OUT.get(row.outcome, "did not end well")
            if row.outcome == VOID and row.peak_mib:
                cause = "have no known ending"
            result.left_out[cause] += 1
            result.shares.leave_out(row, cause, node.hours(asked))
            learning.expect(row.names, sample)
            return
        granted_mib = outcome.granted.memory_mib or asked_mib
        score.count(asked_mib, granted_mib, row.peak_mib, row.elapsed_s)
        held_mib = max(granted_mib, min(row.peak_mib, asked_mib))
        held = Holding(number(outcome.granted.cpus) or asked_cpus, held_mib, sample.elapsed_s)
        score.count_nodes(node, asked, held)
        pieces = [Piece(sample.elapsed_s, granted_mib, row.peak_mib)]
        if job.spans:
            reservations = [(0, granted_mib), *job.held[1:]]
            pieces = list(following.pieces(job.spans, reservations, sample.elapsed_s / row.elapsed_s))
        score.count_held(asked, pieces)
        if job.held[1:]:
            score.count_following(node, asked, held, pieces, len(job.held) - 1)
        result.without_cpu_use += (decision.own_cpus or 0) > 1 and not row.cpu_profile
        result.above_node += row.hosts == 1 and (asked_cpus > node.cpus or asked_mib > node.mib)
        result.lowered_with_steps += bool(row.steps) and granted_mib < asked_mib and request.traits.tells_reservation
        result.assumed += self._decider.is_assumed(row)
        score.rejected += bool(outcome.rejected)
        if predicted_mib := _predicted_mib(outcome):
            score.predictions += 1
            score.in_band += is_in_band(predicted_mib, row.peak_mib)
        own_limit_mib = number(request.resources.limit_mib) or asked_mib
        if outcome.ceiling_mib and outcome.ceiling_mib < min(row.peak_mib, asked_mib, own_limit_mib):
            score.killed += 1  # and it runs again as asked
            score.node_hours += node.hours(asked)
            learning.expect(row.names, sample._replace(outcome=KILLED, demand_mib=outcome.ceiling_mib))
            sample = sample_under(row, request, None)._replace(started=sample.ended, ended=sample.ended + row.elapsed_s)
        result.shares.count(row, None if job.held[1:] else job.why_kept, node.hours(asked), score.node_hours - before)
        learning.expect(row.names, sample)


def _predicted_mib(outcome: Outcome) -> Optional[int]:
    of_memory = (change for change in outcome.changes if change.field != "cpus")
    return next((number(change.after) for change in of_memory if change.source is Source.PREDICTED), None)


def _keep_leaders(result: Result, top: int) -> None:
    kinds = result.kinds
    wasteful = heapq.nlargest(top, kinds, key=lambda kind: kind.score.requested_waste_gbh)
    hurt = heapq.nlargest(top, (k for k in kinds if k.score.newly_undersized), key=lambda k: k.score.newly_undersized)
    result.kinds = list({kind[:2]: kind for kind in (*wasteful, *hurt)}.values())
    result.savers = heapq.nlargest(top, result.savers, key=lambda kind: kind.score.saved_node_hours)
