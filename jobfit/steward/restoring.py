"""Gives waiting jobs their own requests back, for `jobfit off --restore`. It needs no running steward.

A job's owner cannot open the shared directory, so the submit service reads and writes the records for them.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import json
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Optional, Protocol

from esub.policy.matching import Matcher
from esub.policy.model import Policy
from esub.scheduler import registry
from esub.scheduler.attempts import State, array_id
from esub.scheduler.interface import Scheduler
from esub.scheduler.queue import Queue, Queued, Stage
from esub.service import restores
from esub.service.restores import Decided, Found
from esub.settings import VERSION, Settings
from esub.submitters import submitter_of
from jobcache.shared_fs.ledger import OptOut
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.records import DecisionContext
from jobcore.resources import number
from jobcore.service.wire import Message
from jobcore.site.paths import Places
from jobfit.client.service_client import consult
from jobfit.context import Context
from jobfit.output import views
from jobfit.steward import observing
from jobfit.steward.apply import Journal, Keeper, apply, isolated
from jobfit.steward.changes import JobChange, Record
from jobfit.steward.observing import Observer, Seen
from jobfit.steward.planners import restoring as planner
from jobfit.steward.planners.restoring import Restoration, Result

DECISION_PATIENCE_S = 5.0  # for the decision on a job that has only just been submitted
_NO_DECISION = "its decision is not among its owner's latest 10,000, or has not arrived; check the collector"
_NO_SCHEDULER = "neither squeue nor bjobs is on PATH; run this where the scheduler's commands work"
_FAULTS = (JobfitError, OSError, ValueError)
_BEFORE_S, _AFTER_S = 2.0, 1.0  # the hook decides just before the submission, whose time is cut to the second
_CLOCKS_DIFFER_S = 300.0


class Records(Protocol):
    """The decisions and ledgers on the shared filesystem, whether they are opened here or by the submit service."""

    def by_ids(self, uid: int, ids: Collection[str]) -> Found:
        """Find these decisions of a user."""

    def by_time(self, uid: int, first: float, last: float) -> Found:
        """Find a user's decisions on the jobs that were submitted in this period."""

    def write(self, decision_id: str, record: Record) -> None:
        """Write the record of a change."""


class OwnRecords(Journal):
    """The records, for an account that may open the shared directory."""

    def by_ids(self, uid: int, ids: Collection[str]) -> Found:
        return restores.by_ids(self._places, uid, ids)

    def by_time(self, uid: int, first: float, last: float) -> Found:
        return restores.by_time(self._places, uid, first, last)


def restore(settings: Settings, places: Places, queue: Queue) -> list[Restoration]:
    """Give each waiting job its own request back, and return what became of each.

    Raises only if the queue cannot be listed. An error with one job does not stop the others from being restored.
    """
    keeper = Keeper(Observer(places, queue, settings))
    with isolated("unfinished changes"):
        keeper.finish_all()  # a requeue that the steward left half done has a job that is held, or not yet waiting
    restorer, done = Restorer(settings, queue, OwnRecords(places), everything=False), []

    def with_followed(seen: Seen) -> Seen:
        if seen.entries.unreleased:
            keeper.finish(seen.managed.record.id)
        return keeper.observer.observe(seen.managed, seen.jobs)

    by_user = collections.defaultdict(list)
    for job in queue.waiting():
        by_user[job.uid].append(job)
    for jobs in by_user.values():
        done += restorer.restore_lowered(jobs, with_followed)
    return done


