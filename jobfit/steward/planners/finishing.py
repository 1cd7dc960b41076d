"""Plans the rest of a change that a crash or a failed command has left open, from what the scheduler now shows.

A requeue is carried through, since its job would otherwise be lost or stay held. Of a resize only the record is
corrected, since the next round plans it anew if it is still wanted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Optional

from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.units import format_seconds
from jobfit.steward.changes import Call, JobChange, Release, Requeue, Update
from jobfit.steward.observing import Seen

PATIENCE_S = 3600.0  # after this, an ended job is left to its owner, and a held one is let go as it is


def plan_finish(seen: Seen, job_id: str, queue: Queue) -> list[JobChange]:
    """Plan what is left of the open change to `job_id`, which is the job or the array that `seen` shows."""
    entries, decision_id = seen.entries, seen.managed.record.id
    if job_id not in entries.unreleased:
        own = [entry for entry in entries.amendments if not entry.only]
        return [JobChange(decision_id, replace(entries, amendments=confirmed(own, job_id, seen, queue)))]
    job, entry = next((job for job in seen.jobs if job.job_id == job_id), None), _latest(entries, job_id)
    if job is None or entry is None:
        return [JobChange(decision_id, _closed(entries, job_id))]
    is_in_time = seen.now < entry.time + PATIENCE_S
    if entry.awaited and is_in_time and (job.failed or job.stage is Stage.REQUEUEABLE) and not job.held:
        return plan_requeue(replace(seen, jobs=[job]), entries, queue)
    if job.held:
        return [_resume(seen, job, entries, queue, gives_up=not is_in_time)]
    update = _update(seen, job, entry, queue)
    if job.stage is Stage.WAITING and is_in_time and update:  # somebody else has requeued or released it
        return [_resume(seen, job, entries, queue, gives_up=False)]
    return [JobChange(decision_id, _closed(entries, job_id))]


def plan_release(decision_id: str, entries: Ledger, job_id: str, jobs: Sequence[Queued], now: float) -> list[JobChange]:
    """Plan the end of an open change whose decision cannot be found: once it is old, its job is let go as it is."""
    if any(now < entry.time + PATIENCE_S for entry in entries.amendments if job_id in (entry.job_id, entry.awaited)):
        return []
    calls = tuple(Release(job) for job in jobs if job.held and job.job_id in entries.unreleased)
    return [JobChange(decision_id, _closed(entries, job_id), calls=calls, reason="released as it is")]


def plan_requeue(seen: Seen, intent: Ledger, queue: Queue) -> list[JobChange]:
    """Plan the two halves of a requeue. `intent` is the ledger with the job unreleased and its amendment awaited."""
    (job,) = seen.jobs
    requeued = JobChange(seen.managed.record.id, _as_requeued(intent, job.job_id), intent, (Requeue(job),))
    return [requeued, _resume(seen, replace(job, held=True), intent, queue, gives_up=False)]


def confirmed(amendments: Sequence[Amendment], job_id: str, seen: Seen, queue: Queue) -> tuple[Amendment, ...]:
    """Return the amendments, with each one that awaits `job_id` narrowed to the jobs that it has really reached."""
    kept = []
    for entry in amendments:
        if entry.awaited != job_id:
            kept.append(entry)
            continue
        lacking = [job for job in seen.jobs if not _shows(entry, job, seen, queue)]
        missed = [job.job_id for job in lacking if job.stage is Stage.WAITING or job.running]
        if len(lacking) < len(seen.jobs):
            kept.append(replace(entry, awaited=None, spared=tuple(dict.fromkeys([*entry.spared, *missed]))))
    return tuple(kept)


def _shows(entry: Amendment, job: Queued, seen: Seen, queue: Queue) -> bool:
    """Return whether the job has the values of an amendment."""
    managed = seen.managed
    if entry.queue is not None:
        return job.queue != managed.record.queue
    if entry.kind == ledger.EXTENDED:
        return job.walltime_s == entry.walltime_s
    mib = queue.reservation_mib(replace(job, cpus=managed.asked_cpus(job)), managed.memory_basis)
    return entry.cpus in (0, managed.asked_cpus(job)) and (entry.cpus_only or mib == entry.reservation_mib)


def _latest(entries: Ledger, job_id: str) -> Optional[Amendment]:
    requeues = (entry for entry in reversed(entries.amendments) if entry.kind in (ledger.REQUEUED, ledger.EXTENDED))
    return next((entry for entry in requeues if entry.job_id == job_id), None)


def _as_requeued(entries: Ledger, job_id: str) -> Ledger:
    """Return the ledger once the job is back in the queue. An attempt's amendment replaces that of the one before."""
    latest, kept = _latest(entries, job_id), []
    for entry in entries.amendments:
        if entry is latest:
            kept.append(replace(entry, awaited=None))
        elif not (latest and entry.job_id == job_id and entry.kind == latest.kind == ledger.EXTENDED):
            kept.append(entry)
    return replace(entries, amendments=tuple(kept))


def _closed(entries: Ledger, job_id: str) -> Ledger:
    """Return the ledger with nothing open for this job. What the scheduler has not been seen to do is dropped."""
    return replace(
        entries,
        amendments=tuple(entry for entry in entries.amendments if entry.awaited != job_id),
        unreleased=tuple(other for other in entries.unreleased if other != job_id),
    )


def _resume(seen: Seen, job: Queued, entries: Ledger, queue: Queue, *, gives_up: bool) -> JobChange:
    """Plan the second half of a requeue, in which the job gets its new resources and is let go.

    If it `gives_up`, the job is let go as it is.
    """
    entries = _as_requeued(entries, job.job_id)
    entry = _latest(entries, job.job_id)
    assert entry
    update = _update(replace(seen, entries=entries), job, entry, queue)
    calls: list[Call] = [update] if update else []
    reason = f"requeued at {entry.reason}"
    if entry.kind == ledger.EXTENDED:
        reason = f"requeued with a walltime of {format_seconds(entry.walltime_s)} ({entry.reason})"
    if update and gives_up:
        calls, reason = [], "released as it is, since the scheduler has refused to change it for an hour"
        entries = replace(entries, amendments=tuple(other for other in entries.amendments if other is not entry))
    if job.held:
        calls.append(Release(job))
    return JobChange(seen.managed.record.id, _closed(entries, job.job_id), calls=tuple(calls), reason=reason)


def _update(seen: Seen, job: Queued, entry: Amendment, queue: Queue) -> Optional[Update]:
    """Return the update that gives a requeued job the values of its amendment, or None if it needs none."""
    managed = seen.managed
    old = managed.held_by(queue, job, seen.entries)
    if entry.kind == ledger.REQUEUED:
        own = managed.own.granted
        new = replace(old, cpus=entry.cpus or old.cpus, reservation_mib=own.reservation_mib, limit_mib=own.limit_mib)
    elif entry.walltime_s != old.walltime_s == managed.record.outcome.attempts[-1][0]:
        return None  # Slurm's epilog, or a restore, has given it all that it asked for
    else:
        new = replace(old, reservation_mib=entry.reservation_mib or old.reservation_mib, walltime_s=entry.walltime_s)
    return Update(managed.as_granted(job, seen.entries), managed.memory_basis, old, new) if new != old else None
