"""The decision: a pure function of the request, the matching rules, the site and what is known."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.caps import apply_caps, clamp_gpus, hold_to_one_host
from esub.decision.ceiling import Ceiling, ceiling_of, lowest_safe, tied_limit
from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import bounds_of
from esub.decision.minima import check_minima, raise_to_minima
from esub.decision.ratios import cpus_for_gpus, memory_for_cpus
from esub.decision.rewrite import Rewrite
from esub.decision.server_types import possible_server_types
from esub.decision.sizing.cpus import size_cpus
from esub.decision.sizing.memory import HELD_BACK, Recommendation, learned_value
from esub.decision.sizing.stages import Phase, for_phase, stages_for
from esub.decision.sizing.walltime import Attempts, plan_walltime
from esub.decision.within_bounds import keep_limit_within, keep_within, why_not_lowered
from esub.policy.matching import MergedRules
from esub.policy.model import MemoryLimit, Multiple, Reservation, ResidentCap, Walltime
from esub.request import Request
from esub.scheduler import registry
from jobcore.records import Outcome, Source
from jobcore.resources import ABSENT, UNKNOWN, number
from jobcore.site.model import Site
from jobcore.tag import Controls, IoLimit
from jobcore.units import format_mib

_WORTH_AN_ATTEMPT = 0.9  # of the whole job's reservation


@dataclass(frozen=True)
class Decision:
    """What the scheduler is to grant, and what the sidecar is to hold the job to."""

    outcome: Outcome
    controls: Controls
    own_cpus: Optional[int] = None  # as in a Run


def decide(request: Request, plan: MergedRules, site: Site, known: DecisionInputs) -> Decision:
    """Whatever the order of the rules: defaults, reservation, CPUs, ratio, limit, bounds, and a walltime plan."""
    whole, learned = _decide(request, plan, site, known)
    stages = stages_for(request, plan.actions, site, known, learned, whole.outcome)
    if not stages or whole.outcome.rejected:
        return whole
    # Each attempt's memory is decided as a job's would be, so that every rule and every floor holds for it.
    attempts = tuple((stage.request_s, stage.checkpoint) for stage in stages)
    shares = [*(stage.share for stage in stages), 1.0]
    decided = {share: _decide(request, plan, site, known, Phase(attempts, share))[0] for share in set(shares)}
    first, sizes = decided[shares[0]], tuple(number(decided[s].outcome.granted.reservation_mib) or 0 for s in shares)
    is_planned = len(first.outcome.attempts) == len(sizes) and 0 < min(sizes) < _WORTH_AN_ATTEMPT * sizes[-1]
    if not (is_planned and all(_differs_only_in_size(each, whole) for each in decided.values())):
        return whole
    note = f"each attempt reserves the memory of its own phase: {', '.join(map(format_mib, sizes))}"
    return replace(first, outcome=replace(first.outcome, attempt_mib=sizes, notes=(*first.outcome.notes, note)))


def _differs_only_in_size(attempt: Decision, whole: Decision) -> bool:
    """Whether an attempt has the CPUs, the limit and the ceiling that the whole job would have."""
    own = whole.outcome.granted
    granted = replace(attempt.outcome.granted, reservation_mib=own.reservation_mib, walltime_s=own.walltime_s)
    return not attempt.outcome.rejected and (granted, attempt.controls) == (own, whole.controls)


def _decide(
    request: Request, plan: MergedRules, site: Site, known: DecisionInputs, phase: Optional[Phase] = None
) -> tuple[Decision, Optional[Recommendation]]:
    draft = Rewrite(request)
    hold_to_one_host(draft, plan)
    _defaults(draft, plan)
    clamp_gpus(draft, plan)
    _lift(draft, plan)
    own, bounds = draft.now, bounds_of(request, site)
    stated_mib, own_cpus = own.memory_mib, _own_cpus(draft, plan)
    if obstacle := why_not_lowered(request, own, bounds):
        known = replace(known, out_of_bounds=obstacle, reruns=None, no_reruns=obstacle)
    learned = _reservation(draft, plan, site, known, phase)
    size_cpus(draft, plan, site, known, bounds.default_walltime_s)
    _lift(draft, plan)
    memory_for_cpus(draft, plan, stated_mib)
    raise_to_minima(draft, plan)
    _reserve_stripped_limit(draft, plan)
    if plan.actions.allows_cpus(number(draft.now.cpus)):  # if not, the policy's `max` is to refuse or clamp it
        keep_within(draft, own, bounds)
    _limit(draft, plan, learned)
    keep_limit_within(draft, bounds)
    if rejected := apply_caps(draft, plan) or check_minima(draft, plan):
        notes = tuple(dict.fromkeys(draft.notes))
        outcome = Outcome(request.resources, notes=notes, rejected=rejected, rejected_by=draft.rejected_by)
        return Decision(outcome, Controls()), learned
    attempts = _walltime(draft, plan, site, known, phase.attempts if phase else ())
    ceiling = ceiling_of(draft, plan, site, known, stated_mib, learned.predict_mib if learned else None)
    controls = _controls(draft, plan, site, ceiling, learned)
    changes = tuple(c for c in draft.changes if getattr(draft.now, c.field) != getattr(request.resources, c.field))
    outcome = Outcome(
        granted=draft.now,
        changes=changes,
        notes=tuple(dict.fromkeys(draft.notes)),
        ceiling_mib=controls.ceiling_mib,
        attempts=attempts,
        not_below_demand=learned.not_below_demand if learned else None,
    )
    return Decision(outcome, controls, own_cpus), learned


def _lift(draft: Rewrite, plan: MergedRules) -> None:
    """Before sizing, so that the job's own request has it, and again after, so that no learned value is lower."""
    raise_to_minima(draft, plan)
    cpus_for_gpus(draft, plan)


