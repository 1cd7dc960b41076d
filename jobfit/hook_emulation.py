"""Plays bsub's or sbatch's part: takes a command line to the counter as the scheduler's hook would."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional

from esub.decision import probe, walltime
from esub.dispatch import HINT
from esub.lsf.syntax.bsub import read_bsub
from esub.lsf.syntax.parm import COMMAND, format_parm, parse_parm
from esub.pipeline import OPT_OUT, OWN_NAME
from esub.signature.identify import HEAP_VARIABLES
from esub.slurm.syntax.command_line import read_command_line
from esub.slurm.syntax.options import PROGRAMS
from jobcache import codec, tag
from jobcache.hook_client import read_script, total_size
from jobcache.records import DecisionRecord
from jobcache.resources import UNKNOWN, Amount, Resources
from jobcache.service.wire import Message, prefixed
from jobcache.site import Site
from jobfit.service_client import Transport

SUBMITTERS = ("bsub", *PROGRAMS)
_FORWARDED = (
    tag.VARIABLE,
    probe.VARIABLE,
    walltime.VARIABLE,
    OPT_OUT,
    OWN_NAME,
    "LSB_DEFAULTQUEUE",
    "LSB_DEFAULTPROJECT",
    *HEAP_VARIABLES,
)


@dataclass(frozen=True)
class Submission:
    messages: tuple[Message, ...]  # one for each component; none if the options cannot be read
    argv: tuple[str, ...] = ()  # the job's command, or the arguments of its script
    script: Optional[str] = None
    directory: Optional[str] = None
    unreadable: Optional[str] = None


@dataclass(frozen=True)
class Result:
    decision: Optional[DecisionRecord] = None
    passed: Optional[str] = None  # why it went through untouched, with no decision
    environment: Mapping[str, str] = field(default_factory=dict)
    edits: Mapping[str, str] = field(default_factory=dict)  # in the scheduler's own terms
    notice: str = ""


def read_file(path: str) -> Optional[str]:
    return os.fsdecode(read_script(os.fsencode(path))) or None


def _read_whole(path: str) -> Optional[str]:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return None


def read_submission(
    words: Sequence[str], site: Site, environment: Mapping[str, str], read_stdin: Callable[[], str]
) -> Submission:
    """Words that start with no scheduler's command are a job that asks for nothing. Raises Unreadable."""
    common = {
        "reads_files": "1",
        "sizes_files": "1",
        **{f"env.{name}": environment[name] for name in _FORWARDED if name in environment},
    }
    program = os.path.basename(words[0])
    if program in PROGRAMS:
        line = read_command_line([program, *words[1:]], environment, read_stdin, _read_whole)
        directory = os.path.abspath(line.components[0].get("work_dir", ".") if line.components else ".")
        common.update({"op": "slurm", f"env.{HINT}": "terminal:"})
        if line.script is not None:
            common.update({f"argument.{n}": value for n, value in enumerate(line.arguments, 1)}, script=line.script)
        messages = (
            {**common, **{f"job.{k}": v for k, v in {**f, "work_dir": directory}.items()}} for f in line.components
        )
        return Submission(tuple(messages), line.arguments, line.script, directory, line.unreadable)
    common.update(op="lsf", terminal="1", cwd=os.getcwd())
    if program != "bsub":
        return Submission(({**common, "parm": format_parm({COMMAND: shlex.join(words)})},), tuple(words))
    bsub = read_bsub(words[1:], read_stdin, read_file, site.lsf.parses_scripts)
    return Submission(
        messages=() if bsub.unreadable else ({**common, "parm": format_parm(bsub.parm)},),
        argv=bsub.argv,
        script=bsub.script,
        directory=str(bsub.parm.get("LSB_SUB3_CWD", "")) or None,
        unreadable=bsub.unreadable,
    )


def submit(submission: Submission, counter: Transport, *, dry: bool) -> Result:
    if not submission.messages:
        return Result(passed=submission.unreadable)
    replies = [_converse(counter, {**message, **({"dry": "1"} if dry else {})}) for message in submission.messages]
    if undecided := next((reply for reply in replies if "record" not in reply), None):
        return Result(passed=undecided.get("reason") or undecided.get("error") or "it is no submission")
    decisions, first = [codec.loads(DecisionRecord, reply["record"]) for reply in replies], replies[0]
    return Result(
        decision=decisions[0] if len(decisions) == 1 else _sum_components(decisions),
        environment={**_environment(first.get("environment", "")), **prefixed(first, "env.")},
        edits={**parse_parm(first.get("modify", "")), **prefixed(first, "set.")},
        notice=first.get("notice", ""),
    )


def _converse(counter: Transport, message: Message) -> Message:
    while (reply := counter(message)).get("status") == "need":
        if "path" in reply:
            message[f"file.{reply['path']}"] = read_file(reply["path"]) or ""
        else:
            message["input_bytes"] = str(total_size(os.fsencode(reply["sizes"])))
    return reply


def _environment(text: str) -> dict[str, str]:
    return {name: value[1:-1] for name, _, value in (line.partition("=") for line in text.split("\n") if line)}


def _sum_components(decisions: Sequence[DecisionRecord]) -> DecisionRecord:
    def total(amounts: Sequence[Amount]) -> Amount:
        numbers = [amount for amount in amounts if isinstance(amount, int)]
        return sum(numbers) if len(numbers) == len(amounts) else amounts[0] if len(set(amounts)) == 1 else UNKNOWN

    def add(parts: Sequence[Resources]) -> Resources:
        totals = {name: total([getattr(part, name) for part in parts]) for name in vars(parts[0])}
        return Resources(**{**totals, "walltime_s": parts[0].walltime_s})

    outcome = replace(
        decisions[0].outcome,
        granted=add([decision.outcome.granted for decision in decisions]),
        rejected=next(filter(None, (decision.outcome.rejected for decision in decisions)), None),
    )
    return replace(decisions[0], requested=add([decision.requested for decision in decisions]), outcome=outcome)
