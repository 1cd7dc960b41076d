"""Covers a cgroup's limit files with plain files, so that what the scheduler writes there changes nothing.

Slurm sets a job's limits from its reservation at every step and every resize, before any hook runs. A cover takes those
writes, and shows programs the true limit. Each covered cgroup also gets an anchor: a bind mount of its directory
without the covers, through which jobfit reaches the kernel's files. All state is in the mount table, so it outlasts any
service.

slurmd has to receive the host's mounts, as it does under systemd.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Optional

from jobcore.service import wire
from jobstarter.kernel import mounts, procfs

HOME = Path("/run/jobfit-covers")
MEMORY, CPUSET = "memory", "cpuset"
FILES = {
    MEMORY: ("memory.max", "memory.high", "memory.swap.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"),
    CPUSET: ("cpuset.cpus",),
}
_ANCHOR = "cgroup"
_UNFINISHED_S = 60.0  # after which a cover that has no anchor is not being made any more
_TROUBLE_S = 3600.0


def kernel_directory(directory: Path, controller: str) -> Path:
    """Return the directory that has the kernel's own files of this controller: the anchor, if there is one."""
    with contextlib.suppress(OSError):
        anchor = _place(directory, controller) / _ANCHOR
        if (anchor / "cgroup.procs").exists():
            return anchor
    return directory


def is_covered(directory: Path, controller: str) -> bool:
    return kernel_directory(directory, controller) != directory


def cover(directory: Path, controller: str) -> None:
    """Cover the controller's files in a cgroup, unless they are covered already. Raises OSError."""
    if is_covered(directory, controller):
        return
    if not (directory / "cgroup.procs").exists():
        raise FileNotFoundError(f"{directory} is no cgroup")
    place = _place(directory, controller)
    (place / _ANCHOR).mkdir(parents=True, exist_ok=True)
    for name in FILES[controller]:
        if (directory / name).exists() and not is_cover(directory, name):
            (place / name).write_bytes(procfs.read(directory / name))
            (place / name).chmod(0o644)
            mounts.bind(place / name, directory / name)
    # The anchor comes last: it would receive the covers too, since mounts propagate between it and the cgroup tree.
    mounts.bind(directory, place / _ANCHOR)


def show(directory: Path, name: str, value: object) -> None:
    """Have a file's cover show this value. It does nothing to a file that is not covered."""
    text = f"{value}\n".encode()
    with contextlib.suppress(OSError):
        if is_cover(directory, name) and procfs.read(directory / name) != text:
            with open(directory / name, "r+b", 0) as file:  # not emptied first, since a program may be reading it
                file.write(text)
                file.truncate()


def sweep() -> bool:
    """Remove the covers of the cgroups that are gone, and return whether there were any covers at all."""
    names = os.listdir(HOME) if HOME.exists() else []
    for name in names:
        if not os.path.exists(f"{HOME}/{name}/{_ANCHOR}/cgroup.procs"):
            with contextlib.suppress(OSError):
                _remove(HOME / name)
    return bool(names)


def _remove(place: Path) -> None:
    anchor, files = place / _ANCHOR, [file for file in place.iterdir() if file.name != _ANCHOR]
    if anchor.exists() and anchor.stat().st_dev != place.stat().st_dev:
        if (anchor / "cgroup.procs").exists():  # another process has only just mounted it
            return
        # No path leads to a cover in a removed cgroup, but for the anchor. Looking the file up there makes the kernel
        # notice that it is gone, and drop what is mounted on it in every namespace.
        for file in files:
            os.path.exists(anchor / file.name)
        mounts.detach(anchor)
    elif time.time() - place.stat().st_mtime < _UNFINISHED_S:
        return
    for file in files:
        file.unlink()
    with contextlib.suppress(FileNotFoundError):
        anchor.rmdir()
    place.rmdir()


def _place(directory: Path, controller: str) -> Path:
    status = directory.stat()
    return HOME / f"{controller}-{status.st_dev}-{status.st_ino}"


def is_cover(directory: Path, name: str) -> bool:
    """Return whether the file of this name is a cover, and not the kernel's own."""
    return (directory / name).stat().st_dev != directory.stat().st_dev


class Coverer:
    """Covers cgroups for a sidecar: itself if it may mount, and otherwise through the limits service."""

    def __init__(self, limits_socket: Path, patience_s: float) -> None:
        self._socket, self._patience_s = limits_socket, patience_s
        self._trouble: Optional[str] = None
        self._trouble_ends = 0.0

    @property
    def trouble(self) -> Optional[str]:
        """Why the latest attempt failed, if that was within the last hour."""
        return self._trouble if time.monotonic() < self._trouble_ends else None

    def cover(self, directory: Path, controller: str, writer: Optional[int] = None) -> bool:
        """Cover the controller's files, and return whether that worked. `writer` is a process that must see it."""
        try:
            self._mount(directory, controller)
            if writer and not _sees_covers(writer, directory, controller):
                raise OSError("slurmd has a mount namespace that does not receive the host's mounts")
        except OSError as error:
            if directory.exists():
                self._trouble = f"Slurm's limits cannot be kept from falling: {error.strerror or error}"
                self._trouble_ends = time.monotonic() + _TROUBLE_S
            return False
        self._trouble = None
        return True

    def _mount(self, directory: Path, controller: str) -> None:
        with contextlib.suppress(PermissionError):
            cover(directory, controller)
            return
        request = {"op": "cover", "directory": str(directory), "controller": controller}
        try:
            reply = wire.call(self._socket, request, self._patience_s)
        except OSError:
            raise OSError("jobfit-limits.socket does not answer") from None
        if reply.get("status") != "ok":
            raise OSError(reply.get("error", "jobfit-limits refused"))
        if not is_covered(directory, controller):
            raise OSError("the sidecar does not see the mounts of jobfit-limits")


def _sees_covers(pid: int, directory: Path, controller: str) -> bool:
    seen = Path(f"/proc/{pid}/root{directory}")
    return all(is_cover(seen, name) for name in FILES[controller] if (seen / name).exists())
