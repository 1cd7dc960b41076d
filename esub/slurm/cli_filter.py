"""Answers cli_filter.lua. slurmctld cannot read a user's files, so cli_filter passes it the identity as a hint."""

from __future__ import annotations

import binascii
import os
import re
from typing import Optional

from esub.decision import job_variables
from esub.request import Work
from esub.scheduler.messages import Preview
from esub.settings import Settings
from esub.signature.digests import digest
from esub.signature.identify import Identity
from esub.signature.variables import EXPORTS, with_listed_wishes
from esub.slurm.syntax.command_line import wrapped
from jobcore import bounds, codec
from jobcore.service.wire import Message, prefixed

HINT = "JOBFIT_HINT"
_COMMENT = re.compile(r"\n#.*")
_MAX_HINT = 8192
_CARRIED = re.compile(r",(JOBFIT_[A-Z_]+)=((?:[0-9a-f]{2})+)")
_DIGEST = re.compile(r"[0-9a-f]{1,24}")


class SlurmPreview(Preview):
    """A job as cli_filter sees it, inside the user's sbatch or srun."""

    def __init__(self, message: Message, settings: Settings) -> None:
        self._message, self._settings = message, settings
        self.work = read_work(message, prefixed(message, "env."))

    def write(self, identity: Identity) -> Message:
        reply = {"hint": "", **self._output_mode(identity)}
        # slurmctld cannot tell the variables of --export from the rest of the environment.
        exports = "=" in self._message.get(f"env.{EXPORTS}", "")
        if identity.read_files or identity.input_mib is not None or exports:
            payload = codec.dumps(codec.changed(identity, commands=(), inputs=()))
            reply["hint"] = f"{_binding(self.work)}.{binascii.b2a_base64(payload.encode(), newline=False).decode()}"
        return reply

    def _output_mode(self, identity: Identity) -> Message:
        """Return the fields that have a job's output appended, so that a requeue keeps the output of its first run."""
        policy, config = self._settings.policy, self._settings.site.slurm.config
        if not config or not policy.enforces:  # without Slurm's setting, a first run may or may not empty its files
            return {}
        rerun = (identity.rerun or dict(self.work.environment).get(job_variables.RERUN_VARIABLE, "")).lower()
        requeue = self._message.get("requeue", "").lower()
        if rerun in job_variables.NO or requeue in job_variables.NO:
            return {}
        if not (rerun or "requeue" in self._message or policy.requeues):
            return {}
        return {"append": "1"} if config.appends else {"append": "1", "empties": "1"}


def read_work(message: Message, variables: Message, flags: str = "") -> Work:
    """Return what the job runs. cli_filter's `flags` carry the `variables` that sbatch does not export."""
    if "=" in flags:
        variables = {
            **{name: os.fsdecode(bytes.fromhex(value)) for name, value in _CARRIED.findall(flags)},
            **variables,
        }
    return Work(
        text=wrapped(message["wrap"]) if "wrap" in message else message.get("script"),
        arguments=tuple(prefixed(message, "argument.").values()),
        cwd=message.get("job.work_dir", ""),
        name=message.get("job.name", ""),
        environment=tuple(with_listed_wishes(variables).items()),
    )


def _binding(work: Work) -> str:
    """Return a digest of what cli_filter and slurmctld both see of a job, which ties a hint to that job."""
    return digest(_COMMENT.sub("\n", f"\n{work.text or ''}").strip(), *work.arguments)


def apply_hint(identity: Identity, work: Work, hint: str) -> Optional[Identity]:
    """Return the identity with what the hint adds, or None if the hint is damaged.

    A hint is the user's own input, and can move their job only within their own history.
    """
    binding, _, payload = hint.partition(".")
    if not payload or binding != _binding(work):
        return identity
    if len(payload) > _MAX_HINT:
        return None
    try:
        hinted = codec.loads(Identity, binascii.a2b_base64(payload).decode())
    except (ValueError, RecursionError):
        return None
    if not _is_sound(hinted):
        return None
    programs = (*identity.programs, *hinted.programs)
    lasting = identity.lasting or hinted.lasting
    return codec.changed(
        hinted, label=hinted.label[:60], programs=programs, commands=identity.commands, lasting=lasting
    )


def _is_sound(hinted: Identity) -> bool:
    names = (hinted.label, hinted.full_label, hinted.own_name, hinted.step)
    texts = (hinted.digest, hinted.unlearnable, hinted.rerun, *names)
    digests = (hinted.family, hinted.portable, hinted.variant, hinted.earlier, hinted.previous)
    return (
        hinted.digest.isascii()
        and "" not in digests
        and all(map(_DIGEST.fullmatch, filter(None, digests)))
        and "".join(filter(None, texts)).isprintable()
        and len(hinted.unlearnable or "") <= 200
        and bounds.is_input_mib(hinted.input_mib)
        and 0 <= (hinted.floor_mib or 0) <= bounds.MOST_MIB
    )
