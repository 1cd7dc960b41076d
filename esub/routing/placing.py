"""Decides on a routed job: rejects it or warns, sizes it, and moves it if a rule matches on what it is granted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.decide import Decision, decide
from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import bounds_of, possible_server_types
from esub.decision.policy_limits import above_caps, without_minima
from esub.decision.within_bounds import why_not_lowered
from esub.policy.matching import MergedRules
from esub.policy.model import PLACE_KEYS, Policy
from esub.request import Placement, Request
from esub.routing.facts import given
from esub.routing.moves import text_of
from esub.routing.router import Route
from esub.scheduler import registry
from esub.signature.digests import digest
from jobcore.codec import changed
from jobcore.records import Outcome
from jobcore.resources import UNKNOWN, UNLIMITED, WORDS, describe, number
from jobcore.site.model import Site
from jobcore.tag import Controls, Tag
from jobcore.units import ceil_div, format_mib

_COMPARED_AMOUNTS = ("cpus", "reservation_mib", "limit_mib", "walltime_s", "memory_mib", "hosts", "gpus")
_DIGESTED_KEYS = tuple(key for key in PLACE_KEYS if key != "admin_comment")  # jobfit adds to the comment


class Placed(NamedTuple):
    """A decision, with the route and the inputs of the place in which the job ends up."""

    decision: Decision
    route: Route
    inputs: DecisionInputs


def admit_and_size(route: Route, site: Site, inputs: DecisionInputs) -> Placed:
    """Reject or size a routed job, and add its moves and warnings to the outcome."""
    placed = _decide_there(route, site, inputs)
    if route.undecided and not next(refusals(route.request, route.rules), None):
        placed = _after_sizing(placed, site)
    decision, route, inputs = placed
    if not (route.moves or route.notes or route.rules.admitting):
        return placed
    outcome = decision.outcome
    warnings = () if outcome.rejected else warnings_of(route.rules)
    outcome = changed(outcome, moves=route.moves, notes=route.notes + outcome.notes, warnings=warnings)
    return Placed(changed(decision, outcome=outcome), route, inputs)


def _decide_there(route: Route, site: Site, inputs: DecisionInputs, decided: Optional[Decision] = None) -> Placed:
    request, rules = route.request, route.rules
    if rules.admitting and (refusal := next(refusals(request, rules), None)):
        outcome = Outcome(request.resources, rejected=refusal.text, rejected_by=refusal.rule)
        return Placed(Decision(outcome, Controls()), route, inputs)
    return Placed(decided or decide(request, rules, site, inputs), route, inputs)


def _after_sizing(staying: Placed, site: Site) -> Placed:
    """Apply the rules that match on `granted`, and move the job if it fits the new place.

    They see the size of the whole job without the minima of its present queue, or it could never leave that queue.
    """
    decision, route, inputs = staying
    unbound = without_minima(route.rules)
    is_whole = unbound is route.rules and not decision.outcome.attempt_mib
    sized = decision if is_whole else decide(route.request, unbound, site, changed(inputs, by_phase=False))
    by_grant = route.by_grant(sized.outcome.granted)
    if not by_grant and sized is decision:
        return staying
    setting = by_grant & route.matcher.setting
    onward = route.after(setting) if setting else route
    placed = staying._replace(route=route._replace(notes=onward.notes))
    if onward.moves != route.moves:
        left_types = possible_server_types(site, route.request.placement)
        same = decision if _sizes_alike(route, onward, site) else None
        moved = _decide_there(onward, site, changed(inputs, left_types=left_types), same)
        if obstacle := _obstacle(route, setting, moved, site):
            note = f'not moved by rule "{onward.moves[-1].rule}": {obstacle}'
            placed = staying._replace(route=route._replace(notes=(*route.notes, note)))
        else:
            placed = moved
    final = placed.route
    warning = final.by_grant(placed.decision.outcome.granted) & ~final.matcher.setting
    return placed._replace(route=final._replace(chosen=final.chosen | warning))


def _sizes_alike(here: Route, there: Route, site: Site) -> bool:
    """Return whether the job would get the same size in both places, so that it need not be sized again."""
    places = (here.request.placement, there.request.placement)
    if (places[0].exclusive, places[0].options) != (places[1].exclusive, places[1].options):
        return False
    if here.rules.source != there.rules.source:
        return False
    if bounds_of(here.request, site) != bounds_of(there.request, site):
        return False
    return possible_server_types(site, places[0]) == possible_server_types(site, places[1])


def _obstacle(route: Route, setting: int, moved: Placed, site: Site) -> Optional[str]:
    outcome = moved.decision.outcome
    if outcome.rejected:
        return f"there, {outcome.rejected}"
    own = decide(route.request, without_minima(route.rules), site, DecisionInputs()).outcome
    if too_large := _misfit(own, route.request, moved.route, site):
        return too_large
    if route.by_grant(outcome.granted) & setting != setting:
        return "the rules there would not grant it the same"
    return None


def _misfit(own: Outcome, request: Request, there: Route, site: Site) -> Optional[str]:
    """Return why the job would not fit `there` with all the memory that it may use, or None if it would.

    `own` is what `request` gets with no learned value, as it does after a failure.
    """
    resources, place = own.granted, there.request.placement
    ceiling_mib = max(own.ceiling_mib or 0, resources.memory_mib or 0, number(resources.limit_mib) or 0)
    whole = replace(resources, reservation_mib=ceiling_mib) if ceiling_mib else resources
    if breach := next(above_caps(whole, request.notation, there.rules), None):
        what = "ceiling" if breach.field == "reservation_mib" else WORDS[breach.field]
        bound = f'the maximum of {describe(breach.field, breach.bound)} (rule "{breach.rule.name}")'
        return f"its {what} of {describe(breach.field, breach.amount)} would be above {bound}"
    if bounds_of(there.request, site) == bounds_of(request, site) and place.queues == request.placement.queues:
        return None
    if UNLIMITED in (resources.reservation_mib, resources.limit_mib):
        return "it may use all of a node's memory"
    hosts = number(resources.hosts) or request.notation.least_hosts
    host_mib = ceiling_mib if resources.reservation_mib is UNKNOWN else ceil_div(ceiling_mib, hosts)
    for holder, mib in host_memories(site, request.scheduler, place):
        if host_mib > mib:
            return f"its ceiling of {format_mib(host_mib)} is above the {format_mib(mib)} of {holder}"
    if obstacle := why_not_lowered(there.request, whole, bounds_of(there.request, site)):
        return f"its ceiling of {format_mib(ceiling_mib)} counts there, and {obstacle}"
    return None


def host_memories(site: Site, scheduler: str, place: Placement) -> Iterator[tuple[str, int]]:
    """Yield a description and the MiB of each known kind of host on which a job with this placement may land."""
    for name in possible_server_types(site, place):
        if mib := site.server_type(name).memory_mib:
            yield f"server type {name}", mib
    for queue in site.known_queues(scheduler):
        sizes = [host.memory_mib for host in queue.hosts if host.memory_mib]
        if queue.name in place.queues and sizes:
            yield f"the smallest node in {queue.name}", min(sizes)


class Refusal(NamedTuple):
    """A rule's rejection of a job."""

    rule: str
    text: str


