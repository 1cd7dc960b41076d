"""Finds a job's scheduler by its name, and does through it what the services need of every scheduler."""

from __future__ import annotations

import importlib
import os
import re
import signal
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from jobcore.records import Ending
from jobcore.resources import ABSENT, number
from jobcore.schedulers.traits import LOCAL, REGISTRY, traits_of
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server
from jobcore.site.model import Site
from jobcore.tag import Tag
from jobcore.units import ceil_div
from jobstarter.allocation import Allocation, integer
from jobstarter.cgroups.covers import Coverer
from jobstarter.job import WATCHFUL_INTERVAL_S, Job
from jobstarter.schedulers.interface import JobLimits, NodeScheduler

_MAX_PROJECT = 256  # characters


class LimitKeepers:
    """The keepers of all schedulers, for one service."""

    def __init__(self, site: Site, server: Server, coverer: Coverer, *, lasting: bool) -> None:
        self._keepers = {name: get(name).limit_keeper(site, server, coverer, lasting=lasting) for name in REGISTRY}

    def find(self, scheduler: str, pid: int) -> Optional[JobLimits]:
        """Return the limits that this scheduler has put on the process, if any."""
        return self._keepers[scheduler].find(pid) if scheduler in self._keepers else None

    def prepare_resize(self, job: Job) -> bool:
        return self._keepers[job.allocation.scheduler].prepare_resize(job)

    def forget_ended(self) -> None:
        for keeper in self._keepers.values():
            keeper.forget_ended()

    def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.close()


def get(name: str) -> NodeScheduler:
    """Return the node side of the scheduler of this name."""
    scheduler: NodeScheduler = importlib.import_module(traits_of(name).node_side).SCHEDULER
    return scheduler


def _gpus(tag: Optional[Tag], environment: Mapping[str, str]) -> int:
    """Return the job's GPUs on this host. Its scheduler may have given it some unasked, as by a queue's default."""
    if given := integer(environment, "SLURM_GPUS_ON_NODE"):
        return given
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if (devices := environment.get(name, "")) not in ("", "-1", "NoDevFiles"):
            return len(devices.split(","))
    if tag is None or tag.granted.gpus in (ABSENT, 0):
        return 0
    return ceil_div(number(tag.granted.gpus) or 1, number(tag.granted.hosts) or 1)


def issue(
    scheduler: str, uid: int, pid: int, environment: Mapping[str, str], tag: Optional[Tag], site: Site
) -> Allocation:
    """Return the allocation of a process that registers. `scheduler` is a name, or the id that `jobfit run` gave it."""
    part = os.urandom(6).hex()
    job_id = scheduler if re.fullmatch(r"local-\d{1,12}", scheduler, re.A) else f"pid-{pid}"
    allocation = Allocation(part, part, uid, LOCAL.name, job_id, time.time(), gpus=_gpus(tag, environment))
    if tag:
        allocation = replace(
            allocation,
            tag=tag,
            decision_id=tag.decision_id,
            cpus=number(tag.granted.cpus) or 1,
            reservation_mib=number(tag.granted.reservation_mib),
            ceiling_mib=tag.controls.ceiling_mib,
            kill_wait_s=tag.controls.kill_wait_s,
        )
    in_its_job = integer(environment, get(scheduler).job_id_variable)
    name = scheduler if in_its_job else LOCAL.name
    project = environment.get(traits_of(name).project_variable, "")[:_MAX_PROJECT]
    return get(name).allocate(replace(allocation, project=project or None), pid, environment, site)


def advance_ending(job: Job, site: Site, background: BackgroundCalls) -> None:
    """Send a job that is marked for ending its scheduler's next signal, if that is due. Call it after each sample."""
    if job.killed_for is not Ending.CEILING:
        return
    now = time.monotonic()
    job.next_sample = min(job.next_sample, now + WATCHFUL_INTERVAL_S)
    if now < job.next_signal:
        return
    scheduler = get(job.allocation.scheduler)
    number = scheduler.ending_signals[min(job.signals_sent, len(scheduler.ending_signals) - 1)]
    job.signals_sent += 1
    # Otherwise SIGKILL goes again at each sample, for what has forked meanwhile.
    if scheduler.send_ending_signal(job, number, site, background):
        wait_s = job.allocation.kill_wait_s or scheduler.signal_wait_s
        job.next_signal = now + wait_s * (2 if number is signal.SIGKILL else 1)
