"""Answers the messages of Slurm's two submit hooks, cli_filter.lua and job_submit.lua."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from esub.decision import consent
from esub.policy.model import Actions
from esub.request import Request, Work
from esub.scheduler.hook_call import FROM_CONTROLLER, HookCall, HookReply, SubmitResult
from esub.signature.identify import Identity, digest
from esub.signature.variables import EXPORTS, with_listed_wishes
from esub.slurm import adapter, gpus, placement
from esub.slurm.memory_per_cpu import with_cpus_for_memory
from esub.slurm.syntax.command_line import wrapped
from esub.slurm.updates import read_update
from esub.slurm.variables import APPENDS, job_variables
from jobcore import bounds, codec, tag
from jobcore.resources import ABSENT, number
from jobcore.schedulers import slurm_admin_comment
from jobcore.schedulers.traits import SLURM
from jobcore.service.wire import Message, prefixed
from jobcore.site.model import Site

HINT = "JOBFIT_HINT"
SETS_TEXT = "sets_text"  # in the message of a job_submit.lua that can write a partition and the like
OWN_MINUTES = f"{slurm_admin_comment.OWN_MINUTES}="
_COMMENT = re.compile(r"(?m)^#.*")
_SRUN = re.compile(r"\bsrun\b")
_MAX_HINT = 8192
_CARRIED = re.compile(r",(JOBFIT_[A-Z_]+)=((?:[0-9a-f]{2})+)")
_DIGEST = re.compile(r"[0-9a-f]{1,24}")


def _work(message: Message, flags: str = "") -> Work:
    """Return what the job runs. cli_filter's `flags` carry the variables of jobfit that sbatch does not export."""
    arguments = prefixed(message, "argument.")
    carried = {name: os.fsdecode(bytes.fromhex(value)) for name, value in _CARRIED.findall(flags)}
    return Work(
        text=wrapped(message["wrap"]) if "wrap" in message else message.get("script"),
        arguments=tuple(arguments.values()),
        cwd=message.get("job.work_dir", ""),
        name=message.get("job.name", ""),
        environment=tuple(with_listed_wishes({**carried, **prefixed(message, "env.")}).items()),
    )


def _binding(work: Work) -> str:
    """What cli_filter and slurmctld both see of a job, so that a hint cannot stick to another one."""
    return digest(_COMMENT.sub("", work.text or "").strip(), *work.arguments)


def answer_cli_filter(call: HookCall) -> HookReply:
    """slurmctld cannot read the user's files, so cli_filter has the identity worked out and passes it along."""
    message, site = call.message, call.settings.site
    work = _work(message)
    identity = codec.changed(call.identify(work), commands=(), inputs=())
    reply = {"hint": ""}
    rerun = identity.rerun or dict(work.environment).get(consent.VARIABLE, "")
    said = rerun or message.get("requeue", "no")
    words = (rerun, message.get("requeue", ""))
    refused = any(word.lower() in consent.NO for word in words)
    # Only cli_filter can have a job's output appended, which keeps that of its first run if it is requeued.
    # Until Slurm's own setting is known, there is no telling whether a first run would have emptied its files.
    policy, config = call.settings.policy, site.slurm.config
    if config and policy.enforces and not refused and (said.lower() not in consent.NO or policy.requeues):
        reply.update({"append": "1"} if config.appends else {"append": "1", "empties": "1"})
    exports = "=" in message.get(f"env.{EXPORTS}", "")  # slurmctld cannot tell these from the rest of the environment
    if not identity.read_files and not identity.starts_steps and identity.input_mib is None and not exports:
        return HookReply(reply)
    return HookReply({**reply, "hint": f"{_binding(work)}.{base64.b64encode(codec.dumps(identity).encode()).decode()}"})


def _with_hint(identity: Identity, work: Work, hint: str) -> Optional[Identity]:
    """A hint is the user's own input, and can move their job only within their own history. None for a bad one."""
    binding, _, payload = hint.partition(".")
    if not payload or binding != _binding(work):
        return identity
    if len(payload) > _MAX_HINT:
        return None
    try:
        hinted = codec.loads(Identity, base64.b64decode(payload))
    except (ValueError, RecursionError):
        return None
    if not _is_sound(hinted):
        return None
    programs = (*identity.programs, *hinted.programs)
    steps = identity.starts_steps or hinted.starts_steps
    return codec.changed(
        hinted, label=hinted.label[:60], programs=programs, commands=identity.commands, starts_steps=steps
    )


def _is_sound(hinted: Identity) -> bool:
    names = (hinted.label, hinted.full_label, hinted.own_name, hinted.step)
    texts = (hinted.digest, hinted.unlearnable, hinted.rerun, *names)
    digests = (hinted.family, hinted.portable, hinted.variant, hinted.earlier)
    return (
        hinted.digest.isascii()
        and all(text is None or _DIGEST.fullmatch(text) for text in digests)
        and all(text.isprintable() for text in texts if text)
        and len(hinted.unlearnable or "") <= 200
        and bounds.is_input_mib(hinted.input_mib)
        and 0 <= (hinted.floor_mib or 0) <= bounds.MOST_MIB
    )


def _needs_filter(script: str) -> bool:
    """Whether the script reads its memory request, or gives a step one."""
    if "SLURM_MEM_PER_" in script:
        return True
    lines = script.split("\n") if "srun" in script else ()
    return any(_SRUN.search(line.rpartition("--mem")[0]) for line in lines if "--mem" in line)


