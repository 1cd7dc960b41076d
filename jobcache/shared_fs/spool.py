"""Batches of records on their way to the collector: from a machine's outbox to the shared spool.

A batch is a header line and one JSON line for each record. The store remembers its name, so one that is shipped twice
counts once. What has been shipped stays in the outbox's `.sent/` for a day, and is sent again if the spool is lost.
The spool holds a random `.epoch`; one that is missing or new means that the spool has been made anew.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Optional, Union

from jobcache.shared_fs import mount_check
from jobcore import bounds, codec
from jobcore.errors import JobfitError
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.records import DecisionRecord, Fault, Forget, NodeState, Pin, Record, Run, StillRunning, Tuned
from jobcore.site.paths import Places

VERSION = 1
_KINDS: dict[str, Any] = {
    "decision": DecisionRecord,
    "run": Run,
    "running": StillRunning,
    "pin": Pin,
    "forget": Forget,
    "fault": Fault,
    "tuned": Tuned,
    "node": NodeState,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
KEPT_S = 86400
_LOOK_S = 60  # between looks at the spool, with nothing to ship
_JOINED_BYTES = 1 << 20
_HEADER = re.compile(rb'\{"jobfit_spool": (\d+), "records": (\d+)\}\n')


class Encoded(NamedTuple):
    """A run with its JSON, which the store keeps as it came."""

    run: Run
    body: str


Entry = Union[Record, Encoded]


class NewerFormat(JobfitError):
    """A file that a later jobfit has written. It is left as it is."""

    def __init__(self, path: Path, version: int, supported: int) -> None:
        super().__init__(f"{path}: format {version} is newer than this jobfit reads ({supported}); upgrade jobfit here")


class Batch(NamedTuple):
    """A batch as it was read. A line that is unreadable or out of bounds harms no other."""

    entries: list[tuple[Entry, bytes]]  # each with its line
    bad: list[tuple[bytes, str]]  # lines, each with its fault
    missing: int  # lines that the header counts, and that are not there


def write_batch(directory: Path, records: Iterable[Record]) -> Path:
    """Write the records as one batch under a new name, which sorts by time, and return its path."""
    lines = [f'["{_NAMES[type(record)]}",{codec.dumps(record)}]'.encode() for record in records]
    path = make_directory(directory) / f"{time.time_ns():020d}-{os.urandom(6).hex()}.jsonl"
    write_lines(path, lines)
    return path


def name_at(moment: float) -> str:
    """Return the text with which the name of a batch written at this time starts."""
    return f"{int(moment * 1e9):020d}"


def write_lines(path: Path, lines: Sequence[bytes]) -> None:
    """Write a batch of records that are encoded already."""
    header = json.dumps({"jobfit_spool": VERSION, "records": len(lines)}).encode()
    write_atomic(path, b"\n".join([header, *lines, b""]))


def read_batch(path: Path) -> list[Record]:
    """Return the records of a batch. Raises ValueError if any line is damaged."""
    batch = parse_batch(path.read_bytes(), path)
    if batch.bad or batch.missing:
        raise ValueError(batch.bad[0][1] if batch.bad else f"its header is out by {batch.missing} records")
    return [record_of(entry) for entry, _ in batch.entries]


def record_of(entry: Entry) -> Record:
    return entry.run if isinstance(entry, Encoded) else entry


def parse_batch(data: bytes, path: Path) -> Batch:
    """Parse a batch. Raises ValueError if it has no header, and NewerFormat, whose message names `path`."""
    try:
        first, *lines = data.splitlines()
        header = json.loads(first)
        if header["jobfit_spool"] > VERSION:
            raise NewerFormat(path, header["jobfit_spool"], VERSION)
        batch = Batch([], [], header["records"] - len(lines))
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a batch: {error!r}") from None
    for line in lines:
        try:
            entry = _entry(line.decode())
            bounds.check(record_of(entry))
            batch.entries.append((entry, line))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            batch.bad.append((line, str(error)[:200]))
    return batch


def _entry(line: str) -> Entry:
    kind, data = json.loads(line)
    record: Record = codec.decode(_KINDS[kind], data)
    whole = line.startswith('["run",{') and line.endswith("}]") and line.isascii()
    if whole and isinstance(record, Run) and not record.imported:
        return Encoded(record, line[len('["run",') : -1])
    return record


def ship(outbox: Path, places: Places) -> None:
    """Move the outbox's batches to the spool, and resend the last day's if the spool is new. This may block."""
    sent = outbox / ".sent"
    waiting, mark = finished_files(outbox), sent / ".epoch"
    last_epoch, looked = _read_mark(mark)
    due = last_epoch is not None and abs(time.time() - looked) > _LOOK_S
    if not waiting and not due:
        return
    with places.as_account():
        epoch = _epoch(places)
    if epoch != last_epoch or due:
        expiry = time.time() - KEPT_S
        for path in finished_files(make_directory(sent)):
            with contextlib.suppress(FileNotFoundError):
                if epoch != last_epoch:
                    _send(path, places)
                elif path.name < name_at(expiry) and path.stat().st_ctime < expiry:
                    path.unlink()
        write_atomic(mark, epoch, sync=False)
    for path in _joined(waiting):
        with contextlib.suppress(FileNotFoundError):  # another process has shipped it, or the spool has just gone
            _send(path, places)
            path.rename(sent / path.name)


def _read_mark(path: Path) -> tuple[Optional[bytes], float]:
    try:
        return path.read_bytes(), path.stat().st_mtime
    except FileNotFoundError:
        return None, 0.0


def _send(path: Path, places: Places) -> None:
    data = path.read_bytes()
    with places.as_account():
        write_atomic(places.spool / path.name, data)


def _epoch(places: Places) -> bytes:
    path = places.spool / ".epoch"
    try:
        return path.read_bytes()
    except FileNotFoundError:
        mount_check.require(places)
        make_directory(places.spool)
        write_atomic(path, os.urandom(8).hex().encode())
        return path.read_bytes()


def _joined(paths: list[Path]) -> Iterator[Path]:
    """Join waiting batches into few files, since a shared filesystem pays for each file, and yield their paths."""
    if len(paths) < 2:
        yield from paths
        return
    group: list[tuple[Path, bytes]] = []
    version, size = b"", 0
    for path in paths:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            continue
        header = _HEADER.match(data)
        if not header or not data.endswith(b"\n") or data.count(b"\n") != int(header[2]) + 1:
            yield path  # for the collector to set aside
            continue
        if group and (header[1] != version or size + len(data) > _JOINED_BYTES):
            yield from _join(group, version)
            group, size = [], 0
        group.append((path, data[header.end() :]))
        version, size = header[1], size + len(data)
    yield from _join(group, version)


def _join(group: list[tuple[Path, bytes]], version: bytes) -> list[Path]:
    """Replace a group of batches by one, and return the paths that then hold their records.

    A crash in here leaves records in two batches. Runs and decisions have ids, and still count once.
    """
    paths, body = [path for path, _ in group], b"".join(lines for _, lines in group)
    if len(paths) < 2:
        return paths
    joined = paths[0].with_name(f"{paths[0].name[:20]}-{hashlib.blake2b(body, digest_size=6).hexdigest()}.jsonl")
    header = json.dumps({"jobfit_spool": int(version), "records": body.count(b"\n")})
    try:
        write_atomic(joined, f"{header}\n".encode() + body)
    except OSError:  # the local disk is full
        return paths
    for path in paths:
        path.unlink(missing_ok=True)
    return [joined]