def _own_cpus(draft: Rewrite, plan: MergedRules) -> Optional[int]:
    cpus, cap = number(draft.now.cpus), plan.actions.max_cpus
    if cpus is None or not plan.actions.sizes_cpus:
        return None
    return min(cpus, cap) if isinstance(cap, int) else cpus


def _defaults(draft: Rewrite, plan: MergedRules) -> None:
    actions, asked = plan.actions, draft.now
    for field, action, missing in (
        ("cpus", "default_cpus", not draft.request.form.cpus_stated),
        ("reservation_mib", "default_memory_mib", asked.reservation_mib is ABSENT and asked.memory_mib is None),
        ("walltime_s", "default_walltime_s", asked.walltime_s is ABSENT),
    ):
        if missing and (value := getattr(actions, action)):
            draft.set(field, value, plan.source[action].name, "the default, since the job gave none")


def _reservation(
    draft: Rewrite, plan: MergedRules, site: Site, known: DecisionInputs, phase: Optional[Phase]
) -> Optional[Recommendation]:
    wish = plan.actions.reservation
    if wish is None or wish == Reservation.KEEP:
        return None
    rule = plan.source["reservation"].name
    if isinstance(wish, int):
        draft.set("reservation_mib", wish, rule, "set by policy")
        return None
    traits = draft.request.traits
    if wish == Reservation.STRIP:
        if not traits.reservation_is_optional:
            draft.notes.append(f'rule "{rule}" strips no reservation: a hook cannot unset one on {traits.title}')
        else:
            draft.set("reservation_mib", ABSENT, rule, "stripped by policy")
        return None
    stated = draft.now.memory_mib
    learned = for_phase(learned_value(draft.request, site, known, plan.actions), phase, known)
    learned = _never_below(learned, draft, plan, known)
    learned = _within_ceiling(learned, draft, plan, site, known)
    if raised := _raised_mib(draft, plan, site, learned):
        reason = f"high-risk: its runs came close to their request or were killed, and need {format_mib(raised[1])}"
        draft.set("reservation_mib", raised[0], plan.source["raise_risky"].name, reason, down=True)
    elif learned.mib is None:
        draft.notes.append(f"no learned value: {learned.reason}")
    elif stated is None and not traits.reservation_is_optional:
        draft.notes.append(
            f"no learned value: it names no memory, and jobfit does not know what {traits.title} gives it"
        )
    elif draft.now.reservation_mib is UNKNOWN and stated and learned.mib < stated:
        # Any one host may get all its tasks, so each must cover the whole job.
        draft.set("host_reservation_mib", learned.mib, rule, learned.reason, source=learned.source)
    elif stated is None or draft.request.form.reservation.fit(learned.mib, draft.now) < stated:
        draft.set("reservation_mib", learned.mib, rule, learned.reason, source=learned.source)
    else:
        draft.notes.append(
            f"the request is unchanged, since it is no more than {format_mib(learned.mib)} ({learned.reason})"
        )
    draft.notes += filter(None, [learned.note])
    return learned


def _never_below(learned: Recommendation, draft: Rewrite, plan: MergedRules, known: DecisionInputs) -> Recommendation:
    """A share is of the usual request where that is more, so that a request which is already lowered stays as it is."""
    least = plan.actions.never_below
    if (
        not learned.mib
        or learned.source not in (Source.PREDICTED, Source.OPTIMAL)
        or not isinstance(least, (int, float))
    ):
        return learned
    if isinstance(least, float):
        usual = [estimate.usual_mib or 0 for each in known.sources[:1] for estimate in each.estimates]
        least = math.ceil(least * max([draft.now.memory_mib or 0, *usual]))
    if learned.mib >= least:
        return learned
    reason = f"{learned.reason}; raised to {format_mib(least)} by `never_below`"
    return replace(learned, mib=least, reason=reason, resident_cap=False, trial_cap_mib=None, note=None)


