"""Gives waiting jobs the reservation that a submission would get now."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.errors import JobfitError
from jobcache.records import Outcome
from jobcache.resources import number
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcache.site.paths import Places
from jobfit.steward.cases import Case, amended

WORTH_LOWERING, WORTH_RAISING = 0.9, 1.02
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resize:
    """A new reservation for the waiting jobs of one decision."""

    case: Case
    job_id: str  # of the whole array
    mib: int
    reason: str
    urgency: tuple[bool, int]  # raising comes first, and then what frees most


def plan_resize(
    case: Case, known: DecisionInputs, queue: Queue, jobs: Sequence[Queued], entries: Ledger
) -> Optional[Resize]:
    """Plan a new reservation for `jobs`, the waiting jobs of one decision. None if no change is worth making."""
    if not queue.may_resize(jobs[0]):
        return None
    present = [(job, mib) for job in jobs if (mib := case.present_mib(queue, job, entries)) is not None]
    granted, own = case.record.outcome.granted, number(case.own().granted.reservation_mib) or 0
    # Going below demand takes controls that only the tag can carry, so the steward goes down to R_predict.
    outcome = case.decide(replace(known, swap_lack=lambda server_type: "the steward does not do that"))
    if not present or outcome.rejected or outcome.granted.cpus != granted.cpus:
        return None
    mib, first = number(outcome.granted.reservation_mib) or 0, number(granted.reservation_mib) or 0
    if 0 < first < mib and (optimal := case.decide(known)).granted != outcome.granted:
        outcome, mib = optimal, max(first, number(optimal.granted.reservation_mib) or 0)
    if case.grounds.per == "gpus":  # SLURM_MEM_PER_GPU does not follow an update, so a step would ask for too much
        mib = max(mib, first)
    if mib not in (own, first):
        written = queue.writable_mib(present[0][0], case.share, mib)
        mib = min(written, own) if mib < own else written
    moving = [(job, old) for job, old in present if _is_worth(old, mib)]
    if not moving:
        return None
    urgency = (any(old < mib for _, old in moving), sum(abs(old - mib) for _, old in moving))
    return Resize(case, jobs[0].array_id, mib, _reason(outcome), urgency)


def _is_worth(old_mib: int, new_mib: int) -> bool:
    return new_mib != old_mib and not WORTH_LOWERING * old_mib < new_mib < WORTH_RAISING * old_mib


def _reason(outcome: Outcome) -> str:
    reasons = [f'rule "{c.rule}": {c.reason}' for c in outcome.changes if c.field == "reservation_mib"]
    return "; ".join(reasons or outcome.notes[:1])


def carry_out(resize: Resize, queue: Queue, places: Places, allowance: int) -> int:
    """Resize the jobs with at most `allowance` updates, and return how many were tried.

    It asks the scheduler again first, since the list from which the resize was planned may be out of date.
    """
    case, decision_id = resize.case, resize.case.record.id
    entries = ledger.read(places, decision_id) or case.first_ledger
    jobs = [job for job in queue.look(resize.job_id) if job.decision_id == decision_id]
    waiting = {job: case.present_mib(queue, job, entries) for job in jobs if job.stage is Stage.WAITING}
    moving = [job for job, mib in waiting.items() if mib is not None and _is_worth(mib, resize.mib)]
    if not moving:
        return 0
    unknown = {queue.reservation_mib(job, case.share) or 0 for job in waiting} - set(entries.ours)
    entries = replace(entries, ours=(*{*entries.ours, resize.mib},), foreign=(*{*entries.foreign, *unknown},))
    before, movers = entries, set(moving)
    if not any(entry.reservation_mib == resize.mib for entry in entries.amendments[-1:]):
        spared = tuple(job.job_id for job, mib in waiting.items() if mib is None)
        entry = Amendment(round(time.time(), 3), ledger.RESIZED, resize.mib, resize.reason, spared=spared)
        entries = amended(entries, entry)
    ledger.write(places, decision_id, entries)  # first, so that no crash leaves a value which looks like an owner's
    updates, done = queue.updates(moving, [job for job in jobs if job not in movers]), 0
    for job in updates[:allowance]:
        try:
            old = case.with_reservation(queue.reservation_mib(job, case.share) or 0)
            queue.change(job, case.share, old, case.with_reservation(resize.mib))
            log.info("job %s: reservation set to %d MiB", job.job_id, resize.mib)
            done += 1
        except JobfitError as error:  # most often, it has started meanwhile
            log.warning("job %s: %s", job.job_id, error)
    if done == len(updates):  # from now on, a job with an older value has it from its owner
        resting = {mib for job, mib in waiting.items() if job not in movers and mib is not None}
        ledger.write(places, decision_id, replace(entries, ours=(*{resize.mib, *resting},)))
    elif not done:
        ledger.write(places, decision_id, before)
    return min(len(updates), allowance)
