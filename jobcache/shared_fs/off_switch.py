"""The off switch: a file on the shared filesystem, which each machine's services copy to where hooks look."""

from __future__ import annotations

import os

from jobcache.shared_fs import mount_check
from jobcore.files import make_directory, write_atomic
from jobcore.site.paths import Places


def is_off(places: Places) -> bool:
    """Return whether jobfit is switched off. It reads this machine's copy of the switch, so it never blocks."""
    return os.access(places.off, os.F_OK)


def turn(places: Places, *, off: bool) -> None:
    """Set the switch: this machine's copy first, so that it takes effect even while the shared filesystem hangs."""
    with places.as_account():
        _set_local(places, off)
        mount_check.require(places)
        if off:
            write_atomic(make_directory(places.shared) / places.shared_off.name, b"")
        else:
            places.shared_off.unlink(missing_ok=True)
        _set_local(places, off)  # a service may have copied the old position meanwhile


def follow(places: Places) -> None:
    """Copy the shared switch to this machine, if the shared directory exists. Raises if that is not mounted."""
    with places.as_account():
        mount_check.require(places)
        if places.shared.is_dir():
            _set_local(places, places.shared_off.exists())


def _set_local(places: Places, off: bool) -> None:
    if off and not is_off(places):
        write_atomic(places.off, b"", 0o644)
    elif not off and is_off(places):
        places.off.unlink(missing_ok=True)
