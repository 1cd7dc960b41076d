"""Learns what shares of their requests a user's jobs use, and the site's, to size a job of no known signature."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.margin import high_value
from jobcache.learning.samples import KILLED, SHORTEST_S, Sample
from jobcore.resources import Resources, number

SITE = "prior"  # the name under which the site's prior is kept. A user's has the uid after it
HISTORY = 500  # a user's latest runs that count
LEAST_RUNS = 3
LEAST_USERS = 3  # with fewer, one user could set the site's prior, or be known by it


@dataclass(frozen=True)
class Shares:
    """How much of what they asked for some jobs used. None is for too few runs."""

    memory: Optional[float] = None
    cpus: Optional[float] = None
    walltime: Optional[float] = None


_UNKNOWN = Shares()


@dataclass(frozen=True)
class Prior:
    """The shares of all of a user's jobs, and of those with each request. The site's has only the first."""

    overall: Shares
    by_request: tuple[tuple[int, int, Shares], ...] = ()  # CPUs, MiB and their shares
    for_site: Shares = _UNKNOWN  # like `overall`, but from however few runs, since it is one voice among several


def in_order(user: Optional[Prior], site: Optional[Prior], asked: Resources) -> list[Shares]:
    """Return the shares of the user's jobs with this same request, of all the user's jobs, and of the site's."""
    request, groups = (number(asked.cpus) or 1, asked.memory_mib or 0), user.by_request if user else ()
    like = next((shares for cpus, mib, shares in groups if (cpus, mib) == request), _UNKNOWN)
    return [like, user.overall if user else _UNKNOWN, site.overall if site else _UNKNOWN]


def name_of(uid: int) -> str:
    """Return the name under which a user's prior is kept."""
    return f"{SITE}-{uid}"


def uid_in(name: str) -> Optional[int]:
    """Return the uid whose prior has this name, or None if it is no such name."""
    return int(name[len(SITE) + 1 :]) if name.startswith(f"{SITE}-") else None


def of_user(samples: Iterable[Sample]) -> Optional[Prior]:
    """Return the prior from a user's latest runs, however they ended, or None if they are too few."""
    runs = [each for each in samples if each.has_worked or each.outcome == KILLED]
    by_request = collections.defaultdict(list)
    for run in runs:
        by_request[run.cpus or 1, run.asked_mib or 0].append(run)
    groups = [
        (*request, _shares_of(like, LEAST_RUNS)) for request, like in by_request.items() if len(like) >= LEAST_RUNS
    ]
    for_site = _shares_of(runs, 1)
    return None if for_site == _UNKNOWN else Prior(_shares_of(runs, LEAST_RUNS), tuple(groups), for_site)


def of_site(users: Sequence[Prior]) -> Optional[Prior]:
    """Return the site's prior, in which each share is the middle one of the users', or None with too few users."""

    def middle(shares: Iterable[Optional[float]]) -> Optional[float]:
        known = [share for share in shares if share is not None]
        return statistics.median_high(known) if len(known) >= LEAST_USERS else None

    overall = Shares(*(middle(getattr(user.for_site, name) for user in users) for name in vars(_UNKNOWN)))
    return None if overall == _UNKNOWN else Prior(overall)


def _shares_of(runs: Sequence[Sample], least_runs: int) -> Shares:
    """Return the shares of some runs. A job of one CPU says nothing of how well its user fills several."""

    def high(shares: Sequence[tuple[float, float]]) -> Optional[float]:
        if len(shares) < least_runs or sum([seconds for _, seconds in shares]) < SHORTEST_S:
            return None
        return min(float(f"{high_value(shares):.2g}"), 1.0)  # with two digits it seldom changes

    parallel = [(run.cpu_use, run.cpus or 1, run) for run in runs if run.cpu_use is not None and (run.cpus or 1) > 1]
    return Shares(
        memory=high([(run.demand_mib / run.asked_mib, run.elapsed_s) for run in runs if run.asked_mib]),
        cpus=high([(used / asked, run.elapsed_s) for used, asked, run in parallel]),
        walltime=high([(run.unshared_s / run.walltime_s, run.elapsed_s) for run in runs if run.walltime_s]),
    )
