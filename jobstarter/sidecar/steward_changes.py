"""Finds out what the steward did to a job while it waited. The tag is older than that, and LSF shows a job nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Optional

from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.errors import JobfitError
from jobcore.records import RESUMED
from jobcore.resources import ABSENT, Resources, number
from jobcore.schedulers.traits import LOCAL
from jobcore.service.background import BackgroundCalls
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation
from jobstarter.job import Job

_MAX_WAITING = 64  # reads, while the shared filesystem hangs


class Amendments:
    """Reads the steward's ledger for a job that starts, in the background."""

    def __init__(self, places: Places, background: BackgroundCalls) -> None:
        self._places, self._background, self._waiting = places, background, 0

    def fetch(self, job: Job, amend: Callable[[Job, Allocation], None]) -> None:
        allocation = job.allocation
        amendable = allocation.tag and allocation.tag.amendable and allocation.traits is not LOCAL
        if not amendable or self._waiting >= _MAX_WAITING:
            return

        def apply(entries: Optional[Ledger]) -> None:
            self._waiting -= 1
            if entries and (amended := as_amended(job, entries)) != job.allocation:
                amend(job, amended)

        self._waiting += 1
        self._background.run(lambda: self._read(allocation), apply)

    def _read(self, allocation: Allocation) -> Optional[Ledger]:
        try:
            with self._places.as_account():
                return ledger.read(self._places, allocation.decision_id or "") or Ledger(ledger.VERSION, ())
        except (OSError, ValueError, JobfitError):
            return None


def as_amended(job: Job, entries: Ledger) -> Allocation:
    """Return the job's allocation with the changes that its decision's ledger has for it."""
    job_ids = (job.allocation.job_id, *job.allocation.aliases)
    found = entries.of_job(job_ids, job.allocation.started)
    allocation = _with_attempt(job, _with_reservation(job, found), found)
    if any(map(entries.opt_out_of, job_ids)) or any(entry.kind == ledger.REQUEUED for entry in found):
        return _without_learned_caps(allocation)
    return allocation


def _without_learned_caps(allocation: Allocation) -> Allocation:
    """Return the allocation of a job that has its own request back, and so is no longer held to a learned value."""
    if allocation.tag is None:
        return allocation
    controls = replace(allocation.tag.controls, trial_cap_mib=None, gives_way=False, below_demand=False)
    if controls.resident_cap_mib == allocation.tag.granted.reservation_mib != allocation.tag.requested.reservation_mib:
        controls = replace(controls, resident_cap_mib=None)
    return replace(allocation, tag=replace(allocation.tag, controls=controls))


def _in_force(allocation: Allocation, found: list[Amendment]) -> list[Amendment]:
    """Return the changes of size that agree with what the scheduler has told the job."""
    found = [entry for entry in found if entry.kind != ledger.EXTENDED or entry.reservation_mib]
    if allocation.traits.tells_reservation:
        told_mib = (allocation.reservation_mib or 0) * allocation.hosts
        return [entry for entry in found if entry.reservation_mib == told_mib]
    if allocation.cpus_told:  # it may have started just before the update
        return [entry for entry in found if entry.cpus in (0, allocation.cpus)]
    return found


def _with_reservation(job: Job, found: list[Amendment]) -> Allocation:
    allocation, found = job.allocation, _in_force(job.allocation, found)
    if not found:
        return allocation
    if found[-1].kind != ledger.EXTENDED:  # which is noted with the attempt
        job.note(found[-1].kind, str(found[-1]))
    if (tag := allocation.tag) and not tag.own_cpus and any(entry.cpus for entry in found):
        # The policy came to say `cpus: predicted` while the job waited.
        allocation = replace(allocation, tag=replace(tag, own_cpus=number(tag.granted.cpus)))
    if allocation.traits.tells_reservation:
        return allocation
    size = Resources(allocation.cpus, allocation.reservation_mib or ABSENT)
    for entry in found:
        size = entry.applied_to(size)
    return replace(allocation, reservation_mib=number(size.reservation_mib), cpus=number(size.cpus) or allocation.cpus)


def _with_attempt(job: Job, allocation: Allocation, found: list[Amendment]) -> Allocation:
    """Return the allocation with its attempt of the walltime plan.

    The attempt of a requeued job with no amendment is unknown: Slurm's epilog may have given it its whole walltime.
    """
    if not (allocation.tag and allocation.tag.attempts):
        return allocation
    latest = next((entry for entry in reversed(found) if entry.kind == ledger.EXTENDED), None)
    if latest:
        job.note(latest.kind, str(latest))
        attempt: Optional[int] = latest.attempt
    else:
        attempt = None if allocation.restarted and not found else 0
    if any(checkpoint for _, checkpoint in allocation.tag.attempts[:attempt]):
        job.gaps.append(RESUMED)
    return replace(allocation, attempt=attempt)
