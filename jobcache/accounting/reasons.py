"""Tells why a run was not lowered."""

from __future__ import annotations

import re
from typing import NamedTuple, Optional

from jobcache.accounting.charges import Charge
from jobcache.shared_fs import ledger
from jobcore.records import OPTED_OUT, DecisionRecord, Kept


class Reason(NamedTuple):
    """`key` is for programs, and `text` completes "not lowered, since"."""

    key: str
    text: str


UNSEEN = Reason("no_decision", "no decision is recorded: jobfit was off, down or sidestepped")
BY_OWNER = Reason("changed_by_owner", "its owner or an admin changed its reservation")
WAS_SENT_BACK = Reason("sent_back", "its node had sent it back with its own request")
_NOT_IN_POLICY = Reason("not_in_policy", "no rule of the policy lowers it")
_REASONS = {
    Kept.NOT_IN_POLICY: _NOT_IN_POLICY,
    Kept.POLICY_MINIMUM: _NOT_IN_POLICY,
    Kept.SCHEDULER_LIMITS: Reason("scheduler_limits", "the scheduler's own limits held it up"),
    Kept.CONTROL: Reason("control", "it was held back for the control group"),
    Kept.TOO_FEW_RUNS: Reason("too_few_runs", "its kind had too few runs"),
    Kept.AFTER_FAILURE: Reason("after_failure", "an earlier run of its kind failed or left a doubt"),
    Kept.LARGER: Reason("larger", "it was larger than the earlier runs of its kind"),
    Kept.STEPS: Reason("steps", "it might start steps, and an earlier release kept such jobs whole"),
    Kept.NO_SIDECAR: Reason("no_sidecar", "a node on which it might have landed could not have protected it"),
    Kept.NO_REQUEST: Reason("no_request", "it named no memory"),
    Kept.FREES_NOTHING: Reason("frees_nothing", "less memory would have freed no part of a node"),
    Kept.FITS: Reason("fits", "it asked for no more than it needed"),
}
# Earlier releases stored the reason only as a note, in these words.
_BY_OLD_NOTE = (
    (r"no run of this kind|good runs needed|no runs of its own", Kept.TOO_FEW_RUNS),
    (r"suspended after|given less failed|with which a run failed|must confirm it", Kept.AFTER_FAILURE),
    (r"it asks for more|its input is more", Kept.LARGER),
    (r"AllowedRAMSpace", Kept.STEPS),
    (r"no sidecar has measured|sidecar cannot raise", Kept.NO_SIDECAR),
    (r"it names no memory", Kept.NO_REQUEST),
    (r"^the request is unchanged", Kept.FITS),
)
_NO_VALUE = "no learned value: "


def why_not_lowered(charge: Charge, decision: Optional[DecisionRecord]) -> Reason:
    if charge.changed_by_owner:
        return BY_OWNER
    if any(action.kind in (ledger.RESIZED, ledger.REQUEUED, ledger.RESTORED) for action in charge.run.actions):
        return Reason("given_back", "it was given its own request back while it waited")
    if decision is None:
        return UNSEEN
    if decision.barrier:
        return Reason("opted_out" if decision.barrier == OPTED_OUT else "cannot_learn", decision.barrier)
    if decision.control:
        return _REASONS[Kept.CONTROL]
    if decision.shadow and charge.under(decision.shadow.granted).is_lowered:
        return Reason("shadow", "the rule that would lower it is in shadow mode")
    if not charge.asked_mib:
        return _REASONS[Kept.NO_REQUEST]
    if charge.most_mib > charge.asked_mib:
        return Reason("raised", "the policy gave it more")
    outcome = decision.shadow or decision.outcome
    if outcome.kept is None:
        return _by_old_notes(outcome.notes)
    return _REASONS.get(outcome.kept) or Reason(outcome.kept.value, outcome.kept_detail or "")


def _by_old_notes(notes: tuple[str, ...]) -> Reason:
    for note in notes:
        if note.startswith((_NO_VALUE, "the request is unchanged")):
            found = (_REASONS[kept] for pattern, kept in _BY_OLD_NOTE if re.search(pattern, note))
            return next(found, Reason("other", note.removeprefix(_NO_VALUE)))
    return _NOT_IN_POLICY
