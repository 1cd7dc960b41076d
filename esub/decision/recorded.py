"""What a decision's record keeps of its request, and the request that is made from it to decide again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Optional

from esub.decision import consent
from esub.decision.inputs import DecisionInputs, History
from esub.decision.stand_ins import Basis
from esub.policy.matching import MatchResult
from esub.request import Placement, Request
from esub.scheduler import registry
from esub.signature.identify import Identity
from esub.submitters import name_of
from jobcache.learning.r_predict import GROUPS_UID, Knowledge
from jobcore.notation import MemoryBasis, Notation
from jobcore.records import DecisionContext, DecisionRecord, Outcome, Relatives
from jobcore.resources import UNKNOWN
from jobcore.site.model import Site

Lookup = Callable[[int, str], Optional[Knowledge]]  # by uid and signature
_MAX_NAMES = 64  # of hosts, and of features


def notation_of(request: Request) -> Notation:
    """The request's notation, which also fixes whatever of it was not understood."""
    if not request.not_understood:
        return request.notation
    fixed = [(field, request.not_understood) for field in ("cpus", "hosts", "reservation_mib", "limit_mib")]
    return replace(request.notation, fixed=(*fixed, *request.notation.fixed))


def context_of(request: Request, matched: MatchResult, inputs: DecisionInputs, *, resizable: bool) -> DecisionContext:
    """`resizable` is for a job that got a learned value, or would have had there been one."""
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
        may_requeue=consent.may_requeue(request, matched.enforced.actions, inputs.rerun_text),
        starts_steps=inputs.starts_steps,
        earlier=inputs.earlier.signature if inputs.earlier else None,
        in_workflow=inputs.in_workflow,
        left_types=inputs.left_types,
        application=dict(request.placement.options).get("app"),
    )


def find_relatives(
    lookup: Lookup, uid: int, relatives: Relatives, earlier: Optional[str], basis: Basis
) -> Optional[Knowledge]:
    """What is known of a job's pool, its family, or its earlier signature."""
    if basis is Basis.EARLIER:
        return lookup(uid, earlier) if earlier else None
    name = relatives.pool if basis is Basis.POOL else relatives.family
    return lookup(GROUPS_UID, name) if name else None


def history_of(
    record: DecisionRecord, context: DecisionContext, lookup: Lookup, swap_lack: Callable[[str], Optional[str]]
) -> History:
    """What is known now of a job that was decided on before."""
    return History(
        knowledge=lookup(record.uid, record.signature),
        find_imported=lambda: lookup(record.uid, context.imported_signature) if context.imported_signature else None,
        swap_lack=swap_lack,
        find_relatives=lambda basis: find_relatives(lookup, record.uid, context.relatives, context.earlier, basis),
        variant=context.relatives.variant,
        left_types=context.left_types,
    )


def restore(record: DecisionRecord, site: Site, context: Optional[DecisionContext] = None) -> tuple[Request, Identity]:
    """The job as its decision saw it, but for its name and command, which are never stored."""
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
        unlearnable=record.barrier,
        input_mib=context.input_mib,
        starts_steps=context.starts_steps,
        family=context.relatives.family,
        portable=context.relatives.pool,
        variant=context.relatives.variant,
        in_workflow=context.in_workflow,
    )
    return request, identity


def placement_of(record: DecisionRecord, outcome: Optional[Outcome] = None) -> dict[str, Optional[str]]:
    """Where one of the record's outcomes puts the job, by the keys of `set`. With none, where it asked to be."""
    queue = record.queue and record.queue.replace(" ", ",")
    placement = {"queue": queue, "qos": record.qos, "project": record.project, "constraint": record.constraint}
    if outcome is not record.outcome:
        placement.update({move.field: move.before for move in reversed(record.outcome.moves)})
    placement.update({move.field: move.after for move in (outcome.moves if outcome else ())})
    return placement
