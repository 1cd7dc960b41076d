"""Tells which log a file of JSON is, and turns its records into the table that the log's reader takes."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Optional, Union

from jobcore.errors import InputError
from jobfit.logs.formats import bjobs, plain, sacct
from jobfit.logs.tables.json_records import MAX_KEYS, JsonRecords, RecordTable
from jobfit.logs.tables.lines import HEAD, Lines
from jobfit.logs.tables.table import Names, Table, columns_of

_SACCT_TITLES = tuple(
    """JobID User Account Partition JobName WorkDir State Submit Start End ElapsedRaw NCPUS ReqCPUS NNodes NTasks ReqMem
    MaxRSS TotalCPU ReqTRES AllocTRES TRESUsageInTot QOS TimelimitRaw Constraints WCKey Comment AdminComment
    SubmitLine""".split()
)
Cells = dict[str, Any]


def table_of(lines: Lines) -> tuple[str, Union[Table, Iterator[Any]]]:
    """Return the format's name and the table, or for Grid Engine the records. Raises InputError."""
    source = JsonRecords(lines, ("jobs", "RECORDS"), f"for Slurm, run: {sacct.COMMAND}")
    rest = iter(source)
    head = list(itertools.islice(rest, 1))
    first, records = head[0] if head and isinstance(head[0], dict) else {}, itertools.chain(head, rest)
    if source.key == "jobs" and "job_state" in first:
        raise InputError(f"{lines.path}: this is the json of squeue, which has no peaks; run: {sacct.COMMAND}")
    if "steps" in first or isinstance(first.get("state"), dict) or (source.key == "jobs" and "meta" in source.beside):
        return "sacct", RecordTable(_SACCT_TITLES, sacct.NAMES, _sacct_rows(records))
    if "job_number" in first and "usage" in first:
        return "sge", records
    if source.key == "RECORDS":
        return "bjobs", _flat(lines, records, bjobs.NAMES)
    if first.keys() >= {"s", "max_rss"}:
        return "snakemake", _flat(lines, records, plain.SNAKEMAKE_NAMES)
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


def _sacct_rows(jobs: Iterable[Any]) -> Iterator[tuple[int, Union[Cells, str]]]:
    """Yield the rows that `sacct -P` would print, or what is wrong with a job, each with the job's number."""
    for number, job in enumerate(jobs, 1):
        try:
            row = _job_row(job)
            rows = [row, *(_step_row(row["JobID"], step) for step in job.get("steps") or ())]
        except (AttributeError, TypeError, KeyError, IndexError, ValueError, OverflowError):
            yield number, "the job is not as `sacct --json` writes it"
        else:
            yield from ((number, each) for each in rows)


def _at(record: Any, path: str) -> Any:
    """Return the value at a dotted path, or None. Since Slurm 23.02, many numbers come with whether they are set."""
    for key in path.split("."):
        record = record.get(key) if isinstance(record, dict) else None
    if isinstance(record, dict) and "set" in record:
        if record.get("infinite"):
            return "UNLIMITED"
        return record.get("number") if record["set"] else None
    return record


def _state(state: Any) -> str:
    """Return a job's or a step's state. Since Slurm 23.11 it is a list, in which flags follow the state."""
    return str(state[0] if isinstance(state, list) else state or "")


def _tres(entries: Optional[Sequence[Any]]) -> str:
    """Write a list of TRES as sacct prints it."""
    parts = []
    for each in entries or ():
        name = "/".join(filter(None, (each["type"], each.get("name"))))
        parts.append(f"{name}={each['count']}{'M' if name == 'mem' else ''}")
    return ",".join(parts)


def _memory(entries: Optional[Sequence[Any]]) -> Optional[int]:
    return next((each["count"] for each in entries or () if each["type"] == "mem"), None)


def _job_id(job: Any) -> str:
    if array := _at(job, "array.job_id"):
        element = _at(job, "array.task_id")
        return f"{array}_{'[]' if element is None else element}"
    if leader := _at(job, "het.job_id"):
        return f"{leader}+{_at(job, 'het.job_offset') or 0}"
    return str(job["job_id"])


def _job_row(job: Any) -> Cells:
    cpu_s = int(_at(job, "time.total.seconds") or 0) + int(_at(job, "time.total.microseconds") or 0) / 1e6
    per_cpu, per_host = _at(job, "required.memory_per_cpu"), _at(job, "required.memory_per_node")
    started = _at(job, "time.start")
    memory = None if per_host is None else f"{per_host}Mn"
    return {
        **{"JobID": _job_id(job), "User": job.get("user"), "Account": job.get("account"), "QOS": job.get("qos")},
        **{"Partition": job.get("partition"), "JobName": job.get("name"), "WorkDir": job.get("working_directory")},
        **{"State": _state(_at(job, "state.current")), "ElapsedRaw": _at(job, "time.elapsed")},
        **{"Submit": _at(job, "time.submission") or None, "End": _at(job, "time.end") or None},
        "Start": "None" if started == 0 or job.get("nodes") == "None assigned" else started,
        **{"ReqCPUS": _at(job, "required.CPUs"), "NNodes": job.get("allocation_nodes")},
        "ReqMem": f"{per_cpu}Mc" if per_cpu else memory,
        **{"ReqTRES": _tres(_at(job, "tres.requested")), "AllocTRES": _tres(_at(job, "tres.allocated"))},
        "TotalCPU": f"{cpu_s // 3600:.0f}:{cpu_s // 60 % 60:.0f}:{cpu_s % 60:.3f}",
        **{"TimelimitRaw": _at(job, "time.limit"), "Constraints": job.get("constraints")},
        **{"WCKey": _at(job, "wckey.wckey"), "SubmitLine": job.get("submit_line")},
        **{"Comment": _at(job, "comment.job"), "AdminComment": _at(job, "comment.administrator")},
    }


def _step_row(job_id: str, step: Any) -> Cells:
    """Return a step's row. What it has used stands under `requested`, the JSON's name for TRESUsageIn."""
    name = _at(step, "step.id.step_id")  # before 23.02
    total = _memory(_at(step, "tres.requested.total"))
    return {
        "JobID": f"{job_id}.{step['step']['id'].rpartition('.')[2] if name is None else name}",
        **{"State": _state(step.get("state")), "ElapsedRaw": _at(step, "time.elapsed")},
        **{"Start": _at(step, "time.start") or None, "End": _at(step, "time.end") or None},
        **{"NNodes": _at(step, "nodes.count"), "NTasks": _at(step, "tasks.count")},
        "AllocTRES": _tres(_at(step, "tres.allocated")),
        **{"MaxRSS": _memory(_at(step, "tres.requested.max")), "TRESUsageInTot": total and f"mem={total}"},
    }
