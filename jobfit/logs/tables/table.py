"""Reads tables as schedulers print and spreadsheets save them: with any separator, and a header that may come late."""

from __future__ import annotations

import collections
import csv
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Optional, TypeVar, Union

from jobcore.errors import InputError
from jobfit.logs.tables.layout import Cell, Layout
from jobfit.logs.tables.lines import Line, Lines
from jobfit.logs.tables.values import UNITS, CellFormat, is_missing

T = TypeVar("T")
Cells = list[str]  # of a row, by position. One more at the end is empty, and stands for each column that is absent
Parser = Callable[[str, Optional[str]], T]  # of a cell's text and the unit of a bare number
_USUAL = CellFormat()
_SEPARATORS = ("|", "\t", ";", ",")
SPACES = " "
_OWN_SEPARATOR = re.compile(r"[A-Za-z_]+([^\w \"(\[%]{1,8})[A-Za-z%]")
_RULER = re.compile(r" *-{2,}(?: +-{2,})+ *")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_QUOTED_FIRST = re.compile(rf"{_QUOTED.pattern}\|")
# Between spaces, a date or an amount with its unit is still one cell, as in `Mar  3 08:00 L` and `2 Gbytes`.
_WORD = re.compile(
    r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) +\d\d? \d\d:\d\d(?::\d\d)?(?: 20\d\d)?(?: [AELX])?)(?!\S)"
    r"|\d{4}-\d\d-\d\d \d\d:[\d:.]+(?!\S)"
    r"|[\d.]+ (?:[KMGT]|(?i:[kmgt](?:bytes|i?b)|second\(s\)))(?!\S)|\S+"
)
_TITLE_LINES = 30
_LINES_OF_A_ROW = 20
Spans = tuple[tuple[int, Optional[int]], ...]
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
    spans: Spans = ()  # of columns of a fixed width, which a row of dashes shows

    def split(self, line: str) -> list[str]:
        return _cut(line, self.spans) if self.spans else _split(line, self.separator)

    @property
    def unused(self) -> list[str]:
        used = {column.position for column in self.columns.values()}
        return [title.strip()[:40] for at, title in enumerate(self.titles) if title.strip() and at not in used]


def _cut(line: str, spans: Spans) -> list[str]:
    """Cut a line into cells of fixed widths. A scheduler pads them by bytes, and other programs by characters."""
    if not line.isascii():
        data = line.encode(errors="surrogateescape")
        if not any(data[start - 1 : start].strip() for start, _ in spans[1:]):
            return [data[start:end].decode(errors="surrogateescape") for start, end in spans]
    return [line[start:end] for start, end in spans]


def _split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return _WORD.findall(line)
    if '"' not in line or separator not in _SEPARATORS:
        return line.split(separator)
    # sacct quotes nothing, and a program that saves its output again quotes only a few cells.
    if separator == "|" and not _QUOTED_FIRST.match(line):
        return [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in line.split(separator)]
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]


def cleaned(cell: str) -> str:
    """Return a cell without the spaces around it, and with plain ones for the no-break spaces that pasting brings."""
    return cell.replace("\u00a0", " ").strip()


def columns_of(titles: Sequence[str], names: Names) -> dict[str, Column]:
    """Return the columns that these titles name."""
    spelt: dict[str, Column] = {}
    for position, title in enumerate(titles):
        words = re.findall(r"[a-z0-9%]+", title.lower())
        unit = words[-1] if len(words) > 1 and words[-1] in UNITS else None
        bare = words[0] if len(words) == 1 and words[0] in UNITS else None  # a title may be only its unit
        spelt.setdefault("".join(words), Column(title.strip(), position, bare))
        if unit:
            spelt.setdefault("".join(words[:-1]), Column(title.strip(), position, unit))
    found = {key: next((spelt[name] for name in text.split() if name in spelt), None) for key, text in names.items()}
    return {key: column for key, column in found.items() if column}


def titled(*titles: str) -> dict[str, Column]:
    """Return columns for records that name their own fields."""
    return {title: Column(title, position) for position, title in enumerate(titles)}


def _readings(line: str, below: str, *, printed: bool) -> Iterator[tuple[str, Spans]]:
    """Yield the ways in which a header may be divided, the likeliest first."""
    if printed and _RULER.fullmatch(below):
        starts = [dashes.start() for dashes in re.finditer("-+", below)]
        yield SPACES, tuple(zip(starts, [*starts[1:], None]))
    if printed and (own := _OWN_SEPARATOR.match(line)):
        yield own[1], ()
    usual = [each for each in _SEPARATORS if each in line]
    yield from ((each, ()) for each in usual or _SEPARATORS[:1])
    if printed and not usual:
        yield SPACES, ()


def _names_most(named: int, columns: int) -> bool:
    """Return whether a line names enough of a header's columns to be a header too."""
    return named > max(2, columns / 2)


