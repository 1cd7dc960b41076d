"""Who a job is and what it is held to, from its tag and from what its scheduler says."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Optional

from jobcache.resources import number
from jobcache.site import Site
from jobcache.tag import Controls, Keeping, OwnMemory, Tag
from jobcache.units import MIB, ceil_div
from jobstarter import cgroups
from jobstarter.kernel import procfs
from jobstarter.schedulers.slurm import controller
from jobstarter.schedulers.slurm.controller import SlurmJob


@dataclass(frozen=True)
class Allocation:
    id: str  # the same on every host of the job
    part: str
    uid: int
    scheduler: str
    job_id: str
    started: float
    aliases: tuple[str, ...] = ()
    hosts: int = 1
    leads: bool = True
    tag: Optional[Tag] = None
    decision_id: Optional[str] = None
    cpus: int = 1  # this and the next two are for this host
    reservation_mib: Optional[int] = None
    ceiling_mib: Optional[int] = None
    element: Optional[int] = None  # of an array
    attempt: Optional[int] = None  # of its walltime plan, from 0; None while that is not known
    restarted: bool = False
    steps: Optional[bool] = None  # whether it has started Slurm steps; None on another scheduler
    kill_wait_s: Optional[float] = None  # between the scheduler's signals; None for its default
    node: str = ""  # Slurm's name for this host
    own_memory: Optional[OwnMemory] = None
    own_mib: Optional[int] = None  # what that comes to on this host
    in_doubt: bool = False  # only slurmctld can say what the job has here

    @property
    def enforced(self) -> bool:
        return self.tag is None or self.tag.enforced

    @property
    def is_lowered(self) -> bool:
        """Whether Slurm sets aside less on this host than the job may use."""
        return 0 < (self.reservation_mib or 0) < (self.own_mib or 0)

    @property
    def controls(self) -> Controls:
        return self.tag.controls if self.tag else Controls()

    @property
    def walltime_s(self) -> Optional[int]:
        if self.tag and self.tag.attempts:
            return self.tag.attempts[-1 if self.attempt is None else min(self.attempt, len(self.tag.attempts) - 1)][0]
        return number(self.tag.granted.walltime_s) if self.tag else None


def integer(environment: Mapping[str, str], name: str) -> Optional[int]:
    """The variable as a number, or None if it is missing or anything else."""
    text = environment.get(name, "")
    return int(text) if re.fullmatch(r"\d{1,12}", text, re.A) else None


def issue(
    scheduler: str, uid: int, pid: int, environment: Mapping[str, str], tag: Optional[Tag], site: Site
) -> Allocation:
    """`scheduler` is slurm, lsf, or the id that `jobfit run` gave the job."""
    part = os.urandom(6).hex()
    job_id = scheduler if re.fullmatch(r"local-\d{1,12}", scheduler, re.A) else f"pid-{pid}"
    ticket = Allocation(
        part, part, uid, "local", job_id, time.time(), tag=tag, decision_id=tag.decision_id if tag else None
    )
    if tag:
        reservation, cpus = number(tag.granted.reservation_mib), number(tag.granted.cpus) or 1
        ticket = replace(ticket, cpus=cpus, reservation_mib=reservation, kill_wait_s=tag.controls.kill_wait_s)
        ticket = replace(ticket, ceiling_mib=tag.controls.ceiling_mib)
    if scheduler == "slurm" and integer(environment, "SLURM_JOB_ID"):
        return _on_slurm(ticket, pid, environment, site)
    if scheduler == "lsf" and integer(environment, "LSB_JOBID"):
        ticket = _on_lsf(ticket, pid, environment, site)
    return ticket if _is_ceiling_asked(ticket, site) else replace(ticket, ceiling_mib=None)


def _is_ceiling_asked(ticket: Allocation, site: Site) -> bool:
    """Whether the admin wants the sidecar to end this job at its ceiling. Only a valid tag shows it not in shadow."""
    if ticket.tag is None or not ticket.tag.enforced or not site.node.ceilings:
        return False
    controls = ticket.controls
    # A tag from before `ceiling_asked` shows the policy's `ceiling` as one that is not the job's limit.
    by_policy = controls.ceiling_asked or bool(controls.ceiling_mib and not controls.ceiling_is_limit)
    return by_policy or site.asks_for_ceilings(ticket.scheduler)


def _on_lsf(ticket: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
    job, index = environment["LSB_JOBID"], integer(environment, "LSB_JOBINDEX")
    pairs = re.findall(r"(\S+) (\d{1,9})\b", environment.get("LSB_MCPU_HOSTS", ""), re.A)
    hosts = len({host for host, _ in pairs}) or 1
    ceiling = ticket.ceiling_mib
    if ceiling and ticket.controls.ceiling_is_limit and (integer(environment, "LS_JOBPID") or 0) in procfs.lineage(pid):
        # bmod may have changed -M since the tag was made. LSF hands the present value to the job as RLIMIT_RSS,
        # unless there is none or LSF enforces it itself.
        limit = procfs.rss_limit(pid)
        tasks = sum(int(count) for _, count in pairs) if site.lsf.limit_per == "task" else 1
        ceiling = limit and max(ceiling, ceil_div(limit, MIB) * tasks)
    return replace(
        ticket,
        scheduler="lsf",
        job_id=f"{job}[{index}]" if index else job,
        aliases=(job,) if index else (),
        element=index or None,
        hosts=hosts,
        cpus=int(pairs[0][1]) if hosts > 1 else ticket.cpus,
        reservation_mib=ticket.reservation_mib if hosts == 1 else None,
        ceiling_mib=ceiling,
    )


def _on_slurm(ticket: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
    job, attempt = environment["SLURM_JOB_ID"], integer(environment, "SLURM_RESTART_COUNT") or 0
    array, element = integer(environment, "SLURM_ARRAY_JOB_ID"), integer(environment, "SLURM_ARRAY_TASK_ID")
    steps = {step for _, path in cgroups.membership(pid) for step in re.findall(r"/step_([^/]+)", path)}
    leads, tag = "batch" in steps if steps else "SLURM_STEP_ID" not in environment, ticket.tag
    ticket = replace(
        ticket,
        id=f"slurm.{ticket.uid}.{job}.{attempt}.{ticket.decision_id or ''}",
        scheduler="slurm",
        job_id=job,
        aliases=(f"{array}_{element}", str(array)) if array and element is not None else (),
        element=element,
        restarted=attempt > 0,
        hosts=integer(environment, "SLURM_JOB_NUM_NODES") or 1,
        leads=leads,
        steps=not leads,
        cpus=integer(environment, "SLURM_CPUS_ON_NODE") or 1,
        node=environment.get("SLURMD_NODENAME", ""),
        own_memory=_own_memory(tag) if tag and tag.enforced else None,
    )
    # A step's variables show the step's memory. A job inherits those of one that submits it, and Slurm replaces only
    # the one in which the job itself has asked, so the tag has to say which that is.
    per = tag.memory_per if tag and leads else None
    each = integer(environment, {"host": "SLURM_MEM_PER_NODE", "cpus": "SLURM_MEM_PER_CPU"}.get(per or "", ""))
    if each:
        return with_slurm_memory(ticket, each * (ticket.cpus if per == "cpus" else 1), site)
    doubtful = replace(
        ticket,
        reservation_mib=ticket.reservation_mib if leads and ticket.hosts == 1 else None,
        in_doubt=ticket.enforced,
    )
    return with_slurm_memory(doubtful, None, site, integer(environment, "SLURM_GPUS_ON_NODE"))


def _own_memory(tag: Tag) -> Optional[OwnMemory]:
    """A tag from before `own_memory` is of a job that was lowered only if it has one host."""
    if tag.controls.own_memory or (number(tag.granted.hosts) or 0) != 1:
        return tag.controls.own_memory
    return OwnMemory(max(tag.requested.memory_mib or 0, tag.controls.ceiling_mib or 0))


def with_slurm_memory(ticket: Allocation, mib: Optional[int], site: Site, gpus: Optional[int] = None) -> Allocation:
    """`mib` is Slurm's own figure for this node, and so the reservation: its owner may have changed that."""
    own, controls = ticket.own_memory, ticket.controls
    parts = {"cpus": ticket.cpus, "gpus": gpus or 1}.get(own.per, 1) if own else 0
    own_mib = max(own.each_mib * parts, mib or 0) or None if own else None
    asked = (own and own.keeping is Keeping.WATCH) or _is_ceiling_asked(ticket, site)
    ceiling = own_mib
    if controls.ceiling_mib and not controls.ceiling_is_limit and not controls.own_memory:
        ceiling = controls.ceiling_mib
    held = asked and site.node.ceilings and not site.slurm.constrain_ram
    return replace(
        ticket, reservation_mib=mib or ticket.reservation_mib, own_mib=own_mib, ceiling_mib=ceiling if held else None
    )


