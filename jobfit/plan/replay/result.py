"""Holds the scores of a replay: in all, for each user, and for the signatures that stand out."""

from __future__ import annotations

import collections
import heapq
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from jobfit.plan.replay.deciding import Effects
from jobfit.plan.replay.score import Score, Shares
from jobfit.plan.replay.waits import Waits


class Kind(NamedTuple):
    """One user's signature, with the score of its jobs that ended well, and that of all of them."""

    user: str
    signature: str
    name: str
    verdict: Optional[str]
    score: Score
    every: Score


@dataclass
class Result:
    """The scores of one replay."""

    total: Score = field(default_factory=Score)  # of the jobs that ended well, as are `users`
    every: Score = field(default_factory=Score)  # however they ended
    users: dict[str, Score] = field(default_factory=lambda: collections.defaultdict(Score))
    kinds: list[Kind] = field(default_factory=list)  # those that waste most as asked, and those that are hurt most
    signatures: int = 0
    verdicts: collections.Counter[str] = field(default_factory=collections.Counter)
    left_out: collections.Counter[str] = field(default_factory=collections.Counter)  # of `total`
    waits: Optional[Waits] = None
    no_swap: bool = False
    assumed: int = 0
    assumed_mib: Optional[int] = None
    without_cpu_use: int = 0  # jobs with several CPUs and no record of their use, which `cpus: predicted` needs
    above_node: int = 0  # jobs on one host that ask for more than the node has
    uncounted_gpus: int = 0  # jobs with GPUs, in a node that has none
    with_timeline: int = 0
    followable: int = 0  # jobs with a timeline that the policy lets the steward follow
    effects: Effects = field(default_factory=Effects)
    shares: Shares = field(default_factory=Shares)
    savers: list[Kind] = field(default_factory=list)  # the signatures that save the most node-hours

    def add(self, kind: Kind) -> None:
        """Count a signature whose jobs are all played."""
        self.every.add(kind.every)
        self.savers.append(kind)
        if not kind.score.jobs:
            return
        self.signatures += 1
        if kind.verdict:
            self.verdicts[kind.verdict] += 1
        self.total.add(kind.score)
        self.users[kind.user].add(kind.score)
        self.kinds.append(kind)

    @property
    def extra_time(self) -> float:
        """Return the share by which fewer CPUs lengthen the run time of all jobs, scored or not."""
        extra_hours = self.every.hours - self.every.requested_hours
        return extra_hours / self.shares.run_hours if self.shares.run_hours else 0.0

    def keep_leaders(self, top: int) -> None:
        """Forget all signatures but the `top` of each list."""
        wasteful = heapq.nlargest(top, self.kinds, key=lambda kind: kind.score.requested_waste_gbh)
        undersized = (kind for kind in self.kinds if kind.score.newly_undersized)
        hurt = heapq.nlargest(top, undersized, key=lambda kind: kind.score.newly_undersized)
        self.kinds = list({kind[:2]: kind for kind in (*wasteful, *hurt)}.values())
        self.savers = heapq.nlargest(top, self.savers, key=lambda kind: kind.every.saved_node_hours)
