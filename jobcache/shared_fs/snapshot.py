"""What the collector publishes on the shared filesystem. Every file appears whole, by rename.

    manifest.json           the segments, oldest first, and the server types that can swap
    learned/NAME            a line for each signature: uid, signature, and Knowledge as JSON or nothing, tab-separated
    users/UID/KIND-PAGE     a user's recent runs or decisions, a line for each
    faults.json             the count of faults by host and kind
    casualties.json         the latest runs that were killed for memory, or ran out of a planned walltime

The first segment holds everything and each later one what changed, so a finished run costs a few hundred bytes.
A segment's name ends in its CRC-32.
"""

from __future__ import annotations

import json
import math
import os
import random
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Optional, TypeVar

from jobcache import codec
from jobcache.files import finished_files, make_directory, write_atomic
from jobcache.records import DecisionRecord, Fault, KilledRun, Run
from jobcache.shared_fs.ledger import Amendment
from jobcache.shared_fs.spool import NewerFormat
from jobcache.store import Store

T = TypeVar("T")
VERSION = 1
KEPT_PAGES = 100
MAX_SEGMENTS = 1000
TRAIL = 100
_CACHED_S = 120  # for which NFS may not show a new file
_MIN_COMPACTION_BYTES = 1 << 20


@dataclass(frozen=True)
class Manifest:
    jobfit_snapshot: int
    segments: tuple[tuple[str, int], ...]  # name and size
    swapping: tuple[tuple[str, str], ...] = ()  # see Store.swapping
    trail: tuple[str, ...] = ()  # the latest changes, by which a copy keeps up when the segments have been joined


@dataclass(frozen=True)
class JobHistory:
    """All that is known of one job."""

    run: Optional[Run] = None
    decision: Optional[DecisionRecord] = None
    amendments: tuple[Amendment, ...] = ()  # of a job that has not finished; a run has them among its actions


def read_manifest(snapshot: Path) -> Optional[Manifest]:
    """None where there is none or it is damaged: the collector then publishes everything again."""
    path = snapshot / "manifest.json"
    try:
        data = json.loads(path.read_bytes())
        if data["jobfit_snapshot"] > VERSION:
            raise NewerFormat(path, data["jobfit_snapshot"], VERSION)
        return codec.decode(Manifest, data)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def publish(store: Store, snapshot: Path, page_bytes: float = math.inf) -> int:
    """Spends about `page_bytes` at most on pages that are not full, and returns what it did spend on them."""
    manifest = read_manifest(snapshot)
    if manifest is None:
        store.touch_all_pages(KEPT_PAGES)
    changed, swapping = store.relearn(), store.swapping()
    if manifest is None:
        publish_learned(snapshot, store.everything_learned(), None, swapping)
    elif changed or swapping != manifest.swapping:
        fresh = publish_learned(snapshot, store.newly_learned(), manifest, swapping)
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
        else:
            spent += _write_page(store, snapshot, kind, uid, page) * (not full)
    if (faults := store.faults()) != read_faults(snapshot):
        write_atomic(snapshot / "faults.json", codec.dumps(tuple(faults)).encode())
    if (casualties := store.casualties()) != read_casualties(snapshot):
        write_atomic(snapshot / "casualties.json", codec.dumps(tuple(casualties)).encode())
    store.mark_published(left)
    return spent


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
    return len(changes) >= MAX_SEGMENTS or sum(changes) > max(base, _MIN_COMPACTION_BYTES)


def publish_learned(
    snapshot: Path,
    entries: Iterable[tuple[int, str, Optional[str]]],
    after: Optional[Manifest],
    swapping: tuple[tuple[str, str], ...] = (),
) -> Manifest:
    """Add a segment to a manifest, or with none, replace all segments by this one."""
    name, size = _write_segment(snapshot, entries)
    segments, trail = (after.segments, after.trail) if after else ((), ())
    manifest = Manifest(VERSION, (*segments, (name, size)), swapping, (*trail, name)[-TRAIL:])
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
    needed = {*dict(manifest.segments), *manifest.trail[1:]}
    for path in finished_files(snapshot / "learned") if sweep else ():
        if path.name not in needed:
            path.unlink(missing_ok=True)


class DamagedSegment(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or missing")
        self.path = path


def read_segment(snapshot: Path, name: str) -> Iterator[tuple[int, str, str]]:
    """May raise DamagedSegment after its last entry."""
    path, checksum = snapshot / "learned" / name, 0
    try:
        with open(path, "rb") as file:
            for line in file:
                checksum = zlib.crc32(line, checksum)
                uid, signature, body = line.decode("ascii").rstrip("\n").split("\t")
                yield int(uid), signature, body
    except ValueError:
        raise DamagedSegment(path) from None
    except FileNotFoundError:
        manifest = snapshot / "manifest.json"
        if name in manifest.read_text() and manifest.stat().st_mtime < time.time() - _CACHED_S:
            raise DamagedSegment(path) from None
        raise
    if name.partition("-")[2] not in ("", f"{checksum:08x}"):
        raise DamagedSegment(path)


def read_faults(snapshot: Path) -> list[Fault]:
    return _read_list(snapshot / "faults.json", Fault)


def read_casualties(snapshot: Path) -> list[KilledRun]:
    return _read_list(snapshot / "casualties.json", KilledRun)


def _read_list(path: Path, kind: type[T]) -> list[T]:
    try:
        return [codec.decode(kind, entry) for entry in json.loads(path.read_bytes())]
    except (FileNotFoundError, ValueError):
        return []


def users(snapshot: Path) -> list[int]:
    return sorted(int(path.name) for path in finished_files(snapshot / "users"))


def pages(snapshot: Path, uid: int, kind: str) -> list[Path]:
    """Newest first."""
    return [path for path in reversed(finished_files(snapshot / "users" / str(uid))) if path.name.startswith(kind)]


def parse_story(line: bytes) -> JobHistory:
    """An empty one for a damaged line. The store has the job still."""
    try:
        run, decision = json.loads(line)
        return JobHistory(run and codec.decode(Run, run), decision and codec.decode(DecisionRecord, decision))
    except (ValueError, TypeError):
        return JobHistory()


def stories(
    snapshot: Path, uid: int, kind: str, mentioning: str = "", most_pages: Optional[int] = None
) -> Iterator[JobHistory]:
    """A user's recent runs or decisions, newest first. Lines that lack `mentioning` are not even parsed."""
    needle = json.dumps(mentioning)[1:-1].encode()
    for path in pages(snapshot, uid, kind)[:most_pages]:
        found = (parse_story(line) for line in reversed(path.read_bytes().splitlines()) if needle in line)
        yield from (story for story in found if story.run or story.decision)


# Released names.
Story = JobHistory
