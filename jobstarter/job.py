"""A running job as the sidecar knows it, and the handle through which its user is told what was done to it."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from jobcore.masking import one_line
from jobcore.records import SENT_BACK, Action, Ending, SchedulerLimits
from jobcore.units import MIB
from jobstarter.allocation import Allocation
from jobstarter.cgroups.interface import Cgroup
from jobstarter.cgroups.limit_files import LimitState
from jobstarter.kernel import procfs
from jobstarter.loan import Loan
from jobstarter.measure import hotset
from jobstarter.measure.activity import Activity
from jobstarter.measure.counters import Counters
from jobstarter.measure.cpu_profile import SHORTEST_INTERVAL_S, CpuProfile
from jobstarter.measure.demand import Meter, Timeline
from jobstarter.measure.gpus import GpuUse
from jobstarter.measure.locality import Locality, Swapping
from jobstarter.measure.tracking import Tracker

OPT_OUT = "To keep a job's own request, put `#JOBFIT opt-out` in its script or set JOBFIT_OPT_OUT=1."
_APPEND = ["/bin/dd", "conv=notrunc,nocreat", "oflag=append,nonblock", "status=none"]
_PATIENCE_S = 2.0
MAX_ACTIONS = 100
_QUIET_CPUS, _BURST_CPU_S = 0.02, 0.5  # within which a job's CPUs are idle
_LONGEST_STRETCH_S = 4.0  # over which its CPUs' activity is taken
_SHORTEST_INTERVAL_S, WATCHFUL_INTERVAL_S, _LONGEST_INTERVAL_S = 0.02, 0.1, 1.0
_SAMPLING_SHARE, _CPU_SAMPLING_SHARE = 0.02, 0.002
_PACKED_SAMPLING_SHARE = 0.003  # for a job below its demand: that is known, and its node has no CPU to spare


class CpuReading(NamedTuple):
    """A job's running totals, at an age that leaves out the time for which it was stopped."""

    at_s: float
    ran_s: float
    runnable_s: float  # on a CPU or waiting for one


