"""How a scheduler holds a job to its reservation, which bounds how far a decision may lower that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.r_predict import Estimate, Knowledge
from jobcore.records import Kept
from jobcore.site.model import Site
from jobcore.tag import Keeping


@dataclass(frozen=True)
class Floor:
    """The lowest reservation under which a job keeps its ceiling."""

    mib: int
    reason: str
    kind: Kept = Kept.OTHER  # what to report of a job that it keeps at its request


@dataclass(frozen=True)
class Allowance:
    """What the scheduler's cgroup limits allow a job, as shares of its request, and how the sidecar keeps that."""

    limit_pct: int
    swap_pct: int
    keeping: Keeping
    v2_swap_pct: int = 0  # see OwnMemory


class MemoryLimits:
    """A scheduler's memory limits. This base class is for one that does not hold a job to its reservation."""

    def allowance(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[Allowance]:
        """Return what the limits allow this kind of job, or None where the scheduler is not known to limit it."""
        return None

    def floor(
        self,
        site: Site,
        knowledge: Optional[Knowledge],
        estimates: Mapping[str, Optional[Estimate]],
        own_mib: int,
        *,
        starts_steps: bool,
    ) -> Optional[Floor]:
        """Return the lowest reservation that is safe for the job, or None if any will do.

        `estimates` are by server type, and `own_mib` is what the job asks for.
        """
        return None

    def why_no_swap(self, site: Site, knowledge: Optional[Knowledge]) -> Optional[str]:
        """Return why a job could not swap out what lies above its reservation, or None if it could."""
        return None

    def kill_wait_s(self, site: Site) -> Optional[int]:
        """Return the time between the scheduler's signals when it ends a job, where the site has set one."""
        return None
