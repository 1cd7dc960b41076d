"""Exclusive CPU sets, placed by CPUs and memory on the NUMA topology, for jobs that their scheduler does not bind.

A job's memory is never bound to its nodes with cpuset.mems: the kernel would kill it there while other nodes had room.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable

from jobcore.units import MIB, format_mib
from jobstarter.control.cpu_placement import Claim, choose
from jobstarter.control.cpu_placement import best_fit as best_fit
from jobstarter.job import Job
from jobstarter.kernel import numa
from jobstarter.kernel.numa import online_cpus as online_cpus


def topology() -> list[list[int]]:
    """The CPUs of each NUMA node, with the threads of a core next to each other."""
    return [list(node.cpus) for node in numa.nodes() if node.cpus]


def _reservation(job: Job) -> int:
    return (job.allocation.reservation_mib or 0) * MIB


def _claim(job: Job) -> Claim:
    """From its present reservation and a fresh reading, so that it holds after a change or a restart."""
    memory = job.cgroup.memory() if job.cgroup else None
    return Claim(job.cpus, max(_reservation(job) - (memory.resident if memory else 0), 0))


class CpuSets:
    """Gives jobs CPUs of their own. The other jobs share what is left, or the system's CPUs if nothing is."""

    def __init__(self, system_cpus: Collection[int]) -> None:
        self._system = frozenset(system_cpus)
        self._confining = bool(system_cpus)

    def place(self, job: Job, jobs: Collection[Job]) -> None:
        """Give a new job its own CPUs if its tag asks for that, and otherwise the shared ones. `jobs` are all here."""
        if job.allocation.controls.exclusive_cpus:
            self._give(job, jobs)
        self.share_out(jobs if job.cpus else [job], jobs)

    def _give(self, job: Job, jobs: Collection[Job]) -> None:
        def refuse(reason: object) -> None:
            job.note("not-applied", f"no CPU set of its own: {reason}")

        if job.bound or job.cgroup is None:
            refuse("its scheduler binds it" if job.bound else "the job has no cgroup")
            return
        nodes, claims = numa.nodes(), [_claim(other) for other in jobs if other.cpus]
        placement = choose(nodes, claims, self._system, job.allocation.cpus, _reservation(job))
        if placement is None:
            refuse(f"fewer than {job.allocation.cpus} CPUs are free")
            return
        try:
            job.cgroup.confine(placement.cpus)
        except OSError as error:
            refuse(error.strerror or error)
            return
        job.cpus = placement.cpus
        job.note("cpu-set", f"CPUs {','.join(map(str, job.cpus))} to itself")
        if placement.far >= MIB and len(nodes) > 1:
            lack = format_mib(placement.far / MIB)
            job.note("far-memory", f"there is no room beside its CPUs for {lack} of its reservation")

    def share_out(self, affected: Iterable[Job], jobs: Collection[Job]) -> None:
        """Confine the `affected` jobs that have no CPUs of their own to those that none of `jobs` has taken."""
        self._confining |= any(job.cpus for job in jobs)
        if not self._confining:
            return
        online = online_cpus()
        rest = online.difference(self._system, *(job.cpus for job in jobs)) or self._system or online
        for job in affected:
            if job.cgroup and not job.cpus and not job.bound and job.allocation.enforced:
                with contextlib.suppress(OSError):
                    job.cgroup.confine(rest)
