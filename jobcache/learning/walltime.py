"""How long a signature's jobs take, over all their attempts, and the walltime plan that the collector makes of that."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning import sequences
from jobcache.records import CHECKPOINT, Ending, Reruns, Run
from jobcache.resources import number

MIN_JOBS = 5
MAX_ATTEMPTS = 6  # before the last, which is the user's own request
SUBMISSION_S = 120.0  # what a requeue is taken to cost
START_S = 10  # the scheduler's clock starts before the job does
_MARGIN, _POINTS = 1.05, 40


@dataclass(frozen=True)
class Duration:
    """How long one job worked, summed over its attempts."""

    seconds: float
    stopped: bool = False  # at its walltime, so it needs longer
    timeline: tuple[tuple[float, int], ...] = ()  # if it ran in one piece


@dataclass(frozen=True)
class WalltimePlan:
    """The walltimes to request for a signature's jobs, one attempt after another."""

    reruns: Reruns  # for which it was made
    jobs: int
    attempts: tuple[tuple[int, bool], ...]  # each request, and whether it ends in a checkpoint


def durations(runs: Iterable[Run]) -> list[Duration]:
    """Each job's duration, in the order in which the jobs ended. Jobs that failed are left out."""
    jobs: dict[tuple[Optional[str], str], list[Run]] = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: run.ended):
        key = (run.decision_id or run.id, run.job_id)
        jobs[key] = [*jobs.pop(key, []), run]
    return list(filter(None, map(_of_job, jobs.values())))


def _of_job(attempts: Sequence[Run]) -> Optional[Duration]:
    *earlier, last = attempts
    if last.ending not in (Ending.COMPLETED, Ending.UNKNOWN, Ending.WALLTIME) or not last.usage.elapsed_s:
        return None
    restart_s, saved_s = last.reruns.restart_s if last.reruns else 0, 0.0
    for run in earlier:
        for action in (action for action in run.actions if action.kind == CHECKPOINT):
            saved_s += max(action.at_s - (restart_s if saved_s else 0), 0)
    seconds = saved_s + max(last.usage.elapsed_s - (restart_s if saved_s else 0), 0)
    return Duration(round(seconds, 3), last.ending is Ending.WALLTIME, () if saved_s else last.timeline)


def plan(runs: Sequence[Run]) -> Optional[WalltimePlan]:
    """Plan the attempts of jobs like the latest run.

    None unless that run allowed reruns and asked for a walltime, and MIN_JOBS jobs have finished.
    """
    latest, known = runs[-1], durations(runs)
    reruns, most_s = latest.reruns, number(latest.requested.walltime_s) if latest.requested else None
    if reruns is None or most_s is None or sum(not job.stopped for job in known) < MIN_JOBS:
        return None
    law = sequences.from_runs(((min(_MARGIN * job.seconds + START_S, most_s), job.stopped) for job in known), most_s)
    write_s, restart_s = reruns.checkpoint_s, reruns.restart_s
    costs = sequences.Costs(gamma=SUBMISSION_S, checkpoint_s=lambda _: write_s or 0, restart_s=lambda _: restart_s)
    steps = sequences.cheapest(law.coarsened(_POINTS), costs, sequences.WHERE_IT_PAYS if write_s else sequences.NEVER)
    attempts = zip(map(round, sequences.requests_s(steps, costs)), (step.checkpoint for step in steps[:-1]))
    return WalltimePlan(reruns, len(known), tuple(attempts)[:MAX_ATTEMPTS])
