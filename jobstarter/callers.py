"""Checks a starter's request to register a process, and opens the tag that comes with it."""

from __future__ import annotations

import itertools
from typing import Optional

from jobcache.shared_fs import keys
from jobcore import tag
from jobcore.service.server import Client
from jobcore.service.wire import Message
from jobcore.site.paths import Places
from jobcore.tag import Tag
from jobstarter.kernel import procfs

REFUSAL = {"status": "error", "error": "a process may register only itself, its child or its ancestor"}


def named_pid(client: Client, message: Message) -> int:
    """Return the sidecar's id for the process that a request names. The caller may be in its job's PID namespace."""
    pid = int(message["pid"]) if message.get("pid", "").isdecimal() else 0
    depth = len(procfs.namespace_pids(client.pid))
    if depth <= 1:
        return pid
    ancestors = ((outer, procfs.namespace_pids(outer)) for outer in procfs.lineage(client.pid))
    return next((outer for outer, pids in ancestors if len(pids) == depth and pids[-1] == pid), 0)


def may_register(client: Client, pid: int) -> bool:
    """Return whether `pid` is the caller itself, its child or its ancestor, and belongs to the same user."""
    related = pid in procfs.lineage(client.pid) or client.pid in itertools.islice(procfs.lineage(pid), 2)
    return related and procfs.real_uid(pid) == client.uid


class TagOpener:
    """Opens tags with this machine's own copies of the keys, so that it never waits for the shared filesystem."""

    def __init__(self, places: Places) -> None:
        self._places, self._keys = places, keys.tag_keys(places)

    def reload(self) -> None:
        """Read this machine's keys again."""
        self._keys = keys.tag_keys(self._places)

    def open(self, environment: Message, uid: int) -> Optional[Tag]:
        """Return the tag in the environment, or None if there is none that is valid for this user."""
        text = environment.get(tag.VARIABLE)
        if not text:
            return None
        if opened := Tag.open_with_any(text, self._keys, uid):
            return opened
        self.reload()  # another service on this machine may have fetched a new key
        return Tag.open_with_any(text, self._keys, uid)