def find_header(lines: Lines, names: Names, *, printed: bool = False, separator: str = "") -> Optional[Header]:
    """Return the first of the lines that name the most columns, or None if no line names any.

    `printed` also allows for what a scheduler prints: columns set apart by spaces, or by any delimiter. Give
    `separator` if it is known.
    """
    head = [(number, line[:20_000]) for number, line in lines.head[: _TITLE_LINES + 1]]
    candidates = [
        Header(number, each, titles, columns_of(titles, names), spans)
        for (number, line), (_, below) in zip(head[:_TITLE_LINES], [*head[1:], (0, "")])
        for each, spans in ([(separator, ())] if separator else _readings(line, below, printed=printed))
        for titles in [tuple(Header(number, each, (), {}, spans).split(line))]
    ]
    best = max(candidates, key=lambda header: len(header.columns))
    # Where files were joined, a short first one must not pass for the title of the next.
    for earlier in (each for each in candidates if each.line < best.line and each.separator == best.separator):
        rows = (line for number, line in head if earlier.line < number < best.line)
        is_header = _names_most(len(earlier.columns), len(best.columns))
        if is_header and any(len(earlier.split(row)) == len(earlier.titles) for row in rows):
            return earlier
    return best if best.columns else None


def _parsed(title: str, parser: Parser[T], unit: Optional[str], text: str) -> Optional[T]:
    if len(text) < 8 and is_missing(text):
        return None
    try:
        return parser(text, unit)
    except ValueError as error:
        raise ValueError(f"{title}: {error}") from None


class Row:
    """One row of a table. An error in reading a cell names its column."""

    def __init__(self, cells: Mapping[str, str], columns: Mapping[str, Column], notation: CellFormat = _USUAL) -> None:
        self._cells, self._columns, self.notation = cells, columns, notation

    def text(self, key: str) -> str:
        return self._cells.get(key, "")

    def shown(self, keys: Mapping[str, str]) -> frozenset[str]:
        """Return a PastJob's `shows`: the keys of `match` whose column, as `keys` gives it, is in the table."""
        return frozenset([key for key, column in keys.items() if column in self._columns])

    def read(self, key: str, reader: Callable[[str], T]) -> Optional[T]:
        """Parse a cell with `reader`. Return None if the cell is absent, empty or marked as missing."""
        return self.measure(key, lambda text, _: reader(text), None) if key in self._cells else None

    def measure(self, key: str, reader: Parser[T], unit: Optional[str]) -> Optional[T]:
        """Parse a cell that has a unit: its own, or else that in the column's name, or else `unit`."""
        text = self._cells.get(key)
        return _parsed(self._columns[key].title, reader, self._columns[key].unit or unit, text) if text else None

    def count(self, key: str) -> Optional[int]:
        return self.read(key, self.notation.count)

    def mib(self, key: str, unit: Optional[str]) -> Optional[float]:
        return self.measure(key, self.notation.mib, unit)

    def seconds(self, key: str, unit: str = "s") -> Optional[float]:
        return self.measure(key, self.notation.seconds, unit)

    def time(self, key: str) -> Optional[float]:
        return self.measure(key, self.notation.time, None)

    def times(self) -> tuple[Optional[float], Optional[float], Optional[float]]:
        return self.time("submit"), self.time("start"), self.time("end")


