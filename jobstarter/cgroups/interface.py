"""The interface to a job's cgroup, which v1.py and v2.py implement, and the freezing of a job through it."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from jobcore.tag import IoLimit
from jobstarter.cgroups.hierarchy import membership, scheduler_part, subtree
from jobstarter.kernel import procfs

# Waits for the pipe from the sidecar to close, which only the sidecar's death does.
# Meanwhile it pushes the job's pages out: left to the kernel, they go no sooner than those of the jobs that run.
_WATCHDOG = """trap "" HUP INT TERM; word=$1 evictor=$2 amount=$3; shift 3
read -r _ && { echo "$amount" >"$evictor" & }
read -r _; kill -KILL $!; for file do echo "$word" >"$file"; done"""


@dataclass(frozen=True)
class Memory:
    """A cgroup's memory, in bytes."""

    resident: int  # anonymous and shared
    swapped: int  # and not also resident
    other: int  # page cache and the kernel's own
    peak: Optional[int]  # of resident and other together
    pool: Optional[int] = None  # of `other`, its compressed pages in zswap; None where the kernel does not charge them
    kernel: int = 0  # of `other`, what the kernel cannot reclaim, such as page tables
    shared: int = 0  # of `resident`, what is in tmpfs or is shared memory


@dataclass(frozen=True)
class MemoryPool:
    """The memory that a job shares with its neighbours: the machine's, or that of a limited cgroup above it."""

    name: str
    limit: int
    swap: int
    available: int


@dataclass(frozen=True)
class Switch:
    """A cgroup's file that stops or slows its processes, and the words that turn that on and off."""

    file: Path
    on: str
    off: str


@dataclass(frozen=True)
class Placing:
    """The paths by which a restarted sidecar finds a job's cgroup again."""

    home: tuple[tuple[str, str], ...]  # where the job was when it registered, in each hierarchy
    own: str  # the job's cgroup in each hierarchy in which its scheduler has made none


