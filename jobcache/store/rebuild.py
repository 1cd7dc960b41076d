"""Notices a store that is empty although it has published before, and refills it from what it published."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from jobcache.learning.r_predict import Knowledge
from jobcache.shared_fs import snapshot
from jobcache.store.database import Store
from jobcore import bounds, codec
from jobcore.files import make_directory
from jobcore.records import Fault, Pin, Record
from jobcore.site.paths import Places

log = logging.getLogger(__name__)


def if_lost(places: Places, store: Store) -> None:
    """The snapshot has each user's latest jobs and the pins. It is kept under damaged/, and published anew."""
    if not store.is_new():
        return
    manifest = snapshot.read_manifest(places.snapshot)
    if snapshot.users(places.snapshot) or (manifest and any(size for _, size in manifest.segments)):
        lost = Fault(time.time(), os.uname().nodename, "lost-store")
        sound = (record for record in _records(places.snapshot, lost) if not bounds.fault_of(record))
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


def _records(published: Path, lost: Fault) -> Iterator[Record]:
    yield lost  # and no earlier fault, since those of the last day are sent again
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
