"""Reads the entries, tables and limits that LSF's commands print."""

from __future__ import annotations

import re
from typing import Optional


def entries(shown: str, title: str) -> list[tuple[str, str]]:
    """Return the name and the text of each entry of `bqueues -l` or `bapp -l`, which starts with `title: NAME`."""
    return re.findall(rf"^{title}: (\S+)(.*?)(?=^{title}: |\Z)", shown, re.M | re.S)


def rows(shown: str, first_column: str) -> list[dict[str, str]]:
    """Return each row of a table by its columns' names. The last column takes the rest of the line.

    Raises ValueError if there is no such table.
    """
    table = re.search(rf"^({first_column} .*)((?s:.*))", shown, re.M)
    if table is None:
        raise ValueError(f"it has no column {first_column}")
    names = table[1].split()
    return [dict(zip(names, line.split(None, len(names) - 1))) for line in table[2].splitlines() if line.strip()]


def shown_limit(text: str, name: str) -> Optional[tuple[float, str]]:
    """Return the amount and unit of the named limit. bjobs prints a line of names over a line of values."""
    for names, values in re.findall(r"^ {0,99}([A-Z]{1,20}LIMIT(?: +[A-Z]{1,20}LIMIT)*) *\n(.*)", text, re.M):
        amounts = re.findall(r"(\d+(?:\.\d+)?) *(min|[KMGT]B?\b)?(?: of \S+)?", values)
        if name in names.split() and len(amounts) == len(names.split()):
            amount, unit = amounts[names.split().index(name)]
            return float(amount), unit or "K"
    return None
