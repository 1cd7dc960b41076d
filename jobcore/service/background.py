"""Work that may block, such as anything on the shared filesystem, kept out of the socket loops."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Optional, TypeVar

T = TypeVar("T")
HUNG_S = 60.0
log = logging.getLogger(__name__)
_running: set[PeriodicTask] = set()


def troubles() -> list[str]:
    """Return a sentence for each periodic task of this process that failed the last time, or that hangs."""
    return sorted(filter(None, [task.trouble for task in _running.copy()]))


class PeriodicTask:
    """Runs a function in its own thread, every so often and when asked. A lasting failure is logged once."""

    def __init__(self, name: str, function: Callable[[], object], interval_s: float) -> None:
        self._name, self._function, self._interval_s = name, function, interval_s
        self._due = threading.Event()
        self._last_round = False
        self._complaint: Optional[str] = None
        self._began: Optional[float] = None  # the round that is under way
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def trouble(self) -> Optional[str]:
        began = self._began
        if began is not None and time.monotonic() - began > HUNG_S:
            return f"cannot {self._name}: no answer for {time.monotonic() - began:.0f} s"
        return self._complaint

    def hurry(self) -> None:
        """Run the function now, without waiting for the interval to end."""
        self._due.set()

    def finish(self, wait_s: float) -> None:
        """Run the function once more and stop. Wait at most `wait_s` for that."""
        self._last_round = True
        self._due.set()
        self._thread.join(wait_s)
        _running.discard(self)

    def _run(self) -> None:
        while True:
            self._due.clear()
            last, self._began = self._last_round, time.monotonic()
            try:
                self._function()
                self._complaint = None
            except Exception as error:  # noqa: BLE001 - the service goes on without it
                complaint = f"cannot {self._name}: {error}"
                if complaint != self._complaint:
                    log.error("%s", complaint)
                self._complaint = complaint
            self._began = None
            if last:
                return
            self._due.wait(self._interval_s)


class BackgroundCalls:
    """Runs a function once in a thread of its own, and hands its result to the loop."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self._call_soon = call_soon

    def run(self, function: Callable[[], T], then: Callable[[T], None]) -> None:
        """Start `function` in a thread, and call `then` in the loop with its result, unless it raises."""

        def work() -> None:
            result = function()
            self._call_soon(lambda: then(result))

        threading.Thread(target=work, daemon=True).start()
