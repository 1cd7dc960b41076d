"""The policy's maxima, which reject a job or clamp it."""

from __future__ import annotations

from typing import Optional

from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from jobcache.resources import ABSENT, UNKNOWN, UNLIMITED, WORDS, Amount, describe

_CAPS = (
    ("hosts", "max_hosts"),
    ("cpus", "max_cpus"),
    ("reservation_mib", "max_memory_mib"),
    ("limit_mib", "max_memory_mib"),
    ("walltime_s", "max_walltime_s"),
)


def hold_to_one_host(draft: Rewrite, plan: MergedRules) -> None:
    """A job that leaves its hosts open breaks no cap. This comes first, since it can make the totals known."""
    form = draft.request.form
    if plan.actions.max_hosts != 1 or draft.now.hosts is not UNKNOWN or form.least_hosts > 1:
        return
    rule = plan.source["max_hosts"].name
    if draft.set("hosts", 1, rule, "at most one host") and form.on_one_host:
        for field, total in zip(("reservation_mib", "limit_mib"), form.on_one_host):
            draft.record(field, total, rule, "the amount for each host is now the total")
        draft.record("host_reservation_mib", ABSENT, rule, "the amount for each host is now the total")


def apply_caps(draft: Rewrite, plan: MergedRules) -> Optional[str]:
    """Returns the rejection, if there is one."""
    for field, action in _CAPS:
        cap, amount = getattr(plan.actions, action), _at_stake(draft, field)
        if cap is None or not _exceeds(amount, cap):
            continue
        rule = plan.source[action]
        if rule.clamp and _clamp(draft, field, cap, rule.name):
            continue
        cause = next((change for change in reversed(draft.changes) if change.field == field), None)
        origin = f' (set by rule "{cause.rule}": {cause.reason})' if cause else ""
        return (
            f"{WORDS[field]} {describe(field, amount)}{origin} is above the maximum of {describe(field, cap)} "
            f'(rule "{rule.name}"). {rule.message or _remedy(draft, field, cap)}'
        )
    return None


def _at_stake(draft: Rewrite, field: str) -> Amount:
    amount: Amount = getattr(draft.now, field)
    form = draft.request.form
    if amount is not UNKNOWN:
        return amount
    on_one_host = dict(zip(("reservation_mib", "limit_mib"), form.on_one_host or ()))
    return {"cpus": form.most_cpus, "hosts": form.least_hosts, **on_one_host}.get(field) or UNKNOWN


def _exceeds(amount: Amount, cap: int) -> bool:
    return amount is UNLIMITED or (isinstance(amount, int) and amount > cap)


def _clamp(draft: Rewrite, field: str, cap: int, rule: str) -> bool:
    if field == "cpus" and not draft.request.form.cpus_may_shrink and _exceeds(draft.request.resources.cpus, cap):
        return False
    changed = draft.set(field, cap, rule, f"clamped to the maximum of {describe(field, cap)}", down=True)
    return changed and not _exceeds(getattr(draft.now, field), cap)


def _remedy(draft: Rewrite, field: str, cap: int) -> str:
    if _exceeds(getattr(draft.request.resources, field), cap) or not draft.changes:
        return f"Ask for {describe(field, cap)} or less."
    return "Ask for less memory." if field == "cpus" else "Ask for fewer CPUs or less memory."