class Cgroup(abc.ABC):
    """A job's cgroup: its scheduler's where there is one, and otherwise jobfit's own. Sizes are in bytes.

    A setter raises OSError where the kernel refuses. A reader gives an empty result for a cgroup that is gone.
    """

    memory_hierarchy: str

    def __init__(self, points: dict[str, Path], placing: Placing) -> None:
        self.placing = placing
        self._points, self._home = points, dict(placing.home)
        self._paths = {name: self._schedulers(name) or placing.own for name in points}
        self.name = self._paths[self.memory_hierarchy]
        self._memory = self._directory(self.memory_hierarchy)

    @property
    def memory_directory(self) -> Path:
        """The directory that holds the job's memory limits."""
        return self._memory

    def _schedulers(self, hierarchy: str) -> Optional[str]:
        path = scheduler_part(self._home.get(hierarchy, ""))
        with contextlib.suppress(OSError):  # a user can give such a name to a cgroup that is delegated to them
            if path and (self._points[hierarchy] / path[1:]).stat().st_uid != 0:
                return None
        return path

    def _directory(self, hierarchy: str) -> Path:
        if hierarchy not in self._points:
            raise FileNotFoundError(f"the {hierarchy} controller is not mounted")
        return self._points[hierarchy] / self._paths[hierarchy][1:]

    def _is_own(self, hierarchy: str) -> bool:
        return self._paths.get(hierarchy) == self.placing.own

    def _ancestors(self) -> list[Path]:
        """Return the directories of the memory cgroup's ancestors, nearest first, without the root."""
        return list(self._memory.parents)[: self.name.count("/") - 1]

    def processes(self) -> set[int]:
        return {int(pid) for path in subtree(self._memory) for pid in procfs.read(path / "cgroup.procs").split()}

    def holds_only_the_job(self) -> bool:
        """Return whether jobfit made the cgroup. A scheduler's may hold the scheduler's processes too."""
        return self._is_own(self.memory_hierarchy)

    def remove(self) -> bool:
        """Remove the cgroups that jobfit made. Returns False if that must be tried again.

        Processes that the job left running are moved back to where it came from.
        """
        removed = True
        for hierarchy, point in self._points.items():
            directory = self._directory(hierarchy)
            if self._is_own(hierarchy) and directory.is_dir():
                for path in reversed(list(subtree(directory))):
                    for pid in procfs.read(path / "cgroup.procs").split():
                        _move_to_first(int(pid), [point / self._home.get(hierarchy, "/")[1:], point])
                    with contextlib.suppress(OSError):
                        path.rmdir()
                removed &= not directory.exists()
        return removed

    def freezers(self, roots: Iterable[int]) -> list[Switch]:
        """Return the freezers of the cgroups in this job that hold the processes `roots`.

        Under Slurm these are the tasks' own cgroups, since slurmstepd must keep running to pass signals on.
        """
        return self._switches(roots, *self._freezer())

    def brakes(self, roots: Iterable[int], *, join: bool = False) -> list[Switch]:
        """Return the CPU quotas of the cgroups that hold `roots`. With `join`, the job first gets a CPU controller."""
        if join:
            self._cpu_directory()
        return self._switches(roots, *self._brake())

    def _switches(self, roots: Iterable[int], hierarchy: str, file: str, on: str, off: str) -> list[Switch]:
        if hierarchy not in self._points:
            return []
        job = self._paths[hierarchy]
        paths = {dict(membership(pid)).get(hierarchy, "") for pid in roots}
        inside = sorted(path for path in paths if f"{path}/".startswith(f"{job}/"))
        return [Switch(self._points[hierarchy] / path[1:] / file, on, off) for path in inside]

    def memory_pool(self) -> MemoryPool:
        """Return the memory that the job shares with others: the machine's, or its tightest ancestor's."""
        tightest = machine_pool()
        for directory in self._ancestors():
            limit, swap = self._limits(directory)
            if limit is not None and limit < tightest.limit and (memory := self._read_memory(directory)):
                limit = min(limit, self._resident_cap(directory) or limit)
                swap = tightest.swap if swap is None else min(swap, tightest.swap)
                available = min(limit - memory.resident - memory.kernel, tightest.available)
                tightest = MemoryPool(directory.name, limit, swap, available)
        return tightest

    def memory(self) -> Optional[Memory]:
        return self._read_memory(self._memory)

    def memory_limit(self) -> Optional[int]:
        return self._limits(self._memory)[0]

    def pass_protection_down(self) -> None:  # noqa: B027
        """Set the ancestors' memory protection to cover their jobs', on a cgroup version that needs it."""

    def partial_evictor(self) -> Optional[Path]:
        """Return the file that pushes a part of the job's memory out, or None if the kernel has none."""
        return None

    def limit_pool(self, limit: int) -> None:  # noqa: B027
        """Let zswap keep at most so much of the job in memory, where the kernel can. The rest goes to the disk."""

    def _resident_cap(self, directory: Path) -> Optional[int]:
        """Return a cgroup's resident cap, on a version that keeps it apart from the hard limit."""
        return None

    def pressure_s(self) -> dict[str, float]:
        """Return the seconds in which some task waited for cpu, memory or io, where the kernel has PSI."""
        return {}

    @abc.abstractmethod
    def add(self, pid: int) -> None:
        """Move the process in, unless its scheduler has already put it in a cgroup of the job's."""

    @abc.abstractmethod
    def enclose(self, limit: Optional[int]) -> None:
        """Make this cgroup a parent for jobs, with this much memory for them all and the rest in swap."""

    @abc.abstractmethod
    def evictor(self) -> Path:
        """Return the file to which writing a number of bytes pushes that many out of memory. The write blocks."""

    @abc.abstractmethod
    def fingerprint(self) -> bytes:
        """Return a value that is cheap to read, and changes whenever the job's memory does."""

    def resident_by_node(self) -> dict[int, int]:
        """Return the job's anonymous and shared memory on each NUMA node, where the kernel tells it."""
        return {}

    @abc.abstractmethod
    def oom_kills(self) -> int:
        """Return how many of the job's processes the OOM killer has killed."""

    @abc.abstractmethod
    def hit_own_limit(self) -> bool:
        """Return whether the job has reached a limit of its own, as opposed to the node running out."""

    def hit_outermost_limit(self) -> bool:
        """Return whether the job has reached its whole cgroup's limit, and not only that of a step."""
        return self.hit_own_limit()

    @abc.abstractmethod
    def waits_at_resident_cap(self, cap: int) -> bool:
        """Return whether the kernel holds the job back because it cannot get it under its cap."""

    @abc.abstractmethod
    def swaps(self) -> bool:
        """Return whether the job's swappiness lets the kernel move its memory to swap."""

    @abc.abstractmethod
    def why_no_resident_cap(self, cap: int, lockable: float, *, has_gpus: bool) -> Optional[str]:
        """Say why a cap could not work on a job whose processes may lock so many bytes, or return None if it can."""

    @abc.abstractmethod
    def protect(self, reservation: int) -> None:
        """Have the kernel reclaim from other jobs first while this one is within `reservation`."""

    @abc.abstractmethod
    def limit_io(self, limit: IoLimit) -> None:
        """Throttle the job's reads and writes on each local disk."""

    @abc.abstractmethod
    def limit_processes(self, count: int) -> None: ...

    @abc.abstractmethod
    def confine(self, cpus: Collection[int]) -> None:
        """Let the job run only on these CPUs."""

    @abc.abstractmethod
    def weigh(self, weight: int) -> None:
        """Set the job's share of CPUs that are contended, on the scale of cpu.weight."""

    @abc.abstractmethod
    def _cpu_directory(self) -> Path:
        """Give the job the CPU controller, and return the directory that has its files."""

    @abc.abstractmethod
    def _brake(self) -> tuple[str, str, str, str]:
        """Return the hierarchy of the CPU quota, its file, and the words for the least quota and for none."""

    @abc.abstractmethod
    def _freezer(self) -> tuple[str, str, str, str]:
        """Return the freezer's hierarchy, its file, and the words that freeze and thaw."""

    @abc.abstractmethod
    def _read_memory(self, directory: Path) -> Optional[Memory]: ...

    @abc.abstractmethod
    def _limits(self, directory: Path) -> tuple[Optional[int], Optional[int]]:
        """Return a cgroup's limits on memory and on swap, with None for no limit."""


