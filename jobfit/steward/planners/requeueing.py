"""Plans the requeue of a job: once at its own request if a lowered reservation has killed it, or for its next attempt.

A walltime plan's next attempt comes whatever the policy or the off switch now say, since the job's walltime was
shortened on that condition.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Optional

from esub.decision.inputs import History
from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.accounting.kills import Cause, cause_of_kill
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.records import Ending, Outcome, Run
from jobcore.resources import number
from jobfit.steward.changes import JobChange, Update
from jobfit.steward.managed_job import ManagedJob, amended, was_requeued
from jobfit.steward.observing import Seen
from jobfit.steward.planners import finishing, resizing


def has_consent(managed: ManagedJob, job: Queued) -> bool:
    """Return whether the user or the admin said that the job may be run again. Slurm's default does not count."""
    if managed.record.mode != "enforce" or managed.shadowed or managed.rules.actions.requeue is False:
        return False
    if not managed.traits.requeues_by_default:  # so rerunnable means consent, which old decisions do not record
        return managed.context.may_requeue or job.rerunnable
    return bool(managed.context.may_requeue) and job.rerunnable  # its owner may have set Requeue=0 since


def lowered_mib(seen: Seen, queue: Queue) -> Optional[int]:
    """Return a job's reservation if jobfit lowered it and the job can be requeued. Otherwise return None."""
    managed, entries, (job,) = seen.managed, seen.entries, seen.jobs
    if job.stage is not Stage.REQUEUEABLE or not has_consent(managed, job):
        return None
    if not managed.context.resizable or was_requeued(entries, job.job_id):
        return None
    given = managed.as_ever_given(seen.entries_of(job))
    mib, own = managed.present_mib(queue, managed.as_granted(job, entries), given), managed.own
    return mib if mib and not own.rejected and mib < (own.granted.memory_mib or 0) else None


def is_to_blame(managed: ManagedJob, ending: Ending, demand_mib: Optional[float] = None) -> bool:
    """Return whether a job with a lowered reservation died of being lowered."""
    own_mib = _ceiling_mib(managed.own)
    # On a full node the lowered reservation is what counts. Any other kill needs a ceiling that went down with it.
    was_lowered = ending is Ending.NODE_FULL or _ceiling_mib(managed.record.outcome) < own_mib
    if not managed.traits.has_separate_limit:
        if ending is Ending.SCHEDULER_LIMIT:  # its limit is the reservation, unless the sidecar raises it
            own_mib, was_lowered = managed.own.granted.memory_mib or math.inf, True
        elif managed.rules.actions.ties_limit:
            was_lowered = True  # even if it was the steward that lowered it, and not the decision
    return cause_of_kill(ending, demand_mib, own_mib, was_lowered=was_lowered) is Cause.LOWERING


def needed_mib(run: Run) -> Optional[float]:
    """Return the total that would have covered a run. Each host gets the same share, so the fullest one decides."""
    fullest = run.usage.host_demand_mib
    return fullest * run.expected_hosts if fullest else run.usage.demand_mib


def _ceiling_mib(outcome: Outcome) -> float:
    return outcome.ceiling_mib or number(outcome.granted.limit_mib) or math.inf


def plan_requeue(seen: Seen, queue: Queue) -> list[JobChange]:
    """Plan the requeue at its own request of a job for which `lowered_mib` has a value."""
    managed, entries, (job,) = seen.managed, seen.entries, seen.jobs
    own = managed.own_mib
    reason = f"its own request, since it was killed for memory on {lowered_mib(seen, queue)} MiB"
    has_fewer = (
        managed.asked_cpus(job) in managed.ever_given_cpus(entries) and managed.asked_cpus(job) < managed.own_cpus
    )
    cpus = managed.own_cpus if has_fewer else 0
    entry = Amendment(seen.now, ledger.REQUEUED, own, reason, job.job_id, cpus=cpus, awaited=job.job_id)
    intent = replace(
        amended(entries, entry), foreign=(*{*entries.foreign, own},), unreleased=(*entries.unreleased, job.job_id)
    )
    return finishing.plan_requeue(seen, intent, queue)


