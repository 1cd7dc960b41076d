"""Answers a hook's message: hands it to its scheduler's code, and turns the decision into a reply."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Optional

from esub.pipeline import Pipeline
from esub.request import Submitter, Unreadable, Work
from esub.routing.updates import judge
from esub.scheduler import registry
from esub.scheduler.hook_call import HookCall, HookReply, SubmitResult, Verdict
from esub.signature.effort import Effort
from esub.signature.identify import Identity
from esub.signature.recent import RecentIdentities
from jobcore.codec import changed
from jobcore.masking import lines, printable
from jobcore.service.wire import Message
from jobcore.units import MIB

_BYTES = re.compile(r"\d{1,16}", re.A)


@dataclass(frozen=True)
class Answer:
    """The reply to a hook, with what the service is to record: the decision, and the kind of any fault."""

    reply: Message
    result: Optional[SubmitResult] = None
    fault: Optional[str] = None


class _NeedFile(Exception):
    """The hook runs as the user, so it is the one to read the file and ask again."""


class _NeedSizes(Exception):
    """Likewise for the total size of some files."""


def answer(pipeline: Pipeline, submitter: Submitter, message: Message, effort: Optional[Effort] = None) -> Answer:
    """`effort` bounds the reading of its script. Raises KeyError for an `op` that no scheduler's hook sends."""
    asker = registry.of_operation(message["op"])
    if asker is None:
        raise KeyError(message["op"])
    call = HookCall(
        message,
        pipeline.settings,
        identify=partial(_identify, pipeline.identities, submitter.uid, message, effort),
        actions_for=lambda request, identity: pipeline.match(request, submitter, identity).active.actions,
        process=lambda request, identity: pipeline.process(request, submitter, identity, dry="dry" in message),
        judge=lambda update: judge(pipeline.router, submitter, update),
        place=lambda request, identity: pipeline.router.route(request, submitter, identity).request,
        user=submitter.name,
    )
    try:
        return _with_status(pipeline, asker.answer(call))
    except _NeedFile as need:
        return Answer({"status": "need", "path": need.args[0]})
    except _NeedSizes as need:
        return Answer({"status": "need", "sizes": "\n".join(need.args[0])})
    except Unreadable as error:
        return Answer({"status": "pass", "reason": str(error)}, fault="not-understood")


def _identify(recent: RecentIdentities, uid: int, message: Message, effort: Optional[Effort], work: Work) -> Identity:
    def read_file(path: str) -> Optional[str]:
        if "reads_files" in message and f"file.{path}" not in message:
            raise _NeedFile(path)
        return message.get(f"file.{path}") or None

    identity = recent.identify(work, read_file, effort, (uid, "reads_files" in message))
    if not identity.inputs or identity.unlearnable or "sizes_files" not in message:
        return identity
    told = [message["input_bytes"]] if "input_bytes" in message else [message.get(f"size.{p}") for p in identity.inputs]
    if None in told:
        raise _NeedSizes(identity.inputs)
    size = sum([int(text) for text in told if text and _BYTES.fullmatch(text)])
    return changed(identity, input_mib=float(f"{size / MIB:.4g}")) if size else identity


def _with_status(pipeline: Pipeline, reply: HookReply) -> Answer:
    result, verdict = reply.result, reply.verdict
    if result is None:
        told = _told(verdict.rejected, verdict.warnings) if verdict != Verdict() else {"status": "ok"}
        return Answer({**told, **reply.fields})
    outcome = result.outcome
    notice = pipeline.notice(result) if reply.terminal else ""
    fields = _told(outcome.rejected, [text for _, text in outcome.warnings], notice)
    if not outcome.rejected:
        fields = {**reply.fields, **fields}
    return Answer(fields, result, "not-understood" if reply.request and reply.request.not_understood else reply.fault)


def _told(rejected: Optional[str], warnings: Sequence[str], notice: str = "") -> Message:
    """The status, with what the user is to read."""
    if rejected:
        return {"status": "reject", "notice": printable(f"jobfit: {rejected}")}
    return {
        "status": "ok",
        "notice": lines(filter(None, [*[printable(f"jobfit: {text}") for text in warnings], notice])),
    }
