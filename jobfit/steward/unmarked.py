"""Finds the decisions on waiting jobs that do not name theirs, such as LSF jobs with a description of their own.

No hook knows a job's id, so a job is matched by its owner, the time of its submission, and what it has.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence

from esub.scheduler.attempts import array_id
from esub.scheduler.queue import Queue, Queued
from jobcore.resources import number
from jobfit.steward.observing import Seen

_BEFORE_S, _AFTER_S = 2.0, 1.0  # the hook decides just before the submission, whose time is cut to the second
_CLOCKS_DIFFER_S = 300.0


def match(jobs: Sequence[Queued], candidates: Sequence[Seen], queue: Queue) -> dict[str, Seen]:
    """Return the decision on each of one user's unmarked jobs that has one, by the id of its array.

    Jobs that cannot be told apart are paired with their decisions in order. Where the numbers of the two differ, each
    gets the decision with the largest request, so that none is left with less than it asked for.
    """
    arrays = {job.array_id: job for job in jobs}
    matched = {name: each for each in candidates for name in _named_arrays(each) if name in arrays}
    alike: dict[tuple[object, ...], list[Queued]] = collections.defaultdict(list)
    for job in sorted(arrays.values(), key=lambda job: (job.submitted, int(job.array_id))):
        if job.array_id not in matched:
            alike[job.queue, job.cpus, job.memory, job.limit_mib, job.walltime_s].append(job)
    free = sorted((each for each in candidates if not _named_arrays(each) & matched.keys()), key=_time)
    for group in alike.values():
        matched.update(_pair(group, [each for each in free if _fits(group[0], each, queue)]))
    # A job that its owner or an earlier attempt has changed fits no decision, so only its time is left to go by.
    taken = {each.managed.record.id for each in matched.values()}
    free = [each for each in free if each.managed.record.id not in taken]
    times = list(map(_time, free))
    for job in (job for group in alike.values() for job in group if job.array_id not in matched):
        if close := _around(job, free, times, _BEFORE_S, _AFTER_S):
            matched[job.array_id] = max(close, key=_request)
    return matched


def _pair(jobs: Sequence[Queued], fitting: Sequence[Seen]) -> dict[str, Seen]:
    """Pair jobs that all have the same values with the decisions that fit them. Both are sorted by time."""
    times = list(map(_time, fitting))
    close = {job.array_id: _around(job, fitting, times, _BEFORE_S, _AFTER_S) for job in jobs}
    ids = {each.managed.record.id for some in close.values() for each in some}
    in_order = [each for each in fitting if each.managed.record.id in ids]
    if len(in_order) == len(jobs) and all(_is_close(job, each) for job, each in zip(jobs, in_order)):
        return {job.array_id: each for job, each in zip(jobs, in_order)}
    paired = {}
    for job in jobs:
        # With none that close, the clocks differ or the scheduler was slow to take the job.
        possible = close[job.array_id] or _around(job, fitting, times, _CLOCKS_DIFFER_S, _CLOCKS_DIFFER_S)
        if possible:
            paired[job.array_id] = max(possible, key=_request)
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


def _request(candidate: Seen) -> tuple[int, int]:
    requested = candidate.managed.record.requested
    return requested.memory_mib or 0, number(requested.cpus) or 0


def _fits(job: Queued, candidate: Seen, queue: Queue) -> bool:
    """Return whether the job has what jobfit gave a job of this decision, at its submission or since."""
    managed = candidate.managed
    return managed.present_mib(queue, job, managed.as_ever_given(candidate.entries)) is not None


def _named_arrays(candidate: Seen) -> set[str]:
    """Return the jobs that a requeue or a restore has tied to this decision."""
    named = [entry.job_id for entry in candidate.entries.amendments if entry.job_id]
    named += [opt_out.job_id for opt_out in candidate.entries.opt_outs]
    return set(map(array_id, named))
