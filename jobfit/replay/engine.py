"""Takes past jobs through the real decision, each with only the runs that had finished at the time.

Signatures learn nothing from each other, so the jobs are sorted on disk and taken one signature after another.
"""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Optional, Union

from esub.decision import decide
from esub.decision.inputs import History, build_inputs
from esub.decision.server_types import possible_server_types
from esub.pipeline import Pipeline, policy_name
from esub.policy.matching import MergedRules
from esub.request import Request, Submitter, Work
from esub.scheduler.accounting import PastJob
from esub.settings import Settings
from esub.signature.identify import Identity
from esub.submitters import submitter_of
from jobcache.learning import margin, r_predict
from jobcache.learning.r_predict import GOOD, KILLED, Estimate, Knowledge, Sample
from jobcache.records import Outcome, Source
from jobcache.resources import ABSENT, Missing, Resources, number
from jobcache.site import DEFAULT_SERVER_TYPE
from jobfit.history.importing import NO_ACCOUNT, uid_of
from jobfit.replay.score import Score, is_in_band

ASSUMED_MIB = 15259  # 16 GB
OnOutcome = Callable[[float, Outcome], object]
_CHUNK = 5000


class _Row(NamedTuple):
    user: str
    signature: str
    decided: float
    started: float
    ended: float
    elapsed_s: float
    outcome: int
    peak_mib: float
    input_mib: Optional[float]
    floor_mib: Optional[int]
    name: str
    steps: Optional[bool]
    setting: int
    cpus: Union[int, str]
    reservation_mib: Union[int, str]
    limit_mib: Union[int, str]
    walltime_s: Union[int, str]
    hosts: Union[int, str]
    host_reservation_mib: Union[int, str]


class _Setting(NamedTuple):
    """What many jobs have in common."""

    request: Request
    plan: MergedRules
    identity: Identity
    named: bool
    server_types: tuple[str, ...]


class Kind(NamedTuple):
    """One user's signature, with its score."""

    user: str
    signature: str
    name: str
    verdict: Optional[str]
    score: Score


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


@functools.lru_cache(maxsize=100_000)
def _submitter(user: str) -> Submitter:
    uid = uid_of(user)
    return Submitter(uid, user) if uid >= NO_ACCOUNT else submitter_of(uid)


