"""The node side's interface to a scheduler. The modules in this folder implement it."""

from __future__ import annotations

import abc
import importlib
import os
import re
import signal
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Optional

from jobcore.records import Ending
from jobcore.resources import ABSENT, number
from jobcore.schedulers.traits import LOCAL, REGISTRY, traits_of
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server
from jobcore.site.model import Site
from jobcore.tag import Tag
from jobstarter import signals
from jobstarter.allocation import Allocation, integer
from jobstarter.allocation import is_ceiling_asked as is_ceiling_asked
from jobstarter.job import Job
from jobstarter.schedulers.limits import JobLimits, LimitKeeper

_MAX_PROJECT = 256  # characters


class NodeScheduler(abc.ABC):
    """All that the sidecar has to know of one scheduler, apart from its `jobcore.schedulers.traits.Traits`."""

    job_id_variable: str  # the starter passes on NAME_JOB_ID for any scheduler NAME
    ending_signals: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGKILL)  # with which it ends a job
    signal_wait_s = 10.0  # between them, unless the tag says otherwise

    @abc.abstractmethod
    def allocate(self, tagged: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
        """Complete what the tag says of a job with what the scheduler tells its process `pid`."""

    def confirm(self, allocation: Allocation, site: Site) -> Allocation:
        """Ask the scheduler's controller about an allocation that is `in_doubt`. It may block."""
        return allocation

    def ask_ending(self, allocation: Allocation, site: Site) -> Optional[Ending]:
        """Ask the scheduler how the job ended. None if it has yet to hear of the end. It may block."""
        return Ending.UNKNOWN

    def limit_keeper(self, site: Site, server: Server, *, lasting: bool) -> LimitKeeper:
        """The keeper of this scheduler's memory limits. `lasting` is for a sidecar that stays with its jobs."""
        return LimitKeeper()

    def is_starting_step(self, processes: Collection[int]) -> bool:
        """Whether one of a job's processes has asked for a step that does not run yet."""
        return False

    def send_ending_signal(self, job: Job, number: signal.Signals, site: Site, background: BackgroundCalls) -> bool:
        """Signal the job so that the scheduler counts it as failed.

        Returns whether it needs time to act on the signal.
        """
        signals.send(job, number)
        return number is not signal.SIGKILL


class LimitKeepers:
    """The keepers of all schedulers, for one service."""

    def __init__(self, site: Site, server: Server, *, lasting: bool) -> None:
        self._keepers = {name: get(name).limit_keeper(site, server, lasting=lasting) for name in REGISTRY}

    def find(self, scheduler: str, pid: int) -> Optional[JobLimits]:
        """The limits that this scheduler has put on the process, if any."""
        return self._keepers[scheduler].find(pid) if scheduler in self._keepers else None

    def forget_ended(self) -> None:
        for keeper in self._keepers.values():
            keeper.forget_ended()

    def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.close()


def get(name: str) -> NodeScheduler:
    """The scheduler of this name."""
    scheduler: NodeScheduler = importlib.import_module(traits_of(name).node_side).SCHEDULER
    return scheduler


def _has_gpus(tag: Optional[Tag], environment: Mapping[str, str]) -> bool:
    """Return whether the job asked for GPUs, or its scheduler has given it some, as by a queue's default."""
    if tag and tag.granted.gpus not in (ABSENT, 0):
        return True
    devices = (environment.get(name, "") for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"))
    return bool(integer(environment, "SLURM_GPUS_ON_NODE")) or any(d not in ("", "-1", "NoDevFiles") for d in devices)


def issue(
    scheduler: str, uid: int, pid: int, environment: Mapping[str, str], tag: Optional[Tag], site: Site
) -> Allocation:
    """The allocation of a process that registers. `scheduler` is a name, or the id that `jobfit run` gave the job."""
    part = os.urandom(6).hex()
    job_id = scheduler if re.fullmatch(r"local-\d{1,12}", scheduler, re.A) else f"pid-{pid}"
    allocation = Allocation(part, part, uid, LOCAL.name, job_id, time.time(), has_gpus=_has_gpus(tag, environment))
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
