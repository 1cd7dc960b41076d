"""Who a job is and what it is held to, from its tag and from what its scheduler says."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Optional

from jobcache.resources import number
from jobcache.site import Site
from jobcache.tag import Controls, Tag
from jobcache.units import MIB, ceil_div
from jobstarter import cgroups, procfs

_SCONTROL_S = 20


@dataclass(frozen=True)
class Ticket:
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

    @property
    def enforced(self) -> bool:
        return self.tag is None or self.tag.enforced

    @property
    def controls(self) -> Controls:
        return self.tag.controls if self.tag else Controls()

    @property
    def walltime_s(self) -> Optional[int]:
        if self.tag and self.tag.attempts:
            return self.tag.attempts[-1 if self.attempt is None else min(self.attempt, len(self.tag.attempts) - 1)][0]
        return number(self.tag.granted.walltime_s) if self.tag else None


def _integer(environment: Mapping[str, str], name: str) -> Optional[int]:
    text = environment.get(name, "")
    return int(text) if re.fullmatch(r"\d{1,12}", text, re.A) else None


def issue(scheduler: str, uid: int, pid: int, environment: Mapping[str, str], tag: Optional[Tag], site: Site) -> Ticket:
    """`scheduler` is slurm, lsf, or the id that `jobfit run` gave the job."""
    part = os.urandom(6).hex()
    job_id = scheduler if re.fullmatch(r"local-\d{1,12}", scheduler, re.A) else f"pid-{pid}"
    ticket = Ticket(
        part, part, uid, "local", job_id, time.time(), tag=tag, decision_id=tag.decision_id if tag else None
    )
    if tag:
        reservation, cpus = number(tag.granted.reservation_mib), number(tag.granted.cpus) or 1
        ticket = replace(ticket, cpus=cpus, reservation_mib=reservation, ceiling_mib=tag.controls.ceiling_mib)
    if scheduler == "slurm" and _integer(environment, "SLURM_JOB_ID"):
        ticket = _on_slurm(ticket, pid, environment, site)
    elif scheduler == "lsf" and _integer(environment, "LSB_JOBID"):
        ticket = _on_lsf(ticket, pid, environment, site)
    return ticket if site.node.ceilings else replace(ticket, ceiling_mib=None)


def _on_lsf(ticket: Ticket, pid: int, environment: Mapping[str, str], site: Site) -> Ticket:
    job, index = environment["LSB_JOBID"], _integer(environment, "LSB_JOBINDEX")
    pairs = re.findall(r"(\S+) (\d{1,9})\b", environment.get("LSB_MCPU_HOSTS", ""), re.A)
    hosts = len({host for host, _ in pairs}) or 1
    ceiling = ticket.ceiling_mib
    if (
        ceiling
        and ticket.controls.ceiling_is_limit
        and (_integer(environment, "LS_JOBPID") or 0) in procfs.lineage(pid)
    ):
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


def _on_slurm(ticket: Ticket, pid: int, environment: Mapping[str, str], site: Site) -> Ticket:
    job, attempt = environment["SLURM_JOB_ID"], _integer(environment, "SLURM_RESTART_COUNT") or 0
    array, element = _integer(environment, "SLURM_ARRAY_JOB_ID"), _integer(environment, "SLURM_ARRAY_TASK_ID")
    steps = {step for _, path in cgroups.membership(pid) for step in re.findall(r"/step_([^/]+)", path)}
    ticket = replace(
        ticket,
        id=f"slurm.{ticket.uid}.{job}.{attempt}.{ticket.decision_id or ''}",
        scheduler="slurm",
        job_id=job,
        aliases=(f"{array}_{element}", str(array)) if array and element is not None else (),
        element=element,
        restarted=attempt > 0,
        hosts=_integer(environment, "SLURM_JOB_NUM_NODES") or 1,
        leads="batch" in steps if steps else "SLURM_STEP_ID" not in environment,
        cpus=_integer(environment, "SLURM_CPUS_ON_NODE") or 1,
    )
    if not ticket.leads:  # a step's variables show the step's memory, so the job's must be asked for
        return replace(ticket, reservation_mib=None, ceiling_mib=None)
    per_cpu = (_integer(environment, "SLURM_MEM_PER_CPU") or 0) * ticket.cpus
    return with_slurm_memory(ticket, _integer(environment, "SLURM_MEM_PER_NODE") or per_cpu or None, site)


def with_slurm_memory(ticket: Ticket, mib: Optional[int], site: Site) -> Ticket:
    """Slurm's own figure is the reservation: the owner may have changed it since the tag was made."""
    controls = ticket.controls
    tagged = controls.ceiling_mib and ceil_div(controls.ceiling_mib, ticket.hosts)
    if ticket.tag is None or controls.ceiling_is_limit:
        ceiling = max(mib, tagged or 0) if mib else tagged if ticket.hosts == 1 else None
    else:
        ceiling = controls.ceiling_mib
    held = site.node.ceilings and not site.slurm.constrain_ram
    return replace(ticket, reservation_mib=mib or ticket.reservation_mib, ceiling_mib=ceiling if held else None)


def ask_slurm(ticket: Ticket, site: Site) -> Ticket:
    """Complete the ticket of a job that has only steps on this host. This waits for slurmctld."""
    command = ["scontrol", "--details", "--oneliner", "show", "job", ticket.job_id]
    try:
        text = subprocess.run(command, capture_output=True, timeout=_SCONTROL_S, check=True).stdout.decode("latin-1")
    except (OSError, subprocess.SubprocessError):
        return ticket
    decision = re.search(r" AdminComment=[^=]*jobfit=([0-9a-f]{16})\b", text)
    shares = [int(mib) for mib in re.findall(r" CPU_IDs=\S+ Mem=(\d+)", text)]
    whole_node = re.search(r" MinMemoryNode=0\b", text)
    mib = None if whole_node else max(shares, default=None)
    decision_id = ticket.decision_id or (decision[1] if decision else None)
    return with_slurm_memory(replace(ticket, decision_id=decision_id), mib, site)
