"""Tells the shared filesystem what this node and its jobs are doing, for `top`, `why` and the `idle` action."""

from __future__ import annotations

import logging
import os
import time
from functools import partial
from typing import Optional

from jobcache.shared_fs import live
from jobcore.service.background import BackgroundCalls
from jobcore.site.paths import Places
from jobcore.units import MIB, ceil_div
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.sidecar.watcher import Watcher

_SLOWER_WHEN_EMPTY = 5
_FULL = 0.95  # of a node's memory or CPUs
_SETTLED_S = 2.0  # the age from which a job is worth a report of its own
log = logging.getLogger(__name__)


class LiveReport:
    """Writes the node's report in the background, at most once in `interval_s`."""

    def __init__(self, places: Places, watcher: Watcher, background: BackgroundCalls, interval_s: float) -> None:
        self._places, self._watcher, self._background, self._interval_s = places, watcher, background, interval_s
        self._earliest, self._latest = 0.0, time.monotonic() + interval_s  # for the next report
        self._had_jobs, self._is_busy, self._complaint = False, False, ""

    def work(self) -> float:
        """Write the report if it is due, and return the monotonic time at which to call again."""
        now = time.monotonic()
        if now < self._earliest:
            return self._earliest
        has_news = self._had_jobs or any(job.age_s > _SETTLED_S for job in self._watcher.jobs.values())
        if not self._is_busy and (has_news or now >= self._latest):
            self._earliest, self._latest = now + self._interval_s, now + _SLOWER_WHEN_EMPTY * self._interval_s
            self._report(list(self._watcher.jobs.values()))
        return now + _SETTLED_S

    def _report(self, jobs: list[Job]) -> None:
        self._had_jobs, self._is_busy = bool(jobs), True
        rows, curves = [], []
        for job in jobs:
            with self._watcher.isolating(job):
                rows.append(_row(job))
                curves.append(_curves(job))
        self._background.run(partial(self._write, self._node(rows), rows, curves), self._done)

    def _node(self, jobs: list[live.Job]) -> live.Node:
        memory, cpus = procfs.meminfo(), os.cpu_count() or 1
        used, used_cpus = memory["MemTotal"] - memory["MemAvailable"], sum(job.used_cpus or 0 for job in jobs)
        is_anyone_waiting = any(job.state != live.RUNNING for job in jobs)
        return live.Node(
            host=os.uname().nodename,
            interval_s=self._interval_s * (1 if jobs else _SLOWER_WHEN_EMPTY),
            cpus=cpus,
            used_cpus=round(used_cpus, 2),
            memory_mib=memory["MemTotal"] // MIB,
            used_mib=used // MIB,
            is_full=is_anyone_waiting or used >= _FULL * memory["MemTotal"] or used_cpus >= _FULL * cpus,
            is_closed=self._watcher.lender.is_closed,
        )

    def _write(self, node: live.Node, jobs: list[live.Job], curves: list[live.Curves]) -> str:
        try:
            with self._places.as_account():
                live.write_report(self._places, node, jobs, curves)
        except OSError as error:
            return str(error.strerror or error)
        return ""

    def _done(self, complaint: str) -> None:
        if complaint and complaint != self._complaint:
            log.error("cannot report the running jobs to %s: %s", self._places.live, complaint)
        self._is_busy, self._complaint = False, complaint


def _row(job: Job) -> live.Job:
    allocation, gpus = job.allocation, job.gpus
    state = _state(job)
    cpu_idle_s, gpu_idle_s = job.cpu_activity.idle_s, gpus.activity.idle_s if gpus.count else None
    if gpus.count:  # CPUs that wait for a GPU are not idle
        cpu_idle_s = None if cpu_idle_s is None or gpu_idle_s is None else min(cpu_idle_s, gpu_idle_s)
    if state != live.RUNNING:
        cpu_idle_s = gpu_idle_s = None
    return live.Job(
        id=allocation.id,
        job_id=allocation.listed_id,
        uid=allocation.uid,
        scheduler=allocation.scheduler,
        decision_id=allocation.decision_id,
        started=round(allocation.started, 3),
        hosts=os.uname().nodename,
        expected_hosts=allocation.hosts,
        state=state,
        elapsed_s=round(job.ran_s, 1),
        held_s=round(job.loan.held_s, 1),
        credited_s=job.loan.credited_s,
        asked_cpus=allocation.request_cpus,
        reserved_cpus=allocation.cpus,
        used_cpus=_rounded(job.cpu_activity.recent if state == live.RUNNING else 0.0, 2),
        asked_mib=allocation.request_mib,
        reserved_mib=allocation.reservation_mib,
        used_mib=_mib(None if job.meter.peak is None else job.meter.current),
        demand_mib=_mib(job.meter.peak),
        gpus=gpus.count,
        gpu_util_pct=_rounded(gpus.activity.recent if gpus.count else None, 1),
        gpu_mem_mib=_mib(gpus.memory),
        cpu_idle_s=_rounded(cpu_idle_s, 1),
        gpu_idle_s=_rounded(gpu_idle_s, 1),
    )


def _state(job: Job) -> str:
    if job.loan.is_waiting:
        return live.HELD
    return live.FROZEN if job.frozen_since else live.RUNNING


def _curves(job: Job) -> live.Curves:
    return live.Curves(job.allocation.id, tuple(job.timeline.steps), job.cpu_activity.curve(), job.gpus.curve())


def _rounded(value: Optional[float], digits: int) -> Optional[float]:
    return None if value is None else round(value, digits)


def _mib(size: Optional[int]) -> Optional[int]:
    return None if size is None else ceil_div(size, MIB)
