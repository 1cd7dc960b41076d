"""Moves batches from a machine's outbox to the shared spool, and sends them again if the spool is lost.

What has been shipped stays in `.sent/` for a day. The spool holds a random `.epoch`; one that is missing or new means
that the spool has been made anew. The store counts a batch once however often it comes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Optional

from jobcache.shared_fs import mount_check
from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.site.paths import Places

KEPT_S = 86400
_LOOK_S = 60  # between looks at the spool, with nothing to ship
_JOINED_BYTES = 1 << 20
_HEADER = re.compile(rb'\{"jobfit_spool": (\d+), "records": (\d+)\}\n')


def ship(outbox: Path, places: Places) -> None:
    """This blocks while the shared filesystem hangs."""
    sent = outbox / ".sent"
    waiting, mark = finished_files(outbox), sent / ".epoch"
    known, looked = _read_mark(mark)
    due = known is not None and abs(time.time() - looked) > _LOOK_S
    if not waiting and not due:
        return
    with places.as_account():
        epoch = _epoch(places)
    if epoch != known or due:
        for path in finished_files(make_directory(sent)):
            with contextlib.suppress(FileNotFoundError):
                if epoch != known:
                    _send(path, places)
                elif (
                    path.name < f"{int((time.time() - KEPT_S) * 1e9):020d}"
                    and path.stat().st_ctime < time.time() - KEPT_S
                ):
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
    """A shared filesystem pays for each file, so batches that wait together go as one."""
    group: list[tuple[Path, bytes]] = []
    version, size = b"", 0
    for path in paths if len(paths) > 1 else ():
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
    yield from _join(group, version) if len(paths) > 1 else paths


def _join(group: list[tuple[Path, bytes]], version: bytes) -> list[Path]:
    """A crash in here leaves records in two batches. Runs and decisions have ids, and still count once."""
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
