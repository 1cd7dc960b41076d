"""Finds decisions and records opt-outs for `jobfit off --restore JOBID`, whose user cannot read the shared directory.

The owner changes the job with the scheduler's own commands, so nothing here changes a job. What it records can
only have a job given its own request.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Optional

from esub.policy.matching import Matcher
from esub.service.access import Caller, Refused
from esub.settings import load_compiled
from jobcache.shared_fs import decisions, ledger
from jobcache.shared_fs.ledger import Amendment, Ledger, OptOut
from jobcore import bounds, codec
from jobcore.errors import InputError, JobfitError
from jobcore.records import DecisionRecord
from jobcore.site.paths import Places

MAX_IN_REPLY = 2000
_MAX_AMENDMENTS = 100
_CLOCKS_DIFFER_S = 300


@dataclass(frozen=True)
class Decided:
    """A decision, with what has been done to its jobs since."""

    record: DecisionRecord
    entries: Optional[Ledger] = None  # None also where it cannot be read, which must not keep a job lowered


@dataclass(frozen=True)
class Found:
    """Some decisions of one user."""

    decided: tuple[Decided, ...] = ()
    known_since: float = 0.0  # older decisions are no longer kept


def by_ids(places: Places, uid: int, ids: Collection[str]) -> Found:
    """Find these decisions of a user, even if the collector has not taken them yet."""
    records = decisions.Decisions(places).find(uid, ids)
    if len(records) < len(ids):
        records.update({each.id: each for each in decisions.uncollected(places) if each.uid == uid and each.id in ids})
    return Found(tuple(_with_ledger(places, record) for record in records.values()))


def by_time(places: Places, uid: int, first: float, last: float, most: Optional[int] = None) -> Found:
    """Find a user's decisions on the jobs that were submitted from `first` to `last`: the `most` nearest of them."""
    records = {each.id: each for each in decisions.uncollected(places) if each.uid == uid}
    oldest = time.time()
    for record in decisions.published(places, uid):  # in the order of their arrival, which is not that of their times
        records[record.id], oldest = record, min(oldest, record.time)
    near = [each for each in records.values() if first - _CLOCKS_DIFFER_S <= each.time <= last + _CLOCKS_DIFFER_S]
    near.sort(key=lambda record: abs(record.time - first))
    known_since = oldest if decisions.has_dropped_some(places, uid) else 0.0
    return Found(tuple(_with_ledger(places, record) for record in near[:most]), known_since)


def _with_ledger(places: Places, record: DecisionRecord) -> Decided:
    try:
        return Decided(record, ledger.read(places, record.id))
    except (JobfitError, OSError, ValueError):
        return Decided(record)


def record_opt_out(places: Places, caller: Caller, uid: int, decision_id: str, text: str) -> None:
    """Write the opt-out that a user has sent as JSON, if the decision is that user's and the policy allows it."""
    found = by_ids(places, uid, [decision_id]).decided
    if not found:
        raise Refused("that job's decision is not one of yours")
    context, settings = found[0].record.context, load_compiled(places.compiled)
    if context and settings and not caller.is_admin:
        actions = Matcher(settings.policy).result_of(context.rules).enforced.actions
        if actions.allow_opt_out is False:
            raise Refused("the site's policy does not let this job opt out; an admin can restore it")
    ledger.write_opt_out(places, decision_id, _checked_opt_out(text))


def _checked_opt_out(text: str) -> OptOut:
    try:
        sent = codec.loads(OptOut, text)
    except (ValueError, RecursionError):
        raise InputError("that is no opt-out") from None
    if not ledger.JOB_ID.fullmatch(sent.job_id) or len(sent.amendments) > _MAX_AMENDMENTS:
        raise InputError("that opt-out is out of range")
    return OptOut(ledger.VERSION, sent.job_id, tuple(_checked(entry, sent.job_id) for entry in sent.amendments))


def _checked(entry: Amendment, job_id: str) -> Amendment:
    """Return a user's amendment with nothing in it that the steward would act on, or that a helpdesk could misread."""
    amounts = (entry.reservation_mib, entry.cpus, entry.walltime_s, entry.attempt)
    is_sound = (
        entry.kind in (ledger.RESTORED, ledger.EXTENDED)
        and 0 <= entry.time <= time.time() + _CLOCKS_DIFFER_S
        and all(0 <= amount <= bounds.MOST_MIB for amount in amounts)
        and all(ledger.JOB_ID.fullmatch(other) for other in entry.spared)
        and (entry.queue or "").isprintable()
        and len(entry.queue or "") <= bounds.MOST_TEXT
    )
    if not is_sound:
        raise InputError("that opt-out is out of range")
    return replace(entry, reason=ledger.RESTORE_REASON, job_id=None, only=job_id, awaited=entry.awaited and job_id)
