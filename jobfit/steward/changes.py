"""The values that pass from the steward's planners to `apply`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Optional, Union

from esub.scheduler.queue import STAYS, Placing, Queued
from jobcache.shared_fs.following import Followed
from jobcache.shared_fs.ledger import Ledger, OptOut
from jobcore.resources import MemoryBasis, Resources


class Requeue(NamedTuple):
    """The call that puts a job that has ended back in the queue, held."""

    job: Queued


class Update(NamedTuple):
    """The call that gives a job, or several elements of an array, other resources or another place."""

    job: Queued
    memory_basis: MemoryBasis
    old: Resources
    new: Resources
    place: Placing = STAYS


class Release(NamedTuple):
    """The call that lets a requeued job start."""

    job: Queued


class Closed(NamedTuple):
    """Marks the record of a running job's reservations as final. Writing it moves the record to the ended ones."""

    record: Followed


Call = Union[Requeue, Update, Release]
Record = Union[Ledger, OptOut, Followed, Closed]
Urgency = tuple[bool, int]  # raising comes first, and then what frees most


@dataclass(frozen=True)
class JobChange:
    """Some calls to the scheduler, with the record to write before them and the one to write once all have worked.

    A change with no calls only corrects the record.
    """

    decision_id: str
    result: Record
    intent: Optional[Record] = None
    calls: tuple[Call, ...] = ()
    reason: str = ""  # for the log


class Task(NamedTuple):
    """Work on one job that counts against the steward's limit on updates.

    The list of all jobs is out of date when the task's turn comes, so `plan` looks at the job again. Its argument is
    how many updates it may make.
    """

    job_id: str
    urgency: Urgency
    plan: Callable[[int], list[JobChange]]
    while_off: bool = False
