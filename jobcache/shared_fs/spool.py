"""Batches of records on their way to the collector.

A batch is a header line and one JSON line for each record. It is written to a local outbox first, and
`shipping` takes it from there. The store remembers its name, so shipping one twice counts it once.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Union

from jobcache import codec
from jobcache.errors import JobfitError
from jobcache.files import make_directory, write_atomic
from jobcache.records import DecisionRecord, Fault, Forget, NodeState, Pin, Record, Run, Tuned
from jobcache.shared_fs.shipping import ship as ship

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
    def __init__(self, path: Path, version: int, known: int) -> None:
        super().__init__(f"{path}: format {version} is newer than this jobfit reads ({known}); upgrade jobfit here")


def write_batch(directory: Path, records: Iterable[Record]) -> Path:
    lines = [f'["{_NAMES[type(record)]}",{codec.dumps(record)}]\n' for record in records]
    header = json.dumps({"jobfit_spool": VERSION, "records": len(lines)})
    path = make_directory(directory) / f"{time.time_ns():020d}-{os.urandom(6).hex()}.jsonl"
    write_atomic(path, f"{header}\n{''.join(lines)}".encode())
    return path


def read_batch(path: Path) -> list[Record]:
    """Raises ValueError for a damaged batch."""
    return [entry.run if isinstance(entry, Encoded) else entry for entry in read_entries(path)]


def read_entries(path: Path) -> list[Entry]:
    try:
        first, *lines = path.read_bytes().splitlines()
        header = json.loads(first)
        if header["jobfit_spool"] > VERSION:
            raise NewerFormat(path, header["jobfit_spool"], VERSION)
        if header["records"] != len(lines):
            raise ValueError(f"{len(lines)} of {header['records']} records")
        return [_entry(line.decode()) for line in lines]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a batch: {error!r}") from None


def _entry(line: str) -> Entry:
    kind, data = json.loads(line)
    record: Record = codec.decode(_KINDS[kind], data)
    whole = line.startswith('["run",{') and line.endswith("}]")
    return (
        Encoded(record, line[len('["run",') : -1])
        if whole and isinstance(record, Run) and not record.imported
        else record
    )
