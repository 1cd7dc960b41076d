"""Measures how long a job had each number of busy or waiting CPUs, as a histogram of at most 41 bins.

It is built from readings of the job's runnable time, which its threads have spent on a CPU or waiting for one.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Optional

from jobstarter.kernel import procfs
from jobstarter.measure.counters import Counters
from jobstarter.measure.ownership import Ownership
from jobstarter.measure.waits import Waits

# The kernel books a wait only when it ends, and running time at each tick, so a shorter interval is mostly noise.
SHORTEST_INTERVAL_S = 0.25
_BINS_UP_TO_ONE, _BINS_TO_DOUBLE, _TOP_LEVEL = 8, 4, 256


def _bin(level: float) -> int:
    """Return a level's bin. 1, 2, 4 and so on lie in the middle of one, so noise around a steady load cancels out."""
    if level <= 1:
        return round(level * _BINS_UP_TO_ONE)
    return _BINS_UP_TO_ONE + round(math.log2(min(level, _TOP_LEVEL)) * _BINS_TO_DOUBLE)


class CpuProfile:
    """A job's histogram of busy or waiting CPUs, built from readings of its runnable time."""

    def __init__(self, entries: Iterable[tuple[float, float]] = ()) -> None:
        self.next_reading = 0.0
        self._bins: dict[int, tuple[float, float]] = {}  # seconds, and runnable seconds
        self._last: Optional[tuple[float, float]] = None  # the latest reading
        self._open_s = self._open_runnable_s = 0.0  # the latest interval, which a short one after it still joins
        for level, seconds in entries:
            _count(self._bins, seconds, level * seconds)

    def add(self, at_s: float, runnable_s: float) -> None:
        """Add a reading. The first only marks where the profile starts."""
        last, self._last = self._last, (at_s, runnable_s)
        if last is None:
            return
        seconds, used_s = max(at_s - last[0], 0.0), max(runnable_s - last[1], 0.0)
        still_idle = not (used_s or self._open_runnable_s)
        if still_idle or min(seconds, self._open_s) < SHORTEST_INTERVAL_S / 2:
            self._open_s += seconds
            self._open_runnable_s += used_s
        else:
            _count(self._bins, self._open_s, self._open_runnable_s)
            self._open_s, self._open_runnable_s = seconds, used_s

    def entries(self) -> tuple[tuple[float, float], ...]:
        """Return each bin's mean level and its seconds, by rising level."""
        bins = dict(self._bins)
        _count(bins, self._open_s, self._open_runnable_s)
        return tuple((round(used_s / seconds, 3), round(seconds, 3)) for _, (seconds, used_s) in sorted(bins.items()))


def _count(bins: dict[int, tuple[float, float]], seconds: float, runnable_s: float) -> None:
    if seconds >= 0.001:
        index = _bin(runnable_s / seconds)
        before = bins.get(index, (0.0, 0.0))
        bins[index] = before[0] + seconds, before[1] + runnable_s


def runnable_with_exit_records(counters: Counters, ownership: Ownership) -> float:
    """Return the job's runnable seconds. A thread counts as last read until its exit record is in."""
    clocks = {pid: procfs.cpu_clock_ns(pid) for pid in counters.processes}
    if clocks != counters.cpu_clocks_ns:
        for pid, clock in clocks.items():
            for tid in procfs.threads(pid) if clock != counters.cpu_clocks_ns.get(pid) else ():
                unreported = ownership.has_task(tid) or (tid == pid and _was_replaced_by_exec(pid))
                if unreported and (times := procfs.schedstat(pid, tid)):
                    counters.runnable_ns[tid], counters.ran_ns[tid] = sum(times), times[0]
                    counters.waits.note(tid, *times)
        counters.cpu_clocks_ns = clocks
    counters.waits.end_reading()
    counters.ran_s = (counters.totals.get("virtual", 0) + sum(counters.ran_ns.values())) / 1e9
    ended_ns = counters.totals.get("virtual", 0) + counters.totals.get("cpu_delay", 0)
    waits = counters.waits
    return (ended_ns + sum(counters.runnable_ns.values()) + waits.unbooked_ns - waits.slept_ns) / 1e9


def _was_replaced_by_exec(pid: int) -> bool:
    """Return whether another thread has called exec, and taken the id of the main thread that exited."""
    status = procfs.stat(pid)
    return status is not None and status.state not in "ZX"


class PolledRunnable:
    """Reads a job's runnable time from /proc alone.

    What a thread ran between the last reading and its end shows in the CPU time of its process, or of the parent that
    waited for it. What it waited is lost, so that is taken to be in the same ratio as for the threads that were seen.
    """

    def __init__(self) -> None:
        self.ran_s = self._total_s = self._cpu_s = self._unseen_s = 0.0
        self._clocks_ns: dict[int, Optional[int]] = {}
        self._threads: dict[int, tuple[int, int]] = {}
        self._waits = Waits()

    def read(self, pids: Collection[int]) -> Optional[float]:
        """Return the runnable seconds so far, or None if the job has no process left to read."""
        clocks = {pid: procfs.cpu_clock_ns(pid) for pid in pids}
        if clocks and clocks == self._clocks_ns:
            self._waits.end_reading()
            return self._total_s + self._waits.unbooked_ns / 1e9
        cpu_s = _cpu_s(pids)
        threads = {tid: times for pid in pids for tid in procfs.threads(pid) if (times := procfs.schedstat(pid, tid))}
        if cpu_s is None or not threads:
            return None
        ran_s = sum(max(ran - self._threads.get(tid, (0, 0))[0], 0) for tid, (ran, _) in threads.items()) / 1e9
        waited_s = sum(self._waits.note(tid, *times) for tid, times in threads.items()) / 1e9
        self._waits.end_reading()
        for tid in self._threads.keys() - threads.keys():
            self._waits.forget(tid)
        # CPU time comes in ticks, so a small shortfall is carried over. A large one is an orphan that has ended.
        self._unseen_s = max(self._unseen_s + cpu_s - self._cpu_s - ran_s, -2 * len(pids) / procfs.TICKS)
        if self._unseen_s > 0:
            self._total_s += self._unseen_s * min(1 + waited_s / ran_s if ran_s else 1, len(threads))
            self.ran_s += self._unseen_s
            self._unseen_s = 0.0
        self.ran_s += ran_s
        self._total_s += ran_s + waited_s
        self._clocks_ns, self._cpu_s, self._threads = clocks, cpu_s, threads
        return self._total_s + self._waits.unbooked_ns / 1e9


def _cpu_s(pids: Collection[int]) -> Optional[float]:
    """Return the CPU time of these processes and of the children that they have waited for."""
    while pids:
        cpu_s = sum(status.cpu_s for status in map(procfs.stat, pids) if status)
        # One that was waited for meanwhile has been counted twice, or not at all.
        present = [pid for pid in pids if procfs.cpu_clock_ns(pid) is not None]
        if len(present) == len(pids):
            return cpu_s
        pids = present
    return None
