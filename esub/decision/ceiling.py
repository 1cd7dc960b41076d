"""The memory that a job may use, who holds it to that, and how far its reservation can fall without touching it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.rewrite import Rewrite
from esub.decision.server_types import possible_server_types
from esub.policy.matching import MergedRules
from esub.policy.model import Actions, MemoryLimit, Multiple
from esub.request import Request
from esub.scheduler import registry
from esub.scheduler.memory_limits import Floor
from jobcore.resources import UNKNOWN, UNLIMITED, number
from jobcore.site.model import Site
from jobcore.tag import Keeping, OwnMemory


@dataclass(frozen=True)
class Ceiling:
    """The demand above which a job is killed, and by whom."""

    mib: Optional[int] = None
    follows_scheduler: bool = False  # it is the job's own request, which its owner can still change
    asked: bool = False  # the admin wants the sidecar to hold the job to it
    own_memory: Optional[OwnMemory] = None


def lowest_safe(request: Request, actions: Actions, site: Site, known: DecisionInputs, own_mib: int) -> Optional[Floor]:
    """None if any reservation will do. `own_mib` is what the job asks for."""
    if actions.memory_limit == MemoryLimit.RESERVATION:
        return None
    estimates = {name: known.measured_on(name) for name in possible_server_types(site, request.placement)}
    limits = registry.get(request.scheduler).memory_limits
    return limits.floor(site, known.measured, estimates, own_mib, starts_steps=known.starts_steps)


def tied_limit(draft: Rewrite, plan: MergedRules, predict_mib: Optional[int]) -> Optional[int]:
    """The limit under `memory_limit:` with a size or `reservation`: never below what the job is expected to use."""
    if isinstance(plan.actions.memory_limit, int):
        return plan.actions.memory_limit
    reservation = number(draft.now.reservation_mib)
    lowered = reservation != draft.request.resources.reservation_mib
    return reservation and max(reservation, (predict_mib or 0) if lowered else 0)


def ceiling_of(
    draft: Rewrite,
    plan: MergedRules,
    site: Site,
    known: DecisionInputs,
    stated_mib: Optional[int],
    predict_mib: Optional[int],
) -> Ceiling:
    """`stated_mib` is the job's request before any learned value."""
    actions, mib = plan.actions, _ceiling_mib(draft, plan, stated_mib, predict_mib)
    tied = actions.memory_limit not in (None, MemoryLimit.KEEP, MemoryLimit.STRIP)
    by_policy = tied or actions.ceiling is not None
    asked = site.asks_for_ceilings(draft.request.scheduler) or (by_policy and site.node.ceilings)
    if draft.request.traits.has_separate_limit:
        return Ceiling(mib, isinstance(draft.now.limit_mib, int), asked)
    if draft.now.reservation_mib is UNLIMITED:
        return Ceiling(mib if asked else None, False, asked)
    follows = actions.keeps_limit or actions.memory_limit == MemoryLimit.RESERVATION
    if allowed := registry.get(draft.request.scheduler).memory_limits.allowance(site, known.measured):
        # The scheduler's limits can be raised, but a job always has one, and it is never below the reservation.
        mib = max(mib or stated_mib or 0, draft.now.memory_mib or 0) or None
        own = _own_memory(draft, mib, allowed.keeping, allowed.limit_pct, allowed.swap_pct)
        return Ceiling(mib, True, False, replace(own, v2_swap_pct=allowed.v2_swap_pct))
    if asked and (mib or follows):
        return Ceiling(mib, follows, True, _own_memory(draft, mib, Keeping.WATCH, 100, 100))
    # The scheduler is not known to limit memory. Should the sidecar find limits all the same, it raises them.
    return Ceiling(own_memory=_own_memory(draft, stated_mib, Keeping.RAISE, 100, 100) if stated_mib else None)


def _own_memory(draft: Rewrite, mib: Optional[int], keeping: Keeping, limit_pct: int, swap_pct: int) -> OwnMemory:
    share = draft.request.form.reservation
    each = mib if not mib or draft.now.reservation_mib is UNKNOWN else share.each(mib, draft.now)
    return OwnMemory(each or 0, share.per, limit_pct, swap_pct, keeping)


def _ceiling_mib(
    draft: Rewrite, plan: MergedRules, stated_mib: Optional[int], predict_mib: Optional[int]
) -> Optional[int]:
    wish, reservation = plan.actions.memory_limit, number(draft.now.reservation_mib)
    if draft.request.traits.has_separate_limit:
        ceiling = number(draft.now.limit_mib)
    elif plan.actions.keeps_limit:
        ceiling = max(stated_mib, reservation or 0) if stated_mib else reservation
    else:
        ceiling = None if wish == MemoryLimit.STRIP else tied_limit(draft, plan, predict_mib)
    extra = plan.actions.ceiling
    if ceiling is None and isinstance(extra, Multiple):
        ceiling = math.ceil(extra * max(stated_mib or 0, reservation or 0)) or None
    elif ceiling is None and isinstance(extra, int):
        ceiling = max(extra, reservation or 0)
    cap = plan.actions.max_memory_mib
    return min(ceiling, cap) if ceiling and isinstance(cap, int) and plan.source["max_memory_mib"].clamp else ceiling
