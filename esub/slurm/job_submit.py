"""Reads what job_submit.lua sends, fills in Slurm's defaults, and writes the fields and variables to set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Optional

from esub.policy.model import Actions
from esub.request import HAS_DEADLINE, Placement, Request
from esub.scheduler.messages import Job, SubmitResult
from esub.signature.identify import Identity
from esub.slurm import adapter, placement
from esub.slurm.adapter import TASK_CPUS, SlurmJob, read_job, with_default_memory
from esub.slurm.cli_filter import HINT, apply_hint, read_work
from jobcore import codec, tag
from jobcore.resources import ABSENT, Resources, number
from jobcore.schedulers import slurm_admin_comment
from jobcore.schedulers.traits import SLURM
from jobcore.service.wire import Message, prefixed
from jobcore.site.bounds import Per
from jobcore.site.model import Site
from jobcore.units import ceil_div, round_up

SETS_TEXT = "sets_text"  # in the message of a job_submit.lua that can write a partition and the like
_DEADLINE = re.compile(r"\n#SBATCH[^\n]*[ \t]--deadline\b")
_EMPTIES = re.compile(r",empties([12])")
_SRUN = re.compile(r"\bsrun\b")
RESIZED = "JOBFIT_RESIZED"  # MEMORY_ASKED:MEMORY_GRANTED:CPUS_PER_TASK, the last 0 unless the job has fewer
ASKED = "JOBFIT_ASKED"  # its memory, for a job that the steward may resize while it waits
CPUS = "JOBFIT_CPUS"  # ASKED:GRANTED for each task, for a job whose CPUs were cut, or may be while it waits
OWN = "JOBFIT_OWN"  # CPUS_PER_TASK:TASKS:MEMORY without jobfit's guesses, for a job that may have to borrow CPUs
MEMORY_IS = "JOBFIT_MEMORY_IS"  # NODE, CPU or GPU: which SLURM_MEM_PER_ is the job's own, and not inherited
RESTORE = "JOBFIT_RESTORE"  # where Slurm holds limits: `now` if it is lowered, `maybe` if the steward may lower it
APPENDS = "JOBFIT_APPENDS"  # how many output files its first run has to empty, since jobfit has them appended
_TRES_PER_TASK = "SLURM_TRES_PER_TASK"
_SUFFIXES = {"host": "NODE", "cpus": "CPU", "gpus": "GPU"}

_CPUS_FOR_MEMORY = "Slurm gives it those CPUs for its memory (MaxMemPerCPU)"


class SlurmSubmission(Job):
    """A job as job_submit sees it, inside slurmctld."""

    def __init__(self, message: Message, site: Site) -> None:
        self._site, self._inherited = site, prefixed(message, "env.")
        # With --export=NONE, sbatch passes on only the variables whose names start with SLURM_.
        passed = self._inherited.get(HINT) or self._inherited.get(f"SLURM_{HINT}", "")
        self._flags, colon, self._hint = passed.partition(":")
        self._filtered, flags = bool(colon), self._flags.split(",")
        self.at_terminal = "terminal" in flags
        self._job = job = read_job(prefixed(message, "job."), read_work(message, self._inherited, self._flags), site)
        keeps_request = job.request.keeps_request
        # Slurm shows job_submit.lua no deadline.
        if "deadline" in flags or _DEADLINE.search(job.request.work.text or ""):
            keeps_request = keeps_request or HAS_DEADLINE
        if "cron_job" in message:
            keeps_request = keeps_request or "it is from scrontab, and Slurm lets nobody add time to such a job"
        if "from_controller" in message and site.cluster(SLURM.name) is None:
            keeps_request = "jobfit finds no scontrol, and so cannot read Slurm's limits"
        elif not self._filtered and not keeps_request and _needs_filter(job.request.work.text or ""):
            keeps_request = "it reads or hands on its memory request, which needs jobfit's cli_filter"
        self._from_hook = {
            "keeps_request": keeps_request,
            "keeps_output": "append" in flags,
            "unseen": frozenset() if SETS_TEXT in message else placement.UNSEEN_BY_OLD_HOOKS,
        }
        self._fits_steps = self._filtered or "from_controller" not in message
        self.request = self._with_hook_facts(job.request)

    def _with_hook_facts(self, request: Request) -> Request:
        notation = request.notation if self._fits_steps else replace(request.notation, fits_steps=False)
        return codec.changed(request, notation=notation, **self._from_hook)

    def with_hint(self, identity: Identity) -> Optional[Identity]:
        return apply_hint(identity, self.request.work, self._hint)

    def fill_defaults(self, place: Placement, actions: Actions) -> bool:
        filled = with_defaults(self._job, place.queues, actions, self._site)
        if filled is self._job:
            return False
        self._job, self.request = filled, self._with_hook_facts(filled.request)
        return True

    def write(self, result: SubmitResult, actions: Actions) -> Message:
        job, outcome, context = self._job, result.outcome, result.record.context
        moved = placement.modifications(result.placed, outcome.moves) if result.placed and outcome.moves else {}
        if result.placed and moved and moved.keys() & {"admin_comment", "shared"}:
            job = replace(job, request=result.placed, description={**job.description, **moved})
        changes = adapter.modifications(job, outcome.granted)
        if changes or (context and context.resizable):
            changes = {**dict(job.anticipated), **changes}
        if outcome.estimate_s:
            changes["time_min"] = str(outcome.estimate_s // 60)
        sizes = _sizes(job, result, changes)
        variables = self._variables(job, result, changes, sizes)
        if result.record.mode != "off":
            changes["admin_comment"] = _admin_comment(job, result, sizes)
            if outcome.attempts or (context and context.may_requeue):
                changes["requeue"] = "1"
        reply = {}
        for field, value in {**moved, **changes}.items():
            reply[f"set.{field}"] = value
        for name, value in variables.items():
            reply[f"env.{name}"] = value
        return reply

    def _variables(
        self, job: SlurmJob, result: SubmitResult, changes: Mapping[str, str], sizes: _Sizes
    ) -> dict[str, str]:
        variables = dict(result.environment)
        if job.request.resources.gpus is not ABSENT:
            variables.update(adapter.gpu_variables(changes, self._inherited))
        if empties := _EMPTIES.search(self._flags):  # for a job that does not export cli_filter's own
            variables[APPENDS] = empties[1]
        if result.repeat:  # it keeps its tag, which sbatch may not have exported
            variables[tag.VARIABLE] = dict(self.request.work.environment)[tag.VARIABLE]
        else:
            variables.update(job_variables(job, result, changes, sizes, self._inherited, filtered=self._filtered))
        return variables


def _needs_filter(script: str) -> bool:
    """Return whether the script reads its memory request, or gives a step one."""
    if "SLURM_MEM_PER_" in script:
        return True
    lines = script.split("\n") if "srun" in script else ()
    return any(_SRUN.search(line.rpartition("--mem")[0]) for line in lines if "--mem" in line)


def _admin_comment(job: SlurmJob, result: SubmitResult, size: _Sizes) -> str:
    entries, outcome = {}, result.record.outcome
    if attempts := outcome.attempts:  # for the epilog, should the steward be down
        entries[slurm_admin_comment.OWN_MINUTES] = str(attempts[-1][0] // 60)
    if sizes := outcome.attempt_mib:  # for the epilog too
        basis, asked = job.request.notation.reservation, job.request.resources
        each = basis.each(sizes[-1], outcome.granted)
        if sizes[-1] < (asked.memory_mib or 0):
            each |= 1  # an odd size marks one that jobfit chose, here as in the steward
        entries[slurm_admin_comment.WHOLE_MIB[basis.per]] = str(each)
    if own := result.controls.own_memory:  # for a node that has no tag, or cannot verify it
        entries[slurm_admin_comment.OWN_MEMORY] = slurm_admin_comment.format_own_memory(own)
    if size.resizable or size.granted_mib < size.asked_mib or size.cpus < size.own_cpus:
        entries[slurm_admin_comment.OWN] = _own(job, size)
    entries[slurm_admin_comment.DECISION] = result.record.id
    return slurm_admin_comment.with_entries(job.description.get("admin_comment", ""), entries)


class _Sizes(NamedTuple):
    """What a job asked for and what it gets. Memory is per node, CPU or GPU, as the user gave it."""

    asked_mib: int
    granted_mib: int
    asked_cpus: int
    cpus: int
    own_cpus: int  # that it may run on, whatever is reserved; 0 if it never borrows any
    resizable: bool  # the steward may resize it while it waits


def job_variables(
    job: SlurmJob,
    result: SubmitResult,
    changes: Mapping[str, str],
    sizes: _Sizes,
    inherited: Mapping[str, str],
    *,
    filtered: bool,
) -> dict[str, str]:
    """Return the variables to set on the job, with an empty value for each unneeded one that it would inherit.

    `inherited` is the submitter's environment, which may be another job's. `filtered` says that the submission came
    through cli_filter.
    """
    step = job.request.notation.cpu_step
    variables = {name: "" for name in (RESIZED, ASKED, OWN, MEMORY_IS, RESTORE) if inherited.get(name)}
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
    granted_mib = (
        int(changes[job.memory_field].replace("=", ":").rpartition(":")[2])
        if job.memory_field in changes
        else asked_mib
    )
    cpus = int(changes.get("min_cpus", asked_cpus))
    if cpus < asked_cpus and job.request.notation.reservation.per == "cpus":
        asked_mib = ceil_div(asked_mib * asked_cpus, cpus)  # its request, spread over the CPUs that it keeps
    record = result.record
    resizable = (record.context and record.context.resizable) or any(
        change.field == "cpus" and change.source for change in record.outcome.changes
    )
    own_cpus = result.own_cpus or 0
    return _Sizes(asked_mib, granted_mib, asked_cpus, cpus, own_cpus, bool(asked_mib and resizable))


def _own(job: SlurmJob, sizes: _Sizes) -> str:
    """Return the value of OWN. Its memory is per node, CPU or GPU, as the user gave it."""
    tasks = job.request.notation.cpu_step
    return f"{sizes.own_cpus // tasks}:{tasks}:{job.memory_each_mib or 0}"


def _for_cli_filter(job: SlurmJob, sizes: _Sizes, changes: Mapping[str, str]) -> dict[str, str]:
    """Return the variables by which cli_filter fits the job's own srun calls to its new size."""
    variables, fewer_cpus = {}, sizes.cpus < sizes.asked_cpus
    if fewer_cpus or sizes.granted_mib < sizes.asked_mib:
        per_task = changes["cpus_per_task"] if fewer_cpus else 0
        variables[RESIZED] = f"{sizes.asked_mib}:{min(sizes.granted_mib, sizes.asked_mib)}:{per_task}"
    if sizes.resizable:
        variables[ASKED] = str(sizes.asked_mib)
    if (sizes.resizable or sizes.cpus < sizes.own_cpus) and sizes.own_cpus > job.request.notation.cpu_step:
        variables[OWN] = _own(job, sizes)
    if sizes.asked_mib and (sizes.resizable or fewer_cpus):
        variables[MEMORY_IS] = _SUFFIXES[job.request.notation.reservation.per]
    return variables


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

    Under MaxMemPerCPU Slurm adds CPUs for a job's memory, in `_valid_pn_min_mem` of job_mgr.c, and a job whose memory
    is lowered first would lose them. A job for which those CPUs are not certain is returned as it is. It then breaks
    the limit, and so is not lowered.
    """
    most_mib = _most_for_each_cpu(site, queues)
    adjusted = _adjusted(job, most_mib) if most_mib else None
    if adjusted is None:
        return job
    fields = adapter.modifications(job, adjusted)
    read = read_job({**job.description, **fields}, job.request.work, site)
    notation = replace(read.request.notation, fixed=(("cpus", _CPUS_FOR_MEMORY), *read.request.notation.fixed))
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
