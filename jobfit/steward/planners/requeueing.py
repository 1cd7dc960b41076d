"""Plans the requeue, once and at its own request, of a job that a lowered reservation has killed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Optional

from esub.policy.model import MemoryLimit
from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment
from jobcore.records import Ending, Outcome, Run
from jobcore.resources import number
from jobfit.kills import Cause, cause_of_kill
from jobfit.steward.changes import JobChange
from jobfit.steward.managed_job import ManagedJob, amended, was_requeued
from jobfit.steward.observing import Seen
from jobfit.steward.planners import finishing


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
        elif managed.rules.actions.memory_limit == MemoryLimit.RESERVATION:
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
