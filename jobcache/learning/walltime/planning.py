"""How long a signature's jobs take, over all their attempts, and the walltime plan that the collector makes of that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Optional

from jobcache.learning.walltime import pieces, sequences, stages
from jobcache.learning.walltime.stages import Stage
from jobcore.records import Ending, Reruns, Run
from jobcore.resources import number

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
    timeline: tuple[tuple[float, int], ...] = ()  # over its work, where all of that was seen


@dataclass(frozen=True)
class WalltimePlan:
    """The walltimes to request for a signature's jobs, one attempt after another."""

    reruns: Reruns  # for which it was made
    jobs: int
    attempts: tuple[tuple[int, bool], ...]  # each request, and whether it ends in a checkpoint
    stages: tuple[Stage, ...] = ()  # in their place, where each attempt may have its own memory and that pays
    cpus: Optional[int] = None  # with which the stages hold


def durations(runs: Iterable[Run]) -> list[Duration]:
    """Each job's duration, in the order in which the jobs ended. Those that may have failed are left out."""
    return list(filter(None, map(_of_job, pieces.by_job(runs))))


def _of_job(attempts: Sequence[Run]) -> Optional[Duration]:
    last = attempts[-1]
    if last.ending not in (Ending.COMPLETED, Ending.WALLTIME) or not last.usage.elapsed_s:
        return None
    seconds = pieces.work_s(pieces.pieces_of(attempts))
    return Duration(seconds, last.ending is Ending.WALLTIME, pieces.timeline_of(attempts))


def plan(runs: Sequence[Run]) -> Optional[WalltimePlan]:
    """Plan the attempts of jobs like the latest run.

    None unless that run allowed reruns and asked for a walltime, and MIN_JOBS jobs have finished.
    """
    latest = runs[-1]
    reruns, most_s = latest.reruns, number(latest.requested.walltime_s) if latest.requested else None
    if reruns is None or most_s is None:
        return None
    mapped_mib = max(run.usage.mapped_mib or 0 for run in runs)
    planned = plan_for(durations(runs), reruns, most_s, mapped_mib)
    return planned and replace(planned, cpus=number(latest.granted.cpus) if planned.stages and latest.granted else None)


def plan_for(known: Sequence[Duration], reruns: Reruns, most_s: int, mapped_mib: float = 0) -> Optional[WalltimePlan]:
    """Plan for a job that asks for `most_s`, and holds `mapped_mib` beside what the timelines show."""
    if sum(not job.stopped for job in known) < MIN_JOBS:
        return None
    law = sequences.from_runs(((min(_MARGIN * job.seconds + START_S, most_s), job.stopped) for job in known), most_s)
    law, write_s, restart_s = law.coarsened(_POINTS), reruns.checkpoint_s, reruns.restart_s
    costs = sequences.Costs(gamma=SUBMISSION_S, checkpoint_s=lambda _: write_s or 0, restart_s=lambda _: restart_s)
    checkpoints = sequences.WHERE_IT_PAYS if write_s else sequences.NEVER
    steps = sequences.cheapest(law, costs, checkpoints)
    attempts = zip(map(round, sequences.requests_s(steps, costs)), (step.checkpoint for step in steps[:-1]))
    planned = WalltimePlan(reruns, len(known), tuple(attempts)[:MAX_ATTEMPTS])
    seen = [job for job in known if job.seconds and any(mib for _, mib in job.timeline)]
    if sum(not job.stopped for job in seen) < MIN_JOBS:
        return planned
    # A milestone is the moment of the signal, and the job may go on working until its checkpoint is due.
    lead_s = (write_s or 0) + START_S
    timelines = [(job.seconds, [(time, mib + mapped_mib) for time, mib in job.timeline]) for job in seen]
    envelope, to_beat = stages.blurred(timelines, _MARGIN, lead_s), sequences.expected_cost(steps, law, costs)
    costs = replace(costs, checkpoint_s=lambda _: lead_s)
    return replace(planned, stages=tuple(stages.plan(law, costs, envelope, checkpoints, MAX_ATTEMPTS, to_beat)))