def _within_ceiling(
    learned: Recommendation, draft: Rewrite, plan: MergedRules, site: Site, known: DecisionInputs
) -> Recommendation:
    """A learned value, but none so low that the job could no longer use all that it asks for."""
    stated = draft.now.memory_mib
    if not (learned.mib and stated and learned.mib < stated):
        return learned
    floor = lowest_safe(draft.request, plan.actions, site, known, stated)
    if floor is None or floor.mib <= learned.mib:
        return learned
    if floor.mib >= stated:
        return Recommendation(None, floor.reason, needed_mib=learned.needed_mib)
    reason = f"{learned.reason}; raised to {format_mib(floor.mib)} since {floor.reason}"
    source = None if learned.source is Source.PROBED else learned.source  # a probe is of no use at another size
    return replace(learned, mib=floor.mib, reason=reason, resident_cap=False, source=source)


def _raised_mib(draft: Rewrite, plan: MergedRules, site: Site, learned: Recommendation) -> Optional[tuple[int, int]]:
    """What a high-risk job gets, and what it needs. Never so much that a cap or a node would refuse it."""
    actions, stated = plan.actions, draft.now.memory_mib
    if not (isinstance(actions.raise_risky, Multiple) and learned.needed_mib and stated):
        return None
    bounds = [site.server_type(name).memory_mib for name in possible_server_types(site, draft.request.placement)]
    bounds += [actions.max_memory_mib if isinstance(actions.max_memory_mib, int) else None]
    if isinstance(actions.max_cpus, int) and isinstance(actions.memory_per_cpu_mib, int):
        bounds.append(actions.max_cpus * actions.memory_per_cpu_mib)
    if actions.keeps_limit:
        bounds.append(number(draft.now.limit_mib))
    mib = min([learned.needed_mib, int(actions.raise_risky * stated), *filter(None, bounds)])
    return (mib, learned.needed_mib) if draft.request.form.reservation.fit(mib, draft.now, down=True) > stated else None


def _reserve_stripped_limit(draft: Rewrite, plan: MergedRules) -> None:
    actions, limit = plan.actions, number(draft.now.limit_mib)
    is_stripped = actions.memory_limit == MemoryLimit.STRIP and draft.request.traits.has_separate_limit
    if is_stripped and limit and draft.now.reservation_mib is ABSENT and actions.reservation != Reservation.STRIP:
        rule = plan.source["memory_limit"].name
        draft.set("reservation_mib", limit, rule, "the stripped limit was the job's only statement of need")


def _limit(draft: Rewrite, plan: MergedRules, learned: Optional[Recommendation]) -> None:
    wish = plan.actions.memory_limit
    if plan.actions.keeps_limit or not draft.request.traits.has_separate_limit:
        return
    rule = plan.source["memory_limit"].name
    if wish == MemoryLimit.STRIP:
        draft.set("limit_mib", ABSENT, rule, "stripped by policy")
    elif limit := tied_limit(draft, plan, learned.predict_mib if learned else None):
        draft.set("limit_mib", limit, rule, "set by policy" if isinstance(wish, int) else "tied to the reservation")


def _walltime(draft: Rewrite, plan: MergedRules, site: Site, known: DecisionInputs, by_memory: Attempts) -> Attempts:
    if plan.actions.walltime != Walltime.PLANNED:
        return ()
    if plan.actions.min_walltime_s:
        draft.notes.append(f'no walltime plan: rule "{plan.source["min_walltime_s"].name}" sets a minimum')
        return ()
    if known.reruns is None or known.held_back:
        draft.notes.append(f"no walltime plan: {HELD_BACK if known.held_back else known.no_reruns}")
        return ()
    return plan_walltime(draft, plan.source["walltime"].name, site, known, by_memory)


def _controls(
    draft: Rewrite, plan: MergedRules, site: Site, ceiling: Ceiling, learned: Optional[Recommendation]
) -> Controls:
    actions, limits = plan.actions, registry.get(draft.request.scheduler).memory_limits
    learned = learned or Recommendation(None, "")
    at_reservation = learned.resident_cap or actions.resident_cap == ResidentCap.RESERVATION
    cap = number(draft.now.reservation_mib) if at_reservation else actions.resident_cap
    return Controls(
        ceiling_mib=ceiling.mib,
        ceiling_is_limit=ceiling.follows_scheduler,
        ceiling_asked=ceiling.asked,
        own_memory=ceiling.own_memory,
        kill_wait_s=limits.kill_wait_s(site) if ceiling.asked else None,
        resident_cap_mib=cap if isinstance(cap, int) else None,
        io=None if actions.io is None or actions.io == IoLimit() else actions.io,
        processes=actions.max_processes if isinstance(actions.max_processes, int) else None,
        exclusive_cpus=bool(actions.exclusive_cpus),
        trial_cap_mib=learned.trial_cap_mib,
        gives_way=learned.gives_way,
        below_demand=learned.below_demand,
        demand_mib=learned.demand_mib,
        slowdown_limit=learned.slowdown_limit if actions.resident_cap is None else None,
    )
