"""Turns a finished job into its run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from jobcore.records import CHECKPOINT, CHECKPOINTED, Ending, Relatives, Run, SchedulerLimits, Usage
from jobcore.resources import ABSENT, UNKNOWN, Resources, number
from jobcore.schedulers.traits import LOCAL
from jobcore.site.model import Site
from jobcore.tag import Tag
from jobcore.units import MIB
from jobstarter.allocation import Allocation
from jobstarter.job import Job
from jobstarter.kernel import procfs

DELAYS_OFF = "delay accounting is off, so delays are unknown. Run: sysctl kernel.task_delayacct=1"
_WALLTIME_SLACK_S = 10  # the scheduler's clock starts before the job registers
_SIGNALLED = 128


def to_run(job: Job, site: Site, limitation: Optional[str], ended: Optional[float] = None) -> Run:
    """Return the run of a job that is over. `limitation` is why this machine cannot measure everything."""
    allocation, tag, host = job.allocation, job.allocation.tag, os.uname().nodename
    ended = ended or time.time()
    delays = job.delays_on and procfs.delay_accounting_is_on()
    usage = _usage(job, ended - allocation.started, delays)
    lost = ["the kernel dropped process events"] if job.counters.lost_events else []
    ending, attempt = _ending(job, usage), allocation.attempt if tag and tag.attempts else None
    return Run(
        id=allocation.id,
        part=allocation.part,
        uid=allocation.uid,
        scheduler=allocation.scheduler,
        job_id=allocation.job_id,
        hosts=(host,),
        server_type=site.server_type_of(host),
        started=round(allocation.started, 3),
        ended=round(ended, 3),
        usage=usage,
        ending=ending,
        job_aliases=allocation.aliases,
        expected_hosts=allocation.hosts,
        leads=allocation.leads,
        decision_id=allocation.decision_id,
        signature=tag.signature if tag else None,
        requested=tag.requested if tag else None,
        granted=_granted(job.allocation),
        ceiling_mib=allocation.ceiling_mib or _kept_ceiling_mib(job),
        cgroup=job.cgroup.name if job.cgroup else None,
        gaps=(*job.gaps, *lost),
        unknown=(*job.unknown, *_why_unknown(job, usage, limitation, delays)),
        actions=tuple(job.actions),
        timeline=tuple(job.timeline.steps),
        resident_cap_mib=job.cap_mib,
        crowded=job.crowded,
        input_mib=tag.input_mib if tag else None,
        reruns=tag.reruns if tag else None,
        scheduler_limits=job.scheduler_limits,
        own_cpus=tag.own_cpus if tag else None,
        cpu_profile=job.cpu_profile.entries(),
        relatives=tag.relatives if tag else Relatives(),
        reservations=job.reservations,
        attempt=attempt,
        goes_on=bool(tag and attempt is not None and attempt + 1 < len(tag.attempts) and ending is Ending.WALLTIME),
        project=allocation.project,
        untagged=None if tag else Resources(allocation.cpus, allocation.reservation_mib or UNKNOWN),
        cpu_timeline=job.cpu_activity.curve(),
        gpu_timeline=job.gpus.curve(),
    )


def _why_unknown(job: Job, usage: Usage, limitation: Optional[str], delays: bool) -> Iterator[str]:
    """Yield the reason for each figure that is missing from the usage."""
    if limitation:
        yield limitation
    elif not delays:
        yield DELAYS_OFF
    if usage.gpus and usage.gpu_util_pct is None:
        yield "its GPUs' use is unknown: that needs nvidia-ml-py, a driver that answers, and GPUs without MIG or MPS"
    if usage.demand_mib is None:
        yield "it ended before its memory could be read"
    elif job.cpus and usage.far_share is None:
        yield "its cgroup did not show on which NUMA nodes its memory lay, so the far share is unknown"


def _kept_ceiling_mib(job: Job) -> Optional[int]:
    """Return the ceiling that Slurm's own limits held the job to, or None if it had no such limits."""
    if job.scheduler_limits is SchedulerLimits.NONE:
        return None
    own_mib = job.allocation.own_mib if job.scheduler_limits is SchedulerLimits.CHANGEABLE else None
    return own_mib or job.allocation.reservation_mib


def _granted(allocation: Allocation) -> Optional[Resources]:
    """Return the resources that the job started with, which the steward may have changed since the decision."""
    tag = allocation.tag
    if tag is None:
        return None
    granted = tag.granted
    if tag.attempts:
        granted = replace(granted, walltime_s=allocation.walltime_s or ABSENT)
    if _has_other_cpus(allocation, tag):
        granted = replace(granted, cpus=allocation.cpus)
    has_total = allocation.hosts == 1 and granted.reservation_mib is not UNKNOWN  # the allocation is for one host
    amendable = tag.amendable and (granted.memory_mib or allocation.traits.reservation_is_optional)
    if amendable and has_total and (mib := allocation.first_mib or allocation.reservation_mib):
        granted = replace(granted, reservation_mib=mib)
    return granted


