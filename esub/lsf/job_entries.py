"""Reads the entries that `bjobs -UF` and `bhist -l` print for a job, in the forms that IBM's LSF and Volclava share."""

from __future__ import annotations

import pwd
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Optional

from esub.lsf import adapter
from esub.lsf.queue import parse_moment, shown_limit
from esub.lsf.syntax.parm import LIMIT, RES_REQ, WALLTIME
from esub.request import Unreadable
from esub.scheduler.attempts import Attempt, State
from jobcore.resources import ABSENT, NOTHING_KNOWN, UNKNOWN, Resources
from jobcore.schedulers.traits import LSF
from jobcore.site.model import Site

_START = re.compile(r"^(?=Job <\d+(?:\[\d+\])?>,)", re.M)
_EVENT = re.compile(r"^(\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d(?: \d{4})?): *(?:\[\d+\] )?(.*(?:\n\t.*)*)", re.M)
_WRAP = "\n" + " " * 21
_STATES = {
    **dict.fromkeys(("PEND", "PSUSP", "WAIT", "PROV"), State.WAITING),
    **dict.fromkeys(("USUSP", "SSUSP"), State.SUSPENDED),
    **{"RUN": State.RUNNING, "DONE": State.COMPLETED, "EXIT": State.FAILED, "ZOMBI": State.INTERRUPTED},
}
_TERMINATIONS = {  # only IBM's LSF names them
    **dict.fromkeys(("OWNER", "ADMIN", "FORCE_OWNER", "FORCE_ADMIN", "BUCKET_KILL"), State.CANCELLED),
    **dict.fromkeys(("RUNLIMIT", "DEADLINE"), State.TIMED_OUT),
    **dict.fromkeys(("PREEMPT", "ZOMBIE"), State.INTERRUPTED),
    "MEMLIMIT": State.OUT_OF_MEMORY,
}
_CHANGES = {
    RES_REQ: (r"Resource requirement changes to ?: *(.*?);?$", "{}"),
    LIMIT: (r"Memory limit changes to ?: *(\d+) ?\(KB\)", "{}KB"),
    adapter.TASKS: (r"New minimal num of (?:processors|tasks) is ?: *(\d+)", "{}"),
}
_SIGNALLED = 128


@dataclass(frozen=True)
class _Entry:
    """A job's entry, with the attempt that its submission began."""

    first: Attempt
    options: dict[str, str]  # as an esub would see them
    events: list[tuple[float, str]]
    text: str


def parse_bjobs(text: str, site: Site) -> Iterator[Attempt]:
    """The present attempt of each job, with the options that it has now."""
    for entry in _entries(text):
        status = _only(r", Status <(\w+)>, Queue <[^>\s]+>", entry.text)
        if status is None:
            continue
        attempt, held = entry.first, _held(entry.options, site)
        for at, event in entry.events:
            attempt = _after(attempt, at, event)
        if held.reservation_mib is ABSENT and (combined := _only(r"^ Combined: .*(rusage\[.*?\])", entry.text)):
            held = _held({**entry.options, RES_REQ: combined}, site)  # its queue's default
        state = _STATES.get(status, State.UNKNOWN)
        yield replace(
            attempt,
            state=attempt.state if state is State.FAILED and attempt.state.is_over else state,
            word=status,
            held=held,
            waits_for=_only(r"^ PENDING REASONS:\n (.*?)(?:: \d+ hosts?)?;", entry.text),
        )


def parse_bhist(text: str, site: Site) -> Iterator[list[Attempt]]:
    """The attempts of each job, oldest first, each with the options that it had last."""
    for entry in _entries(text.replace(_WRAP, "")):
        options, attempts = dict(entry.options), []
        attempt = replace(entry.first, held=_held(options, site))
        for at, event in entry.events:
            if event.startswith("Parameters of Job are changed"):
                options.update(_changes(event))
                if not attempt.state.is_over:
                    attempt = replace(attempt, held=_held(options, site))
                continue
            if _begins_another(attempt, event):
                attempts.append(replace(attempt, state=State.REQUEUED, word="requeued", ended=attempt.ended or at))
                attempt = replace(entry.first, submitted=at, held=_held(options, site), queue=attempt.queue)
            attempt = _after(attempt, at, event)
        yield [*attempts, attempt]


