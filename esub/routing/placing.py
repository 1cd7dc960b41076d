"""Decides on a routed job: admits it, sizes it, and sends it on where a rule matches on what it is granted."""

from __future__ import annotations

from typing import NamedTuple, Optional

from esub.decision.decide import Decision, decide
from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import bounds_of
from esub.decision.minima import without_minima
from esub.decision.server_types import possible_server_types
from esub.routing import admission
from esub.routing.fit import misfit
from esub.routing.router import Route
from jobcore.codec import changed
from jobcore.records import Outcome
from jobcore.site.model import Site
from jobcore.tag import Controls


class Placed(NamedTuple):
    """A decision, with the route and the inputs of the place in which the job ends up."""

    decision: Decision
    route: Route
    inputs: DecisionInputs


def admit_and_size(route: Route, site: Site, inputs: DecisionInputs) -> Placed:
    """Reject or size a routed job, and add its moves and warnings to the outcome."""
    placed = _decide_there(route, site, inputs)
    if route.undecided and not next(admission.refusals(route.request, route.rules), None):
        placed = _after_sizing(placed, site)
    decision, route, inputs = placed
    if not (route.moves or route.notes or route.rules.admitting):
        return placed
    outcome = decision.outcome
    warnings = () if outcome.rejected else admission.warnings(route.rules)
    outcome = changed(outcome, moves=route.moves, notes=route.notes + outcome.notes, warnings=warnings)
    return Placed(changed(decision, outcome=outcome), route, inputs)


def _decide_there(route: Route, site: Site, inputs: DecisionInputs, decided: Optional[Decision] = None) -> Placed:
    request, rules = route.request, route.rules
    if rules.admitting and (refusal := next(admission.refusals(request, rules), None)):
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
        if obstacle := _obstacle(route, setting, moved, site, inputs):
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
    if places[0].exclusive != places[1].exclusive or here.rules.source != there.rules.source:
        return False
    if bounds_of(here.request, site) != bounds_of(there.request, site):
        return False
    return possible_server_types(site, places[0]) == possible_server_types(site, places[1])


def _obstacle(route: Route, setting: int, moved: Placed, site: Site, inputs: DecisionInputs) -> Optional[str]:
    outcome = moved.decision.outcome
    if outcome.rejected:
        return f"there, {outcome.rejected}"
    no_history = DecisionInputs(starts_steps=inputs.starts_steps)
    own = decide(route.request, without_minima(route.rules), site, no_history).outcome
    if too_large := misfit(own, route.request, moved.route, site):
        return too_large
    if route.by_grant(outcome.granted) & setting != setting:
        return "the rules there would not grant it the same"
    return None
