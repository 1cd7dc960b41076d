"""Implements a job's cgroup on cgroup v1, where each controller has a hierarchy of its own."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Optional

from jobcore.tag import IoLimit
from jobstarter.cgroups.hierarchy import disks, read_number, subtree, write_to_any
from jobstarter.cgroups.interface import Cgroup, Memory
from jobstarter.kernel import numa, procfs

_THROTTLES = ("read_bps", "write_bps", "read_iops", "write_iops")


class CgroupV1(Cgroup):
    memory_hierarchy = "memory"
    hierarchies = ("memory", "freezer", "blkio", "pids", "cpuset", "cpu")

    def add(self, pid: int) -> None:
        """Join the memory and freezer hierarchies. The others are joined only once a limit needs them."""
        for hierarchy in self.hierarchies:
            if self._is_own(hierarchy) and (hierarchy in ("memory", "freezer") or self._directory(hierarchy).exists()):
                procfs.write(self._make(hierarchy) / "cgroup.procs", pid)

    def enclose(self, limit: Optional[int]) -> None:
        procfs.write(self._make("memory") / "memory.limit_in_bytes", limit or -1)

    def _make(self, hierarchy: str) -> Path:
        directory = self._points[hierarchy]
        for name in self._paths[hierarchy].split("/")[1:]:
            parent, directory = directory, directory / name
            directory.mkdir(exist_ok=True)
            for file in ("cpuset.cpus", "cpuset.mems") if hierarchy == "cpuset" else ():
                if not procfs.read(directory / file).strip():  # a new cpuset is empty, and takes no task
                    procfs.write(directory / file, procfs.read(parent / file).decode())
        return directory

    def _join(self, hierarchy: str) -> Path:
        directory = self._directory(hierarchy)
        if self._is_own(hierarchy) and not directory.exists():
            self._make(hierarchy)
            write_to_any(directory / "cgroup.procs", map(str, self._job_processes()))
        return directory

    def _job_processes(self) -> set[int]:
        if self.holds_only_the_job():
            return self.processes()
        return {pid for pid in self.processes() if procfs.read(f"/proc/{pid}/comm") != b"slurmstepd\n"}

    def evictor(self) -> Path:
        return self._memory / "memory.force_empty"

    def fingerprint(self) -> bytes:
        names = ("memory.usage_in_bytes", "memory.memsw.usage_in_bytes")
        return b"".join(procfs.read(f"{self._memory}/{name}") for name in names)

    def _read_memory(self, directory: Path) -> Optional[Memory]:
        peak = read_number(directory / "memory.max_usage_in_bytes")
        stat = procfs.numbers(procfs.read(directory / "memory.stat"))
        if not stat:
            return None
        resident = stat["total_active_anon"] + stat["total_inactive_anon"] + stat["total_unevictable"]
        kernel = read_number(directory / "memory.kmem.usage_in_bytes") or 0
        other = stat["total_active_file"] + stat["total_inactive_file"] + kernel
        # v1 charges a page to swap only once it has left memory, so nothing counts twice.
        return Memory(resident, stat.get("total_swap", 0), other, peak, shared=stat.get("total_shmem", 0))

    def resident_by_node(self) -> dict[int, int]:
        names = (b"hierarchical_anon", b"hierarchical_unevictable")
        pages = numa.sum_by_node(procfs.read(self._memory / "memory.numa_stat"), names)
        return {node: count * procfs.PAGE for node, count in pages.items()}

    def _limits(self, directory: Path) -> tuple[Optional[int], Optional[int]]:
        memory = read_number(directory / "memory.limit_in_bytes")
        both = read_number(directory / "memory.memsw.limit_in_bytes")
        return memory, None if memory is None or both is None else both - memory

    def oom_kills(self) -> int:
        controls = (procfs.numbers(procfs.read(path / "memory.oom_control")) for path in subtree(self._memory))
        return sum(control.get("oom_kill", 0) for control in controls)

    def hit_own_limit(self) -> bool:
        """Return whether peak usage has reached a limit in the job's cgroups. v1 counts no OOM events."""
        return any(map(_reached_limit, subtree(self._memory)))

    def hit_outermost_limit(self) -> bool:
        return _reached_limit(self._memory)

    def waits_at_resident_cap(self, cap: int) -> bool:
        return bool(procfs.numbers(procfs.read(self._memory / "memory.oom_control")).get("under_oom"))

    def swaps(self) -> bool:
        return read_number(self._memory / "memory.swappiness") != 0

    def why_no_resident_cap(self, cap: int, lockable: float, *, has_gpus: bool) -> Optional[str]:
        if not self.swaps():
            return "its cgroup's swappiness is 0"
        # Locking or pinning memory does not wait at the limit as a page fault does. It fails.
        if has_gpus:
            return "it has GPUs, whose driver would get errors under a cap on cgroup v1"
        if lockable > cap / 2:
            return "it may lock memory (ulimit -l), which would fail under a cap on cgroup v1"
        return None

    def protect(self, reservation: int) -> None:
        procfs.write(self._memory / "memory.soft_limit_in_bytes", reservation)

    def limit_io(self, limit: IoLimit) -> None:
        directory = self._join("blkio")
        for name, value in zip(_THROTTLES, vars(limit).values()):
            if value:
                write_to_any(directory / f"blkio.throttle.{name}_device", (f"{disk} {value}" for disk in disks()))

    def limit_processes(self, count: int) -> None:
        procfs.write(self._join("pids") / "pids.max", count)

    def confine(self, cpus: Collection[int]) -> None:
        procfs.write(self._join("cpuset") / "cpuset.cpus", ",".join(map(str, sorted(cpus))))

    def weigh(self, weight: int) -> None:
        procfs.write(self._cpu_directory() / "cpu.shares", weight * 1024 // 100)

    def _cpu_directory(self) -> Path:
        return self._join("cpu")

    def _brake(self) -> tuple[str, str, str, str]:
        return "cpu", "cpu.cfs_quota_us", "1000", "-1"

    def _freezer(self) -> tuple[str, str, str, str]:
        return "freezer", "freezer.state", "FROZEN", "THAWED"


def _reached_limit(directory: Path) -> bool:
    kind = "memory.memsw" if read_number(directory / "memory.memsw.limit_in_bytes") else "memory"
    limit, peak = (read_number(directory / f"{kind}.{name}_in_bytes") for name in ("limit", "max_usage"))
    return limit is not None and (peak or 0) >= 0.99 * limit
