"""The checks that `doctor` makes of the keys, the store, the nodes' reports and the ledgers. They change nothing."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator

from jobcache.shared_fs import key_rotation, keys, ledger, mount_check, snapshot
from jobcache.shared_fs.keys import KEY_BYTES, Ring, fingerprint
from jobcache.store import collector, schema
from jobcore.errors import JobfitError
from jobcore.files import finished_files
from jobcore.findings import Finding, note, ok, problem
from jobcore.site.paths import Places

_NAMED_HOSTS = 10
_READ_WHOLE_BYTES = 256 << 20  # of a larger store, only the header and the schema are read
_LATEST_LEDGERS = 2000


def check_keys(places: Places) -> Iterator[Finding]:
    """Check the keys in the shared directory, and this machine's copies against them."""
    path, copy = places.shared / "key", places.private / "key"
    try:
        mount_check.require(places)
        key = path.read_bytes()
    except mount_check.Away as away:
        yield problem(away.cause, away.remedy)
        return
    except FileNotFoundError:
        if not mount_check.stands_alone(places):
            missing = keys.NoKey(places)
            yield problem(missing.cause, missing.remedy)
        return
    except OSError as error:
        yield problem(f"{path}: {error.strerror}", "Make it a file of the jobfit account, with mode 600")
        return
    if len(key) != KEY_BYTES:
        state = f"is damaged: {len(key)} bytes, not {KEY_BYTES}" if key else "is empty"
        yield problem(f"the site key {path} {state}", f"Copy {copy} of any machine over it, or run: jobfit restore")
        return
    refresh = "A running service mends that within seconds: start it, or see its log"
    if copy.exists() and keys.local_key(places) is None:
        yield problem(f"this machine's copy of the site key, {copy}, is empty or damaged", refresh)
    elif keys.local_key(places) not in (None, key):
        yield problem(
            f"this machine's copy of the site key, {copy}, differs from {path}",
            f"If that was replaced by mistake, put the old one back, since what was learned is under it. {refresh}",
        )
    else:
        yield ok(f"the site key is {fingerprint(key)}")
    ring = keys.shared_ring(places)
    if ring is None and (places.shared / keys.RING).exists():
        yield problem(f"{places.shared / keys.RING} is empty or damaged", "Start the collector, which writes it anew")
    elif ring:
        yield from _check_ring(places, ring)


def _check_ring(places: Places, ring: Ring) -> Iterator[Finding]:
    held = keys.tag_keys(places)
    if held and bytes.fromhex(ring.sealing) not in held:
        yield problem("this machine lacks the key that seals new tags", "Start its services, or see their logs")
    if hosts := key_rotation.hosts_of(key_rotation.lacking(places, ring)):
        more = f" and {len(hosts) - _NAMED_HOSTS} more" if len(hosts) > _NAMED_HOSTS else ""
        yield note(
            f"a new key for tags waits until it has reached {', '.join(hosts[:_NAMED_HOSTS])}{more}",
            "Start jobfit's services there; or if those machines are gone, run: jobfit rotate-key --forget-absent",
        )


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
    except schema.Busy as busy:
        yield note(str(busy))
    except (sqlite3.Error, JobfitError):
        yield problem(
            f"the store {places.store} is empty, gone or damaged",
            "Run: jobfit restore BACKUP. With none, move it away, and the collector rebuilds it from the snapshot",
        )
    else:
        yield ok("the store is whole" if whole else "the store opens")


def check_reports(places: Places) -> Iterator[Finding]:
    """Name for each server type a node that keeps its jobs from being lowered."""
    manifest, remedy = snapshot.read_manifest(places.snapshot), "On that node, run: jobfit doctor"
    for server_type, no_lending, no_credit in manifest.unprotected if manifest else ():
        if no_lending:
            yield problem(f"no job is lowered on server type {server_type}, because of {no_lending}", remedy)
        if no_credit:
            yield problem(
                f"no job with a time limit is lowered on server type {server_type}, because of {no_credit}", remedy
            )


def check_ledgers(places: Places) -> Iterator[Finding]:
    with contextlib.suppress(FileNotFoundError):  # one has expired meanwhile
        for path in sorted(finished_files(places.ledgers), key=lambda path: -path.stat().st_mtime)[:_LATEST_LEDGERS]:
            try:
                ledger.read(places, path.name)
            except (ValueError, JobfitError) as error:
                yield problem(str(error), f"Once those jobs have ended, run: rm {path}")
