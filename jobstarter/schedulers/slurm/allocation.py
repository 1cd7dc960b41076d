"""Works out what a Slurm job has on this node, from its variables or else from slurmctld."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from jobcore.resources import number
from jobcore.schedulers.traits import SLURM
from jobcore.site.model import Site
from jobcore.tag import Keeping, OwnMemory, Tag
from jobcore.units import ceil_div
from jobstarter.allocation import Allocation, integer, is_ceiling_asked
from jobstarter.cgroups import hierarchy
from jobstarter.schedulers.slurm import controller
from jobstarter.schedulers.slurm.controller import SlurmJob

_YEAR_S = 365 * 86400  # Slurm puts the end of a job that has no time limit this far off


def is_step(environment: Mapping[str, str]) -> bool:
    """Return whether these are the variables of a step of srun. Slurm 26.05 gives the script a negative step id."""
    return environment.get("SLURM_STEP_ID", "").isdigit()


def from_variables(allocation: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
    """Complete the allocation from a task's variables. Where they cannot be trusted, the result is `in_doubt`."""
    job, attempt = environment["SLURM_JOB_ID"], integer(environment, "SLURM_RESTART_COUNT") or 0
    steps = {step for _, path in hierarchy.membership(pid) for step in re.findall(r"/step_([^/]+)", path)}
    leads, tag = "batch" in steps if steps else not is_step(environment), allocation.tag
    allocation = replace(
        allocation,
        id=f"slurm.{allocation.uid}.{job}.{attempt}.{allocation.decision_id or ''}",
        scheduler=SLURM.name,
        job_id=job,
        restarted=attempt > 0,
        restarts=attempt,
        hosts=integer(environment, "SLURM_JOB_NUM_NODES") or 1,
        leads=leads,
        cpus=integer(environment, "SLURM_CPUS_ON_NODE") or 1,
        cpus_told=leads and bool(integer(environment, "SLURM_CPUS_ON_NODE")),
        node=environment.get("SLURMD_NODENAME", ""),
        own_memory=_own_memory(tag) if tag and tag.enforced else None,
        time_limit_s=_time_limit_s(environment),
    )
    return _with_told_memory(_with_told_element(allocation, environment), environment, site)


def _time_limit_s(environment: Mapping[str, str]) -> Optional[int]:
    """Return the job's time limit, or None if it has none. Slurm has told it since 23.02."""
    start, end = integer(environment, "SLURM_JOB_START_TIME"), integer(environment, "SLURM_JOB_END_TIME")
    return end - start if start and end and 0 < end - start < _YEAR_S else None


def _with_told_element(allocation: Allocation, environment: Mapping[str, str]) -> Allocation:
    """Return the allocation as the element of an array that the variables name, if they name one."""
    array, index = integer(environment, "SLURM_ARRAY_JOB_ID"), integer(environment, "SLURM_ARRAY_TASK_ID")
    if not array or index is None:
        return allocation
    # Slurm never clears these two, so a job that an element submits inherits them. job_submit.lua marks an array.
    if str(array) == allocation.job_id or (allocation.leads and environment.get("JOBFIT_ARRAY")):
        return _as_element(allocation, (array, index))
    return replace(allocation, in_doubt=True)


def _with_told_memory(allocation: Allocation, environment: Mapping[str, str], site: Site) -> Allocation:
    """Return the allocation with the memory that the variables show, or in doubt if they do not show the job's."""
    leads, tag = allocation.leads, allocation.tag
    # A step's variables show the step's memory. A job inherits those of one that submits it, and Slurm replaces only
    # the one in which the job itself has asked, so the tag has to say which that is.
    per = tag.memory_per if tag and leads else None
    each = integer(environment, {"host": "SLURM_MEM_PER_NODE", "cpus": "SLURM_MEM_PER_CPU"}.get(per or "", ""))
    if each:
        return with_slurm_memory(allocation, each * (allocation.cpus if per == "cpus" else 1), site)
    doubtful = replace(
        allocation,
        reservation_mib=allocation.reservation_mib if leads and allocation.hosts == 1 else None,
        in_doubt=allocation.in_doubt or allocation.enforced,
    )
    return with_slurm_memory(doubtful, None, site, integer(environment, "SLURM_GPUS_ON_NODE"))


def _as_element(allocation: Allocation, element: tuple[int, int]) -> Allocation:
    array, index = element
    return replace(allocation, aliases=(f"{array}_{index}", str(array)), element=index)


