"""Finds the rules that apply to a job, without trying each one, and merges their actions."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Optional

from esub.policy import MATCH_FIELDS, Actions, Off, Policy, Rule

_WILDCARD = re.compile(r"[*?]|\[.*\]")
_MAX_REMEMBERED = 4096
_MAX_VALUE = 2048
_START = 3


@dataclass(frozen=True)
class MergedRules:
    """The actions of some rules; for each action, the last rule that sets it wins."""

    actions: Actions
    source: Mapping[str, Rule]  # by the name of the action
    environment: Mapping[str, str]
    rules: tuple[str, ...]


@dataclass(frozen=True)
class MatchResult:
    """The rules that a job matches, and the mode that they put it in."""

    mode: str
    enforced: MergedRules
    shadow: Optional[MergedRules]  # the enforced rules together with those in shadow mode, if there are any
    matched: tuple[str, ...] = ()

    @property
    def active(self) -> MergedRules:
        """Every matching rule that is not off, as if it were enforced."""
        return self.shadow or self.enforced


class _Index:
    """The patterns of one match field. A set of rules is an integer with a bit for each rule."""

    def __init__(self, patterns_by_rule: Sequence[tuple[str, ...]]) -> None:
        self.indifferent = 0
        self._exact: dict[str, int] = {}
        self._by_part: dict[str, dict[str, int]] = {}  # patterns, by the longest text that a value must hold
        self._compiled: dict[str, Callable[[str], object]] = {}
        for number, patterns in enumerate(patterns_by_rule):
            self.indifferent |= (not patterns) << number
            for pattern in patterns:
                part = max(_WILDCARD.split(pattern), key=len)
                table = self._exact if part == pattern else self._by_part.setdefault(part, {})
                table[pattern] = table.get(pattern, 0) | 1 << number
        self._by_start: dict[str, list[str]] = {}
        for part in self._by_part:
            self._by_start.setdefault(part[:_START], []).append(part)
        self.remembered = functools.lru_cache(_MAX_REMEMBERED)(self.matching)

    def matching(self, values: tuple[str, ...]) -> int:
        matched = self.indifferent
        for value in values:
            matched |= self._exact.get(value, 0)
            for part in [
                part for start in self._by_start if start in value for part in self._by_start[start] if part in value
            ]:
                for pattern, rules in self._by_part[part].items():
                    if self._fits(pattern, value[:_MAX_VALUE]):
                        matched |= rules
        return matched

    def _fits(self, pattern: str, value: str) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = re.compile(fnmatch.translate(pattern)).match
        return bool(self._compiled[pattern](value))


class Matcher:
    """Matches jobs against one policy."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        rules = policy.rules
        self._indexes = {field: _Index([getattr(rule.match, field) for rule in rules]) for field in MATCH_FIELDS}
        self._by_interactive = {
            value: sum(1 << n for n, rule in enumerate(rules) if rule.match.interactive in (None, value))
            for value in (False, True)
        }
        self._results: dict[int, MatchResult] = {}

    def match(self, facts: Mapping[str, tuple[str, ...]], interactive: bool) -> MatchResult:
        """`facts` gives the job's values for each match field; one of them has to fit."""
        matched = self._by_interactive[interactive]
        for field, index in self._indexes.items():
            if matched & ~index.indifferent:
                # Command lines seldom come twice, and are too long to keep.
                brief = field != "command" and sum(map(len, facts[field])) <= _MAX_VALUE
                matched &= (index.remembered if brief else index.matching)(facts[field])
        if matched not in self._results:
            if len(self._results) >= _MAX_REMEMBERED:
                self._results.clear()
            self._results[matched] = _result(self._policy.mode, list(self._rules(matched)))
        return self._results[matched]

    def enforced_of(self, names: tuple[str, ...]) -> MergedRules:
        """What the policy now enforces of the rules that a job once matched."""
        named = [rule for rule in self._policy.rules if rule.name in names]
        return _result(self._policy.mode, named).enforced

    def _rules(self, matched: int) -> Iterator[Rule]:
        while matched:
            lowest = matched & -matched
            yield self._policy.rules[lowest.bit_length() - 1]
            matched ^= lowest

    plans, plan_of = match, enforced_of  # released names


def _result(policy_mode: str, rules: list[Rule]) -> MatchResult:
    """A rule with only a mode sets it for the whole job. On any other rule, a mode governs that rule's actions."""
    for_job = next((rule.mode for rule in reversed(rules) if rule.only_sets_mode), None)
    if "off" in (policy_mode, for_job):
        return MatchResult("off", _merge([]), None)
    default = for_job or policy_mode
    active = [rule for rule in rules if not rule.only_sets_mode and rule.mode != "off"]
    enforced = [rule for rule in active if (rule.mode or default) == "enforce" and for_job != "shadow"]
    shadow = _merge(active) if len(enforced) < len(active) else None
    return MatchResult("enforce" if enforced else default, _merge(enforced), shadow, tuple(rule.name for rule in rules))


def _merge(rules: list[Rule]) -> MergedRules:
    values: dict[str, Any] = {}
    source: dict[str, Rule] = {}
    for rule in rules:
        for name, value in vars(rule.actions).items():
            if value is not None:
                values[name], source[name] = None if value == Off.OFF else value, rule
    environment = {name: value for rule in rules for name, value in rule.environment}
    return MergedRules(Actions(**values), source, environment, tuple(rule.name for rule in rules))


# Released names.
Plan = MergedRules
Plans = MatchResult
