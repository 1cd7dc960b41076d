"""Tells which of many conditions a job meets, without trying each one. A set of them is an integer, a bit for each."""

from __future__ import annotations

import bisect
import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Optional, Union

from esub.policy.model import Match, Range

GRANTED = "granted."  # the prefix of a key under `granted`
# What a job has for one key: texts, of which one has to fit, or an amount. None among the texts says that the job does
# not give the key, and may stand beside the default that it gets.
Fact = tuple[Union[str, float, None], ...]
Facts = Mapping[str, Fact]
MAX_REMEMBERED = 4096
_WILDCARD = re.compile(r"[*?]|\[.*\]")
_MAX_VALUE = 2048
_START = 3
_SELDOM_TWICE = ("command", "workdir")  # their values seldom repeat, and are too long to cache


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

    def matching(self, value: str) -> int:
        matched = self._exact.get(value, 0)
        parts = [part for start in self._by_start if start in value for part in self._by_start[start] if part in value]
        for part in parts:
            for pattern, conditions in self._by_part[part].items():
                if self._fits(pattern, value[:_MAX_VALUE]):
                    matched |= conditions
        return matched

    def _fits(self, pattern: str, value: str) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = re.compile(fnmatch.translate(pattern)).match
        return bool(self._compiled[pattern](value))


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
        self._remembered: dict[Fact, int] = {}

    def recall(self, fact: Fact) -> int:
        """Return the conditions that the fact meets, and cache the answer if the fact is short."""
        matched = self._remembered.get(fact)
        if matched is None:
            matched = self.matching(fact)
            if len(self._remembered) >= MAX_REMEMBERED:
                self._remembered.clear()
            if sum([len(value) for value in fact if isinstance(value, str)]) <= _MAX_VALUE:
                self._remembered[fact] = matched
        return matched

    def matching(self, fact: Fact) -> int:
        matched = ~self.concerned
        for value in fact:
            if value is None:
                matched |= self._absent
            else:
                matched |= self._patterns.matching(value) if isinstance(value, str) else self._ranges.matching(value)
        return matched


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
