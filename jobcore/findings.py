"""The findings that `jobfit doctor` reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional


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
