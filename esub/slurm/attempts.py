"""Finds a Slurm job's attempts: the present one with squeue, and the others with sacct, which may lag.

No field that is asked for holds a user's text, so no user can forge a row.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Optional

from esub.scheduler.attempts import SIGNALLED, TIMEOUT_S, Attempt, State
from esub.scheduler.client import call
from esub.submitters import submitter_of
from jobcore.errors import JobfitError
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Amount, Resources
from jobcore.schedulers import slurm_admin_comment, slurm_commands
from jobcore.schedulers.traits import SLURM
from jobcore.site.model import Site
from jobcore.units import MIB, clock_seconds, unit_bytes

RESIZING = "RESIZING"  # sacct closes a running job's row with this, and opens another
_SQUEUE = (
    "JobArrayID JobID UserID State SubmitTime StartTime EndTime TimeLimit Partition"
    " exit_code Reason tres-alloc admin_comment"
).split()
_SACCT = "JobID JobIDRaw UID State Submit Start End Timelimit Partition ExitCode ReqTRES AllocTRES AdminComment".split()
_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"), State.WAITING),
    **dict.fromkeys(("RUNNING", "CONFIGURING", "COMPLETING", "SIGNALING", "STAGE_OUT", RESIZING), State.RUNNING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), State.SUSPENDED),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL", "PREEMPTED"), State.INTERRUPTED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), State.TIMED_OUT),
    **{word: State[word] for word in ("COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "REQUEUED")},
}
_NO_TIME_LIMIT = ("UNLIMITED", "365-00:00:00")  # backfill writes a year into a job that has none


def ask(site: Site, job_id: str) -> list[Attempt]:
    """Return a job's attempts. Raises JobfitError if slurmctld is down and slurmdbd tells nothing either."""
    if "[" in job_id:
        return []
    present, past, errors = [], [], []
    try:
        present = queued(site, "--array", f"--jobs={job_id}")
    except JobfitError as error:
        errors.append(error)
    with contextlib.suppress(JobfitError):
        past = accounted(site, job_id)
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
        goes_on = row.state in (State.REQUEUED, State.INTERRUPTED) or row.word == RESIZING
        if not (_may_be_one_job(row, attempts[-1]) and (is_linked or goes_on)):
            break
        if row.word == RESIZING:
            attempts[0] = replace(later, submitted=row.submitted, started=row.started)
        else:
            attempts.insert(0, row)
    return attempts


def _may_be_one_job(one: Attempt, other: Attempt) -> bool:
    decisions = {one.decision_id, other.decision_id} - {None}
    return (one.uid, one.array_id) == (other.uid, other.array_id) and len(decisions) < 2


def queued(site: Site, *options: str) -> list[Attempt]:
    """Return the present attempts from squeue, which shows an ended one for a few minutes."""
    layout = "--Format=" + ",".join(f"{field}:|" for field in _SQUEUE)
    return list(parse_squeue(_run(site, "squeue", "--all", "--states=all", layout, *options, fine="Invalid job id")))


def accounted(site: Site, job_id: str) -> list[Attempt]:
    """Return every attempt of every job that has had this id. There are none at a site with no slurmdbd."""
    options = ("--parsable2", "--allocations", "--duplicates", f"--format={','.join(_SACCT)}", f"--jobs={job_id}")
    return list(parse_sacct(_run(site, "sacct", *options, fine="storage is disabled")))


def _run(site: Site, program: str, *options: str, fine: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
    command = [slurm_commands.find(site, program) or program, "--noheader", "--noconvert", *options]
    return call(command, environment={**environment, "SLURM_TIME_FORMAT": "%s"}, fine=fine, timeout_s=TIMEOUT_S)


def parse_squeue(text: str) -> Iterator[Attempt]:
    for cells in _rows(text):
        status, reason, tres = cells[9:12]
        attempt = _attempt(cells, tres)
        if attempt.state is State.WAITING and reason != "None":
            attempt = replace(attempt, waits_for=reason)
        yield _with_exit(attempt, status)


def parse_sacct(text: str) -> Iterator[Attempt]:
    for cells in _rows(text):
        status, asked, allocated = cells[9:12]
        attempt = _attempt(cells, allocated or asked)
        if not allocated:  # some releases give a job that was cancelled while it waited a start
            attempt = replace(attempt, started=None)
        yield _with_exit(attempt, status)


def _rows(text: str) -> Iterator[list[str]]:
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|", len(_SACCT) - 1)]
        if len(cells) == len(_SACCT) and cells[2].isdecimal() and cells[4].isdecimal():
            yield cells


def _attempt(cells: list[str], tres: str) -> Attempt:
    job_id, own_id, uid, said, submitted, started, ended, limit, partition = cells[:9]
    word, _, canceller = said.partition(" by ")
    state = _STATES.get(word, State.UNKNOWN)
    # For a job that is not that far yet, squeue gives the times that it expects.
    return Attempt(
        scheduler=SLURM.name,
        job_id=own_id if "+" in job_id else job_id,  # a component of a heterogeneous job is a job of its own
        uid=int(uid),
        state=state,
        word=word,
        held=_held(tres, limit),
        submitted=int(submitted),
        started=None if state is State.WAITING else _time(started),
        ended=_time(ended) if state.is_over else None,
        decision_id=slurm_admin_comment.decision_id(cells[-1].removesuffix("|")),
        own_id=own_id,
        queue=partition or None,
        cancelled_by=submitter_of(int(canceller)).name if canceller.isdecimal() else None,
    )


def _time(text: str) -> Optional[int]:
    return int(text) if text.isdecimal() and int(text) else None


def _with_exit(attempt: Attempt, status: str) -> Attempt:
    """Add the exit code of a job that ended by itself. `status` is CODE:SIGNAL, or in old squeues a wait status."""
    parts = re.fullmatch(r"(\d+)(?::(\d+))?", status, re.A)
    if parts is None or attempt.state not in (State.COMPLETED, State.FAILED):
        return attempt
    code, signal = map(int, parts.groups()) if parts[2] else (int(parts[1]) >> 8, int(parts[1]) & 0x7F)
    return replace(attempt, exit_code=SIGNALLED + signal if signal else code)


def _held(tres: str, limit: str) -> Resources:
    amounts = dict(part.partition("=")[::2] for part in tres.split(","))

    def count(name: str, missing: Amount = UNKNOWN) -> Amount:
        return int(amounts[name]) if amounts.get(name, "").isdecimal() else missing

    memory, seconds = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", amounts.get("mem", ""), re.A), clock_seconds(limit)
    walltime_s: Amount = UNKNOWN if seconds is None else round(seconds)
    return Resources(
        cpus=count("cpu"),
        reservation_mib=round(float(memory[1]) * unit_bytes(memory[2] or "M") / MIB) if memory else UNKNOWN,
        walltime_s=UNLIMITED if limit in _NO_TIME_LIMIT else walltime_s,
        hosts=count("node"),
        limit_mib=ABSENT,
        gpus=count("gres/gpu"),
    )
