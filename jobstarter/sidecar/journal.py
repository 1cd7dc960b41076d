"""A file for each running job, from which a restarted sidecar carries on."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Optional

from jobcore import codec
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.records import Action, Ending, SchedulerLimits
from jobcore.tag import OwnMemory
from jobstarter.allocation import Allocation
from jobstarter.cgroups.interface import Cgroup, Placing
from jobstarter.cgroups.limit_files import Limits, LimitState
from jobstarter.control.attach import limit_files, open_cgroup
from jobstarter.job import Job
from jobstarter.loan import Loan
from jobstarter.measure import hotset
from jobstarter.measure.counters import Counters
from jobstarter.measure.cpu_profile import CpuProfile
from jobstarter.measure.demand import Meter, Timeline
from jobstarter.measure.gpus import GpuUse
from jobstarter.measure.locality import Locality

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SavedLimits:
    found: Limits
    written: Limits
    has_steps: bool = False
    own: Optional[OwnMemory] = None
    own_bytes: int = 0


@dataclass(frozen=True)
class _SavedActivity:
    bin_s: float = 1.0
    bins: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class _Entry:
    STORED_AS: ClassVar[dict[str, str]] = {"allocation": "ticket"}

    allocation: Allocation
    saved: float
    placing: Optional[Placing] = None
    roots: tuple[tuple[int, int], ...] = ()
    statuses: tuple[tuple[int, int], ...] = ()
    totals: tuple[tuple[str, int], ...] = ()
    tasks: Optional[int] = None
    peak: Optional[int] = None
    timeline: tuple[tuple[float, int], ...] = ()
    hot: tuple[hotset.Reading, ...] = ()
    group: int = 0
    bound: bool = False
    capped: bool = False
    cpus: tuple[int, ...] = ()
    delays_on: bool = False
    killed_for: Optional[Ending] = None
    frozen_s: float = 0.0
    actions: tuple[Action, ...] = ()
    unknown: tuple[str, ...] = ()
    scheduler_limits: SchedulerLimits = SchedulerLimits.NONE
    cap_mib: Optional[int] = None
    cpu_profile: tuple[tuple[float, float], ...] = ()
    reservations: tuple[tuple[float, int], ...] = ()
    far_share: Optional[float] = None
    most_resident: int = 0
    limits: Optional[_SavedLimits] = None
    loan: Optional[Loan] = None
    cpu_activity: _SavedActivity = _SavedActivity()
    gpu_activity: _SavedActivity = _SavedActivity()
    gpus_seen: tuple[str, ...] = ()
    gpu_peak: Optional[int] = None


class Journal:
    """Saves, loads and removes the journal's files."""

    def __init__(self, directory: Path) -> None:
        self._directory = make_directory(directory)

    def save(self, job: Job) -> None:
        """Write a job's file. It is not synced: it has to outlast the sidecar, and no job outlasts the machine."""
        entry = _Entry(
            allocation=job.allocation,
            saved=time.time(),
            placing=job.cgroup.placing if job.cgroup else None,
            roots=tuple(job.counters.roots.items()),
            statuses=tuple(job.counters.statuses.items()),
            totals=tuple(job.counters.totals.items()),
            tasks=job.counters.tasks,
            peak=job.meter.peak,
            timeline=tuple(job.timeline.steps),
            hot=tuple(job.hot.readings),
            group=job.group,
            bound=job.bound,
            capped=job.capped,
            cpus=job.cpus,
            delays_on=job.delays_on,
            killed_for=job.killed_for,
            frozen_s=job.frozen_s - job.loan.held_s,
            actions=tuple(job.actions),
            unknown=tuple(job.unknown),
            scheduler_limits=job.scheduler_limits,
            cap_mib=job.cap_mib,
            cpu_profile=job.cpu_profile.entries(),
            reservations=job.reservations,
            far_share=job.locality.far_share,
            most_resident=job.locality.most_resident,
            limits=_saved_limits(job.limits) if job.limits else None,
            loan=job.loan,
            cpu_activity=_SavedActivity(job.cpu_activity.bin_s, tuple(job.cpu_activity.bins)),
            gpu_activity=_SavedActivity(job.gpus.activity.bin_s, tuple(job.gpus.activity.bins)),
            gpus_seen=tuple(job.gpus.seen),
            gpu_peak=job.gpus.peak,
        )
        job.unsaved = False
        try:
            write_atomic(self._directory / job.allocation.part, codec.dumps(entry).encode(), sync=False)
        except OSError as error:
            log.error("cannot journal job %s: %s", job.allocation.job_id, error)

    def remove(self, job: Job) -> None:
        (self._directory / job.allocation.part).unlink(missing_ok=True)

    def load(self) -> list[tuple[Job, float]]:
        """Return each job in the journal, with the time at which it was last known to run."""
        jobs = []
        for path in finished_files(self._directory):
            try:
                entry = codec.loads(_Entry, path.read_bytes())
            except ValueError as error:
                log.error("%s: damaged, so its job goes unmeasured: %s", path, error)
                path.unlink()
            else:
                jobs.append((_job(entry), entry.saved))
        return jobs


def _saved_limits(state: LimitState) -> _SavedLimits:
    return _SavedLimits(state.found, state.written, state.has_steps, state.own, state.own_bytes)


def _limit_state(entry: _Entry, cgroup: Cgroup) -> LimitState:
    files = limit_files(cgroup)
    if saved := entry.limits:
        return LimitState(files, saved.found, saved.written, saved.has_steps, saved.own, saved.own_bytes)
    state = LimitState.of(files)
    if entry.capped:  # by a release that did not save the limit which the cap replaced
        total = state.found.total
        uncapped_v1 = Limits(total, state.found.soft, None if total is None else 0)
        state.found = replace(state.found, soft=None) if files.unified else uncapped_v1
    return state


def _job(entry: _Entry) -> Job:
    cgroup = open_cgroup(entry.placing) if entry.placing else None
    job = Job(
        allocation=entry.allocation,
        counters=Counters(set(), dict(entry.roots), dict(entry.statuses), dict(entry.totals), entry.tasks),
        meter=Meter(entry.peak),
        timeline=Timeline(entry.timeline),
        hot=hotset.Schedule(entry.hot),
        cgroup=cgroup,
        limits=_limit_state(entry, cgroup) if cgroup else None,
        began=time.monotonic() - (time.time() - entry.allocation.started),
        group=entry.group,
        bound=entry.bound,
        capped=entry.capped,
        cap_tried=entry.capped,
        cpus=entry.cpus,
        delays_on=entry.delays_on,
        killed_for=entry.killed_for,
        thawed_s=entry.frozen_s,
        actions=list(entry.actions),
        gaps=["the sidecar was down for part of the run"],
        unknown=list(entry.unknown),
        scheduler_limits=entry.scheduler_limits,
        cap_mib=entry.cap_mib,
        cpu_profile=CpuProfile(entry.cpu_profile),
        reservations=entry.reservations,
        locality=Locality(entry.far_share, entry.most_resident),
        loan=entry.loan or Loan(),
        gpus=GpuUse(seen=set(entry.gpus_seen), peak=entry.gpu_peak),
    )
    job.cpu_activity.restore(entry.cpu_activity.bin_s, entry.cpu_activity.bins, job.ran_s)
    job.gpus.activity.restore(entry.gpu_activity.bin_s, entry.gpu_activity.bins, job.ran_s)
    return job
