"""Tells thrashing from the stalls that any overcommitted node has.

Jobs also stall while their cold pages go out, and while the few hot ones that went with them come back. That ends
by itself. It is thrashing once they have read back a good part of all that does not fit, and still stall.
Known hot sets change that amount: none is needed if they do not fit together, and more if they do.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Collection
from typing import Optional

from jobstarter.job import Job
from jobstarter.measure.tracking import Activity, Tracker

STALLED = 0.4  # the share of their time that jobs wait for memory on a node that thrashes
READ_BACK = 0.5  # of what does not fit
READ_BACK_IF_COLD = 2.0
SHORTEST_S = 1.0
LONGEST_S = 60.0  # of stalls, after which it is thrashing however little has been read back
_IDLE = 0.02


class Episode:
    """A time in which a node's jobs hold more than fits."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._seen: dict[Job, Activity] = {}
        self._seen_at = self._stalled_since = self.last_stall = 0.0
        self._read_back = 0

    def thrashes(self, running: Collection[Job], need: int, room: int) -> bool:
        """Take a reading, and return whether the jobs thrash. They hold `need` bytes, and `room` bytes fit."""
        now = time.monotonic()
        # A job under a resident cap waits for its pages whatever its neighbours do.
        seen = {job: activity for job in running if not job.capped and (activity := self._activity(job))}
        shares, read_back = [], 0
        for job in seen.keys() & self._seen.keys():
            new, old, span_s = seen[job], self._seen[job], now - self._seen_at
            stalled, working = (new.stalled_s - old.stalled_s) / span_s, (new.cpu_s - old.cpu_s) / span_s
            read_back += new.swapin_bytes - old.swapin_bytes
            if stalled + working > _IDLE:
                shares.append(min(stalled / job.allocation.cpus, 1.0))
        self._seen, self._seen_at = seen, now
        if not shares or statistics.fmean(shares) < STALLED:
            return False
        if now - self.last_stall > 2 * SHORTEST_S:
            self._stalled_since, self._read_back = now, 0
        self.last_stall = now
        self._read_back += read_back
        stalled_s = now - self._stalled_since
        return stalled_s >= LONGEST_S or (stalled_s >= SHORTEST_S and self._read_back >= _enough(running, need, room))

    def _activity(self, job: Job) -> Optional[Activity]:
        activity = self._tracker.activity(job.counters)
        if activity is None and job.cgroup and "memory" in (pressure := job.cgroup.pressure_s()):
            return Activity(pressure["memory"] * job.allocation.cpus, pressure["cpu"], 0)
        return activity


def _enough(running: Collection[Job], need: int, room: int) -> float:
    """Return the bytes that jobs have to read back from swap before their stalls count as thrashing."""
    hot = [job.hot.hot() or job.earlier_hot for job in running]
    if sum(hot) > room:
        return 0
    return (READ_BACK_IF_COLD if all(hot) else READ_BACK) * (need - room)
