"""Between Slurm's job description, as job_submit.lua sends it, and the neutral request."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Optional

from esub.request import Request, Unreadable, Work
from esub.slurm import gpus as gres
from esub.slurm.placement import read_placement
from jobcore.notation import MemoryBasis, Notation
from jobcore.resources import ABSENT, UNKNOWN, UNLIMITED, Amount, Resources, number, times
from jobcore.site.model import Site
from jobcore.units import ceil_div

INFINITE = 0xFFFFFFFF
_NO_VALUE = (0xFFFE, 0xFFFFFFFE)
_SHORT_FIELDS = ("cpus_per_task", "pn_min_cpus", "ntasks_per_node", "ntasks_per_tres", "shared", "sockets_per_node")
_GPU_NAME = re.compile(r"(?:gres[:/])?gpu\b")
_TASK_CPUS = re.compile(r"((?:^|,)cpu[:=])\d+")
_NAMES = frozenset(
    """name work_dir account default_account partition default_partition admin_comment features qos wckey mail_user
    reservation""".split()
)
_LAYOUT = {"min_nodes": "hosts", "num_tasks": "tasks", "ntasks_per_node": "tasks"}
_FOLLOW_GPUS = "its CPUs follow its GPUs"
_MAX_CACHED = 4096
Description = Mapping[str, str]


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
    unset = not field.startswith("min_mem") and value == _NO_VALUE[field not in _SHORT_FIELDS]
    return None if unset else value


def _gpus(description: Description, field: str) -> Optional[int]:
    return gres.count(description.get(field))


@dataclass(frozen=True)
class _Shape:
    tasks: Amount
    hosts: Amount
    least_hosts: int
    gpus: Amount
    gpus_each: int
    gpus_per_host: bool


def _shape(description: Description) -> _Shape:
    tasks, per_host = _number(description, "num_tasks"), _number(description, "ntasks_per_node")
    least, most = _number(description, "min_nodes"), _number(description, "max_nodes")
    in_job, on_host, on_socket, for_task = (_gpus(description, f"tres_per_{scope}") for scope in gres.SCOPES)
    if on_socket and not on_host:
        on_host = on_socket * (_number(description, "sockets_per_node") or 1)
    per_gpu = _number(description, "ntasks_per_tres")
    # Given only --ntasks-per-node, sbatch fills in the tasks of one host.
    fills_one = tasks == 1 or (tasks is not None and tasks == per_host and (least or 1) == 1)
    hosts: Amount = UNKNOWN
    if most and (least or 1) == most:
        hosts = most
    elif fills_one or not (tasks or most or (least or 1) > 1 or (in_job or 1) > 1):
        hosts = 1
    gpus: Amount = in_job or (times(hosts, on_host) if on_host else ABSENT)
    all_tasks = tasks or (times(gpus, per_gpu) if per_gpu else times(hosts, per_host or 1))
    if not tasks and not per_gpu and not per_host and not least and (in_job or 1) > 1:
        all_tasks = 1
    if gpus is ABSENT and for_task:
        gpus = times(all_tasks, for_task)
    if gpus is ABSENT and tasks and per_gpu:
        gpus = ceil_div(tasks, per_gpu)
    least_hosts = max(least or 1, ceil_div(tasks or 1, per_host) if per_host else 1)
    each = in_job or on_host or for_task or 0
    return _Shape(
        all_tasks if isinstance(all_tasks, int) else UNKNOWN,
        hosts,
        least_hosts,
        gpus,
        each,
        bool(on_host and not in_job),
    )


def _cpus(description: Description, shape: _Shape) -> tuple[Amount, Optional[str]]:
    """The total, and why it cannot be changed."""
    if _number(description, "shared") == 0:
        return UNKNOWN, "it asks for whole nodes"
    if per_gpu := _gpus(description, "cpus_per_tres"):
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
    """Which of the three kinds the user chose. A rewrite keeps it, since a change of kind can fail inside the job."""
    if per_gpu := _gpus(description, "mem_per_tres"):
        return "mem_per_tres", per_gpu, MemoryBasis("gpus", number(shape.gpus) or 0)
    if (per_cpu := _number(description, "min_mem_per_cpu")) is not None:
        return "min_mem_per_cpu", per_cpu, MemoryBasis("cpus")
    per_host = _number(description, "min_mem_per_node")
    if per_host is None and shape.hosts is UNKNOWN:
        return "min_mem_per_cpu", None, MemoryBasis("cpus")
    return "min_mem_per_node", per_host, MemoryBasis("host")


def _total(each_mib: Optional[int], share: MemoryBasis, shape: Resources) -> Amount:
    if not each_mib:
        return ABSENT if each_mib is None else UNLIMITED
    return times(each_mib, share.parts(shape) or UNKNOWN)


@functools.lru_cache(maxsize=1024)
def _read_amounts(
    amounts: tuple[tuple[str, str], ...], batch: bool
) -> tuple[_Shape, Resources, Notation, str, Optional[int]]:
    """Cached, since the jobs of a sweep differ only in other things."""
    description = dict(amounts)
    shape = _shape(description)
    cpus, cpus_fixed = _cpus(description, shape)
    field, each, share = _memory(description, shape)
    minutes = _number(description, "time_limit")
    walltime: Amount = ABSENT if minutes is None else UNLIMITED if minutes in (0, INFINITE) else minutes * 60
    reservation = _total(each, share, Resources(cpus, hosts=shape.hosts))
    heterogeneous = _number(description, "het_job_offset") is not None
    fixed = [("cpus", cpus_fixed)] if cpus_fixed else []
    if heterogeneous:
        fixed += [(name, "it is part of a heterogeneous job") for name in ("cpus", "reservation_mib", "hosts")]
    if (
        description.get("req_nodes")
        or not _number(description, "num_tasks")
        or "ntasks_per_node" in _given(description)
    ):
        fixed.append(("hosts", "its tasks are laid out by node"))
    if share.per == "gpus" and not share.count:
        fixed.append(("reservation_mib", "its number of GPUs is open"))
    if reason := _why_gpus_are_fixed(description, heterogeneous):
        fixed.append(("gpus", reason))
    notation = Notation(
        reservation=share,
        cpu_step=number(shape.tasks) or 1,
        cpus_stated=bool(_given(description) & {"cpus_per_task", "ntasks_per_node"}) or shape.tasks != 1,
        least_hosts=shape.least_hosts,
        on_one_host=(_total(each, share, Resources(cpus)), ABSENT) if shape.hosts is UNKNOWN else None,
        fixed=tuple(fixed),
        cpus_may_shrink=batch,  # srun asks for its CPUs again when it starts the step, and would fail
        gpus_each=shape.gpus_each,
        gpus_per_host=shape.gpus_per_host,
        cpus_per_gpu=cpus_fixed == _FOLLOW_GPUS and not heterogeneous,
        tasks_per_host=_number(description, "ntasks_per_node"),
    )
    on_each = each if each and share.per == "host" and shape.hosts is UNKNOWN else ABSENT
    return (
        shape,
        Resources(cpus, reservation, ABSENT, walltime, shape.hosts, on_each, shape.gpus),
        notation,
        field,
        each,
    )


def _why_gpus_are_fixed(description: Description, heterogeneous: bool) -> Optional[str]:
    if not (entries := gres.entries(description)):
        return None
    follows = any(_gpus(description, field) for field in ("cpus_per_tres", "mem_per_tres"))
    if follows or _number(description, "ntasks_per_tres"):
        return "its CPUs, memory or tasks follow its GPUs"
    if heterogeneous or entries[1:] or _gpus(description, "tres_per_socket"):
        return "they are not one number for the job, each node or each task"
    return None


def read_job(description: Description, work: Work, site: Site) -> SlurmJob:
    """Raises Unreadable for a count that is no number."""
    batch = work.text is not None
    amounts = tuple([item for item in description.items() if item[0] not in _NAMES])
    read = _read_amounts if sum([len(value) for _, value in amounts]) <= _MAX_CACHED else _read_amounts.__wrapped__
    shape, resources, form, field, each = read(amounts, batch)
    heterogeneous = _number(description, "het_job_offset") is not None
    whole_nodes = "it asks for whole nodes" if _number(description, "shared") == 0 else None
    as_shared = read(tuple([item for item in amounts if item[0] != "shared"]), batch) if whole_nodes else None
    layout = [word for field, word in _LAYOUT.items() if _number(description, field)]
    request = Request(
        scheduler="slurm",
        resources=resources,
        work=work,
        notation=form,
        placement=read_placement(description, number(shape.hosts), site),
        project=description["account"][:4096] if "account" in description else None,
        interactive=not batch and not heterogeneous,
        holds_licence=bool(description.get("licenses")),
        keeps_request="it is part of a heterogeneous job" if heterogeneous else whole_nodes,
        rerunnable={"0": False, "1": True}.get(description.get("requeue", "")),
        gpu_types=() if shape.gpus is ABSENT else gres.types(description),
        layout=frozenset([*layout, "host_list"] if description.get("req_nodes") else layout),
        default_project=description.get("default_account", "")[:256] or None,
        if_shared=as_shared[1:3] if as_shared and not heterogeneous else None,
    )
    return SlurmJob(request, description, field, each)


def with_default_memory(job: SlurmJob, site: Site, queues: Optional[tuple[str, ...]] = None) -> Optional[SlurmJob]:
    """The job as if it had asked for the default of its partition, or of `queues`. None if that is not one amount."""
    by_partition = {entry.partition: entry for entry in site.slurm.config.default_memory} if site.slurm.config else {}
    defaults = [by_partition.get(name) for name in queues or job.request.placement.queues]
    distinct = {entry and replace(entry, partition="") for entry in defaults}
    default, description = distinct.pop() if len(distinct) == 1 else None, job.description
    if default is None:
        return None
    gpus = _GPU_NAME.search(",".join(description.get(f"tres_per_{scope}", "") for scope in gres.SCOPES))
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


def _given(description: Description) -> set[str]:
    return {field for field in ("cpus_per_task", "ntasks_per_node") if _number(description, field)}


def modifications(job: SlurmJob, granted: Resources) -> dict[str, str]:
    """The fields of the job description that change."""
    asked, notation, description = job.request.resources, job.request.notation, job.description
    changes: dict[str, str] = {}
    if granted.cpus != asked.cpus and isinstance(granted.cpus, int) and notation.cpus_per_gpu:
        per_gpu = granted.cpus // (number(granted.gpus) or 1)
        changes["cpus_per_tres"] = gres.with_count(description["cpus_per_tres"], per_gpu)
    elif granted.cpus != asked.cpus and isinstance(granted.cpus, int):
        # Slurm takes the largest of what these three imply, so all must change.
        per_task = granted.cpus // notation.cpu_step
        per_host = per_task * (_number(description, "ntasks_per_node") or 1)
        changes.update(cpus_per_task=str(per_task), min_cpus=str(granted.cpus), pn_min_cpus=str(per_host))
        if _TASK_CPUS.search(description.get("tres_per_task", "")):  # since 23.11
            changes["tres_per_task"] = _TASK_CPUS.sub(rf"\g<1>{per_task}", description["tres_per_task"])
    if granted.hosts != asked.hosts:
        changes.update(min_nodes=str(granted.hosts), max_nodes=str(granted.hosts))
    if (gpus_each := notation.written_gpus(asked, granted)) != notation.gpus_each:
        field = next(f"tres_per_{scope}" for scope in gres.SCOPES if _gpus(description, f"tres_per_{scope}"))
        changes[field] = gres.with_count(changes.get(field, description[field]), gpus_each)
    total = granted.reservation_mib
    if isinstance(total, int) and total != _total(job.memory_each_mib, notation.reservation, granted):
        each = str(notation.reservation.each(total, granted))
        gpu_form = re.sub(r"\d+$", each, description.get("mem_per_tres", ""))
        changes[job.memory_field] = gpu_form if job.memory_field == "mem_per_tres" else each
    if granted.reservation_mib is UNKNOWN and granted.host_reservation_mib != asked.host_reservation_mib:
        changes[job.memory_field] = str(granted.host_reservation_mib)
    if granted.walltime_s != asked.walltime_s and isinstance(granted.walltime_s, int):
        minutes = granted.walltime_s // 60
        changes["time_limit"] = str(minutes)
        if (_number(description, "time_min") or 0) > minutes:
            changes["time_min"] = str(minutes)
    return changes
