"""Answers a hook's message. `submit` is the whole path of a submission."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, Optional, Union

from esub.pipeline import Pipeline
from esub.request import Submitter, Unreadable, Work
from esub.routing.moves import describe_move
from esub.routing.updates import judge
from esub.scheduler import registry
from esub.scheduler.messages import Job, Preview, SubmitResult, Update, Verdict
from esub.signature.identify import Identity
from esub.signature.shell import Effort
from jobcore.codec import changed
from jobcore.masking import lines, printable
from jobcore.resources import WORDS, describe
from jobcore.service.wire import Message
from jobcore.units import MIB

_BYTES = re.compile(r"\d{1,16}", re.A)


class Answer(NamedTuple):
    """The reply to a hook, with what the service is to record: the decision, and the kind of any fault."""

    reply: Message
    result: Optional[SubmitResult] = None
    fault: Optional[str] = None


class NeedFiles(Answer):
    """A reply that has the hook read a file, or add up the sizes of files, and ask again. It runs as the user."""


def answer(pipeline: Pipeline, submitter: Submitter, message: Message, effort: Optional[Effort] = None) -> Answer:
    """Answer any message of a hook. `effort` bounds the reading of a job's script.

    Raises KeyError for an `op` that no scheduler's hook sends.
    """
    scheduler = registry.of_operation(message["op"])
    if scheduler is None:
        raise KeyError(message["op"])
    try:
        asked = scheduler.read(message, pipeline.settings, submitter.name)
        if isinstance(asked, Job):
            return submit(pipeline, submitter, asked, message, effort)
        if isinstance(asked, Preview):
            return answer_preview(pipeline, submitter, asked, message, effort)
        if isinstance(asked, Update):
            return answer_update(pipeline, submitter, asked)
        return Answer({"status": "ok", **asked})
    except Unreadable as error:
        return Answer({"status": "pass", "reason": str(error)}, fault="not-understood")


def submit(pipeline: Pipeline, submitter: Submitter, job: Job, message: Message, effort: Optional[Effort]) -> Answer:
    """Identify, route and decide a job that was read from `message`, and write the reply."""
    identity = _identify(pipeline, submitter, job.request.work, message, effort)
    if isinstance(identity, NeedFiles):
        return identity
    hinted = job.with_hint(identity)
    identity = hinted or identity

    route = pipeline.router.route(changed(job.request, user=submitter.name), submitter, identity)
    actions = route.matched.active.actions
    if job.fill_defaults(route.request.placement, actions):  # other rules may match the job with those amounts
        route = pipeline.router.route(changed(job.request, user=submitter.name), submitter, identity)
        actions = route.matched.active.actions

    result = pipeline.decide(route, submitter, identity, dry="dry" in message)

    outcome, fields = result.record.outcome, job.write(result, actions)
    notice = _notice(pipeline, result) if job.at_terminal and (outcome.changes or outcome.moves) else ""
    warnings = [text for _, text in outcome.warnings] if outcome.warnings else []
    status = _status(outcome.rejected, warnings, notice)
    fault = None if hinted else "invalid-hint"
    if job.request.not_understood:
        fault = "not-understood"
    return Answer(status if outcome.rejected else {**fields, **status}, result, fault)


def answer_preview(
    pipeline: Pipeline, submitter: Submitter, preview: Preview, message: Message, effort: Optional[Effort]
) -> Answer:
    """Identify a job for a hook that sees it before it is submitted, as Slurm's cli_filter does."""
    identity = _identify(pipeline, submitter, preview.work, message, effort)
    if isinstance(identity, NeedFiles):
        return identity
    return Answer({"status": "ok", **preview.write(identity)})


def answer_update(pipeline: Pipeline, submitter: Submitter, update: Update) -> Answer:
    """Accept or reject a user's change to a job that is already submitted."""
    verdict = judge(pipeline.router, submitter, update)
    return Answer({"status": "ok"} if verdict == Verdict() else _status(verdict.rejected, verdict.warnings))


class _FileNotSent(Exception):
    """Stops the reading of a script at a file that the hook has yet to send. It never leaves `_identify`."""


def _identify(
    pipeline: Pipeline, submitter: Submitter, work: Work, message: Message, effort: Optional[Effort]
) -> Union[Identity, NeedFiles]:
    """Return the job's identity with the size of its input, or ask for the files that the message lacks."""
    reads_files = "reads_files" in message

    def read_file(path: str) -> Optional[str]:
        if reads_files and f"file.{path}" not in message:
            raise _FileNotSent(path)
        return message.get(f"file.{path}") or None

    try:
        identity = pipeline.identities.identify(work, read_file, effort, (submitter.uid, reads_files))
    except _FileNotSent as missing:
        return NeedFiles({"status": "need", "path": missing.args[0]})
    if not identity.inputs or identity.unlearnable or "sizes_files" not in message:
        return identity
    size = 0
    for field in ["input_bytes"] if "input_bytes" in message else map("size.".__add__, identity.inputs):
        if field not in message:
            return NeedFiles({"status": "need", "sizes": "\n".join(identity.inputs)})
        if _BYTES.fullmatch(message[field]):
            size += int(message[field])
    return changed(identity, input_mib=float(f"{size / MIB:.4g}")) if size else identity


def _status(rejected: Optional[str], warnings: Sequence[str], notice: str = "") -> Message:
    """Return a reply's status, with the text that the user is to read."""
    if rejected:
        return {"status": "reject", "notice": printable(f"jobfit: {rejected}")}
    texts: list[str] = [printable(f"jobfit: {text}") for text in warnings] if warnings else []
    if notice:
        texts.append(notice)
    return {"status": "ok", "notice": lines(texts) if texts else ""}


def _notice(pipeline: Pipeline, result: SubmitResult) -> str:
    """Return the line that tells a user at a terminal what was changed, or "" if the policy gives no notices."""
    asked, outcome = result.record.requested, result.outcome
    if not pipeline.settings.policy.notices:
        return ""
    changes = [f"{move.field} {describe_move(move)}" for move in outcome.moves]
    for field in dict.fromkeys([change.field for change in outcome.changes]):
        before, after = describe(field, getattr(asked, field)), describe(field, getattr(outcome.granted, field))
        changes.append(f"{WORDS[field]} {before} -> {after}")
    return f"jobfit: {', '.join(changes)}" + (f" (jobfit why {result.record.id})" if pipeline.key else "")
