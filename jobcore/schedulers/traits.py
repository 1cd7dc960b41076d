"""The registry of schedulers: how each behaves, and which modules hold all else that knows it.

Code outside a scheduler's own folders asks for a trait, and never for a name.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """One scheduler's entry in the registry."""

    name: str  # in records, in the policy's `match: {scheduler: ...}` and on the command line
    title: str  # in messages
    submit_side: str  # the module whose SCHEDULER is its `esub.scheduler.interface.Scheduler`
    node_side: str  # the module whose SCHEDULER is its `jobstarter.schedulers.interface.NodeScheduler`
    commands: tuple[str, ...] = ()  # with which users submit to it
    project_variable: str = ""  # in which it tells a job the account or project that it runs under

    has_separate_limit: bool = False  # a job has a memory limit apart from its reservation, as with LSF's -M
    reservation_is_optional: bool = False  # a job may reserve nothing. Otherwise it gets the scheduler's default
    starts_on_every_host: bool = True  # the starter runs on each host of a job, so that all of it is measured
    tells_reservation: bool = False  # a running job can see its reservation, and so can the sidecar
    counts_tasks: bool = False  # a request's CPUs change by its number of tasks, and not by the CPUs of each
    has_steps: bool = False  # a job can start further tasks through the scheduler, as with srun
    waits_for_process_group: bool = False  # a job lasts until its process group is empty
    requeues_by_default: bool = False  # so a job's being rerunnable is no sign of its user's consent
    reports_job_ends: bool = False  # to the steward, which otherwise hears of them through the snapshot
    raises_running_jobs: bool = False  # a running job's reservation can go up again, and sets no limit
    caps_credit: bool = False  # not even an admin can raise a job's time limit above its queue's maximum
    tags_interactive_jobs: bool = False  # the hook can set a variable in a job that has no script


LSF = Traits(
    name="lsf",
    title="LSF",
    submit_side="esub.lsf.scheduler",
    node_side="jobstarter.schedulers.lsf.scheduler",
    commands=("bsub",),
    project_variable="LSB_PROJECT_NAME",
    has_separate_limit=True,
    reservation_is_optional=True,
    starts_on_every_host=False,
    counts_tasks=True,
    waits_for_process_group=True,
    raises_running_jobs=True,
    caps_credit=True,
    tags_interactive_jobs=True,
)
SLURM = Traits(
    name="slurm",
    title="Slurm",
    submit_side="esub.slurm.scheduler",
    node_side="jobstarter.schedulers.slurm.scheduler",
    commands=("sbatch", "srun", "salloc"),
    project_variable="SLURM_JOB_ACCOUNT",
    tells_reservation=True,
    has_steps=True,
    requeues_by_default=True,
    reports_job_ends=True,
)
REGISTRY = {traits.name: traits for traits in (LSF, SLURM)}

# A job with no scheduler, as under `jobfit run`. Its request is written and decided as for LSF.
LOCAL = Traits(
    name="local",
    title="jobfit run",
    submit_side=LSF.submit_side,
    node_side="jobstarter.schedulers.local",
    has_separate_limit=True,
    reservation_is_optional=True,
    waits_for_process_group=True,
)


def traits_of(name: str) -> Traits:
    """Return the traits of the named scheduler, or LOCAL for a name that is not registered."""
    return REGISTRY.get(name, LOCAL)


def submit_commands() -> dict[str, Traits]:
    """Return each command that submits a job, with its scheduler."""
    return {command: traits for traits in REGISTRY.values() for command in traits.commands}
