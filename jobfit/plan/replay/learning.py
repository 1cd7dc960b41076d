"""Learns from replayed runs as the collector would, and tells what was known at any time.

Nothing is worked out until a decision asks for it.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from typing import Any, Optional, Protocol

from jobcache.learning import prior, r_predict
from jobcache.learning.prior import Asked, Habits, Prior
from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.learning.samples import WINDOW, Sample
from jobcore.codec import changed
from jobcore.site.model import DEFAULT_SERVER_TYPE

Names = tuple[str, str, Optional[str], Optional[str]]  # a job's user, signature, family and pool
_ONE_TYPE = (DEFAULT_SERVER_TYPE,)
_NO_KNOWLEDGE = Knowledge("")


class Source(Protocol):
    """Something that is learned, and that a decision may be based on."""

    def answer(self, question: Any) -> Any: ...


Answer = tuple[Source, Any, object]  # a source, a question, and what it answered


class Runs:
    """The latest runs of a signature. A log is too thin to learn each server type apart."""

    __slots__ = ("_anchor_mib", "_estimated", "_knowledge", "_samples", "count")

    def __init__(self) -> None:
        self.count = self._estimated = 0
        self._samples: list[Sample] = []
        self._anchor_mib = 0.0
        self._knowledge: Optional[Knowledge] = None

    def add(self, user: str, sample: Sample) -> None:
        self.count += 1
        self._samples.append(sample)
        if self.count > r_predict.HISTORY:
            del self._samples[0]
        if sample.is_anchor:
            self._anchor_mib = sample.demand_mib

    def answer(self, question: None) -> int:
        return self.count

    def knowledge(self, server_types: tuple[str, ...] = _ONE_TYPE) -> Optional[Knowledge]:
        """Return the same estimate for each of these server types, or None if there is none."""
        if self._estimated < self.count:
            self._estimated, estimate = self.count, self._estimate()
            self._knowledge = changed(_NO_KNOWLEDGE, estimates=(estimate,)) if estimate else None
        if server_types == _ONE_TYPE or not self._knowledge:
            return self._knowledge
        each = [changed(self._knowledge.estimates[0], server_type=name) for name in server_types]
        return changed(_NO_KNOWLEDGE, estimates=tuple(each))

    def _estimate(self) -> Optional[Estimate]:
        return r_predict.estimate_from(DEFAULT_SERVER_TYPE, self._samples, self._anchor_mib, to_store=False)


class _FamilyRuns(Runs):
    def _estimate(self) -> Optional[Estimate]:
        return r_predict.family_estimate_from(DEFAULT_SERVER_TYPE, self._samples, to_store=False)


class _MemberRuns(Runs):
    def _estimate(self) -> Optional[Estimate]:
        return r_predict.member_estimate_from(DEFAULT_SERVER_TYPE, self._samples[-WINDOW:], to_store=False)


class _PoolRuns(Runs):
    def __init__(self) -> None:
        super().__init__()
        self._members: dict[str, Runs] = {}  # the latest user last

    def add(self, user: str, sample: Sample) -> None:
        self.count += 1
        member = self._members[user] = self._members.pop(user) if user in self._members else _MemberRuns()
        member.add(user, sample)
        if len(self._members) > r_predict.POOL_USERS:
            del self._members[next(iter(self._members))]

    def _estimate(self) -> Optional[Estimate]:
        known = filter(None, (member.knowledge() for member in self._members.values()))
        return r_predict.pooled(DEFAULT_SERVER_TYPE, [each.estimates[0] for each in known])


class _UserHabits(Habits):
    def answer(self, question: tuple[str, Optional[Asked]]) -> Optional[float]:
        return self.share(*question, prior.LEAST_RUNS)


class _Priors:
    """Each user's prior. As a source it answers for the site's."""

    def __init__(self) -> None:
        self.users: dict[str, _UserHabits] = collections.defaultdict(_UserHabits)
        self.new: set[Habits] = set()  # the users with runs since the site's was last asked for
        self._voices: dict[str, dict[Habits, Optional[float]]] = {}  # by the name of the share
        self._unheard: dict[str, set[Habits]] = {}
        self._of_site: dict[str, Optional[float]] = {}
        self._measured: dict[tuple[str, ...], tuple[Estimate, ...]] = {}

    def ask(self, user: str, server_types: tuple[str, ...], answers: list[Answer]) -> tuple[Knowledge, Knowledge]:
        """Return the user's prior and the site's, which note in `answers` all that they are asked."""
        if server_types not in self._measured:
            self._measured[server_types] = tuple(Estimate(name, 0) for name in server_types)
        return (
            changed(_NO_KNOWLEDGE, prior=_NotingPrior(self.users[user], answers)),
            changed(_NO_KNOWLEDGE, prior=_NotingPrior(self, answers), estimates=self._measured[server_types]),
        )

    def answer(self, question: tuple[str, Optional[Asked]]) -> Optional[float]:
        name = question[0]
        if name not in self._voices:
            self._voices[name], self._unheard[name], self._of_site[name] = {}, set(self.users.values()), None
        if self.new:
            for unheard in self._unheard.values():
                unheard |= self.new
            self.new.clear()
        if unheard := self._unheard[name]:
            now, voices = {user: user.share(name, None, 1) for user in unheard}, self._voices[name]
            unheard.clear()
            if not now.items() <= voices.items():
                voices.update(now)
                self._of_site[name] = prior.share_of_site(voices.values())
        return self._of_site[name]


class _NotingPrior(Prior):
    """A prior that asks its source for each share, and notes the answer."""

    source: Source
    answers: list[Answer]

    def __init__(self, source: Source, answers: list[Answer]) -> None:
        self.__dict__.update(source=source, answers=answers)

    def share(self, name: str, asked: Optional[Asked] = None) -> Optional[float]:
        share: Optional[float] = self.source.answer((name, asked))
        self.answers.append((self.source, (name, asked), share))
        return share


class Learning:
    """Learns from replayed runs, each from the time at which it ends."""

    def __init__(self, *, with_priors: bool, with_families: bool) -> None:
        self.own: dict[tuple[str, str], Runs] = collections.defaultdict(Runs)  # by user and signature
        self.families: dict[tuple[str, str], Runs] = collections.defaultdict(_FamilyRuns)
        self.pools: dict[str, Runs] = collections.defaultdict(_PoolRuns)
        self.priors = _Priors()
        self.news: Optional[list[Names]] = None  # if this is a list, it gets the names of each run that ends
        self._with_priors, self._with_families = with_priors, with_families
        self._running: list[tuple[float, int, Names, Sample]] = []
        self._order = itertools.count()

    def expect(self, names: Names, sample: Sample) -> None:
        heapq.heappush(self._running, (sample.ended, next(self._order), names, sample))

    def advance(self, time: float) -> None:
        """Take in the runs that have ended by then."""
        running = self._running
        while running and running[0][0] <= time:
            _, _, names, sample = heapq.heappop(running)
            user, signature, family, pool = names
            self.own[user, signature].add(user, sample)
            if self._with_priors:
                habits = self.priors.users[user]
                habits.add(sample)
                self.priors.new.add(habits)
            if family and self._with_families:
                self.families[user, family].add(user, sample)
            if pool:
                self.pools[pool].add(user, sample)
            if self.news is not None:
                self.news.append(names)

    def sources_of(self, names: Names) -> list[Optional[Source]]:
        """Return all that a run with these names bears on."""
        user, signature, family, pool = names
        runs = (self.own[user, signature], self.families.get((user, family or "")), self.pools.get(pool or ""))
        return [*runs, self.priors.users.get(user), self.priors]
