"""Fills in what Slurm gives a job after job_submit: its default memory, and CPUs for its memory under MaxMemPerCPU.

Slurm adds those CPUs in `_valid_pn_min_mem` of job_mgr.c, so a job whose memory is lowered first would lose them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Optional

from esub.policy.model import Actions
from esub.slurm.adapter import SlurmJob, modifications, read_job, with_default_memory
from jobcore.resources import ABSENT, Resources, number
from jobcore.site.bounds import Per
from jobcore.site.model import Site
from jobcore.units import ceil_div, round_up

_KEPT = "Slurm gives it those CPUs for its memory (MaxMemPerCPU)"


def with_defaults(job: SlurmJob, queues: tuple[str, ...], actions: Actions, site: Site) -> SlurmJob:
    """Return a batch job as Slurm will make it in these partitions; the same object if nothing is to be added."""
    if job.request.work.text is None or not actions.learns or actions.memory_per_cpu_mib:
        return job
    if job.memory_each_mib is None:
        job = _with_default_memory(job, queues, actions, site)
    adjusted = with_cpus_for_memory(job, site, queues) if site.clusters else job
    return adjusted if adjusted is job or actions.allows_cpus(number(adjusted.request.resources.cpus)) else job


def _with_default_memory(job: SlurmJob, queues: tuple[str, ...], actions: Actions, site: Site) -> SlurmJob:
    """Return the job as asking for Slurm's default memory, if only a learned value would change that amount."""
    request = job.request
    sets_cpus = (
        actions.min_cpus
        or (actions.default_cpus and not request.notation.cpus_stated)
        or (actions.cpus_per_gpu and request.resources.gpus is not ABSENT)
    )
    if actions.default_memory_mib or sets_cpus or request.keeps_request:
        return job
    stated = with_default_memory(job, site, queues) or job
    asked = stated.request.resources
    caps = ((number(asked.cpus), actions.max_cpus), (asked.memory_mib, actions.max_memory_mib))
    if isinstance(actions.min_memory_mib, int) and (asked.memory_mib or 0) < actions.min_memory_mib:
        return job
    return job if any(isinstance(cap, int) and (amount or 0) > cap for amount, cap in caps) else stated


def with_cpus_for_memory(job: SlurmJob, site: Site, queues: tuple[str, ...]) -> SlurmJob:
    """Return the job as Slurm would make it in these partitions.

    A job for which that is not certain is returned as it is. It then breaks the limit, and so is not lowered.
    """
    most_mib = _most_for_each_cpu(site, queues)
    adjusted = _adjusted(job, most_mib) if most_mib else None
    if adjusted is None:
        return job
    fields = modifications(job, adjusted)
    read = read_job({**job.description, **fields}, job.request.work, site)
    notation = replace(read.request.notation, fixed=(("cpus", _KEPT), *read.request.notation.fixed))
    request = replace(job.request, resources=read.request.resources, notation=notation)
    return replace(read, request=request, anticipated=tuple(fields.items()))


def _most_for_each_cpu(site: Site, queues: tuple[str, ...]) -> Optional[int]:
    """Return MaxMemPerCPU if all the partitions have the same."""
    cluster = site.cluster("slurm")
    if cluster is None or not all(name in cluster.queues_by_name for name in queues):
        return None
    partitions = [cluster.queues_by_name[name] for name in queues]
    limits = {next((bound.most for bound in each.bounds if bound.per is Per.CPU), None) for each in partitions}
    return limits.pop() if len(limits) == 1 else None


def _adjusted(job: SlurmJob, most_mib: int) -> Optional[Resources]:
    """Return the job's amounts with the CPUs that Slurm adds, or None if it adds none or their number is open."""
    asked, notation = job.request.resources, job.request.notation
    cpus, hosts, each_mib = number(asked.cpus), number(asked.hosts), job.memory_each_mib
    if not (cpus and each_mib) or notation.why_fixed("cpus"):
        return None
    if notation.reservation.per == "cpus" and each_mib > most_mib:
        factor = ceil_div(each_mib, most_mib)
        return replace(asked, cpus=cpus * factor, reservation_mib=cpus * factor * ceil_div(each_mib, factor))
    if notation.reservation.per == "host" and hosts and ceil_div(each_mib, most_mib) * hosts > cpus:
        return replace(asked, cpus=round_up(ceil_div(each_mib, most_mib) * hosts, notation.cpu_step))
    return None
