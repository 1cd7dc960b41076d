"""The findings that `jobfit doctor` reports, and a helper for the checks that produce them."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from typing import Optional

_PATIENCE_S = 30


@dataclass(frozen=True)
class Finding:
    """The result of one check, and what the admin can do about it."""

    level: str  # ok, note or problem
    text: str
    remedy: Optional[str] = None


def ok(text: str) -> Finding:
    return Finding("ok", text)


def note(text: str, remedy: Optional[str] = None) -> Finding:
    return Finding("note", text, remedy)


def problem(text: str, remedy: str) -> Finding:
    return Finding("problem", text, remedy)


def output_of(*command: str) -> Optional[str]:
    """Run a scheduler's query, and return its stdout followed by its stderr. None if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, check=True, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return None
    return (done.stdout + done.stderr).decode(errors="replace")
