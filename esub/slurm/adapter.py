"""Translates between Slurm's job description, as job_submit.lua sends it, and the neutral request."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Optional

from esub.request import Request, Unreadable, Work, distinct_names
from esub.slurm.placement import read_placement
from jobcore.codec import changed
from jobcore.memo import Memo
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Amount, MemoryBasis, Notation, Resources, number, times
from jobcore.site.model import Site
from jobcore.units import ceil_div

INFINITE = 0xFFFFFFFF
_NO_SHORT_VALUE, _NO_VALUE = 0xFFFE, 0xFFFFFFFE
_SHORT_FIELDS = ("cpus_per_task", "pn_min_cpus", "ntasks_per_node", "ntasks_per_tres", "shared", "sockets_per_node")
_GPU_NAME = re.compile(r"(?:gres[:/])?gpu\b")
TASK_CPUS = re.compile(r"((?:^|,)cpu[:=])\d+")
_NAMES = frozenset(
    """name work_dir account default_account partition default_partition admin_comment features qos wckey mail_user
    reservation""".split()
)
_LAYOUT = {"min_nodes": "hosts", "num_tasks": "tasks", "ntasks_per_node": "tasks"}
_FOLLOW_GPUS = "its CPUs follow its GPUs"
_MAX_CACHED = 4096
_OF_ONE_JOB = ("name", "work_dir")  # the jobs of a sweep differ only in these, and so are read once
_READ: Memo[tuple[Site, SlurmJob]] = Memo(128)
Description = Mapping[str, str]

_SCOPES = ("job", "node", "socket", "task")  # after tres_per_
# What sbatch tells the job's own srun of each field, which then asks for as much.
_GPU_VARIABLES = {
    "tres_per_job": "SLURM_GPUS",
    "tres_per_node": "SLURM_GPUS_PER_NODE",
    "tres_per_socket": "SLURM_GPUS_PER_SOCKET",
    "tres_per_task": "SLURM_GPUS_PER_TASK",
    "cpus_per_tres": "SLURM_CPUS_PER_GPU",
}
# The GPUs in a TRES string, such as gres/gpu:a100:2, in every release's spelling.
_GPU_ENTRY = re.compile(
    r"(?P<name>(?:^|,)(?:gres[:/])?gpu(?::(?P<type>\d+(?=[:=])|[\d.]*[A-Za-z_][^:,=]*))?)"
    r"(?:(?P<sign>[:=])(?P<count>\d{1,9}))?(?=,|$)"
)


@dataclass(frozen=True)
class SlurmJob:
    """A request, with the field in which its user gave the memory."""

    request: Request
    description: Description
    memory_field: str
    memory_each_mib: Optional[int]
    anticipated: tuple[tuple[str, str], ...] = ()  # fields that are set as Slurm would set them after the hook


def _number(description: Description, field: str) -> Optional[int]:
    text = description.get(field)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit()):
        raise Unreadable(f"{field} is not a number")
    value = int(text[:24])
    unset = _NO_SHORT_VALUE if field in _SHORT_FIELDS else _NO_VALUE
    return None if value == unset and not field.startswith("min_mem") else value


@dataclass(frozen=True)
class _Shape:
    tasks: Amount
    hosts: Amount
    least_hosts: int
    gpus: Amount
    gpus_each: int
    gpus_per_host: bool


def _shape(description: Description) -> _Shape:
    """Work out a job's tasks, hosts and GPUs from whichever of them its description gives."""
    tasks, per_host = _number(description, "num_tasks"), _number(description, "ntasks_per_node")
    least, per_gpu = _number(description, "min_nodes"), _number(description, "ntasks_per_tres")
    in_job, on_host, for_task = _gpu_counts(description)
    several_gpus = in_job is not None and in_job > 1
    most = _number(description, "max_nodes")
    if in_job and on_host:
        least = most = ceil_div(in_job, on_host)
    elif in_job and most:  # each host gets a GPU
        most = max(min(most, in_job), least or 1)
    if for_task:
        tasks = tasks or (in_job and ceil_div(in_job, for_task))
        per_host = per_host or (on_host and ceil_div(on_host, for_task))
    if description.get("req_nodes") and not (most or tasks or several_gpus):
        most = least
    hosts = _hosts(tasks, per_host, least or 1, most, several_gpus=several_gpus)
    gpus: Amount = in_job or (times(hosts, on_host) if on_host else ABSENT)
    all_tasks: Amount
    if tasks:
        all_tasks = tasks
    elif per_gpu:
        all_tasks = times(gpus, per_gpu)
    elif several_gpus and not (per_host or least):
        all_tasks = 1
    else:
        all_tasks = times(hosts, per_host or 1)
    if gpus is ABSENT:
        gpus = _gpus_from_tasks(all_tasks, for_task, per_gpu if tasks else None)
    return _Shape(
        tasks=all_tasks if isinstance(all_tasks, int) else UNKNOWN,
        hosts=hosts,
        least_hosts=_least_hosts(tasks, per_host, least),
        gpus=gpus,
        gpus_each=in_job or on_host or for_task or 0,
        gpus_per_host=bool(on_host) and not in_job,
    )


