"""Reads the records of a file of JSON one at a time, so that memory does not grow with the file."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Optional, Union

from jobcore.errors import InputError
from jobfit.logs.tables.lines import Lines
from jobfit.logs.tables.table import Cells, Header, Names, Table, cleaned, columns_of
from jobfit.logs.tables.values import CellFormat

MAX_RECORD, MAX_VALUES = 256 << 20, 4_000_000  # of one record. Decoded, a value takes up to 100 bytes
MAX_KEYS = 10_000
_NOT_SPACE = re.compile(r"[^ \t\r\n\x1a\ufeff]")
_LOOKAHEAD = 64  # a number at the end of what has been read may go on
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # JSON can spell one, and no encoding can


class JsonRecords:
    """Yields the entries of a list, of an object's list under one of `keys`, or else the documents themselves.

    There may be several documents in a row. `remedy` is for a file that is damaged or has too large a record.
    """

    def __init__(self, lines: Lines, keys: Collection[str], remedy: str) -> None:
        self.key: Optional[str] = None  # under which the records stand
        self.beside: dict[str, Any] = {}  # the object's other members, as far as it has been read
        self._path, self._pieces, self._keys, self._remedy = lines.path, lines.pieces(), keys, remedy
        self._text, self._at = "", 0
        self._decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[Any]:
        is_record = False  # the first object was a record, so the rest can be decoded whole
        while start := self._peek():
            if start == "[":
                yield from self._entries()
            elif start == "{" and not is_record:
                yield from self._lists()
                is_record = self.key is None
                if is_record:
                    yield self.beside
            else:
                yield self._value()

    def _entries(self) -> Iterator[Any]:
        for _ in self._between("[", "]"):
            yield self._value()

    def _lists(self) -> Iterator[Any]:
        """Yield the entries of an object's lists of records, and put its other members into `beside`."""
        values = 0
        for _ in self._between("{", "}"):
            if values > MAX_VALUES or len(self.beside) > MAX_KEYS:
                raise self._too_large()
            key = self._value()
            if not isinstance(key, str) or not self._takes(":"):
                raise self._damaged()
            if key in self._keys and self._peek() == "[":
                self.key = key
                yield from self._entries()
            else:
                self.beside[key] = self._value()
                values += _most_values(repr(self.beside[key]))

    def _between(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each of the things between two brackets, for the caller to read it."""
        self._takes(opening)
        if self._takes(closing):
            return
        yield
        while self._takes(","):
            yield
        if not self._takes(closing):
            raise self._damaged()

    def _takes(self, character: str) -> bool:
        """Move past the next character if it is the given one, and return whether it was."""
        if self._peek() != character:
            return False
        self._at += 1
        return True

    def _peek(self) -> str:
        """Move to the next character that is no space and return it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except (ValueError, RecursionError):
                if not self._read_more():
                    raise self._damaged() from None
                continue
            if end + _LOOKAHEAD < len(self._text) or not self._read_more():
                self._at = end
                return value

    def _read_more(self) -> bool:
        """Double the text that is not decoded yet, as far as one record may go. Return False at the file's end."""
        parts = [self._text[self._at :]]
        size, values = len(parts[0]), _most_values(parts[0])
        if size > MAX_RECORD or values > MAX_VALUES:
            raise self._too_large()
        for piece in self._pieces:
            parts.append(piece)
            size, values = size + len(piece), values + _most_values(piece)
            if size > min(2 * len(parts[0]), MAX_RECORD) or values > MAX_VALUES:
                break
        if len(parts) == 1:
            return False
        self._text, self._at = "".join(parts), 0
        return True

    def _too_large(self) -> InputError:
        return InputError(
            f"{self._path}: its json is damaged, or one job in it has over {MAX_RECORD >> 20} MiB, "
            f"{MAX_VALUES:,} values or {MAX_KEYS:,} keys; {self._remedy}"
        )

    def _damaged(self) -> InputError:
        return InputError(f"{self._path}: its json is damaged or cut short; {self._remedy}")


def _most_values(text: str) -> int:
    return sum(map(text.count, ",[{"))


class RecordTable(Table):
    """A table whose rows come as cells by title. A record's number stands for its line."""

    def __init__(self, titles: Sequence[str], names: Names, rows: Iterable[tuple[int, Union[Mapping[str, Any], str]]]):
        self.header = Header(0, "", tuple(titles), columns_of(titles, names))
        self.columns, self.notation, self._records = self.header.columns, CellFormat(), rows
        self._places = {key: at for at, key in enumerate(self.columns)}

    def rows(self) -> Iterator[tuple[int, Union[Cells, str]]]:
        titles = [self.header.titles[column.position] for column in self.columns.values()]
        for number, row in self._records:
            yield number, row if isinstance(row, str) else [*map(cell_of, map(row.get, titles)), ""]


def cell_of(value: object) -> str:
    """Return a value of JSON as a table would have it."""
    if value is None:
        return ""
    if isinstance(value, int) or (isinstance(value, str) and value.isascii()):
        return str(value).strip()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:  # a data frame saves the id 7 as 7.0
        return str(int(value))
    return cleaned(_HALF_A_CHARACTER.sub("?", str(value)))
