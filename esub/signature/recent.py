"""Remembers the latest identities. A Slurm job is identified for cli_filter and again for slurmctld."""

from __future__ import annotations

from typing import Optional

from esub.request import Work
from esub.signature.effort import Effort
from esub.signature.identify import COSTLY, HEAP_VARIABLES, MAX_PARSED_CHARS, Identity, ReadFile, identify

_MOST = 512


class RecentIdentities:
    """`identify`, but it reads a job's text again only if that, or a file that it names, has changed."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[Identity, dict[str, Optional[str]]]] = {}

    def identify(self, work: Work, read_file: ReadFile, effort: Optional[Effort] = None) -> Identity:
        heaps = [entry for entry in work.environment if entry[0] in HEAP_VARIABLES]
        key = (work.text, work.arguments, work.cwd, work.name, work.container, *heaps)
        if (known := self._known.get(key)) and all(read_file(path) == text for path, text in known[1].items()):
            return known[0]
        files: dict[str, Optional[str]] = {}
        identity = identify(work, lambda path: files.setdefault(path, read_file(path)), effort)
        texts = [work.text, *work.arguments, work.cwd, work.name, work.container, *files.values()]
        size = sum(map(len, filter(None, texts))) + sum([len(value) for _, value in heaps])
        if size <= MAX_PARSED_CHARS and identity.unlearnable != COSTLY:
            if len(self._known) >= _MOST:
                del self._known[next(iter(self._known))]
            self._known[key] = identity, files
        return identity
