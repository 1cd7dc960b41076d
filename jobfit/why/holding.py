"""Works out what was set aside for an attempt, how that changed while it ran, and what others than jobfit set."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Optional

from esub.decision.recorded import placement_of
from esub.scheduler import registry
from jobcache.shared_fs import ledger
from jobcache.shared_fs.following import Adjustment, Followed
from jobcache.shared_fs.ledger import Amendment
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import masking
from jobcore.errors import JobfitError
from jobcore.records import Move, Outcome, Run
from jobcore.resources import ABSENT, NOTHING_KNOWN, UNKNOWN, UNLIMITED, Amount, Resources, number
from jobcore.schedulers.traits import traits_of
from jobcore.site.model import Site
from jobcore.units import format_mib
from jobfit.output import views
from jobfit.steward.planners.resizing import WORTH_LOWERING, WORTH_RAISING
from jobfit.why.job_record import JobAttempt, JobRecord

STEWARDS_ACTIONS = (ledger.RESIZED, ledger.REQUEUED, ledger.EXTENDED, ledger.RESTORED)
_FIELDS = ("cpus", "reservation_mib", "limit_mib", "walltime_s", "hosts", "gpus")
_SHOWN_LIMIT = 0.05  # bjobs rounds it
_A_MINUTE_S = 60  # the schedulers round a walltime up to this
_SAME_START_S = 0.01


@dataclass(frozen=True)
class OutsideChange:
    """A value that the scheduler held, and that is not the last which jobfit gave the job."""

    field: str
    before: Amount
    after: Amount


@dataclass(frozen=True)
class Holding:
    """What a job's latest attempt held, and the changes that led to that."""

    outcome: Outcome  # the decision's, with the resources, the queue and the ceiling as they were in the end
    amendments: Sequence[Amendment]
    followed: Sequence[dict[str, Any]]
    outside: Sequence[OutsideChange]
    may_be_credit: Optional[OutsideChange] = (
        None  # a longer walltime, while the job runs and no record tells who raised it
    )


def holding_of(job: JobRecord) -> Holding:
    attempt, decision = job.latest, job.decision
    until = attempt.started or attempt.ended or math.inf  # later amendments are for other elements of its array
    amendments = [each for each in job.amendments if each.time <= until + (0 if attempt.run else 1)]
    followed = changes_of(JobHistory(attempt.run), list(job.followed))
    ours = _as_jobfit_left_it(job, amendments, followed)
    held = held_by(attempt, ours)
    if decision is None:
        return Holding(Outcome(held, ceiling_mib=_ceiling_mib(job, held)), amendments, followed, ())
    given = [decision.outcome.granted.reservation_mib, *(each.reservation_mib for each in amendments)]
    changes = [each for each in _differences(ours, held) if not (_was_left_alone(each, given) or _is_nodes(each, job))]
    is_running = attempt.started and not attempt.ended
    may_be_credit = next((each for each in changes if is_running and _added_s(each)), None)
    outside = [change for change in changes if change is not may_be_credit]
    moves = (*decision.outcome.moves, *_moved(job))
    outcome = replace(decision.outcome, granted=held, moves=moves, ceiling_mib=_ceiling_mib(job, held))
    return Holding(outcome, amendments, followed, outside, may_be_credit)


