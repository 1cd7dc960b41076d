"""Runs squeue and sacct for a job's attempts. No field holds a user's text, so no user can forge a row."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from esub.scheduler.attempts import TIMEOUT_S, Attempt, State
from esub.scheduler.client import call
from esub.submitters import submitter_of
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
_SIGNALLED = 128
_NO_TIME_LIMIT = ("UNLIMITED", "365-00:00:00")  # backfill writes a year into a job that has none


def queued(site: Site, *options: str) -> list[Attempt]:
    """The present attempts, of which slurmctld keeps those that have ended for a few minutes."""
    layout = "--Format=" + ",".join(f"{field}:|" for field in _SQUEUE)
    return list(parse_squeue(_run(site, "squeue", "--all", "--states=all", layout, *options, fine="Invalid job id")))


def accounted(site: Site, job_id: str) -> list[Attempt]:
    """Every attempt of every job that has had this id. There are none at a site with no slurmdbd."""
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
    return int(text) or None if text.isdecimal() else None


def _with_exit(attempt: Attempt, status: str) -> Attempt:
    """The status is CODE:SIGNAL, or in an older squeue that of `wait`. In other states it is not the job's own."""
    parts = re.fullmatch(r"(\d+)(?::(\d+))?", status, re.A)
    if parts is None or attempt.state not in (State.COMPLETED, State.FAILED):
        return attempt
    code, signal = map(int, parts.groups()) if parts[2] else (int(parts[1]) >> 8, int(parts[1]) & 0x7F)
    return replace(attempt, exit_code=_SIGNALLED + signal if signal else code)


def _held(tres: str, limit: str) -> Resources:
    amounts = dict(part.partition("=")[::2] for part in tres.split(","))

    def count(name: str, missing: Amount = UNKNOWN) -> Amount:
        return int(amounts[name]) if amounts.get(name, "").isdecimal() else missing

    memory, seconds = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", amounts.get("mem", ""), re.A), clock_seconds(limit)
    return Resources(
        cpus=count("cpu"),
        reservation_mib=round(float(memory[1]) * unit_bytes(memory[2] or "M") / MIB) if memory else UNKNOWN,
        walltime_s=UNLIMITED if limit in _NO_TIME_LIMIT else UNKNOWN if seconds is None else round(seconds),
        hosts=count("node"),
        limit_mib=ABSENT,
        gpus=count("gres/gpu"),
    )
