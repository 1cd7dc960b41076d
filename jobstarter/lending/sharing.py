"""Lets a job whose CPUs were lowered run on as many as it asked for, and counts the time that it loses all the same."""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Collection
from typing import Optional

from jobcore.records import SHARES_CPUS
from jobcore.schedulers.traits import LOCAL
from jobstarter.cgroups import covers
from jobstarter.cgroups.cpuset_files import CpusetFiles
from jobstarter.job import CpuReading, Job
from jobstarter.kernel import numa, procfs
from jobstarter.lending import rules

_MOST_WEIGHT, _USUAL_WEIGHT = 10_000, 100
_NICE_STEP, _NICEST = 1.25, 19  # each step of niceness divides a thread's weight by so much
_BORROWERS_WEIGHT = 50  # of a node's bound borrowers together, or more on a node with more CPUs than that
_SMOOTHING_S = 30.0
_STARVED_S = 10.0  # lost to sharing, after which threads that are pinned to borrowed CPUs are freed


class Sharing:
    """Widens the CPUs of lowered jobs, and weights all jobs so that none of those loses a CPU that was not lowered."""

    def __init__(self, jobs: Collection[Job], coverer: covers.Coverer, system_cpus: Collection[int]) -> None:
        """`jobs` is a live view of the node's jobs."""
        self._jobs, self._coverer, self._system = jobs, coverer, frozenset(system_cpus)
        self._weighted: set[Job] = set()
        self._readings: dict[Job, CpuReading] = {}
        self._busy_cpus: dict[Job, float] = {}

    def widen(self, job: Job, pid: int) -> None:
        """Give a newly registered process its part of the job's borrowed CPUs. A failure is noted on the run."""
        try:
            self._weigh(job, pid)
            if job.bound and job.allocation.leads and not job.loan.own_cpus:
                self._borrow(job, pid)
            if job.loan.borrowed_cpus:
                self._widen(job, pid)
        except OSError as error:
            job.note("not-applied", f"it could not borrow CPUs: {error.strerror or error}")

    def review(self, job: Job) -> None:
        """Add what the job has lost since the last call. Call it after each reading of its CPUs."""
        last, now = self._readings.get(job), job.cpu_reading
        if now is last or now is None or not job.allocation.shares_cpus:
            return
        self._readings[job] = now
        if last is None or (span_s := now.at_s - last.at_s) <= 0:
            return
        asked, ran_s = job.allocation.request_cpus, max(now.ran_s - last.ran_s, 0.0)
        runnable_s = max(now.runnable_s - last.runnable_s, 0.0)
        before_s = job.loan.shared_s
        job.loan.shared_s += rules.lost_to_sharing_s(span_s, ran_s, runnable_s, asked)
        if job.loan.borrowed_cpus and job.loan.shared_s // _STARVED_S > before_s // _STARVED_S:
            _unpin(job)
        busy = self._busy_cpus.get(job, 0.0)
        self._busy_cpus[job] = busy + (min(runnable_s / span_s, asked) - busy) * min(span_s / _SMOOTHING_S, 1.0)

    def busy_cpus(self, job: Job) -> float:
        """Return how many CPUs a job that shares them has lately used or waited for, to the nearest tenth."""
        return round(self._busy_cpus.get(job, 0.0), 1)

    def dismiss(self, job: Job) -> None:
        self._weighted.discard(job)
        self._readings.pop(job, None)
        self._busy_cpus.pop(job, None)

    def _borrow(self, job: Job, pid: int) -> None:
        """Note a bound job's own CPUs, and choose those that it borrows if it has fewer than it asked for."""
        loan, others = job.loan, [other for other in self._jobs if other is not job]
        loan.own_cpus, job.unsaved = tuple(sorted(os.sched_getaffinity(pid))), True
        if job.allocation.shares_cpus:
            files = CpusetFiles.of(pid)
            usable = ((files and files.usable()) or numa.online_cpus()) - self._system
            owned = {cpu for other in others if not other.allocation.shares_cpus for cpu in other.loan.own_cpus}
            users = collections.Counter(cpu for o in others for cpu in (*o.loan.own_cpus, *o.loan.borrowed_cpus))
            loan.borrowed_cpus = rules.borrowed_cpus(loan.own_cpus, job.allocation.request_cpus, usable, owned, users)

    def _widen(self, job: Job, pid: int) -> None:
        own, borrowed, affinity = job.loan.own_cpus, job.loan.borrowed_cpus, os.sched_getaffinity(pid)
        if files := CpusetFiles.of(pid):
            if job.allocation.traits.has_steps:  # at each, the scheduler would narrow the job's set again
                self._coverer.cover(files.job, covers.CPUSET)
            for directory in files.directories:
                if cpus := files.read(directory):
                    files.write(directory, rules.widened(cpus, own, borrowed))
        os.sched_setaffinity(pid, rules.widened(affinity, own, borrowed))

    def _weigh(self, new: Job, pid: int) -> None:
        if not any(job.allocation.shares_cpus for job in self._jobs):
            return
        if new.allocation.shares_cpus and new not in self._weighted:
            new.note(SHARES_CPUS, f"{new.allocation.cpus} of its {new.allocation.request_cpus} CPUs are its own")
        self._weighted.discard(new)  # on cgroup v1 each new step has to join
        for job in self._jobs:
            if job not in self._weighted and job.allocation.enforced and job.allocation.traits is not LOCAL:
                self._weighted.add(job)
                if not _set_weight(job) and job is new and job.allocation.shares_cpus:
                    with contextlib.suppress(PermissionError):
                        os.setpriority(os.PRIO_PROCESS, pid, _niceness(job))


def _unpin(job: Job) -> None:
    """Let the job's threads that are pinned to borrowed CPUs run on its own too.

    One on a busy owner's CPU would hardly run at all, and the rest of its job would wait for it.
    """
    own = set(job.loan.own_cpus)
    for tid in (tid for pid in job.counters.processes for tid in procfs.threads(pid)):
        with contextlib.suppress(OSError):
            if own.isdisjoint(cpus := os.sched_getaffinity(tid)):
                os.sched_setaffinity(tid, cpus | own)


def _set_weight(job: Job) -> bool:
    """Set the job's CPU weight, and return whether it has a cgroup that took it."""
    if job.cgroup is None:
        return False
    try:
        job.cgroup.weigh(weight(job.allocation.cpus, bound=job.bound, lowered=job.allocation.shares_cpus))
    except OSError:
        return False
    return True


def weight(cpus: int, *, bound: bool, lowered: bool, node_cpus: Optional[int] = None) -> int:
    """Return the cpu.weight of a job that has `cpus` set aside.

    Jobs that run on any CPU get shares in proportion to those. Where jobs are bound, a job that was not lowered meets
    only borrowers on its CPUs, and has to outweigh them all.
    """
    node_cpus = node_cpus or os.cpu_count() or 1
    if bound:
        return cpus * max(_BORROWERS_WEIGHT // node_cpus, 1) if lowered else _MOST_WEIGHT
    each = min(_USUAL_WEIGHT, _MOST_WEIGHT // node_cpus)
    return min(max(each * cpus, 1), _MOST_WEIGHT)


def _niceness(job: Job) -> int:
    """Return the niceness at which all the threads that a job asked for weigh as much as its reserved CPUs."""
    steps = round(math.log(job.allocation.request_cpus / job.allocation.cpus, _NICE_STEP))
    return _NICEST if job.bound else min(steps, _NICEST)
