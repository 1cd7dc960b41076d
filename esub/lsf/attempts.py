"""Finds an LSF job's attempts. bjobs has only the present one, for an hour after its end; bhist has the others."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Optional

from esub.lsf import adapter
from esub.lsf.queue import ENTRY_START, parse_moment
from esub.lsf.syntax.parm import LIMIT, RES_REQ, WALLTIME
from esub.request import Unreadable
from esub.scheduler.attempts import SIGNALLED, TIMEOUT_S, Attempt, State, array_id
from esub.scheduler.client import call
from esub.submitters import uid_of
from jobcore.errors import JobfitError
from jobcore.resources import ABSENT, NOTHING_KNOWN, UNKNOWN, Resources
from jobcore.schedulers.lsf_listings import shown_limit
from jobcore.schedulers.traits import LSF
from jobcore.site.model import Site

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


def ask(site: Site, job_id: str) -> list[Attempt]:
    """Return a job's attempts. The older event logs are long, so they are read only if the present one lacks it."""
    if "_" in job_id:
        return []
    present, histories = listed(site, job_id, fine="is not found"), []
    with contextlib.suppress(JobfitError):
        histories = _histories(site, job_id) or _histories(site, "-n", "0", job_id)
    return join(job_id, present, histories)


def listed(site: Site, *options: str, fine: str) -> list[Attempt]:
    """Return the present attempts that bjobs shows with these options."""
    return list(parse_bjobs(call(["bjobs", "-UF", "-a", *options], fine=fine, timeout_s=TIMEOUT_S), site))


def _histories(site: Site, *options: str) -> list[list[Attempt]]:
    return list(parse_bhist(call(["bhist", "-l", *options], fine="No matching job", timeout_s=TIMEOUT_S), site))


def join(job_id: str, present: Sequence[Attempt], histories: Iterable[list[Attempt]]) -> list[Attempt]:
    """Return the attempts of the latest job with this id, oldest first. Array elements share a submission time."""
    elements = {(attempts[0].submitted, attempts[0].job_id): attempts for attempts in histories}
    for now in present:
        *earlier, logged = elements.get((now.submitted, now.job_id), [now])
        if logged.state is State.CANCELLED and now.state in (State.FAILED, State.CANCELLED):
            now = replace(now, state=State.CANCELLED, cancelled_by=logged.cancelled_by)
        elements[now.submitted, now.job_id] = [*earlier, replace(now, submitted=logged.submitted)]
    wanted = {key: attempts for key, attempts in elements.items() if job_id in (key[1], array_id(key[1]))}
    latest = max((submitted for submitted, _ in wanted), default=None)
    found = [attempt for (submitted, _), attempts in wanted.items() if submitted == latest for attempt in attempts]
    return sorted(found, key=lambda attempt: attempt.submitted)


@dataclass(frozen=True)
class _Entry:
    """A job's entry, with the attempt that its submission began."""

    first: Attempt
    options: dict[str, str]  # as an esub would see them
    events: list[tuple[float, str]]
    text: str


def parse_bjobs(text: str, site: Site) -> Iterator[Attempt]:
    """Parse `bjobs -UF` into the present attempt of each job, with the options that it has now."""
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
    """Parse `bhist -l` into the attempts of each job, oldest first, each with the options that it had last."""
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
    """Return whether an event begins a new attempt. Of a `brequeue -e`, the log has only the request."""
    if re.search(r"Job ?(has ?been|is ?being) ?requeued", event):
        return bool(attempt.started or attempt.ended)
    return attempt.state.is_over and bool(re.match(r"Signal <REQUEUE|(?i:dispatched)", event))


def _entries(text: str) -> Iterator[_Entry]:
    """Parse job entries. Skip any whose text forges the user field."""
    for part in ENTRY_START.split(text):
        events = [(at, event) for stamp, event in _EVENT.findall(part) if (at := parse_moment(stamp))]
        submissions = [index for index, (_, event) in enumerate(events) if event.startswith("Submitted from host")]
        named, uid = re.match(r"Job <([^>]+)>", part), uid_of(_only(r", ?User ?<([^>\s]+)>,", part) or "")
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
    """Return the options of a submission. Spaces are optional, since bhist drops one where it breaks a line."""
    limit, minutes = shown_limit(text, "MEMLIMIT"), shown_limit(text, "RUNLIMIT")
    options = {
        RES_REQ: _only(r", ?Requested ?Resources ?<(.*?)>(?=, ?[A-Z]|;\s*$)", submission),
        adapter.TASKS: _only(r", ?(\d+) ?(?:Task\(s\)|Processors ?Requested)", submission),
        LIMIT: f"{limit[0]:.3f}{limit[1][0]}B" if limit else None,
        WALLTIME: str(round(minutes[0] * 60)) if minutes else None,
    }
    return {name: value for name, value in options.items() if value}


def _changes(event: str) -> Iterator[tuple[str, str]]:
    for name, (pattern, template) in _CHANGES.items():
        if value := _only(pattern, event):
            yield name, template.format(value)
    if minutes := _only(r"[Rr]un limit changes to ?: *(\d+) ?\(minutes\)", event):
        yield WALLTIME, str(int(minutes) * 60)


def _held(options: dict[str, str], site: Site) -> Resources:
    try:
        return replace(adapter.read_job(options, site, "", {}).request.resources, gpus=UNKNOWN)
    except Unreadable:
        return NOTHING_KNOWN


def _after(attempt: Attempt, at: float, event: str) -> Attempt:
    """Return the attempt as it stands after an event."""
    if re.match(r"(?i)started|dispatched", event):
        return replace(attempt, state=State.RUNNING, word="RUN", started=attempt.started or at)
    if killer := re.match(r"Signal <KILL> requested by user or administrator ?<([^>\s]+)>", event):
        return replace(attempt, cancelled_by=killer[1])
    if queue := re.match(r"(?i)switched to Queue <([^>\s]+)>", event):
        return replace(attempt, queue=queue[1])
    if event.startswith("Done successfully"):
        return replace(attempt, state=State.COMPLETED, word="DONE", ended=at, exit_code=0, cancelled_by=None)
    if exited := re.match(r"Exited(?: with exit code (\d+)| by signal (\d+))?", event):
        code = int(exited[1]) if exited[1] else None
        if exited[2]:
            code = SIGNALLED + int(exited[2])
        state = State.CANCELLED if attempt.cancelled_by or not attempt.started else State.FAILED
        return replace(attempt, state=state, word="EXIT", ended=at, exit_code=code)
    if reason := re.match(r"Completed <exit>; TERM_(\w+)", event):
        return replace(attempt, state=_TERMINATIONS.get(reason[1], State.FAILED), ended=attempt.ended or at)
    return attempt


def _only(pattern: str, text: str) -> Optional[str]:
    found = set(re.findall(pattern, text, re.M))
    return found.pop() if len(found) == 1 else None