class Table:
    """Yields each row's line number with its cells by column, or with what is wrong with it."""

    def __init__(
        self,
        lines: Lines,
        header: Header,
        *,
        dates: Optional[str] = None,
        free: Sequence[str] = (),
        cells: Optional[Sequence[Cell]] = None,
    ) -> None:
        """Prepare to read the rows below the header.

        `free` names the columns that may hold an unquoted `|`; the first that the table has takes any surplus. `cells`
        describes every column, for a table in which several may hold the separator or a line break.
        """
        self._lines, self.header, self.columns = lines, header, header.columns
        self._places = {key: column.position for key, column in self.columns.items()}
        self._titles = {title.strip().lower() for title in header.titles} - {""}
        self._starts_with_title = re.compile(
            rf'[ "\ufeff]*(?:{"|".join(map(re.escape, self._titles))})(?!\w)', re.I
        ).match
        first = next((self.columns[key].position for key in free if key in self.columns), None)
        plain = [Cell(free=at == first and header.separator in ("|", SPACES)) for at in range(len(header.titles))]
        self._layout, self._joins = Layout(cells or plain, header.separator), bool(cells and not header.spans)
        rows = (header.split(line) for number, line in lines.head if number > header.line)
        positions = [column.position for column in self.columns.values()]
        sample = [row[at].strip() for row in rows for at in positions if at < len(row)]
        self.notation = CellFormat.of(sample, header.separator, dates)

    def __iter__(self) -> Iterator[tuple[int, Union[dict[str, str], str]]]:
        for number, cells in self.rows():
            yield number, cells if isinstance(cells, str) else self._by_key(cells)

    def _by_key(self, cells: Cells) -> dict[str, str]:
        return {key: cells[at] for key, at in self._places.items()}

    def row(self, cells: Cells) -> Row:
        return Row(self._by_key(cells), self.columns, self.notation)

    def place(self, key: str) -> int:
        """Return where a column stands in a row's `Cells`."""
        return self._places.get(key, -1)

    def getter(self, *keys: str) -> Callable[[Cells], tuple[str, ...]]:
        """Return a function that takes several columns from a row's `Cells`."""
        return operator.itemgetter(*map(self.place, keys))

    def reader(self, key: str, parser: Parser[T], unit: Optional[str] = None) -> Callable[[str], Optional[T]]:
        """Return a function that parses the cells of one column, as `Row.measure` does."""
        column = self.columns.get(key, Column(key, -1))
        return functools.partial(_parsed, column.title, parser, column.unit or unit)

    def rows(self) -> Iterator[tuple[int, Union[Cells, str]]]:
        """Yield each row's line number with its cells, or with what is wrong with it.

        A line that only needs splitting is a row, unless the next line goes on with it. `_mended` reads the others.
        """
        source = itertools.dropwhile(lambda entry: entry[0] <= self.header.line, self._lines)
        split, held, cells = self._splitter(), (0, ""), None
        for entry in source:
            if following := split(entry[1]):
                if cells:
                    yield held[0], cells
                held, cells = entry, following
                continue
            after: list[Line] = []
            yield from self._mended(
                itertools.chain([held] if cells else [], [entry], _until_plain(source, split, after))
            )
            held, cells = (after[0], split(after[0][1])) if after else (held, None)
        if cells:
            yield held[0], cells

    def _splitter(self) -> Callable[[str], Optional[Cells]]:
        """Return a function that gives the cells of a whole row with no quotes and no padding, and else None."""
        separator, width, starts_with_title = self.header.separator, len(self.header.titles), self._starts_with_title
        if separator == SPACES:
            return lambda line: None
        before, after, no_row = f" {separator}", f"{separator} ", f"-=+{separator}"
        tab = "\u00a0" if separator == "\t" else "\t"

        def split(line: str) -> Optional[Cells]:
            if '"' in line or tab in line or "\u00a0" in line:
                return None
            if " " in line and (before in line or after in line or line[0] == " " or line[-1] == " "):
                return None
            if not line[0].isdigit() and (starts_with_title(line) or not line.strip(no_row)):
                return None
            cells = line.split(separator)
            cells.append("")
            return cells if len(cells) == width + 1 else None

        return split

    def _mended(self, lines: Iterable[Line]) -> Iterator[tuple[int, Union[Cells, str]]]:
        header = self.header
        width, least = len(header.titles), max(at + 1 for at, title in enumerate(header.titles) if title.strip())
        for number, line in self._layout.rows(self._texts(lines)) if self._joins else self._texts(lines):
            cells = header.split(line)
            if not "".join(cells).strip(" \t-=+"):
                continue
            if len(cells) > width:
                cells = self._layout.fit(cells) or cells
            if len(cells) < least or "".join(cells[width:]).strip():
                yield number, f"{len(cells)} cells, where the header has {width}"
            else:
                yield number, [*map(cleaned, cells[:width]), ""]

    def _texts(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Yield each row's text. A quoted cell may span a few lines, and an unclosed quote spoils only its row."""
        source, ahead = iter(lines), collections.deque[Line]()
        opens = re.compile(rf'(?:^|{re.escape(self.header.separator)})"(?:[^"]|"")*$')
        while entry := (ahead.popleft() if ahead else next(source, None)):
            number, line = entry
            if self._starts_with_title(line) and self._is_header_again(number, line):
                continue
            if line.count('"') % 2 and opens.search(line[-4096:]):
                while len(ahead) < _LINES_OF_A_ROW and (more := next(source, None)):
                    ahead.append(more)
                closing = next((at for at, (_, text) in enumerate(ahead, 1) if text.count('"') % 2), 0)
                joined = "\n".join([line, *(text for _, text in list(ahead)[:closing])])
                if len(self.header.split(joined)) == len(self.header.titles):
                    line = joined
                    for _ in range(closing):
                        ahead.popleft()
            yield number, line

    def _is_header_again(self, number: int, line: str) -> bool:
        """Return whether a line repeats the header, as in joined files. Raises InputError if it has other columns."""
        here, first = (
            [title.strip(' "\ufeff').lower() for title in row] for row in (self.header.split(line), self.header.titles)
        )
        if here != first and _names_most(len(self._titles.intersection(here)), len(self._titles)):
            raise InputError(
                f"{self._lines.path}:{number}: a second header, with other columns than that of line "
                f"{self.header.line}; give each part as a file of its own"
            )
        return here == first


def _until_plain(lines: Iterator[Line], split: Callable[[str], object], after: list[Line]) -> Iterator[Line]:
    """Yield lines until two in a row only need splitting, and put the second of those in `after`."""
    was_plain = False
    for entry in lines:
        is_plain = bool(split(entry[1]))
        if was_plain and is_plain:
            after.append(entry)
            return
        was_plain = is_plain
        yield entry
