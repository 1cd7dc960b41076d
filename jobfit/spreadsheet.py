"""CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jobcache.errors import InputError
from jobfit import views


def cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, and one that splits on ; would find such starts within."""
    if isinstance(value, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", views.printable(value).replace("\n", " "))
    return f"{value:.6f}" if isinstance(value, float) else value


def check(path: Path) -> None:
    """Before the work."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{path}: it cannot be written; choose another file")


def write(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with open(path, "w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)
