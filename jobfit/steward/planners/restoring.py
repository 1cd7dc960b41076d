"""Plans how waiting jobs get their own requests back: for `jobfit off --restore` and for the steward."""

from __future__ import annotations

import collections
import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Optional

from esub.routing import facts
from esub.scheduler.queue import STAYS, Placing, Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import RESTORE_REASON, Amendment, Ledger, OptOut
from jobcore.resources import ABSENT, Amount, Resources, number
from jobfit.steward.changes import JobChange, Update
from jobfit.steward.managed_job import ManagedJob
from jobfit.steward.observing import Seen
from jobfit.steward.planners import finishing

_TIED = (
    "its owner has changed its memory, which is tied to its CPUs; name it to restore both: jobfit off --restore JOBID"
)


class Result(enum.Enum):
    """The outcome of restoring one job."""

    RESTORED = "restored"
    CHANGED_BY_OWNER = "changed_by_owner"
    FAILED = "failed"


@dataclass(frozen=True)
class Restoration:
    """What became of a job or an array element. A job that already has its own request has no Restoration."""

    job: Queued
    result: Result
    before: Optional[Resources] = None
    after: Optional[Resources] = None
    error: Optional[str] = None
    place: tuple[tuple[str, str], ...] = ()  # where it goes back to, as a Placing


def assess(seen: Seen, queue: Queue, *, everything: bool = False) -> list[Restoration]:
    """Return what each of the jobs is to get. With `everything`, a value that its owner has lowered goes back too."""
    own = _own_request(seen.managed)
    place, found = _place_before_sizing(seen.managed, own, queue), []
    for job in seen.jobs:
        entries = _as_all_ours(seen, job, queue) if everything else seen.entries_of(job)
        each = _assess(seen.managed, own, job, queue, entries, everything=everything)
        found.append(_with_move(each, job, place, seen, queue))
    return list(filter(None, found))


def plan_restore(seen: Seen, scope: str, planned: Sequence[Restoration], queue: Queue) -> JobChange:
    """Plan the opt-out of `scope`, the job, array or element that `seen` shows, with the restorations of `assess`."""
    moving = [each for each in planned if each.result is Result.RESTORED]
    earlier, amendments = confirmed_opt_out(seen, scope, queue).amendments, _amendments(seen, scope, moving)
    intent = OptOut(ledger.VERSION, scope, (*earlier, *(replace(entry, awaited=scope) for entry in amendments)))
    result = OptOut(ledger.VERSION, scope, (*earlier, *amendments))
    calls = _updates(seen, moving, queue)
    return JobChange(seen.managed.record.id, result, intent if calls else None, calls, f"given {RESTORE_REASON}")


def plan_opted_out(seen: Seen, queue: Queue) -> list[JobChange]:
    """Plan the restore of the waiting jobs that have opted out, and that still have a value of jobfit's."""
    changes = []
    for opt_out in seen.entries.opt_outs:
        covered = replace(seen, jobs=[job for job in seen.jobs if ledger.is_within(job.job_id, opt_out.job_id)])
        waiting = [job for job in covered.jobs if job.stage is Stage.WAITING]
        planned = assess(replace(covered, jobs=waiting), queue) if waiting else []
        if any(each.result is Result.RESTORED for each in planned):
            changes.append(plan_restore(covered, opt_out.job_id, planned, queue))
    return changes


def confirmed_opt_out(seen: Seen, scope: str, queue: Queue) -> OptOut:
    """Return the opt-out of `scope` with only those of its amendments that have reached a job."""
    amendments = [entry for entry in seen.entries.amendments if entry.only == scope]
    return OptOut(ledger.VERSION, scope, finishing.confirmed(amendments, scope, seen, queue))


def _own_request(managed: ManagedJob) -> Resources:
    """Return what the user asked for, within the policy's cap, since the scheduler might never run a larger job."""
    record, cap = managed.record, managed.rules.actions.max_memory_mib
    granted, unlearned = record.outcome.granted, managed.own.granted

    def own(asked: Amount, otherwise: Amount) -> Amount:
        if not isinstance(asked, int):
            return otherwise
        return min(asked, cap) if isinstance(cap, int) else asked

    reservation = own(record.requested.reservation_mib, unlearned.reservation_mib)
    if not managed.traits.reservation_is_optional and not isinstance(reservation, int):  # an update cannot unset it
        given = [number(change.after) or 0 for change in record.outcome.changes if change.field == "reservation_mib"]
        reservation = max(given, default=0) or granted.reservation_mib
    return replace(
        granted,
        cpus=managed.own_cpus or granted.cpus,
        reservation_mib=reservation,
        limit_mib=own(record.requested.limit_mib, unlearned.limit_mib),
        walltime_s=record.outcome.attempts[-1][0] if record.outcome.attempts else granted.walltime_s,
    )


