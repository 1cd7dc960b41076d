"""Finds the rules that apply to a job, and merges their actions. A set of rules is an integer, a bit for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

from esub.policy.index import MAX_REMEMBERED, Facts, Index
from esub.policy.model import MATCH_FIELDS, Actions, Off, Policy, Rule

SETS = "set"  # a job has this among its unseen keys if no `set` can be applied to it


@dataclass(frozen=True)
class MergedRules:
    """The actions of some rules; for each action, the last rule that sets it wins."""

    actions: Actions
    source: Mapping[str, Rule]  # by the name of the action
    environment: Mapping[str, str]
    rules: tuple[str, ...]
    admitting: tuple[Rule, ...] = ()  # the rules that set, require, reject or warn


@dataclass(frozen=True)
class MatchResult:
    """The rules that a job matches, and the mode that they put it in."""

    mode: str
    enforced: MergedRules
    shadow: Optional[MergedRules]  # the enforced rules together with those in shadow mode, if there are any
    matched: tuple[str, ...] = ()

    @property
    def active(self) -> MergedRules:
        """Return the matching rules that are not off, merged as if all were enforced."""
        return self.shadow or self.enforced


class Candidates(NamedTuple):
    """The rules whose `match` a job meets, and the rules whose `unless` it meets, by the facts seen so far."""

    matching: int
    exempt: int

    @property
    def rules(self) -> int:
        return self.matching & ~self.exempt


class Matcher:
    """Matches jobs against one policy."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._match = Index([rule.match for rule in policy.rules])
        self._unless = Index([rule.unless for rule in policy.rules])
        self.keys = frozenset({*self._match.keys, *self._unless.keys})  # all that the policy looks at
        self.setting = self._rules_where(lambda rule: bool(rule.sets))
        self.after_sizing = self._rules_where(lambda rule: rule.after_sizing)
        self.result = functools.lru_cache(MAX_REMEMBERED)(self._result)
        self.blind = functools.lru_cache(MAX_REMEMBERED)(self._blind)

    def start(self, unseen: frozenset[str] = frozenset()) -> Candidates:
        """Return every rule that can be judged without the `unseen` keys."""
        return Candidates(self._match.every & ~self.blind(unseen), self._unless.every)

    def narrow(self, candidates: Candidates, facts: Facts) -> Candidates:
        matching = self._match.narrow(candidates.matching, facts)
        exempt = candidates.exempt & matching
        return Candidates(matching, self._unless.narrow(exempt, facts) if exempt else 0)

    def enforced_of(self, names: tuple[str, ...]) -> MergedRules:
        """Return what the policy now enforces of the rules that a job once matched."""
        return self.result(self._rules_where(lambda rule: rule.name in names)).enforced

    def rules(self, chosen: int) -> Iterator[Rule]:
        while chosen:
            lowest = chosen & -chosen
            yield self._policy.rules[lowest.bit_length() - 1]
            chosen ^= lowest

    def _rules_where(self, holds: Callable[[Rule], bool]) -> int:
        return sum(1 << number for number, rule in enumerate(self._policy.rules) if holds(rule))

    def _blind(self, unseen: frozenset[str]) -> int:
        """Return the rules that cannot be judged without these keys."""
        return self._rules_where(lambda rule: not unseen.isdisjoint(needs(rule))) if unseen else 0

    def _result(self, chosen: int) -> MatchResult:
        """Merge the chosen rules. A rule with only a mode sets the job's mode; any other mode is for its own rule."""
        rules = list(self.rules(chosen))
        for_job = next((rule.mode for rule in reversed(rules) if rule.only_sets_mode), None)
        if "off" in (self._policy.mode, for_job):
            return MatchResult("off", _merge([]), None)
        default = for_job or self._policy.mode
        active = [rule for rule in rules if not rule.only_sets_mode and rule.mode != "off"]
        enforced = [rule for rule in active if (rule.mode or default) == "enforce" and for_job != "shadow"]
        shadow = _merge(active) if len(enforced) < len(active) else None
        names = tuple(rule.name for rule in rules)
        return MatchResult("enforce" if enforced else default, _merge(enforced), shadow, names)


def needs(rule: Rule) -> set[str]:
    """Return the keys without which a rule could do the wrong thing. An unseen name merely matches no pattern."""
    keys = {*(rule.match.keys() - set(MATCH_FIELDS)), *rule.match.absent, *rule.require}
    keys.update(rule.unless.keys() if rule.unless else ())
    keys.update(word for each in rule.conditions for word in dict(each.texts).get("given", ()))
    if rule.sets:
        keys.add(SETS)
    if isinstance(rule.actions.min_gpus, int):
        keys.add("gpus")
    return keys


def _merge(rules: list[Rule]) -> MergedRules:
    values: dict[str, Any] = {}
    source: dict[str, Rule] = {}
    for rule in rules:
        if rule.actions.memory_per_cpu_mib == Off.OFF:  # `ratio: off`
            values["cpus_per_gpu"] = None
        for name, value in vars(rule.actions).items():
            if value is not None:
                values[name], source[name] = None if value == Off.OFF else value, rule
    environment = {name: value for rule in rules for name, value in rule.environment}
    admitting = tuple(rule for rule in rules if rule.admits)
    return MergedRules(Actions(**values), source, environment, tuple(rule.name for rule in rules), admitting)
