"""The `#JOBFIT` lines of a script. An opt-out that is spelt a little differently must still count."""

from __future__ import annotations

import re

WORDS = ("opt-out", "signature", "rerun")
_LINE = re.compile(r"^#(?:JOBFIT|jobfit)[ \t]+-{0,2}([A-Za-z][\w-]{0,40})(?:[ =]+(\S+))?", re.M)
_OPT_OUT = re.compile(r"opt[-_]?out.*")


def read_directives(script: str) -> dict[str, str]:
    """Each word, known or not, with its value."""
    if "#JOBFIT" not in script and "#jobfit" not in script:
        return {}
    return {_OPT_OUT.sub("opt-out", word.lower()): value for word, value in _LINE.findall(script)}
