"""Pairs what the scheduler says of each of a job's attempts with what the sidecar measured."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from esub.scheduler.attempts import Attempt, State
from jobcache.shared_fs import live
from jobcache.shared_fs.following import Followed
from jobcache.shared_fs.ledger import Amendment
from jobcore.records import DecisionRecord, Ending, Run

CANCELLED, SENT_BACK = "cancelled", "sent_back"
_CLOCKS_DIFFER_S = 2
_ENDINGS = {
    State.COMPLETED: Ending.COMPLETED.value,
    State.FAILED: Ending.FAILED.value,
    State.TIMED_OUT: Ending.WALLTIME.value,
    State.OUT_OF_MEMORY: Ending.SCHEDULER_LIMIT.value,
    State.CANCELLED: CANCELLED,
}


@dataclass(frozen=True)
class JobAttempt:
    """One attempt of a job or array element, as the scheduler `told` of it and as its `run`. Either may be missing."""

    told: Optional[Attempt] = None
    run: Optional[Run] = None

    @property
    def job_id(self) -> Optional[str]:
        """The id under which the scheduler lists the job."""
        if self.told:
            return self.told.job_id
        return self.run.listed_id if self.run else None

    @property
    def started(self) -> Optional[float]:
        witness = self.run or self.told
        return witness.started if witness else None

    @property
    def ended(self) -> Optional[float]:
        witness = self.run or self.told
        return witness.ended if witness else None

    @property
    def ending(self) -> Optional[str]:
        """An `Ending`'s value, CANCELLED or SENT_BACK: the scheduler's, unless the sidecar knows a more exact cause."""
        told = _ENDINGS.get(self.told.state) if self.told else None
        if self.run is None:
            return told
        if self.run.was_sent_back and told in (None, Ending.FAILED.value):  # or else it ended before it was requeued
            return SENT_BACK
        seen = self.run.ending
        if told is None or (seen.for_memory and told != Ending.COMPLETED.value):
            return seen.value
        is_a_kind_of_failure = told == Ending.FAILED.value and seen in (Ending.SIGNALLED, Ending.WALLTIME)
        return seen.value if is_a_kind_of_failure else told


@dataclass(frozen=True)
class JobRecord:
    """All that is known of one job. `amendments` and `followed` are the changes to its `latest` attempt."""

    decision: Optional[DecisionRecord]
    latest: JobAttempt
    others: Sequence[JobAttempt] = ()  # its earlier attempts, and other elements of its array
    amendments: Sequence[Amendment] = ()
    followed: Sequence[Followed] = ()
    notes: Sequence[str] = ()
    now: Optional[live.Job] = None  # its node's latest report, while it runs
    curves: Optional[live.Curves] = None
    idle_notes: Sequence[live.IdleNote] = ()

    @property
    def uid(self) -> Optional[int]:
        """The job's owner."""
        witness = self.latest.told or self.latest.run or self.decision or self.now
        return witness.uid if witness else None

    @property
    def own_attempts(self) -> list[JobAttempt]:
        """The latest attempt and the earlier ones of the same job or array element."""
        return [self.latest, *(other for other in self.others if other.job_id == self.latest.job_id)]

    @property
    def sent_back(self) -> Optional[Run]:
        """The run in which its node sent it back, if there is one."""
        return next((attempt.run for attempt in self.own_attempts if attempt.ending == SENT_BACK), None)


def attempts_of(told: Sequence[Attempt], runs: Sequence[Run]) -> list[JobAttempt]:
    """Pair each attempt with its run. Those that run come first, then those that wait, then the latest to end."""
    attempts: dict[str, list[Attempt]] = collections.defaultdict(list)
    for attempt in told:
        attempts[attempt.job_id].append(attempt)
    measured: dict[str, list[Run]] = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started):
        measured[run.listed_id].append(run)
    paired = [each for job_id in {**attempts, **measured} for each in _paired(attempts[job_id], measured[job_id])]
    return sorted(paired, key=_recency, reverse=True)


def _recency(attempt: JobAttempt) -> tuple[bool, float]:
    if attempt.told and not attempt.told.state.is_over:
        return True, attempt.started or 0.0
    return False, attempt.ended or 0.0


def _paired(attempts: Sequence[Attempt], runs: Sequence[Run]) -> list[JobAttempt]:
    """Pair the attempts and the runs of one job id.

    If their numbers agree they are paired in order, since a node's clock may be wrong. Otherwise their times decide.
    """
    over = [attempt for attempt in attempts if attempt.started and attempt.state.is_over]
    rest = [JobAttempt(attempt) for attempt in attempts if attempt not in over]
    if len(over) == len(runs):
        return [*map(JobAttempt, over, runs), *rest]
    found: dict[Attempt, Run] = {}
    for run in runs:
        middle = (run.started + run.ended) / 2
        nearest = min(attempts, key=lambda attempt: _distance_s(attempt, middle), default=None)
        if nearest is None or nearest in found or _distance_s(nearest, middle) > _CLOCKS_DIFFER_S:
            rest.append(JobAttempt(run=run))
        else:
            found[nearest] = run  # dropped below if the attempt goes on, since the run is then only a part of it
    return [*(JobAttempt(attempt, found.get(attempt)) for attempt in over), *rest]


def _distance_s(attempt: Attempt, at: float) -> float:
    if attempt.started is None:
        return math.inf
    return max(attempt.started - at, at - (attempt.ended or math.inf), 0)
