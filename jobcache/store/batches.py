"""Takes the spool's batches into the store, so that no record, batch or user keeps out the rest."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from jobcache.shared_fs import spool
from jobcache.store.database import Store
from jobcore.files import make_directory
from jobcore.records import Fault, Record, Run
from jobcore.site.paths import Places

CLOCK_TOLERANCE_S = 300.0
_REFUSALS = (ArithmeticError, ValueError, sqlite3.IntegrityError)  # of a record that is within its bounds
log = logging.getLogger(__name__)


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
    now, timely = time.time(), []
    ahead: collections.Counter[str] = collections.Counter()
    for entry in entries:
        record = spool.record_of(entry)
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
