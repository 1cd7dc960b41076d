"""Folds the spool into the store and publishes the snapshot. One runs at a time."""

from __future__ import annotations

import contextlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from jobcache import snapshot, spool
from jobcache.errors import JobfitError
from jobcache.files import finished_files, make_directory, write_atomic
from jobcache.places import Places
from jobcache.records import Fault, Record, Run
from jobcache.store import Store

INTERVAL_S = 2.0
_BATCHES_PER_COMMIT = 200
_IMPORT_WAIT_S = 600.0
log = logging.getLogger(__name__)


def collect(places: Places, wait_s: float = 10.0) -> None:
    """One round, for a machine with no collector service. The lock is on the local disk, beside the store."""
    with places.as_account(), _open_store(places, wait_s) as store:
        _round(places, store)


def add_imported(places: Places, runs: Iterable[Run]) -> int:
    """Straight into the store, which must be on this machine. Returns how many were new."""
    with places.as_account(), _open_store(places, _IMPORT_WAIT_S) as store:
        return store.add_imported(runs)


def collects_here(places: Places) -> bool:
    """Whether this machine's store is the cluster's. A second store would take runs away from the first."""
    if places.shared.parent == places.state:
        return True
    with contextlib.suppress(FileNotFoundError):
        return (places.shared / "collector").read_text() == _identity(places)
    return False


def _identity(places: Places) -> str:
    return f"{os.uname().nodename}:{places.store}"


def _claim(places: Places) -> None:
    claim = make_directory(places.shared) / "collector"
    if not claim.exists():
        write_atomic(claim, _identity(places).encode())
    if not collects_here(places):
        raise JobfitError(
            f"the collector is {claim.read_text()}; to move it here, stop it, copy its store and remove {claim}"
        )


def serve(places: Places, stop: threading.Event) -> None:
    with places.as_account():
        _claim(places)
        try:
            with FileLock(make_directory(places.private) / "collector.lock", timeout=0):
                _serve(places, stop)
        except Timeout:
            raise JobfitError(f"another collector is running on {places.state}; stop that one first") from None


def _serve(places: Places, stop: threading.Event) -> None:
    complaint = ""
    while not stop.is_set():
        try:
            collect(places)
            complaint = ""
        except (OSError, JobfitError) as error:
            if str(error) != complaint:
                log.error("%s", error)
            complaint = str(error)
        stop.wait(INTERVAL_S)


@contextlib.contextmanager
def _open_store(places: Places, wait_s: float) -> Iterator[Store]:
    lock = FileLock(make_directory(places.private) / "store.lock", timeout=wait_s)
    try:
        with lock, contextlib.closing(Store(places.store)) as store:
            yield store
    except Timeout:
        raise JobfitError(f"{places.store}: another process has held it for {wait_s:g} s; try again") from None
    except sqlite3.Error as error:
        raise JobfitError(
            f"{places.store}: {error}. Runs wait in the spool meanwhile. Free some disk space or restore a backup; "
            "to start an empty store, move this file away"
        ) from None


def _round(places: Places, store: Store) -> None:
    paths = finished_files(places.spool)
    for start in range(0, len(paths), _BATCHES_PER_COMMIT):
        taken: list[Path] = []
        store.add(_read(places, paths[start : start + _BATCHES_PER_COMMIT], taken))
        for path in taken:
            path.unlink(missing_ok=True)
    snapshot.publish(store, make_directory(places.snapshot))


def _read(places: Places, paths: list[Path], taken: list[Path]) -> Iterator[tuple[str, list[Record]]]:
    for path in paths:
        try:
            records = spool.read_batch(path)
            taken.append(path)
        except (spool.NewerFormat, PermissionError) as error:  # it stays until that is mended
            log.error("%s", error)
            continue
        except ValueError as error:
            aside = make_directory(places.shared / "damaged") / path.name
            path.rename(aside)
            log.error("%s: damaged (%s); set aside as %s", path, error, aside)
            records = [Fault(time.time(), os.uname().nodename, "damaged-batch")]
        yield path.name, records
