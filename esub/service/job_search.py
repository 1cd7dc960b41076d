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
    found = (stories for uid in uids if (stories := _of_user(places, uid, job, element)))
    latest = max(itertools.islice(found, 1 if job == LAST else None), key=_time, default=[])
    return tuple(_with_changes(places, story, element, amended=not at) for at, story in enumerate(latest))


def claimants(places: Places, job: str) -> list[int]:
    """Return the users who have a run with this job id, the latest first.

    A job tells its own id to the sidecar, and ids come round again, so only the scheduler knows whose one is.
    """
    found = {uid: stories for uid in snapshot.users(places.snapshot) if (stories := _of_user(places, uid, job, None))}
    return sorted(found, key=lambda uid: _time(found[uid]), reverse=True)


def _time(stories: Sequence[JobHistory]) -> float:
    return stories[0].run.ended if stories[0].run else 0.0


def _of_user(places: Places, uid: int, job: str, element: Optional[str]) -> list[JobHistory]:
    for kind in ("decisions", "runs") if element else ("runs", "decisions"):
        stories = snapshot.stories(places.snapshot, uid, kind, "" if job == LAST else job)
        about = (story for story in stories if job == LAST or _is_about(story, job))
        if found := list(itertools.islice(_of_one_job(about), 1 if element or job == LAST else MAX_STORIES)):
            return [replace(found[0], run=None)] if element else found
    return []


def _is_about(story: JobHistory, job: str) -> bool:
    run = story.run
    if run and job in (run.job_id, run.decision_id, *run.job_aliases):
        return True
    return bool(story.decision and story.decision.id == job)


def _of_one_job(stories: Iterator[JobHistory]) -> Iterator[JobHistory]:
    """Job ids come round again. The attempts and elements of one job share their decision."""
    first = None
    for story in stories:
        job = story.run and (story.run.scheduler, story.run.decision_id)
        first = first or job
        if job == first:
            yield story


def _with_changes(places: Places, story: JobHistory, element: Optional[str], *, amended: bool) -> JobHistory:
    """With what the steward did to it. The amendments are those of all its attempts, so one story has them."""
    run, decision = story.run, story.decision
    if not (decision and decision.grounds):
        return story
    job_ids = [element] if element else [run.job_id, *run.job_aliases] if run else []
    with contextlib.suppress(OSError, ValueError):  # a ledger that cannot be read
        if amended and (entries := ledger.read(places, decision.id)):
            amendments = entries.of_job(job_ids, math.inf) if job_ids else entries.amendments
            story = replace(story, amendments=tuple(amendments[-_MAX_AMENDMENTS:]))
    if not decision.grounds.resizable:
        return story
    return replace(story, followed=following.of_jobs(places, decision.id, job_ids))


def page_of_runs(places: Places, uid: int, before: Optional[int]) -> tuple[int, float, str]:
    """The user's latest page with a lower number: that number, when it was written, and its lines. -1 for none."""
    for path in snapshot.pages(places.snapshot, uid, "runs"):
        number = int(path.name.rpartition("-")[2])
        if before is None or number < before:
            with contextlib.suppress(FileNotFoundError):  # it has just expired
                lines = read_replaceable(path).decode(errors="replace")
                return number, path.stat().st_mtime, lines
    return -1, 0.0, ""
