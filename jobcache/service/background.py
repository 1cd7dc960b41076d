"""Work that may block, such as anything on the shared filesystem, kept out of the socket loops."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)


class PeriodicTask:
    """Runs a function in its own thread, every so often and when asked. A lasting failure is logged once."""

    def __init__(self, name: str, function: Callable[[], object], interval_s: float) -> None:
        self._name, self._function, self._interval_s = name, function, interval_s
        self._due = threading.Event()
        self._last_round = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """Run it now, without waiting for the interval to end."""
        self._due.set()

    def finish(self, wait_s: float) -> None:
        """Run it once more and stop, unless it hangs."""
        self._last_round = True
        self._due.set()
        self._thread.join(wait_s)

    def _run(self) -> None:
        complaint = ""
        while True:
            self._due.clear()
            last = self._last_round
            try:
                self._function()
                complaint = ""
            except Exception as error:  # noqa: BLE001 - the service goes on without it
                if repr(error) != complaint:
                    log.error("cannot %s: %s", self._name, error)
                complaint = repr(error)
            if last:
                return
            self._due.wait(self._interval_s)


class BackgroundCalls:
    """Runs a function once in a thread of its own, and hands its result to the loop."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self._call_soon = call_soon

    def run(self, function: Callable[[], T], then: Callable[[T], None]) -> None:
        """`then` is called in the loop, with the function's result."""

        def work() -> None:
            result = function()
            self._call_soon(lambda: then(result))

        threading.Thread(target=work, daemon=True).start()


# Released names.
Chore = PeriodicTask
Errands = BackgroundCalls
