"""Measures how long a signature's jobs take over all their attempts, and plans the attempts of the next job."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional

from jobcache.learning import margin
from jobcache.learning.walltime import memory_time, sequences
from jobcache.learning.walltime.memory_time import Envelope, Timeline
from jobcache.learning.walltime.sequences import Costs, Discrete, Step
from jobcore.records import CHECKPOINT, RESUMED, Ending, Reruns, Run
from jobcore.resources import number

MIN_JOBS = 5
MAX_ATTEMPTS = 6  # not counting the last, which is the user's own request
SUBMISSION_S = 120.0  # what a requeue is taken to cost
START_S = 10  # the scheduler's clock starts before the job does
_MARGIN, _POINTS = 1.05, 40
_MOMENTS = 100
_NOTABLE = 1.1  # a change of memory, or a saving, by less than this factor is not worth an attempt


class Piece(NamedTuple):
    """The part of an attempt whose work was kept, on the attempt's own clock."""

    run: Run
    from_s: float
    to_s: float


def by_job(runs: Iterable[Run]) -> list[list[Run]]:
    """Group runs into each job's attempts, in the order in which the jobs last ended."""
    jobs: dict[tuple[Optional[str], str], list[Run]] = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: run.ended):
        key = (run.decision_id or run.id, run.job_id)
        jobs[key] = [*jobs.pop(key, []), run]
    return list(jobs.values())


def pieces_of(attempts: Sequence[Run]) -> list[Piece]:
    """Return the work that was kept: each attempt up to its checkpoint and the last to its end, without restarts."""
    *earlier, last = attempts
    ends = [(run, action.at_s) for run in earlier for action in run.actions if action.kind == CHECKPOINT]
    restart_s, pieces = last.reruns.restart_s if last.reruns else 0, list[Piece]()
    for run, end_s in (*ends, (last, last.usage.elapsed_s or 0)):
        worked_s = max(end_s - run.usage.shared_s, 0)  # time lost to sharing is credited, so no plan has to cover it
        pieces.append(Piece(run, min(restart_s, worked_s) if work_s(pieces) else 0, worked_s))
    return pieces


def work_s(pieces: Iterable[Piece]) -> float:
    return round(sum(piece.to_s - piece.from_s for piece in pieces), 3)


def is_whole(attempts: Sequence[Run]) -> bool:
    """Return whether these are all the attempts of a plan so far, and the plan itself ended each before the last."""
    numbered = [run.attempt for run in attempts] == list(range(len(attempts)))
    return numbered and all(run.goes_on for run in attempts[:-1])


def timeline_of(attempts: Sequence[Run]) -> tuple[tuple[float, int], ...]:
    """Return the job's memory over its work, or nothing if a piece of that is unknown.

    Memory held while a checkpoint was read or written counts at the start or the end of that piece.
    """
    pieces = pieces_of(attempts)
    if len(pieces) == 1 and RESUMED not in attempts[-1].gaps:
        return attempts[-1].timeline
    if not (is_whole(attempts) and all(piece.run.timeline for piece in pieces)):
        return ()
    steps: list[tuple[float, int]] = []
    for done, (run, from_s, to_s) in enumerate(pieces):
        saved_s = work_s(pieces[:done])
        steps += [(round(saved_s + min(max(time, from_s), to_s) - from_s, 3), mib) for time, mib in run.timeline]
    return tuple(steps)


def joined(runs: Iterable[Run]) -> list[Run]:
    """Join each plan's attempts into one run, oldest first. An attempt that the plan ended is no failure."""
    found: list[Run] = []
    for attempts in by_job(runs):
        if len(attempts) > 1 and is_whole(attempts):
            attempts = [_as_one(attempts)]
        found += [run for run in attempts if not run.goes_on]
    return sorted(found, key=lambda run: run.ended)


