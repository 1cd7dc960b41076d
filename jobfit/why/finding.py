"""Asks the scheduler and the history for a job, and makes sure that both speak of the same one."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Optional

from esub.scheduler import registry
from esub.scheduler.attempts import JOB_ID, Attempt, State, array_id
from esub.scheduler.interface import Scheduler
from esub.service.access import Refused
from esub.service.job_search import LAST
from esub.submitters import submitter_of
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.errors import JobfitError
from jobcore.records import Run
from jobcore.schedulers.traits import LOCAL
from jobfit.client.service_client import Warn, consult, job_histories_of, running_job, running_now, whose
from jobfit.context import Context
from jobfit.steward.restoring import decision_of_unmarked
from jobfit.why import holding
from jobfit.why.job_record import JobAttempt, JobRecord, attempts_of

_DECISION_ID = re.compile(r"[0-9a-f]{16}")
_ON_ITS_WAY_S, _ASK_AGAIN_S = 15.0, 0.5  # a record passes the outbox, the spool and the collector
_CLOCKS_DIFFER_S, _CLOCKS_AGREE_S = 300, 2
_FORGOTTEN = (
    "The scheduler no longer knows this job. These are jobfit's own records, which show a cancel as a signal,"
    " and may lack a change by its owner."
)


def find_jobs(context: Context, job: str, user: Optional[str], warn: Warn) -> list[JobRecord]:
    """Return the job that `job` names, and then other users' jobs with the same id if it is unclear which is meant."""
    first = Finder(context, user, warn).find(job)
    is_own = first.uid == os.getuid() and not context.owns_state
    if user or first.latest.told or is_own or not JOB_ID.fullmatch(job):
        return [first]
    (uids,) = json.loads(consult(context, {"op": "claimants", "job": job}, warn))
    return [first, *(Finder(context, str(uid), warn).find(job) for uid in uids if uid != first.uid)]


