"""Batches of records on their way to the collector.

A batch is a header line and one JSON line for each record. It is written to a local outbox first, and
`shipping` takes it from there. The store remembers its name, so shipping one twice counts it once.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Union

from jobcache.shared_fs.shipping import ship as ship
from jobcore import bounds, codec
from jobcore.errors import JobfitError
from jobcore.files import make_directory, write_atomic
from jobcore.records import DecisionRecord, Fault, Forget, NodeState, Pin, Record, Run, Tuned

VERSION = 1
_KINDS: dict[str, Any] = {
    "decision": DecisionRecord,
    "run": Run,
    "pin": Pin,
    "forget": Forget,
    "fault": Fault,
    "tuned": Tuned,
    "node": NodeState,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class Encoded(NamedTuple):
    """A run with its JSON, which the store keeps as it came."""

    run: Run
    body: str


Entry = Union[Record, Encoded]


class NewerFormat(JobfitError):
    """A file that a later jobfit has written. It is left as it is."""

    def __init__(self, path: Path, version: int, known: int) -> None:
        super().__init__(f"{path}: format {version} is newer than this jobfit reads ({known}); upgrade jobfit here")


class Batch(NamedTuple):
    """A batch as it was read. A line that is unreadable or out of bounds harms no other."""

    entries: list[tuple[Entry, bytes]]  # each with its line
    bad: list[tuple[bytes, str]]  # lines, each with its fault
    missing: int  # lines that the header counts, and that are not there


def write_batch(directory: Path, records: Iterable[Record]) -> Path:
    """Under a new name, which sorts by time."""
    lines = [f'["{_NAMES[type(record)]}",{codec.dumps(record)}]'.encode() for record in records]
    path = make_directory(directory) / f"{time.time_ns():020d}-{os.urandom(6).hex()}.jsonl"
    write_lines(path, lines)
    return path


def write_lines(path: Path, lines: Sequence[bytes]) -> None:
    """Write a batch of records that are encoded already."""
    header = json.dumps({"jobfit_spool": VERSION, "records": len(lines)}).encode()
    write_atomic(path, b"\n".join([header, *lines, b""]))


def read_batch(path: Path) -> list[Record]:
    """Raises ValueError for a batch that is damaged in any line."""
    return [record_of(entry) for entry in read_entries(path)]


def read_entries(path: Path) -> list[Entry]:
    """As `read_batch`, with the JSON of each run."""
    batch = parse_batch(path.read_bytes(), path)
    if batch.bad or batch.missing:
        raise ValueError(batch.bad[0][1] if batch.bad else f"its header is out by {batch.missing} records")
    return [entry for entry, _ in batch.entries]


def record_of(entry: Entry) -> Record:
    return entry.run if isinstance(entry, Encoded) else entry


def parse_batch(data: bytes, path: Path) -> Batch:
    """Raises ValueError if it has no header, and NewerFormat. `path` is for the message."""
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
    return (
        Encoded(record, line[len('["run",') : -1])
        if whole and isinstance(record, Run) and not record.imported
        else record
    )
