"""Implements the node side's interface for LSF."""

from __future__ import annotations

import contextlib
import re
import resource
import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from jobcore.commands import output_of
from jobcore.records import Ending
from jobcore.schedulers.traits import LSF
from jobcore.service.background import BackgroundCalls
from jobcore.site.model import Site
from jobcore.units import MIB, ceil_div
from jobstarter.allocation import Allocation, integer, without_unasked_ceiling
from jobstarter.control import signals
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.schedulers.interface import NodeScheduler
from jobstarter.schedulers.lsf.control import LsfControl

_ENDINGS = {"DONE": Ending.COMPLETED, "EXIT": Ending.FAILED, "RUN": None}
_PATIENCE_S = 20


class Lsf(NodeScheduler):
    job_id_variable = "LSB_JOBID"
    ending_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    signal_wait_s = 10.0  # JOB_TERMINATE_INTERVAL
    control = LsfControl

    def allocate(self, tagged: Allocation, pid: int, environment: Mapping[str, str], site: Site) -> Allocation:
        job, index = environment["LSB_JOBID"], integer(environment, "LSB_JOBINDEX")
        pairs = re.findall(r"(\S+) (\d{1,9})\b", environment.get("LSB_MCPU_HOSTS", ""), re.A)
        hosts = len({host for host, _ in pairs}) or 1
        slots = sum(int(count) for _, count in pairs)
        # Under `affinity`, a slot can be several cores.
        cpus_told = hosts == 1 and slots > 0 and "LSB_AFFINITY_HOSTFILE" not in environment
        cpus = slots if cpus_told else tagged.cpus
        if hosts > 1:
            cpus = int(pairs[0][1])
        ceiling = tagged.ceiling_mib
        job_pid = integer(environment, "LS_JOBPID") or 0
        if ceiling and tagged.controls.ceiling_is_limit and job_pid in procfs.lineage(pid):
            # bmod may have changed -M since the tag was made. LSF hands the present value to the job as RLIMIT_RSS,
            # unless there is none or LSF enforces it itself.
            limit = procfs.rss_limit(pid)
            tasks = slots if site.lsf.limit_per == "task" else 1
            ceiling = limit and max(ceiling, ceil_div(limit, MIB) * tasks)
        allocation = replace(
            tagged,
            scheduler=LSF.name,
            job_id=f"{job}[{index}]" if index else job,
            aliases=(job,) if index else (),
            element=index or None,
            hosts=hosts,
            cpus=cpus,
            cpus_told=cpus_told,
            reservation_mib=tagged.reservation_mib if hosts == 1 else None,
            ceiling_mib=ceiling,
        )
        return without_unasked_ceiling(allocation, site)

    def ask_ending(self, allocation: Allocation, site: Site) -> Optional[Ending]:
        listed = output_of("bjobs", "-w", allocation.job_id, timeout_s=_PATIENCE_S, with_stderr=False)
        state = re.search(r"^\d+ +\S+ +(\w+) ", listed or "", re.M)  # JOBID, USER and STAT
        return _ENDINGS.get(state[1] if state else "", Ending.UNKNOWN)

    def send_ending_signal(self, job: Job, number: signal.Signals, site: Site, background: BackgroundCalls) -> bool:
        shell = _job_file_shell(job) if job.signals_sent <= len(self.ending_signals) else None
        if shell:
            _forbid_commands(shell, job.allocation.uid)
            signals.send(job, number, spared=(job.group, shell) if number is signal.SIGKILL else (job.group,))
            return True
        # Volclava reports a job as done if its shell dies of a signal that the `res` which leads its group misses.
        signals.send(job, number, first=[job.group] if job.group > 1 and job.live_roots() else [])
        return number is not signal.SIGKILL


def _job_file_shell(job: Job) -> Optional[int]:
    """Return the pid of the shell that runs LSF's job file, under the `res` that leads the job's process group.

    It traps LSF's signals and goes on to the next command, and if it or `res` is killed, `bsub -K` exits with 0.
    So the job fails for certain only if this shell itself exits with an error.
    """
    if procfs.read(f"/proc/{job.group}/comm") != b"res\n":
        return None
    return next((pid for pid in job.live_roots() if procfs.read(f"/proc/{pid}/cmdline").startswith(b"/bin/sh\0")), None)


def _forbid_commands(shell: int, uid: int) -> None:
    """Keep the shell from forking, so that it exits with an error at its next command.

    Root is exempt from the limit on processes, but needs a pipe as well, so its limit on open files is used.
    A trap in a job's script works as usual, but one in a bsub command line can then use only shell built-ins.
    """
    limit = resource.RLIMIT_NPROC if uid else resource.RLIMIT_NOFILE
    with contextlib.suppress(OSError):
        resource.prlimit(shell, limit, (0, resource.prlimit(shell, limit)[1]))


SCHEDULER = Lsf()
