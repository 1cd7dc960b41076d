"""Tells how long a job's threads have truly waited for a CPU."""

from __future__ import annotations

import time

from jobstarter.kernel import procfs

# A true wait is booked when it ends, so it may have begun before the last reading: by a turn of each other thread.
_LATE_NS, _TURN_NS = 1_000_000_000, 25_000_000
_CONTENDED_NS = 100_000_000  # a thread that has waited so long since the last reading is watched until it runs again


class Waits:
    """Keeps the run-queue delay of a job's threads, and tells a true wait from a sleep that was booked as one.

    Linux 6.12 now and then adds a whole sleep to a thread's run-queue delay when it wakes. A shell that waited an hour
    for its program would then seem to have been starved for that hour.

    A thread on a borrowed CPU can truly wait for many readings. It is told from a sleeper by its state.
    """

    def __init__(self) -> None:
        self.slept_ns = 0  # booked as waits, all told
        self.unbooked_ns = 0  # of the waits that still went on at the last reading
        self._times_ns: dict[int, tuple[int, int]] = {}  # for which each thread has run, and has waited
        self._queued_at_ns: dict[int, int] = {}  # since when each watched thread has not run
        self._read_at_ns = time.monotonic_ns()

    def note(self, tid: int, ran_ns: int, waited_ns: int) -> int:
        """Take a thread's times so far, and return by how much its delay has truly grown."""
        before, now_ns = self._times_ns.get(tid), time.monotonic_ns()
        if before == (ran_ns, waited_ns):
            return 0
        self._times_ns[tid] = ran_ns, waited_ns
        added_ns = max(waited_ns - (before[1] if before else 0), 0)
        since_ns = self._queued_at_ns.pop(tid, self._read_at_ns)
        if added_ns > _CONTENDED_NS:
            self._queued_at_ns[tid] = now_ns
        if before and added_ns > now_ns - since_ns + _LATE_NS + _TURN_NS * len(self._times_ns):
            self.slept_ns += added_ns
            return 0
        return added_ns

    def end_reading(self) -> None:
        """Mark the end of a reading, once every thread that has run since the last one has been noted."""
        last_ns, self._read_at_ns, self.unbooked_ns = self._read_at_ns, time.monotonic_ns(), 0
        for tid, since_ns in list(self._queued_at_ns.items()):
            if since_ns > last_ns:
                continue
            if procfs.is_runnable(tid):
                self.unbooked_ns += self._read_at_ns - since_ns
            else:
                del self._queued_at_ns[tid]

    def forget(self, tid: int) -> None:
        self._times_ns.pop(tid, None)
        self._queued_at_ns.pop(tid, None)
