"""Follows each job's process tree: by the kernel's events with privilege, and by looking at /proc without."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Optional, Protocol

import psutil

from jobcache.learning.r_opt import swap_share
from jobstarter.kernel import procfs
from jobstarter.kernel.netlink import NAMES, Connector, Record, Taskstats
from jobstarter.measure import cpu_profile
from jobstarter.measure.counters import Counters
from jobstarter.measure.ownership import Ownership

_SWEEP_S = 30.0
_IO_NAMES = {"rchar": "read_chars", "wchar": "write_chars", "read_bytes": "read_bytes", "write_bytes": "write_bytes"}


@dataclass(frozen=True)
class Activity:
    """What a job has done so far, summed over its threads."""

    stalled_s: float  # waiting for memory
    cpu_s: float
    swapin_bytes: int


class Tracker(Protocol):
    """Keeps each job's `Counters` up to date with its processes and what they use."""

    limitation: Optional[str]  # what it cannot measure, and the remedy

    def descriptors(self) -> list[int]:
        """Return the descriptors that become readable when `update` has work. With none, it must be polled."""

    def add(self, counters: Counters, pid: int, starter: Optional[int]) -> None:
        """Follow a process and all that it starts. Given its starter, count only what it uses from now on."""

    def owner(self, pid: int) -> Optional[Counters]:
        """Return the counters of the job that the process belongs to, if any."""

    def update(self) -> None:
        """Take in the processes that have started or ended since the last call."""

    def activity(self, counters: Counters) -> Optional[Activity]:
        """Return the job's stalls and CPU time so far, or None where delays cannot be measured."""

    def runnable_s(self, counters: Counters) -> Optional[float]:
        """Return a running total of the time that the job's threads were on a CPU or waiting for one, or None."""

    def read_ended(self, counters: Counters) -> None:
        """Read the counters of registered processes that have ended, before their parents wait for them."""

    def finish(self, counters: Counters) -> None:
        """Complete the totals of a job that has ended, and stop following it."""

    def close(self) -> None: ...


def open_tracker() -> Tracker:
    """Return the tracker that uses the kernel's events, or where they are not available the one that polls /proc."""
    try:
        return EventTracker()
    except OSError:
        return ProcTracker()


