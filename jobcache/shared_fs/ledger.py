"""What was done to the jobs of one decision after their submission: `steward/` on the shared filesystem, as JSON.

    DECISION               the steward's Ledger
    open/DECISION          empty: that ledger has a change that is not finished
    restored/DECISION/JOB  an OptOut, by `jobfit off --restore`. It has its own file, since no lock is shared

This is the steward's memory. From it the sidecar learns a reservation that the tag cannot know, and `why` the reason.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Optional

from jobcache.shared_fs.spool import NewerFormat
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.files import finished_files, make_directory, read_replaceable, write_atomic
from jobcore.resources import ABSENT, Resources
from jobcore.site.paths import Places
from jobcore.units import format_mib, format_seconds

VERSION = 1
KEPT_S = 60 * 86400
RESIZED, REQUEUED, EXTENDED, RESTORED = "resized", "requeued", "extended", "restored"
RESTORE_REASON = "its own request, by `jobfit off --restore`"
MAX_OPT_OUTS = 1000  # of one decision
JOB_ID = re.compile(r"\d{1,12}(_\d{1,12}|\[\d{1,12}\])?", re.A)
_DECISION_ID = re.compile(r"[0-9a-f]{16}")


def is_within(job_id: str, scope: str) -> bool:
    """Return whether `scope` names this job, or the array that it is an element of."""
    return scope in (job_id, job_id.partition("_")[0].partition("[")[0])


@dataclass(frozen=True)
class Amendment:
    """One change to submitted jobs. A restored walltime is EXTENDED, since it takes them to their last attempt."""

    time: float
    kind: str
    reservation_mib: int  # 0 for none, or with EXTENDED for the one that it had
    reason: str
    job_id: Optional[str] = None  # None for all that were waiting
    walltime_s: int = 0  # only for EXTENDED
    attempt: int = 0  # only for EXTENDED
    spared: tuple[str, ...] = ()  # jobs that were waiting, and that it left as they were
    cpus: int = 0  # 0 where they are still the decision's
    cpus_only: bool = False  # it left the reservation alone
    only: Optional[str] = None  # narrows "all that were waiting" to this array, element or job
    queue: Optional[str] = None  # to which it was moved back, with "" for the default one
    awaited: Optional[str] = None  # the job or array that the scheduler is not yet known to have changed

    @property
    def sets_reservation(self) -> bool:
        """Whether a job has `reservation_mib` after this change, where 0 is for no reservation."""
        if self.kind == EXTENDED and not self.reservation_mib:
            return False
        return not self.cpus_only

    def applied_to(self, size: Resources) -> Resources:
        """Return a job's CPUs, reservation and walltime after this change."""
        if self.sets_reservation:
            size = replace(size, reservation_mib=self.reservation_mib or ABSENT)
        if self.kind == EXTENDED:
            size = replace(size, walltime_s=self.walltime_s)
        return replace(size, cpus=self.cpus or size.cpus)

    def reaches(self, job_ids: Collection[str]) -> bool:
        """Return whether this change applies to the job that goes by these ids."""
        if self.job_id is not None:
            return self.job_id in job_ids
        if self.only and not any(is_within(job_id, self.only) for job_id in job_ids):
            return False
        return not any(job_id in self.spared for job_id in job_ids)

    def __str__(self) -> str:
        if self.queue is not None:
            place = f"queue {self.queue}" if self.queue else "the default queue"
            return f"it was moved back to {place} ({self.reason})"
        if self.kind == EXTENDED and self.job_id is None:
            return f"its walltime was set back to {format_seconds(self.walltime_s)} ({self.reason})"
        if self.kind == EXTENDED:
            memory = f" and a reservation of {format_mib(self.reservation_mib)}" if self.reservation_mib else ""
            walltime = format_seconds(self.walltime_s)
            return f"the steward requeued it with a walltime of {walltime}{memory} ({self.reason})"
        size = format_mib(self.reservation_mib) if self.reservation_mib else "none"
        cpus = f" and its CPUs to {self.cpus}" if self.cpus else ""
        if self.cpus_only:
            return f"its CPUs were set back to {self.cpus} ({self.reason})"
        if self.kind == RESTORED:
            return f"its reservation was set back to {size}{cpus} ({self.reason})"
        return f"the steward set its reservation to {size}{cpus} ({self.reason})"


@dataclass(frozen=True)
class OptOut:
    """The wish that a job, an array or an element have its own request and keep it, with what was given back."""

    jobfit_ledger: int
    job_id: str
    amendments: tuple[Amendment, ...] = ()