class Restorer:
    """Restores the waiting jobs of one scheduler. With `everything`, what an owner has lowered goes back too."""

    def __init__(self, settings: Settings, queue: Queue, records: Records, *, everything: bool) -> None:
        self._settings, self._queue, self._records, self._everything = settings, queue, records, everything
        self._matcher, self._deadline = Matcher(settings.policy), time.monotonic() + DECISION_PATIENCE_S

    def restore_lowered(self, jobs: Sequence[Queued], observe: Callable[[Seen], Seen]) -> list[Restoration]:
        """Restore each of one user's waiting jobs that needs it. `observe` reads all that was done to some jobs."""
        try:
            found, unknown = self._identify(jobs)
        except _FAULTS as error:
            return _failed(jobs, str(error))
        done = _failed(unknown, _NO_DECISION)
        for identified in found:
            try:
                listed = observe(identified)
                planned = planner.assess(listed, self._queue) if _may_be_changed(listed) else []
                if any(each.result is Result.RESTORED for each in planned):
                    scope = listed.jobs[0].array_id
                    planned = self._give_back(observe(self._look(listed, scope)), scope)
                done += planned
            except _FAULTS as error:
                done += _failed(identified.jobs, str(error))
        return done

    def opt_out(self, job_id: str, jobs: Sequence[Queued]) -> list[Restoration]:
        """Restore `jobs`, the waiting ones that `job_id` names, and keep the steward from lowering them again."""
        seen = self.identify(jobs)
        if seen is None:
            return []
        scope = job_id if job_id == jobs[0].array_id else jobs[0].job_id
        return self._give_back(self._look(seen, scope), scope)

    def identify(self, jobs: Sequence[Queued]) -> Optional[Seen]:
        """Return the decision on the waiting elements of one job, or None if jobfit has made none."""
        peers = [] if jobs[0].decision_id else [job for job in self._queue.waiting() if job.uid == jobs[0].uid]
        found, unknown = self._identify(jobs, peers)
        if unknown:
            raise JobfitError(f"job {jobs[0].array_id}: {_NO_DECISION}")
        return next(iter(found), None)

    def _identify(self, jobs: Sequence[Queued], peers: Sequence[Queued] = ()) -> tuple[list[Seen], list[Queued]]:
        """Join each array of one user to its decision, and also return the jobs whose decision is missing.

        An unmarked job that has only just been submitted is waited for even if a decision fits it. That may be another
        job's, while its own is still on the way.
        """
        arrays = collections.defaultdict(list)
        for job in jobs:
            arrays[job.array_id].append(job)
        while True:
            matched, known_since = self._match(jobs, peers)
            missing = [job for job in jobs if job.array_id not in matched]
            may_yet_come = any(job.decision_id for job in missing) or any(map(_is_new_and_unmarked, jobs))
            if not may_yet_come or time.monotonic() >= self._deadline:
                break
            time.sleep(1)
        found = [_with_jobs(matched[name], elements) for name, elements in arrays.items() if name in matched]
        return found, [job for job in missing if job.decision_id or job.submitted < known_since]

    def _match(self, jobs: Sequence[Queued], peers: Sequence[Queued]) -> tuple[dict[str, Seen], float]:
        """Return the decisions by array id, and the time before which decisions on unmarked jobs are no longer kept."""
        uid, matched, known_since = jobs[0].uid, {}, 0.0
        marked = {job.array_id: job for job in jobs if job.decision_id}
        if times := [job.submitted for job in jobs if not job.decision_id]:
            found = self._records.by_time(uid, min(times), max(times))
            taken = {job.decision_id for job in (*jobs, *peers)}
            free = [
                each
                for each in found.decided
                if each.record.id not in taken and each.record.scheduler == self._queue.name
            ]
            others = [job for job in (*peers, *jobs) if not job.decision_id]
            matched = _match_unmarked(others, list(self._seen(free, others[0])), self._queue)
            known_since = found.known_since
        if marked:
            found = self._records.by_ids(uid, {job.decision_id for job in marked.values()})
            by_id = {each.record.id: each for each in found.decided}
            for name, job in marked.items():
                if job.decision_id in by_id:
                    (matched[name],) = self._seen([by_id[job.decision_id]], job)
        return matched, known_since

    def _seen(self, decided: Sequence[Decided], job: Queued) -> Iterator[Seen]:
        for each in decided:
            record, context = each.record, each.record.context
            if context is None:  # it could get no learned value, but a rule may have changed it
                notation = record.notation
                basis = notation.reservation if notation else self._queue.basis_of(job, record.outcome.granted)
                rules = tuple(change.rule for change in record.outcome.changes)
                context = DecisionContext(rules, basis.per, basis.count)
            managed = observing.managed_job_of(record, context, self._settings, self._matcher)
            yield Seen(managed, (), managed.ledger_from(each.entries), observing.now())

    def _look(self, seen: Seen, scope: str) -> Seen:
        record = seen.managed.record
        return replace(seen, jobs=observing.look(self._queue, scope, record.uid, record.id), now=observing.now())

    def _assess(self, seen: Seen, job_ids: Optional[Collection[str]] = None) -> list[Restoration]:
        """Return what the jobs with these ids are to get, or with no ids, what the waiting jobs are to get."""
        jobs = [job for job in seen.jobs if (job.job_id in job_ids if job_ids else job.stage is Stage.WAITING)]
        return planner.assess(replace(seen, jobs=jobs), self._queue, everything=self._everything)

    def _give_back(self, seen: Seen, scope: str) -> list[Restoration]:
        """Restore the jobs, and then ask the scheduler what each has, since a call can fail or work in part."""
        planned = self._assess(seen)
        change, error = planner.plan_restore(seen, scope, planned, self._queue), None
        written: list[Record] = []

        def write(decision_id: str, record: Record) -> None:
            self._records.write(decision_id, record)
            written.append(record)

        try:
            apply(change, self._queue, write)
        except JobfitError as refusal:
            if not written:
                raise
            error = str(refusal)
        if not isinstance(change.intent, OptOut):
            return planned
        after = self._look(replace(seen, entries=seen.entries.with_opt_out(change.intent)), scope)
        opt_out = planner.confirmed_opt_out(after, scope, self._queue)
        if opt_out != written[-1] and after.jobs:
            apply(JobChange(change.decision_id, opt_out), self._queue, write)
        after = replace(after, entries=seen.entries.with_opt_out(opt_out))
        tried = {each.job.job_id for each in planned if each.result is Result.RESTORED}
        lacking = {
            each.job.job_id: each for each in self._assess(after, tried) if each.result is not Result.CHANGED_BY_OWNER
        }
        return [_checked(each, lacking.get(each.job.job_id), error) for each in planned]


