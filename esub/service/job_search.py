"""Finds jobs in the snapshot, which has each user's latest 10,000: one for `why`, or page by page for `report`."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Optional

from jobcache.shared_fs import following, ledger, snapshot
from jobcache.shared_fs.snapshot import JobHistory
from jobcore.files import read_replaceable
from jobcore.site.paths import Places

LAST = "last"
MAX_HISTORIES = 20
_MAX_AMENDMENTS = 1000


def find(places: Places, uids: Iterable[int], job: str, element: Optional[str]) -> tuple[JobHistory, ...]:
    """Return the runs of the latest job with this job id or decision id, newest first, or else its decision.

    With an `element`, which is a job id, `job` names its decision, and other jobs' runs are of no interest.
    """
    found = (histories for uid in uids if (histories := _of_user(places, uid, job, element)))
    latest = max(itertools.islice(found, 1 if job == LAST else None), key=_time, default=[])
    return tuple(_with_changes(places, history, element, amended=at == 0) for at, history in enumerate(latest))


def claimants(places: Places, job: str) -> list[int]:
    """Return the users who have a run with this job id, the latest first.

    A job tells its own id to the sidecar, and ids come round again, so only the scheduler knows whose one is.
    """
    found = {
        uid: histories for uid in snapshot.users(places.snapshot) if (histories := _of_user(places, uid, job, None))
    }
    return sorted(found, key=lambda uid: _time(found[uid]), reverse=True)


def _time(histories: Sequence[JobHistory]) -> float:
    return histories[0].run.ended if histories[0].run else 0.0


def _of_user(places: Places, uid: int, job: str, element: Optional[str]) -> list[JobHistory]:
    for kind in ("decisions", "runs") if element else ("runs", "decisions"):
        histories = snapshot.job_histories(places.snapshot, uid, kind, "" if job == LAST else job)
        about = (history for history in histories if job == LAST or _is_about(history, job))
        if found := list(itertools.islice(_of_one_job(about), 1 if element or job == LAST else MAX_HISTORIES)):
            return [replace(found[0], run=None)] if element else found
    return []


def _is_about(history: JobHistory, job: str) -> bool:
    run = history.run
    if run and job in (run.job_id, run.decision_id, *run.job_aliases):
        return True
    return bool(history.decision and history.decision.id == job)


def _of_one_job(histories: Iterator[JobHistory]) -> Iterator[JobHistory]:
    """Yield the histories that share the first one's decision. Others are of earlier jobs with the same id."""
    first = None
    for history in histories:
        job = history.run and (history.run.scheduler, history.run.decision_id)
        first = first or job
        if job == first:
            yield history


def _with_changes(places: Places, history: JobHistory, element: Optional[str], *, amended: bool) -> JobHistory:
    """Return the history with the steward's changes. Amendments span all attempts, so only one is `amended`."""
    run, decision = history.run, history.decision
    if not (decision and decision.context):
        return history
    job_ids = [run.job_id, *run.job_aliases] if run else []
    if element:
        job_ids = [element]
    with contextlib.suppress(OSError, ValueError):  # a ledger that cannot be read
        if amended and (entries := ledger.read(places, decision.id)):
            amendments = entries.of_job(job_ids, math.inf) if job_ids else entries.amendments
            history = replace(history, amendments=tuple(amendments[-_MAX_AMENDMENTS:]))
    if not decision.context.resizable:
        return history
    return replace(history, followed=following.of_jobs(places, decision.id, job_ids))


def page_of_runs(places: Places, uid: int, before: Optional[int]) -> tuple[int, float, str]:
    """Return the number, time and lines of the user's latest page below `before`. The number is -1 if none is."""
    for path in snapshot.pages(places.snapshot, uid, "runs"):
        number = int(path.name.rpartition("-")[2])
        if before is None or number < before:
            with contextlib.suppress(FileNotFoundError):  # it has just expired
                lines = read_replaceable(path).decode(errors="replace")
                return number, path.stat().st_mtime, lines
    return -1, 0.0, ""
