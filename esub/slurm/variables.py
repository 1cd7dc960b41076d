"""Builds the variables that tell TaskProlog and cli_filter how a Slurm job's request was changed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from esub.scheduler.messages import SubmitResult
from esub.slurm.adapter import TASK_CPUS, SlurmJob
from jobcore.resources import number
from jobcore.units import ceil_div

RESIZED = "JOBFIT_RESIZED"  # MEMORY_ASKED:MEMORY_GRANTED:CPUS_PER_TASK, the last 0 unless the job has fewer
ASKED = "JOBFIT_ASKED"  # its memory, for a job that the steward may resize while it waits
CPUS = "JOBFIT_CPUS"  # ASKED:GRANTED for each task, for a job whose CPUs were cut, or may be while it waits
MEMORY_IS = "JOBFIT_MEMORY_IS"  # NODE, CPU or GPU: which SLURM_MEM_PER_ is the job's own, and not inherited
RESTORE = "JOBFIT_RESTORE"  # where Slurm holds limits: `now` if it is lowered, `maybe` if the steward may lower it
APPENDS = "JOBFIT_APPENDS"  # how many output files its first run has to empty, since jobfit has them appended
_TRES_PER_TASK = "SLURM_TRES_PER_TASK"
_SUFFIXES = {"host": "NODE", "cpus": "CPU", "gpus": "GPU"}


class _Sizes(NamedTuple):
    """What a job asked for and what it gets. Memory is per node, CPU or GPU, as the user gave it."""

    asked_mib: int
    granted_mib: int
    asked_cpus: int
    cpus: int
    resizable: bool  # the steward may resize it while it waits


def job_variables(
    job: SlurmJob, result: SubmitResult, changes: Mapping[str, str], inherited: Mapping[str, str], *, filtered: bool
) -> dict[str, str]:
    """Return the variables to set on the job, with an empty value for each unneeded one that it would inherit.

    `inherited` is the submitter's environment, which may be another job's. `filtered` says that the submission came
    through cli_filter.
    """
    sizes, step = _sizes(job, result, changes), job.request.notation.cpu_step
    variables = {name: "" for name in (RESIZED, ASKED, MEMORY_IS, RESTORE) if inherited.get(name)}
    if filtered:
        variables.update(_for_cli_filter(job, sizes, changes))
    if result.controls.own_memory and result.outcome.ceiling_mib and not result.controls.ceiling_asked:
        if sizes.granted_mib < sizes.asked_mib:
            variables[RESTORE] = "now"
        elif sizes.resizable:
            variables[RESTORE] = "maybe"
    if (sizes.resizable or sizes.cpus < sizes.asked_cpus) and sizes.asked_cpus > step:
        variables[CPUS] = f"{sizes.asked_cpus // step}:{sizes.cpus // step}"
    elif inherited.get(ASKED) or inherited.get(RESIZED):  # a job that passes on CPUS passes on one of these too
        variables[CPUS] = ""
    # From 23.11 to 24.11.0 sbatch itself sets this one, and srun fails if it differs from SLURM_CPUS_PER_TASK.
    if "cpus_per_task" in changes and inherited.get(_TRES_PER_TASK):
        variables[_TRES_PER_TASK] = TASK_CPUS.sub(rf"\g<1>{changes['cpus_per_task']}", inherited[_TRES_PER_TASK])
    return variables


def _sizes(job: SlurmJob, result: SubmitResult, changes: Mapping[str, str]) -> _Sizes:
    asked_mib, asked_cpus = job.memory_each_mib or 0, number(job.request.resources.cpus) or 0
    granted_mib = int(re.sub(r".*\D", "", changes[job.memory_field])) if job.memory_field in changes else asked_mib
    cpus = int(changes.get("min_cpus", asked_cpus))
    if cpus < asked_cpus and job.request.notation.reservation.per == "cpus":
        asked_mib = ceil_div(asked_mib * asked_cpus, cpus)  # its request, spread over the CPUs that it keeps
    learned_cpus = any(change.field == "cpus" and change.source for change in result.outcome.changes)
    resizable = learned_cpus or (result.record.context and result.record.context.resizable)
    return _Sizes(asked_mib, granted_mib, asked_cpus, cpus, bool(asked_mib and resizable))


def _for_cli_filter(job: SlurmJob, sizes: _Sizes, changes: Mapping[str, str]) -> dict[str, str]:
    """Return the variables by which cli_filter fits the job's own srun calls to its new size."""
    variables, fewer_cpus = {}, sizes.cpus < sizes.asked_cpus
    if fewer_cpus or sizes.granted_mib < sizes.asked_mib:
        per_task = changes["cpus_per_task"] if fewer_cpus else 0
        variables[RESIZED] = f"{sizes.asked_mib}:{min(sizes.granted_mib, sizes.asked_mib)}:{per_task}"
    if sizes.resizable:
        variables[ASKED] = str(sizes.asked_mib)
    if sizes.asked_mib and (sizes.resizable or fewer_cpus):
        variables[MEMORY_IS] = _SUFFIXES[job.request.notation.reservation.per]
    return variables