def _move_to_first(pid: int, directories: list[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            procfs.write(directory / "cgroup.procs", pid)
            return


class Freeze:
    """A frozen job, with a watchdog process that thaws it if the sidecar dies."""

    def __init__(self, freezers: list[Switch], evictor: Path, resident: int) -> None:
        """Freeze the job, and push `resident` bytes of it out of memory through `evictor`.

        Raises OSError, with the job left running, if it cannot be frozen.
        """
        if not freezers:
            raise FileNotFoundError("the job has no freezer cgroup")
        self._freezers = freezers
        arguments = (freezers[0].off, evictor, resident, *(freezer.file for freezer in freezers))
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "jobfit-thaw", *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            for freezer in freezers:
                procfs.write(freezer.file, freezer.on)
            if self._watchdog.stdin:
                self._watchdog.stdin.write(b"frozen\n")
        except OSError:
            self.thaw()
            raise

    def thaw(self) -> None:
        switch_off(self._freezers)
        os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._watchdog.communicate()


def switch_off(switches: list[Switch]) -> None:
    for switch in switches:
        with contextlib.suppress(OSError):
            procfs.write(switch.file, switch.off)


def machine_pool() -> MemoryPool:
    machine = procfs.meminfo()
    return MemoryPool("", machine["MemTotal"], machine["SwapTotal"], machine["MemAvailable"])
