"""Decides what a job is granted, as a pure function of its request, its rules, the site and its history."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.ceiling import Ceiling, ceiling_of, tied_limit
from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import bounds_of, possible_server_types
from esub.decision.policy_limits import (
    apply_caps,
    check_minima,
    clamp_gpus,
    cpus_for_gpus,
    hold_to_one_host,
    memory_for_cpus,
    raise_to_minima,
)
from esub.decision.protection import why_unprotected
from esub.decision.rewrite import Rewrite
from esub.decision.sizing.by_cost import size_by_cost
from esub.decision.sizing.cpus import size_cpus
from esub.decision.sizing.memory import (
    HELD_BACK,
    NOTHING,
    Grounds,
    Recommendation,
    grounds_for,
    learned_value,
    no_value,
)
from esub.decision.sizing.time_estimate import estimate_s
from esub.decision.sizing.walltime import Attempts, Phase, for_phase, plan_walltime, stages_for
from esub.decision.within_bounds import keep_limit_within, keep_within, why_not_lowered
from esub.policy.matching import MergedRules
from esub.policy.model import MemoryLimit, Multiple, Reservation, ResidentCap, Walltime
from esub.request import Request
from esub.scheduler import registry
from esub.scheduler.interface import Unprotected
from jobcore.codec import changed
from jobcore.records import Kept, Outcome, Source
from jobcore.resources import ABSENT, UNKNOWN, Resources, number
from jobcore.site.model import Site
from jobcore.tag import Controls, IoLimit
from jobcore.units import format_mib

_WORTH_AN_ATTEMPT = 0.9  # some attempt must reserve less than this share of the whole job's reservation
_GUESSED = (Source.PREDICTED, Source.OPTIMAL, Source.PRIOR)
_BLANK_OUTCOME, _NO_CONTROLS = Outcome(Resources()), Controls()  # a copy is much quicker to make than a new one


@dataclass(frozen=True)
class Decision:
    """What the scheduler is to grant, and what the sidecar is to hold the job to."""

    outcome: Outcome
    controls: Controls
    own_cpus: Optional[int] = None  # the CPUs that it would have without `cpus: predicted`
    cpus_note: Optional[str] = None  # the one of the outcome's notes that says why its CPUs are kept


def decide(request: Request, rules: MergedRules, site: Site, inputs: DecisionInputs) -> Decision:
    """Size a job. The steps have a fixed order: defaults, reservation, CPUs, ratio, limit, bounds and walltime plan."""
    whole, learned = _decide(request, rules, site, inputs)
    stages = stages_for(request, rules.actions, site, inputs, learned, whole.outcome)
    if not stages or whole.outcome.rejected:
        return whole
    # Each attempt's memory is decided as a job's would be, so that every rule and every floor holds for it.
    attempts = tuple((stage.request_s, stage.checkpoint) for stage in stages)
    shares = [*(stage.share for stage in stages), 1.0]
    decided = {share: _decide(request, rules, site, inputs, Phase(attempts, share))[0] for share in set(shares)}
    first, sizes = decided[shares[0]], tuple(number(decided[s].outcome.granted.reservation_mib) or 0 for s in shares)
    is_planned = len(first.outcome.attempts) == len(sizes) and 0 < min(sizes) < _WORTH_AN_ATTEMPT * sizes[-1]
    if not (is_planned and all(_differs_only_in_size(each, whole) for each in decided.values())):
        return whole
    note = f"each attempt reserves the memory of its own phase: {', '.join(map(format_mib, sizes))}"
    return replace(first, outcome=replace(first.outcome, attempt_mib=sizes, notes=(*first.outcome.notes, note)))


def _differs_only_in_size(attempt: Decision, whole: Decision) -> bool:
    """Return whether an attempt has the CPUs, the limit and the ceiling that the whole job would have."""
    own = whole.outcome.granted
    granted = replace(attempt.outcome.granted, reservation_mib=own.reservation_mib, walltime_s=own.walltime_s)
    return not attempt.outcome.rejected and (granted, attempt.controls) == (own, whole.controls)


def _decide(
    request: Request, rules: MergedRules, site: Site, inputs: DecisionInputs, phase: Optional[Phase] = None
) -> tuple[Decision, Optional[Recommendation]]:
    rewrite = Rewrite(request)
    hold_to_one_host(rewrite, rules)
    _defaults(rewrite, rules)
    clamp_gpus(rewrite, rules)
    _lift(rewrite, rules)
    own, bounds = rewrite.now, bounds_of(request, site)
    stated_mib, own_cpus = own.memory_mib, _own_cpus(rewrite, rules)
    if obstacle := why_not_lowered(request, own, bounds):
        inputs = replace(inputs, out_of_bounds=obstacle, reruns=None, no_reruns=obstacle)
    server_types = possible_server_types(site, request.placement)
    unprotected = why_unprotected(request, site, inputs, server_types, bounds, own.walltime_s)
    grounds = grounds_for(request, inputs, server_types)
    learned = _reservation(rewrite, rules, site, inputs, grounds, phase, unprotected)
    size_cpus(rewrite, rules, inputs, grounds.values(), unprotected)
    size_by_cost(rewrite, own, site, inputs, bounds)
    _lift(rewrite, rules)
    memory_for_cpus(rewrite, rules, stated_mib)
    raise_to_minima(rewrite, rules)
    _reserve_stripped_limit(rewrite, rules)
    before_bounds = rewrite.now
    if rules.actions.allows_cpus(number(rewrite.now.cpus)):  # if not, the policy's `max` is to refuse or clamp it
        keep_within(rewrite, own, bounds)
    _limit(rewrite, rules, learned)
    keep_limit_within(rewrite, bounds)
    if rejected := apply_caps(rewrite, rules) or check_minima(rewrite, rules):
        notes = tuple(dict.fromkeys(rewrite.notes))
        outcome = Outcome(request.resources, notes=notes, rejected=rejected, rejected_by=rewrite.rejected_by)
        return Decision(outcome, Controls()), learned
    attempts = _walltime(rewrite, rules, site, inputs, phase.attempts if phase else ())
    expected_s = None if attempts else estimate_s(rewrite, rules.actions, site, inputs, grounds)
    ceiling = ceiling_of(rewrite, rules, site, inputs, stated_mib, learned.predict_mib if learned else None)
    controls = _controls(rewrite, rules, site, ceiling, learned)
    changes = tuple(c for c in rewrite.changes if getattr(rewrite.now, c.field) != getattr(request.resources, c.field))
    kept, kept_detail = _why_kept(rewrite, before_bounds, learned)
    outcome = changed(
        _BLANK_OUTCOME,
        granted=rewrite.now,
        changes=changes,
        notes=tuple(dict.fromkeys(rewrite.notes)),
        ceiling_mib=controls.ceiling_mib,
        attempts=attempts,
        not_below_demand=learned.not_below_demand if learned else None,
        kept=kept,
        kept_detail=kept_detail,
        estimate_s=expected_s,
    )
    return Decision(outcome, controls, own_cpus, rewrite.cpus_note), learned


def _why_kept(
    rewrite: Rewrite, before_bounds: Resources, learned: Optional[Recommendation]
) -> tuple[Optional[Kept], Optional[str]]:
    """Return why the job has no less memory than it asked for, with the words for a cause that varies."""
    asked_mib = rewrite.request.resources.memory_mib or 0
    if 0 < (rewrite.now.memory_mib or 0) < asked_mib:
        return None, None
    if 0 < (before_bounds.memory_mib or 0) < asked_mib:
        return Kept.SCHEDULER_LIMITS, None
    if learned is None:
        return Kept.NOT_IN_POLICY, None
    if rewrite.memory_frees_nothing:
        return Kept.FREES_NOTHING, None
    if learned.kept in (Kept.CANNOT_LEARN, Kept.NO_SIDECAR, Kept.OTHER):
        return learned.kept, learned.reason
    if learned.kept:
        return learned.kept, None
    if not asked_mib:
        return Kept.NO_REQUEST, None
    needed_mib = rewrite.request.notation.reservation.fit(learned.mib or 0, rewrite.request.resources)
    return Kept.FITS if needed_mib >= asked_mib else Kept.POLICY_MINIMUM, None


def _lift(rewrite: Rewrite, rules: MergedRules) -> None:
    """Apply the minima and the CPUs for each GPU. This runs before sizing and again after it."""
    raise_to_minima(rewrite, rules)
    cpus_for_gpus(rewrite, rules)


def _own_cpus(rewrite: Rewrite, rules: MergedRules) -> Optional[int]:
    cpus, cap = number(rewrite.now.cpus), rules.actions.max_cpus
    if cpus is None or not rules.actions.sizes_cpus:
        return None
    return min(cpus, cap) if isinstance(cap, int) else cpus


def _defaults(rewrite: Rewrite, rules: MergedRules) -> None:
    actions, asked = rules.actions, rewrite.now
    if not (actions.default_cpus or actions.default_memory_mib or actions.default_walltime_s):
        return
    for field, action, missing in (
        ("cpus", "default_cpus", not rewrite.request.notation.cpus_stated),
        ("reservation_mib", "default_memory_mib", asked.reservation_mib is ABSENT and asked.memory_mib is None),
        ("walltime_s", "default_walltime_s", asked.walltime_s is ABSENT),
    ):
        if missing and (value := getattr(actions, action)):
            rewrite.set(field, value, rules.source[action].name, "the default, since the job gave none")


def _reservation(
    rewrite: Rewrite,
    rules: MergedRules,
    site: Site,
    inputs: DecisionInputs,
    grounds: dict[str, Grounds],
    phase: Optional[Phase],
    unprotected: Optional[Unprotected],
) -> Optional[Recommendation]:
    wish = rules.actions.reservation
    if wish is None or wish == Reservation.KEEP:
        return None
    rule = rules.source["reservation"].name
    if isinstance(wish, int):
        rewrite.set("reservation_mib", wish, rule, "set by policy")
        return None
    traits = rewrite.request.traits
    if wish == Reservation.STRIP:
        if not traits.reservation_is_optional:
            rewrite.notes.append(f'rule "{rule}" strips no reservation: a hook cannot unset one on {traits.title}')
        else:
            rewrite.set("reservation_mib", ABSENT, rule, "stripped by policy")
        return None
    stated = rewrite.now.memory_mib
    learned = for_phase(learned_value(rewrite.request, site, inputs, rules.actions, grounds), phase, inputs)
    learned = _never_below(learned, rewrite, rules, inputs)
    # A job whose limit is tied to its reservation can use no more than that, and so needs no protection.
    if unprotected and not rules.actions.ties_limit and 0 < (learned.mib or 0) < (stated or 0):
        learned = no_value(unprotected.kind, unprotected.reason)._replace(needed_mib=learned.needed_mib)
    if raised := _raised_mib(rewrite, rules, site, learned):
        reason = f"high-risk: its runs came close to their request or were killed, and need {format_mib(raised[1])}"
        rewrite.set("reservation_mib", raised[0], rules.source["raise_risky"].name, reason, down=True)
    elif learned.mib is None:
        rewrite.notes.append(f"no learned value: {learned.reason}")
    elif stated is None and not traits.reservation_is_optional:
        rewrite.notes.append(
            f"no learned value: it names no memory, and jobfit does not know what {traits.title} gives it"
        )
    elif rewrite.now.reservation_mib is UNKNOWN and stated and learned.mib < stated:
        # Any one host may get all its tasks, so each must cover the whole job.
        rewrite.set("host_reservation_mib", learned.mib, rule, learned.reason, source=learned.source)
    elif stated is None or rewrite.request.notation.reservation.fit(learned.mib, rewrite.now) < stated:
        rewrite.set("reservation_mib", learned.mib, rule, learned.reason, source=learned.source)
    else:
        rewrite.notes.append(
            f"the request is unchanged, since it is no more than {format_mib(learned.mib)} ({learned.reason})"
        )
    if learned.note:
        rewrite.notes.append(learned.note)
    return learned


def _never_below(
    learned: Recommendation, rewrite: Rewrite, rules: MergedRules, inputs: DecisionInputs
) -> Recommendation:
    """Raise a learned value to the policy's `never_below`.

    A share is taken of the usual request where that is more, so that a request which is already lowered stays as it is.
    """
    least = rules.actions.never_below
    if not (learned.mib and learned.source in _GUESSED and isinstance(least, (int, float))):
        return learned
    if isinstance(least, float):
        usual = [estimate.usual_mib or 0 for estimate in inputs.own_estimates]
        least = math.ceil(least * max([rewrite.now.memory_mib or 0, *usual]))
    if learned.mib >= least:
        return learned
    reason = f"{learned.reason}; raised to {format_mib(least)} by `never_below`"
    kept = Kept.POLICY_MINIMUM if learned.mib < (rewrite.now.memory_mib or 0) else None
    return learned._replace(mib=least, reason=reason, resident_cap=False, trial_cap_mib=None, note=None, kept=kept)


def _raised_mib(rewrite: Rewrite, rules: MergedRules, site: Site, learned: Recommendation) -> Optional[tuple[int, int]]:
    """Return the MiB that a high-risk job gets and the MiB that it needs. It gets no more than caps and nodes allow."""
    actions, stated = rules.actions, rewrite.now.memory_mib
    if not (isinstance(actions.raise_risky, Multiple) and learned.needed_mib and stated):
        return None
    bounds = [site.server_type(name).memory_mib for name in possible_server_types(site, rewrite.request.placement)]
    if isinstance(actions.max_memory_mib, int):
        bounds.append(actions.max_memory_mib)
    if isinstance(actions.max_cpus, int) and isinstance(actions.memory_per_cpu_mib, int):
        bounds.append(actions.max_cpus * actions.memory_per_cpu_mib)
    if actions.keeps_limit:
        bounds.append(number(rewrite.now.limit_mib))
    mib = min([learned.needed_mib, int(actions.raise_risky * stated), *filter(None, bounds)])
    if rewrite.request.notation.reservation.fit(mib, rewrite.now, down=True) <= stated:
        return None
    return mib, learned.needed_mib


def _reserve_stripped_limit(rewrite: Rewrite, rules: MergedRules) -> None:
    actions, limit = rules.actions, number(rewrite.now.limit_mib)
    is_stripped = actions.memory_limit == MemoryLimit.STRIP and rewrite.request.traits.has_separate_limit
    if is_stripped and limit and rewrite.now.reservation_mib is ABSENT and actions.reservation != Reservation.STRIP:
        rule = rules.source["memory_limit"].name
        rewrite.set("reservation_mib", limit, rule, "the stripped limit was the job's only statement of need")


def _limit(rewrite: Rewrite, rules: MergedRules, learned: Optional[Recommendation]) -> None:
    wish = rules.actions.memory_limit
    if rules.actions.keeps_limit or not rewrite.request.traits.has_separate_limit:
        return
    rule = rules.source["memory_limit"].name
    if wish == MemoryLimit.STRIP:
        rewrite.set("limit_mib", ABSENT, rule, "stripped by policy")
    elif limit := tied_limit(rewrite, rules, learned.predict_mib if learned else None):
        rewrite.set("limit_mib", limit, rule, "set by policy" if isinstance(wish, int) else "tied to the reservation")


def _walltime(
    rewrite: Rewrite, rules: MergedRules, site: Site, inputs: DecisionInputs, by_memory: Attempts
) -> Attempts:
    if rules.actions.walltime != Walltime.PLANNED:
        return ()
    if rules.actions.min_walltime_s:
        rewrite.notes.append(f'no walltime plan: rule "{rules.source["min_walltime_s"].name}" sets a minimum')
        return ()
    if inputs.reruns is None or inputs.held_back:
        rewrite.notes.append(f"no walltime plan: {HELD_BACK if inputs.held_back else inputs.no_reruns}")
        return ()
    return plan_walltime(rewrite, rules.source["walltime"].name, site, inputs, by_memory)


def _controls(
    rewrite: Rewrite, rules: MergedRules, site: Site, ceiling: Ceiling, learned: Optional[Recommendation]
) -> Controls:
    actions, learned = rules.actions, learned or NOTHING
    at_reservation = learned.resident_cap or actions.resident_cap == ResidentCap.RESERVATION
    cap = number(rewrite.now.reservation_mib) if at_reservation else actions.resident_cap
    return changed(
        _NO_CONTROLS,
        ceiling_mib=ceiling.mib,
        ceiling_is_limit=ceiling.follows_scheduler,
        ceiling_asked=ceiling.asked,
        own_memory=ceiling.own_memory,
        kill_wait_s=registry.get(rewrite.request.scheduler).memory_limits.kill_wait_s(site) if ceiling.asked else None,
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