class Replay:
    """Give it every job with `add`, and then call `finish`."""

    def __init__(self, settings: Settings, *, resize_pending: bool, on_outcome: Optional[OnOutcome] = None) -> None:
        """`on_outcome` is told of each job's decision, with the time at which it is made."""
        self._on_outcome = on_outcome
        self._pipeline, self._site, self._resize_pending = Pipeline(settings), settings.site, resize_pending
        self._db = sqlite3.connect("")  # a temporary file
        self._db.execute(f"CREATE TABLE jobs ({', '.join(_Row._fields)})")
        self._unwritten: list[_Row] = []
        self._settings: list[_Setting] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._any_request = False
        self._request = functools.lru_cache(maxsize=4096)(self._make_request)

    def add(self, job: PastJob, times: tuple[float, float, float], *, named: bool = False) -> None:
        """`named` is for a job whose signature is settled, whatever the policy would call it."""
        request, identity, asked = job.request, job.identity, job.request.resources
        plan = self._pipeline.match(request, _submitter(job.user), identity).active
        signature = None if named else policy_name(plan, request, identity)
        of_request = (
            request.interactive,
            request.keeps_request,
            request.not_understood,
            request.form,
            request.placement,
        )
        of_command = (identity.unlearnable, identity.opted_out, identity.starts_steps, bool(signature))
        key = (id(plan), request.scheduler, of_request, of_command)
        if (setting := self._numbers.setdefault(key, len(self._settings))) == len(self._settings):
            types = possible_server_types(self._site, request.placement)
            self._settings.append(_Setting(replace(request, work=Work()), plan, identity, bool(signature), types))
        self._any_request |= bool(asked.memory_mib)
        submitted, started, ended = times
        late = self._resize_pending and plan.actions.resize_pending is not False
        outcome = r_predict.outcome_of(job.ending, whole=job.peak_mib is not None)
        peak_mib = max(job.peak_mib or 0, (asked.memory_mib or 0) if outcome == KILLED and not named else 0)
        amounts = [amount if isinstance(amount, int) else amount.value for amount in vars(asked).values()]
        who = (job.user, signature or identity.digest)
        when = (max(submitted, started) if late else submitted, started, ended, job.elapsed_s)
        what = (
            outcome,
            peak_mib,
            identity.input_mib,
            identity.floor_mib,
            (job.name or identity.label)[:200],
            job.steps,
        )
        self._unwritten.append(_Row._make((*who, *when, *what, setting, *amounts)))
        if len(self._unwritten) >= _CHUNK:
            self._write()

    def _write(self) -> None:
        self._db.executemany(f"INSERT INTO jobs VALUES ({', '.join('?' * len(_Row._fields))})", self._unwritten)
        self._unwritten.clear()

    def finish(self, request_mib: Optional[int], top: int, advance: Callable[[int], object]) -> Result:
        """`request_mib` is for the jobs that made no request."""
        self._write()
        result = Result(assumed_mib=request_mib or (None if self._any_request else ASSUMED_MIB))
        rows = map(_Row._make, self._db.execute("SELECT * FROM jobs ORDER BY user, signature, decided, rowid"))
        for _, jobs in itertools.groupby(rows, key=lambda row: row[:2]):
            kind = self._walk(jobs, result, advance)
            if kind.score.jobs:
                result.signatures += 1
                result.verdicts.update(filter(None, [kind.verdict]))
                result.total.add(kind.score)
                result.users[kind.user].add(kind.score)
                result.kinds.append(kind)
                if len(result.kinds) > 4 * top + _CHUNK:
                    result.kinds = _leaders(result.kinds, top)
        result.kinds = _leaders(result.kinds, top)
        self._db.close()
        return result

    def _make_request(self, setting: int, amounts: tuple[Any, ...], assumed_mib: Optional[int]) -> tuple[Request, bool]:
        """Also whether its memory is assumed."""
        asked = Resources(*(amount if isinstance(amount, int) else Missing(amount) for amount in amounts))
        assumes = bool(assumed_mib) and asked.reservation_mib is ABSENT and not asked.memory_mib
        asked = replace(asked, reservation_mib=assumed_mib or ABSENT) if assumes else asked
        return replace(self._settings[setting].request, resources=asked), assumes

    def _walk(self, rows: Iterable[_Row], result: Result, advance: Callable[[int], object]) -> Kind:
        history, score = _History(), Score()
        last: tuple[Any, ...] = ()
        for row in rows:
            advance(1)
            request, assumes = self._request(row.setting, row[-6:], result.assumed_mib)
            estimate = history.at(row.decided)
            # The jobs of a burst get the same answer.
            case = (
                row[-7:],
                history.count,
                row.input_mib,
                row.floor_mib,
                margin.staleness(estimate.latest if estimate else None, row.decided),
            )
            if case != last:
                last, outcome = case, self._decide(row, request, estimate)
            if self._on_outcome:
                self._on_outcome(row.decided, outcome)
            asked_mib, ceiling_mib = request.resources.memory_mib, outcome.ceiling_mib
            granted_mib = outcome.granted.memory_mib or asked_mib or 0
            given_less = granted_mib < (asked_mib or 0)
            sample = Sample(
                outcome=row.outcome,
                demand_mib=row.peak_mib,
                started=row.started,
                ended=row.ended,
                elapsed_s=row.elapsed_s,
                asked_mib=asked_mib,
                cpus=number(request.resources.cpus) or 1,
                saw_less=given_less and request.traits.tells_reservation,
                input_mib=row.input_mib,
                given_less=given_less,
                steps=None if row.steps is None else bool(row.steps),
            )
            if row.outcome != GOOD or not asked_mib:
                cause = (
                    "made no request"
                    if row.outcome == GOOD
                    else "have no peak"
                    if row.outcome == r_predict.VOID
                    else "did not end well"
                )
                result.left_out[cause] += 1
            else:
                score.count(asked_mib, granted_mib, row.peak_mib, row.elapsed_s)
                result.assumed += assumes
                score.rejected += bool(outcome.rejected)
                if predicted_mib := _predicted_mib(outcome):
                    score.predictions += 1
                    score.in_band += is_in_band(predicted_mib, row.peak_mib)
                if ceiling_mib and ceiling_mib < min(row.peak_mib, asked_mib):  # it dies, and runs again as asked
                    score.killed += 1
                    history.expect(sample._replace(outcome=KILLED, demand_mib=ceiling_mib))
                    sample = sample._replace(
                        started=row.ended, ended=row.ended + row.elapsed_s, saw_less=False, given_less=False
                    )
            history.expect(sample)
        final = history.at(float("inf"))
        return Kind(row.user, row.signature[:16], row.name, final.verdict if final else None, score)

    def _decide(self, row: _Row, request: Request, estimate: Optional[Estimate]) -> Outcome:
        """A log is too thin to learn each server type apart, so all share one estimate."""
        setting, knowledge = self._settings[row.setting], None
        if estimate:
            each = (
                estimate if name == DEFAULT_SERVER_TYPE else replace(estimate, server_type=name)
                for name in setting.server_types
            )
            knowledge = Knowledge(row.signature, estimates=tuple(each))
        identity = setting.identity
        if (row.floor_mib, row.input_mib) != (identity.floor_mib, identity.input_mib):
            identity = replace(identity, floor_mib=row.floor_mib, input_mib=row.input_mib)
        known = build_inputs(
            request, identity, setting.plan.actions, History(knowledge), now=row.decided, named=setting.named
        )
        return decide(request, setting.plan, self._site, known).outcome


class _History:
    """One signature's runs, as they finish."""

    def __init__(self) -> None:
        self.count = 0
        self._running: list[tuple[float, int, Sample]] = []
        self._order = itertools.count()
        self._finished: collections.deque[Sample] = collections.deque(maxlen=r_predict.HISTORY)
        self._anchor_mib = 0.0
        self._estimate: Optional[Estimate] = None

    def expect(self, sample: Sample) -> None:
        heapq.heappush(self._running, (sample.ended, next(self._order), sample))

    def at(self, time: float) -> Optional[Estimate]:
        before = self.count
        while self._running and self._running[0][0] <= time:
            sample = heapq.heappop(self._running)[2]
            self._finished.append(sample)
            self.count += 1
            if sample.outcome == GOOD and not sample.saw_less:
                self._anchor_mib = sample.demand_mib
        if self.count > before:
            self._estimate = r_predict.estimate_from(DEFAULT_SERVER_TYPE, list(self._finished), self._anchor_mib)
        return self._estimate


def _predicted_mib(outcome: Outcome) -> Optional[int]:
    return next((number(change.after) for change in outcome.changes if change.source is Source.PREDICTED), None)


def _leaders(kinds: list[Kind], top: int) -> list[Kind]:
    wasteful = heapq.nlargest(top, kinds, key=lambda kind: kind.score.requested_waste_gbh)
    hurt = heapq.nlargest(top, (k for k in kinds if k.score.newly_undersized), key=lambda k: k.score.newly_undersized)
    return list({kind[:2]: kind for kind in (*wasteful, *hurt)}.values())
