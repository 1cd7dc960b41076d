"""What `doctor` says of the store and the steward's ledgers."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator

from jobcache.shared_fs import ledger, mount_check, snapshot
from jobcache.store import collector, opening
from jobcore.errors import JobfitError
from jobcore.files import finished_files
from jobcore.findings import Finding, note, ok, problem
from jobcore.site.paths import Places

_READ_WHOLE_BYTES = 256 << 20  # of a larger store, only the header and the schema are read
_LATEST_LEDGERS = 2000


def check_store(places: Places) -> Iterator[Finding]:
    """Check the disk of the state directory, and on the collector's machine the store, once there is one."""
    if kind := mount_check.network_filesystem_of(places.private):
        yield problem(
            f"{places.private} is on {kind}, where SQLite's write-ahead log is not safe",
            "Set directories.state in site.yaml to a directory on each machine's own disk",
        )
    if not collector.collects_here(places) or not (places.store.exists() or snapshot.users(places.snapshot)):
        return
    try:
        with contextlib.closing(collector.open_beside(places)) as db:
            db.execute("SELECT count(*) FROM sqlite_master")
            whole = places.store.stat().st_size <= _READ_WHOLE_BYTES
            if whole and (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
    except opening.Busy as busy:
        yield note(str(busy))
    except (sqlite3.Error, JobfitError):
        yield problem(
            f"the store {places.store} is empty, gone or damaged",
            "Run: jobfit restore BACKUP. With none, move it away, and the collector rebuilds it from the snapshot",
        )
    else:
        yield ok("the store is whole" if whole else "the store opens")


def check_ledgers(places: Places) -> Iterator[Finding]:
    with contextlib.suppress(FileNotFoundError):  # one has expired meanwhile
        for path in sorted(finished_files(places.ledgers), key=lambda path: -path.stat().st_mtime)[:_LATEST_LEDGERS]:
            try:
                ledger.read(places, path.name)
            except (ValueError, JobfitError) as error:
                yield problem(str(error), f"Once those jobs have ended, run: rm {path}")
