"""What a scheduler itself says of a job: how each attempt stands, and what was set aside for it. `why` shows this."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from typing import Optional

from jobcore.resources import Resources

TIMEOUT_S = 20.0
SIGNALLED = 128  # a shell adds this to a signal's number to make an exit code
JOB_ID = re.compile(r"[1-9]\d{0,11}(_\d{1,12}|\[\d{1,12}\])?", re.A)


class State(enum.Enum):
    """How an attempt stands, in words that the schedulers share."""

    WAITING = "waiting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    REQUEUED = "requeued"
    INTERRUPTED = "interrupted"  # by a failed node, or by preemption
    UNKNOWN = "unknown"

    @property
    def is_over(self) -> bool:
        return self not in (State.WAITING, State.RUNNING, State.SUSPENDED, State.UNKNOWN)


@dataclass(frozen=True)
class Attempt:
    """One stay of a job or array element in the queue, and on its nodes. A requeue starts another."""

    scheduler: str
    job_id: str  # as the scheduler lists it
    uid: int
    state: State
    word: str  # the scheduler's own word for the state
    held: Resources  # the last reservation, or the request of a waiting job; UNKNOWN for what is not shown
    submitted: float
    started: Optional[float] = None
    ended: Optional[float] = None
    decision_id: Optional[str] = None
    own_id: Optional[str] = None  # of an array element that has a number of its own
    queue: Optional[str] = None
    exit_code: Optional[int] = None  # as a shell gives it
    cancelled_by: Optional[str] = None
    waits_for: Optional[str] = None

    @property
    def array_id(self) -> str:
        """Return the id of the job's whole array, or its own if it is in none."""
        return array_id(self.job_id)


def array_id(job_id: str) -> str:
    """Return a job id without its array index."""
    return job_id.partition("_")[0].partition("[")[0]
