"""What sidecars and the steward tell each other of running jobs: `following/` on the shared filesystem, as JSON.

    wanted              exists while the steward follows jobs. Without it, no sidecar reports
    use/HOST            a sidecar's latest Report
    open/DECISION-JOB   the steward's record of a job that runs, written before and after each change
    ended/DECISION-JOB  the same, once the job is no longer reported
    notices/HOST        the open records of a host's jobs, so that its sidecar reads one file

Everything here blocks while the shared filesystem hangs.
"""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Optional, TypeVar

from jobcache.learning.phases import Use
from jobcache.shared_fs import ledger
from jobcore import codec
from jobcore.files import finished_files, make_directory, read_replaceable, write_atomic
from jobcore.resources import MemoryBasis
from jobcore.site.paths import Places

T = TypeVar("T")
VERSION = 1
_KEY = re.compile(r"[0-9a-f]{16}-[\d_\[\]]{1,30}", re.A)
_MOST_LISTED = 20
log = logging.getLogger(__name__)


def patience_s(round_s: float) -> float:
    """Return for how many seconds a report counts as fresh, and an announced change may still be made."""
    return max(4 * round_s, 60.0)


@dataclass(frozen=True)
class RunningJob:
    """A job as its sidecar sees it."""

    job_id: str  # as the scheduler lists it
    uid: int
    decision_id: str
    started: float
    first_mib: int  # the reservation that it started with
    use: Use
    ready_for: float = 0.0  # the time of the announced change that the sidecar has prepared it for

    @property
    def key(self) -> str:
        return f"{self.decision_id}-{self.job_id}"


@dataclass(frozen=True)
class Report:
    """The jobs on one host that the steward could follow."""

    jobfit_following: int
    time: float
    server_type: str
    jobs: tuple[RunningJob, ...] = ()


@dataclass(frozen=True)
class Adjustment:
    """One change to a running job's reservation."""

    time: float
    mib: int
    reason: str
    by_owner: bool = False  # then `time` is when it was noticed


@dataclass(frozen=True)
class Followed:
    """The reservations of one attempt of a job."""

    STORED_AS: ClassVar[dict[str, str]] = {"memory_basis": "share"}

    jobfit_following: int
    job_id: str
    uid: int
    decision_id: str
    host: str
    started: float
    first_mib: int
    own_mib: int
    memory_basis: MemoryBasis
    adjustments: tuple[Adjustment, ...] = ()  # the changes that the scheduler is known to have made
    pending: Optional[Adjustment] = None
    sent: bool = False  # the scheduler may have been asked for `pending`; until then it is only announced
    left_alone: Optional[str] = None  # why the steward no longer changes it
    failures: int = 0  # in a row
    retry_at: float = 0.0

    @property
    def key(self) -> str:
        return f"{self.decision_id}-{self.job_id}"

    @property
    def mibs(self) -> list[int]:
        return [self.first_mib, *(each.mib for each in self.adjustments)]

    @property
    def given_mibs(self) -> list[int]:
        """The reservations that the steward has set, or may have set."""
        sent = [self.pending] if self.pending and self.sent else []
        return [each.mib for each in (*self.adjustments, *sent) if not each.by_owner]

    def settled(self, mib: Optional[int]) -> Followed:
        """Return the record once the scheduler has said that the job holds `mib`. None is for no single figure."""
        if self.pending and self.sent and mib == self.pending.mib:
            return replace(self, adjustments=(*self.adjustments, self.pending), pending=None, sent=False, failures=0)
        if mib == self.mibs[-1]:
            return replace(self, pending=None, sent=False) if self.sent else self
        owners = (Adjustment(round(time.time(), 3), mib, "", by_owner=True),) if mib is not None else ()
        reason = "its owner or an admin has changed its reservation"
        return replace(self, adjustments=self.adjustments + owners, pending=None, sent=False, left_alone=reason)


@dataclass(frozen=True)
class _Notice:
    jobfit_following: int
    jobs: tuple[Followed, ...] = ()


def _read(kind: type[T], path: Path) -> Optional[T]:
    """Read a record, or return None if its file is missing, damaged, or written by a later jobfit."""
    try:
        found = codec.loads(kind, read_replaceable(path))
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        log.warning("%s is damaged, and is ignored: %s", path, error)
        return None
    return found if vars(found)["jobfit_following"] <= VERSION else None


def _write(directory: Path, name: str, value: object, *, sync: bool = True) -> None:
    write_atomic(make_directory(directory) / name, codec.dumps(value).encode(), sync=sync)


def is_wanted(places: Places) -> bool:
    return (places.following / "wanted").exists()


def set_wanted(places: Places, *, wanted: bool) -> None:
    """Have the sidecars start or stop their reports."""
    if wanted and not is_wanted(places):
        (make_directory(places.following) / "wanted").touch()
    elif not wanted:
        (places.following / "wanted").unlink(missing_ok=True)


def write_report(places: Places, host: str, report: Report) -> None:
    _write(places.following / "use", host, report, sync=False)


def read_reports(places: Places) -> dict[str, Report]:
    """Return each host's latest report, however old, by the host's name."""
    reports = {}
    for path in finished_files(places.following / "use"):
        with contextlib.suppress(OSError):  # NFS reports a file that has just been replaced as stale
            if report := _read(Report, path):
                reports[path.name] = report
    return reports


def write_notice(places: Places, host: str, records: Iterable[Followed]) -> None:
    _write(places.following / "notices", host, _Notice(VERSION, tuple(records)), sync=False)


def read_notice(places: Places, host: str) -> tuple[Followed, ...]:
    notice = _read(_Notice, places.following / "notices" / host)
    return notice.jobs if notice else ()


def is_key(key: str) -> bool:
    """Return whether the key names a decision and a job. A job's id comes from the job, so it could be any text."""
    return bool(_KEY.fullmatch(key))


def save(places: Places, record: Followed) -> None:
    _write(places.following / "open", record.key, record)


def close(places: Places, record: Followed) -> None:
    """Move a job's record from `open/` to `ended/`."""
    with contextlib.suppress(FileNotFoundError):
        (places.following / "open" / record.key).replace(make_directory(places.following / "ended") / record.key)


def read(places: Places, decision_id: str, job_id: str) -> Optional[Followed]:
    """Return the record of the job's latest attempt that was followed, or None if there is none."""
    if not is_key(key := f"{decision_id}-{job_id}"):
        return None
    return _read(Followed, places.following / "open" / key) or _read(Followed, places.following / "ended" / key)


def read_open(places: Places, prefix: str = "") -> list[Followed]:
    """Return the open records whose keys start with `prefix`, less any that cannot be read."""
    records = []
    for path in finished_files(places.following / "open"):
        try:
            if path.name.startswith(prefix) and (record := _read(Followed, path)):
                records.append(record)
        except OSError as error:
            log.warning("%s", error)
    return records


def of_jobs(places: Places, decision_id: str, job_ids: Sequence[str]) -> tuple[Followed, ...]:
    """Return the records of the jobs with these ids, or with no ids some of the decision's running jobs."""
    if not job_ids:
        return tuple(read_open(places, f"{decision_id}-")[:_MOST_LISTED])
    return tuple(filter(None, (read(places, decision_id, job_id) for job_id in job_ids)))


def expire(places: Places) -> None:
    """Remove the ended records, reports and notices that are as old as an expired ledger."""
    for path in (path for name in ("ended", "use", "notices") for path in finished_files(places.following / name)):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - ledger.KEPT_S:
                path.unlink()
