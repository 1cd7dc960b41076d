"""Keeps one user's costly scripts, the only costly part of a decision, from harming other users' submissions."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable

from esub.signature.effort import MAX_WORDS, Effort

FREE_WORDS = 400  # of each job, whatever its user has sent before
WORDS_A_SECOND, BURST_WORDS = 20_000, 100_000  # beyond FREE_WORDS; the rate is about a fifth of a core
_EVERY_S = 0.02  # of CPU time, so a service that is stopped or blocked shows none
_MOST = 100  # after which the work counts as hung, even if it still computes


class ReadingBudget:
    """Each user's budget for the reading of scripts. Once it is spent, only short scripts get a learned value."""

    def __init__(self) -> None:
        self._repaid: dict[int, float] = {}  # when each user's debt will be gone

    def effort_for(self, uid: int) -> Effort:
        """Return how much reading this user's next job may take."""
        debt = (self._repaid.get(uid, 0.0) - time.monotonic()) * WORDS_A_SECOND
        return Effort(MAX_WORDS if debt < BURST_WORDS else FREE_WORDS)

    def charge(self, uid: int, effort: Effort) -> None:
        if (words := min(effort.spent, effort.limit) - FREE_WORDS) > 0:
            self._repaid[uid] = max(self._repaid.get(uid, 0.0), time.monotonic()) + words / WORDS_A_SECOND


class WhileComputing:
    """A context in which `show` is called every so often, between two steps of the interpreter."""

    def __init__(self, show: Callable[[], None]) -> None:
        self._show, self._left, self._interval_s = show, 0, 0.0

    def enable(self) -> None:
        """Install the timer's handler. This does nothing outside the main thread, which alone gets signals."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGPROF, self._tick)
            signal.siginterrupt(signal.SIGPROF, False)
            self._interval_s = _EVERY_S

    def __enter__(self) -> None:
        self._left = _MOST
        signal.setitimer(signal.ITIMER_PROF, self._interval_s, self._interval_s)

    def __exit__(self, *_: object) -> None:
        self._left = 0
        signal.setitimer(signal.ITIMER_PROF, 0)

    def _tick(self, *_: object) -> None:
        left, self._left = self._left, 0  # so that no second signal breaks into `show`
        if left:
            self._show()
            self._left = left - 1
