"""An LSF job's attempts. bjobs has only the present one, for an hour after its end, and bhist reads the event log."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from esub.lsf.job_entries import parse_bhist, parse_bjobs
from esub.scheduler.attempts import TIMEOUT_S, Attempt, State, array_id
from esub.scheduler.client import call
from jobcore.errors import JobfitError
from jobcore.site.model import Site


def ask(site: Site, job_id: str) -> list[Attempt]:
    """The older event logs are long, so they are read only for a job that the present one lacks."""
    if "_" in job_id:
        return []
    present, histories = listed(site, job_id, fine="is not found"), []
    with contextlib.suppress(JobfitError):
        histories = _histories(site, job_id) or _histories(site, "-n", "0", job_id)
    return join(job_id, present, histories)


def listed(site: Site, *options: str, fine: str) -> list[Attempt]:
    """What bjobs shows."""
    return list(parse_bjobs(call(["bjobs", "-UF", "-a", *options], fine=fine, timeout_s=TIMEOUT_S), site))


def _histories(site: Site, *options: str) -> list[list[Attempt]]:
    return list(parse_bhist(call(["bhist", "-l", *options], fine="No matching job", timeout_s=TIMEOUT_S), site))


def join(job_id: str, present: Sequence[Attempt], histories: Iterable[list[Attempt]]) -> list[Attempt]:
    """The attempts of the latest job with this id, oldest first. All of a job's elements have its submission's time."""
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