def refusals(request: Request, rules: MergedRules) -> Iterator[Refusal]:
    """Yield the rejections in the order of the rules. Nothing is required that the scheduler has no option for."""
    spellings = registry.get(request.scheduler).spellings
    for rule in rules.admitting:
        if rule.reject:
            yield Refusal(rule.name, f'{rule.reject} (rule "{rule.name}")')
        has = given(request) if rule.require else []
        if missing := [key for key in rule.require if key not in has and (key in spellings or not spellings)]:
            options = " and ".join(spellings.get(key, key) for key in missing)
            text = f'the job gives no {" and no ".join(missing)} (rule "{rule.name}").'
            yield Refusal(rule.name, f"{text} {rule.message or f'Add {options}.'}")


def warnings_of(rules: MergedRules) -> tuple[tuple[str, str], ...]:
    """Return the name and the text of each rule that warns."""
    return tuple([(rule.name, rule.warn) for rule in rules.admitting if rule.warn])


def is_repeat(tag: Tag, signature: str, request: Request) -> bool:
    """Return whether the request has the tag's signature and the rewritten amounts that the tag records."""
    rewritten = tag.granted != tag.requested
    now, granted = request.resources, tag.granted
    same = granted.to_json() == now.to_json() and granted.memory_mib == now.memory_mib
    return rewritten and tag.signature == signature and same


def admission_digest(policy: Policy, placed: Request, outcome: Outcome) -> Optional[str]:
    """Return a digest for the tag of a rewritten job that the policy might refuse or move if it saw it again."""
    return _place_digest(policy, placed) if policy.admits and (outcome.moves or outcome.changes) else None


def is_admitted(tag: Tag, policy: Policy, request: Request) -> bool:
    """Return whether the request is exactly what this same policy made of the job that the tag was for."""
    if tag.admitted != _place_digest(policy, request):
        return False
    now, granted = request.resources, tag.granted
    if request.if_shared and now.cpus is UNKNOWN and granted.cpus is not UNKNOWN:  # it was given whole nodes
        now = request.if_shared[0]
    return all(getattr(now, name) == getattr(granted, name) for name in _COMPARED_AMOUNTS)


def _place_digest(policy: Policy, request: Request) -> str:
    texts = [text_of(request, key) or "" for key in _DIGESTED_KEYS]
    more = (request.interactive, "host_list" in request.layout, request.gpu_types)
    return digest(policy.version, *texts, str(more))[:16]
