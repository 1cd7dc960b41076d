"""A Slurm job's attempts: the present one from slurmctld, and the others from slurmdbd, which may lag."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from esub.scheduler.attempts import Attempt, State
from esub.slurm import attempt_rows
from jobcore.errors import JobfitError
from jobcore.site.model import Site


def ask(site: Site, job_id: str) -> list[Attempt]:
    """Return a job's attempts. Raises JobfitError if slurmctld is down and slurmdbd tells nothing either."""
    if "[" in job_id:
        return []
    present, past, errors = [], [], []
    try:
        present = attempt_rows.queued(site, "--array", f"--jobs={job_id}")
    except JobfitError as error:
        errors.append(error)
    with contextlib.suppress(JobfitError):
        past = attempt_rows.accounted(site, job_id)
    if errors and not past:
        raise errors[0]
    return join(job_id, present, past)


def join(job_id: str, present: Sequence[Attempt], past: Sequence[Attempt]) -> list[Attempt]:
    """Return the attempts of the latest job with this id, oldest first."""
    if "_" in job_id:  # elements that have not started share a row
        past = [replace(row, job_id=job_id) if "[" in row.job_id else row for row in past]
    by_element: dict[str, list[Attempt]] = {}
    for row in sorted(past, key=lambda row: (row.submitted, row.started or row.submitted)):
        if row.state is not State.WAITING or not present:
            by_element.setdefault(row.job_id, []).append(row)
    for row in present:
        by_element[row.job_id] = _with_present(by_element.get(row.job_id, []), row)
    elements = [
        _of_last_job(attempts)
        for attempts in by_element.values()
        if job_id in (attempts[-1].job_id, attempts[-1].own_id, attempts[-1].array_id)
    ]
    if not elements:
        return []
    newest = max((attempts[-1] for attempts in elements), key=lambda row: row.submitted)
    found = [row for attempts in elements if _may_be_one_job(attempts[-1], newest) for row in attempts]
    return sorted(found, key=lambda row: row.submitted)


def _with_present(accounted: list[Attempt], present: Attempt) -> list[Attempt]:
    """Join sacct's rows with squeue's. A requeue resets the submission time, and in sacct a resize does too."""
    earlier = [row for row in accounted if row.submitted < present.submitted]
    same = [row for row in accounted if row.submitted >= present.submitted]
    if same and same[-1].state.is_over and same[-1].state is not State.REQUEUED and present.state is not State.WAITING:
        # Only sacct says who cancelled it, and it has the end while slurmctld still runs the epilog.
        return [*earlier, *same[:-1], replace(same[-1], decision_id=present.decision_id)]
    return [*earlier, *(row for row in same if row.state is State.REQUEUED), present]


def _of_last_job(rows_of_id: list[Attempt]) -> list[Attempt]:
    """Return the attempts of the latest job. Ids come round again, and sacct lists earlier jobs as attempts too."""
    attempts = [rows_of_id[-1]]
    for row in reversed(rows_of_id[:-1]):
        later = attempts[0]
        is_linked = row.decision_id is not None and row.decision_id == attempts[-1].decision_id
        goes_on = row.state in (State.REQUEUED, State.INTERRUPTED) or row.word == attempt_rows.RESIZING
        if not (_may_be_one_job(row, attempts[-1]) and (is_linked or goes_on)):
            break
        if row.word == attempt_rows.RESIZING:
            attempts[0] = replace(later, submitted=row.submitted, started=row.started)
        else:
            attempts.insert(0, row)
    return attempts


def _may_be_one_job(one: Attempt, other: Attempt) -> bool:
    decisions = {one.decision_id, other.decision_id} - {None}
    return (one.uid, one.array_id) == (other.uid, other.array_id) and len(decisions) < 2
