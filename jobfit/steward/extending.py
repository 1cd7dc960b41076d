"""Carries out a walltime plan: a job that has used up one attempt is requeued with the next.

This happens whatever the policy or the off switch now say, since the job's walltime was shortened on that condition.
"""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment
from jobcache.site.paths import Places
from jobcache.units import format_seconds
from jobfit.steward import requeueing
from jobfit.steward.cases import Case

log = logging.getLogger(__name__)


def extend(case: Case, job: Queued, queue: Queue, places: Places, *, checkpointed: bool = False) -> bool:
    """Requeue a job with the walltime of its next attempt, and return whether it was requeued.

    `checkpointed` is for a job that has exited by itself in order to be resumed.
    """
    attempts, entries = case.record.outcome.attempts, ledger.read(places, case.record.id) or case.first_ledger
    earlier = [entry for entry in entries.amendments if entry.kind == ledger.EXTENDED and entry.job_id == job.job_id]
    attempt = earlier[-1].attempt - (job.job_id in entries.unreleased) if earlier else 0
    if job.stage is not Stage.REQUEUEABLE or attempt >= len(attempts) - 1:
        return False
    if job.walltime_s == attempts[attempt][0]:
        attempt += 1
        walltime_s, reason = attempts[attempt][0], f"attempt {attempt + 1} of at most {len(attempts)}"
    elif checkpointed and job.walltime_s:
        attempt, walltime_s, reason = len(attempts), job.walltime_s, "its owner's own, which ends the plan"
    else:
        return False
    queue.require_rights()
    entry = Amendment(round(time.time(), 3), ledger.EXTENDED, 0, reason, job.job_id, walltime_s, attempt)
    kept = tuple(other for other in entries.amendments if other not in earlier)
    ledger.write(
        places,
        case.record.id,
        replace(entries, amendments=(*kept, entry), unreleased=(*entries.unreleased, job.job_id)),
    )
    queue.requeue_held(job)
    requeueing.release(case, job, queue, places)
    log.info("job %s: requeued with a walltime of %s (%s)", job.job_id, format_seconds(walltime_s), reason)
    return True
