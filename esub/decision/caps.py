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


def clamp_gpus(draft: Rewrite, plan: MergedRules) -> None:
    """Before the ratios, so that the job gets CPUs only for the GPUs that it keeps."""
    for action, field in (("max_hosts", "hosts"), ("max_gpus", "gpus")):
        cap = getattr(plan.actions, action)
        if cap and number(draft.now.gpus) and plan.source[action].clamp and _exceeds(getattr(draft.now, field), cap):
            _clamp(draft, field, cap, plan.source[action].name)


def apply_caps(draft: Rewrite, plan: MergedRules) -> Optional[str]:
    """Returns the rejection, if there is one."""
    for field, action in _CAPS:
        cap = getattr(plan.actions, action)
        if cap is None or not _exceeds(amount := at_stake(draft.now, draft.request.form, field), cap):
            continue
        rule = plan.source[action]
        if not (rule.clamp and _clamp(draft, field, cap, rule.name)):
            return reject(draft, Breach(field, amount, cap, rule), _remedy(draft, plan, field, cap))
    return None


def above_caps(resources: Resources, form: Notation, plan: MergedRules) -> Iterator[Breach]:
    """Each cap that these amounts pass, whether it would reject or clamp."""
    for field, action in _CAPS:
        cap, amount = getattr(plan.actions, action), at_stake(resources, form, field)
        if cap is not None and _exceeds(amount, cap):
            yield Breach(field, amount, cap, plan.source[action])


def reject(draft: Rewrite, breach: Breach, remedy: Optional[str] = None) -> str:
    """The rejection's text, which says so where another rule set the amount."""
    draft.rejected_by = breach.rule.name
    cause = next((change for change in reversed(draft.changes) if change.field == breach.field), None)
    return breach.text(f' (set by rule "{cause.rule}": {cause.reason})' if cause else "", remedy)


def at_stake(resources: Resources, form: Notation, field: str) -> Amount:
    """The amount, or for one that is left open, what the job is sure to take. Of a range of CPUs it is the top."""
    amount: Amount = getattr(resources, field)
    if amount is not UNKNOWN:
        return amount
    on_one_host = dict(zip(("reservation_mib", "limit_mib"), form.on_one_host or ()))
    gpus = (form.gpus_each or 1) * (form.least_hosts if form.gpus_per_host else 1)
    return {"cpus": form.most_cpus, "hosts": form.least_hosts, "gpus": gpus, **on_one_host}.get(field) or UNKNOWN


def _exceeds(amount: Amount, cap: int) -> bool:
    return amount is UNLIMITED or (isinstance(amount, int) and amount > cap)


def _clamp(draft: Rewrite, field: str, cap: int, rule: str) -> bool:
    asked_more = _exceeds(getattr(draft.request.resources, field), cap)
    if field in ("cpus", "gpus") and not draft.request.form.cpus_may_shrink and asked_more:
        return False
    changed = draft.set(field, cap, rule, f"clamped to the maximum of {describe(field, cap)}", down=True)
    return changed and not _exceeds(getattr(draft.now, field), cap)


def _remedy(draft: Rewrite, plan: MergedRules, field: str, cap: int) -> Optional[str]:
    if field == "gpus" or _exceeds(getattr(draft.request.resources, field), cap) or not draft.changes:
        return None
    if field == "cpus" and plan.actions.cpus_per_gpu and draft.now.gpus is not ABSENT:
        return "Ask for fewer GPUs or less memory."
    return "Ask for less memory." if field == "cpus" else "Ask for fewer CPUs or less memory."