def _begins_another(attempt: Attempt, event: str) -> bool:
    """Of a `brequeue -e`, the log has only the request."""
    if re.search(r"Job ?(has ?been|is ?being) ?requeued", event):
        return bool(attempt.started or attempt.ended)
    return attempt.state.is_over and bool(re.match(r"Signal <REQUEUE|(?i:dispatched)", event))


def _entries(text: str) -> Iterator[_Entry]:
    """One whose own text imitates its owner's name is left out."""
    for part in _START.split(text):
        events = [(at, event) for stamp, event in _EVENT.findall(part) if (at := parse_moment(stamp))]
        submissions = [index for index, (_, event) in enumerate(events) if event.startswith("Submitted from host")]
        named, uid = re.match(r"Job <([^>]+)>", part), _uid(_only(r", ?User ?<([^>\s]+)>,", part))
        if not (named and submissions) or uid is None:
            continue
        (submitted, submission), *later = events[submissions[-1] :]
        first = Attempt(
            scheduler=LSF.name,
            job_id=named[1],
            uid=uid,
            state=State.WAITING,
            word="PEND",
            held=Resources(),
            submitted=submitted,
            decision_id=_only(r"Job ?Description ?<jobfit=([0-9a-f]{16})>", part),
            queue=_only(r"(?:>, |, ?to ?)Queue ?<([^>\s]+)>", part),
        )
        yield _Entry(first, _options(submission, part), later, part)


def _options(submission: str, text: str) -> dict[str, str]:
    """Where bhist breaks a line at a space, that space is lost."""
    limit, minutes = shown_limit(text, "MEMLIMIT"), shown_limit(text, "RUNLIMIT")
    options = {
        RES_REQ: _only(r", ?Requested ?Resources ?<(.*?)>(?=, ?[A-Z]|;\s*$)", submission),
        adapter.TASKS: _only(r", ?(\d+) ?(?:Task\(s\)|Processors ?Requested)", submission),
        LIMIT: f"{limit[0]:.3f}{limit[1][0]}B" if limit else None,
        WALLTIME: str(round(minutes[0] * 60)) if minutes else None,
    }
    return {name: value for name, value in options.items() if value}


def _changes(event: str) -> Iterator[tuple[str, str]]:
    for name, (pattern, form) in _CHANGES.items():
        if value := _only(pattern, event):
            yield name, form.format(value)
    if minutes := _only(r"[Rr]un limit changes to ?: *(\d+) ?\(minutes\)", event):
        yield WALLTIME, str(int(minutes) * 60)


def _held(options: dict[str, str], site: Site) -> Resources:
    try:
        return replace(adapter.read_job(options, site, "", {}).request.resources, gpus=UNKNOWN)
    except Unreadable:
        return NOTHING_KNOWN


def _after(attempt: Attempt, at: float, event: str) -> Attempt:
    """The attempt once this has happened to it."""
    if re.match(r"(?i)started|dispatched", event):
        return replace(attempt, state=State.RUNNING, word="RUN", started=attempt.started or at)
    if killer := re.match(r"Signal <KILL> requested by user or administrator ?<([^>\s]+)>", event):
        return replace(attempt, cancelled_by=killer[1])
    if queue := re.match(r"(?i)switched to Queue <([^>\s]+)>", event):
        return replace(attempt, queue=queue[1])
    if event.startswith("Done successfully"):
        return replace(attempt, state=State.COMPLETED, word="DONE", ended=at, exit_code=0, cancelled_by=None)
    if exited := re.match(r"Exited(?: with exit code (\d+)| by signal (\d+))?", event):
        code = int(exited[1]) if exited[1] else _SIGNALLED + int(exited[2]) if exited[2] else None
        state = State.CANCELLED if attempt.cancelled_by or not attempt.started else State.FAILED
        return replace(attempt, state=state, word="EXIT", ended=at, exit_code=code)
    if reason := re.match(r"Completed <exit>; TERM_(\w+)", event):
        return replace(attempt, state=_TERMINATIONS.get(reason[1], State.FAILED), ended=attempt.ended or at)
    return attempt


def _only(pattern: str, text: str) -> Optional[str]:
    found = set(re.findall(pattern, text, re.M))
    return found.pop() if len(found) == 1 else None


def _uid(name: Optional[str]) -> Optional[int]:
    try:
        return pwd.getpwnam(name or "").pw_uid
    except KeyError:
        return None
