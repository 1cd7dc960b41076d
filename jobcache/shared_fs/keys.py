"""The site key, which keys the signatures; the ring of keys that seal tags; and this machine's copies of both.

A new key for tags first waits until every machine has it, then seals, and at last only opens the tags that are still
queued. `key_rotation` takes it through those stages.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Optional

from jobcache.shared_fs import mount_check
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.files import make_directory, write_atomic
from jobcore.site.paths import Places

KEY_BYTES = 32
KEEP_S = 30 * 86400  # how long a key goes on opening tags after it has stopped sealing them
RING = "tag-keys"  # its file's name, in the shared and in the private directory
HOLDERS = "key-holders"  # in the shared directory: a file for each machine, naming the keys that it has


def fingerprint(key: bytes) -> str:
    """Return a name for a key that does not give the key away."""
    return hashlib.blake2b(key=key, person=b"jobfit.keyname", digest_size=6).hexdigest()


def _check(*keys: Optional[str]) -> None:
    if any(key is not None and len(bytes.fromhex(key)) != KEY_BYTES for key in keys):
        raise ValueError(f"a key is not {KEY_BYTES} bytes long")


@dataclass(frozen=True)
class OldKey:
    """A key that no longer seals tags, and opens them until it expires."""

    key: str
    expires: float

    def __post_init__(self) -> None:
        _check(self.key)


@dataclass(frozen=True)
class Ring:
    """The cluster's keys for tags, in hexadecimal."""

    site: str  # the fingerprint of the site key, by which one that was replaced by hand is noticed
    sealing: str
    waiting: Optional[str] = None  # seals once every machine has it
    keep_s: float = KEEP_S  # for the sealing key, from then on
    old: tuple[OldKey, ...] = ()
    expired: tuple[str, ...] = ()  # fingerprints, so that a machine can tell an expired key from a lost one

    def __post_init__(self) -> None:
        _check(self.sealing, self.waiting)

    @classmethod
    def of(cls, site_key: bytes) -> Ring:
        """Return the ring of a site that has never rotated its keys, in which the site key seals the tags too."""
        return cls(fingerprint(site_key), site_key.hex())

    def all_keys(self) -> tuple[bytes, ...]:
        """Return every key that may open a tag, with the sealing one first."""
        return tuple(bytes.fromhex(key) for key in (self.sealing, self.waiting, *(old.key for old in self.old)) if key)

    def with_waiting(self, key: bytes, keep_s: float = KEEP_S) -> Ring:
        return replace(self, waiting=key.hex(), keep_s=keep_s)

    def following(self, site_key: bytes) -> Ring:
        """Return the ring for this site key. A site key that was replaced by hand waits like any new key."""
        if self.site == fingerprint(site_key):
            return self
        ring = replace(self, site=fingerprint(site_key))
        return ring if site_key.hex() == self.sealing else ring.with_waiting(site_key)

    def turned(self, now: float) -> Ring:
        """Return the ring in which the waiting key seals, and the sealing key has become an old one."""
        if self.waiting is None:
            return self
        old = (OldKey(self.sealing, now + self.keep_s), *(old for old in self.old if old.key != self.waiting))
        return replace(self, sealing=self.waiting, waiting=None, keep_s=KEEP_S, old=old)

    def without_expired(self, now: float) -> Ring:
        expired = tuple(fingerprint(bytes.fromhex(old.key)) for old in self.old if old.expires <= now)
        return replace(self, old=tuple(old for old in self.old if old.expires > now), expired=self.expired + expired)


class NoKey(mount_check.Unusable):
    """The shared directory has no site key, and this machine must not make one."""

    def __init__(self, places: Places) -> None:
        super().__init__(
            f"{places.shared} holds no site key, and a node makes none",
            "Mount it; or on a new site, run `jobfit install` or start the collector",
        )


@dataclass(frozen=True)
class _Copies:
    """What a machine keeps of the keys of the tags."""

    ring: Ring
    is_shared: bool  # false until the collector has written a ring, which the site key stands for meanwhile
    strays: tuple[OldKey, ...] = ()  # known here, and gone from the shared directory before they expired

    def all_keys(self) -> tuple[bytes, ...]:
        return (*self.ring.all_keys(), *(bytes.fromhex(stray.key) for stray in self.strays))


def local_key(places: Places) -> Optional[bytes]:
    """Return this machine's copy of the site key, or None. It needs no shared filesystem."""
    try:
        key = (places.private / "key").read_bytes()
    except OSError:
        return None
    return key if len(key) == KEY_BYTES else None


