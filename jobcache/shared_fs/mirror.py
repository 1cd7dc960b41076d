"""A machine's own copy of what is learned, so that no decision waits for the shared filesystem."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Optional

from jobcache.learning.r_predict import GROUPS_UID, Knowledge
from jobcache.shared_fs import snapshot, spool
from jobcore import codec
from jobcore.files import make_directory
from jobcore.records import Fault, Reports, TypeReport
from jobcore.site.paths import Places

_SCHEMA = """
CREATE TABLE IF NOT EXISTS learned (uid INTEGER, signature TEXT, body TEXT, PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS segments (position INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE IF NOT EXISTS swapping (server_type TEXT PRIMARY KEY, lack TEXT);
CREATE TABLE IF NOT EXISTS unprotected (server_type TEXT PRIMARY KEY, no_lending TEXT, no_credit TEXT);
"""
# Before Python 3.11 only its message tells an error of SQLite's from another.
_IS_NO_DAMAGE = re.compile("locked|is full|readonly|unable to open")
log = logging.getLogger(__name__)


class Mirror:
    """One thread's connection to the mirror. A damaged file is thrown away and filled again from the snapshot."""

    def __init__(self, places: Places) -> None:
        self._path = places.private / "mirror.db"
        self._places, self._snapshot = places, places.snapshot
        self._db: Optional[sqlite3.Connection] = None
        self._inode: Optional[int] = None
        self._size = 0
        self._parse = functools.lru_cache(4096)(lambda body: codec.loads(Knowledge, body))

    def lookup(self, uid: int, signature: str) -> Optional[Knowledge]:
        query = "SELECT body FROM learned WHERE uid = ? AND signature = ?"
        with self._discarding_damage():
            row = self._connection().execute(query, (uid, signature)).fetchone()
            return self._parse(row[0]) if row else None

    def reports(self) -> Reports:
        """Return what the nodes report, for each server type on which a sidecar has been heard from."""
        query = (
            "SELECT server_type, nullif(lack, ''), no_lending, no_credit"
            " FROM swapping LEFT JOIN unprotected USING (server_type)"
        )
        with self._discarding_damage():
            return tuple(map(TypeReport._make, self._connection().execute(query)))

    def users(self) -> list[int]:
        """Return the uids of the users of whom anything is known."""
        with self._discarding_damage():
            rows = self._connection().execute("SELECT DISTINCT uid FROM learned WHERE uid != ?", (GROUPS_UID,))
            return [uid for (uid,) in rows]

    def of_user(self, uid: int, prefix: str = "", limit: int = -1, after: str = "") -> list[Knowledge]:
        """Return what is known of the user's signatures that start with `prefix` and follow `after`, in order."""
        query = (
            "SELECT body FROM learned WHERE uid = ? AND signature >= ? AND signature < ? AND signature > ?"
            " ORDER BY signature LIMIT ?"
        )
        with self._discarding_damage():
            rows = self._connection().execute(query, (uid, prefix, prefix + "~", after, limit))
            return [codec.loads(Knowledge, body) for (body,) in rows]

    def refresh(self) -> None:
        """Take in the segments that are new. This blocks while the shared filesystem hangs."""
        manifest = snapshot.read_manifest(self._snapshot)
        if manifest is None:
            return
        try:
            with contextlib.suppress(sqlite3.DatabaseError), self._discarding_damage():
                self._apply(manifest)
                return
            self._apply(manifest)  # to a new file, if the last was damaged
        except snapshot.DamagedSegment as error:
            self._give_up_on(error.path)
            raise

    def _give_up_on(self, segment: Path) -> None:
        """Set a damaged segment aside, and remove the manifest so that the collector publishes everything again."""
        with contextlib.suppress(FileNotFoundError):
            segment.rename(make_directory(self._places.damaged) / segment.name)
        with contextlib.suppress(FileNotFoundError):
            (self._snapshot / "manifest.json").unlink()
            spool.write_batch(self._places.outbox, [Fault.here("damaged-snapshot")])

    def version(self) -> str:
        """Return a text that changes whenever the mirror's contents do."""
        with self._discarding_damage():
            return "".join(self._segments(self._connection())[-1:])

    def _apply(self, manifest: snapshot.Manifest) -> None:
        """Bring the mirror up to the manifest.

        The table `segments` names the latest change that was taken in. That name outlasts the joining of segments.
        """
        db, names = self._connection(), [name for name, _ in manifest.segments]
        latest = (manifest.trail or names)[-1:]
        if self._segments(db)[-1:] == list(latest):
            return
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("DELETE FROM swapping")
            db.executemany("INSERT INTO swapping VALUES (?, ?)", manifest.swapping)
            db.execute("DELETE FROM unprotected")
            db.executemany("INSERT INTO unprotected VALUES (?, ?, ?)", manifest.unprotected)
            have = self.version()
            path = next((list(path) for path in (manifest.trail, names) if have in path), None)
            if path is None:
                db.execute("DELETE FROM learned")
                entries = (entry for name in names[:1] for entry in snapshot.read_segment(self._snapshot, name))
                db.executemany("INSERT OR REPLACE INTO learned VALUES (?, ?, ?)", (e for e in entries if e[2]))
            for name in path[path.index(have) + 1 :] if path else names[1:]:
                for uid, signature, body in snapshot.read_segment(self._snapshot, name):
                    db.execute("DELETE FROM learned WHERE uid = ? AND signature = ?", (uid, signature))
                    if body:
                        db.execute("INSERT INTO learned VALUES (?, ?, ?)", (uid, signature, body))
            db.execute("DELETE FROM segments")
            db.executemany("INSERT INTO segments VALUES (?, ?)", enumerate(latest))
        if path is None:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @staticmethod
    def _segments(db: sqlite3.Connection) -> list[str]:
        return [name for (name,) in db.execute("SELECT name FROM segments ORDER BY position")]

    def _connection(self) -> sqlite3.Connection:
        inode, size = _inode_and_size(self._path)
        if self._db is not None and inode != self._inode:
            self.close()
        if self._db is not None and size < self._size:  # SQLite would go on with what it has cached
            self._discard("it has been cut short")
        if self._db is None:
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            self._inode = _inode_and_size(self._path)[0]
            db = sqlite3.connect(self._path, isolation_level=None)
            db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
            self._db, size = db, _inode_and_size(self._path)[1]
        self._size = size
        return self._db

    @contextlib.contextmanager
    def _discarding_damage(self) -> Iterator[None]:
        try:
            yield
        except snapshot.DamagedSegment:
            raise
        except (sqlite3.DatabaseError, ValueError) as error:
            if not _IS_NO_DAMAGE.search(str(error)):
                self._discard(str(error))
            self.close()
            raise

    def _discard(self, why: str) -> None:
        if _inode_and_size(self._path)[0] == self._inode:  # or else another thread has replaced it already
            log.warning("%s is damaged (%s), and is filled again from the snapshot", self._path, why)
            for suffix in ("-wal", "-shm", ""):
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._path}{suffix}")
            with contextlib.suppress(OSError):
                spool.write_batch(self._places.outbox, [Fault.here("broken-snapshot")])
        self.close()

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


def _inode_and_size(path: Path) -> tuple[Optional[int], int]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None, 0
    return status.st_ino, status.st_size
