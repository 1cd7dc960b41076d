"""One job's processes, the sum of what its finished threads used, and how long its threads have waited for a CPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Optional

from jobstarter.kernel.netlink import COUNTERS, HIGH_WATER, NAMES, PID, Record

# A true wait is booked when it ends, so it may have begun before the last reading: by a turn of each other thread.
_LATE_NS, _TURN_NS = 1_000_000_000, 25_000_000
_CPU_DELAY = NAMES.index("cpu_delay")


class Waits:
    """Keeps the run-queue delay of a job's threads, and tells a true wait from a sleep that was booked as one.

    Linux 6.12 now and then adds a whole sleep to a thread's run-queue delay when it wakes. A shell that waited an hour
    for its program would then seem to have been starved for that hour.
    """

    def __init__(self) -> None:
        self.slept_ns = 0  # booked as waits, all told
        self._waited_ns: dict[int, int] = {}
        self._read_at_ns = time.monotonic_ns()

    def note(self, tid: int, waited_ns: int) -> int:
        """Take a thread's delay so far, and return by how much it has truly grown."""
        known = tid in self._waited_ns
        added_ns, self._waited_ns[tid] = max(waited_ns - self._waited_ns.get(tid, 0), 0), waited_ns
        possible_ns = time.monotonic_ns() - self._read_at_ns + _LATE_NS + _TURN_NS * len(self._waited_ns)
        if known and added_ns > possible_ns:
            self.slept_ns += added_ns
            return 0
        return added_ns

    def end_reading(self) -> None:
        """Mark the end of a reading, once every thread that has run since the last one has been noted."""
        self._read_at_ns = time.monotonic_ns()

    def forget(self, tid: int) -> None:
        self._waited_ns.pop(tid, None)


@dataclass(eq=False)
class Counters:
    """A job's processes, and the totals of their taskstats counters."""

    processes: set[int] = field(default_factory=set)
    roots: dict[int, int] = field(default_factory=dict)  # the registered processes, with their start times
    statuses: dict[int, int] = field(default_factory=dict)  # wait statuses of roots
    totals: dict[str, int] = field(default_factory=dict)  # a counter that is not here is unknown
    tasks: Optional[int] = None
    lost_events: bool = False
    # The resident peaks, in KiB, of the tasks that ended since the last sample of memory.
    largest_exit_kib: int = 0
    all_exits_kib: int = 0
    # The latest readings: of each thread that has no exit record yet, and of each process.
    runnable_ns: dict[int, int] = field(default_factory=dict)
    ran_ns: dict[int, int] = field(default_factory=dict)
    cpu_clocks_ns: dict[int, Optional[int]] = field(default_factory=dict)
    waits: Waits = field(default_factory=Waits)
    ran_s: float = 0.0  # on a CPU, by the latest reading of the runnable time

    def add(self, records: Sequence[Record], sign: int = 1) -> None:
        """Add the records' counters to the totals, or with `sign` -1 subtract them."""
        for name, column in zip(NAMES, zip(*records)):
            if name in COUNTERS:
                self.totals[name] = self.totals.get(name, 0) + sign * sum(column)

    def add_exits(self, records: Sequence[Record]) -> None:
        """Add the records of tasks that have exited, and note their number and their memory peaks."""
        self.add(records)
        self.tasks = (self.tasks or 0) + len(records)
        peaks = [record[HIGH_WATER] for record in records]
        self.largest_exit_kib = max(self.largest_exit_kib, *peaks)
        self.all_exits_kib += sum(peaks)
        for record in records:
            self.ran_ns.pop(record[PID], None)
            if self.runnable_ns.pop(record[PID], None) is not None:
                self.waits.note(record[PID], record[_CPU_DELAY])
                self.waits.forget(record[PID])
