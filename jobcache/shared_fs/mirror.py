"""A machine's own copy of what is learned, so that no decision waits for the shared filesystem."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from pathlib import Path
from typing import Optional

from cachetools import LRUCache

from jobcache import codec
from jobcache.files import make_directory
from jobcache.learning.r_predict import NO_REPORT, Knowledge
from jobcache.records import Fault
from jobcache.shared_fs import snapshot, spool
from jobcache.site.paths import Places

_SCHEMA = """
CREATE TABLE IF NOT EXISTS learned (uid INTEGER, signature TEXT, body TEXT, PRIMARY KEY (uid, signature)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS segments (position INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE IF NOT EXISTS swapping (server_type TEXT PRIMARY KEY, lack TEXT);
"""


class Mirror:
    """One for each thread. The file is only a copy: a damaged one is thrown away and filled again."""

    def __init__(self, places: Places) -> None:
        self._path = places.private / "mirror.db"
        self._places, self._snapshot = places, places.snapshot
        self._db: Optional[sqlite3.Connection] = None
        self._parsed: LRUCache[str, Knowledge] = LRUCache(4096)

    def lookup(self, uid: int, signature: str) -> Optional[Knowledge]:
        query = "SELECT body FROM learned WHERE uid = ? AND signature = ?"
        try:
            row = self._connection().execute(query, (uid, signature)).fetchone()
        except sqlite3.DatabaseError as error:
            self._recover(error)
            raise
        if row is None:
            return None
        knowledge = self._parsed.get(row[0])
        if knowledge is None:
            knowledge = self._parsed[row[0]] = codec.loads(Knowledge, row[0])
        return knowledge

    def swap_lack(self, server_type: str) -> Optional[str]:
        """Why jobs may not go below their demand on this server type, or None if they may."""
        row = self._connection().execute("SELECT lack FROM swapping WHERE server_type = ?", (server_type,)).fetchone()
        return (row[0] or None) if row else NO_REPORT

    def of_user(self, uid: int, prefix: str = "", limit: int = -1) -> list[Knowledge]:
        query = "SELECT body FROM learned WHERE uid = ? AND signature >= ? AND signature < ? LIMIT ?"
        rows = self._connection().execute(query, (uid, prefix, prefix + "~", limit))
        return [codec.loads(Knowledge, body) for (body,) in rows]

    def refresh(self) -> None:
        """Take in the segments that are new. This blocks while the shared filesystem hangs."""
        manifest = snapshot.read_manifest(self._snapshot)
        if manifest is None:
            return
        try:
            self._apply(manifest)
        except sqlite3.DatabaseError as error:
            self._recover(error)
            raise
        except snapshot.DamagedSegment as error:
            self._give_up_on(error.path)
            raise

    def _give_up_on(self, segment: Path) -> None:
        """With no manifest, the collector publishes everything again. Until then this copy stays as it is."""
        with contextlib.suppress(FileNotFoundError):
            segment.rename(make_directory(self._places.damaged) / segment.name)
        with contextlib.suppress(FileNotFoundError):
            (self._snapshot / "manifest.json").unlink()
            spool.write_batch(self._places.outbox, [Fault(time.time(), os.uname().nodename, "damaged-snapshot")])

    def version(self) -> str:
        """Differs whenever what it holds does."""
        return "".join(self._segments(self._connection())[-1:])

    def _apply(self, manifest: snapshot.Manifest) -> None:
        """The table `segments` ends with the latest change that is in, which joining the segments does not rename."""
        db, names = self._connection(), [name for name, _ in manifest.segments]
        latest = (manifest.trail or names)[-1:]
        if self._segments(db)[-1:] == list(latest):
            return
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("DELETE FROM swapping")
            db.executemany("INSERT INTO swapping VALUES (?, ?)", manifest.swapping)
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
        if self._db is not None and _inode(self._path) != self._inode:
            self.close()
        if self._db is None:
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            self._inode: Optional[int] = _inode(self._path)
            db = sqlite3.connect(self._path, isolation_level=None)
            db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
            self._db = db
        return self._db

    def _recover(self, error: sqlite3.DatabaseError) -> None:
        self.close()
        if not isinstance(error, sqlite3.OperationalError):  # that one is a lock or a full disk, not damage
            for suffix in ("", "-wal", "-shm"):
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._path}{suffix}")

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


def _inode(path: Path) -> Optional[int]:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
