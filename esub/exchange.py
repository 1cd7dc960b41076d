"""Answers a hook's message. The submit service, the esub on its own and the jobfit command all come through here."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass, replace
from typing import Optional

from esub import reruns
from esub.desk import Desk, Ruling
from esub.lsf import adapter as lsf
from esub.lsf.parm import format_parm, parse_parm
from esub.request import Request, Submitter, Unreadable, Work
from esub.signature.identify import Identity, digest, identify
from esub.slurm import adapter as slurm
from esub.slurm.command_line import wrapped
from jobcache import codec, tag
from jobcache.resources import number
from jobcache.units import MIB
from jobcache.wire import Message, prefixed

HINT, RESIZED, ASKED = "JOBFIT_HINT", "JOBFIT_RESIZED", "JOBFIT_ASKED"
COMMENT, OWN_MINUTES = "jobfit=", "jobfit-minutes="
_NEEDS_FILTER = re.compile(r"SLURM_MEM_PER_|\bsrun\b[^\n]{0,1000}--mem")


@dataclass(frozen=True)
class Answer:
    reply: Message
    ruling: Optional[Ruling] = None
    fault: Optional[str] = None


class _NeedFile(Exception):
    """The hook runs as the user, so it is the one to read the file and ask again."""


class _NeedSizes(Exception):
    """Likewise for the total size of some files."""


def answer(desk: Desk, submitter: Submitter, message: Message) -> Answer:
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


def _finish(desk: Desk, request: Request, ruling: Ruling, reply: Message, terminal: bool) -> Answer:
    if ruling.outcome.rejected:
        reply = {"status": "reject", "notice": f"jobfit: {ruling.outcome.rejected}"}
    else:
        reply.update(status="ok", notice=desk.notice(ruling) if terminal else "")
    return Answer(reply, ruling, "not-understood" if request.not_understood else None)


def _lsf(desk: Desk, submitter: Submitter, message: Message) -> Answer:
    parm = parse_parm(message.get("parm", ""))
    if not parm or not lsf.is_submission(parm):
        return Answer({"status": "ok"})
    job = lsf.read_job(parm, desk.site, message.get("cwd", ""), prefixed(message, "env."))
    ruling = desk.rule(job.request, submitter, _identify(job.request.work, message), dry="dry" in message)
    changes = lsf.modifications(job, ruling.outcome.granted)
    if ruling.environment.get(tag.VARIABLE) and desk.site.lsf.job_description and lsf.DESCRIPTION not in parm:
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


def _slurm_hint(desk: Desk, submitter: Submitter, message: Message) -> Answer:
    """slurmctld cannot read the user's files, so cli_filter has the identity worked out and passes it along."""
    work = _slurm_work(message)
    identity = replace(_identify(work, message), commands=(), inputs=())
    reply = {"status": "ok", "hint": ""}
    said = identity.rerun or message.get(f"env.{reruns.VARIABLE}") or message.get("requeue", "no")
    if desk.plans_walltimes and said.lower() not in ("0", "no", "false"):
        reply["append"] = "1"  # only cli_filter can have a job's output appended
    if not identity.read_files and identity.input_mib is None:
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
    return replace(hinted, label=hinted.label[:60], programs=programs, commands=identity.commands)


def _slurm(desk: Desk, submitter: Submitter, message: Message) -> Answer:
    work = _slurm_work(message)
    job = slurm.read_job(prefixed(message, "job."), work, desk.site)
    terminal, filtered, hint = message.get(f"env.{HINT}", "").partition(":")
    request = job.request
    if not filtered and not request.keeps_request and _NEEDS_FILTER.search(work.text or ""):
        reason = "it reads or hands on its memory request, which needs jobfit's cli_filter"
        request = replace(request, keeps_request=reason)
    ruling = desk.rule(request, submitter, _with_hint(_identify(work, message), work, hint), dry="dry" in message)
    changes = slurm.modifications(job, ruling.outcome.granted)
    environment = dict(ruling.environment)
    if not ruling.repeat:
        resized = _resized(job, changes) if filtered else ""
        environment.update({RESIZED: resized} if resized or message.get(f"env.{RESIZED}") else {})
        resizable = filtered and job.memory_each_mib and ruling.record.grounds and ruling.record.grounds.resizable
        if resizable or message.get(f"env.{ASKED}"):
            environment[ASKED] = str(job.memory_each_mib) if resizable else ""
    if ruling.record.mode != "off":
        others = [
            word
            for word in job.description.get("admin_comment", "").split()
            if not word.startswith((COMMENT, OWN_MINUTES))
        ]
        if attempts := ruling.outcome.attempts:  # for the epilog, should the steward be down
            others.append(f"{OWN_MINUTES}{attempts[-1][0] // 60}")
            changes["requeue"] = "1"
        changes["admin_comment"] = " ".join([*others, COMMENT + ruling.record.id])
    reply = {f"set.{field}": value for field, value in changes.items()}
    reply.update({f"env.{name}": value for name, value in environment.items()})
    return _finish(desk, request, ruling, reply, terminal == "terminal")


def _resized(job: slurm.SlurmJob, changes: dict[str, str]) -> str:
    """ "MEMORY_ASKED:MEMORY_GRANTED:CPUS_PER_TASK", for TaskProlog and for cli_filter's handling of steps."""
    asked = job.memory_each_mib or 0
    granted = int(re.sub(r".*\D", "", changes.get(job.memory_field, str(asked))))
    fewer = int(changes.get("min_cpus", 0)) in range(1, number(job.request.resources.cpus) or 0)
    if not fewer and granted >= asked:
        return ""
    return f"{asked}:{min(granted, asked)}:{changes['cpus_per_task'] if fewer else 0}"