def _own_memory(tag: Tag) -> Optional[OwnMemory]:
    """Return the memory that the user asked for.

    With a tag from before `own_memory`, only a job on one host can have been lowered.
    """
    if tag.controls.own_memory or (number(tag.granted.hosts) or 0) != 1:
        return tag.controls.own_memory
    return OwnMemory(max(tag.requested.memory_mib or 0, tag.controls.ceiling_mib or 0))


def with_slurm_memory(allocation: Allocation, mib: Optional[int], site: Site, gpus: Optional[int] = None) -> Allocation:
    """Return the allocation with its reservation, own request and ceiling on this node.

    `mib` is Slurm's figure for this node. It takes the place of the tag's reservation, which the owner may have
    changed.
    """
    own, controls = allocation.own_memory, allocation.controls
    parts = {"cpus": allocation.cpus, "gpus": gpus or 1}.get(own.per, 1) if own else 0
    own_mib = max(_own_each_mib(allocation, own, mib) * parts, mib or 0) or None if own else None
    asked = (own and own.keeping is Keeping.WATCH) or is_ceiling_asked(allocation, site)
    ceiling = own_mib
    if controls.ceiling_mib and not controls.ceiling_is_limit and not controls.own_memory:
        ceiling = controls.ceiling_mib
    held = asked and site.node.ceilings and not site.slurm.constrain_ram
    return replace(
        allocation,
        reservation_mib=mib or allocation.reservation_mib,
        own_mib=own_mib,
        ceiling_mib=ceiling if held else None,
    )


def _own_each_mib(allocation: Allocation, own: OwnMemory, mib: Optional[int]) -> int:
    """Return the job's own memory for each of the hosts, GPUs or CPUs that it has. `mib` is Slurm's figure here.

    Memory for each CPU is recorded for the CPUs that the decision granted. The job may have more by now: its own
    back, or those that Slurm adds under MaxMemPerCPU. Neither adds to its memory.
    """
    tag = allocation.tag
    granted = number(tag.granted.cpus) if tag else None
    if own.per != "cpus" or not (tag and granted):
        return own.each_mib
    cpus = granted * _added_cpus_factor(allocation, ceil_div(tag.granted.memory_mib or 0, granted), granted, mib)
    if tag.own_cpus and tag.own_cpus <= allocation.cpus:
        cpus = max(cpus, tag.own_cpus)
    return ceil_div(own.each_mib * granted, cpus)


def _added_cpus_factor(allocation: Allocation, granted_each_mib: int, granted_cpus: int, mib: Optional[int]) -> int:
    """Return the whole number by which MaxMemPerCPU has multiplied the CPUs and divided the memory for each, or 1.

    A job that has more CPUs for another reason, such as whole cores, has the same memory for each, and so gets 1.
    """
    each_mib = (mib or 0) // allocation.cpus
    if not 0 < each_mib < granted_each_mib:
        return 1
    factor = ceil_div(granted_each_mib, each_mib)
    is_split = (
        ceil_div(granted_each_mib, factor) == each_mib and allocation.cpus * allocation.hosts >= granted_cpus * factor
    )
    return factor if is_split else 1


def with_slurm_job(allocation: Allocation, job: SlurmJob, site: Site) -> Allocation:
    """Return the allocation as slurmctld corrects it. A step's environment may hold another job's tag."""
    tag = allocation.tag if job.decision_id in (None, allocation.decision_id) else None
    decision_id = job.decision_id or (tag.decision_id if tag else None)
    own = job.own_memory or (allocation.own_memory if tag and (job.decision_id or allocation.leads) else None)
    if tag and not tag.enforced:
        own = None
    parts = round(job.reservation_mib / job.each_mib) if job.reservation_mib and job.each_mib else None
    allocation = replace(
        allocation,
        id=f"{allocation.id.rpartition('.')[0]}.{decision_id or ''}",
        tag=tag,
        decision_id=decision_id,
        own_memory=own,
        reservation_mib=job.reservation_mib,
        cpus=parts if parts and own and own.per == "cpus" else allocation.cpus,
        in_doubt=False,
    )
    if job.element:
        allocation = _as_element(allocation, job.element)
    return with_slurm_memory(allocation, job.reservation_mib, site, parts)


def ask_slurm(allocation: Allocation, site: Site) -> Allocation:
    """Complete an allocation that is in doubt. This waits for slurmctld."""
    job = controller.ask(site, allocation.job_id, allocation.uid, allocation.node)
    return with_slurm_job(allocation, job, site) if job else allocation
