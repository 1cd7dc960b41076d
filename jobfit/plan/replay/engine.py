"""Takes past jobs through the real decision, each with only the runs that had finished at the time, and scores them."""

from __future__ import annotations

import collections
import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.decision.running import may_follow
from jobcache.learning.samples import GOOD, KILLED, VOID, Sample
from jobcore.records import Outcome
from jobcore.resources import number
from jobfit.plan.replay import following
from jobfit.plan.replay.deciding import Grant, Terms
from jobfit.plan.replay.playback import Playback
from jobfit.plan.replay.result import Kind, Result
from jobfit.plan.replay.rows import Row, Shape
from jobfit.plan.replay.score import GBH, Piece, Score, is_in_band, taken_if_known
from jobfit.plan.replay.table import JobTable
from jobfit.plan.replay.timelines import Span, Timelines
from jobfit.plan.replay.waits import HeldNodes

ASSUMED_MIB = 15259  # 16 GB
GrantRow = tuple[str, float, Optional[int], Optional[int]]  # a job's id, seconds into its run, CPUs and reservation
_KINDS_AT_ONCE = 5000
_JOBS_A_STEP = 256  # of the progress bar


@dataclass
class Replay:
    """One replay of a table's jobs."""

    table: JobTable
    resize_pending: bool
    timelines: Optional[Timelines] = None
    follow: Optional[str] = None  # "both" or "down", for the jobs that have a timeline
    on_outcome: Optional[Callable[[float, Outcome], object]] = None  # is told of each decision, with its time
    on_grants: Optional[Callable[[Iterator[GrantRow]], object]] = None  # is told of all grants, in the log's order
    for_page: bool = False  # the result then has the waits, and the shares by project, user and hour
    no_swap: bool = False  # the nodes are known to have none

    def run(self, request_mib: Optional[int], top: int, advance: Callable[[int], object]) -> Result:
        """Replay the jobs and return their scores. Jobs that made no request are given `request_mib`."""
        rows = self.table.rows
        rows.assumed_mib = request_mib or (None if rows.any_request else ASSUMED_MIB)
        result, held_nodes = Result(no_swap=self.no_swap, assumed_mib=rows.assumed_mib), HeldNodes()
        result.effects.unjudged = rows.unjudged()
        with contextlib.closing(sqlite3.connect("")) as grants:  # a temporary file
            grants.execute("CREATE TABLE grants (number, job, at_s, cpus, mib)")
            for arrivals in self.table.lots(resize_pending=self.resize_pending):
                lot = _AsLogged(self, result, grants, held_nodes, advance)
                lot.play(arrivals)
                for kind in lot.kinds():
                    result.add(kind)
                if len(result.savers) > 4 * top + _KINDS_AT_ONCE:
                    result.keep_leaders(top)
            if self.on_grants:
                self.on_grants(grants.execute("SELECT job, at_s, cpus, mib FROM grants ORDER BY number, at_s"))
        result.keep_leaders(top)
        if self.for_page:
            result.waits = held_nodes.waits()
        return result


class _Tally:
    """The scores of one user's signature."""

    def __init__(self) -> None:
        self.name = ""
        self.good, self.others = Score(), Score()  # of the jobs that ended well, and of the rest


