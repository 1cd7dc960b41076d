"""Bounds the work of reading one job's script, so that no job holds up the submit service."""

from __future__ import annotations

MAX_WORDS = 10_000  # more than an ordinary script of 16 KiB takes, unless its variables multiply them
CHARS_A_WORD, SCANNED_A_WORD = 32, 512  # characters that count as a word, in text that is masked or only searched


class TooCostly(Exception):
    """The script takes more work to read than one job may have."""


class Effort:
    """Counts the work in words, so that a script gets the same verdict on every machine."""

    def __init__(self, words: int = MAX_WORDS) -> None:
        self.limit, self.spent = words, 0

    def spend(self, words: int) -> None:
        """Count work that is about to be done. Raises TooCostly."""
        self.spent += words
        if self.spent > self.limit:
            raise TooCostly
