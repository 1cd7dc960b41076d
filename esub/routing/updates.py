"""Holds a user's change to a submitted job to the policy's limits. What the job had before, it may keep."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Optional

from esub.decision.policy_limits import Breach, above_caps, below_minima
from esub.policy.model import Rule
from esub.request import Submitter
from esub.routing import placing
from esub.routing.facts import given
from esub.routing.moves import apply_sets, text_of
from esub.routing.router import Route, Router
from esub.scheduler.messages import Update, Verdict
from jobcore.resources import UNLIMITED, Amount, number

_AMOUNTS = frozenset({"cpus", "memory", "walltime"})


def judge(router: Router, submitter: Submitter, update: Update) -> Verdict:
    """Accept, warn about or reject an update to a submitted job. Rules in shadow mode are ignored."""
    after = router.in_place(update.after, submitter, {"update": ("true",), "given": tuple(update.named)})
    before = router.in_place(update.before, submitter, {"given": ()}) if update.before else None
    # The steward lowers jobs in their owners' names, and ranges are about what was asked.
    lowers = before is not None and _only_lowers(update, before, after)
    old = {*placing.refusals(before.request, before.rules)} if before else set()
    exempt = {rule.name for rule in after.rules.admitting if lowers and not _is_for_updates(rule)}
    new = [each for each in placing.refusals(after.request, after.rules) if each not in old]
    rejections = [each.text for each in new if each.rule not in exempt]
    rejections += [breach.text() for breach in _new_breaches(before, after, running=update.running)]
    rejections += [*_undone_moves(update, after), *_dropped_amounts(update, after)]
    if rejections:
        return Verdict(rejections[0])
    heard = placing.warnings_of(before.rules) if before else ()
    warnings = [each for each in placing.warnings_of(after.rules) if each not in heard and each[0] not in exempt]
    return Verdict(warnings=tuple(text for _, text in warnings))


def _is_for_updates(rule: Rule) -> bool:
    return "update" in rule.match.keys()  # noqa: SIM118


def _only_lowers(update: Update, before: Route, after: Route) -> bool:
    old, new = vars(before.request.resources), vars(after.request.resources)
    no_more = all(new[field] == old[field] or 0 < _size(new[field]) < _size(old[field]) for field in old)
    return bool(update.named) and update.named <= _AMOUNTS | {"tasks"} and no_more


def _size(amount: Amount) -> float:
    return math.inf if amount is UNLIMITED else number(amount) or 0


def _new_breaches(before: Optional[Route], after: Route, *, running: bool) -> Iterator[Breach]:
    """Yield the limits that an update newly breaks. Minima do not apply to running jobs."""

    def breaches(route: Route) -> Iterator[Breach]:
        yield from above_caps(route.request.resources, route.request.notation, route.rules)
        if not running:
            yield from below_minima(route.request.resources, route.request.notation, route.rules)

    had = {
        (each.field, each.above, each.rule.name): _size(each.amount) for each in (breaches(before) if before else ())
    }
    for breach in breaches(after):
        was = had.get((breach.field, breach.above, breach.rule.name))
        if was is None or (_size(breach.amount) > was if breach.above else _size(breach.amount) < was):
            yield breach


def _undone_moves(update: Update, route: Route) -> list[str]:
    """Return a rejection for each change that a rule's `set` would have undone in a submission."""
    _, moves, _ = apply_sets(route.request, route.rules.admitting, route.user)
    return [
        f'rule "{move.rule}" gives this job {move.field} {move.after}, so that cannot be changed.'
        for move in moves
        if move.field in update.named and (not update.before or text_of(update.before, move.field) != move.before)
    ]


def _dropped_amounts(update: Update, route: Route) -> Iterator[str]:
    """Yield a rejection for each removed amount for which the policy has a default."""
    for key, action in (("memory", "default_memory_mib"), ("walltime", "default_walltime_s")):
        if getattr(route.rules.actions, action) and key in update.named and key not in given(route.request):
            yield f'rule "{route.rules.source[action].name}" gives every job a {key}; change it, but do not remove it.'