class _AsLogged(Playback):
    """Plays the jobs of one lot, each at the start that the log gives it, and counts them in the result."""

    def __init__(
        self,
        replay: Replay,
        result: Result,
        grants: sqlite3.Connection,
        held_nodes: HeldNodes,
        advance: Callable[[int], object],
    ) -> None:
        super().__init__(replay.table.rows, swaps=False if replay.no_swap else None)
        self._replay, self._result, self._grants, self._held_nodes = replay, result, grants, held_nodes
        self._shape_of, self._advance = replay.table.rows.shape, advance
        self._tallies: dict[tuple[str, str], _Tally] = collections.defaultdict(_Tally)

    def submit(self, job: int, row: Row, now: float) -> None:
        if not job % _JOBS_A_STEP:
            self._advance(_JOBS_A_STEP)
        replay, shape, tally = self._replay, self._shape_of(row.shape), self._tallies[row.names[:2]]
        grant, tally.name = self.decider.grant(row, shape, now), row.name
        if replay.on_outcome:
            replay.on_outcome(now, grant.decision.outcome)
        if grant.has_effects:
            self._result.effects.count(row.names[0], grant.decision.outcome)
        if replay.timelines and (spans := replay.timelines.of(row.job_id, row.elapsed_s)):
            self._follow(job, row, shape, grant, tally, spans)
        else:
            self._end(job, row, shape, grant, tally, (), ())

    def start_waiting(self, now: float) -> None:
        """Do nothing, since the log says when each job starts."""

    def kinds(self) -> Iterator[Kind]:
        """Yield the signatures that have a score, once all jobs are played."""
        for (user, signature), tally in self._tallies.items():
            tally.others.add(tally.good)
            if tally.others.jobs:
                known = self.learning.own[user, signature].knowledge()
                verdict = known.estimates[0].verdict if known else None
                yield Kind(user, signature[:16], tally.name, verdict, tally.good, tally.others)

    def _follow(self, job: int, row: Row, shape: Shape, grant: Grant, tally: _Tally, spans: Sequence[Span]) -> None:
        """Play the steward's rounds over a job that has a timeline, and then end it. It may have no rounds."""
        replay, outcome, both_ways = self._replay, grant.decision.outcome, self._replay.follow == "both"
        held: following.Reservations = [(0, outcome.granted.memory_mib or 0)]
        rounds: Iterator[float] = iter(())
        self._result.with_timeline += 1
        if replay.follow and may_follow(shape.request, shape.rules.actions, outcome, both_ways=both_ways):
            self._result.followable += 1
            bounds_at = following.bounds_over_time(self.decider, row, shape, both_ways=both_ways)
            rounds = following.rounds(spans, row.started, held, bounds_at, replay.table.rows.site.steward.interval_s)

        def next_round() -> None:
            if (time := next(rounds, None)) is None:
                self._end(job, row, shape, grant, tally, spans, held[1:])
            else:
                self.at(time, next_round)

        next_round()

    def _end(
        self,
        job: int,
        row: Row,
        shape: Shape,
        grant: Grant,
        tally: _Tally,
        spans: Sequence[Span],
        changes: Sequence[tuple[float, int]],
    ) -> None:
        """Score the job, and hand its run to the learning. With no request or no peak it counts as it asked.

        `changes` are those to its reservation while it ran.
        """
        result, asked, sample = self._result, shape.asked, self.decider.sample(row, shape, grant.terms)
        shares, run_hours = result.shares, row.elapsed_s / 3600
        asked_hours = run_hours * asked.taken
        pieces: Sequence[Piece] = ()
        if spans:
            sample = following.with_timeline(sample, spans, changes)
            pieces = list(
                following.pieces(spans, [(0, grant.terms.size.mib), *changes], sample.elapsed_s / row.elapsed_s)
            )
        if asked.gpus and not shape.node.gpus:
            result.uncounted_gpus += 1
        shares.requested_gbh += asked.mib * row.elapsed_s * GBH
        if row.outcome != GOOD or not asked.mib:
            result.left_out[_why_not_good(row)] += 1
        if asked.mib and row.peak_mib:
            score = tally.good if row.outcome == GOOD else tally.others
            hours = self._score(row, shape, grant, score, sample, pieces, len(changes))
            group = shares.kept[grant.why_kept] if grant.why_kept and not changes else shares.lowered
            known = taken_if_known(shape.node, asked, row.peak_mib, sample.cpu_use if shape.on_one_host else None)
        else:
            hours, known = asked_hours, asked.taken
            group = shares.left_out["made no request" if row.peak_mib else "have no peak"]
            self.learning.expect(row.names, sample)
        shares.count(group, row, asked_hours, hours)
        shares.bound_node_hours += run_hours * known
        if self._replay.for_page:
            shares.count_for_page(row, asked_hours, hours)
            if row.elapsed_s:
                self._held_nodes.add(row.submitted, row.started, asked_hours, row.elapsed_s, hours, sample.elapsed_s)
        if self._replay.on_grants:
            granted = grant.decision.outcome.granted
            held = [(0, granted.memory_mib), *changes]
            values = [(job, row.job_id, at_s, number(granted.cpus), mib or None) for at_s, mib in held]
            self._grants.executemany("INSERT INTO grants VALUES (?, ?, ?, ?, ?)", values)

    def _score(
        self, row: Row, shape: Shape, grant: Grant, score: Score, sample: Sample, pieces: Sequence[Piece], changes: int
    ) -> float:
        """Count a job that has a request and a peak, hand its runs to the learning, and return its node-hours."""
        result, node, asked, peak_mib, elapsed_s = self._result, shape.node, shape.asked, row.peak_mib, row.elapsed_s
        granted = grant.terms.size
        score.count(asked.mib, granted.mib, peak_mib, elapsed_s)
        hours = score.count_held(node, asked, granted, elapsed_s, sample.elapsed_s, peak_mib, pieces, changes)
        if not row.cpu_profile and (grant.decision.own_cpus or 0) > 1:
            result.without_cpu_use += 1
        if shape.on_one_host and (asked.cpus > node.cpus or asked.mib > node.mib or asked.gpus > node.gpus > 0):
            result.above_node += 1
        if shape.is_assumed:
            result.assumed += 1
        outcome = grant.decision.outcome
        if outcome.rejected:
            score.rejected += 1
        if grant.predicted_mib:
            score.predictions += 1
            score.in_band += is_in_band(grant.predicted_mib, peak_mib)
        ceiling_mib = outcome.ceiling_mib or peak_mib
        if ceiling_mib < peak_mib and ceiling_mib < min(
            asked.mib, number(shape.request.resources.limit_mib) or asked.mib
        ):
            score.killed += 1  # and it runs again as asked
            again_hours = elapsed_s / 3600 * asked.taken
            score.node_hours += again_hours
            hours += again_hours
            self.learning.expect(row.names, sample._replace(outcome=KILLED, demand_mib=ceiling_mib))
            sample = self.decider.sample(row, shape, Terms(asked))._replace(
                started=sample.ended, ended=sample.ended + elapsed_s
            )
        self.learning.expect(row.names, sample)
        return hours


def _why_not_good(row: Row) -> str:
    """Return why a job is not among those that ended well with a request and a peak."""
    if row.outcome == VOID:
        return "have no known ending" if row.peak_mib else "have no peak"
    return "made no request" if row.outcome == GOOD else "did not end well"
