"""Measures demand: anonymous, shared and swapped-out memory, each page once, without page cache.

A GPU job's pinned and managed host memory counts too.

Samples miss short spikes. The kernel keeps two high-water marks that do not, but each holds more than demand: a
cgroup's peak has page cache in it, and a process's has mapped files and the pages that it shares. A spike counts
only as far as both allow.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Optional

from jobcore.units import KIB, MIB
from jobstarter.cgroups.interface import Cgroup, Memory
from jobstarter.kernel import procfs
from jobstarter.kernel.procfs import ProcessMemory
from jobstarter.measure.counters import Counters

_NOISE = 2 * MIB
_NOTABLE_MAPPING = 32 * MIB
_WALK_SHARE = 0.02  # of the time, at most, goes to walking page tables for the share of each process
MAX_STEPS = 48
_NOTABLE = 0.03


class Meter:
    """Samples a job's demand and keeps its peak. All sizes are in bytes."""

    def __init__(self, peak: Optional[int] = None) -> None:
        self.peak = peak
        self.resident = self.swapped = 0
        self._driver = self._most_driver = 0  # the pinned and managed memory of a GPU's driver
        self._fingerprint = b""
        self._cpu_clocks_ns: list[Optional[int]] = []
        self._last: Optional[Memory] = None
        self._mapped_files = 0  # the most that one process has been seen to map
        self._largest_exit = 0  # the highest resident size, mapped files included, of a process that has ended
        self._next_walk = 0.0

    @property
    def mapped(self) -> Optional[int]:
        """The most file pages that one process had mapped and in memory. None if no more than a program's own code."""
        most = max(self._mapped_files - self._most_driver, self._largest_exit - (self.peak or 0))
        return most if most >= _NOTABLE_MAPPING else None

    @property
    def current(self) -> int:
        """The demand at the latest sample."""
        return self.resident + self.swapped + self._driver

    @property
    def kernel(self) -> int:
        """What the kernel held for the job and could not reclaim at the latest sample, where its cgroup tells."""
        return max(self._last.kernel if self._last else 0, self._driver)  # some drivers' pages are in both

    @property
    def shared(self) -> Optional[int]:
        """Its files in tmpfs and its shared memory at the latest sample, or None if it has no cgroup."""
        return self._last.shared if self._last else None

    @property
    def cache(self) -> int:
        """What else its cgroup held at the latest sample, which the kernel can drop."""
        return self._last.other - self._last.kernel if self._last else 0

    @property
    def total(self) -> int:
        """All that the job kept from others at the latest sample."""
        return self.resident + self.swapped + self.kernel

    @property
    def charged_pool(self) -> Optional[int]:
        """The bytes that the job's pages took in zswap at the latest sample, where its cgroup counts them."""
        return self._last.pool if self._last else None

    def sample(self, counters: Counters, cgroup: Optional[Cgroup], *, thorough: bool = False) -> Optional[int]:
        """Take a sample, and return the highest demand since the last one, or None if nothing has changed.

        `thorough` reads the figures even if they seem unchanged.
        """
        if cgroup:
            fingerprint = cgroup.fingerprint()
        elif self._has_run(counters) or not self._fingerprint:
            fingerprint = b"".join([procfs.read(f"/proc/{pid}/statm") for pid in counters.processes])
        else:
            fingerprint = self._fingerprint
        if fingerprint == self._fingerprint and not (thorough or counters.largest_exit_kib):
            return None
        self._fingerprint = fingerprint
        memory = cgroup.memory() if cgroup else None
        spike = self._from_cgroup(memory, counters) if memory else self._from_processes(counters)
        self._largest_exit = max(self._largest_exit, counters.largest_exit_kib * KIB)
        counters.largest_exit_kib = counters.all_exits_kib = 0
        highest = max(self.current, spike if spike > (self.peak or 0) + _NOISE else 0)
        if highest:
            self.peak = max(self.peak or 0, highest)
        return highest

    def note_driver_memory(self, size: int) -> None:
        """Count the host memory that a GPU's driver holds for the job, which the kernel shows as mapped files."""
        if size != self._driver:
            self._driver, self._most_driver, self._fingerprint = size, max(self._most_driver, size), b""

    def note_high_water(self, resident: int) -> None:
        """Count a process's high-water mark from elsewhere, such as its parent's wait, unless a cgroup was read."""
        if self._last is None:
            self.peak = max(self.peak or 0, resident - self._mapped_files)

    def _has_run(self, counters: Counters) -> bool:
        """Return whether any process has run since the last sample. If none has, the demand is unchanged."""
        before, self._cpu_clocks_ns = self._cpu_clocks_ns, list(map(procfs.cpu_clock_ns, counters.processes))
        return before != self._cpu_clocks_ns

    def _processes(self, counters: Counters) -> list[ProcessMemory]:
        processes = [procfs.memory(pid) for pid in counters.processes]
        self._mapped_files = max([self._mapped_files, *(process.file for process in processes)])
        return processes

    def _largest_process(self, counters: Counters, processes: Sequence[ProcessMemory]) -> int:
        marks = [counters.largest_exit_kib * KIB, *(process.high_water for process in processes)]
        return max(marks) - self._mapped_files

    def _from_cgroup(self, memory: Memory, counters: Counters) -> int:
        last, self._last = self._last, memory
        before = self.current
        self.resident, self.swapped = memory.resident, memory.swapped
        if memory.peak is None:
            return self._largest_process(counters, self._processes(counters))
        swapped = min(memory.swapped, last.swapped) if last else 0
        if memory.peak - memory.other + swapped <= max(self.peak or 0, self.current) + _NOISE:
            return 0
        processes = self._processes(counters)
        spike = min(memory.peak - memory.other, self._largest_process(counters, processes))
        if last and memory.peak > (last.peak or 0):  # it happened just now, perhaps in several processes at once
            shed = sum(process.high_water - process.resident - process.file for process in processes)
            by_processes = max(before, self.current) + shed + counters.all_exits_kib * KIB
            spike = max(spike, min(memory.peak - max(memory.other, last.other) + swapped, by_processes))
        return spike

    def _from_processes(self, counters: Counters) -> int:
        processes = self._processes(counters)
        resident, swapped = sum(p.resident for p in processes), sum(p.swapped for p in processes)
        largest = max((process.resident + process.swapped for process in processes), default=0)
        if resident + swapped - largest <= _NOISE + largest // 50:  # too little beside the largest to be worth a walk
            self.resident, self.swapped = resident, swapped
        elif time.monotonic() >= self._next_walk:
            self._walk(counters)
        else:
            self._fingerprint = b""  # so that the next sample looks again
            self.resident = max(min(self.resident, resident), largest - self.swapped)
        return self._largest_process(counters, processes)

    def _walk(self, counters: Counters) -> None:
        """Sum each process's share of its pages, since a plain sum would count a shared page once for each process."""
        start, cpu = time.monotonic(), time.thread_time()
        shares = [procfs.proportional(pid) for pid in counters.processes]
        self._next_walk = start + (time.thread_time() - cpu) / _WALK_SHARE
        # Shares read one after another add up only if no process came to, or left, a shared page meanwhile.
        again = [procfs.proportional(pid) for pid in counters.processes] if self._is_new_peak(shares) else shares
        steady = min(shares, again, key=lambda reading: sum(map(sum, filter(None, reading))))
        self.resident, self.swapped = (sum(share[part] for share in steady if share) for part in (0, 1))

    def _is_new_peak(self, shares: Sequence[Optional[tuple[int, int]]]) -> bool:
        return sum(map(sum, filter(None, shares))) > (self.peak or 0) + _NOISE


class Timeline:
    """At most MAX_STEPS pairs of (seconds, MiB), each of which holds until the next."""

    def __init__(self, steps: Iterable[tuple[float, int]] = ()) -> None:
        self.steps = list(steps)
        self._first_mib = self.steps[-1][1] if self.steps else 0  # what the last step was when it began

    def add(self, at_s: float, mib: int) -> None:
        """Add a sample. A small change extends the last step, and with too many steps two neighbours are merged."""
        steps = self.steps
        if steps and abs(mib - self._first_mib) <= max(_NOTABLE * self._first_mib, 1):
            steps[-1] = steps[-1][0], max(steps[-1][1], mib)
            return
        steps.append((round(at_s, 2), mib))
        self._first_mib = mib
        if len(steps) > MAX_STEPS:
            cheapest = min(range(len(steps) - 2), key=self._area_added)
            steps[cheapest : cheapest + 2] = [(steps[cheapest][0], max(steps[cheapest][1], steps[cheapest + 1][1]))]

    def _area_added(self, index: int) -> float:
        """Return the MiB-seconds that are added by merging this step with the next at the higher level."""
        (start, first), (middle, second), (end, _) = self.steps[index : index + 3]
        return (second - first) * (middle - start) if first < second else (first - second) * (end - middle)
