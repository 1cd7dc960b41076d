"""The site key, which signs tags and keys the signatures."""

from __future__ import annotations

import contextlib
import os
from typing import Optional

from jobcache import presence
from jobcache.errors import JobfitError
from jobcache.files import make_directory, write_atomic
from jobcache.places import Places

KEY_BYTES = 32


def local_key(places: Places) -> Optional[bytes]:
    """This machine's copy, so that a service can start while the shared filesystem is away."""
    try:
        key = (places.private / "key").read_bytes()
    except OSError:
        return None
    return key if len(key) == KEY_BYTES else None


def shared_key(places: Places) -> bytes:
    """Read the cluster's key, creating it on first use, and keep a local copy."""
    path = places.shared / "key"
    with places.as_account():
        if not path.exists():
            presence.require(places)
            candidate = make_directory(places.shared) / f"key.{os.urandom(4).hex()}"
            write_atomic(candidate, local_key(places) or os.urandom(KEY_BYTES))
            with contextlib.suppress(FileExistsError):  # another machine was first
                os.link(candidate, path)
            candidate.unlink()
        key = path.read_bytes()
        if len(key) != KEY_BYTES:
            raise JobfitError(f"{path}: not a site key; restore it from a backup, or from {places.private}/key")
        if key != local_key(places):
            write_atomic(make_directory(places.private) / "key", key)
        presence.remember(places)
    return key