def _gpu_counts(description: Description) -> tuple[Optional[int], Optional[int], Optional[int]]:
    """Return the GPUs that are asked for the whole job, for each host and for each task."""
    in_job, on_host, on_socket, for_task = [gpu_count(description.get(f"tres_per_{scope}")) for scope in _SCOPES]
    if on_socket and not on_host:
        on_host = on_socket * (_number(description, "sockets_per_node") or 1)
    return in_job, on_host, for_task


def _hosts(
    tasks: Optional[int], per_host: Optional[int], least: int, most: Optional[int], *, several_gpus: bool
) -> Amount:
    """Return the number of hosts, or UNKNOWN if Slurm is free to choose it."""
    if least == most:
        return least
    # Given only --ntasks-per-node, sbatch fills in the tasks of one host.
    if tasks == 1 or (tasks is not None and tasks == per_host and least == 1):
        return 1
    return UNKNOWN if tasks or most or least > 1 or several_gpus else 1


def _least_hosts(tasks: Optional[int], per_host: Optional[int], least: Optional[int]) -> int:
    return max(least or 1, ceil_div(tasks or 1, per_host) if per_host else 1)


def _gpus_from_tasks(tasks: Amount, gpus_per_task: Optional[int], tasks_per_gpu: Optional[int]) -> Amount:
    gpus = times(tasks, gpus_per_task) if gpus_per_task else ABSENT
    if gpus is ABSENT and tasks_per_gpu and isinstance(tasks, int):
        return ceil_div(tasks, tasks_per_gpu)
    return gpus


def _cpus(description: Description, shape: _Shape) -> tuple[Amount, Optional[str]]:
    """Return the job's total of CPUs, with the reason if it cannot be changed."""
    if _number(description, "shared") == 0:
        return UNKNOWN, "it asks for whole nodes"
    if per_gpu := gpu_count(description.get("cpus_per_tres")):
        return times(shape.gpus, per_gpu) if shape.gpus is not ABSENT else UNKNOWN, _FOLLOW_GPUS
    cpus = times(shape.tasks, _number(description, "cpus_per_task") or 1)
    if not isinstance(cpus, int):
        return UNKNOWN, "its number of tasks is open"
    if (_number(description, "min_cpus") or cpus) < cpus:
        return UNKNOWN, "it overcommits its CPUs"
    if (floor := (_number(description, "pn_min_cpus") or 1) * shape.least_hosts) > cpus:
        return floor, "it sets a minimum of CPUs for each node"
    return cpus, None


def _memory(description: Description, shape: _Shape) -> tuple[str, Optional[int], MemoryBasis]:
    """Return the field in which the user gave the memory, its value, and whether that is per GPU, CPU or host.

    A rewrite keeps the field, since a change of it can fail inside the job.
    """
    if per_gpu := gpu_count(description.get("mem_per_tres")):
        return "mem_per_tres", per_gpu, MemoryBasis("gpus", number(shape.gpus) or 0)
    if (per_cpu := _number(description, "min_mem_per_cpu")) is not None:
        return "min_mem_per_cpu", per_cpu, MemoryBasis("cpus")
    per_host = _number(description, "min_mem_per_node")
    if per_host is None and shape.hosts is UNKNOWN:
        return "min_mem_per_cpu", None, MemoryBasis("cpus")
    return "min_mem_per_node", per_host, MemoryBasis("host")


def _total(each_mib: Optional[int], basis: MemoryBasis, shape: Resources) -> Amount:
    if not each_mib:
        return ABSENT if each_mib is None else UNLIMITED
    return times(each_mib, basis.parts(shape) or UNKNOWN)


