"""One job's processes, and the sum of what its threads have used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Optional

from jobstarter.kernel.netlink import COUNTERS, HIGH_WATER, NAMES, PID, Record
from jobstarter.measure.waits import Waits

_CPU_DELAY = NAMES.index("cpu_delay")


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
                self.waits.note(record[PID], 0, record[_CPU_DELAY])
                self.waits.forget(record[PID])
