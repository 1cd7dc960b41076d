"""Tells a request that jobfit has already rewritten from a new one, by the tag that came with it."""

from __future__ import annotations

from typing import Optional

from esub.policy.model import PLACE_KEYS, Policy
from esub.request import Request
from esub.routing.moves import text_of
from esub.signature.digests import digest
from jobcore.records import Outcome
from jobcore.resources import UNKNOWN
from jobcore.tag import Tag

_COMPARED = ("cpus", "reservation_mib", "limit_mib", "walltime_s", "memory_mib", "hosts", "gpus")
_KEYS = tuple(key for key in PLACE_KEYS if key != "admin_comment")  # jobfit adds to the comment


def is_repeat(tag: Tag, signature: str, request: Request) -> bool:
    """Return whether the request has the tag's signature and the rewritten amounts that the tag records."""
    rewritten = tag.granted != tag.requested
    now, granted = request.resources, tag.granted
    same = granted.to_json() == now.to_json() and granted.memory_mib == now.memory_mib
    return rewritten and tag.signature == signature and same


def admission_digest(policy: Policy, placed: Request, outcome: Outcome) -> Optional[str]:
    """Return a digest for the tag of a rewritten job that the policy might refuse or move if it saw it again."""
    return _digest(policy, placed) if policy.admits and (outcome.moves or outcome.changes) else None


def is_admitted(tag: Tag, policy: Policy, request: Request) -> bool:
    """Return whether the request is exactly what this same policy made of the job that the tag was for."""
    if tag.admitted != _digest(policy, request):
        return False
    now, granted = request.resources, tag.granted
    if request.if_shared and now.cpus is UNKNOWN and granted.cpus is not UNKNOWN:  # it was given whole nodes
        now = request.if_shared[0]
    return all(getattr(now, name) == getattr(granted, name) for name in _COMPARED)


def _digest(policy: Policy, request: Request) -> str:
    texts = [text_of(request, key) or "" for key in _KEYS]
    more = (request.interactive, "host_list" in request.layout, request.gpu_types)
    return digest(policy.version, *texts, str(more))[:16]
