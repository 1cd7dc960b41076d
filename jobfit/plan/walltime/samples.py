"""Reads run times and memory timelines from files."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Optional

from jobcache.learning.walltime.memory_time import Timeline
from jobcache.learning.walltime.planning import Duration
from jobcore.errors import InputError
from jobfit.logs.tables.lines import Lines, open_lines
from jobfit.logs.tables.table import Header, Names, Table, find_header
from jobfit.logs.tables.values import CellFormat

MAX_ROWS = 1_000_000
_LONGEST_S = 1e12
_TIME_UNITS = "s sec minutes min hours h days"
_TIMES = {"seconds": f"seconds runtime makespan elapsed walltime duration time {_TIME_UNITS}"}
_MEMORY = {
    "seconds": f"t time seconds elapsed {_TIME_UNITS}",
    "mib": "used memory mem demand rss kib kb mib mb gib gb",
    "run": "run job",
}
Rows = Iterator[tuple[int, dict[str, str]]]


def _rows(lines: Lines, names: Names, plain: Sequence[str]) -> tuple[Rows, CellFormat, dict[str, Optional[str]]]:
    """Return the rows of a table or of bare lines of the `plain` columns, their notation, and the header's units."""
    header = find_header(lines, names)
    units = {key: column.unit for key, column in header.columns.items()} if header else {}
    has_columns = header and header.columns.keys() >= set(plain) and (len(header.titles) > 1 or len(plain) > 1)
    if header and has_columns and not _heads_bare_rows(header, lines, plain):
        table = Table(lines, header)
        return _checked(lines, iter(table)), table.notation, units
    if header and "run" in header.columns:
        raise InputError(f"{lines.path}:{header.line}: the header needs run, t_s and used_mib")
    sample = [cell for _, line in lines.head for cell in _cells(line.replace('"', "").strip(), len(plain))]
    separator = ";" if len(plain) > 1 and ";" in lines.head[-1][1] else ","
    rows = _bare_rows(lines, header.line if header else 0, plain)
    return _checked(lines, rows), CellFormat.of(sample, separator), units


def _heads_bare_rows(header: Header, lines: Lines, plain: Sequence[str]) -> bool:
    """Return whether the header names just the `plain` columns, above rows that do not have its separator."""
    is_plain = [header.columns[key].position for key in plain] == list(range(len(header.titles)))
    return is_plain and not any(header.separator.strip() in line for number, line in lines.head if number > header.line)


def _bare_rows(lines: Lines, after: int, keys: Sequence[str]) -> Iterator[tuple[int, object]]:
    """Yield the number of each line past `after`, with its cells by key or else what is wrong with it."""
    wrong = f"it needs {len(keys)} cells, or a header above it that names the columns"
    for number, line in lines:
        text = line.replace('"', "").strip().rstrip(",;\t")
        if number > after and text and not text.startswith(("#", "sep=")):
            cells = _cells(text, len(keys))
            yield number, dict(zip(keys, cells)) if len(cells) == len(keys) else wrong


def _cells(text: str, count: int) -> list[str]:
    """Split a line into cells. In a line with a semicolon or a tab, a comma is part of a number."""
    if count == 1:
        return [text]
    return re.split(r"\s*[;\t]\s*" if ";" in text or "\t" in text else r"\s*,\s*|\s+", text)


def _checked(lines: Lines, rows: Iterator[tuple[int, object]]) -> Rows:
    for count, (number, row) in enumerate(rows):
        if count >= MAX_ROWS:
            raise InputError(f"{lines.path}: more than {MAX_ROWS:,} rows; give the latest ones")
        if not isinstance(row, dict):
            raise InputError(f"{lines.path}:{number}: {row}")
        yield number, row


def read_samples(path: Path) -> list[Duration]:
    """Read a run time from each line. A + after the time marks a run that was stopped then."""
    with open_lines(path) as lines:
        (rows, notation, units), runs = _rows(lines, _TIMES, ["seconds"]), []
        for number, row in rows:
            try:
                seconds = notation.seconds(row["seconds"].removesuffix("+"), units.get("seconds"))
                if seconds > _LONGEST_S:
                    raise ValueError(f'"{row["seconds"]}" is too long')
            except ValueError as error:
                raise InputError(f"{path}:{number}: {error}; give one run time in seconds on each line") from None
            runs.append(Duration(seconds, row["seconds"].endswith("+")))
    if not any(run.seconds for run in runs):
        raise InputError(f"{path}: no run time above 0; give one in seconds on each line")
    return runs


def read_timelines(path: Path) -> list[tuple[float, Timeline]]:
    """Read rows of seconds and MiB, and return each run's length and timeline."""
    runs: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    with open_lines(path) as lines:
        rows, notation, units = _rows(lines, _MEMORY, ["seconds", "mib"])
        for number, row in rows:
            try:
                point = (
                    notation.seconds(row["seconds"], units.get("seconds")),
                    notation.mib(row["mib"], units.get("mib") or "mib"),
                )
            except ValueError as error:
                raise InputError(f"{path}:{number}: {error}; give seconds and MiB on each line") from None
            runs[row.get("run", "")].append(point)
    timelines = [(max(points)[0], sorted(points)) for points in runs.values() if max(points)[0] > 0]
    if not timelines:
        raise InputError(f"{path}: no memory after time 0; give seconds and MiB on each line")
    return list(timelines)
