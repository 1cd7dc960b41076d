"""Reads an `scontrol update`, which job_submit.lua sends as the job's record and the fields that are to change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from esub.request import Request, Work
from esub.scheduler.messages import Update
from esub.slurm import adapter, placement
from jobcore.schedulers import slurm_admin_comment
from jobcore.service.wire import Message, prefixed
from jobcore.site.model import Site

_MEMORY = {"host": "min_mem_per_node", "cpus": "min_mem_per_cpu", "gpus": "mem_per_tres"}
_WORDS = {
    **{field: key for key, field in placement.FIELDS.items()},
    **dict.fromkeys(_MEMORY.values(), "memory"),
    **dict.fromkeys(("min_cpus", "pn_min_cpus", "cpus_per_task", "cpus_per_tres"), "cpus"),
    **dict.fromkeys(("num_tasks", "ntasks_per_node"), "tasks"),
    **dict.fromkeys(("min_nodes", "max_nodes"), "hosts"),
    **{"time_limit": "walltime", "req_nodes": "host_list", "name": "name", "work_dir": "workdir"},
}
_UNSEEN = frozenset({"command", "arguments", "exclusive", "mail", "switches"})  # a job's record does not show them
_PENDING = "0"


def read_update(message: Message, site: Site) -> Update:
    """Read an update as the job before and after it. Raises Unreadable for a count that is no number."""
    record, new = prefixed(message, "job."), prefixed(message, "new.")
    before = _as_asked(record)
    named = {_WORDS[field] for field in new if field in _WORDS}
    after = {field: value for field, value in before.items() if "memory" not in named or field not in _MEMORY.values()}
    after.update(new)
    if "min_nodes" in new:
        after["max_nodes"] = new["min_nodes"]
    after.update(_tasks(before, new))
    if [each[0] for each in adapter.gpu_entries(after)] != [each[0] for each in adapter.gpu_entries(before)]:
        named.add("gpus")
    unseen = _UNSEEN - named
    old, wanted = (_request(description, "batch" in message, unseen, site) for description in (before, after))
    return Update(old, wanted, frozenset(named), running=message.get("state", _PENDING) != _PENDING)


def _as_asked(record: Mapping[str, str]) -> dict[str, str]:
    """Return a description of the job with the memory and time that its user asked for, before any lowering."""
    cpus, per_task = (max(_count(record, field), 1) for field in ("min_cpus", "pn_min_cpus"))
    per_task = per_task if cpus % per_task == 0 else 1
    hosts = str(max(_count(record, "min_nodes"), 1))
    description = {field: value for field, value in record.items() if field not in ("min_cpus", "pn_min_cpus")}
    description.update(num_tasks=str(cpus // per_task), cpus_per_task=str(per_task), min_nodes=hosts, max_nodes=hosts)
    comment = record.get("admin_comment", "")
    own = slurm_admin_comment.own_memory(comment)
    if own and (field := _MEMORY[own.per]) in record:
        if own.per == "gpus":
            each_mib = max(own.each_mib, adapter.gpu_count(record[field]) or 0)
            description[field] = adapter.with_gpu_count(record[field], each_mib)
        elif _count(record, field):
            description[field] = str(max(own.each_mib, _count(record, field)))
    if minutes := slurm_admin_comment.own_minutes(comment):
        description["time_limit"] = str(max(minutes, _count(record, "time_limit")))
    return description


def _tasks(before: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Return the fields that an update of `min_cpus` implies. Slurm takes the largest of what the fields give."""
    if "min_cpus" not in new:
        return {}
    tasks, per_task = (_count(new, field) or _count(before, field) for field in ("num_tasks", "cpus_per_task"))
    if new.keys() & {"num_tasks", "cpus_per_task"} and tasks * per_task >= _count(new, "min_cpus"):
        return {"min_cpus": str(tasks * per_task)}
    return {"num_tasks": new["min_cpus"], "cpus_per_task": "1"}


def _count(fields: Mapping[str, str], name: str) -> int:
    text = fields.get(name, "")
    return int(text[:24]) if text.isascii() and text.isdigit() else 0


def _request(description: Mapping[str, str], batch: bool, unseen: frozenset[str], site: Site) -> Request:
    work = Work("" if batch else None, cwd=description.get("work_dir", ""), name=description.get("name", ""))
    return replace(adapter.read_job(description, work, site).request, unseen=unseen)
