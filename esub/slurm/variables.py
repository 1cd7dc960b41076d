"""Builds the variables that tell TaskProlog and cli_filter how a Slurm job's request was changed."""

from __future__ import annotations

import re
from collections.abc import Mapping

from esub.scheduler.messages import SubmitResult
from esub.slurm.adapter import SlurmJob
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


def job_variables(
    job: SlurmJob, result: SubmitResult, changes: Mapping[str, str], inherited: Mapping[str, str], *, filtered: bool
) -> dict[str, str]:
    """The variables to set on the job, with an empty value for each unneeded one that it would inherit.

    `inherited` is the submitter's environment, which may be another job's. `filtered` says that the submission came
    through cli_filter.
    """
    asked, notation = job.memory_each_mib or 0, job.request.notation
    granted = int(re.sub(r".*\D", "", changes.get(job.memory_field, str(asked))))
    asked_cpus = number(job.request.resources.cpus) or 0
    cpus = int(changes.get("min_cpus", asked_cpus))
    fewer_cpus = cpus < asked_cpus
    if fewer_cpus and notation.reservation.per == "cpus":  # what its request comes to for each of the CPUs that it has
        asked = ceil_div(asked * asked_cpus, cpus)
    taken = any(change.field == "cpus" and change.source for change in result.outcome.changes)
    resizable = bool(asked and (taken or (result.record.context and result.record.context.resizable)))
    limited = result.controls.own_memory and result.outcome.ceiling_mib and not result.controls.ceiling_asked
    wanted = dict.fromkeys((RESIZED, ASKED, MEMORY_IS, RESTORE), "")
    if filtered and (fewer_cpus or granted < asked):
        wanted[RESIZED] = f"{asked}:{min(granted, asked)}:{changes['cpus_per_task'] if fewer_cpus else 0}"
    if filtered and resizable:
        wanted[ASKED] = str(asked)
    if filtered and asked and (resizable or fewer_cpus):
        wanted[MEMORY_IS] = _SUFFIXES[notation.reservation.per]
    if limited and (granted < asked or resizable):
        wanted[RESTORE] = "now" if granted < asked else "maybe"
    variables = {name: value for name, value in wanted.items() if value or inherited.get(name)}
    if (resizable or fewer_cpus) and asked_cpus > notation.cpu_step:
        variables[CPUS] = f"{asked_cpus // notation.cpu_step}:{cpus // notation.cpu_step}"
    elif inherited.get(ASKED) or inherited.get(RESIZED):  # one of which comes with it
        variables[CPUS] = ""
    # From 23.11 to 24.11.0 sbatch itself sets this one, and srun fails if it differs from SLURM_CPUS_PER_TASK.
    if "cpus_per_task" in changes and inherited.get(_TRES_PER_TASK):
        stale = inherited[_TRES_PER_TASK]
        variables[_TRES_PER_TASK] = re.sub(r"((?:^|,)cpu[:=])\d+", rf"\g<1>{changes['cpus_per_task']}", stale)
    return variables
