"""Keeps in a decision's record what is needed to decide again, rebuilds the job from that, and looks up history."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Optional

from esub.decision.inputs import DecisionInputs, History, needs_stand_ins
from esub.decision.job_variables import may_requeue
from esub.policy.matching import MatchResult
from esub.policy.model import Actions
from esub.request import Placement, Request
from esub.scheduler import registry
from esub.signature.identify import Identity
from esub.submitters import name_of
from jobcache.learning import prior
from jobcache.learning.r_predict import GROUPS_UID, Knowledge
from jobcore.codec import changed
from jobcore.records import DecisionContext, DecisionRecord, Outcome, Relatives, Reports
from jobcore.resources import UNKNOWN, MemoryBasis, Notation
from jobcore.site.model import Site

Lookup = Callable[[int, str], Optional[Knowledge]]  # by uid and signature
_MAX_NAMES = 64  # a record keeps at most this many hosts, and as many features


def notation_of(request: Request) -> Notation:
    """Return the request's notation. If part of the request was not understood, its amounts are marked as fixed."""
    if not request.not_understood:
        return request.notation
    fixed = [(field, request.not_understood) for field in ("cpus", "hosts", "reservation_mib", "limit_mib")]
    return replace(request.notation, fixed=(*fixed, *request.notation.fixed))


def context_of(request: Request, matched: MatchResult, inputs: DecisionInputs, *, resizable: bool) -> DecisionContext:
    """Build the context to store with a decision. `resizable` says that the job may get a learned value."""
    basis = request.notation.reservation
    return DecisionContext(
        rules=matched.matched,
        per=basis.per,
        count=basis.count,
        step_mib=basis.step_mib,
        hosts=request.placement.hosts[:_MAX_NAMES],
        features=request.placement.features[:_MAX_NAMES],
        floor_mib=inputs.floor_mib,
        input_mib=inputs.input_mib,
        imported_signature=inputs.imported.signature if inputs.imported else None,
        resizable=resizable and request.resources.reservation_mib is not UNKNOWN,
        may_requeue=may_requeue(request, matched.enforced.actions, inputs.rerun_text),
        earlier=inputs.earlier.signature if inputs.earlier else None,
        in_workflow=inputs.in_workflow,
        left_types=inputs.left_types,
        application=dict(request.placement.options).get("app"),
        unlearnable=inputs.why_no_signature(request),
    )


def with_priors(history: History, lookup: Lookup, uid: int, actions: Actions) -> History:
    """Add the user's prior and the site's, if the policy uses them."""
    if not actions.starts_from_prior:
        return history
    return changed(
        history, user_prior=lookup(GROUPS_UID, prior.name_of(uid)), site_prior=lookup(GROUPS_UID, prior.SITE)
    )


def with_stand_ins(
    history: History,
    lookup: Lookup,
    uid: int,
    actions: Actions,
    relatives: Relatives,
    *,
    earlier: Optional[str],
    imported: Iterable[str],
) -> History:
    """Add the stand-ins that the policy allows. Of the `imported` signatures, the first that has runs is used."""
    return changed(
        history,
        earlier=lookup(uid, earlier) if earlier else None,
        imported=next(filter(None, (lookup(uid, signature) for signature in imported)), None),
        pool=lookup(GROUPS_UID, relatives.pool) if relatives.pool and actions.shares_runs else None,
        family=lookup(GROUPS_UID, relatives.family) if relatives.family and actions.starts_from_family else None,
    )


def history_of(
    record: DecisionRecord, context: DecisionContext, actions: Actions, lookup: Lookup, reports: Reports
) -> History:
    """Look up what is known now about a job that was decided on earlier."""
    history = History(lookup(record.uid, record.signature), reports, context.relatives.variant, context.left_types)
    history = with_priors(history, lookup, record.uid, actions)
    identity = Identity(record.signature, record.label, unlearnable=record.why_no_signature)
    if not needs_stand_ins(history.knowledge, identity, actions):
        return history
    imported = [context.imported_signature] if context.imported_signature else []
    return with_stand_ins(
        history, lookup, record.uid, actions, context.relatives, earlier=context.earlier, imported=imported
    )


def restore(record: DecisionRecord, site: Site, context: Optional[DecisionContext] = None) -> tuple[Request, Identity]:
    """Rebuild the job as its decision saw it, without its name and command, which are never stored."""
    context = context or record.context or DecisionContext(())
    notation = record.notation or Notation(
        MemoryBasis(context.per, context.count, context.step_mib), registry.get(record.scheduler).limit_basis(site)
    )
    request = Request(
        record.scheduler,
        record.requested,
        notation=notation,
        placement=Placement(
            tuple((record.queue or "").split()),
            context.hosts,
            context.features,
            qos=record.qos,
            constraint=record.constraint,
            options=(("app", context.application),) if context.application else (),
        ),
        project=record.project,
        interactive=record.interactive,
        gpu_types=record.gpu_types,
        user=name_of(record.uid) if site.clusters else "",
    )
    identity = Identity(
        record.signature,
        record.label,
        programs=tuple(record.label.split(", ")),
        floor_mib=context.floor_mib,
        unlearnable=record.why_no_signature,
        input_mib=context.input_mib,
        family=context.relatives.family,
        portable=context.relatives.pool,
        variant=context.relatives.variant,
        in_workflow=context.in_workflow,
    )
    return request, identity


def placement_of(record: DecisionRecord, outcome: Optional[Outcome] = None) -> dict[str, Optional[str]]:
    """Return where an outcome of the record puts the job, by the keys of `set`, or else where it asked to be."""
    queue = record.queue.replace(" ", ",") if record.queue else record.queue
    placement = {"queue": queue, "qos": record.qos, "project": record.project, "constraint": record.constraint}
    if outcome is not record.outcome:
        placement.update({move.field: move.before for move in reversed(record.outcome.moves)})
    if outcome:
        placement.update({move.field: move.after for move in outcome.moves})
    return placement
