"""Gives CPUs of their own to jobs that their scheduler does not bind, so that their memory can lie beside them.

The kernel puts a page on the NUMA node of the CPU that first touches it, and on the nearest other node once that is
full. So each CPU of a job is taken to bring an equal part of the job's reservation to its node. Memory is never bound
with cpuset.mems: the kernel would kill the job there while other nodes had room.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcore.units import MIB, format_mib
from jobstarter.job import Job
from jobstarter.kernel import numa
from jobstarter.kernel.numa import NumaNode


@dataclass(frozen=True)
class Claim:
    """A running job's own CPUs, and the bytes of its reservation that it has yet to take."""

    cpus: Collection[int]
    untouched: int


@dataclass(frozen=True)
class Placement:
    cpus: tuple[int, ...]
    far: int  # the bytes of its reservation for which there is no room beside them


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


def choose(
    nodes: Sequence[NumaNode], claims: Collection[Claim], held_back: Collection[int], count: int, reservation: int
) -> Optional[Placement]:
    """Place a job of `count` CPUs and `reservation` bytes beside the `claims`. None if too few CPUs are free."""
    taken = set(held_back).union(*(claim.cpus for claim in claims))
    free = [[cpu for cpu in node.cpus if cpu not in taken] for node in nodes]
    if sum(map(len, free)) < count:
        return None
    each = max(reservation // count, 1)
    room = _room_left(nodes, [node.free + node.cache for node in nodes], claims)
    # The kernel goes to another node before it drops page cache, so memory that is free already is the better kind.
    unused = [max(left - node.cache, 0) for node, left in zip(nodes, room)]
    fits = [cpus for spare in (unused, room) if (cpus := _fit_with_memory(free, spare, count, each))]
    cpus = min(fits, key=lambda cpus: _spread(nodes, cpus)) if fits else _least_far(free, room, count, each)
    wanted = _shares(nodes, Claim(cpus, reservation))
    return Placement(tuple(sorted(cpus)), sum(max(want - left, 0) for want, left in zip(wanted, room)))


def _shares(nodes: Sequence[NumaNode], claim: Claim) -> list[int]:
    """Return the bytes that the claim wants of each node."""
    own = set(claim.cpus)
    return [claim.untouched * len(own.intersection(node.cpus)) // len(own) for node in nodes]


def _room_left(nodes: Sequence[NumaNode], available: Sequence[int], claims: Iterable[Claim]) -> list[int]:
    """Return the bytes that each node will have left once the claims are taken up and have spilled over."""
    room = list(available)
    for claim in claims:
        room = [left - want for left, want in zip(room, _shares(nodes, claim))]
    for at, node in enumerate(nodes):
        for _, other in sorted(zip(node.distances, range(len(nodes)))):
            spilled = max(min(-room[at], room[other]), 0)
            room[at] += spilled
            room[other] -= spilled
    return [max(left, 0) for left in room]


def _fit_with_memory(free: Sequence[Sequence[int]], room: Sequence[int], count: int, each: int) -> Optional[list[int]]:
    """Choose CPUs only where their node has memory for them. Of nodes that fit alike, the roomier wins."""
    roomiest_first = sorted(zip(free, room), key=lambda node: -node[1])
    return best_fit([cpus[: left // each] for cpus, left in roomiest_first], count)


def _least_far(free: Sequence[Sequence[int]], room: Sequence[int], count: int, each: int) -> list[int]:
    """Choose CPUs one by one: where most of a CPU's memory fits, and on a tie beside the CPUs already chosen."""
    used = [0] * len(free)

    def merit(at: int) -> tuple[int, int, int]:
        return min(max(room[at] - used[at] * each, 0), each), used[at], len(free[at])

    for _ in range(count):
        used[max((at for at, cpus in enumerate(free) if used[at] < len(cpus)), key=merit)] += 1
    return [cpu for cpus, taken in zip(free, used) for cpu in cpus[:taken]]


def _spread(nodes: Sequence[NumaNode], cpus: Collection[int]) -> int:
    return sum(not set(node.cpus).isdisjoint(cpus) for node in nodes)


def _reservation(job: Job) -> int:
    return (job.allocation.reservation_mib or 0) * MIB


def _claim(job: Job) -> Claim:
    """Return a job's claim, from its present reservation and a fresh reading, so that it holds after any change."""
    memory = job.cgroup.memory() if job.cgroup else None
    return Claim(job.cpus, max(_reservation(job) - (memory.resident if memory else 0), 0))


class CpuSets:
    """Gives jobs CPUs of their own. The other jobs share what is left, or the system's CPUs if nothing is."""

    def __init__(self, system_cpus: Collection[int]) -> None:
        self._system = frozenset(system_cpus)
        self._confining = bool(system_cpus)

    def place(self, job: Job, jobs: Collection[Job]) -> None:
        """Give a new job its own CPUs if its tag asks, and otherwise the shared ones. `jobs` are all on the node."""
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
        """Confine the `affected` jobs that have no CPUs of their own to the CPUs that none of `jobs` has taken."""
        self._confining |= any(job.cpus for job in jobs)
        if not self._confining:
            return
        online = numa.online_cpus()
        rest = online.difference(self._system, *(job.cpus for job in jobs)) or self._system or online
        for job in affected:
            if job.cgroup and not job.cpus and not job.bound and job.allocation.enforced:
                with contextlib.suppress(OSError):
                    job.cgroup.confine(rest)