class Finder:
    """Looks up one job. `user` is the user that --user named, if any."""

    def __init__(self, context: Context, user: Optional[str], warn: Warn) -> None:
        self._context, self._user, self._warn = context, user, warn
        self._named_uid = int(whose(user)["uid"]) if user else None
        self._schedulers = [each for each in registry.every().values() if each.is_here(context.site)]
        self._notes: list[str] = []

    def find(self, job: str) -> JobRecord:
        """Return all that is known of `job`, which is a job id, a decision id or "last"."""
        told, job_histories = self._by_job_id(job) if JOB_ID.fullmatch(job) else self._by_record(job)
        if not (told or job_histories) and (record := self._by_report(job)):
            return record
        if not (told or job_histories):
            which = "any job" if job == "last" else f"job {job}"
            if self._schedulers:
                which += ", and the scheduler does not know it"
            raise JobfitError(
                f"nothing is recorded of {which}."
                " A run shows soon after it ends, and only to its owner and the helpdesk"
            )
        runs = [job_history.run for job_history in job_histories if job_history.run]
        latest, *others = attempts_of(told, runs) or [JobAttempt()]
        if latest.run and not told and latest.run.scheduler != LOCAL.name and self._schedulers:
            self._notes.append(_FORGOTTEN)
        job_history = self._job_history_of(latest, job_histories)
        records = holding.records_of(job_history, self._context.site) if job_history.followed else []
        record = JobRecord(job_history.decision, latest, others, job_history.amendments, records, self._notes)
        if record.uid is None or not (latest.job_id and latest.started):
            return record
        return self._with_report(record, record.uid, latest.job_id, latest.started, runs=not latest.ended)

    def _by_report(self, job: str) -> Optional[JobRecord]:
        """Look up a running job that only its node knows, such as one of `jobfit run`."""
        found = [
            each for each in running_now(self._context, self._user).jobs if each.job_id == job and not each.is_silent
        ]
        if not found:
            return None
        now = min(found, key=lambda each: each.uid != os.getuid())
        histories = self._job_histories(now.decision_id, now.uid, job) if now.decision_id else []
        record = JobRecord(histories[0].decision if histories else None, JobAttempt(), notes=self._notes, now=now)
        return self._with_report(record, now.uid, job, now.started, runs=True)

    def _with_report(self, record: JobRecord, uid: int, job: str, started: float, *, runs: bool) -> JobRecord:
        """Add what the job's node has last reported of it, and what the steward has noted of its idleness."""
        try:
            found = running_job(self._context, uid, job, runs=runs)
        except (JobfitError, OSError) as error:
            self._warn(f"{error}; its use now is not shown")
            return record
        notes = [note for note in found.notes if record.decision is None or note.decision_id == record.decision.id]
        # A report may be of an attempt that has ended since.
        if not found.jobs or time.time() - found.jobs[0].heard_s < started - _CLOCKS_AGREE_S:
            return replace(record, idle_notes=notes)
        return replace(record, now=found.jobs[0], curves=found.curves[0], idle_notes=notes)

    def _by_job_id(self, job: str) -> tuple[list[Attempt], list[JobHistory]]:
        told = self._attempts(job)
        if not told:
            return [], self._job_histories(job)
        owner = told[0].uid
        try:
            if self._named_uid in (None, owner):
                return self._joined(job, told)
        except Refused as refusal:
            if self._user or not self._job_histories(job):
                raise Refused(f"job {job} is {submitter_of(owner).name}'s, and {refusal}") from None
        job_histories = self._job_histories(job)
        if not job_histories:
            raise JobfitError(f"job {job} is {submitter_of(owner).name}'s; leave out --user")
        self._notes.append(f"This is an earlier job. Its id has since gone to a job of {submitter_of(owner).name}.")
        return [], job_histories

    def _joined(self, job: str, told: list[Attempt]) -> tuple[list[Attempt], list[JobHistory]]:
        """Return the scheduler's attempts with their runs, leaving out the runs of an earlier job with the same id."""
        last_end = max([attempt.ended or 0 for attempt in told if attempt.started], default=0)
        expected = len([each for each in told if each.started and each.ended]) if told[-1].decision_id else 0
        patience = _Patience(last_end)
        while True:
            job_histories = self._job_histories(job, told[0].uid)
            own = [job_history for job_history in job_histories if job_history.run and _is_of(job_history.run, told)]
            if _has_enough(own, expected, last_end) or not patience.wait():
                break
        newest = job_histories[0].run if job_histories and not own else None
        if newest and all(attempt.ended and attempt.ended < newest.started for attempt in told):
            return [], job_histories  # it is the scheduler's job that is the earlier one
        return told, own

    def _by_record(self, job: str) -> tuple[list[Attempt], list[JobHistory]]:
        """Look up a job by its decision id, or as "last".

        No hook knows the job id, so until the job has run, only the scheduler links it to its decision.
        """
        job_histories = self._job_histories(job)
        job_history = job_histories[0] if job_histories else JobHistory()
        if job == LAST or _DECISION_ID.fullmatch(job):
            owner = job_history.decision.uid if job_history.decision else self._named_uid
            user = submitter_of(os.getuid() if owner is None else owner)
            recent = self._ask(lambda each: each.recent_jobs(self._context.site, user))
            wanted = [
                each for each in recent if each.decision_id == job or (job == LAST and _is_later(each, job_history))
            ]
            if wanted:
                told, runs = self._by_job_id(max(wanted, key=lambda attempt: attempt.submitted).array_id)
                if told:
                    return told, runs
        run = job_history.run
        if run and JOB_ID.fullmatch(run.job_id):
            job_id = run.listed_id if job == LAST else array_id(run.listed_id)
            told = self._attempts(job_id)
            if told and _is_of(run, told):
                return self._joined(job_id, told)
        return [], job_histories

    def _job_history_of(self, attempt: JobAttempt, job_histories: Sequence[JobHistory]) -> JobHistory:
        """Return the attempt's decision and run, with what the steward did to this job or array element."""
        run, told = attempt.run, attempt.told
        own = next((job_history for job_history in job_histories if job_history.run is run), JobHistory(run))
        decision_id, witness = self._decision_id(attempt, job_histories), told or run
        if not (witness and decision_id) or (own.decision and own is job_histories[0]):
            return own
        patience = _Patience(told.submitted if told else 0)
        while not (found := self._job_histories(decision_id, witness.uid, attempt.job_id or "")) and patience.wait():
            pass
        return replace(found[0], run=run) if found else own

    def _decision_id(self, attempt: JobAttempt, job_histories: Sequence[JobHistory]) -> Optional[str]:
        told = attempt.told
        for witness in (told, attempt.run):
            if witness and witness.decision_id:
                return witness.decision_id
        for job_history in job_histories:
            if job_history.decision:
                return job_history.decision.id
        if told and told.state is State.WAITING:
            queue = registry.get(told.scheduler).queue(self._context.site)
            return decision_of_unmarked(self._context, queue, told.job_id)
        return None

    def _attempts(self, job: str) -> list[Attempt]:
        return self._ask(lambda each: each.attempts(self._context.site, job))

    def _ask(self, question: Callable[[Scheduler], list[Attempt]]) -> list[Attempt]:
        """Return the first scheduler's answer that is not empty. A scheduler that fails is not asked again."""
        for each in list(self._schedulers):
            try:
                if answer := question(each):
                    return answer
            except JobfitError as error:
                self._schedulers.remove(each)
                self._warn(f"{error}; what follows is not checked against the scheduler")
        return []

    def _job_histories(self, job: str, uid: Optional[int] = None, element: str = "") -> list[JobHistory]:
        return job_histories_of(self._context, job, self._warn, self._user if uid is None else str(uid), element)


class _Patience:
    """Waits for the record of something that has only just happened."""

    def __init__(self, happened: float) -> None:
        self._until = time.monotonic() + min(happened - time.time(), 0) + _ON_ITS_WAY_S

    def wait(self) -> bool:
        """Sleep briefly and return True, or return False once the record should have arrived."""
        if time.monotonic() > self._until:
            return False
        time.sleep(_ASK_AGAIN_S)
        return True


def _has_enough(job_histories: Sequence[JobHistory], expected: int, last_end: float) -> bool:
    """Return whether all the `expected` runs have arrived, or at least the last one.

    Of a large array only the latest runs are sent, and an earlier attempt may not have been measured.
    """
    return len(job_histories) >= expected or any(
        job_history.run and job_history.run.ended >= last_end for job_history in job_histories
    )


def _is_of(run: Run, told: Sequence[Attempt]) -> bool:
    """Return whether a run belongs to the job with these attempts."""
    if (run.scheduler, run.uid) != (told[0].scheduler, told[0].uid):
        return False
    decisions = {attempt.decision_id for attempt in told} - {None}
    if decisions and run.decision_id:
        return run.decision_id in decisions
    last_end = max(attempt.ended or time.time() for attempt in told)
    return told[0].submitted - _CLOCKS_DIFFER_S <= run.started <= last_end + _CLOCKS_DIFFER_S


def _is_later(attempt: Attempt, last: JobHistory) -> bool:
    """Return whether a job went through jobfit after the `last` recorded job, and did not end before that one."""
    if attempt.decision_id is None:
        return False
    submitted = last.run.started if last.run else 0
    if last.decision:
        submitted = last.decision.time
    is_over_before = last.run and attempt.ended and attempt.ended < last.run.ended
    return attempt.submitted >= int(submitted) and not is_over_before
