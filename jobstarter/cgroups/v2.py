"""Implements a job's cgroup on cgroup v2."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Optional

from jobcore.tag import IoLimit
from jobstarter.cgroups.hierarchy import UNIFIED, disks, read_number, write_to_any
from jobstarter.cgroups.interface import Cgroup, Memory
from jobstarter.kernel import numa, procfs, swap

_OVER_CAP = 1 << 20


class CgroupV2(Cgroup):
    memory_hierarchy = UNIFIED

    def add(self, pid: int) -> None:
        if self._is_own(UNIFIED):
            self._memory.mkdir(parents=True, exist_ok=True)
            self._enable("memory")
            procfs.write(self._memory / "cgroup.procs", pid)
        else:
            self._enable("memory")

    def enclose(self, limit: Optional[int]) -> None:
        self._memory.mkdir(parents=True, exist_ok=True)
        self._enable("memory")
        procfs.write(self._memory / "memory.max", limit or "max")

    def _enable(self, controller: str) -> None:
        for directory in [self._points[UNIFIED], *reversed(self._ancestors())]:
            if controller.encode() not in procfs.read(directory / "cgroup.subtree_control").split():
                procfs.write(directory / "cgroup.subtree_control", f"+{controller}")

    def evictor(self) -> Path:
        return self._memory / "memory.reclaim"  # since Linux 5.19; before, only clearing memory.low helps

    def partial_evictor(self) -> Optional[Path]:
        return self.evictor() if self.evictor().exists() else None

    def limit_pool(self, limit: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # since Linux 5.19
            procfs.write(self._memory / "memory.zswap.max", limit)

    def _resident_cap(self, directory: Path) -> Optional[int]:
        return read_number(directory / "memory.high")

    def fingerprint(self) -> bytes:
        return procfs.read(f"{self._memory}/memory.current") + procfs.read(f"{self._memory}/memory.swap.current")

    def _read_memory(self, directory: Path) -> Optional[Memory]:
        # The peak is read first: read last, it would hold growth since the other figures, which looks like a spike.
        peak = read_number(directory / "memory.peak")  # since Linux 5.19
        stat = procfs.numbers(procfs.read(directory / "memory.stat"))
        swapped = read_number(directory / "memory.swap.current") or 0
        if not stat:
            return None
        # The anonymous LRU lists hold anonymous and shared pages, mapped or not. Those also in swap are "swapcached".
        resident = stat["active_anon"] + stat["inactive_anon"] + stat["unevictable"]
        kernel = stat.get("kernel", stat["slab"] + stat["kernel_stack"] + stat.get("pagetables", 0))
        other = stat["active_file"] + stat["inactive_file"] + kernel
        fixed = max(kernel - stat["slab_reclaimable"], 0)
        swapped = max(swapped - stat.get("swapcached", 0), 0)
        return Memory(resident, swapped, other, peak, stat.get("zswap"), fixed, stat.get("shmem", 0))

    def resident_by_node(self) -> dict[int, int]:
        stat = procfs.read(self._memory / "memory.numa_stat")  # since Linux 5.10
        return numa.sum_by_node(stat, (b"active_anon", b"inactive_anon", b"unevictable"))

    def _limits(self, directory: Path) -> tuple[Optional[int], Optional[int]]:
        return read_number(directory / "memory.max"), read_number(directory / "memory.swap.max")

    def oom_kills(self) -> int:
        return procfs.numbers(procfs.read(self._memory / "memory.events")).get("oom_kill", 0)

    def hit_own_limit(self) -> bool:
        return procfs.numbers(procfs.read(self._memory / "memory.events")).get("oom", 0) > 0

    def hit_outermost_limit(self) -> bool:
        return procfs.numbers(procfs.read(self._memory / "memory.events.local")).get("oom", 0) > 0

    def pressure_s(self) -> dict[str, float]:
        totals = {
            name: re.search(rb"some .*total=(\d+)", procfs.read(self._memory / f"{name}.pressure"))
            for name in ("cpu", "memory", "io")
        }
        return {name: int(match[1]) / 1e6 for name, match in totals.items() if match}

    def waits_at_resident_cap(self, cap: int) -> bool:
        return (read_number(self._memory / "memory.current") or 0) > cap + _OVER_CAP

    def swaps(self) -> bool:
        return swap.is_wanted()

    def why_no_resident_cap(self, cap: int, lockable: float, *, has_gpus: bool) -> Optional[str]:
        if not self.swaps():
            return "vm.swappiness is 0"
        return "its cgroup may not swap" if read_number(self._memory / "memory.swap.max") == 0 else None

    def protect(self, reservation: int) -> None:
        procfs.write(self._memory / "memory.low", reservation)
        self.pass_protection_down()

    def pass_protection_down(self) -> None:
        """Set each ancestor's memory.low to the sum of its children's.

        A cgroup has only as much protection as its ancestors have. Under memory_recursiveprot their surplus goes to
        jobs that are over their reservation, so each gets the sum of its children's and no more. An ancestor that had
        more than that sum has it from the admin, and is only raised.
        """
        fall = None  # by how much the level below has just been lowered
        for directory in self._ancestors():
            present = read_number(directory / "memory.low") or 0
            needed = sum(read_number(child) or 0 for child in directory.glob("*/memory.low"))
            if needed < present and fall not in (None, present - needed):
                return
            if needed != present and procfs.read(directory / "memory.low") != b"max\n":
                with contextlib.suppress(PermissionError):  # above a delegated cgroup
                    procfs.write(directory / "memory.low", needed)
            fall = present - needed

    def limit_io(self, limit: IoLimit) -> None:
        self._enable("io")
        values = zip(("rbps", "wbps", "riops", "wiops"), vars(limit).values())
        settings = " ".join(f"{name}={value}" for name, value in values if value)
        write_to_any(self._memory / "io.max", (f"{disk} {settings}" for disk in disks()))

    def limit_processes(self, count: int) -> None:
        self._enable("pids")
        procfs.write(self._memory / "pids.max", count)

    def confine(self, cpus: Collection[int]) -> None:
        self._enable("cpuset")
        procfs.write(self._memory / "cpuset.cpus", ",".join(map(str, sorted(cpus))))

    def weigh(self, weight: int) -> None:
        procfs.write(self._cpu_directory() / "cpu.weight", weight)

    def _cpu_directory(self) -> Path:
        self._enable("cpu")
        return self._memory

    def _brake(self) -> tuple[str, str, str, str]:
        return UNIFIED, "cpu.max", "1000", "max"

    def _freezer(self) -> tuple[str, str, str, str]:
        return UNIFIED, "cgroup.freeze", "1", "0"
