"""Tables as schedulers print them and as spreadsheets save them: any separator, and a header that may come late."""

from __future__ import annotations

import collections
import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Optional, Union

from jobcache.tables.lines import Line, Lines
from jobcache.tables.values import UNITS, CellFormat

_SEPARATORS = ("|", "\t", ";", ",")
_TITLE_LINES = 30
_LINES_OF_A_ROW = 20
Names = Mapping[str, str]  # for each column, the names that it goes by: the best first, with spaces between


@dataclass(frozen=True)
class Column:
    """A column's title, its position, and the unit that the title names."""

    title: str
    position: int
    unit: Optional[str] = None  # from its title, as in `peak (MiB)`


@dataclass(frozen=True)
class Header:
    """A table's header row, with the columns that were recognised in it."""

    line: int
    separator: str
    titles: tuple[str, ...]
    columns: Mapping[str, Column]

    @property
    def unused(self) -> list[str]:
        used = {column.position for column in self.columns.values()}
        return [title.strip()[:40] for at, title in enumerate(self.titles) if title.strip() and at not in used]


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line or (separator == "|" and not line.startswith('"')):  # sacct quotes nothing
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]


def _columns(titles: Sequence[str], names: Names) -> dict[str, Column]:
    spelt: dict[str, Column] = {}
    for position, title in enumerate(titles):
        words = re.findall(r"[a-z0-9%]+", title.lower())
        unit = words[-1] if len(words) > 1 and words[-1] in UNITS else None
        spelt.setdefault("".join(words), Column(title.strip(), position))
        if unit:
            spelt.setdefault("".join(words[:-1]), Column(title.strip(), position, unit))
    found = {key: next((spelt[name] for name in text.split() if name in spelt), None) for key, text in names.items()}
    return {key: column for key, column in found.items() if column}


def find_header(lines: Lines, names: Names) -> Optional[Header]:
    """The first of the lines that name the most columns."""
    candidates = (
        Header(number, separator, titles, _columns(titles, names))
        for number, line in lines.head[:_TITLE_LINES]
        for separator in [each for each in _SEPARATORS if each in line] or _SEPARATORS[:1]
        for titles in [tuple(_split(line[:20_000], separator))]
    )
    best = max(candidates, key=lambda header: len(header.columns))
    return best if best.columns else None


class Table:
    """Yields each row's line number with its cells by column, or with what is wrong with it."""

    def __init__(self, lines: Lines, header: Header, *, dates: Optional[str] = None, free: Sequence[str] = ()) -> None:
        """`free` are columns that may hold the separator unquoted. The first that the table has takes any surplus."""
        self._lines, self.header, self.columns = lines, header, header.columns
        self._free = next((self.columns[key].position for key in free if key in self.columns), None)
        rows = (_split(line, header.separator) for number, line in lines.head if number > header.line)
        positions = [column.position for column in self.columns.values()]
        sample = [row[at].strip() for row in rows for at in positions if at < len(row)]
        self.notation = CellFormat.of(sample, header.separator, dates)

    def __iter__(self) -> Iterator[tuple[int, Union[dict[str, str], str]]]:
        header, free = self.header, self._free
        places = [(key, column.position) for key, column in self.columns.items()]
        width, titles = len(header.titles), list(header.titles)
        least = max(at + 1 for at, title in enumerate(titles) if title.strip())
        for number, line in self._rows():
            cells = _split(line, header.separator)
            if cells == titles or not "".join(cells).strip():
                continue
            if len(cells) > width and free is not None and header.separator == "|":
                end = free + 1 + len(cells) - width
                cells[free:end] = ["|".join(cells[free:end])]
            if len(cells) < least or "".join(cells[width:]).strip():
                yield number, f"{len(cells)} cells, where the header has {width}"
            else:
                yield number, {key: cells[at].strip() for key, at in places}

    def _rows(self) -> Iterator[Line]:
        """A quoted cell may go on for a few lines. A quote that never closes spoils only its own row."""
        source, ahead = iter(self._lines), collections.deque[Line]()
        opens = re.compile(rf'(?:^|[{self.header.separator}])"(?:[^"]|"")*$')
        while entry := (ahead.popleft() if ahead else next(source, None)):
            number, line = entry
            if number <= self.header.line:
                continue
            if line.count('"') % 2 and opens.search(line[-4096:]):
                while len(ahead) < _LINES_OF_A_ROW and (more := next(source, None)):
                    ahead.append(more)
                closing = next((at for at, (_, text) in enumerate(ahead, 1) if text.count('"') % 2), 0)
                joined = "\n".join([line, *(text for _, text in list(ahead)[:closing])])
                if len(_split(joined, self.header.separator)) == len(self.header.titles):
                    line = joined
                    for _ in range(closing):
                        ahead.popleft()
            yield number, line
