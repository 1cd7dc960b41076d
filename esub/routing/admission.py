"""Applies the rules that reject or warn, and recognises a request that jobfit has already admitted and rewritten."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Optional

from esub.policy.matching import MergedRules
from esub.policy.model import PLACE_KEYS, Policy
from esub.request import Request
from esub.routing.facts import given
from esub.routing.moves import text_of
from esub.scheduler import registry
from esub.signature.digests import digest
from jobcore.records import Outcome
from jobcore.resources import UNKNOWN
from jobcore.tag import Tag

_COMPARED_AMOUNTS = ("cpus", "reservation_mib", "limit_mib", "walltime_s", "memory_mib", "hosts", "gpus")
_DIGESTED_KEYS = tuple(key for key in PLACE_KEYS if key != "admin_comment")  # jobfit adds to the comment


class Refusal(NamedTuple):
    """A rule's rejection of a job."""

    rule: str
    text: str


def refusals(request: Request, rules: MergedRules) -> Iterator[Refusal]:
    """Yield the rejections in the order of the rules. Nothing is required that the scheduler has no option for."""
    spellings = registry.get(request.scheduler).spellings
    for rule in rules.admitting:
        if rule.reject:
            yield Refusal(rule.name, f'{rule.reject} (rule "{rule.name}")')
        has = given(request) if rule.require else []
        if missing := [key for key in rule.require if key not in has and (key in spellings or not spellings)]:
            options = " and ".join(spellings.get(key, key) for key in missing)
            text = f'the job gives no {" and no ".join(missing)} (rule "{rule.name}").'
            yield Refusal(rule.name, f"{text} {rule.message or f'Add {options}.'}")


def warnings(rules: MergedRules) -> tuple[tuple[str, str], ...]:
    """Return the name and the text of each rule that warns."""
    return tuple([(rule.name, rule.warn) for rule in rules.admitting if rule.warn])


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
    return all(getattr(now, name) == getattr(granted, name) for name in _COMPARED_AMOUNTS)


def _digest(policy: Policy, request: Request) -> str:
    texts = [text_of(request, key) or "" for key in _DIGESTED_KEYS]
    more = (request.interactive, "host_list" in request.layout, request.gpu_types)
    return digest(policy.version, *texts, str(more))[:16]
