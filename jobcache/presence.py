"""Tells a shared filesystem that is away from one that is new.

An unmounted one looks like an empty directory. What is written there is hidden when it comes back, and so lost.
"""

from __future__ import annotations

import contextlib
import os

from jobcache.errors import JobfitError
from jobcache.files import make_directory, write_atomic
from jobcache.places import Places


class Away(JobfitError):
    def __init__(self, places: Places) -> None:
        super().__init__(
            f"{places.shared} is away, or has lost its key. Runs wait on this machine meanwhile. Mount it; "
            f"or if it is lost for good, make it anew and copy {places.private}/key into it"
        )


def is_known(places: Places) -> bool:
    """Whether this machine has seen the site's key in this very place."""
    with contextlib.suppress(OSError):
        return (places.private / "shared-at").read_bytes() == os.fsencode(places.shared)
    return False


def remember(places: Places) -> None:
    if not is_known(places):
        write_atomic(make_directory(places.private) / "shared-at", os.fsencode(places.shared))


def require(places: Places) -> None:
    if places.shared.parent != places.state and is_known(places) and not (places.shared / "key").exists():
        raise Away(places)
