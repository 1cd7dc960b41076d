"""Applies the policy's maxima, minima and ratios. A job outside them is rejected, clamped or raised."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from esub.policy.model import Reservation, Rule
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, WORDS, Amount, Notation, Resources, describe, number
from jobcore.units import ceil_div, format_mib, round_up

_CAPS = (
    ("hosts", "max_hosts"),
    ("gpus", "max_gpus"),
    ("cpus", "max_cpus"),
    ("reservation_mib", "max_memory_mib"),
    ("limit_mib", "max_memory_mib"),
    ("walltime_s", "max_walltime_s"),
)
_MINIMA = (
    ("hosts", "min_hosts"),
    ("gpus", "min_gpus"),
    ("cpus", "min_cpus"),
    ("reservation_mib", "min_memory_mib"),
    ("walltime_s", "min_walltime_s"),
)
_MIN_ACTIONS = frozenset(action for _, action in _MINIMA)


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
            return _reject(rewrite, Breach(field, amount, cap, rule), _remedy(rewrite, rules, field, cap))
    return None


def above_caps(resources: Resources, notation: Notation, rules: MergedRules) -> Iterator[Breach]:
    """Yield each `max` that these amounts exceed, whether it would reject or clamp."""
    for field, action in _CAPS:
        cap, amount = getattr(rules.actions, action), at_stake(resources, notation, field)
        if cap is not None and _exceeds(amount, cap):
            yield Breach(field, amount, cap, rules.source[action])


def _reject(rewrite: Rewrite, breach: Breach, remedy: Optional[str] = None) -> str:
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
    if rules.source.keys().isdisjoint(_MIN_ACTIONS):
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
    if rules.source.keys().isdisjoint(_MIN_ACTIONS):
        return None
    breach = next(below_minima(rewrite.now, rewrite.request.notation, rules), None)
    return _reject(rewrite, breach) if breach else None


def without_minima(rules: MergedRules) -> MergedRules:
    """Return the rules without any `min`. The result is the same object if they have none."""
    if rules.source.keys().isdisjoint(_MIN_ACTIONS):
        return rules
    unset = {action: None for action in _MIN_ACTIONS if getattr(rules.actions, action)}
    return replace(rules, actions=replace(rules.actions, **unset)) if unset else rules


def cpus_for_gpus(rewrite: Rewrite, rules: MergedRules) -> None:
    """Raise the CPUs of a job that has too few for its GPUs. Its GPUs never follow its CPUs."""
    each, cpus = rules.actions.cpus_per_gpu, number(rewrite.now.cpus)
    if not isinstance(each, int) or rewrite.now.gpus is ABSENT:
        return
    rule, reason = rules.source["cpus_per_gpu"].name, f"{each} CPUs for each GPU"
    gpus = number(at_stake(rewrite.now, rewrite.request.notation, "gpus"))
    if gpus is None or cpus is None:
        rewrite.notes.append(f'rule "{rule}" applies no ratio: the job has no single total of CPUs')
    elif cpus < gpus * each and rewrite.request.notation.cpus_per_gpu:
        rewrite.record("cpus", gpus * each, rule, reason)
        rewrite.refit_memory(rule)
    elif cpus < gpus * each:
        rewrite.set("cpus", gpus * each, rule, reason)


def memory_for_cpus(rewrite: Rewrite, rules: MergedRules, stated_mib: Optional[int]) -> None:
    """Raise CPUs or memory, whichever is short, to the site's ratio."""
    mib_per_cpu, cpus, memory = rules.actions.memory_per_cpu_mib, number(rewrite.now.cpus), rewrite.now.memory_mib
    if not isinstance(mib_per_cpu, int):
        return
    rule, reason = rules.source["memory_per_cpu_mib"].name, f"{format_mib(mib_per_cpu)} for each CPU"
    stripped = rules.actions.reservation == Reservation.STRIP and rewrite.request.traits.reservation_is_optional
    if cpus is None or rewrite.now.reservation_mib in (UNKNOWN, UNLIMITED):
        rewrite.notes.append(f'rule "{rule}" applies no ratio: the job has no single total of CPUs or memory')
        return
    basis, need = rewrite.request.notation.reservation, (stated_mib if stripped else memory) or 0
    if need > basis.fit(cpus * mib_per_cpu, rewrite.now):
        wanted = round_up(ceil_div(need, mib_per_cpu), rewrite.request.notation.cpu_step)
        if not rewrite.set("cpus", wanted, rule, reason):
            return
        cpus = wanted
    if not stripped:
        rewrite.set("reservation_mib", cpus * mib_per_cpu, rule, reason)
