"""Plays past jobs in the order of the clock, so that each is decided on with only the runs that had ended by then."""

from __future__ import annotations

import abc
import heapq
import itertools
import math
from collections.abc import Callable, Iterable

from jobfit.plan.replay.deciding import Row
from jobfit.plan.replay.learning import Learning


class Playback(abc.ABC):
    """The event loop of `replay`, which starts jobs as logged, and of `simulate --apply-policy`, which has nodes."""

    def __init__(self) -> None:
        self.learning = Learning()
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def play(self, arrivals: Iterable[tuple[float, int, Row]]) -> None:
        """Play jobs until all have ended. Each arrival is a time, a job's number and its row, in the order of time.

        At each instant the events come first, then the arrivals, and then the starts.
        """
        coming = iter(arrivals)
        arrival = next(coming, None)
        while arrival or self._events:
            if arrival and arrival[0] < self._next_event():
                now, job, row = arrival
                self.learning.advance(now)
                self.submit(job, row, now)
                arrival = next(coming, None)
            else:
                now, _, _, action = heapq.heappop(self._events)
                self.learning.advance(now)
                action()
            if now < min(self._next_event(), arrival[0] if arrival else math.inf):
                self.start_waiting(now)
        self.learning.advance(math.inf)

    def at(self, time: float, action: Callable[[], None], rank: int = 0) -> None:
        """Have `action` called at this time. Events of one time go by `rank`, and then in the order of these calls."""
        heapq.heappush(self._events, (time, rank, next(self._order), action))

    def _next_event(self) -> float:
        return self._events[0][0] if self._events else math.inf

    @abc.abstractmethod
    def submit(self, job: int, row: Row, now: float) -> None:
        """Decide on a job that has arrived."""

    @abc.abstractmethod
    def start_waiting(self, now: float) -> None:
        """Start the waiting jobs that can start now."""
