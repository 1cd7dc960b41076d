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
MAX_STORIES = 20
_MAX_AMENDMENTS = 1000


def find(places: Places, uids: Iterable[int], job: str, element: Optional[str]) -> tuple[JobHistory, ...]:
    """The runs of the latest job with this id, array element or decision id, newest first, or else the decision.

    With an `element`, which is a job id, `job` names its decision, and other jobs' runs are of no interest.
    """
    found = (job_histories for uid in uids if (job_histories := _of_user(places, uid, job, element)))
    latest = max(itertools.islice(found, 1 if job == LAST else None), key=_time, default=[])
    return tuple(_with_changes(places, job_history, element, amended=not at) for at, job_history in enumerate(latest))


def claimants(places: Places, job: str) -> list[int]:
    """Return the users who have a run with this job id, the latest first.

    A job tells its own id to the sidecar, and ids come round again, so only the scheduler knows whose one is.
    """
    found = {
        uid: job_histories
        for uid in snapshot.users(places.snapshot)
        if (job_histories := _of_user(places, uid, job, None))
    }
    return sorted(found, key=lambda uid: _time(found[uid]), reverse=True)


def _time(job_histories: Sequence[JobHistory]) -> float:
    return job_histories[0].run.ended if job_histories[0].run else 0.0


def _of_user(places: Places, uid: int, job: str, element: Optional[str]) -> list[JobHistory]:
    for kind in ("decisions", "runs") if element else ("runs", "decisions"):
        job_histories = snapshot.job_histories(places.snapshot, uid, kind, "" if job == LAST else job)
        about = (job_history for job_history in job_histories if job == LAST or _is_about(job_history, job))
        if found := list(itertools.islice(_of_one_job(about), 1 if element or job == LAST else MAX_STORIES)):
            return [replace(found[0], run=None)] if element else found
    return []


def _is_about(job_history: JobHistory, job: str) -> bool:
    run = job_history.run
    if run and job in (run.job_id, run.decision_id, *run.job_aliases):
        return True
    return bool(job_history.decision and job_history.decision.id == job)


def _of_one_job(job_histories: Iterator[JobHistory]) -> Iterator[JobHistory]:
    """Job ids come round again. The attempts and elements of one job share their decision."""
    first = None
    for job_history in job_histories:
        job = job_history.run and (job_history.run.scheduler, job_history.run.decision_id)
        first = first or job
        if job == first:
            yield job_history


def _with_changes(places: Places, job_history: JobHistory, element: Optional[str], *, amended: bool) -> JobHistory:
    """With what the steward did to it. The amendments are those of all its attempts, so one story has them."""
    run, decision = job_history.run, job_history.decision
    if not (decision and decision.context):
        return job_history
    job_ids = [element] if element else [run.job_id, *run.job_aliases] if run else []
    with contextlib.suppress(OSError, ValueError):  # a ledger that cannot be read
        if amended and (entries := ledger.read(places, decision.id)):
            amendments = entries.of_job(job_ids, math.inf) if job_ids else entries.amendments
            job_history = replace(job_history, amendments=tuple(amendments[-_MAX_AMENDMENTS:]))
    if not decision.context.resizable:
        return job_history
    return replace(job_history, followed=following.of_jobs(places, decision.id, job_ids))


def page_of_runs(places: Places, uid: int, before: Optional[int]) -> tuple[int, float, str]:
    """The user's latest page with a lower number: that number, when it was written, and its lines. -1 for none."""
    for path in snapshot.pages(places.snapshot, uid, "runs"):
        number = int(path.name.rpartition("-")[2])
        if before is None or number < before:
            with contextlib.suppress(FileNotFoundError):  # it has just expired
                lines = read_replaceable(path).decode(errors="replace")
                return number, path.stat().st_mtime, lines
    return -1, 0.0, ""
