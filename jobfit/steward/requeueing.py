"""Requeues, once and at its own request, a job that a lowered reservation has killed."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import replace
from typing import Optional

from esub.queue import Queue, Queued, Stage
from jobcache import ledger
from jobcache.ledger import Amendment
from jobcache.places import Places
from jobcache.records import Ending
from jobcache.resources import ABSENT, number
from jobfit.steward.cases import Case, amended

log = logging.getLogger(__name__)


def lowered_mib(case: Case, job: Queued, queue: Queue, places: Places) -> Optional[int]:
    """The reservation of a job that can be requeued, if it is below the user's own, and is jobfit's doing."""
    if job.stage is not Stage.REQUEUEABLE or not job.rerunnable or case.plan.actions.requeue is False:
        return None
    entries = ledger.read(places, case.record.id) or case.first_ledger
    if not case.grounds.resizable or any(
        (entry.kind, entry.job_id) == (ledger.REQUEUED, job.job_id) for entry in entries.amendments
    ):
        return None
    # It may have started under any value that its decision has had.
    ever = (*case.first_ledger.ours, *(entry.reservation_mib for entry in entries.amendments))
    mib, own = case.present_mib(queue, job, replace(entries, ours=ever, foreign=())), case.own()
    return mib if mib and not own.rejected and mib < (own.granted.memory_mib or 0) else None


def is_to_blame(case: Case, ending: Ending) -> bool:
    """A job that passed its user's own ceiling would have died anyway."""
    if ending is Ending.NODE_FULL:
        return True
    enforced = case.record.scheduler == "slurm" and case.site.slurm.constrain_ram
    tied = (case.record.outcome.ceiling_mib or math.inf) < (case.own().ceiling_mib or math.inf)
    return ending.for_memory and (enforced or tied)


def requeue(case: Case, job: Queued, queue: Queue, places: Places, old_mib: int) -> None:
    own = number(case.own().granted.reservation_mib) or 0
    entries = ledger.read(places, case.record.id) or case.first_ledger
    reason = f"its own request, since it was killed for memory on {old_mib} MiB"
    entries = amended(entries, Amendment(round(time.time(), 3), ledger.REQUEUED, own, reason, job.job_id))
    entries = replace(entries, foreign=(*{*entries.foreign, own},), unreleased=(*entries.unreleased, job.job_id))
    ledger.write(places, case.record.id, entries)
    queue.requeue_held(job)
    release(case, job, queue, places)
    log.info("job %s: requeued at %s", job.job_id, reason)


def release(case: Case, job: Queued, queue: Queue, places: Places) -> None:
    """The second half of a requeue, which is tried again if it fails or the steward dies before it."""
    entries, own = ledger.read(places, case.record.id) or case.first_ledger, case.own().granted
    latest = [entry for entry in entries.amendments if entry.job_id == job.job_id][-1]
    old = replace(
        case.with_reservation(queue.reservation_mib(job, case.share) or 0), walltime_s=job.walltime_s or ABSENT
    )
    if latest.kind == ledger.EXTENDED:
        queue.change(job, case.share, old, replace(old, walltime_s=latest.walltime_s))
    else:
        queue.change(job, case.share, old, replace(old, reservation_mib=own.reservation_mib, limit_mib=own.limit_mib))
    queue.release(job)
    left = tuple(other for other in entries.unreleased if other != job.job_id)
    ledger.write(places, case.record.id, replace(entries, unreleased=left))
