"""The policy's minima, which reject a job or raise it. No learned value goes below them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from esub.decision.caps import Breach, at_stake, reject
from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from jobcore.notation import Notation
from jobcore.resources import ABSENT, Resources, describe, number

_MINIMA = (
    ("hosts", "min_hosts"),
    ("gpus", "min_gpus"),
    ("cpus", "min_cpus"),
    ("reservation_mib", "min_memory_mib"),
    ("walltime_s", "min_walltime_s"),
)
_ACTIONS = frozenset(action for _, action in _MINIMA)


def below_minima(resources: Resources, notation: Notation, rules: MergedRules) -> Iterator[Breach]:
    """Yield each `min` that these amounts are below. Absent memory or time breaks none, but absent GPUs do."""
    for field, action in _MINIMA:
        if (least := getattr(rules.actions, action)) is None:
            continue
        amount = at_stake(resources, notation, field)
        if field == "reservation_mib" and resources.memory_mib:
            amount = resources.memory_mib
        if (isinstance(amount, int) and amount < least) or (field == "gpus" and amount is ABSENT):
            yield Breach(field, amount, least, rules.source[action], above=False)


def raise_to_minima(rewrite: Rewrite, rules: MergedRules) -> None:
    """Raise an amount to its `min` if the rule clamps, or if only jobfit has made the amount too low."""
    notation = rewrite.request.notation
    if rules.source.keys().isdisjoint(_ACTIONS):
        return
    for field, _, least, rule, _ in below_minima(rewrite.now, notation, rules):
        own_fault = any(each.field == field for each in below_minima(rewrite.request.resources, notation, rules))
        if field == "hosts" or (own_fault and not rule.clamp):  # more hosts would need more tasks
            continue
        reason = f"raised to the minimum of {describe(field, least)}"
        on_each_host = field == "reservation_mib" and number(rewrite.now.host_reservation_mib)
        rewrite.set("host_reservation_mib" if on_each_host else field, least, rule.name, reason)
        if field == "reservation_mib" and own_fault and (number(rewrite.now.limit_mib) or least) < least:
            rewrite.set("limit_mib", least, rule.name, reason)


def check_minima(rewrite: Rewrite, rules: MergedRules) -> Optional[str]:
    """Return the rejection of a job that is below a `min`, or None."""
    breach = next(below_minima(rewrite.now, rewrite.request.notation, rules), None)
    return reject(rewrite, breach) if breach else None


def without_minima(rules: MergedRules) -> MergedRules:
    """Return the rules without any `min`. The result is the same object if they have none."""
    if rules.source.keys().isdisjoint(_ACTIONS):
        return rules
    unset = {action: None for action in _ACTIONS if getattr(rules.actions, action)}
    return replace(rules, actions=replace(rules.actions, **unset)) if unset else rules
