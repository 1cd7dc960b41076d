"""What the collector publishes on the shared filesystem. Every file appears whole, by rename.

    manifest.json           the segments, oldest first, and the server types that can swap
    learned/NAME            a line for each signature: uid, signature, and Knowledge as JSON or nothing, tab-separated
    users/UID/KIND-PAGE     a user's recent runs or decisions, a line for each
    faults.json             the count of faults by host and kind
    casualties.json         the latest runs that were killed for memory, or ran out of a planned walltime
    repair/UID-KIND-PAGE    empty: a reader has found that page damaged, and the collector is to write it again

The first segment holds everything and each later one what changed, so a finished run costs a few hundred bytes.
A segment's name ends in its CRC-32.
"""

from __future__ import annotations

import contextlib
import json
import logging
import re
import time
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, TypeVar

from jobcache.shared_fs.following import Followed
from jobcache.shared_fs.ledger import Amendment
from jobcache.shared_fs.spool import NewerFormat
from jobcore import codec
from jobcore.files import finished_files, make_directory, read_replaceable
from jobcore.records import DecisionRecord, Fault, KilledRun, Run

T = TypeVar("T")
Obstacles = tuple[tuple[str, Optional[str], Optional[str]], ...]  # server_type, no_lending and no_credit of TypeReports
VERSION = 1
KEPT_PAGES = 100
MAX_SEGMENTS = 1000
TRAIL = 100
_CACHED_S = 120  # for which NFS may not show a new file
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Manifest:
    """The list of the segments that make up what is learned."""

    jobfit_snapshot: int
    segments: tuple[tuple[str, int], ...]  # name and size
    swapping: tuple[tuple[str, str], ...] = ()  # each server type, with why its jobs may not swap, or with ""
    trail: tuple[str, ...] = ()  # the latest changes, by which a copy keeps up when the segments have been joined
    unprotected: Obstacles = ()


@dataclass(frozen=True)
class JobHistory:
    """All that is known of one job."""

    run: Optional[Run] = None
    decision: Optional[DecisionRecord] = None
    amendments: tuple[Amendment, ...] = ()  # of a job that has not finished; a run has them among its actions
    followed: tuple[Followed, ...] = ()  # the steward's record of the job while it ran, or of some of an array's


def read_manifest(snapshot: Path) -> Optional[Manifest]:
    """Read the manifest, or return None if it is missing or damaged. The collector then publishes all again."""
    path = snapshot / "manifest.json"
    try:
        data = json.loads(read_replaceable(path))
        if data["jobfit_snapshot"] > VERSION:
            raise NewerFormat(path, data["jobfit_snapshot"], VERSION)
        return codec.decode(Manifest, data)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


class DamagedSegment(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or missing")
        self.path = path


def read_segment(snapshot: Path, name: str) -> Iterator[tuple[int, str, str]]:
    """Yield the uid, signature and JSON of each entry. DamagedSegment may be raised after the last one."""
    path, checksum = snapshot / "learned" / name, 0
    try:
        with open(path, "rb") as file:
            for line in file:
                checksum = zlib.crc32(line, checksum)
                uid, signature, body = line.decode("ascii").rstrip("\n").split("\t")
                yield int(uid), signature, body
    except ValueError:
        raise DamagedSegment(path) from None
    except FileNotFoundError:
        manifest = snapshot / "manifest.json"
        if name in manifest.read_text() and manifest.stat().st_mtime < time.time() - _CACHED_S:
            raise DamagedSegment(path) from None
        raise
    if name.partition("-")[2] not in ("", f"{checksum:08x}"):
        raise DamagedSegment(path)


def read_faults(snapshot: Path) -> list[Fault]:
    return _read_list(snapshot / "faults.json", Fault)


def read_killed_runs(snapshot: Path) -> list[KilledRun]:
    """Return the latest runs that were killed for memory or ran out of a planned walltime."""
    return _read_list(snapshot / "casualties.json", KilledRun)


def _read_list(path: Path, kind: type[T]) -> list[T]:
    try:
        return [codec.decode(kind, entry) for entry in json.loads(read_replaceable(path))]
    except (FileNotFoundError, ValueError, TypeError):
        return []


def users(snapshot: Path) -> list[int]:
    """Return the uids of the users who have pages."""
    return sorted(int(path.name) for path in finished_files(snapshot / "users") if path.name.isdecimal())


def pages(snapshot: Path, uid: int, kind: str) -> list[Path]:
    """Return the paths of a user's pages of runs or of decisions, newest first."""
    return [path for path in reversed(finished_files(snapshot / "users" / str(uid))) if path.name.startswith(kind)]


def parse_job_history(line: bytes) -> JobHistory:
    """Parse a line of a page. Return an empty history if it is damaged."""
    try:
        run, decision = json.loads(line)
        return JobHistory(run and codec.decode(Run, run), decision and codec.decode(DecisionRecord, decision))
    except (ValueError, TypeError, RecursionError):
        return JobHistory()


def decisions_on(page: Path, ids: Collection[str]) -> list[DecisionRecord]:
    """Return the decisions on a page that have these ids. Only they are decoded, which is most of the cost."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in read_replaceable(page).splitlines():
            with contextlib.suppress(ValueError, TypeError, LookupError):  # a damaged line
                if (decision := json.loads(line)[1])["id"] in ids:
                    found.append(codec.decode(DecisionRecord, decision))
    return found


def job_histories(
    snapshot: Path, uid: int, kind: str, mentioning: str = "", most_pages: Optional[int] = None
) -> Iterator[JobHistory]:
    """Yield a user's recent runs or decisions, newest first. Lines that lack `mentioning` are not even parsed."""
    needle = json.dumps(mentioning)[1:-1].encode()
    for path in pages(snapshot, uid, kind)[:most_pages]:
        try:
            lines = read_replaceable(path).splitlines()
        except FileNotFoundError:  # it has just expired
            continue
        if not lines or parse_job_history(lines[-1]) == JobHistory():
            _ask_for_repair(path)
        for line in reversed(lines):
            if needle in line:
                if (job_history := parse_job_history(line)).run or job_history.decision:
                    yield job_history
                else:
                    _ask_for_repair(path)


def _ask_for_repair(page: Path) -> None:
    request = page.parents[2] / "repair" / f"{page.parent.name}-{page.name}"
    with contextlib.suppress(OSError):
        make_directory(request.parent)
        request.touch(0o600, exist_ok=False)
        log.warning("%s is damaged, so some jobs are missing until the collector has written it again", page)


def take_repairs(snapshot: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the kind, uid and number of each page that a reader has found damaged, and remove its request."""
    for request in finished_files(snapshot / "repair"):
        if match := re.fullmatch(r"(\d{1,15})-(runs|decisions)-(\d{9})", request.name, re.A):
            yield match[2], int(match[1]), int(match[3])
        request.unlink(missing_ok=True)
