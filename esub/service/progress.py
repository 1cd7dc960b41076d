"""Shows progress to the hooks that wait while one costly request is being worked on."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable

_EVERY_S = 0.02  # of CPU time, so a service that is stopped or blocked shows none
_MOST = 100  # after which the work counts as hung, even if it still computes


class WhileComputing:
    """A context in which `show` is called every so often, between two steps of the interpreter."""

    def __init__(self, show: Callable[[], None]) -> None:
        self._show, self._left, self._interval_s = show, 0, 0.0

    def enable(self) -> None:
        """Call it from the loop's thread. Only the main thread gets signals, so in another this does nothing."""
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
