"""Works out a job's memory ceiling, and who enforces it."""

from __future__ import annotations

import math
from typing import NamedTuple, Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.policy.matching import MergedRules
from esub.policy.model import MemoryLimit, Multiple
from esub.scheduler import registry
from jobcore.codec import changed
from jobcore.resources import UNKNOWN, UNLIMITED, number
from jobcore.site.model import Site
from jobcore.tag import Keeping, OwnMemory


class Ceiling(NamedTuple):
    """The demand above which a job is killed, and by whom."""

    mib: Optional[int] = None
    follows_scheduler: bool = False  # it is the job's own request, which its owner can still change
    asked: bool = False  # the admin wants the sidecar to hold the job to it
    own_memory: Optional[OwnMemory] = None


def tied_limit(rewrite: Rewrite, rules: MergedRules, predict_mib: Optional[int]) -> Optional[int]:
    """Return the limit under `memory_limit:` with a size or `reservation`. A tied limit is never below R_predict."""
    if isinstance(rules.actions.memory_limit, int):
        return rules.actions.memory_limit
    reservation = number(rewrite.now.reservation_mib)
    if not reservation or reservation == rewrite.request.resources.reservation_mib:
        return reservation
    return max(reservation, predict_mib or 0)


def ceiling_of(
    rewrite: Rewrite,
    rules: MergedRules,
    site: Site,
    inputs: DecisionInputs,
    stated_mib: Optional[int],
    predict_mib: Optional[int],
) -> Ceiling:
    """Return the job's ceiling. `stated_mib` is its request before any learned value."""
    actions, mib = rules.actions, _ceiling_mib(rewrite, rules, stated_mib, predict_mib)
    tied = actions.memory_limit not in (None, MemoryLimit.KEEP, MemoryLimit.STRIP)
    by_policy = tied or actions.ceiling is not None
    asked = site.asks_for_ceilings(rewrite.request.scheduler) or (by_policy and site.node.ceilings)
    if rewrite.request.traits.has_separate_limit:
        return Ceiling(mib, isinstance(rewrite.now.limit_mib, int), asked)
    if rewrite.now.reservation_mib is UNLIMITED:
        return Ceiling(mib if asked else None, False, asked)
    follows = actions.keeps_limit or actions.ties_limit
    if allowed := registry.get(rewrite.request.scheduler).memory_limits.allowance(site, inputs.measured):
        # The scheduler's limits can be raised, but a job always has one, and it is never below the reservation.
        mib = max(mib or stated_mib or 0, rewrite.now.memory_mib or 0) or None
        own = _own_memory(rewrite, mib, allowed.keeping, allowed.limit_pct, allowed.swap_pct)
        return Ceiling(mib, True, False, changed(own, v2_swap_pct=allowed.v2_swap_pct))
    if asked and (mib or follows):
        return Ceiling(mib, follows, True, _own_memory(rewrite, mib, Keeping.WATCH, 100, 100))
    # The scheduler is not known to limit memory. Should the sidecar find limits all the same, it raises them.
    return Ceiling(own_memory=_own_memory(rewrite, stated_mib, Keeping.RAISE, 100, 100) if stated_mib else None)


def _own_memory(rewrite: Rewrite, mib: Optional[int], keeping: Keeping, limit_pct: int, swap_pct: int) -> OwnMemory:
    basis = rewrite.request.notation.reservation
    each = mib if not mib or rewrite.now.reservation_mib is UNKNOWN else basis.each(mib, rewrite.now)
    return OwnMemory(each or 0, basis.per, limit_pct, swap_pct, keeping)


def _ceiling_mib(
    rewrite: Rewrite, rules: MergedRules, stated_mib: Optional[int], predict_mib: Optional[int]
) -> Optional[int]:
    wish, reservation = rules.actions.memory_limit, number(rewrite.now.reservation_mib)
    if rewrite.request.traits.has_separate_limit:
        ceiling = number(rewrite.now.limit_mib)
    elif rules.actions.keeps_limit:
        ceiling = max(stated_mib, reservation or 0) if stated_mib else reservation
    else:
        ceiling = None if wish == MemoryLimit.STRIP else tied_limit(rewrite, rules, predict_mib)
    extra = rules.actions.ceiling
    if ceiling is None and isinstance(extra, Multiple):
        ceiling = math.ceil(extra * max(stated_mib or 0, reservation or 0)) or None
    elif ceiling is None and isinstance(extra, int):
        ceiling = max(extra, reservation or 0)
    cap = rules.actions.max_memory_mib
    return min(ceiling, cap) if ceiling and isinstance(cap, int) and rules.source["max_memory_mib"].clamp else ceiling