def with_slurm_job(ticket: Allocation, job: SlurmJob, site: Site) -> Allocation:
    """The ticket as slurmctld corrects it. A step's environment is its user's, and may hold another job's tag."""
    tag = ticket.tag if job.decision_id in (None, ticket.decision_id) else None
    decision_id = job.decision_id or (tag.decision_id if tag else None)
    own = job.own_memory or (ticket.own_memory if tag and (job.decision_id or ticket.leads) else None)
    parts = round(job.reservation_mib / job.each_mib) if job.reservation_mib and job.each_mib else None
    ticket = replace(
        ticket,
        id=f"{ticket.id.rpartition('.')[0]}.{decision_id or ''}",
        tag=tag,
        decision_id=decision_id,
        own_memory=own,
        reservation_mib=job.reservation_mib,
        cpus=parts if parts and own and own.per == "cpus" else ticket.cpus,
        in_doubt=False,
    )
    return with_slurm_memory(ticket, job.reservation_mib, site, parts)


def ask_slurm(ticket: Allocation, site: Site) -> Allocation:
    """Complete a ticket that is in doubt. This waits for slurmctld."""
    job = controller.ask(site, ticket.job_id, ticket.uid, ticket.node)
    return with_slurm_job(ticket, job, site) if job else ticket


# Released names.
Ticket = Allocation
