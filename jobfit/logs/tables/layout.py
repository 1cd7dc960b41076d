"""Puts together the rows of a scheduler that quotes nothing, where users' text holds separators and line breaks."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Optional

from jobfit.logs.tables.lines import MAX_LINE, Line

_MOST_COLUMNS, _MOST_SURPLUS = 200, 500
_MOST_LINES, _MOST_DOUBTFUL_LINES = 2000, 20  # of a row


class Cell(NamedTuple):
    """What one column may hold."""

    free: bool = False  # it may hold the separator
    pattern: Optional[re.Pattern[str]] = None  # which each of its cells starts with
    paired: str = ""  # brackets, as in "[]", between which a separator does not end it

    def admits(self, text: str) -> bool:
        return not self.pattern or bool(self.pattern.match(text))

    def is_open(self, pieces: Sequence[str]) -> bool:
        opening, closing = self.paired[0], self.paired[1]
        return sum([piece.count(opening) - piece.count(closing) for piece in pieces]) > 0


class Layout:
    """Puts together the pieces of a row whose free text, being unquoted, may hold the separator or a line break."""

    def __init__(self, cells: Sequence[Cell], separator: str) -> None:
        self._cells, self._separator = cells, separator
        self._free = [at for at, cell in enumerate(cells) if cell.free]

    def fit(self, pieces: Sequence[str]) -> Optional[list[str]]:
        """Join a row's pieces into one cell for each column. Return None if no way suits all the columns."""
        surplus = len(pieces) - len(self._cells)
        if surplus < 0 or (surplus and not self._free) or len(self._cells) > _MOST_COLUMNS:
            return None
        if surplus > _MOST_SURPLUS and self._free[1:]:  # the search is quadratic, so the last free column takes most
            at, cut = self._free[-1] + _MOST_SURPLUS, surplus - _MOST_SURPLUS
            return self.fit([*pieces[:at], self._separator.join(pieces[at : at + cut + 1]), *pieces[at + cut + 1 :]])

        @functools.cache
        def from_column(column: int, taken: int) -> Optional[tuple[str, ...]]:
            if column == len(self._cells):
                return () if taken == surplus else None
            cell, first, left = self._cells[column], column + taken, surplus - taken
            if not cell.admits(pieces[first]):
                return None
            most = left if cell.free else 0
            least = left if cell.free and column == self._free[-1] else 0
            for more in range(least, most + 1):
                if cell.paired and more < left and cell.is_open(pieces[first : first + more + 1]):
                    continue
                if (rest := from_column(column + 1, taken + more)) is not None:
                    return (self._separator.join(pieces[first : first + more + 1]), *rest)
            return None

        cells = from_column(0, 0)
        return None if cells is None else list(cells)

    def rows(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Join each line that starts no row to the one before, if together they make a whole row."""
        parts, size = list[Line](), 0
        for entry in lines:
            if parts and (size > MAX_LINE or self._starts_row(entry[1], parts)):
                yield from self._joined(parts)
                parts, size = [], 0
            parts.append(entry)
            size += len(entry[1])
        yield from self._joined(parts)

    def _starts_row(self, line: str, before: Sequence[Line]) -> bool:
        pieces = line.split(self._separator)
        if not self._free or len(before) > _MOST_LINES or (len(pieces) == len(self._cells) and not before[1:]):
            return True
        if self.fit(pieces):
            return True
        # A line begins a row only if it starts as rows do, and the row before is whole.
        leading = self._cells[: self._free[0]]
        is_like_one = len(pieces) > len(leading) and all(map(Cell.admits, leading, pieces))
        if not is_like_one or (not leading and self._cells[-1].free):
            return False
        return len(before) > _MOST_DOUBTFUL_LINES or self._is_whole(before)

    def _is_whole(self, parts: Sequence[Line]) -> bool:
        return bool(self.fit("\n".join(text for _, text in parts).split(self._separator)))

    def _joined(self, parts: Sequence[Line]) -> Sequence[Line]:
        if len(parts) < 2 or (not self._cells[-1].free and self._is_whole(parts[:1])):
            return parts
        texts = [text for _, text in parts]
        cells = self.fit("\n".join(texts).split(self._separator))
        if cells is None or any("\n" in text and not cell.free for text, cell in zip(cells, self._cells)):
            return parts
        return [(parts[0][0], "\n".join(texts))]
