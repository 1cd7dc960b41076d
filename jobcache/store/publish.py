"""Writes what has changed in the store to the snapshot, whose format `jobcache.shared_fs.snapshot` describes."""

from __future__ import annotations

import logging
import math
import os
import random
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from jobcache.shared_fs import snapshot
from jobcache.shared_fs.snapshot import (
    KEPT_PAGES,
    TRAIL,
    VERSION,
    Manifest,
    Obstacles,
    read_faults,
    read_killed_runs,
    read_manifest,
    take_repairs,
)
from jobcache.store.database import Store
from jobcore import codec
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.records import Fault

_MIN_COMPACTION_BYTES = 1 << 20
log = logging.getLogger(__name__)


def publish(store: Store, snapshot: Path, page_bytes: float = math.inf) -> int:
    """Publish what has changed. Spend about `page_bytes` at most on pages that are not full, and return how many."""
    manifest = read_manifest(snapshot)
    if manifest is None:
        store.touch_all_pages(KEPT_PAGES)
        if (snapshot / "manifest.json").exists():
            _note_damage(store, snapshot / "manifest.json", "damaged-snapshot")
    for kind, uid, page in take_repairs(snapshot):
        store.touch_page(kind, uid, page)
        _note_damage(store, snapshot / "users" / str(uid) / f"{kind}-{page:09d}", "damaged-page")
    changed, swapping, unprotected = store.relearn(), store.swapping(), store.unprotected()
    if manifest is None:
        publish_learned(snapshot, store.everything_learned(), None, swapping, unprotected)
    elif changed or (swapping, unprotected) != (manifest.swapping, manifest.unprotected):
        fresh = publish_learned(snapshot, store.newly_learned(), manifest, swapping, unprotected)
        if _needs_compaction(manifest):
            _announce(
                snapshot, replace(fresh, segments=(_write_segment(snapshot, store.everything_learned()),)), sweep=True
            )
    stale, left, spent = store.stale_pages(), [], 0
    random.shuffle(stale)  # so that no user always comes last
    for kind, uid, page in stale:
        full = store.is_full(kind, uid, page)
        if not full and spent >= page_bytes:
            left.append((kind, uid, page))
            continue
        size = _write_page(store, snapshot, kind, uid, page)
        if not full:
            spent += size
    if (killed_runs := store.killed_runs()) != read_killed_runs(snapshot):
        write_atomic(snapshot / "casualties.json", codec.dumps(tuple(killed_runs)).encode())
    if (faults := store.faults()) != read_faults(snapshot):
        write_atomic(snapshot / "faults.json", codec.dumps(tuple(faults)).encode())
    store.mark_published(left)
    return spent


def _note_damage(store: Store, path: Path, kind: str) -> None:
    log.error("%s is damaged, and is published again", path)
    store.add([(f"{time.time_ns():020d}-{kind}", [Fault.here(kind)])])


def _write_page(store: Store, snapshot: Path, kind: str, uid: int, page: int) -> int:
    directory = snapshot / "users" / str(uid)
    data = b"" if store.is_full(kind, uid, page + KEPT_PAGES) else "\n".join(store.page(kind, uid, page)).encode()
    if data:
        write_atomic(make_directory(directory) / f"{kind}-{page:09d}", data, sync=False)
    else:
        (directory / f"{kind}-{page:09d}").unlink(missing_ok=True)
    if page >= KEPT_PAGES:
        (directory / f"{kind}-{page - KEPT_PAGES:09d}").unlink(missing_ok=True)
    return len(data)


def _needs_compaction(manifest: Manifest) -> bool:
    base, *changes = [size for _, size in manifest.segments] or [0]
    return len(changes) >= snapshot.MAX_SEGMENTS or sum(changes) > max(base, _MIN_COMPACTION_BYTES)


def publish_learned(
    snapshot: Path,
    entries: Iterable[tuple[int, str, Optional[str]]],
    after: Optional[Manifest],
    swapping: tuple[tuple[str, str], ...] = (),
    unprotected: Obstacles = (),
) -> Manifest:
    """Add a segment to the manifest `after`, or with no manifest replace all segments by this one."""
    name, size = _write_segment(snapshot, entries)
    segments, trail = (after.segments, after.trail) if after else ((), ())
    manifest = Manifest(VERSION, (*segments, (name, size)), swapping, (*trail, name)[-TRAIL:], unprotected)
    _announce(snapshot, manifest, sweep=after is None)
    return manifest


def _write_segment(snapshot: Path, entries: Iterable[tuple[int, str, Optional[str]]]) -> tuple[str, int]:
    path, checksum = make_directory(snapshot / "learned") / os.urandom(4).hex(), 0

    def lines() -> Iterator[bytes]:
        nonlocal checksum
        for uid, signature, body in entries:
            line = f"{uid}\t{signature}\t{body or ''}\n".encode()
            checksum = zlib.crc32(line, checksum)
            yield line

    write_atomic(path, lines())
    path = path.rename(path.with_name(f"{path.name}-{checksum:08x}"))
    return path.name, path.stat().st_size


def _announce(snapshot: Path, manifest: Manifest, *, sweep: bool) -> None:
    write_atomic(snapshot / "manifest.json", codec.dumps(manifest).encode())
    if not sweep:
        return
    needed = {*dict(manifest.segments), *manifest.trail[1:]}
    for path in finished_files(snapshot / "learned"):
        if path.name not in needed:
            path.unlink(missing_ok=True)
