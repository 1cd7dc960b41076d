"""Writes CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Optional

from jobcache.errors import InputError
from jobcache.masking import one_line


def cell(value: object) -> object:
    """Format a value, with a ' before any text that a spreadsheet would run as a formula.

    That includes text after a semicolon, since some spreadsheets split cells there.
    """
    if isinstance(value, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", one_line(value))
    return f"{value:.6f}" if isinstance(value, float) else value


def is_stdout(path: Optional[Path]) -> bool:
    return str(path) == "-"


def check(path: Path, inputs: Iterable[Optional[Path]], *, prints_json: bool) -> None:
    """Raise InputError if the CSV cannot go to `path`, or would overwrite an input. Call it before the work."""
    if is_stdout(path):
        if prints_json:
            raise InputError("only one of --csv and --json can go to standard output; give --csv a file")
    elif path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{path}: it cannot be written; choose another file")
    elif path.exists() and any(each and each.exists() and each.samefile(path) for each in inputs):
        raise InputError(f"{path}: that is an input, and would be lost; name another file")


def write(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write the rows to `path`, or to standard output if that is `-`."""
    cells = (map(cell, row) for row in rows)
    if is_stdout(path):
        csv.writer(sys.stdout).writerows(cells)
        return
    with open(path, "w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(cells)