class ErrorOutput:
    """A handle on a process's stderr that outlives it, and does not count as a writer of a pipe."""

    def __init__(self, pid: int) -> None:
        self._pid, self._closed = pid, False
        self._handle: Optional[int] = None
        self._lock = threading.Lock()
        self._owner: dict[str, Any] = {}
        self._opener = threading.Thread(target=self._open, daemon=True)  # its file may be on a server that hangs
        self._opener.start()

    def _open(self) -> None:
        with contextlib.suppress(OSError, IndexError):
            if os.geteuid() == 0:
                uid, gid, groups = procfs.credentials(self._pid)
                self._owner = {"user": uid, "group": gid, "extra_groups": groups}
            handle = os.open(f"/proc/{self._pid}/fd/2", os.O_PATH | os.O_CLOEXEC)
            with self._lock:
                if self._closed:
                    os.close(handle)
                else:
                    self._handle = handle

    def tell(self, text: str) -> None:
        """Append a line. A process of the job's user writes it, since the job chooses what its stderr is."""
        self._opener.join(_PATIENCE_S)
        if self._handle is None:
            return
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            writer = subprocess.Popen(
                [*_APPEND, f"of=/proc/self/fd/{self._handle}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._handle],
                env={},
                cwd="/",
                **self._owner,
            )
            writer.communicate(f"jobfit: {one_line(text)}\n".encode(), _PATIENCE_S)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._handle is not None:
                os.close(self._handle)
                self._handle = None


@dataclass(eq=False)
class Job:
    """The state of a running job. The modules of `control` act on it, and `sidecar` decides when."""

    allocation: Allocation
    counters: Counters = field(default_factory=Counters)
    meter: Meter = field(default_factory=Meter)
    timeline: Timeline = field(default_factory=Timeline)
    hot: hotset.Schedule = field(default_factory=hotset.Schedule)
    cgroup: Optional[Cgroup] = None
    began: float = field(default_factory=time.monotonic)
    group: int = 0  # the process group, whose leftovers LSF waits for
    bound: bool = False  # its scheduler has bound it to CPUs
    capped: bool = False
    cap_mib: Optional[int] = None  # the resident cap that its delays are owed to, even if since lifted
    cap_tried: bool = False
    crowded: bool = False
    cpus: tuple[int, ...] = ()  # the CPUs that it has to itself
    delays_on: bool = False
    killed_for: Optional[Ending] = None
    oom_kills: int = 0
    overran: bool = False  # it has passed its request
    pressure_s: dict[str, float] = field(default_factory=dict)
    frozen_since: Optional[float] = None
    thawed_s: float = 0.0  # the length of its freezes that are over
    actions: list[Action] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    next_sample: float = 0.0
    unsaved: bool = True  # something that a restart must know has changed
    signals_sent: int = 0  # of the signals that end it
    next_signal: float = 0.0
    scheduler_limits: SchedulerLimits = SchedulerLimits.NONE
    limits: Optional[LimitState] = None  # None while it has no cgroup
    error_output: Optional[ErrorOutput] = None
    stuck_since: Optional[tuple[float, int]] = None  # over its resident cap: the time, and the bytes then in swap
    cpu_profile: CpuProfile = field(default_factory=CpuProfile)
    reservations: tuple[tuple[float, int], ...] = ()  # (seconds, MiB) for each change that the steward has made
    swapping: Swapping = field(default_factory=Swapping)
    pool_allowance: int = 0  # of its resident cap, the bytes that are left to a pool which its cgroup does not count
    sampled: float = field(default_factory=time.monotonic)
    locality: Locality = field(default_factory=Locality)
    loan: Loan = field(default_factory=Loan)
    reported_s: float = 0.0  # its run time when it was last reported as still running
    cpu_reading: Optional[CpuReading] = None
    cpu_activity: Activity = field(default_factory=lambda: Activity(_QUIET_CPUS, _BURST_CPU_S))
    cpu_counted_s: Optional[float] = None  # its CPU time as far as that has it
    gpus: GpuUse = field(default_factory=GpuUse)

    def __post_init__(self) -> None:
        self.gpus.held = self.allocation.gpus

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.began

    @property
    def frozen_s(self) -> float:
        """The total time for which the job has been frozen by the guard or has waited for memory, up to now."""
        return self.thawed_s + (time.monotonic() - self.frozen_since if self.frozen_since else 0) + self.loan.held_s

    @property
    def ran_s(self) -> float:
        """Its age without the time for which it was stopped."""
        return self.age_s - self.frozen_s

    @property
    def is_stopped(self) -> bool:
        """Whether it is frozen by the guard or waits for memory."""
        return bool(self.frozen_since) or self.loan.is_waiting

    @property
    def excess(self) -> int:
        """The bytes by which the job is over its reservation, or 0 if its reservation is not known."""
        return self.meter.current - self.allocation.reservation_mib * MIB if self.allocation.reservation_mib else 0

    @property
    def earlier_hot(self) -> float:
        """The hot set of the job's earlier runs in bytes, or 0 if its tag has none."""
        return ((self.allocation.tag and self.allocation.tag.hot_mib) or 0) * MIB

    def resident_cap(self) -> Optional[int]:
        """Return the bytes that the resident cap leaves to the job's cgroup, or None if it has no cap."""
        return self.cap_mib * MIB - self.pool_allowance if self.capped and self.cap_mib else None

    def note(self, kind: str, detail: str) -> None:
        """Record something that was done to the job, for its run."""
        if len(self.actions) < MAX_ACTIONS or kind in ("killed", SENT_BACK):
            self.actions.append(Action(round(self.age_s, 2), kind, detail))
        self.unsaved = True

    def tell(self, text: str) -> None:
        """Write a message to the job's own error output."""
        if self.error_output:
            self.error_output.tell(text)

    def live_roots(self) -> list[int]:
        """Return the registered processes that are still running."""
        return [pid for pid, start in self.counters.roots.items() if procfs.is_alive(pid, start)]

    def is_over(self) -> bool:
        """Return whether the registered processes have ended, and on some schedulers their process group too."""
        if self.live_roots():
            return False
        others = map(procfs.stat, self.counters.processes) if self.allocation.traits.waits_for_process_group else ()
        return not any(status and status.group == self.group and not status.ended for status in others)

    def sample(self, *, thorough: bool = False, tight: bool = False) -> bool:
        """Measure the job's memory and plan the next sample, sooner if the node is `tight`.

        Returns whether the kernel has killed one of its processes since the last sample.
        """
        now, cpu, before, kills = time.monotonic(), time.thread_time(), self.meter.current, self.oom_kills
        highest = self.meter.sample(self.counters, self.cgroup, thorough=thorough)
        interval_s = min(max((now - self.began) / 20, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)
        ceiling = (self.allocation.ceiling_mib or 0) * MIB
        self.swapping.growth_per_s = (self.meter.current - before) / max(now - self.sampled, _SHORTEST_INTERVAL_S)
        self.sampled = now
        if self.cpus and self.cgroup:
            self.locality.sample(self.cgroup, self.cpus, self.meter.resident)
        if highest is not None:
            self.swapping.add(self.meter.swapped, self.meter.charged_pool)
            if self.allocation.controls.below_demand:
                sparing_s = (time.thread_time() - cpu) / _PACKED_SAMPLING_SHARE
                interval_s = min(max(interval_s, sparing_s), _LONGEST_INTERVAL_S)
            self.timeline.add(now - self.began - self.frozen_s, math.ceil(highest / MIB))
            if self.cgroup and (thorough or self.meter.current < max(before, highest)):
                # Read while the cgroup is there: a scheduler may remove it as soon as the job ends.
                self.pressure_s = self.cgroup.pressure_s() or self.pressure_s
                self.oom_kills = max(self.cgroup.oom_kills(), kills)
            if tight or (ceiling and 2 * self.meter.current - before > 0.8 * ceiling):
                interval_s = min(interval_s, WATCHFUL_INTERVAL_S)
        self.next_sample = now + max(interval_s, (time.thread_time() - cpu) / _SAMPLING_SHARE if highest else 0)
        return self.oom_kills > kills

    def sample_cpus(self, tracker: Tracker) -> None:
        """Add a reading to the job's CPU profile. The more a reading costs, the later the next one is due."""
        now, cpu = time.monotonic(), time.thread_time()
        if (runnable_s := tracker.runnable_s(self.counters)) is not None:
            self.cpu_reading = CpuReading(now - self.began - self.frozen_s, self.counters.ran_s, runnable_s)
            self.cpu_profile.add(self.cpu_reading.at_s, runnable_s)
            self._note_activity(self.cpu_reading)
        self.cpu_profile.next_reading = now + max(SHORTEST_INTERVAL_S, (time.thread_time() - cpu) / _CPU_SAMPLING_SHARE)

    def _note_activity(self, reading: CpuReading) -> None:
        activity = self.cpu_activity
        if self.cpu_counted_s is None:
            self.cpu_counted_s = reading.ran_s
        elif (span_s := reading.at_s - activity.at_s) >= min(activity.bin_s / 2, _LONGEST_STRETCH_S):
            activity.add(reading.at_s, max(reading.ran_s - self.cpu_counted_s, 0.0) / span_s)
            self.cpu_counted_s = reading.ran_s
