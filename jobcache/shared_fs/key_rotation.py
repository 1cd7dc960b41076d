"""Replaces the key that seals tags while jobs are in the queue. Only the collector's machine writes the ring."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Optional

from filelock import FileLock, Timeout

from jobcache.shared_fs import keys
from jobcache.shared_fs.keys import KEY_BYTES, Ring, fingerprint
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.site.paths import Places

_WAIT_S = 10.0


def rotate(places: Places, keep_s: float, *, forget_absent: bool = False) -> Ring:
    """Publish a new key, unless one waits already. The key that it replaces opens tags for `keep_s` more."""
    with _sole_writer(places):
        ring = _present_ring(places)
        if ring.waiting and forget_absent:
            for name in lacking(places, ring):
                (places.shared / keys.HOLDERS / name).unlink(missing_ok=True)
        write_ring(places, ring.with_waiting(bytes.fromhex(ring.waiting or os.urandom(KEY_BYTES).hex()), keep_s))
    keys.shared_key(places)
    return advance(places)


def advance(places: Places) -> Ring:
    """Let a waiting key seal once every machine has it, drop the expired ones, and rewrite a ring that was lost."""
    with _sole_writer(places):
        ring, now = _present_ring(places), time.time()
        if ring.waiting and not lacking(places, ring):
            ring = ring.turned(now)
        ring = ring.without_expired(now)
        if ring != keys.shared_ring(places):
            write_ring(places, ring)
            keys.shared_key(places)
    return ring


def lacking(places: Places, ring: Ring) -> list[str]:
    """Return the holder names of the machines that open tags and have not fetched the waiting key."""
    if ring.waiting is None:
        return []
    name = fingerprint(bytes.fromhex(ring.waiting)).encode()
    with places.as_account():
        return [path.name for path in finished_files(places.shared / keys.HOLDERS) if name not in path.read_bytes()]


def hosts_of(holders: list[str]) -> list[str]:
    return sorted({name.rpartition("@")[0] for name in holders})


def known_ring(places: Places) -> Optional[Ring]:
    """Return the shared ring, or this machine's copy if the shared one is missing or damaged."""
    return keys.shared_ring(places) or keys.local_ring(places)


def write_ring(places: Places, ring: Ring) -> None:
    write_atomic(places.shared / keys.RING, codec.dumps(ring).encode())


def _present_ring(places: Places) -> Ring:
    key = keys.shared_key(places)
    return (known_ring(places) or Ring.of(key)).following(key)


@contextlib.contextmanager
def _sole_writer(places: Places) -> Iterator[None]:
    try:
        with places.as_account(), FileLock(make_directory(places.private) / "rotation.lock", timeout=_WAIT_S):
            yield
    except Timeout:
        raise JobfitError(f"another process has been writing {places.shared / keys.RING}; try again") from None
