"""The memory that a job may use, who holds it to that, and how far its reservation can fall without touching it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Optional

from esub.decision.learned import DecisionInputs, possible_server_types
from esub.decision.rewrite import Rewrite
from esub.policy import Actions
from esub.policy.matching import MergedRules
from esub.request import Request
from jobcache.records import SchedulerLimits
from jobcache.resources import UNKNOWN, UNLIMITED, number
from jobcache.site import Site, SlurmConfig
from jobcache.tag import Keeping, OwnMemory
from jobcache.units import ceil_div

ROOM_FOR_STEPS_PCT = 500  # an AllowedRAMSpace of this or more is room for jobfit, and no allowance for users
ADVISED_PCT = 1000


@dataclass(frozen=True)
class Floor:
    """The lowest reservation under which a job keeps its ceiling."""

    mib: int
    reason: str


@dataclass(frozen=True)
class Ceiling:
    mib: Optional[int] = None
    follows_scheduler: bool = False  # it is the job's own request, which its owner can still change
    asked: bool = False  # the admin wants the sidecar to hold the job to it
    own_memory: Optional[OwnMemory] = None


def allowance_pct(site: Site, config: SlurmConfig) -> int:
    """The share of its request that a job may use where Slurm holds limits."""
    by_default = 100 if config.limit_pct >= ROOM_FOR_STEPS_PCT else config.limit_pct
    return min(site.slurm.allowance_pct or by_default, config.limit_pct)


def slurm_limits(site: Site, known: DecisionInputs) -> Optional[SlurmConfig]:
    """Slurm's settings if it limits memory. While it cannot be asked, site.yaml or the job's earlier runs tell."""
    if site.slurm.config:
        return site.slurm.config if site.slurm.config.constrains else None
    estimates = known.knowledge.estimates if known.knowledge else ()
    seen = any(estimate.scheduler_limits is not SchedulerLimits.NONE for estimate in estimates)
    return SlurmConfig() if site.slurm.constrain_ram or seen else None


def lowest_safe(request: Request, actions: Actions, site: Site, known: DecisionInputs, own_mib: int) -> Optional[Floor]:
    """None if any reservation will do. `own_mib` is what the job asks for."""
    if request.form.limit is not None or actions.memory_limit == "reservation":
        return None
    if site.slurm.config and site.slurm.config.forbids_lowering:
        return Floor(own_mib, site.slurm.config.forbids_lowering)
    config = slurm_limits(site, known)
    if config is None:
        return None
    steps = "it starts steps" if known.starts_steps else None
    for name in possible_server_types(site, request.placement):
        estimate = known.knowledge.on(name) if known.knowledge else None
        if estimate is None:
            return Floor(
                own_mib, f"no sidecar has measured it on server type {name}, so none may be there to raise its limits"
            )
        if estimate.scheduler_limits is SchedulerLimits.FIXED:
            return Floor(own_mib, f"the sidecar cannot raise Slurm's limits on server type {name}")
        if estimate.steps is not False:
            steps = steps or ("its earlier runs started steps" if estimate.steps else "it may start steps")
    if steps is None:
        return None
    # At each new step Slurm sets the job's limit from its reservation again, and what lies above that is killed.
    swap_pct = config.swap_pct or 0
    mib = ceil_div(own_mib * (allowance_pct(site, config) + swap_pct), config.limit_pct + swap_pct)
    return Floor(
        mib, f"{steps}, and at each Slurm limits it to {config.limit_pct}% of its reservation (AllowedRAMSpace)"
    )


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
    tied = actions.memory_limit not in (None, "keep", "strip")
    by_policy = tied or actions.ceiling is not None
    asked = site.asks_for_ceilings(draft.request.scheduler) or (by_policy and site.node.ceilings)
    if draft.request.form.limit is not None:
        return Ceiling(mib, isinstance(draft.now.limit_mib, int), asked)
    if draft.now.reservation_mib is UNLIMITED:
        return Ceiling(mib if asked else None, False, asked)
    follows = actions.memory_limit in (None, "keep", "reservation")
    if config := slurm_limits(site, known):
        # Slurm's limits can be raised, but a job always has one, and it is never below the reservation.
        mib = max(mib or stated_mib or 0, draft.now.memory_mib or 0) or None
        limit_pct = allowance_pct(site, config)
        swap_pct = (config.swap_pct or 0) + limit_pct * config.swap_includes_limit
        keeping = Keeping.EXACT if limit_pct < config.limit_pct else Keeping.RAISE
        return Ceiling(mib, True, False, _own_memory(draft, mib, keeping, limit_pct, swap_pct))
    if asked and (mib or follows):
        return Ceiling(mib, follows, True, _own_memory(draft, mib, Keeping.WATCH, 100, 100))
    # Slurm is not known to limit memory. Should the sidecar find limits all the same, it raises them.
    return Ceiling(own_memory=_own_memory(draft, stated_mib, Keeping.RAISE, 100, 100) if stated_mib else None)


def _own_memory(draft: Rewrite, mib: Optional[int], keeping: Keeping, limit_pct: int, swap_pct: int) -> OwnMemory:
    share = draft.request.form.reservation
    each = mib if not mib or draft.now.reservation_mib is UNKNOWN else share.each(mib, draft.now)
    return OwnMemory(each or 0, share.per, limit_pct, swap_pct, keeping)


def _ceiling_mib(
    draft: Rewrite, plan: MergedRules, stated_mib: Optional[int], predict_mib: Optional[int]
) -> Optional[int]:
    wish, reservation = plan.actions.memory_limit, number(draft.now.reservation_mib)
    if draft.request.form.limit is not None:
        ceiling = number(draft.now.limit_mib)
    elif wish in (None, "keep"):
        ceiling = max(stated_mib, reservation or 0) if stated_mib else reservation
    else:
        ceiling = None if wish == "strip" else tied_limit(draft, plan, predict_mib)
    extra = plan.actions.ceiling
    if ceiling is None and isinstance(extra, float):
        ceiling = math.ceil(extra * max(stated_mib or 0, reservation or 0)) or None
    elif ceiling is None and isinstance(extra, int):
        ceiling = max(extra, reservation or 0)
    cap = plan.actions.max_memory_mib
    return min(ceiling, cap) if ceiling and isinstance(cap, int) and plan.source["max_memory_mib"].clamp else ceiling
