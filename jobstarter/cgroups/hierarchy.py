"""Finds the cgroup hierarchies and a process's place in them, and reads and writes their files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Optional

from jobstarter.kernel import procfs

UNIFIED = ""  # the name of the v2 hierarchy in /proc/PID/cgroup
NO_LIMIT = 1 << 60  # v1 shows "no limit" as a number near 2**63
_SCHEDULERS = re.compile(
    r"(/.+?)/step_[^/]+(?:/.*)?|(/slurm.*/job_\d+)|(/(?:.*/)?lsf[^/]*/(?:.*/)?job\.\d[^/]*)(?:/.*)?"
)


def mounts(mountinfo: Optional[str] = None) -> dict[str, Path]:
    """Return the mount point of each v1 controller, and of v2 under the name UNIFIED."""
    found: dict[str, Path] = {}
    for line in (mountinfo or os.fsdecode(procfs.read("/proc/self/mountinfo"))).splitlines():
        head, _, tail = line.partition(" - ")
        kind, options, (root, point) = tail.split()[0], tail.split()[-1], head.split()[3:5]
        if kind in ("cgroup", "cgroup2") and root == "/":
            for name in options.split(",") if kind == "cgroup" else [UNIFIED]:
                found.setdefault(name, Path(point))
    return found


def membership(pid: int) -> tuple[tuple[str, str], ...]:
    """Return the process's cgroup in each hierarchy, as (controller, path) pairs."""
    lines = (line.split(":", 2) for line in os.fsdecode(procfs.read(f"/proc/{pid}/cgroup")).splitlines())
    return tuple((name, path) for _, names, path in lines for name in names.split(","))


def scheduler_part(path: str) -> Optional[str]:
    """Return a cgroup path down to the job's level if Slurm or LSF made it, and else None."""
    match = _SCHEDULERS.fullmatch(path)
    return match[match.lastindex or 0] if match else None


def subtree(directory: Path) -> Iterator[Path]:
    """Yield the directory and all directories below it."""
    return (Path(path) for path, _, _ in os.walk(directory))


def read_number(path: Path) -> Optional[int]:
    """Return the number in a cgroup file, or None if the file is missing or says that there is no limit."""
    text = procfs.read(path).strip()
    return int(text) if text.isdigit() and int(text) < NO_LIMIT else None


def disks() -> list[str]:
    """Return the device numbers of the whole disks. Network filesystems are beyond the I/O controller."""
    names = [name for name in os.listdir("/sys/block") if not name.startswith(("ram", "zram", "sr", "fd"))]
    return [procfs.read(f"/sys/block/{name}/dev").decode().strip() for name in names]


def write_to_any(file: Path, lines: Iterable[str]) -> None:
    """Write each line separately, and raise only if the kernel refuses all. It refuses limits on some devices."""
    errors, written = [], False
    for line in lines:
        try:
            procfs.write(file, line)
            written = True
        except OSError as error:
            errors.append(error)
    if not written:
        raise errors[0] if errors else FileNotFoundError("this machine has no disk")
