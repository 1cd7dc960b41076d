"""Plans for waiting jobs the reservation and the CPUs that a submission would get now."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional

from esub.decision.decide import Decision
from esub.decision.inputs import History
from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.records import Outcome
from jobcore.resources import number
from jobfit.steward.changes import JobChange, Update, Urgency
from jobfit.steward.managed_job import ManagedJob, amended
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
    managed, actions = seen.managed, seen.managed.rules.actions
    if not (managed.context.resizable and (actions.learns or actions.sizes_cpus)) or actions.resize_pending is False:
        return None
    if not queue.may_resize(seen.jobs[0]) or managed.keeps_phases(history):
        return None
    present = _resizable(seen, queue)
    size = _size_now(seen, list(present), history) if present else None
    if size is None:
        return None
    first_job, cpus = next(iter(present)), size.cpus
    mib = writable_mib(managed, queue, replace(first_job, cpus=cpus or first_job.cpus), size.mib)
    moving = _worth_changing(present, mib, cpus)
    if not moving:
        return None
    changes_cpus = any(cpus not in (None, job.cpus) for job in moving)
    reason = _reason(size.for_memory, size.for_cpus if changes_cpus else None)
    return Resize(mib, reason, _urgency(managed, moving, mib, cpus), cpus)


class _Size(NamedTuple):
    """A reservation and CPUs, each with what explains it."""

    mib: int
    cpus: Optional[int]
    for_memory: Outcome
    for_cpus: Decision


def _size_now(seen: Seen, jobs: Sequence[Queued], history: History) -> Optional[_Size]:
    """Decide on the jobs again. Return None if they would be rejected, or get CPUs that the steward cannot give."""
    managed = seen.managed
    cautious = replace(history, may_go_below_demand=False)
    decision = managed.decide(cautious)
    outcome = decision.outcome
    if outcome.rejected:
        return None
    cpus = _new_cpus(managed, outcome, jobs, seen.entries)
    kept = None if cpus == outcome.granted.cpus else cpus
    if kept:
        outcome = managed.decide(cautious, kept).outcome
    if outcome.rejected or outcome.granted.cpus != (cpus or managed.record.outcome.granted.cpus):
        return None
    mib = number(outcome.granted.reservation_mib) or 0
    if 0 < managed.first_mib < mib and (optimal := managed.decide(history, kept).outcome).granted != outcome.granted:
        outcome, mib = optimal, max(managed.first_mib, number(optimal.granted.reservation_mib) or 0)
    return _Size(mib, cpus, outcome, decision)


def _urgency(managed: ManagedJob, moving: dict[Queued, int], mib: int, cpus: Optional[int]) -> Urgency:
    """Return whether a resize raises any job, and how much memory it moves in all."""
    raises = any(old < mib or job.cpus < (cpus or 0) for job, old in moving.items())
    # A CPU counts for as much memory as the job's own request has for each.
    mib_per_cpu = (managed.own.granted.memory_mib or 0) // max(managed.own_cpus, 1)
    moved_cpus = sum(abs(job.cpus - cpus) for job in moving) if cpus else 0
    return raises, sum(abs(old - mib) for old in moving.values()) + moved_cpus * mib_per_cpu


def _new_cpus(managed: ManagedJob, decided: Outcome, jobs: Sequence[Queued], entries: Ledger) -> Optional[int]:
    """Return the CPUs that the jobs are to have, or None if the steward leaves their CPUs alone."""
    cpus, granted, own = number(decided.granted.cpus), managed.granted_cpus, managed.own_cpus
    if not (cpus and granted and (managed.rules.actions.sizes_cpus or granted < own or entries.our_cpus)):
        return None
    if any(job.cpus != managed.asked_cpus(job) for job in jobs):  # its owner has changed its tasks
        return None
    # A ceiling for each CPU holds for the decision's CPUs, and a walltime plan for their speed.
    if managed.memory_follows_cpus or managed.record.outcome.attempts:
        return own if cpus > granted else granted
    return cpus


def writable_mib(managed: ManagedJob, queue: Queue, job: Queued, mib: int) -> int:
    """Return the reservation that the scheduler can be given for `mib`. `job` must have the CPUs that it is to get."""
    own, first = managed.own_mib, managed.first_mib
    if managed.context.per == "gpus":  # SLURM_MEM_PER_GPU does not follow an update, so a step would ask for too much
        mib = max(mib, first)
    if managed.context.per == "cpus" and managed.granted_cpus:
        own = own and managed.memory_basis.fit(own, managed.resources(job.cpus, own))
        mib = mib and managed.memory_basis.fit(mib, managed.resources(job.cpus, mib))
        first = first if job.cpus == managed.granted_cpus else own
    if mib in (own, first):
        return mib
    written = queue.writable_mib(job, managed.memory_basis, mib)
    return min(written, own) if mib < own else written


def _worth_changing(present: dict[Queued, int], mib: int, cpus: Optional[int]) -> dict[Queued, int]:
    """Return the jobs, with their reservations, that are far enough from a new size to be worth an update."""
    return {
        job: old
        for job, old in present.items()
        if cpus not in (None, job.cpus) or (mib != old and not WORTH_LOWERING * old < mib < WORTH_RAISING * old)
    }


def _reason(for_memory: Outcome, for_cpus: Optional[Decision]) -> str:
    def rules(outcome: Outcome, field: str) -> list[str]:
        return [f'rule "{change.rule}": {change.reason}' for change in outcome.changes if change.field == field]

    reasons = rules(for_memory, "reservation_mib") or list(for_memory.notes[:1])
    if for_cpus:
        reasons += rules(for_cpus.outcome, "cpus") or filter(None, [for_cpus.cpus_note])
    return "; ".join(dict.fromkeys(reasons))


def plan_resize(seen: Seen, resize: Resize, queue: Queue, allowance: int) -> list[JobChange]:
    """Plan the resize of one job or array, as far as `allowance` updates go."""
    managed, ours = seen.managed, _resizable(seen, queue)
    moving = list(_worth_changing(ours, resize.mib, resize.cpus))
    if not moving or any(entry.awaited and entry.kind == ledger.RESIZED for entry in seen.entries.amendments):
        return []
    if len(_targets(moving, seen, queue)) > allowance:
        moving = moving[:allowance]
    # The intent claims the new values, so that no crash leaves one which looks like an owner's.
    claimed = _claimed(seen, resize, queue)
    cpus = resize.cpus if resize.cpus and claimed.our_cpus else 0
    entries, entry = _with_room_for(claimed, Amendment(seen.now, ledger.RESIZED, resize.mib, resize.reason, cpus=cpus))
    movers = set(moving)
    left = {job: _mib(job, managed, queue) for job in _waiting(seen) if job not in movers}
    entry = replace(entry, spared=_spared(seen, entry, left, ours, resize))
    result = replace(
        amended(entries, entry),  # from now on, a job with an older value has it from its owner
        ours=(*{resize.mib, *(mib for mib in left.values() if mib in seen.entries.ours)},),
        our_cpus=(*{cpus, *(job.cpus for job in left if job.cpus in claimed.our_cpus)},) if cpus else claimed.our_cpus,
    )
    calls = tuple(_update(managed, job, resize, queue) for job in _targets(moving, seen, queue))
    intent = amended(entries, replace(entry, awaited=moving[0].array_id))
    reason = f"reservation set to {resize.mib} MiB{f', CPUs to {cpus}' if cpus else ''}"
    return [JobChange(managed.record.id, result, intent, calls, reason)]


def _waiting(seen: Seen) -> list[Queued]:
    return [job for job in seen.jobs if job.stage is Stage.WAITING]


def _mib(job: Queued, managed: ManagedJob, queue: Queue) -> int:
    return queue.reservation_mib(job, managed.memory_basis) or 0


def _spared(
    seen: Seen, entry: Amendment, left: dict[Queued, int], ours: dict[Queued, int], resize: Resize
) -> tuple[str, ...]:
    """Return the ids of the jobs that a resize does not reach. `left` has the waiting jobs that get no update."""
    spared = sorted(set(entry.spared) - {job.job_id for job in _waiting(seen)})  # these started between two rounds
    for job, mib in left.items():
        if job not in ours or mib != resize.mib or resize.cpus not in (None, job.cpus):
            spared.append(job.job_id)
    return tuple(spared)


def _resizable(seen: Seen, queue: Queue) -> dict[Queued, int]:
    """Return the waiting jobs that are as jobfit left them and have not opted out, with their reservations."""
    entries, found = seen.entries, {}
    for job in _waiting(seen):
        mib = seen.managed.present_mib(queue, job, entries)
        if mib is not None and not entries.opt_out_of(job.job_id) and job.job_id not in entries.unreleased:
            found[job] = mib
    return found


def _targets(moving: Sequence[Queued], seen: Seen, queue: Queue) -> list[Queued]:
    movers = set(moving)
    return queue.updates(moving, [job for job in seen.jobs if job not in movers])


def _update(managed: ManagedJob, job: Queued, resize: Resize, queue: Queue) -> Update:
    old, new = (
        managed.resources(job.cpus, _mib(job, managed, queue)),
        managed.resources(resize.cpus or job.cpus, resize.mib),
    )
    return Update(replace(managed.as_granted(job), cpus=job.cpus), managed.memory_basis, old, new)


def _with_room_for(entries: Ledger, entry: Amendment) -> tuple[Ledger, Amendment]:
    """Return the ledger and the amendment to add. A resize that takes several rounds keeps its first amendment."""
    last = next((each for each in reversed(entries.amendments) if not each.only), None)
    if last and last == replace(entry, time=last.time, reason=last.reason, spared=last.spared):
        return replace(entries, amendments=tuple(each for each in entries.amendments if each is not last)), last
    return entries, entry


def _claimed(seen: Seen, resize: Resize, queue: Queue) -> Ledger:
    """Return the ledger with the new values as jobfit's, and with any other that a waiting job has as an owner's."""
    managed, entries = seen.managed, seen.entries
    waiting = [job for job in _waiting(seen) if not entries.opt_out_of(job.job_id)]
    unknown = {_mib(job, managed, queue) for job in waiting} - set(entries.ours)
    entries = replace(entries, ours=(*{*entries.ours, resize.mib},), foreign=(*{*entries.foreign, *unknown},))
    if not resize.cpus or (resize.cpus == managed.granted_cpus and not entries.our_cpus):
        return entries
    our_cpus = set(entries.our_cpus or [managed.granted_cpus])
    foreign_cpus = {*entries.foreign_cpus, *({job.cpus for job in waiting} - our_cpus)}
    return replace(entries, our_cpus=(*{*our_cpus, resize.cpus},), foreign_cpus=tuple(foreign_cpus))