def held_by(attempt: JobAttempt, ours: Resources = NOTHING_KNOWN) -> Resources:
    """Return what an attempt held: as the scheduler says, or else as the sidecar saw, or else `ours`."""
    run, told = attempt.run, attempt.told
    held = ours
    if run and run.granted and (ours == NOTHING_KNOWN or (not told and _saw_its_reservation(run))):
        held = replace(run.granted, reservation_mib=run.reservations[-1][1]) if run.reservations else run.granted
    if told is None:
        return held
    said: dict[str, Any] = {
        field: value for field in _FIELDS if _is_news(field, getattr(held, field), value := getattr(told.held, field))
    }
    held = replace(held, **said)
    mib, hosts = number(held.reservation_mib), number(held.hosts)
    if held.host_reservation_mib is not ABSENT and mib and hosts:
        return replace(held, host_reservation_mib=mib // hosts)
    return held


def _saw_its_reservation(run: Run) -> bool:
    return traits_of(run.scheduler).tells_reservation and run.expected_hosts == 1


def _is_news(field: str, ours: Amount, theirs: Amount) -> bool:
    """Return whether the scheduler gives a value that differs from jobfit's by more than its own rounding."""
    if theirs is UNKNOWN or {ours, theirs} == {ABSENT, UNLIMITED}:
        return False
    if isinstance(ours, int) and isinstance(theirs, int):
        if field == "limit_mib":
            return abs(theirs - ours) > _SHOWN_LIMIT * ours
        if field == "walltime_s":
            return not 0 <= theirs - ours < _A_MINUTE_S
    return True


def _as_jobfit_left_it(
    job: JobRecord, amendments: Sequence[Amendment], followed: Sequence[dict[str, Any]]
) -> Resources:
    run = job.latest.run
    ours = job.decision.outcome.granted if job.decision else NOTHING_KNOWN
    if run and run.granted and not amendments and any(action.kind in STEWARDS_ACTIONS for action in run.actions):
        ours = run.granted  # the ledger has expired
    reservations: list[tuple[float, Amount]] = [
        (change["time"], change["reservation_mib"]) for change in followed if change["confirmed"]
    ]
    for each in amendments:
        ours = each.applied_to(ours)
        if each.sets_reservation:
            reservations.append((each.time, ours.reservation_mib))
        if each.kind in (ledger.REQUEUED, ledger.RESTORED) and job.decision and not each.cpus_only:
            ours = replace(ours, limit_mib=_limit_given_back(job, ours))
    if (sent_back := job.sent_back) and sent_back is not run and job.decision:
        ours = replace(ours, cpus=sent_back.own_cpus or ours.cpus)
        reservations.append((sent_back.ended, job.decision.requested.reservation_mib))
    latest = max(reservations, key=lambda change: change[0], default=None)
    return replace(ours, reservation_mib=latest[1]) if latest else ours


def _limit_given_back(job: JobRecord, ours: Resources) -> Amount:
    """Return a job's limit after a requeue or a restore.

    The ledger does not record limits, so if jobfit had rewritten this one, the scheduler is believed.
    """
    told, run = job.latest.told, job.latest.run
    was_rewritten = job.decision and job.decision.requested.limit_mib != ours.limit_mib
    if not was_rewritten:
        return ours.limit_mib
    return told.held.limit_mib if told else (run and run.ceiling_mib) or UNKNOWN


def _differences(ours: Resources, held: Resources) -> Iterator[OutsideChange]:
    """Yield the values that differ from jobfit's. A default that fills in a value left open is no change."""
    for field in (*_FIELDS, "host_reservation_mib"):
        before, after = getattr(ours, field), getattr(held, field)
        if isinstance(before, int) and before != after:
            yield OutsideChange(field, before, after)


def _was_left_alone(change: OutsideChange, given: Sequence[Amount]) -> bool:
    """Return whether the steward skipped this array element, since its reservation was close to the new one."""
    new, kept = number(change.before), number(change.after)
    if change.field != "reservation_mib" or not (new and kept):
        return False
    return kept in given and WORTH_LOWERING * kept < new < WORTH_RAISING * kept


def _added_s(change: OutsideChange) -> int:
    """Return the seconds by which a change lengthens the walltime, or 0 if it does not."""
    before, after = number(change.before), number(change.after)
    return max(after - before, 0) if change.field == "walltime_s" and before and after else 0


def _is_nodes(change: OutsideChange, job: JobRecord) -> bool:
    """Return whether the job's node made this change, by crediting the job or by sending it back."""
    if change.field == "walltime_s":
        credited_s = sum(attempt.run.usage.credited_s for attempt in job.own_attempts if attempt.run)
        return bool(credited_s) and 0 < _added_s(change) < credited_s + 2 * _A_MINUTE_S
    if not (job.sent_back and job.decision):
        return False
    asked = job.decision.requested
    lowered, own = number(getattr(job.decision.outcome.granted, change.field)), number(getattr(asked, change.field))
    # A policy may allow less than was asked, and memory for each CPU is rounded up.
    rounding = (number(asked.cpus) or 1) if change.field.endswith("_mib") else 0
    return bool(lowered and own and lowered <= (number(change.after) or 0) <= own + rounding)


def _moved(job: JobRecord) -> list[Move]:
    told, decision = job.latest.told, job.decision
    queue = placement_of(decision, decision.outcome)["queue"] if decision else None
    if queue and told and told.queue and not set(told.queue.split(",")) <= set(queue.split(",")):
        return [Move("queue", queue, told.queue, "")]
    return []


def _ceiling_mib(job: JobRecord, held: Resources) -> Optional[int]:
    run, decision = job.latest.run, job.decision
    if run and run.ceiling_mib and run.expected_hosts == 1:
        return run.ceiling_mib
    if decision is None or decision.outcome.ceiling_mib is None:
        return None
    ceiling_mib = decision.outcome.ceiling_mib
    if not traits_of(decision.scheduler).has_separate_limit:
        return max(ceiling_mib, number(held.reservation_mib) or 0)
    return number(held.limit_mib) if ceiling_mib == decision.outcome.granted.limit_mib else ceiling_mib


def records_of(job_history: JobHistory, site: Site) -> list[Followed]:
    """Return the steward's records of a job, checked against the scheduler wherever they could be out of date."""
    run, records = job_history.run, []
    for record in job_history.followed:
        has_ended = run is not None and record.started <= run.started + _SAME_START_S
        if job_history.decision and (record.sent or not has_ended):
            record = _checked(record, job_history.decision.scheduler, site)
        records.append(record)
    return records


def _checked(record: Followed, name: str, site: Site) -> Followed:
    with contextlib.suppress(JobfitError):
        queue = registry.get(name).queue(site)
        for job in queue.look(record.job_id):
            if (job.job_id, job.decision_id) == (record.job_id, record.decision_id) and not job.changing:
                mib = queue.reservation_mib(job, record.memory_basis)
                return record.settled(mib) if job.running or mib in (record.mibs[-1], *record.given_mibs) else record
    return record


def changes_of(job_history: JobHistory, records: list[Followed]) -> list[dict[str, Any]]:
    """Return each change, oldest first. If the steward's record is gone, the run's own list has to do."""
    run, changes = job_history.run, []
    if run and not any(abs(record.started - run.started) <= _SAME_START_S for record in records):
        changes += [_change(run.job_id, Adjustment(run.started + at_s, mib, "")) for at_s, mib in run.reservations]
    for record in records:
        changes += [_change(record.job_id, each) for each in record.adjustments]
        if record.pending and record.sent:
            changes.append(_change(record.job_id, record.pending, confirmed=False))
    return changes


def _change(job_id: str, adjustment: Adjustment, *, confirmed: bool = True) -> dict[str, Any]:
    return {
        "job_id": job_id,
        "time": adjustment.time,
        "reservation_mib": adjustment.mib,
        "reason": adjustment.reason or None,
        "by_owner": adjustment.by_owner,
        "confirmed": confirmed,
    }


def text_of(changes: list[dict[str, Any]], records: list[Followed]) -> Optional[str]:
    """Describe the changes, and why a job is not followed. Return None if there is nothing to say."""
    lines = []
    for change in changes:
        size, when = format_mib(change["reservation_mib"]), views.when(change["time"])
        reason = f" ({change['reason']})" if change["reason"] else ""
        if change["by_owner"]:
            what = f"by {when}, its owner or an admin had set its reservation to {size}"
        elif change["confirmed"]:
            what = f"at {when}, its reservation was set to {size}{reason}"
        else:
            what = f"at {when}, the steward asked for a reservation of {size}{reason}, which is not confirmed"
        lines.append(f"While job {change['job_id']} ran, {what}")
    lines += [f"Job {record.job_id} is not followed: {record.left_alone}" for record in records if record.left_alone]
    return masking.printable("\n".join(lines)) if lines else None
