"""Writes CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jobcore.masking import one_line
from jobfit.output import files


def cell(value: object) -> object:
    """Format a value, with a ' before any text that a spreadsheet would run as a formula.

    That includes text after a semicolon, since some spreadsheets split cells there.
    """
    if isinstance(value, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", one_line(value))
    return f"{value:.6f}" if isinstance(value, float) else value


def encode(rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """Yield each row as a line of CSV."""
    for row in rows:
        text = io.StringIO()
        csv.writer(text).writerow(map(cell, row))
        yield text.getvalue().encode("utf-8", "replace")


def write(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write the rows to `path`, or to standard output if that is `-`."""
    files.write(path, encode(rows))
