"""Finds out what the steward did to a job while it waited. The tag is older than that, and LSF shows a job nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Optional

from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.errors import JobfitError
from jobcore.records import RESUMED
from jobcore.resources import number
from jobcore.schedulers.traits import LOCAL
from jobcore.service.background import BackgroundCalls
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation
from jobstarter.job import Job

_MAX_WAITING = 64  # reads, while the shared filesystem hangs


class Amendments:
    """Reads the steward's ledger for a job that starts, in the background."""

    def __init__(self, places: Places, errands: BackgroundCalls) -> None:
        self._places, self._background, self._waiting = places, errands, 0

    def fetch(self, job: Job, amend: Callable[[Job, Allocation], None]) -> None:
        ticket = job.ticket
        if not (ticket.tag and ticket.tag.amendable) or ticket.traits is LOCAL or self._waiting >= _MAX_WAITING:
            return

        def apply(entries: Optional[Ledger]) -> None:
            self._waiting -= 1
            if entries and (amended := as_amended(job, entries)) != job.ticket:
                amend(job, amended)

        self._waiting += 1
        self._background.run(lambda: self._read(ticket), apply)

    def _read(self, ticket: Allocation) -> Optional[Ledger]:
        try:
            with self._places.as_account():
                return ledger.read(self._places, ticket.decision_id or "") or Ledger(ledger.VERSION, ())
        except (OSError, ValueError, JobfitError):
            return None


def as_amended(job: Job, entries: Ledger) -> Allocation:
    """Return the job's allocation with the changes that its decision's ledger has for it."""
    job_ids = (job.ticket.job_id, *job.ticket.aliases)
    found = entries.of_job(job_ids, job.ticket.started)
    ticket = _with_attempt(job, _with_reservation(job, found), found)
    if any(map(entries.opt_out_of, job_ids)) or any(entry.kind == ledger.REQUEUED for entry in found):
        return _without_learned_caps(ticket)
    return ticket


def _without_learned_caps(ticket: Allocation) -> Allocation:
    """Return the allocation of a job that has its own request back, and so is no longer held to a learned value."""
    if ticket.tag is None:
        return ticket
    controls = replace(ticket.tag.controls, trial_cap_mib=None, gives_way=False, below_demand=False)
    if controls.resident_cap_mib == ticket.tag.granted.reservation_mib != ticket.tag.requested.reservation_mib:
        controls = replace(controls, resident_cap_mib=None)
    return replace(ticket, tag=replace(ticket.tag, controls=controls))


def _with_reservation(job: Job, found: list[Amendment]) -> Allocation:
    ticket, found = job.ticket, [entry for entry in found if entry.kind != ledger.EXTENDED or entry.reservation_mib]
    if ticket.traits.tells_reservation:
        found = [entry for entry in found if entry.reservation_mib == (ticket.reservation_mib or 0) * ticket.hosts]
    elif ticket.cpus_told:  # it may have started just before the update
        found = [entry for entry in found if entry.cpus in (0, ticket.cpus)]
    if not found:
        return ticket
    if found[-1].kind != ledger.EXTENDED:  # which is noted with the attempt
        job.note(found[-1].kind, str(found[-1]))
    if (tag := ticket.tag) and not tag.own_cpus and any(entry.cpus for entry in found):
        # The policy came to say `cpus: predicted` while the job waited.
        ticket = replace(ticket, tag=replace(tag, own_cpus=number(tag.granted.cpus)))
    if ticket.traits.tells_reservation:
        return ticket
    for entry in found:
        mib = ticket.reservation_mib if entry.cpus_only else entry.reservation_mib or None
        ticket = replace(ticket, reservation_mib=mib, cpus=entry.cpus or ticket.cpus)
    return ticket


def _with_attempt(job: Job, ticket: Allocation, found: list[Amendment]) -> Allocation:
    """A job that was requeued and has no entry may have been given its whole walltime by Slurm's epilog."""
    if not (ticket.tag and ticket.tag.attempts):
        return ticket
    latest = next((entry for entry in reversed(found) if entry.kind == ledger.EXTENDED), None)
    if latest:
        job.note(latest.kind, str(latest))
    attempt = latest.attempt if latest else None if ticket.restarted and not found else 0
    if any(checkpoint for _, checkpoint in ticket.tag.attempts[:attempt]):
        job.gaps.append(RESUMED)
    return replace(ticket, attempt=attempt)
