"""Finds the rules that apply to a job without trying each, and merges their actions.

A set of rules or of conditions is an integer, with a bit for each.
"""

from __future__ import annotations

import bisect
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional, Union

from esub.policy.model import MATCH_FIELDS, Actions, Match, Off, Policy, Range, Rule
from jobcore.memo import Memo

GRANTED = "granted."  # the prefix of a key under `granted`
# What a job has for one key: texts, of which one has to fit, or an amount. None among the texts says that the job does
# not give the key, and may stand beside the default that it gets.
Fact = tuple[Union[str, float, None], ...]
Facts = Mapping[str, Fact]
MAX_REMEMBERED = 4096
_WILDCARD = re.compile(r"[*?]|\[.*\]")
_MAX_VALUE = 2048
_START = 3
_MANY_PARTS = 16  # with the same start, from which one search for all of them is quicker
_SELDOM_TWICE = ("command", "workdir")  # their values seldom repeat, and are too long to cache

SETS = "set"  # a job has this among its unseen keys if no `set` can be applied to it


class _Patterns:
    """The patterns of one key."""

    def __init__(self, by_condition: Mapping[int, Sequence[str]]) -> None:
        self._exact: dict[str, int] = {}
        self._by_part: dict[str, dict[str, int]] = {}  # patterns, by the longest text that a value must hold
        self._compiled: dict[str, Callable[[str], object]] = {}
        for number, patterns in by_condition.items():
            for pattern in patterns:
                part = max(_WILDCARD.split(pattern), key=len)
                table = self._exact if part == pattern else self._by_part.setdefault(part, {})
                table[pattern] = table.get(pattern, 0) | 1 << number
        self._by_start: dict[str, list[str]] = {}
        for part in self._by_part:
            self._by_start.setdefault(part[:_START], []).append(part)
        self._searches: dict[str, Callable[[str], object]] = {}

    def matching(self, values: Sequence[str]) -> int:
        """Return the conditions that any of the values meets."""
        matched, text = 0, "\0".join(values)
        for value in values if self._exact else ():
            matched |= self._exact.get(value, 0)
        for start, parts in self._by_start.items():
            if start in text and (len(parts) < _MANY_PARTS or self._search(start)(text)):
                for part in parts:
                    if part in text:
                        matched |= self._fitting(part, values)
        return matched

    def _search(self, start: str) -> Callable[[str], object]:
        if start not in self._searches:
            self._searches[start] = re.compile("|".join(map(re.escape, self._by_start[start]))).search
        return self._searches[start]

    def _fitting(self, part: str, values: Sequence[str]) -> int:
        matched, holding = 0, [value[:_MAX_VALUE] for value in values if part in value]
        for pattern, conditions in self._by_part[part].items():
            if pattern not in self._compiled:
                self._compiled[pattern] = re.compile(fnmatch.translate(pattern)).match
            if any(map(self._compiled[pattern], holding)):
                matched |= conditions
        return matched


class _Ranges:
    """The ranges of one key. Between two neighbouring ends, every amount meets the same ones."""

    def __init__(self, by_condition: Mapping[int, Sequence[Range]]) -> None:
        self._ranges = [(1 << number, each) for number, ranges in by_condition.items() for each in ranges]
        self._ends = sorted({end for _, each in self._ranges for end in (each.low, each.high) if end is not None})
        self._by_position: dict[int, int] = {}

    def matching(self, amount: float) -> int:
        position = bisect.bisect_left(self._ends, amount) + bisect.bisect_right(self._ends, amount)
        if position not in self._by_position:
            self._by_position[position] = sum({bit for bit, each in self._ranges if each.holds(amount)})
        return self._by_position[position]


class _Key:
    """All that the conditions say of one key."""

    def __init__(self, patterns: Mapping[int, Sequence[str]], ranges: Mapping[int, Sequence[Range]], absent: set[int]):
        self.concerned = sum(1 << number for number in {*patterns, *ranges, *absent})
        self._patterns, self._ranges = _Patterns(patterns), _Ranges(ranges)
        self._absent = sum(1 << number for number in absent)
        self._remembered: Memo[int] = Memo(MAX_REMEMBERED)

    def recall(self, fact: Fact) -> int:
        """Return the conditions that the fact meets, and cache the answer if the fact is short."""
        matched = self._remembered.get(fact)
        if matched is None:
            matched = self.matching(fact)
            if sum([len(value) for value in fact if isinstance(value, str)]) <= _MAX_VALUE:
                self._remembered.keep(fact, matched)
        return matched

    def matching(self, fact: Fact) -> int:
        matched, texts = ~self.concerned, []
        for value in fact:
            if isinstance(value, str):
                texts.append(value)
            else:
                matched |= self._absent if value is None else self._ranges.matching(value)
        return matched | self._patterns.matching(texts) if texts else matched


class Index:
    """An index over one condition for each rule. None is a condition that no job meets."""

    def __init__(self, conditions: Sequence[Optional[Match]]) -> None:
        self.every = sum(1 << number for number, condition in enumerate(conditions) if condition)
        parts: dict[str, tuple[dict[int, Sequence[str]], dict[int, Sequence[Range]], set[int]]] = {}
        for number, condition in enumerate(conditions):
            if condition is None:
                continue
            for key, patterns in condition.patterns().items():
                parts.setdefault(key, ({}, {}, set()))[0][number] = patterns
            for key, ranges in (*condition.ranges, *[(GRANTED + key, ranges) for key, ranges in condition.granted]):
                parts.setdefault(key, ({}, {}, set()))[1][number] = ranges
            for key in condition.absent:
                parts.setdefault(key, ({}, {}, set()))[2].add(number)
        self.keys = {key: _Key(*part) for key, part in parts.items()}

    def narrow(self, candidates: int, facts: Facts) -> int:
        """Return the `candidates` that these facts allow. A key with no fact rules nothing out."""
        for key, index in self.keys.items():
            if key in facts and candidates & index.concerned:
                candidates &= index.matching(facts[key]) if key in _SELDOM_TWICE else index.recall(facts[key])
        return candidates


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

    @functools.cached_property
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
        self.start = functools.lru_cache(MAX_REMEMBERED)(self._start)

    def _start(self, unseen: frozenset[str] = frozenset()) -> Candidates:
        """Return every rule that can be judged without the `unseen` keys."""
        return Candidates(self._match.every & ~self.blind(unseen), self._unless.every)

    def narrow(self, candidates: Candidates, facts: Facts) -> Candidates:
        matching = self._match.narrow(candidates.matching, facts)
        exempt = candidates.exempt & matching
        return Candidates(matching, self._unless.narrow(exempt, facts) if exempt else 0)

    def result_of(self, names: tuple[str, ...]) -> MatchResult:
        """Return what the policy now makes of the rules that a job once matched."""
        return self.result(self._rules_where(lambda rule: rule.name in names))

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