def _as_all_ours(seen: Seen, job: Queued, queue: Queue) -> Ledger:
    """Return a ledger by which the job's present memory and CPUs are jobfit's doing."""
    mib = queue.reservation_mib(job, seen.managed.memory_basis) or 0
    given = Amendment(seen.now, ledger.RESIZED, mib, "", cpus=job.cpus)
    return Ledger(ledger.VERSION, (mib,), amendments=(*seen.entries.amendments, given), our_cpus=(job.cpus,))


def _place_before_sizing(managed: ManagedJob, own: Resources, queue: Queue) -> Placing:
    """Return what undoes the moves that the job would not have had at its own request."""
    record, matcher = managed.record, managed.matcher
    if not record.outcome.moves:
        return STAYS
    lowered, whole = (
        matcher.narrow(matcher.start(), facts.of_grant(size, managed.request.notation))
        for size in (record.outcome.granted, own)
    )
    for_its_size = {
        rule.name for rule in matcher.rules((lowered.matching & ~whole.matching) | (whole.exempt & ~lowered.exempt))
    }
    last_rule = record.outcome.moves[-1].rule
    if managed.context.left_types and last_rule not in {rule.name for rule in matcher.rules(matcher.after_sizing)}:
        for_its_size.add(last_rule)  # it moved once it was sized, by a rule that the policy has lost since
    moves = [move for move in record.outcome.moves if move.rule in for_its_size and move.field in queue.movable]
    return {move.field: move.before or "" for move in reversed(moves)}


def _with_move(
    each: Optional[Restoration], job: Queued, place: Placing, seen: Seen, queue: Queue
) -> Optional[Restoration]:
    """Add the way back to a job's restoration, unless it has been moved since its submission."""
    if not place or set(job.queue.split()) - set((seen.managed.record.queue or "").split()):
        return each
    if each and each.result is Result.RESTORED:
        return replace(each, place=tuple(place.items()))
    moved = (entry for entry in seen.entries.amendments if entry.queue is not None and not entry.awaited)
    if each or "queue" not in place or any(entry.reaches([job.job_id]) for entry in moved):
        return each
    held = seen.managed.held_by(queue, job, seen.entries)  # the steward has raised it, but not moved it back
    return Restoration(job, Result.RESTORED, held, held, place=tuple(place.items()))


def _assess(
    managed: ManagedJob, own: Resources, job: Queued, queue: Queue, entries: Ledger, *, everything: bool
) -> Optional[Restoration]:
    """Return what a job is to get. CPUs, memory, limit and walltime each go back unless the owner has set that one."""
    shaped = managed.as_granted(job, entries)
    mib = queue.reservation_mib(shaped, managed.memory_basis)
    before = after = managed.held_by(queue, job, entries)
    # A job that the scheduler has requeued may still have a value that its siblings have since left behind.
    given = managed.as_ever_given(entries) if job.restarted else entries
    is_our_memory, owners_change = mib in set(given.ours) - set(given.foreign), False
    if min(managed.ever_given_cpus(entries), default=0) < managed.own_cpus:  # jobfit has taken some CPUs
        are_ours = job.cpus == managed.asked_cpus(job) and job.cpus in managed.our_cpus(given)
        is_untouched = are_ours and is_our_memory and (everything or managed.has_granted_limit(shaped))
        if managed.memory_follows_cpus and not is_untouched:
            if managed.asked_cpus(job) != managed.own_cpus:
                return _tied(managed, job, has_our_cpus=are_ours)
            if shaped.cpus != managed.own_cpus:
                return None
        elif job.cpus < managed.own_cpus and are_ours:
            after = replace(after, cpus=own.cpus, limit_mib=managed.limit_at(managed.own_cpus))
        elif job.cpus < managed.own_cpus:
            owners_change = True
    if _needs_own_memory(managed, own, mib, gets_cpus=after != before):
        if is_our_memory:
            own_mib = number(own.reservation_mib)
            after = replace(after, reservation_mib=managed.memory_basis.fit(own_mib, after) if own_mib else ABSENT)
        else:
            owners_change = True
    after = _with_own_limit(managed, own, shaped, after)
    if _has_less_walltime(managed, own, job):
        if everything or job.walltime_s in dict(managed.record.outcome.attempts):
            after = replace(after, walltime_s=own.walltime_s)
        else:
            owners_change = True
    return _restoration(job, before, after, owners_change=owners_change)


