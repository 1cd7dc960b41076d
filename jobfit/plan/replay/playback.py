"""The event loop of `replay`, which starts jobs as logged, and of `simulate --apply-policy`, which has nodes."""

from __future__ import annotations

import abc
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Optional

from jobfit.plan.replay.deciding import Decider
from jobfit.plan.replay.learning import Learning
from jobfit.plan.replay.rows import Row, Rows


class Playback(abc.ABC):
    """Plays jobs in the order of time, and learns from each as it ends."""

    def __init__(self, rows: Rows, *, swaps: Optional[bool]) -> None:
        """`rows` has made the rows of all the jobs. `swaps` is whether the nodes have swap, if that is known."""
        self.learning = Learning(with_priors=rows.uses_prior, with_families=rows.uses_families)
        self.decider = Decider(rows, self.learning, swaps=swaps)
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def play(self, arrivals: Iterable[tuple[float, int, Row]]) -> None:
        """Play jobs until all have ended. Each arrival is a time, a job's number and its row, in the order of time.

        At each instant the events come first, then the arrivals, and then the starts.
        """
        now = None
        for time, job, row in arrivals:
            if time != now or self._events:
                self._play_until(now, time)
                now = time
            self.learning.advance(time)
            self.submit(job, row, time)
        self._play_until(now, math.inf)
        self.learning.advance(math.inf)

    def _play_until(self, now: Optional[float], end: float) -> None:
        """Finish the instant `now`, and play the events up to and at `end`, but not the starts at `end`."""
        events = self._events
        while True:
            if now is not None and now < end and not (events and events[0][0] <= now):
                self.start_waiting(now)
            if not events or events[0][0] > end:
                return
            now, _, _, action = heapq.heappop(events)
            self.learning.advance(now)
            action()

    def at(self, time: float, action: Callable[[], None], rank: int = 0) -> None:
        """Have `action` called at this time. Events of one time go by `rank`, and then in the order of these calls."""
        heapq.heappush(self._events, (time, rank, next(self._order), action))

    @abc.abstractmethod
    def submit(self, job: int, row: Row, now: float) -> None:
        """Decide on a job that has arrived."""

    @abc.abstractmethod
    def start_waiting(self, now: float) -> None:
        """Start the waiting jobs that can start now."""