@dataclass(frozen=True)
class Ledger:
    """The changes to one decision's jobs, and the values by which jobfit's are told from their owner's."""

    jobfit_ledger: int
    ours: tuple[int, ...]  # reservations that only jobfit can have given to a job
    foreign: tuple[int, ...] = ()  # reservations that an owner gave to a job, or that a requeued job keeps
    amendments: tuple[Amendment, ...] = ()
    unreleased: tuple[str, ...] = ()  # jobs that the steward has requeued, and may still hold
    our_cpus: tuple[int, ...] = ()  # numbers of CPUs that only jobfit can have given; empty for the decision's
    foreign_cpus: tuple[int, ...] = ()
    opt_outs: tuple[OptOut, ...] = ()  # `read` adds these and their amendments, and `write` leaves them out

    @property
    def open_jobs(self) -> list[str]:
        """The jobs and arrays with a change of the steward's that is not finished."""
        awaited = [entry.awaited for entry in self.amendments if entry.awaited and not entry.only]
        return list(dict.fromkeys([*self.unreleased, *awaited]))

    def given_mibs(self) -> list[int]:
        """Return each reservation that an amendment has given to a job."""
        return [entry.reservation_mib for entry in self.amendments if entry.sets_reservation]

    def given_cpus(self) -> set[int]:
        """Return each number of CPUs that the steward or a restore has given to a job."""
        return {*self.our_cpus, *(entry.cpus for entry in self.amendments)} - {0}

    def opt_out_of(self, job_id: str) -> Optional[OptOut]:
        """Return the opt-out that covers this job, if there is one."""
        return next((each for each in self.opt_outs if is_within(job_id, each.job_id)), None)

    def with_opt_out(self, opt_out: OptOut) -> Ledger:
        """Return the ledger with this opt-out in place of any earlier one for the same job."""
        others = [each for each in self.opt_outs if each.job_id != opt_out.job_id]
        amendments = [*(entry for entry in self.amendments if entry.only != opt_out.job_id), *opt_out.amendments]
        amendments.sort(key=lambda entry: entry.time)
        return replace(self, amendments=tuple(amendments), opt_outs=(*others, opt_out))

    def of_job(self, job_ids: Collection[str], before: float) -> list[Amendment]:
        """Return the amendments that reached one job up to the time `before`. `job_ids` are the ids that it goes by.

        Once the job has been requeued for memory, later amendments that were made for all waiting jobs are left out.
        """
        found: list[Amendment] = []
        for amendment in self.amendments:
            is_spared = amendment.job_id is None and any(earlier.kind == REQUEUED for earlier in found)
            if amendment.time <= before and amendment.reaches(job_ids) and not is_spared:
                found.append(amendment)
        return found


def _checked(decision_id: str) -> str:
    if not _DECISION_ID.fullmatch(decision_id):
        raise ValueError(f"{decision_id!r} is no decision id")
    return decision_id


def _of_decisions(directory: Path) -> list[Path]:
    return [path for path in finished_files(directory) if _DECISION_ID.fullmatch(path.name)]


def read(places: Places, decision_id: str) -> Optional[Ledger]:
    """Return the decision's ledger with its opt-outs, or None if it has neither. With opt-outs alone, `ours` is empty.

    Raises ValueError for a damaged one. This blocks while the shared filesystem hangs.
    """
    path = places.ledgers / _checked(decision_id)
    try:
        ledger = codec.loads(Ledger, read_replaceable(path))
    except FileNotFoundError:
        ledger = None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}), so the steward leaves its jobs as they are") from None
    if ledger and ledger.jobfit_ledger > VERSION:
        raise NewerFormat(path, ledger.jobfit_ledger, VERSION)
    for file in finished_files(places.ledgers / "restored" / decision_id):
        ledger = (ledger or Ledger(VERSION, ())).with_opt_out(_read_opt_out(file))
    return ledger


def _read_opt_out(path: Path) -> OptOut:
    try:
        return codec.loads(OptOut, read_replaceable(path))
    except (OSError, ValueError, RecursionError):  # its name alone still says which job has opted out
        return OptOut(VERSION, path.name)


def write(places: Places, decision_id: str, ledger: Ledger) -> None:
    """Write the steward's part of a ledger. It is marked as open for as long as it has an unfinished change."""
    path = make_directory(places.ledgers) / _checked(decision_id)
    own = replace(ledger, amendments=tuple(entry for entry in ledger.amendments if not entry.only), opt_outs=())
    if own.open_jobs:
        write_atomic(make_directory(places.ledgers / "open") / decision_id, b"")
    write_atomic(path, codec.dumps(own).encode())
    if not own.open_jobs:
        unmark(places, decision_id)


def marked_open(places: Places) -> list[str]:
    """Return the ids of the decisions whose ledgers may have an unfinished change."""
    return [path.name for path in _of_decisions(places.ledgers / "open")]


def unmark(places: Places, decision_id: str) -> None:
    """Take a decision off the list that `marked_open` returns."""
    (places.ledgers / "open" / _checked(decision_id)).unlink(missing_ok=True)


def write_opt_out(places: Places, decision_id: str, opt_out: OptOut) -> None:
    """Write an opt-out in place of any earlier one for the same job."""
    if not JOB_ID.fullmatch(opt_out.job_id):
        raise ValueError(f"{opt_out.job_id!r} is no job id")
    path = make_directory(places.ledgers / "restored" / _checked(decision_id)) / opt_out.job_id
    most = MAX_OPT_OUTS + 1 if opt_out.job_id.isdecimal() else MAX_OPT_OUTS  # the whole array always has a place
    if not path.exists() and len(finished_files(path.parent)) >= most:
        raise JobfitError(f"{MAX_OPT_OUTS:,} elements of this array have been restored singly; name the whole array")
    write_atomic(path, codec.dumps(opt_out).encode())


def expire(places: Places, in_use: Collection[str]) -> None:
    """Remove the old ledgers and opt-outs, unless their decision is `in_use`."""
    for path in (*_of_decisions(places.ledgers), *_of_decisions(places.ledgers / "restored")):
        with contextlib.suppress(OSError):
            if path.name in in_use or path.stat().st_mtime >= time.time() - KEPT_S:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
