"""Folds the spool into the store and publishes the snapshot. One runs at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import math
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from filelock import FileLock, Timeout

from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs import key_rotation, keys, mount_check, snapshot, spool
from jobcache.store import publish, schema
from jobcache.store.database import Store
from jobcache.store.intake import KnownEnds
from jobcore import bounds, codec
from jobcore.errors import JobfitError
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.records import Fault, Pin, Record, Run, StillRunning
from jobcore.site.paths import Places

INTERVAL_S = 2.0
RECORDS_OF_A_USER = 5000  # in one round; the rest wait in the backlog
_BACKLOG_S = 2.0  # of each round
_TALLY_S = 2.0  # likewise
_COMMIT_S = 5.0  # a commit rewrites each index page that it touched, so in a large store few and long ones cost less
_IMPORT_WAIT_S = 600.0
_BREATH_S = 0.1  # between the rounds of a backlog, in which a command can get the store
_TIDY_S = 6 * 3600.0
_BATCH_NAMES_S = 7 * 86400  # well past the day for which a writer may send one again

log = logging.getLogger(__name__)
CLOCK_TOLERANCE_S = 300.0
_REFUSALS = (ArithmeticError, ValueError, sqlite3.IntegrityError)  # of a record that is within its bounds


class Pace:
    """Keeps a busy collector publishing, and bounds what it rewrites on the shared filesystem."""

    INTAKE_S = 10.0
    PAGE_BYTES_PER_S, PAGE_BURST = 256 << 10, 16 << 20

    def __init__(self) -> None:
        self.intake_s, self.behind, self.next_tidy = self.INTAKE_S, False, 0.0
        self._credit, self._credited = float(self.PAGE_BURST), time.monotonic()

    def allowance(self) -> float:
        """Return the bytes that this round may spend on pages that are not full yet."""
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited) * self.PAGE_BYTES_PER_S, self.PAGE_BURST)
        self._credited = now
        return self._credit

    def note(self, page_bytes: int, publishing_s: float, *, behind: bool) -> None:
        """Record what a round spent. A collector that is behind gives at most a tenth of its time to publishing."""
        self._credit -= page_bytes
        self.behind, self.intake_s = behind, max(self.INTAKE_S, 9 * publishing_s if behind else 0)


def collect(places: Places, wait_s: float = 10.0) -> None:
    """Run one round, for a machine with no collector service. Wait up to `wait_s` for the store's lock."""
    with places.as_account(), _open_store(places, wait_s) as store:
        run_round(places, store)
        if (places.shared / "key").exists():
            _tend_keys(places)


def _tend_keys(places: Places) -> None:
    with contextlib.suppress(JobfitError):  # a damaged key keeps no run out of the store, and `doctor` reports it
        key_rotation.advance(places)


def add_imported(places: Places, runs: Iterable[Run], memory: Optional[KnownEnds] = None) -> int:
    """Add imported runs straight to the store, which must be on this machine. Return how many were new."""
    with places.as_account(), _open_store(places, _IMPORT_WAIT_S) as store:
        _rebuild_if_lost(places, store)
        return store.add_imported(runs, memory)


def collects_here(places: Places) -> bool:
    """Return whether this machine's store is the cluster's. A second store would take runs from the first."""
    if places.shared.parent == places.state:
        return True
    with contextlib.suppress(FileNotFoundError):
        return (places.shared / "collector").read_text() == _identity(places)
    return False


def _identity(places: Places) -> str:
    return f"{os.uname().nodename}:{places.store}"


def claim(places: Places, *, take_over: bool = False) -> None:
    """Make this machine's store the cluster's, if none is. Raises JobfitError if another is."""
    mount_check.require(places)
    path = make_directory(places.shared) / "collector"
    if take_over or not path.exists():
        write_atomic(path, _identity(places).encode())
    if not collects_here(places):
        raise JobfitError(
            f"the collector is {path.read_text()}; to move it here, stop it, and `jobfit restore` its backup"
        )


