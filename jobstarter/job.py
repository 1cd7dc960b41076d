"""A running job, as the sidecar knows it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import Optional

from jobcache.records import Action, Ending, SchedulerLimits
from jobcache.units import MIB, format_mib
from jobstarter.allocation import Allocation
from jobstarter.cgroups import Cgroup
from jobstarter.job_output import OPT_OUT, ErrorOutput
from jobstarter.kernel import procfs
from jobstarter.measure import hotset
from jobstarter.measure.counters import Counters
from jobstarter.measure.demand import Meter
from jobstarter.measure.timeline import Timeline
from jobstarter.schedulers.slurm.cgroup import SlurmCgroup

MAX_ACTIONS = 100
_SHORTEST_INTERVAL_S, _WATCHFUL_INTERVAL_S, _LONGEST_INTERVAL_S = 0.02, 0.1, 1.0
_SAMPLING_SHARE = 0.02
_AT_ITS_OWN = 0.8  # of its request: a job killed with this much has reached its own limit, as far as samples can tell


@dataclass(eq=False)
class Job:
    ticket: Allocation
    tally: Counters = field(default_factory=Counters)
    meter: Meter = field(default_factory=Meter)
    timeline: Timeline = field(default_factory=Timeline)
    hot: hotset.Schedule = field(default_factory=hotset.Schedule)
    cgroup: Optional[Cgroup] = None
    began: float = field(default_factory=time.monotonic)
    group: int = 0  # the process group, whose leftovers LSF waits for
    bound: bool = False  # to CPUs, by its scheduler
    capped: bool = False
    cap_mib: Optional[int] = None  # the resident cap that its delays are owed to, even if since lifted
    cap_tried: bool = False
    crowded: bool = False
    cpus: tuple[int, ...] = ()  # that it has to itself
    delays_on: bool = False
    killed_for: Optional[Ending] = None
    signals_sent: int = 0  # to end it
    next_signal: float = 0.0
    scheduler_limits: SchedulerLimits = SchedulerLimits.NONE
    slurm_cgroup: Optional[SlurmCgroup] = None  # where Slurm limits its memory
    error_output: Optional[ErrorOutput] = None
    stuck_since: Optional[tuple[float, int]] = None  # over its resident cap: the time, and the bytes then in swap
    oom_kills: int = 0
    oom_adjustment: Optional[int] = None
    pressure_s: dict[str, float] = field(default_factory=dict)
    frozen_since: Optional[float] = None
    thawed_s: float = 0.0  # frozen, in the spells that are over
    actions: list[Action] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    next_sample: float = 0.0
    unsaved: bool = True  # something that a restart must know has changed

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.began

    @property
    def frozen_s(self) -> float:
        return self.thawed_s + (time.monotonic() - self.frozen_since if self.frozen_since else 0)

    @property
    def excess(self) -> int:
        """Bytes over its reservation. A job with no known reservation is never over it."""
        return self.meter.current - self.ticket.reservation_mib * MIB if self.ticket.reservation_mib else 0

    def resident_cap(self) -> Optional[int]:
        """In bytes, while it is under one."""
        return self.cap_mib * MIB if self.capped and self.cap_mib else None

    def note(self, kind: str, detail: str) -> None:
        if len(self.actions) < MAX_ACTIONS or kind == "killed":
            self.actions.append(Action(round(self.age_s, 2), kind, detail))
        self.unsaved = True

    def tell(self, text: str) -> None:
        """Say it in the job's own output."""
        if self.error_output:
            self.error_output.tell(text)

    def live_roots(self) -> list[int]:
        return [pid for pid, start in self.tally.roots.items() if procfs.is_alive(pid, start)]

    def is_over(self) -> bool:
        """Slurm ends a job with its tasks. LSF waits for the process group too, but not for a daemon."""
        if self.live_roots():
            return False
        others = () if self.ticket.scheduler == "slurm" else map(procfs.stat, self.tally.processes)
        return not any(status and status.group == self.group and not status.ended for status in others)

    def sample(self, *, thorough: bool = False, tight: bool = False) -> None:
        """Measure its memory, check its ceiling, and plan the next sample. `tight` is for a node in danger."""
        now, cpu, before = time.monotonic(), time.thread_time(), self.meter.current
        highest = self.meter.sample(self.tally, self.cgroup, thorough=thorough)
        interval_s = min(max((now - self.began) / 20, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)
        ceiling = (self.ticket.ceiling_mib or 0) * MIB
        if highest is not None:
            self.timeline.add(now - self.began - self.frozen_s, math.ceil(highest / MIB))
            if self.cgroup and (thorough or self.meter.current < max(before, highest)):
                self._check_cgroup(self.cgroup)
            if tight or (ceiling and 2 * self.meter.current - before > 0.8 * ceiling):
                interval_s = min(interval_s, _WATCHFUL_INTERVAL_S)
        if ceiling and self.meter.current > ceiling and self.killed_for is not Ending.CEILING:
            demand = format_mib(self.meter.current / MIB)
            self._end_at_ceiling(f"its demand of {demand} passed its ceiling of {format_mib(ceiling / MIB)}")
        if self.killed_for is Ending.CEILING:
            interval_s = _WATCHFUL_INTERVAL_S
        self.next_sample = now + max(interval_s, (time.thread_time() - cpu) / _SAMPLING_SHARE if highest else 0)

    def _end_at_ceiling(self, reason: str) -> None:
        self.killed_for = Ending.CEILING
        self.note("killed", reason)
        self.tell(f"this job is being ended, since {reason}. Ask for more memory.")

    def _check_cgroup(self, cgroup: Cgroup) -> None:
        """Read what goes with the cgroup, which Slurm removes as soon as the job ends."""
        self.pressure_s = cgroup.pressure_s() or self.pressure_s
        kills = cgroup.oom_kills()
        if kills <= self.oom_kills:
            return
        self.oom_kills = kills
        if self.killed_for is not None:
            return
        demand, reservation = format_mib((self.meter.peak or 0) / MIB), self.ticket.reservation_mib
        if not cgroup.hit_own_limit():
            self.killed_for = Ending.NODE_FULL
            held = f"{demand} on a reservation of {format_mib(reservation)}" if reservation else demand
            self.note("killed", f"the node ran out of memory while the job held {held}, and the kernel killed in it")
            self.tell(f"the node ran out of memory while this job held {held}, and the kernel killed in it. {OPT_OUT}")
        elif self.ticket.ceiling_mib:
            self._end_at_ceiling(
                f"the kernel stopped it just past its ceiling of {format_mib(self.ticket.ceiling_mib)}"
            )
        else:
            self.killed_for = Ending.SCHEDULER_LIMIT
            self.note("killed", f"it reached the scheduler's own memory limit with a demand of {demand}")
            if self.ticket.is_lowered and (self.meter.peak or 0) < _AT_ITS_OWN * (self.ticket.own_mib or 0) * MIB:
                self.tell(
                    f"this job may have been killed because it had been given {format_mib(reservation or 0)} of the "
                    f"{format_mib(self.ticket.own_mib or 0)} that it asked for. Its next run gets all of it. {OPT_OUT}"
                )