def _has_other_cpus(allocation: Allocation, tag: Tag) -> bool:
    """Return whether a job under `cpus: predicted` is known to have run with other CPUs than were granted."""
    is_whole = allocation.cpus_told or not allocation.traits.has_steps  # a step shows only its own CPUs
    return bool(tag.own_cpus) and is_whole and allocation.hosts == 1 and allocation.cpus != tag.granted.cpus


def _usage(job: Job, wall_s: float, delays: bool) -> Usage:
    totals = {name: max(value, 0) for name, value in job.counters.totals.items()}
    if "cpu_delay" in totals:
        totals["cpu_delay"] = max(totals["cpu_delay"] - job.counters.waits.slept_ns, 0)

    def delay_s(name: str) -> Optional[float]:
        return round(totals[name] / 1e9, 6) if delays and name in totals else None

    def mib(size: Optional[int]) -> Optional[float]:
        return None if size is None else round(size / MIB, 1)

    hot, gpu_util_pct = job.hot.hot(), job.gpus.activity.mean() if job.gpus.count else None
    return Usage(
        exit_code=_exit_code(job),
        elapsed_s=round(wall_s - job.frozen_s, 3),
        frozen_s=round(job.frozen_s, 3),
        held_s=round(job.loan.held_s, 3),
        shared_s=round(job.loan.shared_s, 3),
        credited_s=job.loan.credited_s,
        tasks=job.counters.tasks,
        cpu_s=round((totals["user_us"] + totals["system_us"]) / 1e6, 3) if "user_us" in totals else None,
        read_chars=totals.get("read_chars"),
        write_chars=totals.get("write_chars"),
        read_bytes=totals.get("read_bytes"),
        write_bytes=totals.get("write_bytes"),
        demand_mib=mib(job.meter.peak),
        mapped_mib=mib(job.meter.mapped),
        hot_mib=mib(None if hot is None else min(hot, job.meter.peak or hot)),
        cpu_delay_s=delay_s("cpu_delay"),
        swapin_delay_s=delay_s("swapin_delay"),
        blkio_delay_s=delay_s("blkio_delay"),
        freepages_delay_s=delay_s("freepages_delay"),
        thrashing_delay_s=delay_s("thrashing_delay"),
        compact_delay_s=delay_s("compact_delay"),
        psi_cpu_s=job.pressure_s.get("cpu"),
        psi_memory_s=job.pressure_s.get("memory"),
        psi_io_s=job.pressure_s.get("io"),
        swapin_bytes=totals["swapin_count"] * procfs.PAGE if delays and "swapin_count" in totals else None,
        swapped_mib=mib(None if job.meter.peak is None else job.swapping.most_swapped),
        pool_mib=mib(None if job.meter.peak is None else job.swapping.most_pool),
        paging_cpu_s=round(job.swapping.paging_cpu_s, 3),
        far_share=job.locality.far_share,
        gpus=job.gpus.count or None,
        gpu_util_pct=None if gpu_util_pct is None else round(gpu_util_pct, 1),
        gpu_mem_mib=mib(job.gpus.peak),
    )


def _exit_code(job: Job) -> Optional[int]:
    """Return the exit code as a shell gives it: of the job's command, or with none here the worst of its steps."""
    roots = list(job.counters.roots)[: 1 if job.allocation.leads else None]
    codes = []
    for status in map(job.counters.statuses.get, roots):
        if status is None:
            return None
        codes.append(_SIGNALLED + (status & 0x7F) if status & 0x7F else status >> 8)
    return max(codes, default=None)


def _ending(job: Job, usage: Usage) -> Ending:
    if job.killed_for:
        return job.killed_for
    tag, walltime_s = job.allocation.tag, job.allocation.walltime_s
    late = walltime_s and (usage.elapsed_s or 0) + usage.frozen_s >= walltime_s + usage.credited_s - _WALLTIME_SLACK_S
    signalled = any(action.kind == CHECKPOINT for action in job.actions)
    checkpointed = signalled and usage.exit_code in (CHECKPOINTED, None)
    if tag and tag.attempts and usage.exit_code != 0 and (late or checkpointed):
        return Ending.WALLTIME
    if not usage.exit_code:
        return Ending.UNKNOWN if usage.exit_code is None else Ending.COMPLETED
    if late:
        return Ending.WALLTIME
    if usage.exit_code <= _SIGNALLED:
        return Ending.FAILED
    # A scheduler that polls a separate limit, as LSF does, shows its kill only as a signal.
    limit = number(tag.granted.limit_mib) if tag and job.allocation.traits is not LOCAL else None
    return Ending.SCHEDULER_LIMIT if limit and (usage.demand_mib or 0) >= 0.95 * limit else Ending.SIGNALLED
