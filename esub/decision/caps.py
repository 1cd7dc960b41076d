"""The policy's maxima, which reject a job or clamp it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Optional

from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from esub.policy.model import Rule
from jobcore.notation import Notation
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, WORDS, Amount, Resources, describe, number

_CAPS = (
    ("hosts", "max_hosts"),
    ("gpus", "max_gpus"),
    ("cpus", "max_cpus"),
    ("reservation_mib", "max_memory_mib"),
    ("limit_mib", "max_memory_mib"),
    ("walltime_s", "max_walltime_s"),
)


class Breach(NamedTuple):
    """An amount that is above a rule's `max`, or below its `min`."""

    field: str
    amount: Amount
    bound: int
    rule: Rule
    above: bool = True

    def text(self, origin: str = "", remedy: Optional[str] = None) -> str:
        bound = describe(self.field, self.bound)
        side, way = ("above the maximum", "less") if self.above else ("below the minimum", "more")
        return (
            f"{WORDS[self.field]} {describe(self.field, self.amount)}{origin} is {side} of {bound} "
            f'(rule "{self.rule.name}"). {self.rule.message or remedy or f"Ask for {bound} or {way}."}'
        )


def hold_to_one_host(rewrite: Rewrite, rules: MergedRules) -> None:
    """Give one host to a job that leaves its hosts open under `max: {hosts: 1}`. That can make its totals known."""
    notation = rewrite.request.notation
    if rules.actions.max_hosts != 1 or rewrite.now.hosts is not UNKNOWN or notation.least_hosts > 1:
        return
    rule = rules.source["max_hosts"].name
    if rewrite.set("hosts", 1, rule, "at most one host") and notation.on_one_host:
        for field, total in zip(("reservation_mib", "limit_mib"), notation.on_one_host):
            rewrite.record(field, total, rule, "the amount for each host is now the total")
        rewrite.record("host_reservation_mib", ABSENT, rule, "the amount for each host is now the total")


def clamp_gpus(rewrite: Rewrite, rules: MergedRules) -> None:
    """Clamp the hosts and GPUs of a GPU job, before the ratios give it CPUs for the GPUs that it keeps."""
    for action, field in (("max_hosts", "hosts"), ("max_gpus", "gpus")):
        cap = getattr(rules.actions, action)
        if not (cap and number(rewrite.now.gpus)):
            continue
        if rules.source[action].clamp and _exceeds(getattr(rewrite.now, field), cap):
            _clamp(rewrite, field, cap, rules.source[action].name)


def apply_caps(rewrite: Rewrite, rules: MergedRules) -> Optional[str]:
    """Clamp what is above a clamping `max`. Return the rejection if something is above any other, or else None."""
    for field, action in _CAPS:
        cap = getattr(rules.actions, action)
        if cap is None or not _exceeds(amount := at_stake(rewrite.now, rewrite.request.notation, field), cap):
            continue
        rule = rules.source[action]
        if not (rule.clamp and _clamp(rewrite, field, cap, rule.name)):
            return reject(rewrite, Breach(field, amount, cap, rule), _remedy(rewrite, rules, field, cap))
    return None


def above_caps(resources: Resources, notation: Notation, rules: MergedRules) -> Iterator[Breach]:
    """Yield each `max` that these amounts exceed, whether it would reject or clamp."""
    for field, action in _CAPS:
        cap, amount = getattr(rules.actions, action), at_stake(resources, notation, field)
        if cap is not None and _exceeds(amount, cap):
            yield Breach(field, amount, cap, rules.source[action])


def reject(rewrite: Rewrite, breach: Breach, remedy: Optional[str] = None) -> str:
    """Record which rule rejects the job, and return the text, which names any rule that set the amount."""
    rewrite.rejected_by = breach.rule.name
    cause = next((change for change in reversed(rewrite.changes) if change.field == breach.field), None)
    return breach.text(f' (set by rule "{cause.rule}": {cause.reason})' if cause else "", remedy)


def at_stake(resources: Resources, notation: Notation, field: str) -> Amount:
    """Return the amount to compare with a limit. For an open one that is the least, but for CPUs the most."""
    amount: Amount = getattr(resources, field)
    if amount is not UNKNOWN:
        return amount
    on_one_host = dict(zip(("reservation_mib", "limit_mib"), notation.on_one_host or ()))
    gpus = (notation.gpus_each or 1) * (notation.least_hosts if notation.gpus_per_host else 1)
    open_amounts = {"cpus": notation.most_cpus, "hosts": notation.least_hosts, "gpus": gpus, **on_one_host}
    return open_amounts.get(field) or UNKNOWN


def _exceeds(amount: Amount, cap: int) -> bool:
    return amount is UNLIMITED or (isinstance(amount, int) and amount > cap)


def _clamp(rewrite: Rewrite, field: str, cap: int, rule: str) -> bool:
    asked_more = _exceeds(getattr(rewrite.request.resources, field), cap)
    if field in ("cpus", "gpus") and not rewrite.request.notation.cpus_may_shrink and asked_more:
        return False
    changed = rewrite.set(field, cap, rule, f"clamped to the maximum of {describe(field, cap)}", down=True)
    return changed and not _exceeds(getattr(rewrite.now, field), cap)


def _remedy(rewrite: Rewrite, rules: MergedRules, field: str, cap: int) -> Optional[str]:
    if field == "gpus" or _exceeds(getattr(rewrite.request.resources, field), cap) or not rewrite.changes:
        return None
    if field == "cpus" and rules.actions.cpus_per_gpu and rewrite.now.gpus is not ABSENT:
        return "Ask for fewer GPUs or less memory."
    return "Ask for less memory." if field == "cpus" else "Ask for fewer CPUs or less memory."
