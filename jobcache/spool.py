"""Batches of records on their way to the collector.

A batch is a header line and one JSON line for each record. It is written to a local outbox first and shipped
from there under the same name, which the store remembers: shipping one twice counts it once.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jobcache import codec
from jobcache.errors import JobfitError
from jobcache.files import finished_files, make_directory, write_atomic
from jobcache.places import Places
from jobcache.records import DecisionRecord, Fault, Forget, NodeState, Pin, Record, Run, Tuned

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
    try:
        header, *lines = map(json.loads, path.read_bytes().splitlines())
        if header["jobfit_spool"] > VERSION:
            raise NewerFormat(path, header["jobfit_spool"], VERSION)
        if header["records"] != len(lines):
            raise ValueError(f"{len(lines)} of {header['records']} records")
        return [codec.decode(_KINDS[kind], data) for kind, data in lines]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a batch: {error!r}") from None


def ship(outbox: Path, places: Places) -> None:
    """Move what waits in a local outbox to the shared spool. This blocks while the shared filesystem hangs."""
    for path in finished_files(outbox):
        try:
            data = path.read_bytes()
        except FileNotFoundError:  # another process shipped it
            continue
        with places.as_account():
            write_atomic(make_directory(places.spool) / path.name, data)
        path.unlink(missing_ok=True)