def _as_one(attempts: Sequence[Run]) -> Run:
    def largest(name: str) -> Optional[float]:
        return max(filter(None, (getattr(run.usage, name) for run in attempts)), default=None)

    last, peaks = attempts[-1], ("demand_mib", "host_demand_mib", "mapped_mib", "hot_mib")
    shared_s = sum(run.usage.shared_s for run in attempts)
    usage = replace(last.usage, elapsed_s=work_s(pieces_of(attempts)) + shared_s, shared_s=shared_s)
    grants = [run.granted for run in attempts if run.granted]
    gaps = [gap for run in attempts for gap in run.incomplete if gap != RESUMED]
    if any(run.usage.demand_mib is None for run in attempts):
        gaps.append("an attempt was not measured")
    return replace(
        last,
        started=attempts[0].started,
        usage=replace(usage, **{name: largest(name) for name in peaks}),  # type: ignore[arg-type]
        granted=min(grants, key=lambda granted: granted.memory_mib or 0, default=None),
        gaps=tuple(gaps),
        timeline=timeline_of(attempts),
        cpu_profile=tuple(sorted(entry for run in attempts for entry in run.cpu_profile)),
    )


@dataclass(frozen=True)
class Duration:
    """How long one job worked, summed over its attempts."""

    seconds: float
    stopped: bool = False  # it reached its walltime, so it needs longer
    timeline: tuple[tuple[float, int], ...] = ()  # its memory over its work, if all of that was seen


@dataclass(frozen=True)
class Stage:
    """One attempt of a plan in which each attempt reserves only the memory of its own phase."""

    request_s: int
    checkpoint: bool
    share: float  # of the reservation that would cover the whole job


@dataclass(frozen=True)
class WalltimePlan:
    """The walltimes to request for a signature's jobs, one attempt after another. With `stages`, the memory too.

    The last attempt is not listed, since it has the user's own request.
    """

    reruns: Reruns  # the consent for which it was made
    jobs: int
    attempts: tuple[tuple[int, bool], ...]  # each request, and whether it ends in a checkpoint
    stages: tuple[Stage, ...] = ()  # replace `attempts` where it pays to give each attempt its own memory
    cpus: Optional[int] = None  # the stages hold only for a job with this many CPUs


def durations(runs: Iterable[Run]) -> list[Duration]:
    """Return each job's duration, in the order in which the jobs ended. Jobs that may have failed are left out."""
    return list(filter(None, map(_of_job, by_job(runs))))


def _of_job(attempts: Sequence[Run]) -> Optional[Duration]:
    last = attempts[-1]
    if last.ending not in (Ending.COMPLETED, Ending.WALLTIME) or not last.usage.elapsed_s:
        return None
    seconds = work_s(pieces_of(attempts))
    return Duration(seconds, last.ending is Ending.WALLTIME, timeline_of(attempts))


def plan(runs: Sequence[Run]) -> Optional[WalltimePlan]:
    """Return the walltime plan for jobs like the latest run.

    The result is None unless that run allowed reruns and asked for a walltime, and MIN_JOBS jobs have finished.
    """
    latest = runs[-1]
    reruns, most_s = latest.reruns, number(latest.requested.walltime_s) if latest.requested else None
    if reruns is None or most_s is None:
        return None
    mapped_mib = max(run.usage.mapped_mib or 0 for run in runs)
    planned = plan_for(durations(runs), reruns, most_s, mapped_mib)
    return planned and replace(planned, cpus=number(latest.granted.cpus) if planned.stages and latest.granted else None)