@contextlib.contextmanager
def sole_collector(places: Places) -> Iterator[None]:
    """Hold the lock of the collector service. Raises JobfitError if another process does."""
    lock = FileLock(make_directory(places.private) / "collector.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise JobfitError(f"a collector is running on {places.state}; stop that one first") from None
    try:
        yield
    finally:
        lock.release()


def open_beside(places: Places) -> sqlite3.Connection:
    """Open the store for reading, while the collector may be writing. Raises JobfitError on any other machine."""
    with places.as_account():
        if not collects_here(places):
            raise JobfitError("the store is on the collector's machine; run this there")
        return schema.for_reading(places.store)


def serve(places: Places, stop: threading.Event, retention_s: Optional[float] = None) -> None:
    """Run the collector service: a round every few seconds, until `stop` is set."""
    with places.as_account(), sole_collector(places):
        with contextlib.suppress(mount_check.Away, OSError):  # the rounds will say so
            claim(places)
        pace, complaint = Pace(), ""
        while not stop.is_set():
            try:
                keys.shared_key(places)
                claim(places)
                with _open_store(places, 10.0) as store:
                    run_round(places, store, pace)
                    _tidy(places, store, pace, retention_s)
                key_rotation.advance(places)
                complaint = ""
            except Exception as error:  # whatever it was, the next round may fare better
                if str(error) != complaint:
                    log.error("%s", error, exc_info=not isinstance(error, (OSError, JobfitError)))
                complaint, pace.behind = str(error), False
            stop.wait(_BREATH_S if pace.behind else INTERVAL_S)


@contextlib.contextmanager
def _open_store(places: Places, wait_s: float) -> Iterator[Store]:
    lock = FileLock(make_directory(places.private) / "store.lock", timeout=wait_s)
    try:
        with lock, contextlib.closing(Store(places.store)) as store:
            yield store
    except Timeout:
        raise schema.Busy(places.store) from None
    except sqlite3.Error as error:
        raise schema.explained(places.store, error) from None


def run_round(places: Places, store: Store, pace: Optional[Pace] = None) -> None:
    """Take in the spool and the backlog, and publish. With no `pace`, nothing is left for a later round."""
    mount_check.require(places)
    _rebuild_if_lost(places, store)
    fresh = Intake(places, store, RECORDS_OF_A_USER if pace else None)
    behind = _take_in(fresh, places.spool, pace.intake_s if pace else math.inf)
    behind |= _take_in(Intake(places, store), places.backlog, _BACKLOG_S if pace else math.inf)
    behind |= _tally_older_runs(store, pace)
    began = time.monotonic()
    written = publish.publish(store, make_directory(places.snapshot), pace.allowance() if pace else math.inf)
    if pace:
        pace.note(written, time.monotonic() - began, behind=behind)


def _tally_older_runs(store: Store, pace: Optional[Pace]) -> bool:
    """Tally the runs that an upgrade has left: some of them, or with no `pace` all. Return whether any are left."""
    is_behind = store.tally_older_runs(_TALLY_S)
    if is_behind and not pace:
        log.warning("the store has been upgraded, and its runs are being added up; this is done once")
        while is_behind := store.tally_older_runs(_COMMIT_S):
            pass
    return is_behind


def _take_in(intake: Intake, directory: Path, seconds: float) -> bool:
    """Take in a directory's batches for at most so many seconds. Return whether any are left."""
    paths, end = collections.deque(finished_files(directory)), time.monotonic() + seconds
    while paths and time.monotonic() < end:
        intake.take(_until(min(end, time.monotonic() + _COMMIT_S), paths))
    return bool(paths)


def _until(end: float, paths: collections.deque[Path]) -> Iterator[Path]:
    while paths and time.monotonic() < end:
        yield paths.popleft()


def _tidy(places: Places, store: Store, pace: Pace, retention_s: Optional[float]) -> None:
    if time.monotonic() < pace.next_tidy:
        return
    now = time.time()
    if not (retention_s and store.expire(now - retention_s)):  # it goes on in the next round
        pace.next_tidy = time.monotonic() + _TIDY_S
        store.forget_batches(spool.name_at(now - _BATCH_NAMES_S))
        for path in (*places.spool.glob(".*.jsonl.*"), *places.snapshot.glob("learned/.*")):  # of writers that died
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < now - _BATCH_NAMES_S:
                    path.unlink()


def _rebuild_if_lost(places: Places, store: Store) -> None:
    """Refill a store that is empty although it has published before, from the jobs and pins in its snapshot.

    That snapshot is then kept under damaged/, and a new one is published.
    """
    if not store.is_new():
        return
    manifest = snapshot.read_manifest(places.snapshot)
    if snapshot.users(places.snapshot) or (manifest and any(size for _, size in manifest.segments)):
        lost = Fault.here("lost-store")
        sound = (record for record in _published_records(places.snapshot, lost) if not bounds.fault_of(record))
        store.add([(f"{time.time_ns():020d}-rebuilt", sound)])
        aside = make_directory(places.damaged) / f"snapshot-{time.time_ns()}"
        places.snapshot.rename(aside)
        (places.spool / ".epoch").unlink(missing_ok=True)  # so every machine sends its last day again
        log.error(
            "%s was empty or gone. Each user's latest jobs were taken from the snapshot, which is kept as %s. "
            "For older and imported jobs, `jobfit restore` a backup",
            places.store,
            aside,
        )
    store.mark_used()


def _published_records(published: Path, lost: Fault) -> Iterator[Record]:
    yield lost  # earlier faults are left out, since every machine sends its last day again
    for uid in snapshot.users(published):
        for kind in ("decisions", "runs"):
            for job_history in reversed(list(snapshot.job_histories(published, uid, kind))):
                yield from filter(None, (job_history.decision, job_history.run))
    manifest, pins = snapshot.read_manifest(published), {}
    for name, _ in manifest.segments if manifest else ():
        with contextlib.suppress(OSError, ValueError):
            for uid, signature, body in snapshot.read_segment(published, name):
                pins[uid, signature] = codec.loads(Knowledge, body).pinned_mib if body else None
    yield from (Pin(lost.time, uid, signature, mib) for (uid, signature), mib in pins.items() if mib)


class Intake:
    """Takes in one round's batches. A user's records beyond `quota` wait in the backlog, on the collector's disk."""

    def __init__(self, places: Places, store: Store, quota: Optional[int] = None) -> None:
        self._places, self._store, self._quota = places, store, quota
        self._cut_short: list[tuple[Path, str, list[spool.Entry]]] = []  # each with its fault and its whole records
        self._taken: collections.Counter[int] = collections.Counter()

    def take(self, paths: Iterable[Path]) -> None:
        """Take in the batches in one transaction, and remove them."""
        read: list[Path] = []
        try:
            self._store.add(self._batches(paths, read))
        except _REFUSALS:
            for path in list(read):
                self._take_by_line(path)
        for path in read:
            path.unlink(missing_ok=True)
        while self._cut_short:
            path, why, whole = self._cut_short.pop()
            for entry in whole:  # under other names than the batch's, since a whole copy of that may yet come
                with contextlib.suppress(*_REFUSALS):
                    self._store.add([(_unique_name(), _at_our_time([entry]))])
            self._store.add([(_unique_name(), self._set_aside(path, why))])

    def _take_by_line(self, path: Path) -> None:
        """Take in a batch one record at a time, and set aside the records that the store refuses."""
        if self._store.has_batch(path.name):
            return
        batch = spool.parse_batch(path.read_bytes(), path)
        for number, (entry, line) in enumerate(batch.entries):
            try:
                self._store.add([(f"{path.name}.{number}", _at_our_time([entry]))])
            except _REFUSALS as error:
                batch.bad.append((line, repr(error)))
        self._store.add([(path.name, self._set_aside_lines(path, batch.bad))])

    def _batches(self, paths: Iterable[Path], read: list[Path]) -> Iterator[tuple[str, Iterable[spool.Entry]]]:
        for path in paths:
            try:
                batch = spool.parse_batch(path.read_bytes(), path)
            except FileNotFoundError:
                continue
            except (spool.NewerFormat, PermissionError) as error:  # it stays until that is mended
                _log_once(str(error))
                continue
            except (ValueError, IsADirectoryError) as error:
                self._cut_short.append((path, str(error), []))
                continue
            if batch.missing:
                why = f"its header is out by {batch.missing} records"
                self._cut_short.append((path, why, [entry for entry, _ in batch.entries]))
                continue
            read.append(path)
            if not self._store.has_batch(path.name):
                entries = _at_our_time(self._within_quota(path, batch))
                yield path.name, [*entries, *self._set_aside_lines(path, batch.bad)]

    def _within_quota(self, path: Path, batch: spool.Batch) -> list[spool.Entry]:
        now, later = [], []
        for entry, line in batch.entries:
            uid = getattr(spool.record_of(entry), "uid", -1)
            self._taken[uid] += 1
            if self._quota is None or uid < 0 or self._taken[uid] <= self._quota:
                now.append(entry)
            else:
                later.append(line)
        if later:  # a crash after this leaves them in two places, and each still counts once
            spool.write_lines(make_directory(self._places.backlog) / f"{path.name}.later", later)
        return now

    def _set_aside(self, path: Path, why: str) -> list[Record]:
        aside = make_directory(self._places.damaged) / path.name
        if path.is_dir():
            aside = aside.with_name(_unique_name())
        shutil.move(path, aside)
        log.error("%s: damaged (%s); set aside as %s", path, why, aside)
        return [Fault.here("damaged-batch")]

    def _set_aside_lines(self, path: Path, bad: list[tuple[bytes, str]]) -> list[Record]:
        if not bad:
            return []
        aside = make_directory(self._places.damaged) / path.name
        spool.write_lines(aside, [line for line, _ in bad])
        log.error("%s: %d bad records are set aside in %s. The first: %s", path, len(bad), aside, bad[0][1])
        return [Fault.here("damaged-batch", len(bad))]


def _at_our_time(entries: list[spool.Entry]) -> list[spool.Entry]:
    """Return the entries with any time from the future set to now, and a fault for each host that sent one.

    A record from the future would outrank all that follow it.
    """
    now, timely = time.time(), list[spool.Entry]()
    ahead: collections.Counter[str] = collections.Counter()
    for entry in entries:
        record = spool.record_of(entry)
        if isinstance(record, StillRunning):
            timely.append(StillRunning(replace(record.run, ended=min(record.run.ended, now))))
            continue
        lead_s = (record.ended if isinstance(record, Run) else record.time) - now
        if lead_s > CLOCK_TOLERANCE_S and isinstance(record, Run) and not record.imported:
            entry = replace(record, started=record.started - lead_s, ended=now)
            ahead.update(record.hosts[:1])
        elif lead_s > CLOCK_TOLERANCE_S and not isinstance(record, Run):
            entry = replace(record, time=now)
            ahead[getattr(record, "host", "a login node")] += 1
        timely.append(entry)
    return [*timely, *(Fault(now, host, "clock-ahead", count) for host, count in ahead.items())]


def _unique_name() -> str:
    return f"{time.time_ns():020d}-damaged-{os.urandom(8).hex()}"


@functools.lru_cache(maxsize=10_000)
def _log_once(text: str) -> None:
    log.error("%s", text)
