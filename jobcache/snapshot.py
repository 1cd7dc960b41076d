"""What the collector publishes on the shared filesystem. Every file appears whole, by rename.

    manifest.json           the segments, oldest first, and the server types that can swap
    learned/NAME            a line for each signature: uid, signature, and Knowledge as JSON or nothing, tab-separated
    users/UID/KIND-PAGE     a user's recent runs or decisions, a line for each
    faults.json             the count of faults by host and kind
    casualties.json         the latest runs that were killed for memory

The first segment holds everything and each later one what changed, so a finished run costs a few hundred bytes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, TypeVar

from jobcache import codec
from jobcache.files import finished_files, make_directory, write_atomic
from jobcache.ledger import Amendment
from jobcache.records import Casualty, DecisionRecord, Fault, Run
from jobcache.spool import NewerFormat
from jobcache.store import Store

T = TypeVar("T")
VERSION = 1
KEPT_PAGES = 100
MAX_SEGMENTS = 1000
_MIN_COMPACTION_BYTES = 1 << 20


@dataclass(frozen=True)
class Manifest:
    jobfit_snapshot: int
    segments: tuple[tuple[str, int], ...]  # name and size
    swapping: tuple[tuple[str, str], ...] = ()  # see Store.swapping


@dataclass(frozen=True)
class Story:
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


def publish(store: Store, snapshot: Path) -> None:
    manifest = read_manifest(snapshot)
    if manifest is None:
        store.touch_all_pages(KEPT_PAGES)
    changed, swapping = store.relearn(), store.swapping()
    if manifest is None or (changed and _needs_compaction(manifest)):
        publish_learned(snapshot, store.everything_learned(), None, swapping)
    elif changed or swapping != manifest.swapping:
        publish_learned(snapshot, store.newly_learned(), manifest, swapping)
    for kind, uid, page in store.stale_pages():
        directory = make_directory(snapshot / "users" / str(uid))
        write_atomic(directory / f"{kind}-{page:09d}", "\n".join(store.page(kind, uid, page)).encode())
        if page >= KEPT_PAGES:
            (directory / f"{kind}-{page - KEPT_PAGES:09d}").unlink(missing_ok=True)
    if (faults := store.faults()) != read_faults(snapshot):
        write_atomic(snapshot / "faults.json", codec.dumps(tuple(faults)).encode())
    if (casualties := store.casualties()) != read_casualties(snapshot):
        write_atomic(snapshot / "casualties.json", codec.dumps(tuple(casualties)).encode())
    store.mark_published()


def _needs_compaction(manifest: Manifest) -> bool:
    base, *changes = [size for _, size in manifest.segments] or [0]
    return len(changes) >= MAX_SEGMENTS or sum(changes) > max(base, _MIN_COMPACTION_BYTES)


def publish_learned(
    snapshot: Path,
    entries: Iterable[tuple[int, str, Optional[str]]],
    after: Optional[Manifest],
    swapping: tuple[tuple[str, str], ...] = (),
) -> None:
    """Add a segment to a manifest, or with none, replace all segments by this one."""
    path = make_directory(snapshot / "learned") / os.urandom(8).hex()
    write_atomic(path, (f"{uid}\t{signature}\t{body or ''}\n".encode() for uid, signature, body in entries))
    segments = (*(after.segments if after else ()), (path.name, path.stat().st_size))
    write_atomic(snapshot / "manifest.json", codec.dumps(Manifest(VERSION, segments, swapping)).encode())
    if after is None:
        for old in finished_files(path.parent):
            if old != path:
                old.unlink()


def read_segment(snapshot: Path, name: str) -> Iterator[tuple[int, str, str]]:
    with open(snapshot / "learned" / name, encoding="ascii") as file:
        for line in file:
            uid, signature, body = line.rstrip("\n").split("\t")
            yield int(uid), signature, body


def read_faults(snapshot: Path) -> list[Fault]:
    return _read_list(snapshot / "faults.json", Fault)


def read_casualties(snapshot: Path) -> list[Casualty]:
    return _read_list(snapshot / "casualties.json", Casualty)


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


def parse_story(line: bytes) -> Story:
    run, decision = json.loads(line)
    return Story(run and codec.decode(Run, run), decision and codec.decode(DecisionRecord, decision))


def stories(
    snapshot: Path, uid: int, kind: str, mentioning: str = "", most_pages: Optional[int] = None
) -> Iterator[Story]:
    """A user's recent runs or decisions, newest first. Lines that lack `mentioning` are not even parsed."""
    needle = json.dumps(mentioning)[1:-1].encode()
    for path in pages(snapshot, uid, kind)[:most_pages]:
        yield from (parse_story(line) for line in reversed(path.read_bytes().splitlines()) if needle in line)