def tag_keys(places: Places) -> tuple[bytes, ...]:
    """Return this machine's copies of the keys that may open a tag, starting with the one that seals new tags."""
    copies = _read_copies(places)
    return copies.all_keys() if copies else ()


def shared_key(places: Places, *, create: bool = True) -> bytes:
    """Read the site key from the shared directory, and bring this machine's copies of all keys up to date.

    A missing key is made. With `create` false, it is made only on a machine that is a cluster by itself.
    """
    path = places.shared / "key"
    with places.as_account():
        if not path.exists():
            mount_check.require(places)
            if not create and not mount_check.stands_alone(places):
                raise NoKey(places)
            _create(places, path)
        key = path.read_bytes()
        if len(key) != KEY_BYTES:
            raise JobfitError(f"{path}: not a site key; restore it from a backup, or from {places.private}/key")
        held = _refresh(places, key, shared_ring(places))
        if key != local_key(places):
            write_atomic(places.private / "key", key)
        mount_check.remember(places)
        _confirm(places, held)
    return key


def shared_ring(places: Places) -> Optional[Ring]:
    """Read the ring from the shared directory, or return None if it is missing or damaged.

    Without it, every machine goes on with its copy, and the collector writes it anew.
    """
    try:
        return codec.loads(Ring, (places.shared / RING).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def local_ring(places: Places) -> Optional[Ring]:
    """Return this machine's copy of the ring that the collector wrote, or None if it has none."""
    copies = _read_copies(places)
    return copies.ring if copies and copies.is_shared else None


def holder_name(places: Places) -> str:
    """Return this machine's name, with a mark of the state directory, since one machine can have several."""
    return f"{os.uname().nodename}@{zlib.crc32(os.fsencode(places.state)):08x}"


@contextlib.contextmanager
def changing(places: Places) -> Iterator[None]:
    """Lock this machine's copies of the keys against its other processes. Touch nothing shared under the lock."""
    directory = os.open(make_directory(places.private), os.O_RDONLY | os.O_CLOEXEC)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield
    finally:
        os.close(directory)


def _create(places: Places, path: Path) -> None:
    mount_check.require_mounted(places)
    candidate = make_directory(places.shared) / f"key.{os.urandom(4).hex()}"
    write_atomic(candidate, local_key(places) or os.urandom(KEY_BYTES))
    with contextlib.suppress(FileExistsError):  # another machine was first
        os.link(candidate, path)
    candidate.unlink()


def _read_copies(places: Places) -> Optional[_Copies]:
    with contextlib.suppress(OSError, ValueError):
        return codec.loads(_Copies, (places.private / RING).read_bytes())
    key = local_key(places)
    return _Copies(Ring.of(key), is_shared=False) if key else None


def _refresh(places: Places, site_key: bytes, shared: Optional[Ring]) -> tuple[bytes, ...]:
    """Update this machine's copy of the keys for tags from the `shared` ring, and return all the keys that it then has.

    With no shared ring, the machine goes on with its own copy, or else with the site key. A key that has left the ring
    without expiring is kept for KEEP_S more, so that the tags of queued jobs still open.
    """
    with changing(places):
        before, now = _read_copies(places), time.time()
        written = shared or (before.ring if before and before.is_shared else None)
        ring = written.following(site_key) if written else Ring.of(site_key)
        expiry = {stray.key: stray.expires for stray in before.strays} if before else {}
        gone = [
            OldKey(key.hex(), expiry.get(key.hex(), now + KEEP_S))
            for key in (before.all_keys() if before else ())
            if key not in ring.all_keys() and fingerprint(key) not in ring.expired
        ]
        copies = _Copies(ring, written is not None, tuple(stray for stray in gone if stray.expires > now))
        if copies != before:
            write_atomic(places.private / RING, codec.dumps(copies).encode())
    return copies.all_keys()


def _confirm(places: Places, held: tuple[bytes, ...]) -> None:
    """Tell the collector which keys this machine has, if it is a machine that opens tags."""
    if not places.node.exists() and not places.submit_socket.exists():
        return
    path, names = places.shared / HOLDERS / holder_name(places), " ".join(map(fingerprint, held)).encode()
    with contextlib.suppress(OSError):
        if path.read_bytes() == names:
            return
    with contextlib.suppress(OSError):  # a full filesystem holds up a rotation, and nothing else
        write_atomic(make_directory(path.parent) / path.name, names, sync=False)
