"""Opens the store for reading, on a disk that is full or read-only too, and puts SQLite's errors into words."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from jobcache.store import schema
from jobcore.errors import JobfitError

# Python gives SQLite's error codes only from 3.11 on. These texts are fixed in SQLite, one for each code.
_BUSY = ("is locked", "locking protocol")
_OF_THE_DISK = ("disk is full", "disk I/O error", "readonly database", "unable to open")


class Busy(JobfitError):
    """Another process holds the store, which is no sign of damage."""

    def __init__(self, store: Path) -> None:
        super().__init__(f"{store} is busy, since another process holds it; try again")


class Unwritable(JobfitError):
    """The store's disk refuses, which is no sign of damage to the store."""


def explained(store: Path, error: sqlite3.Error) -> JobfitError:
    """Return the error with the remedy that fits its cause."""
    if any(text in str(error) for text in _BUSY):
        return Busy(store)
    if any(text in str(error) for text in _OF_THE_DISK):
        return Unwritable(f"{store}: {error}. Runs wait in the spool meanwhile. See if its disk is full or read-only")
    return JobfitError(
        f"{store}: {error}. Runs wait in the spool meanwhile. `jobfit restore` a backup. With none, move this "
        "file away: each user's latest jobs are then taken from the snapshot"
    )


def for_reading(store: Path) -> sqlite3.Connection:
    """Open the store beside a collector that may be writing. Raises JobfitError."""
    if not store.exists():
        raise JobfitError(f"{store} is not there; `jobfit restore` a backup, or run `jobfit doctor`")
    try:
        try:
            return _checked(sqlite3.connect(f"{store.as_uri()}?mode=rw", uri=True), store)
        except sqlite3.Error as error:
            if not isinstance(explained(store, error), Unwritable):
                raise
        return _checked(_without_writing(store), store)
    except sqlite3.Error as error:
        raise explained(store, error) from None


def _checked(db: sqlite3.Connection, store: Path) -> sqlite3.Connection:
    try:
        if schema.version_of(db, store) == 0:
            raise sqlite3.DatabaseError("it is empty")
    except BaseException:
        db.close()
        raise
    return db


def _without_writing(store: Path) -> sqlite3.Connection:
    """Open a store for which SQLite cannot make the index of the write-ahead log, as even a reader must."""
    log = Path(f"{store.resolve()}-wal")
    if log.exists() and log.stat().st_size:
        return sqlite3.connect(f"{store.as_uri()}?mode=ro&readonly_shm=1", uri=True)
    return _Unlocked(store)


class _Unlocked(sqlite3.Connection):
    """Reads a store that has no log. It takes no lock, so on closing it makes sure that nobody wrote meanwhile."""

    def __init__(self, store: Path) -> None:
        self._store, self._written_ns = store, store.stat().st_mtime_ns
        super().__init__(f"{store.as_uri()}?immutable=1", uri=True)

    def close(self) -> None:
        super().close()
        if self._store.stat().st_mtime_ns != self._written_ns:
            raise Busy(self._store)
