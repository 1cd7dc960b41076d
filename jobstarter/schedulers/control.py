"""The interface through which a node asks its scheduler to add time to a job, requeue it, or close the node."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Optional

from jobcore.findings import Finding
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation

CLOSED_S = 120  # how long a node stays closed unless that is renewed


@dataclass(frozen=True)
class NodeFacts:
    """What the scheduler says of this node, with None for what it does not tell."""

    cpus: Optional[int] = None  # that it may give to jobs
    reserved_mib: Optional[int] = None  # for all its jobs here, also those that have started no process yet
    maintenance: Optional[float] = None  # the time at which the next one begins
    no_credit: Optional[str] = None  # why this node cannot add time to a job


class NodeControl:
    """Acts through a scheduler's commands. Every method may block, and none raises.

    This base class is for a scheduler that offers none of it.
    """

    def __init__(self, site: Site, places: Places, node: str) -> None:
        """`node` is the scheduler's name for this host, or empty if no job has told it."""
        self._site, self._places, self._node = site, places, node

    def ask(self) -> Optional[NodeFacts]:
        """Return the facts about this node, or None if the scheduler does not answer."""
        return NodeFacts(no_credit="its scheduler cannot add time to a job")

    def add_time(self, allocation: Allocation, minutes: int) -> bool:
        """Add to a running job's time limit, and return whether that worked. It does for a job that has no limit."""
        return False

    def uncut_time(self, allocation: Allocation) -> bool:
        """Give a job its walltime back if the scheduler cut that to jobfit's estimate, and return whether it did."""
        return False

    def send_back(self, allocation: Allocation, credited_minutes: int) -> bool:
        """Requeue a running job with its own memory, CPUs and time limit, and return whether it was requeued.

        A crash at any point must leave the job able to run.
        """
        return False

    def close(self) -> bool:
        """Keep new jobs off this node for CLOSED_S from now, and return whether that worked."""
        return False

    def reopen(self) -> None:
        """Undo `close`, and nothing that an admin has done."""

    def check(self) -> Iterator[Finding]:
        """Try each right that the other methods need, for `doctor`. It harms no job."""
        return iter(())
