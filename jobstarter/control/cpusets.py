"""Exclusive CPU sets, placed best-fit on the NUMA topology, for jobs that their scheduler does not bind."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Optional

from jobcache.units import parse_cpu_list
from jobstarter.job import Job
from jobstarter.kernel import procfs

_SYSTEM = Path("/sys/devices/system")


def online_cpus() -> frozenset[int]:
    return parse_cpu_list(procfs.read(_SYSTEM / "cpu/online").decode())


def topology() -> list[list[int]]:
    """The CPUs of each NUMA node, with the threads of a core next to each other."""

    def core(cpu: int) -> tuple[int, int]:
        siblings = parse_cpu_list(procfs.read(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list").decode())
        return min(siblings, default=cpu), cpu

    online = online_cpus()
    nodes = [parse_cpu_list(procfs.read(path).decode()) & online for path in sorted(_SYSTEM.glob("node/node*/cpulist"))]
    return [sorted(cpus, key=core) for cpus in nodes or [online] if cpus]


def best_fit(free_by_node: Sequence[Sequence[int]], count: int) -> Optional[list[int]]:
    """Choose `count` free CPUs, or None if there are too few.

    They come from the fullest NUMA node that holds them all, or else from as few nodes as possible.
    """
    chosen: list[int] = []
    nodes = sorted(free_by_node, key=len)
    while nodes and len(chosen) < count:
        missing = count - len(chosen)
        node = next((node for node in nodes if len(node) >= missing), nodes[-1])
        nodes.remove(node)
        chosen += node[:missing]
    return chosen if len(chosen) == count else None


class CpuSets:
    """Gives jobs CPUs of their own. The other jobs share what is left, or the system's CPUs if nothing is."""

    def __init__(self, system_cpus: Collection[int]) -> None:
        self._system = frozenset(system_cpus)
        self._confining = bool(system_cpus)

    def place(self, job: Job, jobs: Collection[Job]) -> None:
        """Give a new job its own CPUs if its tag asks for that, and otherwise the shared ones. `jobs` are all here."""
        if job.ticket.controls.exclusive_cpus:
            job.note(*self._give(job, jobs))
        self.share_out(jobs if job.cpus else [job], jobs)

    def _give(self, job: Job, jobs: Collection[Job]) -> tuple[str, str]:
        if job.bound or job.cgroup is None:
            reason = "its scheduler binds it" if job.bound else "the job has no cgroup"
            return "not-applied", f"no CPU set of its own: {reason}"
        taken = self._system.union(*(other.cpus for other in jobs))
        cpus = best_fit([[cpu for cpu in node if cpu not in taken] for node in topology()], job.ticket.cpus)
        if cpus is None:
            return "not-applied", f"no CPU set of its own: fewer than {job.ticket.cpus} CPUs are free"
        try:
            job.cgroup.confine(cpus)
        except OSError as error:
            return "not-applied", f"no CPU set of its own: {error.strerror or error}"
        job.cpus = tuple(sorted(cpus))
        return "cpu-set", f"CPUs {','.join(map(str, job.cpus))} to itself"

    def share_out(self, affected: Iterable[Job], jobs: Collection[Job]) -> None:
        """Confine the `affected` jobs that have no CPUs of their own to those that none of `jobs` has taken."""
        self._confining |= any(job.cpus for job in jobs)
        if not self._confining:
            return
        online = online_cpus()
        rest = online.difference(self._system, *(job.cpus for job in jobs)) or self._system or online
        for job in affected:
            if job.cgroup and not job.cpus and not job.bound and job.ticket.enforced:
                with contextlib.suppress(OSError):
                    job.cgroup.confine(rest)