@functools.lru_cache(maxsize=1024)
def _read_amounts(
    amounts: tuple[tuple[str, str], ...], batch: bool
) -> tuple[_Shape, Resources, Notation, str, Optional[int]]:
    """Read the numbers of a job description. This is cached, since the jobs of a sweep all have the same."""
    description = dict(amounts)
    shape = _shape(description)
    cpus, cpus_fixed = _cpus(description, shape)
    field, each, basis = _memory(description, shape)
    minutes = _number(description, "time_limit")
    walltime: Amount = ABSENT
    if minutes is not None:
        walltime = UNLIMITED if minutes in (0, INFINITE) else minutes * 60
    reservation = _total(each, basis, Resources(cpus, hosts=shape.hosts))
    heterogeneous = _number(description, "het_job_offset") is not None
    fixed = [("cpus", cpus_fixed)] if cpus_fixed else []
    if heterogeneous:
        fixed += [(name, "it is part of a heterogeneous job") for name in ("cpus", "reservation_mib", "hosts")]
    tasks_per_host = _number(description, "ntasks_per_node")
    if description.get("req_nodes") or not _number(description, "num_tasks") or tasks_per_host:
        fixed.append(("hosts", "its tasks are laid out by node"))
    if basis.per == "gpus" and not basis.count:
        fixed.append(("reservation_mib", "its number of GPUs is open"))
    if reason := _why_gpus_are_fixed(description, heterogeneous):
        fixed.append(("gpus", reason))
    notation = Notation(
        reservation=basis,
        cpu_step=number(shape.tasks) or 1,
        cpus_stated=bool(_number(description, "cpus_per_task") or tasks_per_host) or shape.tasks != 1,
        least_hosts=shape.least_hosts,
        on_one_host=(_total(each, basis, Resources(cpus)), ABSENT) if shape.hosts is UNKNOWN else None,
        fixed=tuple(fixed),
        cpus_may_shrink=batch,  # srun asks for its CPUs again when it starts the step, and would fail
        gpus_each=shape.gpus_each,
        gpus_per_host=shape.gpus_per_host,
        cpus_per_gpu=cpus_fixed == _FOLLOW_GPUS and not heterogeneous,
        tasks_per_host=tasks_per_host,
    )
    on_each = each if each and basis.per == "host" and shape.hosts is UNKNOWN else ABSENT
    resources = Resources(cpus, reservation, ABSENT, walltime, shape.hosts, on_each, shape.gpus)
    return shape, resources, notation, field, each


def _why_gpus_are_fixed(description: Description, heterogeneous: bool) -> Optional[str]:
    if not (entries := gpu_entries(description)):
        return None
    follows = any(gpu_count(description.get(field)) for field in ("cpus_per_tres", "mem_per_tres"))
    if follows or _number(description, "ntasks_per_tres"):
        return "its CPUs, memory or tasks follow its GPUs"
    if heterogeneous or entries[1:] or gpu_count(description.get("tres_per_socket")):
        return "they are not one number for the job, each node or each task"
    return None


def read_job(description: Description, work: Work, site: Site) -> SlurmJob:
    """Read a job description. Raises Unreadable for a count that is no number."""
    shared = [item for item in description.items() if item[0] not in _OF_ONE_JOB]
    key = (id(site), work.text is None, *shared)
    if known := _READ.get(key):
        return changed(known[1], request=changed(known[1].request, work=work), description=description)
    job = _read_anew(description, work, site)
    if sum(map(len, description.values())) <= _MAX_CACHED:
        # The site stays alive, since the key holds its id. The work may be long.
        _READ.keep(key, (site, changed(job, request=changed(job.request, work=None))))
    return job


def _read_anew(description: Description, work: Work, site: Site) -> SlurmJob:
    batch = work.text is not None
    amounts = tuple([item for item in description.items() if item[0] not in _NAMES])
    read = _read_amounts if sum([len(value) for _, value in amounts]) <= _MAX_CACHED else _read_amounts.__wrapped__
    shape, resources, notation, field, each = read(amounts, batch)
    heterogeneous = _number(description, "het_job_offset") is not None
    whole_nodes = "it asks for whole nodes" if _number(description, "shared") == 0 else None
    as_shared = read(tuple([item for item in amounts if item[0] != "shared"]), batch) if whole_nodes else None
    layout = [word for field, word in _LAYOUT.items() if _number(description, field)]
    request = Request(
        scheduler="slurm",
        resources=resources,
        work=work,
        notation=notation,
        placement=read_placement(description, number(shape.hosts), site),
        project=description["account"][:4096] if "account" in description else None,
        interactive=not batch and not heterogeneous,
        holds_licence=bool(description.get("licenses")),
        keeps_request="it is part of a heterogeneous job" if heterogeneous else whole_nodes,
        has_time_estimate=bool(_number(description, "time_min")),
        rerunnable={"0": False, "1": True}.get(description.get("requeue", "")),
        gpu_types=() if shape.gpus is ABSENT else distinct_names(entry["type"] for entry in gpu_entries(description)),
        layout=frozenset([*layout, "host_list"] if description.get("req_nodes") else layout),
        default_project=description.get("default_account", "")[:256] or None,
        if_shared=as_shared[1:3] if as_shared and not heterogeneous else None,
    )
    return SlurmJob(request, description, field, each)


