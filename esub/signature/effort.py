"""Bounds the work of reading one job's script, so that no job holds up the submit service."""

from __future__ import annotations

from collections.abc import Callable
from typing import Optional

MAX_WORDS = 10_000  # more than an ordinary script of 16 KiB takes, unless its variables multiply them
_STRETCH = 200  # words between two reports of progress


class TooCostly(Exception):
    """The script takes more work to read than one job may have."""


class Effort:
    """Counts the work in words, so that a script gets the same verdict on every machine."""

    def __init__(self, words: int = MAX_WORDS, on_progress: Optional[Callable[[], None]] = None) -> None:
        self.limit, self.spent = words, 0
        self._on_progress, self._reported = on_progress, 0

    def spend(self, words: int) -> None:
        """Call it before the work. Raises TooCostly."""
        self.spent += words
        if self.spent > self.limit:
            raise TooCostly
        if self._on_progress and self.spent > self._reported + _STRETCH:
            self._reported = self.spent
            self._on_progress()
