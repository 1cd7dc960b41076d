"""The rules that reject a job for what it is or leaves out, and those that warn its user."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from esub.policy.matching import MergedRules
from esub.request import Request
from esub.routing.facts import given
from esub.scheduler import registry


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
