"""Learns from replayed runs as the collector would, and tells what was known at any time."""

from __future__ import annotations

import collections
import heapq
import itertools
from typing import NamedTuple, Optional

from jobcache.learning import r_predict
from jobcache.learning.r_predict import Estimate
from jobcache.learning.samples import WINDOW, Sample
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


class Learning:
    """Learns from replayed runs, each from the time at which it ends."""

    def __init__(self) -> None:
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
