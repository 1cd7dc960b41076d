"""Finds the jobs that run now, for `top` and `why`."""

from __future__ import annotations

import threading
from typing import NamedTuple, Optional

from cachetools import TTLCache, cached

from jobcache.shared_fs import live
from jobcache.shared_fs.live import Curves, IdleNote
from jobcore.site.paths import Places

_FRESH_S = 2.0  # so that many users' `top` costs the shared filesystem no more than one's


class Running(NamedTuple):
    """All nodes, and some jobs with what the steward has noted of them."""

    nodes: list[live.Node]
    jobs: list[live.Job]
    notes: list[IdleNote]
    curves: tuple[Curves, ...] = ()


@cached(TTLCache(1, _FRESH_S), lock=threading.Lock())
def of_everyone(places: Places) -> Running:
    return Running(*live.read_cluster(places), live.read_notes(places))


def of_user(places: Places, uid: Optional[int]) -> Running:
    """Return one user's jobs, or with None everyone's."""
    found = of_everyone(places)
    if uid is None:
        return found
    own_notes = [note for note in found.notes if note.uid == uid]
    return Running(found.nodes, [job for job in found.jobs if job.uid == uid], own_notes)


def one(places: Places, uid: int, job_id: str, *, runs: bool) -> Running:
    """Return the notes on a user's job, and if it still `runs` also its latest report."""
    notes = [note for note in live.read_notes(places) if (note.uid, note.job_id) == (uid, job_id)]
    jobs = [job for job in of_user(places, uid).jobs if job.job_id == job_id] if runs else []
    latest = sorted(jobs, key=lambda job: job.heard_s)[:1]
    return Running([], latest, notes, tuple(live.read_curves(places, job) for job in latest))
