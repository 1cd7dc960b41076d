"""What `jobfit doctor` reports."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from typing import Optional

_PATIENCE_S = 30


@dataclass(frozen=True)
class Finding:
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
    """Both streams of a scheduler's query, or None if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, check=True, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return None
    return (done.stdout + done.stderr).decode(errors="replace")
