"""Answers a hook's message. The submit service, the esub on its own and the jobfit command all come through here."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass, replace
from typing import Optional

from esub.decision import walltime
from esub.lsf import adapter as lsf
from esub.lsf.syntax.parm import format_parm, parse_parm
from esub.pipeline import Pipeline, Processed
from esub.policy.matching import MatchResult
from esub.request import Request, Submitter, Unreadable, Work
from esub.signature.identify import Identity, digest, identify
from esub.slurm import adapter as slurm
from esub.slurm.syntax.command_line import wrapped
from esub.slurm.variables import APPENDS, job_variables
from esub.slurm.variables import ASKED as ASKED
from esub.slurm.variables import RESIZED as RESIZED
from jobcache import codec, tag
from jobcache.resources import number
from jobcache.schedulers import slurm_admin_comment
from jobcache.service.wire import Message, prefixed
from jobcache.site import Site
from jobcache.units import MIB

HINT = "JOBFIT_HINT"
COMMENT, OWN_MINUTES = "jobfit=", "jobfit-minutes="
_NEEDS_FILTER = re.compile(r"SLURM_MEM_PER_|\bsrun\b[^\n]{0,1000}--mem")


@dataclass(frozen=True)
class Answer:
    reply: Message
    ruling: Optional[Processed] = None
    fault: Optional[str] = None


class _NeedFile(Exception):
    """The hook runs as the user, so it is the one to read the file and ask again."""


class _NeedSizes(Exception):
    """Likewise for the total size of some files."""


def answer(desk: Pipeline, submitter: Submitter, message: Message) -> Answer:
    handler = {"lsf": _lsf, "slurm": _slurm, "slurm-hint": _slurm_hint}[message["op"]]
    try:
        return handler(desk, submitter, message)
    except _NeedFile as need:
        return Answer({"status": "need", "path": need.args[0]})
    except _NeedSizes as need:
        return Answer({"status": "need", "sizes": "\n".join(need.args[0])})
    except Unreadable as error:
        return Answer({"status": "pass", "reason": str(error)}, fault="not-understood")


def _identify(work: Work, message: Message) -> Identity:
    def read_file(path: str) -> Optional[str]:
        if "reads_files" in message and f"file.{path}" not in message:
            raise _NeedFile(path)
        return message.get(f"file.{path}") or None

    identity = identify(work, read_file)
    if not identity.inputs or identity.unlearnable or "sizes_files" not in message:
        return identity
    if "input_bytes" not in message:
        raise _NeedSizes(identity.inputs)
    size = int(message["input_bytes"]) if re.fullmatch(r"\d{1,18}", message["input_bytes"], re.A) else 0
    return replace(identity, input_mib=float(f"{size / MIB:.4g}")) if size else identity


def _finish(desk: Pipeline, request: Request, ruling: Processed, reply: Message, terminal: bool) -> Answer:
    if ruling.outcome.rejected:
        reply = {"status": "reject", "notice": f"jobfit: {ruling.outcome.rejected}"}
    else:
        reply.update(status="ok", notice=desk.notice(ruling) if terminal else "")
    return Answer(reply, ruling, "not-understood" if request.not_understood else None)


def _lsf(desk: Pipeline, submitter: Submitter, message: Message) -> Answer:
    parm = parse_parm(message.get("parm", ""))
    if not parm or not lsf.is_submission(parm):
        return Answer({"status": "ok"})
    job = lsf.read_job(parm, desk.site, message.get("cwd", ""), prefixed(message, "env."))
    ruling = desk.rule(job.request, submitter, _identify(job.request.work, message), dry="dry" in message)
    changes = lsf.modifications(job, ruling.outcome.granted)
    if ruling.environment.get(tag.VARIABLE) and desk.site.lsf.job_description and lsf.DESCRIPTION not in job.parm:
        changes[lsf.DESCRIPTION] = COMMENT + ruling.record.id
    reply = {"modify": format_parm(changes), "environment": format_parm(ruling.environment)}
    return _finish(desk, job.request, ruling, reply, "terminal" in message)


def _slurm_work(message: Message) -> Work:
    arguments = prefixed(message, "argument.")
    return Work(
        text=wrapped(message["wrap"]) if "wrap" in message else message.get("script"),
        arguments=tuple(arguments.values()),
        cwd=message.get("job.work_dir", ""),
        name=message.get("job.name", ""),
        environment=tuple(prefixed(message, "env.").items()),
    )


def _binding(work: Work) -> str:
    """What cli_filter and slurmctld both see of a job, so that a hint cannot stick to another one."""
    return digest(re.sub(r"(?m)^#.*", "", work.text or "").strip(), *work.arguments)


def _slurm_hint(desk: Pipeline, submitter: Submitter, message: Message) -> Answer:
    """slurmctld cannot read the user's files, so cli_filter has the identity worked out and passes it along."""
    work = _slurm_work(message)
    identity = replace(_identify(work, message), commands=(), inputs=())
    reply = {"status": "ok", "hint": ""}
    said = identity.rerun or message.get(f"env.{walltime.VARIABLE}") or message.get("requeue", "no")
    words = (identity.rerun or message.get(f"env.{walltime.VARIABLE}", ""), message.get("requeue", ""))
    refused = any(word.lower() in walltime.NO for word in words)
    # Only cli_filter can have a job's output appended, which keeps that of its first run if it is requeued.
    if desk.enforces and not refused and (said.lower() not in walltime.NO or desk.requeues):
        config = desk.site.slurm.config
        reply.update({"append": "1", "empties": "1"} if config and not config.appends else {"append": "1"})
    if not identity.read_files and not identity.starts_steps and identity.input_mib is None:
        return Answer(reply)
    return Answer({**reply, "hint": f"{_binding(work)}.{base64.b64encode(codec.dumps(identity).encode()).decode()}"})


