"""Takes a job to its place: the rules that `set` apply first, once, and the others then match it where it goes."""

from __future__ import annotations

from typing import NamedTuple, Optional

from esub.policy.matching import Candidates, Facts, Matcher, MatchResult, MergedRules
from esub.policy.model import Policy
from esub.request import Request, Submitter
from esub.routing import facts
from esub.routing.moves import apply_sets
from esub.signature.identify import Identity
from jobcore.records import Move
from jobcore.resources import Resources


class Route(NamedTuple):
    """A job in one place, with the rules that hold for it there. A set of rules is an integer, as in a Matcher."""

    matcher: Matcher
    asked: Request
    user: str
    job: Candidates  # the rules that match the facts which no rule can change
    shadow: bool  # rules in shadow mode count as enforced
    request: Request  # as placed
    here: Candidates  # the rules that also match its place
    chosen: int  # the rules that apply
    moves: tuple[Move, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def matched(self) -> MatchResult:
        return self.matcher.result(self.chosen)

    @property
    def rules(self) -> MergedRules:
        matched = self.matcher.result(self.chosen)
        return matched.active if self.shadow else matched.enforced

    @property
    def undecided(self) -> int:
        """Return the rules that wait for the job to be sized."""
        return self.here.matching & self.matcher.after_sizing & ~self.chosen

    @property
    def has_shadow(self) -> bool:
        """Return whether rules in shadow mode could have a say, here or where the job is sent once it is sized."""
        return bool(self.matched.shadow or (self.undecided and self.matcher.result(self.job.matching).shadow))

    def as_if_enforced(self) -> Route:
        """Return the job's route with the rules in shadow mode enforced too."""
        return _start(self.matcher, self.asked, self.user, self.job, shadow=True)

    def by_grant(self, granted: Resources) -> int:
        """Return the undecided rules that match the job with this grant."""
        sized = self.matcher.narrow(self.here, facts.of_grant(granted, self.request.notation))
        return sized.rules & self.undecided

    def after(self, setting: int) -> Route:
        """Return the route after the `set` of these rules is applied."""
        merged = self._replace(chosen=self.chosen | setting).rules
        names = {rule.name for rule in self.matcher.rules(setting)}
        rules = [rule for rule in merged.admitting if rule.name in names]
        request, moves, notes = apply_sets(self.request, rules, self.user)
        here = self.matcher.narrow(self.job, facts.of_place(request, self.matcher.keys)) if moves else self.here
        plain = here.rules & ~self.matcher.setting & ~self.matcher.after_sizing
        chosen = (self.chosen & self.matcher.setting) | setting | plain
        return self._replace(
            request=request, here=here, chosen=chosen, moves=self.moves + moves, notes=self.notes + notes
        )


class Router:
    """Routes jobs under one policy."""

    def __init__(self, policy: Policy) -> None:
        self.matcher = Matcher(policy)

    def route(self, request: Request, submitter: Submitter, identity: Identity, *, shadow: bool = False) -> Route:
        """Route a submission before it is sized. With `shadow`, the rules in shadow mode count as enforced."""
        job = self._candidates(request, facts.of_job(request, submitter, identity, self.matcher.keys))
        return _start(self.matcher, request, submitter.name, job, shadow=shadow)

    def in_place(self, request: Request, submitter: Submitter, more: Optional[Facts] = None) -> Route:
        """Return the route of a job that stays where it is. The facts in `more` override those of its request."""
        job_facts = {**facts.of_job(request, submitter, Identity("", ""), self.matcher.keys), **(more or {})}
        return _in_place(self.matcher, request, submitter.name, self._candidates(request, job_facts), shadow=False)

    def _candidates(self, request: Request, job_facts: Facts) -> Candidates:
        return self.matcher.narrow(self.matcher.start(request.unseen), job_facts)


def _in_place(matcher: Matcher, request: Request, user: str, job: Candidates, *, shadow: bool) -> Route:
    here = matcher.narrow(job, facts.of_place(request, matcher.keys))
    return Route(matcher, request, user, job, shadow, request, here, here.rules & ~matcher.after_sizing)


def _start(matcher: Matcher, request: Request, user: str, job: Candidates, *, shadow: bool) -> Route:
    route = _in_place(matcher, request, user, job, shadow=shadow)
    setting = route.chosen & matcher.setting
    return route.after(setting) if setting else route
