"""The tag: what travels with a job from the decision to the sidecar."""

from __future__ import annotations

import base64
import hashlib
import hmac
from dataclasses import dataclass
from typing import Optional

from jobcache import codec
from jobcache.records import Reruns
from jobcache.resources import Resources

VARIABLE = "JOBFIT_TAG"
VERSION = "1"
MAX_LENGTH = 2048


@dataclass(frozen=True)
class IoLimit:
    read_bps: Optional[int] = None
    write_bps: Optional[int] = None
    read_iops: Optional[int] = None
    write_iops: Optional[int] = None


@dataclass(frozen=True)
class Controls:
    """What the sidecar is to hold the job to."""

    ceiling_mib: Optional[int] = None
    ceiling_is_limit: bool = False  # so it follows the scheduler's own value, which the owner can still change
    resident_cap_mib: Optional[int] = None
    io: Optional[IoLimit] = None
    processes: Optional[int] = None
    exclusive_cpus: bool = False
    trial_cap_mib: Optional[int] = None
    gives_way: bool = False  # on a nearly full node, it is held to its reservation
    slowdown_limit: Optional[float] = None  # beyond which its resident cap is lifted


@dataclass(frozen=True)
class Tag:
    decision_id: str
    uid: int
    signature: str
    requested: Resources
    granted: Resources
    controls: Controls = Controls()
    enforced: bool = True  # false in shadow mode, where the sidecar only measures
    freezable: bool = True
    sample_hot: bool = False
    expected_s: Optional[int] = None  # the longest run seen, from which the guard knows what the walltime can spare
    hot_mib: Optional[float] = None  # of earlier runs
    input_mib: Optional[float] = None
    amendable: bool = False  # the steward may have changed the job since
    reruns: Optional[Reruns] = None
    attempts: tuple[tuple[int, bool], ...] = ()  # see Outcome

    def seal(self, key: bytes) -> str:
        """Text with no quote, space or bar, which LSF's and Slurm's fields would cut or misread."""
        body = f"{VERSION}.{base64.urlsafe_b64encode(codec.dumps(self).encode()).rstrip(b'=').decode()}"
        return f"{body}.{_mac(key, body)}"

    @classmethod
    def open(cls, text: str, key: bytes, uid: int) -> Optional[Tag]:
        """None unless this site sealed it for this user."""
        body, _, mac = text.rpartition(".")
        version, _, payload = body.partition(".")
        if version != VERSION or len(text) > MAX_LENGTH or not text.isascii():
            return None
        if not hmac.compare_digest(mac, _mac(key, body)):
            return None
        tag = codec.loads(cls, base64.urlsafe_b64decode(payload + "=="))
        return tag if tag.uid == uid else None


def _mac(key: bytes, body: str) -> str:
    return hashlib.blake2b(body.encode(), key=key, person=b"jobfit.tag", digest_size=16).hexdigest()
