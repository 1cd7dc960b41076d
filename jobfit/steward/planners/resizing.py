"""Plans for waiting jobs the reservation and the CPUs that a submission would get now."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.inputs import History
from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.records import Outcome
from jobcore.resources import number
from jobfit.steward.cases import Case, amended
from jobfit.steward.changes import JobChange, Update, Urgency
from jobfit.steward.observing import Seen

WORTH_LOWERING, WORTH_RAISING = 0.9, 1.02


@dataclass(frozen=True)
class Resize:
    """A new size for the waiting jobs of one decision."""

    mib: int
    reason: str
    urgency: Urgency
    cpus: Optional[int] = None  # None leaves each job with those that it has


def wanted_size(seen: Seen, history: History, queue: Queue) -> Optional[Resize]:
    """Return a new size for the waiting jobs of one decision, or None if no change is worth making."""
    case, entries, actions = seen.case, seen.entries, seen.case.plan.actions
    if not (case.context.resizable and (actions.learns or actions.sizes_cpus)) or actions.resize_pending is False:
        return None
    if not queue.may_resize(seen.jobs[0]) or case.keeps_phases(history):
        return None
    present = list(_resizable(seen, queue).items())
    # Going below demand takes controls that only the tag can carry, so the steward goes down to R_predict.
    cautious = replace(history, swap_lacks=())
    outcome = decided = case.decide(cautious)
    if not present or decided.rejected:
        return None
    cpus = _new_cpus(case, decided, [job for job, _ in present], entries)
    kept = None if cpus is None or cpus == decided.granted.cpus else cpus
    if kept:
        outcome = case.decide(cautious, kept)
    if outcome.rejected or outcome.granted.cpus != (cpus or case.record.outcome.granted.cpus):
        return None
    mib, first = number(outcome.granted.reservation_mib) or 0, case.first_ledger.ours[0]
    if 0 < first < mib and (optimal := case.decide(history, kept)).granted != outcome.granted:
        outcome, mib = optimal, max(first, number(optimal.granted.reservation_mib) or 0)
    mib = writable_mib(case, queue, replace(present[0][0], cpus=cpus or present[0][0].cpus), mib)
    moving = [(job, old) for job, old in present if _is_worth(old, mib) or cpus not in (None, job.cpus)]
    if not moving:
        return None
    raises = any(old < mib or job.cpus < (cpus or 0) for job, old in moving)
    # A CPU counts for as much memory as the job's own request has for each.
    mib_per_cpu = (case.own().granted.memory_mib or 0) // max(case.own_cpus, 1)
    moved_mib = sum(abs(old - mib) + abs(job.cpus - (cpus or job.cpus)) * mib_per_cpu for job, old in moving)
    reason = _reason(outcome, decided if any(cpus not in (None, job.cpus) for job, _ in moving) else None)
    return Resize(mib, reason, (raises, moved_mib), cpus)


def _new_cpus(case: Case, decided: Outcome, jobs: Sequence[Queued], entries: Ledger) -> Optional[int]:
    """The CPUs that the jobs are to have, or None where those are not the steward's business."""
    cpus, granted, own = number(decided.granted.cpus), case.granted_cpus, case.own_cpus
    if not (cpus and granted and (case.plan.actions.sizes_cpus or granted < own or entries.our_cpus)):
        return None
    if any(job.cpus != case.asked_cpus(job) for job in jobs):  # its owner has changed its tasks
        return None
    # A ceiling for each CPU holds for the decision's CPUs, and a walltime plan for their speed.
    if case.memory_follows_cpus or case.record.outcome.attempts:
        return own if cpus > granted else granted
    return cpus


def writable_mib(case: Case, queue: Queue, job: Queued, mib: int) -> int:
    """The reservation to set for `mib`, on a job with the CPUs that it is to have."""
    own, first = number(case.own().granted.reservation_mib) or 0, case.first_ledger.ours[0]
    if case.context.per == "gpus":  # SLURM_MEM_PER_GPU does not follow an update, so a step would ask for too much
        mib = max(mib, first)
    if case.context.per == "cpus" and case.granted_cpus:
        own = own and case.share.fit(own, case.resources(job.cpus, own))
        mib = mib and case.share.fit(mib, case.resources(job.cpus, mib))
        first = first if job.cpus == case.granted_cpus else own
    if mib in (own, first):
        return mib
    written = queue.writable_mib(job, case.share, mib)
    return min(written, own) if mib < own else written


def _is_worth(old_mib: int, new_mib: int) -> bool:
    return new_mib != old_mib and not WORTH_LOWERING * old_mib < new_mib < WORTH_RAISING * old_mib


def _reason(for_memory: Outcome, for_cpus: Optional[Outcome]) -> str:
    def rules(outcome: Outcome, field: str) -> list[str]:
        return [f'rule "{change.rule}": {change.reason}' for change in outcome.changes if change.field == field]

    reasons = rules(for_memory, "reservation_mib") or list(for_memory.notes[:1])
    if for_cpus:
        reasons += rules(for_cpus, "cpus") or [note for note in for_cpus.notes if "CPUs" in note][:1]
    return "; ".join(dict.fromkeys(reasons))


