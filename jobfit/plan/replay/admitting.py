"""Routes a past job as far as its log shows it, and counts whom each rule would have refused, moved or warned."""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass, field
from typing import Any

from esub.policy.matching import needs
from esub.policy.model import GIVEN_KEYS, Policy
from esub.request import Submitter
from esub.routing import facts
from esub.routing.router import Route, Router
from jobcore.codec import changed
from jobcore.records import Outcome
from jobfit.logs.past_job import PastJob

# A scheduler writes its defaults into its log, so no log tells what a user typed.
_DOUBTFUL = frozenset({*GIVEN_KEYS, "given", "name", "command", "workdir", "arguments", "group"}) - {"cpus", "hosts"}
_FOLLOWS = {"cpus_per_gpu": "gpus"}


@dataclass
class Effects:
    """Counts the jobs of a replay that each rule refused, moved or warned, however they ended."""

    users: dict[tuple[str, str], collections.Counter[str]] = field(  # jobs per user, by rule and effect
        default_factory=lambda: collections.defaultdict(collections.Counter)
    )
    unjudged: dict[tuple[str, str], int] = field(default_factory=dict)  # as `PastRouter.unjudged` gives them

    def count(self, user: str, outcome: Outcome) -> None:
        if outcome.rejected:
            self.users[outcome.rejected_by or "", "refused"][user] += 1
            return
        for move in outcome.moves:
            self.users[move.rule, f"set {move.field} to {move.after}"][user] += 1
        for rule, _ in outcome.warnings:
            self.users[rule, "warned"][user] += 1

    def to_json(self, top: int) -> list[dict[str, Any]]:
        """Return a row for each rule and effect: the refusals first, and then by the number of jobs."""
        rows = [
            {
                "rule": rule,
                "effect": effect,
                "jobs": sum(users.values()),
                "users": len(users),
                "by_user": [{"user": user or None, "jobs": jobs} for user, jobs in users.most_common(top)],
            }
            for (rule, effect), users in self.users.items()
        ]
        return sorted(rows, key=lambda row: (row["effect"] != "refused", -int(row["jobs"]), row["rule"]))


class PastRouter:
    """Leaves out, for each job, the rules that need something which its log does not show."""

    def __init__(self, policy: Policy) -> None:
        self._router = Router(policy)
        self._needed = _DOUBTFUL.union(_FOLLOWS).intersection(key for rule in policy.rules for key in needs(rule))
        self._unseen = collections.Counter[frozenset[str]]()

    def route(self, job: PastJob, submitter: Submitter) -> Route:
        request = job.request
        if self._needed:
            unseen = _unseen(self._needed, frozenset(_seen(job, submitter)))
            self._unseen[unseen] += 1
            request = changed(request, unseen=unseen)
        return self._router.route(request, submitter, job.identity, shadow=True)

    def unjudged(self) -> dict[tuple[str, str], int]:
        """Return the number of jobs so far for which a rule was left out, by the rule and a key that it needs."""
        matcher, counts = self._router.matcher, collections.Counter[tuple[str, str]]()
        for unseen, jobs in self._unseen.items():
            for rule in matcher.rules(matcher.blind(unseen)):
                counts[rule.name, min(needs(rule) & unseen)] += jobs
        return counts


def _seen(job: PastJob, submitter: Submitter) -> list[str]:
    work = job.request.work
    has = {"name": work.name, "command": work.text, "workdir": work.cwd, "group": submitter.groups}
    return [*job.shows, *facts.given(job.request), *(key for key, value in has.items() if value)]


@functools.lru_cache(maxsize=1024)
def _unseen(needed: frozenset[str], seen: frozenset[str]) -> frozenset[str]:
    return frozenset(key for key in needed if _FOLLOWS.get(key, key) not in seen)
