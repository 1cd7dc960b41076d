"""Each user's budget for the reading of scripts, which is the one part of a decision that a user can make costly."""

from __future__ import annotations

import time

from esub.signature.effort import MAX_WORDS, Effort

FREE_WORDS = 400  # of each job, whatever its user has sent before
WORDS_A_SECOND, BURST_WORDS = 20_000, 100_000  # beyond those. The first is about a fifth of a core


class ReadingBudget:
    """A user who has spent it gets the policy as before, but a learned value only for short scripts."""

    def __init__(self) -> None:
        self._repaid: dict[int, float] = {}  # when each user's debt will be gone

    def effort_for(self, uid: int) -> Effort:
        """What this user's next job may take."""
        debt = (self._repaid.get(uid, 0.0) - time.monotonic()) * WORDS_A_SECOND
        return Effort(MAX_WORDS if debt < BURST_WORDS else FREE_WORDS)

    def charge(self, uid: int, effort: Effort) -> None:
        if (words := min(effort.spent, effort.limit) - FREE_WORDS) > 0:
            self._repaid[uid] = max(self._repaid.get(uid, 0.0), time.monotonic()) + words / WORDS_A_SECOND
