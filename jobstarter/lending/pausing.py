"""Stops a job and lets it go on: with its cgroup's freezer, or with signals where it has none."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal

from jobstarter.cgroups.interface import Switch, switch_off
from jobstarter.job import Job
from jobstarter.kernel import procfs


def stop(job: Job) -> None:
    """Stop the job's own processes. The scheduler's go on, so that they can pass signals to it."""
    if freezers := _freezers(job):
        _switch_on(freezers)
    else:
        _signal(job, signal.SIGSTOP)


def brake(job: Job) -> None:
    """Take nearly all CPU time from a job that goes on growing while it is stopped.

    A process that is in one long system call, as with MAP_POPULATE, stops only when that returns.
    """
    stop(job)
    if job.cgroup:
        with contextlib.suppress(OSError):
            _switch_on(job.cgroup.brakes(job.live_roots() or job.counters.processes, join=True))


def release_brake(job: Job) -> None:
    """Give the job its CPU time back. A quota that `brake` did not set stays."""
    if job.cgroup:
        brakes = job.cgroup.brakes(job.cgroup.processes())
        switch_off([each for each in brakes if procfs.read(each.file).split()[:1] == [each.on.encode()]])


def resume(job: Job) -> None:
    """Let all of the job run again."""
    release_brake(job)
    if job.cgroup and (freezers := job.cgroup.freezers(job.cgroup.processes())):
        switch_off(freezers)
    else:
        _signal(job, signal.SIGCONT)


def stop_script(job: Job) -> str:
    """Return shell text that stops the job, for when no sidecar is left to do so."""
    return "".join(_echo(each.on, each) for each in _freezers(job))


def resume_script(job: Job) -> str:
    """Return shell text that lets the job run and grow to its limit, for when no sidecar is left to do so."""
    switches = _freezers(job)
    if not switches:
        return f"kill -CONT {' '.join(map(str, job.counters.processes))}\n"
    if job.cgroup and job.loan.braked:
        switches += job.cgroup.brakes(job.cgroup.processes())
    if job.limits and job.limits.files.unified:
        switches.append(Switch(job.limits.files.kernel_directory / "memory.high", "", "max"))
    return "".join(_echo(each.off, each) for each in switches)


def _echo(word: str, switch: Switch) -> str:
    return f"echo {shlex.quote(word)} >{shlex.quote(str(switch.file))}\n"


def _freezers(job: Job) -> list[Switch]:
    return job.cgroup.freezers(job.live_roots() or job.counters.processes) if job.cgroup else []


def _switch_on(switches: list[Switch]) -> None:
    for switch in switches:
        with contextlib.suppress(OSError):  # its task has ended
            procfs.write(switch.file, switch.on)


def _signal(job: Job, number: signal.Signals) -> None:
    for pid in list(job.counters.processes):
        if procfs.real_uid(pid) == job.allocation.uid:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