def _is_new_and_unmarked(job: Queued) -> bool:
    return not job.decision_id and job.submitted > time.time() - DECISION_PATIENCE_S


def _with_jobs(seen: Seen, jobs: Sequence[Queued]) -> Seen:
    return replace(seen, jobs=[replace(job, decision_id=seen.managed.record.id) for job in jobs])


def _checked(planned: Restoration, lacking: Optional[Restoration], error: Optional[str]) -> Restoration:
    """Return what became of a job. `lacking` is what it would still have to get."""
    if lacking is None:
        return planned
    error = error or "the scheduler has not made the change"
    if lacking.job.stage is not Stage.WAITING:
        error = "it started meanwhile"
    return replace(planned, result=Result.FAILED, after=lacking.before, error=error, place=())


def _may_be_changed(seen: Seen) -> bool:
    """Return whether the decision or the steward has changed anything."""
    record = seen.managed.record
    return bool(
        record.outcome.granted != record.requested or seen.entries != seen.managed.first_ledger or seen.followed
    )


def _failed(jobs: Sequence[Queued], error: str) -> list[Restoration]:
    return [Restoration(job, Result.FAILED, error=error) for job in jobs]


class ServedRecords:
    """The caller's own records, as this machine's submit service reads and writes them."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def by_ids(self, uid: int, ids: Collection[str]) -> Found:
        found = [self._find({"uid": str(uid), "decision": name}) for name in ids]
        return Found(tuple(decided for each in found for decided in each.decided))

    def by_time(self, uid: int, first: float, last: float) -> Found:
        """Find the decisions around `first`. `last` is not needed, since an owner restores one job at a time."""
        return self._find({"uid": str(uid), "submitted": str(int(first))})

    def write(self, decision_id: str, record: Record) -> None:
        consult(self._context, {"op": "opt-out", "decision": decision_id, "record": codec.dumps(record)}, views.warn)

    def _find(self, message: Message) -> Found:
        return codec.decode(Found, json.loads(consult(self._context, {"op": "restorable", **message}, views.warn))[0])


def decision_of_unmarked(context: Context, queue: Queue, job_id: str) -> Optional[str]:
    """Return the id of the decision on a waiting job that names none, if the caller may see it and it can be found."""
    with contextlib.suppress(JobfitError, OSError):
        if waiting := [job for job in queue.look(job_id) if job.stage is Stage.WAITING]:
            with restorer_for(context, Settings(VERSION, context.site, Policy()), queue, waiting[0]) as restorer:
                seen = restorer.identify(waiting)
                return seen.managed.record.id if seen else None
    return None


@contextlib.contextmanager
def restorer_for(context: Context, settings: Settings, queue: Queue, job: Queued) -> Iterator[Restorer]:
    """Provide the restorer of one job, if the caller is its owner or an admin. The service checks that too."""
    if context.owns_state:
        with context.places.as_account():
            yield Restorer(settings, queue, OwnRecords(context.places), everything=True)
    elif job.uid == os.geteuid():
        yield Restorer(settings, queue, ServedRecords(context), everything=True)
    else:
        owner = submitter_of(job.uid).name
        raise JobfitError(
            f"job {job.array_id} is {owner}'s; only its owner, root and the jobfit account may restore it"
        )


def _schedulers(settings: Settings) -> list[Scheduler]:
    return [each for each in registry.every().values() if each.is_here(settings.site)]


def _sweep(context: Context, settings: Settings) -> tuple[list[Restoration], list[str]]:
    done: list[Restoration] = []
    errors = [] if _schedulers(settings) else [_NO_SCHEDULER]
    for each in _schedulers(settings):
        try:
            with context.places.as_account():
                done += restore(settings, context.places, each.queue(settings.site))
        except (JobfitError, OSError) as error:
            errors.append(str(error))
    return done, errors


def restore_all(context: Context, settings: Settings, again_at: Optional[float]) -> tuple[list[Restoration], list[str]]:
    """Restore every waiting job, and return what became of each, with any error in listing them.

    Other machines may go on lowering jobs for a moment, so this is repeated at the monotonic time `again_at`.
    """
    done, errors = _sweep(context, settings)
    if again_at is None or errors:
        return done, errors
    time.sleep(max(again_at - time.monotonic(), 0))
    later, errors = _sweep(context, settings)
    if not errors:
        done = [each for each in done if each.result is Result.RESTORED or each.job.stage is not Stage.WAITING]
    return list({each.job.job_id: each for each in (*done, *later)}.values()), errors


def restore_one(context: Context, settings: Settings, job_id: str) -> list[Restoration]:
    """Restore one waiting job, array or element, and keep the steward from lowering it again."""
    if not _schedulers(settings):
        raise JobfitError(_NO_SCHEDULER)
    for each in _schedulers(settings):
        queue = each.queue(settings.site)
        jobs = queue.look(job_id)
        if waiting := [job for job in jobs if job.stage is Stage.WAITING]:
            with restorer_for(context, settings, queue, waiting[0]) as restorer:
                return restorer.opt_out(job_id, waiting)
        if not jobs and any(attempt.state is State.WAITING for attempt in each.attempts(settings.site, job_id)):
            return []  # it never went through jobfit
    raise JobfitError(f"no job {job_id} is waiting, and only a waiting job can be restored; see: jobfit why {job_id}")


def _match_unmarked(jobs: Sequence[Queued], candidates: Sequence[Seen], queue: Queue) -> dict[str, Seen]:
    """Return the decision on each of one user's unmarked jobs that has one, by the id of its array.

    An unmarked job does not name its decision, as on LSF if it has a description of its own. No hook knows a job's id,
    so it is matched by its owner, the time of its submission, and what it has.

    Jobs that cannot be told apart are paired with their decisions in order. Where the numbers of the two differ, each
    gets the decision with the largest request, so that none is left with less than it asked for.
    """
    arrays = {job.array_id: job for job in jobs}
    matched = {name: each for each in candidates for name in _named_arrays(each) if name in arrays}
    alike: dict[tuple[object, ...], list[Queued]] = collections.defaultdict(list)
    for job in sorted(arrays.values(), key=lambda job: (job.submitted, int(job.array_id))):
        if job.array_id not in matched:
            alike[job.queue, job.cpus, job.memory, job.limit_mib, job.walltime_s].append(job)
    by_time = sorted(candidates, key=_time)
    named = {each.managed.record.id for each in candidates if _named_arrays(each) & matched.keys()}
    for group in alike.values():
        matched.update(_pair(group, [each for each in by_time if _fits(group[0], each, queue)], named))
    # A job that its owner or an earlier attempt has changed fits no decision, so only its time is left to go by.
    taken = named | {each.managed.record.id for each in matched.values()}
    free = [each for each in by_time if each.managed.record.id not in taken]
    times = list(map(_time, free))
    for job in (job for group in alike.values() for job in group if job.array_id not in matched):
        if close := _around(job, free, times, _BEFORE_S, _AFTER_S):
            matched[job.array_id] = max(close, key=_request_and_time)
    return matched


def _pair(jobs: Sequence[Queued], fitting: Sequence[Seen], named: set[str]) -> dict[str, Seen]:
    """Pair jobs that all have the same values with the decisions that fit them. Both are sorted by time.

    The decisions in `named` are tied to other jobs. That may have been a guess, so they still count for the largest.
    """
    times = list(map(_time, fitting))
    close = {job.array_id: _around(job, fitting, times, _BEFORE_S, _AFTER_S) for job in jobs}
    ids = {each.managed.record.id for some in close.values() for each in some} - named
    in_order = [each for each in fitting if each.managed.record.id in ids]
    if len(in_order) == len(jobs) and all(_is_close(job, each) for job, each in zip(jobs, in_order)):
        return {job.array_id: each for job, each in zip(jobs, in_order)}
    paired = {}
    for job in jobs:
        # With none that close, the clocks differ or the scheduler was slow to take the job.
        possible = close[job.array_id] or _around(job, fitting, times, _CLOCKS_DIFFER_S, _CLOCKS_DIFFER_S)
        if possible:
            paired[job.array_id] = max(possible, key=_request_and_time)
    return paired


def _around(
    job: Queued, ordered: Sequence[Seen], times: Sequence[float], before_s: float, after_s: float
) -> Sequence[Seen]:
    return ordered[
        bisect.bisect_left(times, job.submitted - before_s) : bisect.bisect_right(times, job.submitted + after_s)
    ]


def _is_close(job: Queued, candidate: Seen) -> bool:
    return job.submitted - _BEFORE_S <= _time(candidate) <= job.submitted + _AFTER_S


def _time(candidate: Seen) -> float:
    return candidate.managed.record.time


def _request_and_time(candidate: Seen) -> tuple[int, int, float]:
    """Order decisions by request. Of equal ones the later is likelier, since the earlier job starts first."""
    requested = candidate.managed.record.requested
    return requested.memory_mib or 0, number(requested.cpus) or 0, _time(candidate)


def _fits(job: Queued, candidate: Seen, queue: Queue) -> bool:
    """Return whether the job has what jobfit gave a job of this decision, at its submission or since."""
    managed = candidate.managed
    return managed.present_mib(queue, job, managed.as_ever_given(candidate.entries)) is not None


def _named_arrays(candidate: Seen) -> set[str]:
    """Return the jobs that a requeue or a restore has tied to this decision."""
    named = [entry.job_id for entry in candidate.entries.amendments if entry.job_id]
    named += [opt_out.job_id for opt_out in candidate.entries.opt_outs]
    return set(map(array_id, named))