def plan_resize(seen: Seen, resize: Resize, queue: Queue, allowance: int) -> list[JobChange]:
    """Plan the resize of one job or array, as far as `allowance` updates go."""
    case, ours = seen.case, _resizable(seen, queue)
    moving = [job for job, mib in ours.items() if _is_worth(mib, resize.mib) or resize.cpus not in (None, job.cpus)]
    if not moving or any(entry.awaited and entry.kind == ledger.RESIZED for entry in seen.entries.amendments):
        return []
    if len(_targets(moving, seen, queue)) > allowance:
        moving = moving[:allowance]
    # The intent claims the new values, so that no crash leaves one which looks like an owner's.
    claimed = _claimed(seen, resize, queue)
    cpus = resize.cpus if resize.cpus and claimed.our_cpus else 0
    entries, entry = _with_room_for(claimed, Amendment(seen.now, ledger.RESIZED, resize.mib, resize.reason, cpus=cpus))
    movers = set(moving)
    left = {job: _mib(job, case, queue) for job in _waiting(seen) if job not in movers}
    spared = [job.job_id for job, mib in left.items() if job not in ours or not _is_at(resize, job, mib)]
    started = set(entry.spared) - {job.job_id for job in _waiting(seen)}  # before an earlier round got to them
    entry = replace(entry, spared=(*sorted(started), *spared))
    result = replace(
        amended(entries, entry),  # from now on, a job with an older value has it from its owner
        ours=(*{resize.mib, *(mib for mib in left.values() if mib in seen.entries.ours)},),
        our_cpus=(*{cpus, *(job.cpus for job in left if job.cpus in claimed.our_cpus)},) if cpus else claimed.our_cpus,
    )
    calls = tuple(_update(case, job, resize, queue) for job in _targets(moving, seen, queue))
    intent = amended(entries, replace(entry, awaited=moving[0].array_id))
    reason = f"reservation set to {resize.mib} MiB{f', CPUs to {cpus}' if cpus else ''}"
    return [JobChange(case.record.id, result, intent, calls, reason)]


def _waiting(seen: Seen) -> list[Queued]:
    return [job for job in seen.jobs if job.stage is Stage.WAITING]


def _mib(job: Queued, case: Case, queue: Queue) -> int:
    return queue.reservation_mib(job, case.share) or 0


def _is_at(resize: Resize, job: Queued, mib: int) -> bool:
    return mib == resize.mib and resize.cpus in (None, job.cpus)


def _resizable(seen: Seen, queue: Queue) -> dict[Queued, int]:
    """Return the waiting jobs that are as jobfit left them and have not opted out, with their reservations."""
    entries, found = seen.entries, {}
    for job in _waiting(seen):
        mib = seen.case.present_mib(queue, job, entries)
        if mib is not None and not entries.opt_out_of(job.job_id) and job.job_id not in entries.unreleased:
            found[job] = mib
    return found


def _targets(moving: Sequence[Queued], seen: Seen, queue: Queue) -> list[Queued]:
    movers = set(moving)
    return queue.updates(moving, [job for job in seen.jobs if job not in movers])


def _update(case: Case, job: Queued, resize: Resize, queue: Queue) -> Update:
    old, new = case.resources(job.cpus, _mib(job, case, queue)), case.resources(resize.cpus or job.cpus, resize.mib)
    return Update(replace(case.as_granted(job), cpus=job.cpus), case.share, old, new)


def _with_room_for(entries: Ledger, entry: Amendment) -> tuple[Ledger, Amendment]:
    """Return the ledger and the amendment to add. A resize that takes several rounds keeps its first amendment."""
    last = next((each for each in reversed(entries.amendments) if not each.only), None)
    if last and last == replace(entry, time=last.time, reason=last.reason, spared=last.spared):
        return replace(entries, amendments=tuple(each for each in entries.amendments if each is not last)), last
    return entries, entry


def _claimed(seen: Seen, resize: Resize, queue: Queue) -> Ledger:
    """Return the ledger with the new values as jobfit's, and with any other that a waiting job has as an owner's."""
    case, entries = seen.case, seen.entries
    waiting = [job for job in _waiting(seen) if not entries.opt_out_of(job.job_id)]
    unknown = {_mib(job, case, queue) for job in waiting} - set(entries.ours)
    entries = replace(entries, ours=(*{*entries.ours, resize.mib},), foreign=(*{*entries.foreign, *unknown},))
    if not resize.cpus or (resize.cpus == case.granted_cpus and not entries.our_cpus):
        return entries
    our_cpus = set(entries.our_cpus or [case.granted_cpus])
    foreign_cpus = {*entries.foreign_cpus, *({job.cpus for job in waiting} - our_cpus)}
    return replace(entries, our_cpus=(*{*our_cpus, resize.cpus},), foreign_cpus=tuple(foreign_cpus))
