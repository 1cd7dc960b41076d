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
from jobfit.steward.cases import Case, amended
from jobfit.steward.changes import JobChange
from jobfit.steward.observing import Seen
from jobfit.steward.planners import finishing

# Demand leaves out the kernel's own pages for the job, so one that is killed at its request reads a little less.
_AT_ITS_CEILING = 0.9


def has_consent(case: Case, job: Queued) -> bool:
    """Whether the user or the admin said that the job may be run again. Slurm's default says it of every job."""
    if case.record.mode != "enforce" or case.shadowed or case.plan.actions.requeue is False:
        return False
    if not case.traits.requeues_by_default:  # so its being rerunnable is consent, which older decisions do not record
        return case.context.may_requeue or job.rerunnable
    return bool(case.context.may_requeue) and job.rerunnable  # its owner may have set Requeue=0 since


def lowered_mib(seen: Seen, queue: Queue) -> Optional[int]:
    """The reservation of a job that can be requeued, if it is below the user's own, and is jobfit's doing."""
    case, entries, (job,) = seen.case, seen.entries, seen.jobs
    if job.stage is not Stage.REQUEUEABLE or not has_consent(case, job):
        return None
    if not case.context.resizable or any(
        (entry.kind, entry.job_id) == (ledger.REQUEUED, job.job_id) for entry in entries.amendments
    ):
        return None
    given = case.as_ever_given(seen.entries_of(job))
    mib, own = case.present_mib(queue, case.as_granted(job, entries), given), case.own()
    return mib if mib and not own.rejected and mib < (own.granted.memory_mib or 0) else None


def is_to_blame(case: Case, ending: Ending, demand_mib: Optional[float] = None) -> bool:
    """Whether the job died of being lowered. One that reached its user's own ceiling would have died anyway."""
    if ending is Ending.NODE_FULL:
        return True
    own, limit_follows = case.own(), not case.traits.has_separate_limit
    own_mib = _ceiling_mib(own)
    tied = _ceiling_mib(case.record.outcome) < own_mib
    if limit_follows and ending is Ending.SCHEDULER_LIMIT:  # its limit is the reservation, unless the sidecar raises it
        own_mib, tied = own.granted.memory_mib or math.inf, True
    elif limit_follows and case.plan.actions.memory_limit == MemoryLimit.RESERVATION:
        tied = True  # also where only the steward lowered it
    return ending.for_memory and tied and (demand_mib or 0) < _AT_ITS_CEILING * own_mib


def needed_mib(run: Run) -> Optional[float]:
    """The job total that would have covered the run. Each host gets the same share, so the fullest one decides."""
    fullest = run.usage.host_demand_mib
    return fullest * run.expected_hosts if fullest else run.usage.demand_mib


def _ceiling_mib(outcome: Outcome) -> float:
    return outcome.ceiling_mib or number(outcome.granted.limit_mib) or math.inf


def plan_requeue(seen: Seen, queue: Queue) -> list[JobChange]:
    """Plan the requeue at its own request of a job for which `lowered_mib` has a value."""
    case, entries, (job,) = seen.case, seen.entries, seen.jobs
    own = number(case.own().granted.reservation_mib) or 0
    reason = f"its own request, since it was killed for memory on {lowered_mib(seen, queue)} MiB"
    has_fewer = case.asked_cpus(job) in case.ever_given_cpus(entries) and case.asked_cpus(job) < case.own_cpus
    cpus = case.own_cpus if has_fewer else 0
    entry = Amendment(seen.now, ledger.REQUEUED, own, reason, job.job_id, cpus=cpus, awaited=job.job_id)
    intent = replace(
        amended(entries, entry), foreign=(*{*entries.foreign, own},), unreleased=(*entries.unreleased, job.job_id)
    )
    return finishing.plan_requeue(seen, intent, queue)
