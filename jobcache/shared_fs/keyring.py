"""The keys of the tags, and how one takes over from another. Nothing here touches a file.

A new key first waits until every machine has it, then seals, and at last only opens the tags that are still queued.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import Optional

KEY_BYTES = 32
KEEP_S = 30 * 86400  # how long a key goes on opening tags after it has stopped sealing them


def fingerprint(key: bytes) -> str:
    """Names a key without giving it away."""
    return hashlib.blake2b(key=key, person=b"jobfit.keyname", digest_size=6).hexdigest()


def _check(*keys: Optional[str]) -> None:
    if any(key is not None and len(bytes.fromhex(key)) != KEY_BYTES for key in keys):
        raise ValueError(f"a key is not {KEY_BYTES} bytes long")


@dataclass(frozen=True)
class OldKey:
    """One that seals no more."""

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
        """Until the first rotation, the site key seals the tags too."""
        return cls(fingerprint(site_key), site_key.hex())

    def all_keys(self) -> tuple[bytes, ...]:
        """The sealing one first."""
        return tuple(bytes.fromhex(key) for key in (self.sealing, self.waiting, *(old.key for old in self.old)) if key)

    def with_waiting(self, key: bytes, keep_s: float = KEEP_S) -> Ring:
        return replace(self, waiting=key.hex(), keep_s=keep_s)

    def following(self, site_key: bytes) -> Ring:
        """A site key that was replaced by hand takes over as any new key does."""
        if self.site == fingerprint(site_key):
            return self
        ring = replace(self, site=fingerprint(site_key))
        return ring if site_key.hex() == self.sealing else ring.with_waiting(site_key)

    def turned(self, now: float) -> Ring:
        """The waiting key seals from now on."""
        if self.waiting is None:
            return self
        old = (OldKey(self.sealing, now + self.keep_s), *(old for old in self.old if old.key != self.waiting))
        return replace(self, sealing=self.waiting, waiting=None, keep_s=KEEP_S, old=old)

    def without_expired(self, now: float) -> Ring:
        expired = tuple(fingerprint(bytes.fromhex(old.key)) for old in self.old if old.expires <= now)
        return replace(self, old=tuple(old for old in self.old if old.expires > now), expired=self.expired + expired)
