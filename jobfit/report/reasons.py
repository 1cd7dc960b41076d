"""Why a job was not lowered, in a few words that many jobs share."""

from __future__ import annotations

import re
from typing import NamedTuple, Optional

from esub.decision.eligibility import OPTED_OUT
from jobcache.shared_fs import ledger
from jobcore.records import DecisionRecord
from jobfit.report.charges import Charge


class Reason(NamedTuple):
    """`key` is for programs, and `text` completes "not lowered, since"."""

    key: str
    text: str


UNSEEN = Reason("no_decision", "no decision is recorded: jobfit was off, down or sidestepped")
_NO_MEMORY = Reason("no_request", "it named no memory")
# A decision keeps its reason only as a note. tests/quick/test_report.py makes real decisions give each of these.
_BY_NOTE = (
    (r"no run of this kind|good runs needed|no runs of its own", Reason("too_few_runs", "its kind had too few runs")),
    (
        r"suspended after|given less failed|with which a run failed|must confirm it",
        Reason("after_failure", "an earlier run of its kind failed or left a doubt"),
    ),
    (r"it asks for more|its input is more", Reason("larger", "it was larger than the earlier runs of its kind")),
    (r"AllowedRAMSpace", Reason("steps", "it may start steps, for which Slurm's AllowedRAMSpace leaves no room")),
    (r"no sidecar has measured|sidecar cannot raise", Reason("no_sidecar", "no sidecar could have kept its ceiling")),
    (r"it names no memory", _NO_MEMORY),
    (r"^the request is unchanged", Reason("fits", "it asked for no more than it needed")),
)
_NO_VALUE = "no learned value: "


def why_not_lowered(charge: Charge, decision: Optional[DecisionRecord]) -> Reason:
    if charge.changed_by_owner:
        return Reason("changed_by_owner", "its owner or an admin changed its reservation")
    if any(action.kind in (ledger.RESIZED, ledger.REQUEUED, ledger.RESTORED) for action in charge.run.actions):
        return Reason("given_back", "the steward gave it its own request back")
    if decision is None:
        return UNSEEN
    if decision.barrier:
        return Reason("opted_out" if decision.barrier == OPTED_OUT else "cannot_learn", decision.barrier)
    if decision.control:
        return Reason("control", "it was held back for the control group")
    if decision.shadow and charge.under(decision.shadow.granted).is_lowered:
        return Reason("shadow", "the rule that would lower it is in shadow mode")
    if not charge.asked_mib:
        return _NO_MEMORY
    if charge.most_mib > charge.asked_mib:
        return Reason("raised", "the policy gave it more")
    return _by_notes((decision.shadow or decision.outcome).notes)


def _by_notes(notes: tuple[str, ...]) -> Reason:
    for note in notes:
        if note.startswith((_NO_VALUE, "the request is unchanged")):
            known = (reason for pattern, reason in _BY_NOTE if re.search(pattern, note))
            return next(known, Reason("other", note.removeprefix(_NO_VALUE)))
    return Reason("not_in_policy", "no rule of the policy lowers it")
