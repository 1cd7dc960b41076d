"""Tells a shared filesystem that is not mounted from one that is new.

An unmounted one looks like an empty directory. What is written there is hidden when it comes back, and so lost.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Optional

from jobcore.errors import JobfitError
from jobcore.files import make_directory, write_atomic
from jobcore.site.paths import Places

FSTAB, MOUNTS = Path("/etc/fstab"), Path("/proc/self/mounts")
_NETWORK_TYPES = ("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "beegfs", "ceph", "gluster", "panfs", "weka", "sshfs")


class Unusable(JobfitError):
    """The shared directory cannot be used, for a `cause` that has a `remedy`."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause, self.remedy = cause, remedy


class Away(Unusable):
    """The shared filesystem is not mounted."""

    def __init__(self, places: Places) -> None:
        super().__init__(
            f"{places.shared} is not mounted, or has lost its key",
            "Runs wait on this machine meanwhile. Mount it; "
            f"or if it is lost for good, make it anew and copy {places.private}/key into it",
        )


def is_known(places: Places) -> bool:
    """Return whether this machine has seen the site key in this very shared directory before."""
    with contextlib.suppress(OSError):
        return (places.private / "shared-at").read_bytes() == os.fsencode(places.shared)
    return False


def remember(places: Places) -> None:
    """Note that this machine has seen the shared directory, so that an empty mount point is noticed later."""
    if not is_known(places):
        write_atomic(make_directory(places.private) / "shared-at", os.fsencode(places.shared))


def stands_alone(places: Places) -> bool:
    """Return whether this machine is a cluster by itself: its shared directory is local, in its state directory."""
    return places.shared.parent == places.state and str(places.shared) not in _mount_points(FSTAB)


def require(places: Places) -> None:
    """Raise Away if the shared directory has been here before, and is not now."""
    if is_known(places) and not (places.shared / "key").exists() and not stands_alone(places):
        raise Away(places)


def require_mounted(places: Places) -> None:
    """Raise JobfitError if fstab lists a mount that should hold the shared directory and is not mounted.

    For a machine that has never seen the key, that is the only sign that the directory is not the real one.
    """
    shared = Path(os.path.realpath(places.shared))
    above = {str(directory) for directory in (shared, *shared.parents)} - {"/"}
    for mount in sorted(above & _mount_points(FSTAB).keys()):
        if mount not in _mount_points(MOUNTS):
            raise JobfitError(f"{mount} is in {FSTAB} and is not mounted, so no site key is made there. Mount it")


def network_filesystem_of(path: Path) -> Optional[str]:
    """Return the type of the filesystem that holds the path, if that is one that several machines share."""
    real, types = Path(os.path.realpath(path)), _mount_points(MOUNTS)
    kind = next((types[str(directory)] for directory in (real, *real.parents) if str(directory) in types), "")
    return kind if kind.removeprefix("fuse.").startswith(_NETWORK_TYPES) else None


def _mount_points(table: Path) -> dict[str, str]:
    """Read each mount point and its filesystem's type from a file in the form of fstab."""
    try:
        rows = [line.split() for line in os.fsdecode(table.read_bytes()).splitlines()]
    except OSError:
        return {}
    rows = [row for row in rows if len(row) > 2 and row[0][0] != "#"]
    return {os.path.normpath(row[1].replace("\\040", " ")): row[2] for row in rows}
