"""The tag: what travels with a job from the decision to the sidecar."""

from __future__ import annotations

import base64
import binascii
import enum
import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Optional

from jobcore import codec
from jobcore.records import Relatives, Reruns
from jobcore.resources import Resources

VARIABLE = "JOBFIT_TAG"
VERSION = "1"
MAX_LENGTH = 2048
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


@dataclass(frozen=True)
class IoLimit:
    """The most bytes and operations that a job may read and write in a second. None is no limit."""

    read_bps: Optional[int] = None
    write_bps: Optional[int] = None
    read_iops: Optional[int] = None
    write_iops: Optional[int] = None


class Keeping(enum.Enum):
    """How the sidecar keeps a Slurm job's ceiling."""

    RAISE = "raise"  # Slurm's limits are raised to it
    EXACT = "exact"  # Slurm's limits are set to it, downwards too, since AllowedRAMSpace leaves them far above
    WATCH = "watch"  # Slurm holds no limits, and the admin has asked the sidecar to end a job that passes it


@dataclass(frozen=True)
class OwnMemory:
    """The memory that a Slurm job may use, whatever is set aside for it."""

    each_mib: int  # 0 for as much as is set aside
    per: str = "host"  # host, cpus or gpus
    limit_pct: int = 100  # the hard limit, and then the swap on top, as shares of that memory
    swap_pct: int = 0
    keeping: Keeping = Keeping.RAISE
    v2_swap_pct: int = 0  # more on cgroup v2, where Slurm up to 23.02 adds the hard limit to the limit on swap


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
    ceiling_asked: bool = False  # by the policy or the site file; with no such wish the sidecar kills nothing
    own_memory: Optional[OwnMemory] = None
    kill_wait_s: Optional[int] = None  # between the scheduler's signals, where that is known
    below_demand: bool = False  # its reservation is, on purpose
    demand_mib: Optional[int] = None  # what a job that gives way is expected to reach


@dataclass(frozen=True)
class Tag:
    """What the sidecar has to know of a job's decision."""

    decision_id: str
    uid: int
    signature: str
    requested: Resources
    granted: Resources
    controls: Controls = Controls()
    enforced: bool = True  # false in shadow mode, where the sidecar only measures
    freezable: bool = True  # false for a job that a wait would hurt, which is never frozen or held once it runs
    sample_hot: bool = False
    expected_s: Optional[int] = None  # the longest run seen, from which the guard knows what the walltime can spare
    hot_mib: Optional[float] = None  # of earlier runs
    input_mib: Optional[float] = None
    amendable: bool = False  # the steward may have changed the job since
    reruns: Optional[Reruns] = None
    attempts: tuple[tuple[int, bool], ...] = ()  # of a walltime plan: each request, and whether it ends in a checkpoint
    memory_per: Optional[str] = None  # host, cpus or gpus, for a Slurm job whose memory is known at submission
    relatives: Relatives = Relatives()
    own_cpus: Optional[int] = None  # what it would have had without `cpus: predicted`; None under any other policy
    admitted: Optional[str] = None  # a digest of the policy, and of the place in which it admitted the job
    may_requeue: bool = False  # by its owner's or the admin's word
    lasting: bool = False  # it may wait for other jobs or for a person, as a workflow's head job or a worker does
    estimate_s: Optional[int] = None  # the run time that jobfit has told the scheduler to expect

    def seal(self, key: bytes) -> str:
        """Sign the tag, and return it as text with no quote, space or bar, which the schedulers would misread."""
        return seal_json(codec.dumps(self), key)

    @classmethod
    def open(cls, text: str, key: bytes, uid: int) -> Optional[Tag]:
        """Return the tag in the text, or None unless it was sealed with this key for this user."""
        body, _, mac = text.rpartition(".")
        version, _, payload = body.partition(".")
        if version != VERSION or len(text) > MAX_LENGTH or not text.isascii():
            return None
        if not hmac.compare_digest(mac, _mac(key, body)):
            return None
        try:
            tag = codec.loads(cls, base64.urlsafe_b64decode(payload + "=="))
        except (ValueError, RecursionError):
            return None
        return tag if tag.uid == uid else None

    @classmethod
    def open_with_any(cls, text: str, keys: Iterable[bytes], uid: int) -> Optional[Tag]:
        """Return the tag in the text, or None unless it was sealed with one of these keys for this user."""
        return next(filter(None, (cls.open(text, key, uid) for key in keys)), None)


def seal_json(text: str, key: bytes) -> str:
    """Sign a tag that is JSON already, and return the text that travels with the job."""
    payload = binascii.b2a_base64(text.encode()).translate(_URL_SAFE, b"=\n")
    body = f"{VERSION}.{payload.decode()}"
    return f"{body}.{_mac(key, body)}"


def _mac(key: bytes, body: str) -> str:
    return hashlib.blake2b(body.encode(), key=key, person=b"jobfit.tag", digest_size=16).hexdigest()