def plan_extension(seen: Seen, queue: Queue, history: Optional[History], *, checkpointed: bool) -> list[JobChange]:
    """Plan the requeue of one job with the walltime and the memory of its next attempt, if it has one.

    `checkpointed` is for a job that has exited by itself in order to be resumed. With no `history`, a job whose
    attempts have their own memory gets its own request.
    """
    managed, entries, (job,) = seen.managed, seen.entries, seen.jobs
    attempts = managed.record.outcome.attempts
    earlier = [entry for entry in entries.amendments if entry.kind == ledger.EXTENDED and entry.job_id == job.job_id]
    lengths = [seconds for seconds, _ in attempts]
    attempt = earlier[-1].attempt if earlier else 0
    if not earlier and job.walltime_s in lengths:  # its ledger has been lost, or it was released as it was
        attempt = lengths.index(job.walltime_s)
    if job.stage is not Stage.REQUEUEABLE or attempt >= len(attempts) - 1:
        return []
    is_as_planned = _has_planned_memory(managed, job, queue, entries, attempt)
    if job.walltime_s == attempts[attempt][0]:
        attempt += 1
        walltime_s, reason = attempts[attempt][0], f"attempt {attempt + 1} of at most {len(attempts)}"
    elif checkpointed and job.walltime_s:
        attempt, walltime_s, reason = len(attempts), job.walltime_s, "its owner's own, which ends the plan"
    else:
        return []
    mib = _next_mib(managed, job, queue, attempt, history) if is_as_planned else 0
    if mib:
        entries = replace(entries, ours=(*{*entries.ours, mib},))
    elif earlier and earlier[-1].reservation_mib == queue.reservation_mib(
        managed.as_granted(job, entries), managed.memory_basis
    ):
        mib = earlier[-1].reservation_mib  # the new entry replaces that one, from which the sidecar knew it
    entry = Amendment(seen.now, ledger.EXTENDED, mib, reason, job.job_id, walltime_s, attempt, awaited=job.job_id)
    intent = replace(amended(entries, entry), unreleased=(*entries.unreleased, job.job_id))
    return finishing.plan_requeue(seen, intent, queue)


def _has_planned_memory(managed: ManagedJob, job: Queued, queue: Queue, entries: Ledger, attempt: int) -> bool:
    """Return whether the job has this attempt's memory, and has not been killed on it or given other memory."""
    sizes = managed.record.outcome.attempt_mib
    if not sizes or was_requeued(entries, job.job_id):
        return False
    job = managed.as_granted(job, entries)
    planned = sizes[attempt], resizing.writable_mib(managed, queue, job, sizes[attempt])
    return queue.reservation_mib(job, managed.memory_basis) in planned


def _next_mib(managed: ManagedJob, job: Queued, queue: Queue, attempt: int, history: Optional[History]) -> int:
    sizes = managed.record.outcome.attempt_mib
    if history and managed.keeps_phases(history):
        mib = sizes[min(attempt, len(sizes) - 1)]
    else:
        mib = max(managed.own_mib, sizes[-1])
    return resizing.writable_mib(managed, queue, managed.as_granted(job), mib)


def plan_cover(seen: Seen, queue: Queue) -> list[JobChange]:
    """Plan the whole job's memory for the waiting jobs that have left their plan, since their owner set a walltime."""
    managed, entries, outcome = seen.managed, seen.entries, seen.managed.record.outcome
    if not outcome.attempt_mib:
        return []
    changes, given = [], managed.ever_given_mib(entries)
    for listed in seen.jobs:
        is_on_plan = listed.walltime_s in dict(outcome.attempts) or listed.job_id in entries.open_jobs
        if listed.stage is not Stage.WAITING or is_on_plan or entries.opt_out_of(listed.job_id):
            continue
        job = managed.as_granted(listed, entries)
        old_mib = queue.reservation_mib(job, managed.memory_basis) or 0
        if old_mib not in given or old_mib >= outcome.attempt_mib[-1]:
            continue
        mib = resizing.writable_mib(managed, queue, job, outcome.attempt_mib[-1])
        entry = Amendment(seen.now, ledger.RESIZED, mib, "for the whole job, which has left its plan", job.job_id)
        intent, entries = amended(entries, replace(entry, awaited=job.job_id)), amended(entries, entry)
        update = Update(
            job, managed.memory_basis, managed.resources(job.cpus, old_mib), managed.resources(job.cpus, mib)
        )
        changes.append(JobChange(managed.record.id, entries, intent, (update,), str(entry)))
    return changes
