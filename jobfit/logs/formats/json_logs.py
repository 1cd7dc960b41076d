"""Tells which log a file of JSON is, and gives its records as a table."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Union

from jobcore.errors import InputError
from jobfit.logs.formats import bjobs, plain, sacct_columns, sacct_json, snakemake
from jobfit.logs.tables.json_records import MAX_KEYS, JsonRecords
from jobfit.logs.tables.lines import HEAD, Lines
from jobfit.logs.tables.records import RecordTable
from jobfit.logs.tables.table import Names, columns_of


def table_of(lines: Lines) -> tuple[str, RecordTable]:
    """Return the format's name, and the table. Raises InputError."""
    source = JsonRecords(lines, ("jobs", "RECORDS"), f"for Slurm, run: {sacct_columns.COMMAND}")
    rest = iter(source)
    head = list(itertools.islice(rest, 1))
    first, records = head[0] if head and isinstance(head[0], dict) else {}, itertools.chain(head, rest)
    if source.key == "jobs" and "job_state" in first:
        raise InputError(f"{lines.path}: this is the json of squeue, which has no peaks; run: {sacct_columns.COMMAND}")
    if "steps" in first or isinstance(first.get("state"), dict) or (source.key == "jobs" and "meta" in source.beside):
        return "sacct", RecordTable(sacct_json.TITLES, sacct_columns.NAMES, sacct_json.rows_of(records))
    if source.key == "RECORDS":
        return "bjobs", _flat(lines, records, bjobs.NAMES)
    if first.keys() >= {"s", "max_rss"}:
        return "snakemake", _flat(lines, records, snakemake.NAMES)
    return "csv", _flat(lines, records, plain.NAMES)


def _flat(lines: Lines, records: Iterator[Any], names: Names) -> RecordTable:
    """Return the records as a table. Any of them may bring a new column, so they wait in a file until all are read."""
    titles: dict[str, None] = {}
    kept = tempfile.TemporaryFile("w+")  # noqa: SIM115 - `_rows` closes it
    for count, record in enumerate(records, 1):
        titles.update(dict.fromkeys(record) if isinstance(record, dict) else {})
        if len(titles) > MAX_KEYS:
            raise InputError(f"{lines.path}: its json has over {MAX_KEYS:,} different keys; give a list of jobs")
        print(json.dumps(record), file=kept)
        if count == HEAD and not columns_of(list(titles), names):
            break
    return RecordTable(list(titles), names, _rows(kept))


def _rows(kept: IO[str]) -> Iterator[tuple[int, Union[dict[str, Any], str]]]:
    with kept:
        kept.seek(0)
        for number, record in enumerate(map(json.loads, kept), 1):
            yield number, record if isinstance(record, dict) else "it is not a job"