def with_default_memory(job: SlurmJob, site: Site, queues: Optional[tuple[str, ...]] = None) -> Optional[SlurmJob]:
    """Return the job with the default memory of its partitions, or of `queues`. None if they have no common one."""
    by_partition = {entry.partition: entry for entry in site.slurm.config.default_memory} if site.slurm.config else {}
    defaults = [by_partition.get(name) for name in queues or job.request.placement.queues]
    distinct = {entry and replace(entry, partition="") for entry in defaults}
    default, description = distinct.pop() if len(distinct) == 1 else None, job.description
    if default is None:
        return None
    gpus = _GPU_NAME.search(",".join(description.get(f"tres_per_{scope}", "") for scope in _SCOPES))
    if gpus and default.per_gpu:
        stated = {"mem_per_tres": f"{gpus[0]}:{default.per_gpu}"}
    elif default.per_cpu:
        stated = {"min_mem_per_cpu": str(default.per_cpu)}
    elif default.per_host:
        stated = {"min_mem_per_node": str(default.per_host)}
    else:
        return None
    read = read_job({**description, **stated}, job.request.work, site)
    request = replace(
        job.request, resources=read.request.resources, notation=read.request.notation, default_memory=True
    )
    return replace(read, request=request)


def modifications(job: SlurmJob, granted: Resources) -> dict[str, str]:
    """Return the fields of the job description that the grant changes."""
    asked, notation, description = job.request.resources, job.request.notation, job.description
    changes: dict[str, str] = {}
    if granted.cpus != asked.cpus and isinstance(granted.cpus, int):
        changes.update(_cpu_changes(job, granted.cpus, number(granted.gpus) or 1))
    if granted.hosts != asked.hosts:
        changes.update(min_nodes=str(granted.hosts), max_nodes=str(granted.hosts))
    if notation.gpus_each and (gpus_each := notation.written_gpus(asked, granted)) != notation.gpus_each:
        field = next(f"tres_per_{scope}" for scope in _SCOPES if gpu_count(description.get(f"tres_per_{scope}")))
        changes[field] = with_gpu_count(changes.get(field, description[field]), gpus_each)
    total = granted.reservation_mib
    if isinstance(total, int) and total != _total(job.memory_each_mib, notation.reservation, granted):
        each = str(notation.reservation.each(total, granted))
        if job.memory_field == "mem_per_tres":
            each = re.sub(r"\d+$", each, description.get("mem_per_tres", ""))
        changes[job.memory_field] = each
    if granted.reservation_mib is UNKNOWN and granted.host_reservation_mib != asked.host_reservation_mib:
        changes[job.memory_field] = str(granted.host_reservation_mib)
    if granted.walltime_s != asked.walltime_s and isinstance(granted.walltime_s, int):
        minutes = granted.walltime_s // 60
        changes["time_limit"] = str(minutes)
        if (_number(description, "time_min") or 0) > minutes:
            changes["time_min"] = str(minutes)
    return changes


def _cpu_changes(job: SlurmJob, cpus: int, gpus: int) -> dict[str, str]:
    notation, description = job.request.notation, job.description
    if notation.cpus_per_gpu:
        return {"cpus_per_tres": with_gpu_count(description["cpus_per_tres"], cpus // gpus)}
    # Slurm takes the largest of what these three imply, so all must change.
    per_task = cpus // notation.cpu_step
    per_host = per_task * (_number(description, "ntasks_per_node") or 1)
    changes = {"cpus_per_task": str(per_task), "min_cpus": str(cpus), "pn_min_cpus": str(per_host)}
    if TASK_CPUS.search(description.get("tres_per_task", "")):  # since 23.11
        changes["tres_per_task"] = TASK_CPUS.sub(rf"\g<1>{per_task}", description["tres_per_task"])
    return changes


def gpu_count(text: Optional[str]) -> Optional[int]:
    """Return the sum of the GPU entries in a TRES string, or None if it is 0."""
    if not text:
        return None
    return sum(int(entry["count"] or 1) for entry in _GPU_ENTRY.finditer(text)) or None


def gpu_entries(description: Mapping[str, str]) -> list[re.Match[str]]:
    """Return the entries that ask for at least one GPU, in any scope."""
    found = (entry for scope in _SCOPES for entry in _GPU_ENTRY.finditer(description.get(f"tres_per_{scope}", "")))
    return [entry for entry in found if int(entry["count"] or 1)]


def with_gpu_count(text: str, number: int) -> str:
    return _GPU_ENTRY.sub(lambda entry: f"{entry['name']}{entry['sign'] or ':'}{number}", text)


def gpu_variables(changes: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Return new values for the job's GPU variables, which have to follow these changes to its description."""
    return {
        name: re.sub(r"\d+$", str(gpu_count(changes[field])), inherited[name])
        for field, name in _GPU_VARIABLES.items()
        if gpu_count(changes.get(field)) and inherited.get(name)
    }
