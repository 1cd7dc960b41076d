"""Implements the node side's interface for Slurm."""

from __future__ import annotations

import re
import signal
from collections.abc import Collection, Mapping
from functools import partial
from typing import Optional

from jobcore.records import Ending
from jobcore.schedulers import slurm_commands
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server
from jobcore.site.model import Site
from jobstarter.allocation import Allocation
from jobstarter.cgroups import hierarchy
from jobstarter.cgroups.covers import Coverer
from jobstarter.control import signals
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.schedulers.interface import LimitKeeper, NodeScheduler
from jobstarter.schedulers.slurm import controller
from jobstarter.schedulers.slurm.allocation import ask_slurm, from_variables
from jobstarter.schedulers.slurm.control import SlurmControl
from jobstarter.schedulers.slurm.raise_limits import Keeper


class Slurm(NodeScheduler):
    job_id_variable = "SLURM_JOB_ID"
    signal_wait_s = 30.0  # KillWait
    control = SlurmControl

    def allocate(self, tagged: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
        return from_variables(tagged, pid, environment, site)

    def confirm(self, allocation: Allocation, site: Site) -> Allocation:
        return ask_slurm(allocation, site)

    def ask_ending(self, allocation: Allocation, site: Site) -> Optional[Ending]:
        return controller.ask_ending(site, allocation.job_id, allocation.uid, allocation.restarts)

    def limit_keeper(self, site: Site, server: Server, coverer: Coverer, *, lasting: bool) -> LimitKeeper:
        return Keeper(site, server, coverer, lasting=lasting)

    def is_starting_step(self, processes: Collection[int]) -> bool:
        return _has_srun_without_step(processes)

    def send_ending_signal(self, job: Job, number: signal.Signals, site: Site, background: BackgroundCalls) -> bool:
        if job.signals_sent > 1 or not any(procfs.catches(pid, number) for pid in job.live_roots()):
            return super().send_ending_signal(job, number, site, background)
        # A trap can end with status 0. Slurm sends the same signals, and does not count the job as completed.
        # The job's id may be only its own word, and root can cancel anybody's job.
        cancel = partial(slurm_commands.query, site, "scancel", f"--user={job.allocation.uid}", job.allocation.job_id)
        background.run(cancel, partial(_send_unless_cancelled, job, number))
        return True


def _send_unless_cancelled(job: Job, number: signal.Signals, said: Optional[str]) -> None:
    if said is None:
        signals.send(job, number)


SCHEDULER = Slurm()


def _has_srun_without_step(processes: Collection[int]) -> bool:
    """Return whether a job's processes hold more sruns than steps. Each srun has a child of its name."""
    sruns = {pid for pid in processes if procfs.read(f"/proc/{pid}/comm") == b"srun\n"}
    clients = [status for status in map(procfs.stat, sruns) if status and status.parent not in sruns]
    if not clients:
        return False
    paths = (path for pid in processes for _, path in hierarchy.membership(pid))
    return len(clients) > len({step for path in paths for step in re.findall(r"/step_(\d+)", path)})