def _with_hint(identity: Identity, work: Work, hint: str) -> Identity:
    """A hint is the user's own input. It can move their job only within their own history."""
    binding, _, payload = hint.partition(".")
    if not payload or len(payload) > 8192 or binding != _binding(work):
        return identity
    try:
        hinted = codec.loads(Identity, base64.b64decode(payload))
    except (ValueError, RecursionError):
        return identity
    if not (hinted.digest.isascii() and hinted.label.isprintable() and (hinted.unlearnable or "").isprintable()):
        return identity
    if not 0 < (hinted.input_mib or 1) < 1e12:
        return identity
    programs = (*identity.programs, *hinted.programs)
    steps = identity.starts_steps or hinted.starts_steps
    return replace(hinted, label=hinted.label[:60], programs=programs, commands=identity.commands, starts_steps=steps)


def _slurm(desk: Pipeline, submitter: Submitter, message: Message) -> Answer:
    work = _slurm_work(message)
    job = slurm.read_job(prefixed(message, "job."), work, desk.site)
    # With --export=NONE, sbatch passes on only the variables whose names start with SLURM_.
    flags, filtered, hint = (message.get(f"env.{HINT}") or message.get(f"env.SLURM_{HINT}", "")).partition(":")
    identity = _with_hint(_identify(work, message), work, hint)
    if job.memory_each_mib is None and job.request.work.text is not None:
        job = _with_default_memory(job, desk.plans(job.request, submitter, identity), desk.site)
    request = replace(job.request, keeps_output="append" in flags.split(","))
    if not filtered and not request.keeps_request and _NEEDS_FILTER.search(work.text or ""):
        reason = "it reads or hands on its memory request, which needs jobfit's cli_filter"
        request = replace(request, keeps_request=reason)
    ruling = desk.rule(request, submitter, identity, dry="dry" in message)
    changes = slurm.modifications(job, ruling.outcome.granted)
    environment = dict(ruling.environment)
    if empties := re.search(r",empties([12])", flags):  # for a job that does not export cli_filter's own
        environment[APPENDS] = empties[1]
    if not ruling.repeat:
        variables = job_variables(job, ruling, changes, prefixed(message, "env."), filtered=bool(filtered))
        environment.update(variables)
    if ruling.record.mode != "off":
        changes["admin_comment"] = _admin_comment(job, ruling)
        if ruling.outcome.attempts or (ruling.record.grounds and ruling.record.grounds.may_requeue):
            changes["requeue"] = "1"
    reply = {f"set.{field}": value for field, value in changes.items()}
    reply.update({f"env.{name}": value for name, value in environment.items()})
    return _finish(desk, request, ruling, reply, "terminal" in flags.split(","))


def _with_default_memory(job: slurm.SlurmJob, plans: MatchResult, site: Site) -> slurm.SlurmJob:
    """A job that names no memory counts as asking for Slurm's default, if only a learned value would change that."""
    actions, request = (plans.shadow or plans.enforced).actions, job.request
    sets_cpus = actions.memory_per_cpu_mib or (actions.default_cpus and not request.form.cpus_stated)
    if not actions.learns or actions.default_memory_mib or sets_cpus or request.keeps_request:
        return job
    stated = slurm.with_default_memory(job, site) or job
    asked = stated.request.resources
    caps = ((number(asked.cpus), actions.max_cpus), (asked.memory_mib, actions.max_memory_mib))
    return job if any(isinstance(cap, int) and (amount or 0) > cap for amount, cap in caps) else stated


def _admin_comment(job: slurm.SlurmJob, ruling: Processed) -> str:
    entries = {}
    if attempts := ruling.outcome.attempts:  # for the epilog, should the steward be down
        entries[slurm_admin_comment.OWN_MINUTES] = str(attempts[-1][0] // 60)
    if own := ruling.controls.own_memory:  # for a node that has no tag, or cannot verify it
        entries[slurm_admin_comment.OWN_MEMORY] = slurm_admin_comment.format_own_memory(own)
    entries[slurm_admin_comment.DECISION] = ruling.record.id
    return slurm_admin_comment.with_entries(job.description.get("admin_comment", ""), entries)