def descendants(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


class EventTracker:
    """Follows jobs through fork events and taskstats, and so sees even the shortest process. Needs CAP_NET_ADMIN."""

    limitation: Optional[str] = None

    def __init__(self) -> None:
        with contextlib.ExitStack() as cleanup:
            self._taskstats = cleanup.enter_context(contextlib.closing(Taskstats()))
            self._connector = cleanup.enter_context(contextlib.closing(Connector()))
            # In a container the sockets may open and yet stay silent, or speak of another namespace's pids.
            probe = threading.Thread(target=int)
            probe.start()
            probe.join()
            if not any(fork[1] == probe.native_id for fork in self._connector.drain()[0]):
                raise OSError("the process connector is silent")
            cleanup.pop_all()
        self._jobs: set[Counters] = set()
        self._ownership = Ownership(tid for pid in procfs.all_pids() for tid in procfs.threads(pid))
        self._swept = time.monotonic()
        own = self._taskstats.query(os.getpid())  # a kernel without CONFIG_TASK_DELAY_ACCT leaves the times at zero
        self._sees_waits = procfs.has_schedstat() and bool(own and own[NAMES.index("virtual")])

    def descriptors(self) -> list[int]:
        return [self._taskstats.exits.fileno(), self._connector.events.fileno()]

    def add(self, counters: Counters, pid: int, starter: Optional[int]) -> None:
        self._jobs.add(counters)
        self._ownership.adopt(counters, pid, procfs.threads(pid))
        counters.tasks = counters.tasks or 0
        if starter is not None:  # counters survive exec, so they hold the launcher's reads
            counters.add(self._live([pid]), -1)

    def owner(self, pid: int) -> Optional[Counters]:
        return self._ownership.owner(pid)

    def update(self) -> None:
        sweep = time.monotonic() - self._swept > _SWEEP_S
        # A task that was gone before the events are read, and is still listed after, will never report.
        gone = [tid for tid in self._ownership.tasks() if not os.path.exists(f"/proc/{tid}")] if sweep else []
        exits, lost_exits = self._taskstats.drain()
        forks, lost_forks = self._connector.drain()
        self._ownership.apply(forks, exits)
        if sweep:
            self._swept = time.monotonic()
            for tid in gone:
                if not os.path.exists(f"/proc/{tid}") and not self._ownership.is_last_thread(tid):
                    self._ownership.forget(tid)
        if lost_exits or lost_forks:
            self._start_over()

    def _start_over(self) -> None:
        self._ownership = Ownership(tid for pid in procfs.all_pids() for tid in procfs.threads(pid))
        for counters in self._jobs:
            counters.lost_events = True
            alive = [pid for pid in counters.processes if (status := procfs.stat(pid)) and not status.ended]
            roots = [pid for pid in alive if pid in counters.roots]
            counters.processes.clear()
            for pid in {*alive, *(child for root in roots for child in descendants(root))}:
                self._ownership.adopt(counters, pid, procfs.threads(pid))

    def activity(self, counters: Counters) -> Optional[Activity]:
        if not procfs.delay_accounting_is_on():
            return None
        so_far = Counters(totals=dict(counters.totals))
        so_far.add(self._live(counters.processes))

        def total(*names: str) -> int:
            return sum(so_far.totals.get(name, 0) for name in names)

        swapped_in = total("swapin_count") * procfs.PAGE
        waited = total("blkio_delay") * swap_share(swapped_in, total("read_bytes"))
        stalled = waited + total("swapin_delay", "thrashing_delay", "freepages_delay")
        return Activity(stalled / 1e9, total("user_us", "system_us") / 1e6, swapped_in)

    def runnable_s(self, counters: Counters) -> Optional[float]:
        return cpu_profile.runnable_with_exit_records(counters, self._ownership) if self._sees_waits else None

    def read_ended(self, counters: Counters) -> None:
        """Do nothing, since their exit records hold all the counters."""

    def finish(self, counters: Counters) -> None:
        """Complete the totals. A daemon that outlives its job counts with what it has used so far."""
        live = self._live(counters.processes)
        counters.add(live)
        counters.tasks = (counters.tasks or 0) + len(live)
        self._ownership.disown(counters)
        self._jobs.discard(counters)

    def close(self) -> None:
        self._taskstats.close()
        self._connector.close()

    def _live(self, pids: Iterable[int]) -> list[Record]:
        # A main thread that has exited stays in /proc, and has already been counted.
        tids = (tid for pid in pids for tid in procfs.threads(pid) if tid != pid or self._ownership.has_task(tid))
        return [record for tid in tids if (record := self._taskstats.query(tid))]


class ProcTracker:
    """Follows jobs by polling /proc. It needs no privilege, and cannot measure delays."""

    limitation: Optional[str] = (
        "delays and the number of tasks need taskstats, and so a sidecar with CAP_NET_ADMIN outside any container"
    )

    def __init__(self) -> None:
        self._owners: dict[int, Optional[Counters]] = {}
        self._marks: dict[Counters, set[bytes]] = {}
        self._io: dict[Counters, dict[int, int]] = {}
        self._runnable: dict[Counters, cpu_profile.PolledRunnable] = collections.defaultdict(cpu_profile.PolledRunnable)
        self._sees_waits = procfs.has_schedstat()

    def descriptors(self) -> list[int]:
        return []

    def add(self, counters: Counters, pid: int, starter: Optional[int]) -> None:
        self._owners[pid] = counters
        counters.processes.add(pid)
        if starter is None:
            return
        self._marks.setdefault(counters, _marks(pid))
        # A parent inherits the counters of each child that it waits for, the starter among them. The file is
        # opened now because it belongs to root once the process has ended.
        with contextlib.suppress(OSError):
            self._io.setdefault(counters, {})[pid] = os.open(f"/proc/{pid}/io", os.O_RDONLY)
            for process in {pid, starter}:
                _add_counters(counters, process, procfs.read(f"/proc/{process}/io"), -1)

    def owner(self, pid: int) -> Optional[Counters]:
        return self._owners.get(pid)

    def update(self) -> None:
        present = set(procfs.all_pids())
        for pid, counters in list(self._owners.items()):
            if pid not in present:
                del self._owners[pid]
                if counters:
                    counters.processes.discard(pid)
        for pid in present - self._owners.keys():
            self._resolve(pid)

    def _resolve(self, pid: int) -> Optional[Counters]:
        if pid not in self._owners:
            self._owners[pid] = None
            if status := procfs.stat(pid):
                counters = self._resolve(status.parent)
                if counters is None and self._marks:
                    marks = _marks(pid)  # an orphan, whose parent left between two looks, still has the job's tag
                    counters = next((counters for counters, own in self._marks.items() if own and own == marks), None)
                if counters is not None:
                    self._owners[pid] = counters
                    counters.processes.add(pid)
        return self._owners[pid]

    def activity(self, counters: Counters) -> Optional[Activity]:
        return None

    def runnable_s(self, counters: Counters) -> Optional[float]:
        polled = self._runnable[counters]
        runnable_s = polled.read(counters.processes) if self._sees_waits else None
        counters.ran_s = polled.ran_s
        return runnable_s

    def read_ended(self, counters: Counters) -> None:
        descriptors = self._io.get(counters, {})
        for pid in [pid for pid in descriptors if not procfs.is_alive(pid, counters.roots[pid])]:
            with contextlib.suppress(OSError):
                _add_counters(counters, pid, os.pread(descriptors[pid], 4096, 0), 1)
                os.close(descriptors.pop(pid))

    def finish(self, counters: Counters) -> None:
        unread = self._io.pop(counters, None)
        if unread is None or unread:
            counters.totals.clear()
        for descriptor in (unread or {}).values():
            os.close(descriptor)
        self._marks.pop(counters, None)
        self._runnable.pop(counters, None)
        self._owners.update(dict.fromkeys(counters.processes))

    def close(self) -> None:
        self._owners.clear()


def _marks(pid: int) -> set[bytes]:
    names = (b"JOBFIT_TAG=", b"LSB_JOBID=", b"LSB_JOBINDEX=", b"SLURM_JOB_ID=")
    return {entry for entry in procfs.read(f"/proc/{pid}/environ").split(b"\0") if entry.startswith(names)}


def _add_counters(counters: Counters, pid: int, io: bytes, sign: int) -> None:
    values = {_IO_NAMES[name]: value for name, value in procfs.numbers(io).items() if name in _IO_NAMES}
    if status := procfs.stat(pid):
        values.update(user_us=round(status.cpu_s * 1e6), system_us=0)
    for name, value in values.items():
        counters.totals[name] = counters.totals.get(name, 0) + sign * value
