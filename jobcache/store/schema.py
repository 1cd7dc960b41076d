"""The store's tables, how a store is opened for reading, and SQLite's errors in words.

A new store is made by the same steps that bring an old one up to date.
"""

from __future__ import annotations

import sqlite3
from pathlib import Path

from jobcache.shared_fs.spool import NewerFormat
from jobcore.errors import JobfitError

# `jobcache.accounting.tally` describes the columns. A group's runs lie together by their ends, so a report adds up a
# period without sorting. A report may also make these tables for itself.
TALLY_TABLES = (
    """TABLE tally_groups (
    id INTEGER PRIMARY KEY, uid INTEGER, signature TEXT, label TEXT, project TEXT, queue TEXT, scheduler TEXT,
    server_type TEXT, reason TEXT, reason_text TEXT, licences TEXT, traits TEXT,
    UNIQUE (uid, signature, label, project, queue, scheduler, server_type, reason, reason_text, licences, traits))""",
    """TABLE tallies (
    group_id INTEGER, ended REAL, serial INTEGER, period INTEGER,
    jobs, wall_hours, cpu_hours, gib_hours, asked_cpu_hours, asked_gib_hours, memory_jobs, asked_gibh, granted_gibh,
    demand_gibh, hot_gibh, sampled_gibh, saved_gibh, above_gibh, shadow_gibh, held_s, shared_s, credited_s, elapsed_s,
    stalled_s, measured_cpu_hours, used_cpu_hours, gpu_hours, measured_gpu_hours, used_gpu_hours,
    measured_licence_hours, idle_licence_hours, waits, wait_s,
    host, whole_nodes, hours, cpus, reserved_mib, kept_cpus, kept_mib, gpus, asked_cpus, asked_mib, asked_gpus,
    asked_hours, used_cpus, used_mib, used_gpus, shadow_hours, shadow_cpus, shadow_mib,
    job_id, started, last_mib, need_mib, ran_s, asked_mib_s, gpu_util_pct, gpu_mem_mib, overrun, listing,
    PRIMARY KEY (group_id, ended, serial, period)) WITHOUT ROWID""",
)
_STEPS = (
    """
CREATE TABLE batches (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE parts (run TEXT, part TEXT, body TEXT NOT NULL, PRIMARY KEY (run, part));
CREATE TABLE runs (
    id TEXT PRIMARY KEY, uid INTEGER NOT NULL, serial INTEGER NOT NULL, signature TEXT, server_type TEXT NOT NULL,
    decision TEXT, ended REAL NOT NULL, anchors INTEGER NOT NULL, evidence INTEGER NOT NULL, body TEXT NOT NULL);
CREATE UNIQUE INDEX runs_of_user ON runs (uid, serial);
CREATE INDEX runs_of_signature ON runs (uid, signature, server_type, ended);
CREATE INDEX evidence_of_signature ON runs (uid, signature, server_type, ended) WHERE evidence;
CREATE INDEX runs_of_decision ON runs (decision);
CREATE TABLE decisions (id TEXT PRIMARY KEY, uid INTEGER NOT NULL, serial INTEGER NOT NULL, body TEXT NOT NULL);
CREATE UNIQUE INDEX decisions_of_user ON decisions (uid, serial);
CREATE TABLE signatures (
    uid INTEGER, signature TEXT, label TEXT NOT NULL DEFAULT '', pinned_mib INTEGER,
    pinned_at REAL NOT NULL DEFAULT 0, forgotten_at REAL NOT NULL DEFAULT 0, knowledge TEXT,
    PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE tunings (
    uid INTEGER, signature TEXT, server_type TEXT, time REAL NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (uid, signature, server_type)) WITHOUT ROWID;
CREATE TABLE nodes (host TEXT PRIMARY KEY, server_type TEXT NOT NULL, time REAL NOT NULL, lack TEXT);
CREATE TABLE faults (host TEXT, kind TEXT, count INTEGER NOT NULL, last REAL NOT NULL, PRIMARY KEY (host, kind));
-- Changed since the last snapshot. Kept here so that a crash between storing and publishing loses nothing.
CREATE TABLE stale_signatures (uid INTEGER, signature TEXT, PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE stale_pages (kind TEXT, uid INTEGER, page INTEGER, PRIMARY KEY (kind, uid, page)) WITHOUT ROWID;
""",
    """
-- The run's predict.Sample, which is much quicker to read than its body. NULL in rows of format 1.
ALTER TABLE runs ADD COLUMN sample TEXT;
-- Imported runs have serials below 0, and are on no page.
CREATE INDEX measured_runs ON runs (uid, ended) WHERE serial >= 0;
CREATE TABLE casualties (run TEXT PRIMARY KEY, ended REAL NOT NULL, body TEXT NOT NULL) WITHOUT ROWID;
""",
    """
-- `parts` now holds one sum for each host of a run, and this table the parts that have gone into those.
CREATE TABLE seen_parts (run TEXT, part TEXT, PRIMARY KEY (run, part)) WITHOUT ROWID;
INSERT INTO seen_parts SELECT run, part FROM parts;
-- By the collector's clock, so that no node's own decides whether another has fallen silent.
ALTER TABLE nodes ADD COLUMN heard REAL NOT NULL DEFAULT 0;
UPDATE nodes SET time = min(time, strftime('%s', 'now') + 0), heard = min(time, strftime('%s', 'now') + 0);
-- Has a row until the collector has made sure that the store is new, and has not just been lost.
CREATE TABLE unused (flag INTEGER);
INSERT INTO unused SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM batches) AND NOT EXISTS (SELECT 1 FROM runs);
-- What is learned of a family or a pool is in `signatures`, under r_predict.GROUPS_UID.
ALTER TABLE runs ADD COLUMN family TEXT;
ALTER TABLE runs ADD COLUMN pool TEXT;
CREATE INDEX runs_of_family ON runs (family, server_type, ended) WHERE family IS NOT NULL;
CREATE INDEX runs_of_pool ON runs (pool, server_type, uid, ended) WHERE pool IS NOT NULL;
""",
    """
ALTER TABLE nodes ADD COLUMN swap_tier TEXT;
""",
    """
ALTER TABLE nodes ADD COLUMN no_lending TEXT;
ALTER TABLE nodes ADD COLUMN no_credit TEXT;
-- The samples of long jobs that have not ended, each under the id that its run will have.
CREATE TABLE running (
    id TEXT PRIMARY KEY, uid INTEGER NOT NULL, signature TEXT NOT NULL, server_type TEXT NOT NULL,
    ended REAL NOT NULL, sample TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX running_of_signature ON running (uid, signature, server_type, ended);
-- Estimates now have the mean use of CPUs, and each user a prior.
INSERT OR IGNORE INTO stale_signatures SELECT uid, signature FROM signatures WHERE knowledge IS NOT NULL;
""",
    f"""
CREATE {TALLY_TABLES[0]};
CREATE {TALLY_TABLES[1]};
-- The collector works these off beside its other work, so that an upgrade does not hold it up.
CREATE TABLE untallied (uid INTEGER, serial INTEGER, PRIMARY KEY (uid, serial)) WITHOUT ROWID;
INSERT INTO untallied SELECT uid, serial FROM runs WHERE serial >= 0;
""",
)
VERSION = len(_STEPS)
# Python gives SQLite's error codes only from 3.11 on. These texts are fixed in SQLite, one for each code.
_BUSY = ("is locked", "locking protocol")
_OF_THE_DISK = ("disk is full", "disk I/O error", "readonly database", "unable to open")


def version_of(db: sqlite3.Connection, path: Path) -> int:
    """Return the store's format, which is 0 for an empty file. Raises NewerFormat."""
    version = int(db.execute("PRAGMA user_version").fetchone()[0])
    if version > VERSION:
        raise NewerFormat(path, version, VERSION)
    return version


def upgrade(db: sqlite3.Connection, path: Path) -> None:
    """Bring the store to the present format, in one transaction."""
    version = version_of(db, path)
    db.execute("PRAGMA journal_mode = WAL")
    if version < VERSION:
        db.executescript(f"BEGIN; {''.join(_STEPS[version:])} PRAGMA user_version = {VERSION}; COMMIT;")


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
        if version_of(db, store) == 0:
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
