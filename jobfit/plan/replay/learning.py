"""Learns from replayed runs as the collector would, and tells what was known at any time."""

from __future__ import annotations

import collections
import heapq
import itertools
from typing import NamedTuple, Optional

from jobcache.learning import prior, r_predict
from jobcache.learning.prior import Prior, Shares
from jobcache.learning.r_predict import Estimate
from jobcache.learning.samples import WINDOW, Sample
from jobcore.resources import Resources
from jobcore.site.model import DEFAULT_SERVER_TYPE


class Names(NamedTuple):
    """The signature, family and pool that a job's runs count towards."""

    user: str
    signature: str
    family: Optional[str]
    pool: Optional[str]


class Runs:
    """The latest runs of a signature or a family. A log is too thin to learn each server type apart."""

    def __init__(self) -> None:
        self.count = self._estimated = 0
        self._samples: collections.deque[Sample] = collections.deque(maxlen=r_predict.HISTORY)
        self._anchor_mib = 0.0
        self._estimate: Optional[Estimate] = None

    def add(self, user: str, sample: Sample) -> None:
        self.count += 1
        self._samples.append(sample)
        if sample.is_anchor:
            self._anchor_mib = sample.demand_mib

    @property
    def estimate(self) -> Optional[Estimate]:
        if self._estimated < self.count:
            self._estimated, self._estimate = self.count, self._estimate_anew()
        return self._estimate

    def _estimate_anew(self) -> Optional[Estimate]:
        return r_predict.estimate_from(DEFAULT_SERVER_TYPE, list(self._samples), self._anchor_mib)


class _FamilyRuns(Runs):
    def _estimate_anew(self) -> Optional[Estimate]:
        return r_predict.family_estimate_from(DEFAULT_SERVER_TYPE, list(self._samples))


class _PoolRuns(Runs):
    def __init__(self) -> None:
        super().__init__()
        self._by_user: dict[str, list[Sample]] = {}  # the latest user last

    def add(self, user: str, sample: Sample) -> None:
        self.count += 1
        self._by_user[user] = [*self._by_user.pop(user, ()), sample][-WINDOW:]
        if len(self._by_user) > r_predict.POOL_USERS:
            del self._by_user[next(iter(self._by_user))]

    def _estimate_anew(self) -> Optional[Estimate]:
        return r_predict.pool_estimate_from(DEFAULT_SERVER_TYPE, self._by_user.values())


class _Priors:
    """Each user's prior and the site's, worked out when they are asked for."""

    def __init__(self) -> None:
        self._samples: dict[str, collections.deque[Sample]] = collections.defaultdict(
            lambda: collections.deque(maxlen=prior.HISTORY)
        )
        self._of_user: dict[str, Optional[Prior]] = {}
        self._of_site: Optional[Prior] = None
        self._new_to_user: set[str] = set()
        self._new_to_site: set[str] = set()

    def add(self, user: str, sample: Sample) -> None:
        self._samples[user].append(sample)
        self._new_to_user.add(user)
        self._new_to_site.add(user)

    def for_user(self, user: str) -> tuple[Optional[Prior], Optional[Prior]]:
        """Return the user's prior and the site's. The site's is left out where the user's has every share."""
        own = self._own(user)
        return own, None if own and None not in vars(own.overall).values() else self._site()

    def shares_for(self, user: str, asked: Resources) -> list[Shares]:
        """Return all that the priors say of this request."""
        return prior.in_order(*self.for_user(user), asked)

    def _own(self, user: str) -> Optional[Prior]:
        if user in self._new_to_user:
            self._new_to_user.remove(user)
            self._of_user[user] = prior.of_user(self._samples[user])
        return self._of_user.get(user)

    def _site(self) -> Optional[Prior]:
        if self._new_to_site:
            for user in self._new_to_site:
                self._own(user)
            self._new_to_site.clear()
            self._of_site = prior.of_site(list(filter(None, self._of_user.values())))
        return self._of_site


class Learning:
    """Learns from replayed runs, each from the time at which it ends."""

    def __init__(self) -> None:
        self.priors = _Priors()
        self.count = 0  # of the runs that have ended
        self._own: dict[tuple[str, str], Runs] = collections.defaultdict(Runs)
        self._families: dict[tuple[str, Optional[str]], Runs] = collections.defaultdict(_FamilyRuns)
        self._pools: dict[Optional[str], Runs] = collections.defaultdict(_PoolRuns)
        self._running: list[tuple[float, int, Names, Sample]] = []
        self._order = itertools.count()

    def expect(self, names: Names, sample: Sample) -> None:
        heapq.heappush(self._running, (sample.ended, next(self._order), names, sample))

    def advance(self, time: float) -> None:
        """Take in the runs that have ended by then."""
        while self._running and self._running[0][0] <= time:
            _, _, names, sample = heapq.heappop(self._running)
            self.own(names).add(names.user, sample)
            self.count += 1
            self.priors.add(names.user, sample)
            if names.family:
                self.family(names).add(names.user, sample)
            if names.pool:
                self.pool(names).add(names.user, sample)

    def own(self, names: Names) -> Runs:
        return self._own[names.user, names.signature]

    def family(self, names: Names) -> Runs:
        return self._families[names.user, names.family]

    def pool(self, names: Names) -> Runs:
        return self._pools[names.pool]
