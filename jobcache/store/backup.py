"""A backup is one SQLite file: the store, the site key of its signatures, and the keys of the tags in the queue."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import sqlite3
import time
from pathlib import Path
from typing import Optional

from jobcache.shared_fs import key_rotation, keys, mount_check
from jobcache.shared_fs.keys import KEY_BYTES, Ring, fingerprint
from jobcache.store import collector, schema
from jobcore import codec
from jobcore.errors import InputError, JobfitError
from jobcore.files import make_directory, write_atomic
from jobcore.site.paths import Places


def back_up(places: Places, target: Path, retention_s: Optional[float] = None) -> int:
    """Copy the store beside a running collector, and return the number of runs.

    The copy takes the target's place only once it is known to be whole, and to have all that an earlier backup has.
    """
    with contextlib.suppress(OSError):  # this machine's copies of the keys cannot be brought up to date on a full disk
        keys.shared_key(places)
    with places.as_account():
        key = (places.shared / "key").read_bytes()
        ring = key_rotation.known_ring(places) or Ring.of(key)
    real = Path(os.path.realpath(target))
    temporary = real.with_name(f".{real.name}.{os.urandom(4).hex()}")
    os.close(os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    try:
        with contextlib.closing(sqlite3.connect(temporary.as_uri(), uri=True)) as copy:
            with contextlib.closing(collector.open_beside(places)) as store:
                store.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
            _require_whole(copy)
            with copy:
                copy.execute("CREATE TABLE site_key (key BLOB NOT NULL)")
                copy.execute("INSERT INTO site_key VALUES (?)", (key,))
                copy.execute("CREATE TABLE tag_keys (ring TEXT NOT NULL)")
                copy.execute("INSERT INTO tag_keys VALUES (?)", (codec.dumps(ring),))
            runs = int(copy.execute("SELECT count(*) FROM runs").fetchone()[0])
            if lacking := _runs_only_in(real, copy, time.time() - retention_s if retention_s else -math.inf):
                raise JobfitError(
                    f"{target} has {lacking:,} runs that {places.store} lacks, so it is left as it was; "
                    "`jobfit restore` it if the store was lost, or else name another file"
                )
        temporary.replace(real)
    except sqlite3.Error as error:
        raise JobfitError(
            f"no backup was made ({error}), and {target} is left as it was; check the room there, "
            f"or if {places.store} is damaged, `jobfit restore` the last backup"
        ) from None
    finally:
        for suffix in ("", "-journal", "-wal", "-shm"):
            Path(f"{temporary}{suffix}").unlink(missing_ok=True)
    return runs


def _require_whole(db: sqlite3.Connection) -> None:
    """Raise sqlite3.DatabaseError if a page is damaged. SQLite's own check does not look inside a record."""
    if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(" ".join(verdict.split()))
    try:
        for (body,) in db.execute("SELECT body FROM runs UNION ALL SELECT body FROM decisions"):
            json.loads(body)
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("a record is damaged") from None


def _runs_only_in(earlier: Path, copy: sqlite3.Connection, kept_since: float) -> int:
    """Count the runs of an earlier backup that the copy lacks, and that `retention` would not have dropped."""
    query = "SELECT count(*) FROM earlier.runs WHERE ended >= ? AND id NOT IN (SELECT id FROM main.runs)"
    if not earlier.exists():
        return 0
    try:
        copy.execute("ATTACH ? AS earlier", (f"{earlier.as_uri()}?immutable=1",))
        return int(copy.execute(query, (kept_since,)).fetchone()[0])
    except sqlite3.DatabaseError:  # it is no backup that could be restored
        return 0


def restore(places: Places, source: Path) -> tuple[int, Optional[Path]]:
    """Put a backup in the store's place. Return its number of runs, and where the former store was moved to."""
    runs, key, ring = _examine(source)
    fresh, aside = places.store.with_suffix(".restoring"), places.store.with_suffix(f".{int(time.time())}.old")
    with open(source, "rb") as backup, places.as_account(), collector.sole_collector(places):
        shared_key = places.shared / "key"
        present = shared_key.read_bytes() if shared_key.exists() else b""
        if len(present) == KEY_BYTES and present != key:
            raise JobfitError(f"{source} has another key than {shared_key}; if it is this site's, move that key away")
        if not shared_key.exists() and not places.shared.is_dir():
            mount_check.require(places)
        with open(os.open(fresh, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600), "wb") as copy:
            shutil.copyfileobj(backup, copy)
        with contextlib.closing(sqlite3.connect(fresh)) as db:
            db.execute("DROP TABLE site_key")
            db.execute("DROP TABLE IF EXISTS tag_keys")
        make_directory(places.shared)
        known = key_rotation.known_ring(places)  # the site's own is never older than a backup's
        if newest := (known if known and known.site == fingerprint(key) else ring):
            key_rotation.write_ring(places, newest)
        write_atomic(shared_key, key)
        collector.claim(places, take_over=True)
        had_one = places.store.exists()
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{places.store}{suffix}", f"{aside}{suffix}")
        fresh.rename(places.store)
        shutil.rmtree(places.snapshot, ignore_errors=True)
        (places.spool / ".epoch").unlink(missing_ok=True)  # so every machine sends its last day again
    return runs, aside if had_one else None


def _examine(source: Path) -> tuple[int, bytes, Optional[Ring]]:
    """Check a backup, and return its number of runs, its site key and its ring, which old backups lack."""
    source.stat()
    try:
        with contextlib.closing(sqlite3.connect(f"{source.absolute().as_uri()}?immutable=1", uri=True)) as db:
            schema.version_of(db, source)
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            runs, key = db.execute("SELECT count(*), (SELECT key FROM site_key) FROM runs").fetchone()
            if not isinstance(key, bytes) or len(key) != KEY_BYTES:
                raise ValueError("its site key is damaged")
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'tag_keys'").fetchone():
                return runs, key, None
            (ring,) = db.execute("SELECT (SELECT ring FROM tag_keys)").fetchone()
            return runs, key, codec.loads(Ring, ring or "")
    except (sqlite3.Error, ValueError) as error:
        raise InputError(f"{source}: not a whole backup ({error}); give a file that `jobfit backup` wrote") from None