def answer_job_submit(call: HookCall) -> HookReply:
    """The fields of the job description that job_submit.lua is to set, and the variables."""
    message, site = call.message, call.settings.site
    # With --export=NONE, sbatch passes on only the variables whose names start with SLURM_.
    flags, filtered, hint = (message.get(f"env.{HINT}") or message.get(f"env.SLURM_{HINT}", "")).partition(":")
    work = _work(message, flags)
    job = adapter.read_job(prefixed(message, "job."), work, site)
    if SETS_TEXT not in message:
        job = replace(job, request=codec.changed(job.request, unseen=placement.UNSEEN_BY_OLD_HOOKS))
    unhinted = call.identify(work)
    hinted = _with_hint(unhinted, work, hint)
    identity = hinted or unhinted
    if work.text is not None and (job.memory_each_mib is None or site.clusters):
        job = _as_slurm_will_make_it(job, call, identity)
    request = codec.changed(job.request, keeps_output="append" in flags.split(","))
    if not filtered and not request.keeps_request and _needs_filter(work.text or ""):
        reason = "it reads or hands on its memory request, which needs jobfit's cli_filter"
        request = replace(request, keeps_request=reason)
    if FROM_CONTROLLER in message and site.cluster(SLURM.name) is None:
        request = replace(request, keeps_request="jobfit finds no scontrol, and so cannot read Slurm's limits")
    result = call.process(request, identity)
    moved = placement.modifications(result.placed, result.outcome.moves) if result.placed else {}
    if moved.keys() & {"admin_comment", "shared"}:
        job = _as_moved(job, result.placed or request, moved)
    changes = adapter.modifications(job, result.outcome.granted)
    if changes or (result.record.context and result.record.context.resizable):
        changes = {**dict(job.anticipated), **changes}
    environment = {**result.environment, **gpus.variables(changes, prefixed(message, "env."))}
    if empties := re.search(r",empties([12])", flags):  # for a job that does not export cli_filter's own
        environment[APPENDS] = empties[1]
    if result.repeat:  # it keeps its tag, which sbatch may not have exported
        environment[tag.VARIABLE] = dict(work.environment)[tag.VARIABLE]
    else:
        variables = job_variables(job, result, changes, prefixed(message, "env."), filtered=bool(filtered))
        environment.update(variables)
    if result.record.mode != "off":
        changes["admin_comment"] = _admin_comment(job, result)
        if result.outcome.attempts or (result.record.context and result.record.context.may_requeue):
            changes["requeue"] = "1"
    reply = {f"set.{field}": value for field, value in {**moved, **changes}.items()}
    reply.update({f"env.{name}": value for name, value in environment.items()})
    return HookReply(
        reply, request, result, terminal="terminal" in flags.split(","), fault=None if hinted else "invalid-hint"
    )


def answer_job_modify(call: HookCall) -> HookReply:
    """Whether the owner's `scontrol update` may go through."""
    return HookReply({}, verdict=call.judge(read_update(call.message, call.settings.site)))


def _as_moved(job: adapter.SlurmJob, placed: Request, moved: Mapping[str, str]) -> adapter.SlurmJob:
    return replace(job, request=placed, description={**job.description, **moved})


def _as_slurm_will_make_it(job: adapter.SlurmJob, call: HookCall, identity: Identity) -> adapter.SlurmJob:
    """Return the job with what Slurm adds after the hook: its default memory, and CPUs for its memory."""
    site = call.settings.site
    queues, actions = call.place(job.request, identity).placement.queues, call.actions_for(job.request, identity)
    if job.memory_each_mib is None:
        job = _with_default_memory(job, actions, site, queues)
    if not actions.learns or actions.memory_per_cpu_mib:
        return job
    adjusted = with_cpus_for_memory(job, site, queues)
    return adjusted if actions.allows_cpus(number(adjusted.request.resources.cpus)) else job


def _with_default_memory(
    job: adapter.SlurmJob, actions: Actions, site: Site, queues: tuple[str, ...]
) -> adapter.SlurmJob:
    """A job that names no memory counts as asking for Slurm's default, if only a learned value would change that."""
    request = job.request
    sets_cpus = actions.memory_per_cpu_mib or (actions.default_cpus and not request.notation.cpus_stated)
    sets_cpus = sets_cpus or actions.min_cpus or (actions.cpus_per_gpu and request.resources.gpus is not ABSENT)
    if not actions.learns or actions.default_memory_mib or sets_cpus or request.keeps_request:
        return job
    stated = adapter.with_default_memory(job, site, queues) or job
    asked = stated.request.resources
    caps = ((number(asked.cpus), actions.max_cpus), (asked.memory_mib, actions.max_memory_mib))
    if isinstance(actions.min_memory_mib, int) and (asked.memory_mib or 0) < actions.min_memory_mib:
        return job
    return job if any(isinstance(cap, int) and (amount or 0) > cap for amount, cap in caps) else stated


def _admin_comment(job: adapter.SlurmJob, result: SubmitResult) -> str:
    entries = {}
    if attempts := result.outcome.attempts:  # for the epilog, should the steward be down
        entries[slurm_admin_comment.OWN_MINUTES] = str(attempts[-1][0] // 60)
    if sizes := result.outcome.attempt_mib:  # likewise, and odd unless it is the user's own, as the steward's are
        basis, asked = job.request.notation.reservation, job.request.resources
        each = basis.each(sizes[-1], result.outcome.granted) | (sizes[-1] < (asked.memory_mib or 0))
        entries[slurm_admin_comment.WHOLE_MIB[basis.per]] = str(each)
    if own := result.controls.own_memory:  # for a node that has no tag, or cannot verify it
        entries[slurm_admin_comment.OWN_MEMORY] = slurm_admin_comment.format_own_memory(own)
    entries[slurm_admin_comment.DECISION] = result.record.id
    return slurm_admin_comment.with_entries(job.description.get("admin_comment", ""), entries)
