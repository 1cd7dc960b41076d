"""Turns the jobs of `sacct --json` into the rows that `sacct -P` would have printed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Optional, Union

TITLES = tuple(
    """JobID User Account Partition JobName WorkDir State Submit Start End ElapsedRaw NCPUS ReqCPUS NNodes NTasks ReqMem
    MaxRSS TotalCPU ReqTRES AllocTRES TRESUsageInTot QOS TimelimitRaw Constraints WCKey Comment AdminComment
    SubmitLine""".split()
)
Cells = dict[str, Any]


def rows_of(jobs: Iterable[Any]) -> Iterator[tuple[int, Union[Cells, str]]]:
    """Each row with the number of its job in the list, or what is wrong with that job."""
    for number, job in enumerate(jobs, 1):
        try:
            row = _job_row(job)
            rows = [row, *(_step_row(row["JobID"], step) for step in job.get("steps") or ())]
        except (AttributeError, TypeError, KeyError, IndexError, ValueError, OverflowError):
            yield number, "the job is not as `sacct --json` writes it"
        else:
            yield from ((number, each) for each in rows)


def _at(record: Any, path: str) -> Any:
    """The value, or None. Since 23.02 many a number comes with whether it is set."""
    for key in path.split("."):
        record = record.get(key) if isinstance(record, dict) else None
    if isinstance(record, dict) and "set" in record:
        return "UNLIMITED" if record.get("infinite") else record.get("number") if record["set"] else None
    return record


def _state(state: Any) -> str:
    """Since 23.11 it is a list, in which flags follow the state."""
    return str(state[0] if isinstance(state, list) else state or "")


def _tres(entries: Optional[Sequence[Any]], memory_unit: str) -> str:
    names = ("/".join(filter(None, (each["type"], each.get("name")))) for each in entries or ())
    return ",".join(
        f"{name}={each['count']}{memory_unit * (name == 'mem')}" for name, each in zip(names, entries or ())
    )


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
    return {
        **{"JobID": _job_id(job), "User": job.get("user"), "Account": job.get("account"), "QOS": job.get("qos")},
        **{"Partition": job.get("partition"), "JobName": job.get("name"), "WorkDir": job.get("working_directory")},
        **{"State": _state(_at(job, "state.current")), "ElapsedRaw": _at(job, "time.elapsed")},
        **{"Submit": _at(job, "time.submission") or None, "End": _at(job, "time.end") or None},
        "Start": "None" if started == 0 or job.get("nodes") == "None assigned" else started,
        **{"ReqCPUS": _at(job, "required.CPUs"), "NNodes": job.get("allocation_nodes")},
        "ReqMem": f"{per_cpu}Mc" if per_cpu else None if per_host is None else f"{per_host}Mn",
        **{"ReqTRES": _tres(_at(job, "tres.requested"), "M"), "AllocTRES": _tres(_at(job, "tres.allocated"), "M")},
        "TotalCPU": f"{cpu_s // 3600:.0f}:{cpu_s // 60 % 60:.0f}:{cpu_s % 60:.3f}",
        **{"TimelimitRaw": _at(job, "time.limit"), "Constraints": job.get("constraints")},
        **{"WCKey": _at(job, "wckey.wckey"), "SubmitLine": job.get("submit_line")},
        **{"Comment": _at(job, "comment.job"), "AdminComment": _at(job, "comment.administrator")},
    }


def _step_row(job_id: str, step: Any) -> Cells:
    """What a step has used stands under `requested`, which is the JSON's word for "in"."""
    name = _at(step, "step.id.step_id")  # before 23.02
    total = _memory(_at(step, "tres.requested.total"))
    return {
        "JobID": f"{job_id}.{step['step']['id'].rpartition('.')[2] if name is None else name}",
        **{"State": _state(step.get("state")), "ElapsedRaw": _at(step, "time.elapsed")},
        **{"Start": _at(step, "time.start") or None, "End": _at(step, "time.end") or None},
        **{"NNodes": _at(step, "nodes.count"), "NTasks": _at(step, "tasks.count")},
        "AllocTRES": _tres(_at(step, "tres.allocated"), "M"),
        **{"MaxRSS": _memory(_at(step, "tres.requested.max")), "TRESUsageInTot": total and f"mem={total}"},
    }
