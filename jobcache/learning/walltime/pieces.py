"""Puts together the attempts in which a job ran under a walltime plan."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Optional

from jobcore.records import CHECKPOINT, RESUMED, Run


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
        pieces.append(Piece(run, min(restart_s, end_s) if work_s(pieces) else 0, end_s))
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
    usage = replace(last.usage, elapsed_s=work_s(pieces_of(attempts)))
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
        steps=any(run.steps for run in attempts) or last.steps,
        cpu_profile=tuple(sorted(entry for run in attempts for entry in run.cpu_profile)),
    )