def plan_for(jobs: Sequence[Duration], reruns: Reruns, most_s: int, mapped_mib: float = 0) -> Optional[WalltimePlan]:
    """Return the cheapest plan for a job that asks for a walltime of `most_s`, given how long past `jobs` took.

    Returns None if fewer than MIN_JOBS of them finished. If that many also have a timeline of their memory, and it
    pays, the plan has stages, which each reserve their own memory. `mapped_mib`, the memory of mapped files, is added
    to every timeline.
    """
    if sum(not job.stopped for job in jobs) < MIN_JOBS:
        return None
    law = sequences.from_runs(((min(_MARGIN * job.seconds + START_S, most_s), job.stopped) for job in jobs), most_s)
    law, write_s, restart_s = law.coarsened(_POINTS), reruns.checkpoint_s, reruns.restart_s
    costs = sequences.Costs(gamma=SUBMISSION_S, checkpoint_s=lambda _: write_s or 0, restart_s=lambda _: restart_s)
    checkpoints = sequences.WHERE_IT_PAYS if write_s else sequences.NEVER
    steps = sequences.cheapest(law, costs, checkpoints)
    attempts = zip(map(round, sequences.requests_s(steps, costs)), (step.checkpoint for step in steps[:-1]))
    planned = WalltimePlan(reruns, len(jobs), tuple(attempts)[:MAX_ATTEMPTS])
    seen = [job for job in jobs if job.seconds and any(mib for _, mib in job.timeline)]
    if sum(not job.stopped for job in seen) < MIN_JOBS:
        return planned
    # A milestone is the moment of the signal, and the job may go on working until its checkpoint is due.
    lead_s = (write_s or 0) + START_S
    timelines = [(job.seconds, [(time, mib + mapped_mib) for time, mib in job.timeline]) for job in seen]
    envelope, to_beat = blurred(timelines, _MARGIN, lead_s), sequences.expected_cost(steps, law, costs)
    costs = replace(costs, checkpoint_s=lambda _: lead_s)
    return replace(planned, stages=tuple(plan_stages(law, costs, envelope, checkpoints, MAX_ATTEMPTS, to_beat)))


def blurred(runs: Sequence[tuple[float, Timeline]], pace: float, slack_s: float) -> Envelope:
    """Return an envelope that covers these runs even if they are faster or slower by `pace`, and off by `slack_s`."""
    seen = Envelope.of(runs, _MOMENTS)
    times = [time * pace + slack_s for time in seen.times]
    return Envelope(times, [seen.most_mib(a, b * pace + slack_s) for a, b in zip([0, *seen.times], times)])


def plan_stages(
    law: Discrete, costs: Costs, envelope: Envelope, checkpoints: str, most: int, to_beat: float
) -> list[Stage]:
    """Plan at most `most` attempts in whole minutes, to come before the one that has all the time and memory.

    There are none unless they cost notably less than `to_beat`.
    """
    envelope = envelope.until(law.high_s)
    milestones = Discrete.at([*law.times, *envelope.turns_s(_NOTABLE)], law)
    stages, steps, saved_s = list[Stage](), list[Step](), 0.0
    for milestone_s, checkpoint in memory_time.cheapest(milestones, costs, envelope, checkpoints)[:-1]:
        if len(steps) == most or (steps and milestone_s <= steps[-1].milestone_s):
            continue
        extra_s = costs.overhead_s(saved_s, Step(milestone_s, checkpoint))
        request_s = 60 * math.ceil((milestone_s - saved_s + extra_s) / 60)
        # Rounding up must not take the attempt into a larger phase.
        shorter_mib, mib = (
            envelope.most_mib(saved_s, saved_s + max(s - extra_s, 0)) for s in (request_s - 60, request_s)
        )
        if request_s - 60 > extra_s and mib > _NOTABLE * shorter_mib:
            request_s, mib = request_s - 60, shorter_mib
        share = min((_NOTABLE * mib + margin.HEADROOM_MIB) / envelope.peak_mib, 1)
        stages.append(Stage(request_s, checkpoint, math.ceil(100 * share) / 100))
        steps.append(Step(saved_s + request_s - extra_s, checkpoint))
        saved_s = steps[-1].milestone_s if checkpoint else saved_s
    whole = Step(max(law.high_s, saved_s))
    pays = _NOTABLE * memory_time.expected_cost([*steps, whole], law, costs, envelope) < to_beat
    return stages if pays and any(stage.share < 1 for stage in stages) else []
