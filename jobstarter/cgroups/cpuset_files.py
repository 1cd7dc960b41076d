"""Reads and widens the CPU sets in which a scheduler has confined a job and its steps."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from jobcore.units import parse_cpu_list
from jobstarter.cgroups import covers, hierarchy
from jobstarter.kernel import procfs

_CPUS = "cpuset.cpus"


@dataclass(frozen=True)
class CpusetFiles:
    """The cgroups from a job's own down to that of one of its processes."""

    directories: tuple[Path, ...]

    @classmethod
    def of(cls, pid: int) -> Optional[CpusetFiles]:
        """Return the process's cgroups, or None unless its scheduler confines its job with a CPU set."""
        points = hierarchy.mounts()
        name = "cpuset" if "cpuset" in points else hierarchy.UNIFIED
        path = dict(hierarchy.membership(pid)).get(name, "")
        top = hierarchy.scheduler_part(path)
        if top is None or name not in points:
            return None
        job, inner = points[name] / top[1:], points[name] / path[1:]
        # A user can give such names to cgroups that are delegated to them.
        if not _read(job / _CPUS) or job.stat().st_uid != 0:
            return None
        return cls(tuple(each for each in (*reversed(inner.parents), inner) if each.is_relative_to(job)))

    @property
    def job(self) -> Path:
        return self.directories[0]

    def usable(self) -> frozenset[int]:
        """Return the CPUs that the scheduler's jobs may have."""
        return _read(self.job.parent / f"{_CPUS}.effective") or _read(self.job.parent / _CPUS)

    def read(self, directory: Path) -> frozenset[int]:
        """Return the CPUs that are set in one of the cgroups. None are set in one that has all of its parent's."""
        return _read(covers.kernel_directory(directory, covers.CPUSET) / _CPUS)

    def write(self, directory: Path, cpus: Collection[int]) -> None:
        """Set the CPUs of one of the cgroups. Raises OSError."""
        text = ",".join(map(str, sorted(cpus)))
        if self.read(directory) != set(cpus):
            procfs.write(covers.kernel_directory(directory, covers.CPUSET) / _CPUS, text)
        covers.show(directory, _CPUS, text)


def _read(file: Path) -> frozenset[int]:
    return parse_cpu_list(procfs.read(file).partition(b"\0")[0].decode())
