"""Records, such as those of JSON, as the rows of a table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Union

from jobfit.logs.tables.table import Header, Names, Table, cleaned, columns_of
from jobfit.logs.tables.values import CellFormat

_HALF_A_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # JSON can spell these, and no encoding can


class RecordTable(Table):
    """Rows that come as cells by title. A record's number stands for its line."""

    def __init__(self, titles: Sequence[str], names: Names, rows: Iterable[tuple[int, Union[Mapping[str, Any], str]]]):
        self.header = Header(0, "", tuple(titles), columns_of(titles, names))
        self.columns, self.notation, self._records = self.header.columns, CellFormat(), rows

    def __iter__(self) -> Iterator[tuple[int, Union[dict[str, str], str]]]:
        titles = {key: self.header.titles[column.position] for key, column in self.columns.items()}
        for number, row in self._records:
            yield number, row if isinstance(row, str) else {key: _text(row.get(title)) for key, title in titles.items()}


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:  # a data frame saves the id 7 as 7.0
        return str(int(value))
    return cleaned(_HALF_A_CHARACTER.sub("?", str(value)))
