"""Lists the changes to a job's reservation while it ran."""

from __future__ import annotations

import contextlib
from typing import Any, Optional

from esub.scheduler import registry
from jobcache.shared_fs.following import Adjustment, Followed
from jobcache.shared_fs.snapshot import JobHistory
from jobcore import masking
from jobcore.errors import JobfitError
from jobcore.site.model import Site
from jobcore.units import format_mib
from jobfit.output import views

_SAME_START_S = 0.01


def records_of(job_history: JobHistory, site: Site) -> list[Followed]:
    """Return the steward's records of a job, checked against the scheduler wherever they could be out of date."""
    run, records = job_history.run, []
    for record in job_history.followed:
        has_ended = run is not None and record.started <= run.started + _SAME_START_S
        if job_history.decision and (record.sent or not has_ended):
            record = _checked(record, job_history.decision.scheduler, site)
        records.append(record)
    return records


def _checked(record: Followed, name: str, site: Site) -> Followed:
    with contextlib.suppress(JobfitError):
        queue = registry.get(name).queue(site)
        for job in queue.look(record.job_id):
            if (job.job_id, job.decision_id) == (record.job_id, record.decision_id) and not job.changing:
                mib = queue.reservation_mib(job, record.memory_basis)
                return record.settled(mib) if job.running or mib in (record.mibs[-1], *record.given_mibs) else record
    return record


def changes_of(job_history: JobHistory, records: list[Followed]) -> list[dict[str, Any]]:
    """Return each change, oldest first. If the steward's record is gone, the run's own list has to do."""
    run, changes = job_history.run, []
    if run and not any(abs(record.started - run.started) <= _SAME_START_S for record in records):
        changes += [_change(run.job_id, Adjustment(run.started + at_s, mib, "")) for at_s, mib in run.reservations]
    for record in records:
        changes += [_change(record.job_id, each) for each in record.adjustments]
        if record.pending and record.sent:
            changes.append(_change(record.job_id, record.pending, confirmed=False))
    return changes


def _change(job_id: str, adjustment: Adjustment, *, confirmed: bool = True) -> dict[str, Any]:
    return {
        "job_id": job_id,
        "time": adjustment.time,
        "reservation_mib": adjustment.mib,
        "reason": adjustment.reason or None,
        "by_owner": adjustment.by_owner,
        "confirmed": confirmed,
    }


def text_of(changes: list[dict[str, Any]], records: list[Followed]) -> Optional[str]:
    """Describe the changes, and why a job is not followed. Return None if there is nothing to say."""
    lines = []
    for change in changes:
        size, when = format_mib(change["reservation_mib"]), views.when(change["time"])
        reason = f" ({change['reason']})" if change["reason"] else ""
        if change["by_owner"]:
            what = f"by {when}, its owner or an admin had set its reservation to {size}"
        elif change["confirmed"]:
            what = f"at {when}, its reservation was set to {size}{reason}"
        else:
            what = f"at {when}, the steward asked for a reservation of {size}{reason}, which is not confirmed"
        lines.append(f"While job {change['job_id']} ran, {what}")
    lines += [f"Job {record.job_id} is not followed: {record.left_alone}" for record in records if record.left_alone]
    return masking.printable("\n".join(lines)) if lines else None
