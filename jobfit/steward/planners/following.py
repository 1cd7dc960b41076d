"""Plans the changes to a running job's reservation, from its record and from the job as the scheduler shows it.

A scheduler that rewrites the job's limits has a change announced first, and the job's sidecar has to say that the job
is ready. A change that was sent stays pending until the scheduler confirms it, since a command that failed may still
have worked.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Optional

from esub.decision.running import Wish
from esub.scheduler.queue import Queue, Queued, Stage
from jobcache.shared_fs import ledger
from jobcache.shared_fs.following import Adjustment, Followed
from jobcore.resources import Resources
from jobcore.schedulers.traits import traits_of
from jobfit.steward.changes import Closed, JobChange, Update
from jobfit.steward.observing import Seen

_FIRST_RETRY_S, _LAST_RETRY_S = 30.0, 3600.0


class Running(NamedTuple):
    """A followed job's record, corrected by what the scheduler shows."""

    record: Followed
    job: Optional[Queued]  # None if it is gone, or in the middle of a change
    now: float


def settle(record: Followed, job: Optional[Queued], queue: Queue, now: float) -> Running:
    """Bring the record into line with the job as the scheduler shows it."""
    if job is None or job.changing:
        return Running(record, None, now)
    mib = queue.reservation_mib(job, record.memory_basis)
    if not job.running and mib not in (record.mibs[-1], *record.given_mibs[-1:]):
        return Running(record, None, now)  # it was changed after its run
    settled = record.settled(mib)
    if record.sent and settled.mibs == record.mibs and now >= record.retry_at:
        # The call failed or was never made, or Slurm has taken back what a node failed to do.
        settled = given_up(settled, now)
    return Running(settled, job, now)


def given_up(record: Followed, now: float) -> Followed:
    """Return the record without a change that was not made, and with the wait before the next one doubled."""
    wait_s = min(_FIRST_RETRY_S * 2 ** min(record.failures, 16), _LAST_RETRY_S)
    failed = replace(record, failures=record.failures + 1, retry_at=round(now + wait_s, 3))
    return failed if record.sent else replace(failed, pending=None)


def noting(record: Followed) -> JobChange:
    """Return the change that only writes this record."""
    return JobChange(record.decision_id, record)


def plan_begin(running: Running, wish: Wish, queue: Queue) -> JobChange:
    """Plan a new reservation, or its announcement."""
    record, job, now = running
    if record.left_alone:
        return noting(record)
    if record.failures and record.mibs[-1] < record.first_mib < wish.mib:  # its queue may accept no more
        wish = wish._replace(mib=record.first_mib)
    if not (job and job.running) or (mib := _writable_mib(record, job, wish.mib, queue)) == record.mibs[-1]:
        return noting(given_up(record, now))
    if traits_of(queue.name).raises_running_jobs:
        return _sending(record, job, Adjustment(now, mib, wish.reason), queue)
    return noting(replace(record, pending=Adjustment(now, mib, wish.reason)))


def plan_announced(running: Running, patience_s: float, queue: Queue) -> JobChange:
    """Plan the announced change, now that the job is ready. Give up after `patience_s`, since its steps wait for it."""
    record, job, now = running
    if record.pending and job and job.running and now < record.pending.time + patience_s:
        return _sending(record, job, replace(record.pending, time=now), queue)
    return noting(given_up(record, now) if record.pending else record)


def plan_leave(running: Running, reason: str, queue: Queue) -> JobChange:
    """Plan the end of following a job. If it still runs or waits, it gets back what was taken."""
    record, job, now = running
    if job and record.mibs[-1] < record.first_mib and not record.left_alone:
        is_waiting = job.stage is Stage.WAITING
        if is_waiting or (job.running and traits_of(queue.name).raises_running_jobs):
            why = f"what it started with, since {'it was requeued' if is_waiting else reason}"
            change = _sending(record, job, Adjustment(now, record.first_mib, why), queue)
            assert isinstance(change.result, Followed)
            return replace(change, result=Closed(change.result))
    return JobChange(record.decision_id, Closed(record))


def why_left_alone(record: Followed, seen: Seen, queue: Queue) -> Optional[str]:
    """Return why a running job that has not been changed yet must stay as it is, or None if it may be followed."""
    managed, entries, (job,) = seen.managed, seen.entries, seen.jobs
    before = entries.of_job([record.job_id], record.started)
    sized = [entry for entry in before if entry.kind != ledger.EXTENDED and not entry.cpus_only]
    if entries.opt_out_of(record.job_id) or (sized and sized[-1].kind != ledger.RESIZED):
        return "it has been given its own request back"
    present = managed.present_mib(queue, managed.as_granted(job, entries), managed.as_ever_given(entries))
    if present != (sized[-1].reservation_mib if sized else managed.first_mib):
        return "it is not as jobfit submitted or resized it"
    if not queue.may_resize(job):
        return "an update would free it from the site's limits"
    return queue.why_not_followed(job)


def _writable_mib(record: Followed, job: Queued, mib: int, queue: Queue) -> int:
    if mib in (record.first_mib, record.own_mib):
        return mib
    fitted = record.memory_basis.fit(mib, Resources(cpus=job.cpus, hosts=1))
    return min(queue.writable_mib(job, record.memory_basis, fitted), max(record.own_mib, record.first_mib))


def _sending(record: Followed, job: Queued, adjustment: Adjustment, queue: Queue) -> JobChange:
    intent = replace(record, pending=adjustment, sent=True)
    old, new = (Resources(reservation_mib=mib) for mib in (record.mibs[-1], adjustment.mib))
    is_final = traits_of(queue.name).raises_running_jobs or not job.running  # otherwise a node has yet to agree
    return JobChange(
        record.decision_id,
        result=intent.settled(adjustment.mib) if is_final else intent,
        intent=intent,
        calls=(Update(job, record.memory_basis, old, new),),
        reason=f"reservation set to {adjustment.mib} MiB ({adjustment.reason})",
    )
