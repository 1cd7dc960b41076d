"""Reads the forms that LSF's listings have in common: entries, fields, tables, groups and sizes."""

from __future__ import annotations

import re
from typing import NamedTuple

from jobcore.units import MIB, unit_bytes

NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
EVERYTHING = "all"


class Size(NamedTuple):
    """A size as LSF prints it. IBM's cuts it to one decimal, so the true one can be up to `margin_mib` more."""

    mib: float
    margin_mib: float


def parse_size(text: str, unit_mib: float) -> Size:
    """Parse a size such as `15.6 G` or `24102M`. `unit_mib` is that of a bare number. Raises ValueError."""
    found = re.fullmatch(rf"({NUMBER}) ?(?:([KMGTPEZ])B?)?", text)
    if found is None:
        raise ValueError(f'"{text}" is no size')
    each_mib = unit_bytes(found[2]) / MIB if found[2] else unit_mib
    return Size(float(found[1]) * each_mib, each_mib / 10)


def entries(shown: str, title: str) -> list[tuple[str, str]]:
    """Return the name and the text of each entry of a long listing, in which each starts with `title: NAME`."""
    return re.findall(rf"^{title}: (\S+)(.*?)(?=^{title}: |\Z)", shown, re.M | re.S)


def field(text: str, name: str) -> str:
    """Return the value that stands after `name:` in an entry, or on the line under a bare `name`. Empty if none."""
    found = re.search(rf"^ *{name} *(?:[:=]|\n)(.*)", text, re.M)
    return found[1].strip() if found else ""


def rows(shown: str, first_column: str) -> list[dict[str, str]]:
    """Return each row of a table by its columns' names. The last column takes the rest of the line.

    Raises ValueError if there is no such table.
    """
    table = re.search(rf"^({first_column} .*)((?s:.*))", shown, re.M)
    if table is None:
        raise ValueError(f"it has no column {first_column}")
    names = table[1].split()
    return [dict(zip(names, line.split(None, len(names) - 1))) for line in table[2].splitlines() if line.strip()]


def parse_groups(shown: str) -> dict[str, list[str]]:
    """Return each group's members, from `bmgroup -r -w` or `bugroup -r -w`. A group of everything has only `all`."""
    groups = {}
    for line in shown.partition("GROUP_NAME")[2].splitlines()[1:]:
        words = line.partition("(")[0].split()  # IBM's LSF puts the group's administrators last, in brackets
        if words:
            groups[words[0]] = [EVERYTHING] if words[1:2] == [EVERYTHING] else words[1:]
    return groups
