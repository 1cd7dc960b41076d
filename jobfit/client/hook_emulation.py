"""Takes a bsub or sbatch command line to a decision as the scheduler's hook would, for `explain`, `run` and `tune`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional

from esub.scheduler import registry
from esub.scheduler.messages import Submission, read_whole_script
from jobcore import codec, hook_client
from jobcore.errors import InputError
from jobcore.records import DecisionRecord
from jobcore.resources import ABSENT, UNKNOWN, Amount, Resources
from jobcore.schedulers import traits as schedulers
from jobcore.service import wire
from jobcore.service.wire import Message
from jobcore.site.model import Site
from jobfit.client.service_client import Transport


@dataclass(frozen=True)
class Result:
    """What the hook would have done."""

    decision: Optional[DecisionRecord] = None
    passed: Optional[str] = None  # why it went through untouched, with no decision
    environment: Mapping[str, str] = field(default_factory=dict)
    edits: Mapping[str, str] = field(default_factory=dict)  # in the scheduler's own terms
    notice: str = ""


def read_submission(
    words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
) -> Submission:
    """Parse a command line into the messages that a hook would send, or raise Unreadable.

    A command line that starts with no scheduler's command is a job that asks for nothing.
    """
    traits = schedulers.submit_commands().get(os.path.basename(words[0]), schedulers.LOCAL)
    chosen = registry.get(traits.name)
    submission = chosen.read_command_line(words, site, environment, read_stdin)
    forwarded = (name for name in (*hook_client.VARIABLES, *chosen.variables) if name in environment)
    common = {"reads_files": "1", "sizes_files": "1", **{f"env.{name}": environment[name] for name in forwarded}}
    return replace(submission, messages=tuple({**common, **message} for message in submission.messages))


def submit(submission: Submission, transport: Transport, *, dry: bool) -> Result:
    """Have a submission decided, and return what the hook would do. A `dry` decision is not recorded."""
    if not submission.messages:
        return Result(passed=submission.unreadable)
    flags = {"dry": "1"} if dry else {}
    replies = [_converse(transport, {**message, **flags}) for message in submission.messages]
    if undecided := next((reply for reply in replies if "record" not in reply), None):
        return Result(passed=undecided.get("reason") or undecided.get("error") or "it is no submission")
    decisions, first = [codec.loads(DecisionRecord, reply["record"]) for reply in replies], replies[0]
    edits, environment = registry.get(decisions[0].scheduler).read_reply(first)
    return Result(
        decision=decisions[0] if len(decisions) == 1 else _sum_components(decisions),
        environment=environment,
        edits=edits,
        notice=first.get("notice", ""),
    )


def _converse(transport: Transport, message: Message) -> Message:
    def service(fields: hook_client.Fields) -> hook_client.Fields:
        return wire.to_fields(transport(wire.from_fields(fields)))

    return wire.from_fields(hook_client.converse(wire.to_fields(message), service))


def _sum_components(decisions: Sequence[DecisionRecord]) -> DecisionRecord:
    """Return one decision with the totals of a heterogeneous job's components."""

    def total(amounts: Sequence[Amount]) -> Amount:
        numbers = [amount for amount in amounts if isinstance(amount, int)]
        if len(numbers) == len(amounts):
            return sum(numbers)
        return amounts[0] if len(set(amounts)) == 1 else UNKNOWN

    def add(parts: Sequence[Resources]) -> Resources:
        totals = {name: total([getattr(part, name) for part in parts]) for name in vars(parts[0])}
        gpus = total([part.gpus for part in parts if part.gpus is not ABSENT] or [ABSENT])
        return Resources(**{**totals, "walltime_s": parts[0].walltime_s, "gpus": gpus})

    outcome = replace(
        decisions[0].outcome,
        granted=add([decision.outcome.granted for decision in decisions]),
        rejected=next(filter(None, (decision.outcome.rejected for decision in decisions)), None),
        warnings=tuple(dict.fromkeys(warning for decision in decisions for warning in decision.outcome.warnings)),
    )
    return replace(decisions[0], requested=add([decision.requested for decision in decisions]), outcome=outcome)


def read_stdin() -> str:
    """Return the job script on stdin. Raises InputError if stdin is a terminal or is empty."""
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("no command was given; add one, or pass a job script on stdin")
    script = read_whole_script(sys.stdin.buffer, "stdin")
    if not script.strip():
        raise InputError("no command was given, and stdin holds no job script")
    return script