def _tied(managed: ManagedJob, job: Queued, *, has_our_cpus: bool) -> Restoration:
    """Return the result for a job whose CPUs and memory can only change together, where its owner has set one."""
    if has_our_cpus and job.cpus < managed.own_cpus:
        return Restoration(job, Result.FAILED, error=_TIED)
    return Restoration(job, Result.CHANGED_BY_OWNER)


def _needs_own_memory(managed: ManagedJob, own: Resources, mib: Optional[int], *, gets_cpus: bool) -> bool:
    """Return whether a job's reservation has to change. `mib` is None if it cannot be read."""
    own_mib = number(own.reservation_mib) or 0
    if mib is None:
        return 0 < managed.first_mib < own_mib
    return mib < own_mib or (mib > 0 and own.reservation_mib is ABSENT) or (gets_cpus and managed.memory_follows_cpus)


def _with_own_limit(managed: ManagedJob, own: Resources, job: Queued, resources: Resources) -> Resources:
    limit, own_limit = number(resources.limit_mib), number(own.limit_mib)
    if limit and (own_limit is None or limit < own_limit) and managed.has_granted_limit(job):
        return replace(resources, limit_mib=own.limit_mib)
    return resources


def _has_less_walltime(managed: ManagedJob, own: Resources, job: Queued) -> bool:
    return bool(managed.record.outcome.attempts) and 0 < (job.walltime_s or 0) < (number(own.walltime_s) or 0)


def _restoration(job: Queued, before: Resources, after: Resources, *, owners_change: bool) -> Optional[Restoration]:
    if after != before:
        return Restoration(job, Result.RESTORED, before, after)
    return Restoration(job, Result.CHANGED_BY_OWNER) if owners_change else None


def _updates(seen: Seen, moving: Sequence[Restoration], queue: Queue) -> tuple[Update, ...]:
    """Return the calls for these restorations. Elements of an array that get the same change share one."""
    alike = collections.defaultdict(list)
    for each in moving:
        if each.before and each.after:
            alike[each.before, each.after, each.place].append(each.job)
    calls = []
    for (before, after, place), jobs in alike.items():
        movers = set(jobs)
        for target in queue.updates(jobs, [job for job in seen.jobs if job not in movers]):
            shaped = replace(seen.managed.as_granted(target), cpus=number(before.cpus) or target.cpus)
            calls.append(Update(shaped, seen.managed.memory_basis, before, after, dict(place)))
    return tuple(calls)


def _amendments(seen: Seen, scope: str, moving: Sequence[Restoration]) -> list[Amendment]:
    """Return the amendments for the queue, for CPUs and memory, and for the walltime, each for its own jobs."""
    blank = Amendment(seen.now, ledger.RESTORED, 0, RESTORE_REASON, only=scope)
    reached: dict[Amendment, set[str]] = collections.defaultdict(set)
    for each in moving:
        old, new, job_id = each.before, each.after, each.job.job_id
        if old is None or new is None:
            continue
        cpus = (number(new.cpus) or 0) if new.cpus != old.cpus else 0
        cpus_only = new.reservation_mib == old.reservation_mib
        mib = number(new.reservation_mib) or 0
        if (queue := dict(each.place).get("queue")) is not None:
            reached[replace(blank, reservation_mib=mib, cpus_only=True, queue=queue)].add(job_id)
        if cpus or not cpus_only:
            reached[replace(blank, reservation_mib=mib, cpus=cpus, cpus_only=cpus_only)].add(job_id)
        if new.walltime_s != old.walltime_s:  # which takes it to its last attempt
            seconds, last = number(new.walltime_s) or 0, len(seen.managed.record.outcome.attempts) - 1
            reached[replace(blank, kind=ledger.EXTENDED, walltime_s=seconds, attempt=last)].add(job_id)
    waiting = [job.job_id for job in seen.jobs if job.stage is Stage.WAITING]
    return [replace(entry, spared=tuple(j for j in waiting if j not in ids)) for entry, ids in reached.items()]
