"""Reads numbers, sizes, durations and dates in a table's cells. Each reader raises ValueError with the cause."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Optional, TypeVar

from jobcore import units

T = TypeVar("T")
# The units that may end a column's name. Forms such as "pi" and "w" are left out, since they could be words.
MIB_OF = {name: size / units.MIB for name, size in units.BYTES_OF.items() if not name.endswith("i")}
_MIB_OF_LETTER = {letter: MIB_OF[letter.lower()] for letter in "KMGT"}
SECONDS_OF = {name: float(seconds) for name, seconds in units.SECONDS_OF.items() if not name.startswith("w")}
UNITS = frozenset({*MIB_OF, *SECONDS_OF, "usd", "eur", "gbp"})
NO_TIME_LIMIT = ("unlimited", "infinite", "infinity", "partition_limit")
_MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "invalid"})
_SPACES = re.compile("(?<=\\d)[ '\u00a0\u202f\u2019_](?=\\d{3}(?!\\d))")
_PLAIN = re.compile(r"[-+]?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE][-+]?\d{1,2})?", re.A)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", re.A)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+(?:[^\d{mark}]\d*)?", re.A) for mark in ".,"}
_DAY_OR_MONTH = re.compile(r"(\d\d?)([/.-])(\d\d?)\2\d{2,4}\b", re.A)
_BYTES = re.compile(r"(?<=[kmgt])bytes?$", re.I)
_LARGEST = 1e19


def is_missing(text: str) -> bool:
    """Return whether the cell is one of the ways to write that there is no value."""
    return len(text) < 8 and text.lower() in _MISSING


@dataclass(frozen=True)
class CellFormat:
    """A file's decimal mark and order of day and month. Each is None if the file does not show it."""

    decimal: Optional[str] = "."
    day_first: Optional[bool] = None

    @classmethod
    def of(cls, cells: Sequence[str], separator: str, dates: Optional[str] = None) -> CellFormat:
        """Return the format that these cells are written in."""
        cells = [cell for cell in cells if not cell.isalnum()]
        numbers = [
            _SPACES.sub("", m[1]) for cell in cells if (m := re.fullmatch(r"\D{0,4}?([\d., ']+?)[ A-Za-z$€£]*", cell))
        ]
        telling = [text for text in numbers if not _EITHER.fullmatch(text) and re.search(r"\d[.,]\d", text)]
        marks = {_decimal_mark(text) for text in telling if not _DAY_OR_MONTH.match(text)}
        if not marks and separator != ";":
            marks = {"."}
        pairs = [(int(match[1]), int(match[3])) for match in map(_DAY_OR_MONTH.match, cells) if match]
        orders = {first > 12 for first, second in pairs if max(first, second) > 12}
        return cls(_only(marks), dates == "dmy" if dates else _only(orders))

    def number(self, text: str) -> float:
        if text.isdigit() and text.isascii() and len(text) < 20:
            return float(text)
        plain = _SPACES.sub("", text).replace("\u2212", "-")
        if either := _EITHER.fullmatch(plain):
            if self.decimal is None:
                raise ValueError(
                    f'in "{text}" the {either[1]} could mark decimals or thousands; leave out thousands marks'
                )
            mark = self.decimal
        else:
            mark = _decimal_mark(plain)
        other = "," if mark == "." else "."
        plain = (plain.replace(other, "") if _GROUPED[other].fullmatch(plain) else plain).replace(mark, ".")
        if not _PLAIN.fullmatch(plain) or abs(float(plain)) > _LARGEST:
            raise ValueError(f'"{text[:40]}" is not a number')
        return float(plain)

    def amount(self, text: str) -> float:
        if (value := self.number(text)) < 0:
            raise ValueError(f'"{text}" is negative')
        return value

    def count(self, text: str) -> int:
        if (value := self.amount(text)) != math.floor(value):
            raise ValueError(f'"{text}" is not a whole number')
        return int(value)

    def mib(self, text: str, unit: Optional[str]) -> float:
        """Return a size in MiB. `unit` is for a cell with none of its own. Each prefix stands for a factor of 1024."""
        if (mib := _MIB_OF_LETTER.get(text[-1:])) and (digits := text[:-1]).isdecimal() and len(digits) < 16:
            return int(digits) * mib  # as nearly every size of a scheduler is written
        split = (text, None) if text.isdigit() else units.split_size(_BYTES.sub("b", text))
        if split is None or (split[1] is None and unit and unit not in MIB_OF):
            raise ValueError(f'"{text[:40]}" is not a size')
        if split[1] is None and unit is None:
            raise ValueError(f'"{text}" has no unit; write it like 512 MiB, or end the column\'s name in _mib')
        return self.amount(split[0]) * (split[1] / units.MIB if split[1] else MIB_OF[unit or ""])

    def seconds(self, text: str, unit: Optional[str] = None) -> float:
        """Return a duration. One of two parts is minutes and seconds, as Slurm writes it, unless `unit` is hours."""
        if not text.isdigit():
            text = text.lower().removesuffix("(s)")  # as in LSF's `60 second(s)`
            if SECONDS_OF.get(unit or "s") == 3600 and text.count(":") == 1:
                text += ":00"
            if (clock := units.clock_seconds(text)) is not None:
                return clock
            if spans := units.split_spans(text):
                return sum(self.amount(digits) * float(seconds) for digits, seconds in spans)
        return self.amount(text) * SECONDS_OF.get(unit or "s", 1)

    def time(self, text: str, unit: Optional[str] = None) -> float:
        """Return a moment in seconds since 1970. A date with no zone is local time."""
        if text[4:5] == "-":  # nearly every log has ISO dates, which dateutil reads a hundred times more slowly
            try:
                return datetime.fromisoformat(text).timestamp()
            except (ValueError, OverflowError):
                return self._date(text)
        if not (text.isdigit() or re.fullmatch(r"[\d.,+ 'eE]+", text)) or _DAY_OR_MONTH.match(text):
            return self._date(text)
        if re.fullmatch(r"\d[.,]\d{0,6}[eE]\+?\d+", text):
            raise ValueError(f'"{text}" has lost its last digits; save the column as a number with no exponent')
        value = self.amount(text)
        if 36526 < value < 73050 and value % 1 and unit is None:
            raise ValueError(
                f'"{text}" may be a spreadsheet\'s count of days; save the column as dates, or end its name in _s'
            )
        while value > 1e11:  # milliseconds or finer
            value, unit = value / 1000, None
        return value * SECONDS_OF.get(unit or "s", 1)

    def _date(self, text: str) -> float:
        day_first, numeric = self.day_first, _DAY_OR_MONTH.match(text)
        if numeric and day_first is None:
            first, second = int(numeric[1]), int(numeric[3])
            if numeric[2] != "." and first != second and max(first, second) <= 12:
                raise ValueError(f'"{text}" could start with the day or the month; add --dates dmy or --dates mdy')
            day_first = numeric[2] == "." or first > 12
        elif numeric and int(numeric[3 if day_first else 1]) > 12:
            raise ValueError(f'"{text}" has its day and month in another order than the rest')
        return _parse_date(text[:64], bool(numeric and day_first))


@functools.lru_cache(maxsize=1024)
def _parse_date(text: str, day_first: bool) -> float:
    from dateutil import parser  # slow to import, and seldom needed

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # dateutil only warns of a zone that it does not know
            # dateutil fills in what is missing from the default, so a whole date is one on which two defaults agree.
            first, second = (parser.parse(text, default=datetime(2000 + n, n, n), dayfirst=day_first) for n in (1, 3))
        if first == second:
            return first.timestamp()
    except (ValueError, ArithmeticError, Warning):  # dateutil's Decimal fails on very long numbers
        pass
    raise ValueError(f'"{text}" is not a date; write it like 2024-03-08T14:40:00')


def _only(choices: set[T]) -> Optional[T]:
    return choices.pop() if len(choices) == 1 else None


def _decimal_mark(text: str) -> str:
    """Return a number's decimal mark: its last point or comma, or the other of the two if that comes twice."""
    last = text[max(text.rfind("."), text.rfind(","))] if re.search("[.,]", text) else "."
    return last if text.count(last) <= 1 else ".,".replace(last, "")
