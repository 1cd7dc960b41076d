"""Learns what shares of their requests a user's jobs use, and the site's, to size a job of no known signature."""

from __future__ import annotations

import bisect
import collections
import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.samples import KILLED, SHORTEST_S, Sample

SITE = "prior"  # the name under which the site's prior is kept. A user's has the uid after it
HISTORY = 500  # a user's latest runs that count
LEAST_RUNS = 3
LEAST_USERS = 3  # with fewer, one user could set the site's prior, or be known by it
_HIGH = 0.9  # of the run time
Asked = tuple[int, int]  # CPUs and MiB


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

    def share(self, name: str, asked: Optional[Asked] = None) -> Optional[float]:
        """Return the share of this name, of the jobs that `asked` for the same or else of all."""
        shares = self.overall
        if asked:
            shares = next((shares for cpus, mib, shares in self.by_request if (cpus, mib) == asked), _UNKNOWN)
        share: Optional[float] = getattr(shares, name)
        return share


def name_of(uid: int) -> str:
    """Return the name under which a user's prior is kept."""
    return f"{SITE}-{uid}"


def uid_in(name: str) -> Optional[int]:
    """Return the uid whose prior has this name, or None if it is no such name."""
    return int(name[len(SITE) + 1 :]) if name.startswith(f"{SITE}-") else None


def of_user(samples: Iterable[Sample]) -> Optional[Prior]:
    """Return the prior from a user's latest runs, however they ended, or None if they are too few."""
    every, by_request = Habits(), collections.defaultdict[Asked, Habits](Habits)
    for run in filter(_feeds_prior, samples):
        every.add(run)
        by_request[_asked(run)].add(run)
    groups = [(*asked, like.shares(LEAST_RUNS)) for asked, like in by_request.items() if like.count >= LEAST_RUNS]
    for_site = every.shares(1)
    return None if for_site == _UNKNOWN else Prior(every.shares(LEAST_RUNS), tuple(groups), for_site)


def of_site(users: Sequence[Prior]) -> Optional[Prior]:
    """Return the site's prior, or None with too few users."""
    overall = Shares(*(share_of_site([getattr(user.for_site, name) for user in users]) for name in _USED))
    return None if overall == _UNKNOWN else Prior(overall)


def share_of_site(of_users: Iterable[Optional[float]]) -> Optional[float]:
    """Return the middle one of the users' shares, or None if too few users have one."""
    known = [share for share in of_users if share is not None]
    return statistics.median_high(known) if len(known) >= LEAST_USERS else None


def _feeds_prior(run: Sample) -> bool:
    return run.outcome == KILLED or run.has_worked


def _asked(run: Sample) -> Asked:
    return run.cpus or 1, run.asked_mib or 0


def _used_of_memory(run: Sample) -> Optional[float]:
    return run.demand_mib / run.asked_mib if run.asked_mib else None


def _used_of_cpus(run: Sample) -> Optional[float]:
    """A job of one CPU says nothing of how well its user fills several."""
    return run.cpu_use / run.cpus if run.cpu_use is not None and run.cpus and run.cpus > 1 else None


def _used_of_walltime(run: Sample) -> Optional[float]:
    return run.unshared_s / run.walltime_s if run.walltime_s else None


_USED = {"memory": _used_of_memory, "cpus": _used_of_cpus, "walltime": _used_of_walltime}  # in the order of `Shares`


class Habits:
    """A user's latest runs. A share is worked out when it is asked for, and then only from the runs that are new."""

    def __init__(self) -> None:
        self.count = 0  # of all runs so far
        self._runs: collections.deque[Sample] = collections.deque(maxlen=HISTORY)
        self._groups: dict[tuple[str, Optional[Asked]], _Group] = {}

    def add(self, run: Sample) -> None:
        self.count += 1
        self._runs.append(run)

    def shares(self, least_runs: int) -> Shares:
        return Shares(*(self.share(name, None, least_runs) for name in _USED))

    def share(self, name: str, asked: Optional[Asked], least_runs: int) -> Optional[float]:
        """Return the share of this name, of the runs that `asked` for the same or else of all. None with too few."""
        group = self._groups.get((name, asked)) or self._groups.setdefault((name, asked), _Group())
        if group.seen < self.count:
            new = list(itertools.islice(reversed(self._runs), self.count - group.seen))
            used_of = _USED[name]
            for serial, run in enumerate(reversed(new), self.count - len(new)):
                if (not asked or _asked(run) == asked) and (used := used_of(run)) is not None and _feeds_prior(run):
                    group.add(serial, used, run.elapsed_s)
            group.keep(self.count - HISTORY, self.count)
        return group.high if group.runs >= least_runs else None


class _Group:
    """What some runs used of their requests, kept in order of that."""

    def __init__(self) -> None:
        self.seen = self.runs = 0  # the user's runs that have been looked at, and those that are in the group
        self.high: Optional[float] = None
        self._by_age: list[tuple[int, float, float]] = []
        self._used: list[float] = []
        self._seconds: list[float] = []

    def add(self, serial: int, used: float, seconds: float) -> None:
        self._by_age.append((serial, used, seconds))
        position = bisect.bisect(self._used, used)
        self._used.insert(position, used)
        self._seconds.insert(position, seconds)

    def keep(self, first: int, end: int) -> None:
        """Drop the runs before the serial number `first`, and work out the share of those up to `end`."""
        too_old = bisect.bisect(self._by_age, (first,))
        for _, used, _ in self._by_age[:too_old]:
            position = bisect.bisect_left(self._used, used)  # of equal ones, the oldest comes first
            del self._used[position], self._seconds[position]
        del self._by_age[:too_old]
        self.seen, self.runs, self.high = end, len(self._used), self._high()

    def _high(self) -> Optional[float]:
        """Return the least share that nine tenths of the run time stayed within."""
        within_s = sum(self._seconds)
        if within_s < SHORTEST_S:
            return None
        needed_s, position = _HIGH * within_s, len(self._used) - 1
        while (within_s := within_s - self._seconds[position]) >= needed_s:
            position -= 1
        return min(float(f"{self._used[position]:.2g}"), 1.0)  # with two digits it seldom changes
