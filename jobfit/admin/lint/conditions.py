"""Compares the conditions of rules without a job. Where it is unsure, it finds nothing wrong."""

from __future__ import annotations

import functools
import math
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from esub.policy.matching import GRANTED
from esub.policy.model import ABSENT_WORD, Match, Range

_SEVERAL = ("group", "command", "constraint", "licences", "gpu_type", "given")  # a job can have many values of these
_ALWAYS = ("user", "name", "scheduler")


class Choices(NamedTuple):
    """The ways in which a job can meet one key."""

    patterns: tuple[str, ...] = ()
    ranges: tuple[Range, ...] = ()
    absent: bool = False

    @property
    def only_absent(self) -> bool:
        return self == Choices(absent=True)


@functools.lru_cache(maxsize=4096)
def choices_of(match: Match) -> dict[str, Choices]:
    """Return the ways to meet each key of a condition. A key under `granted` has the prefix GRANTED."""
    patterns, ranges = match.patterns(), {**dict(match.ranges), **{GRANTED + key: each for key, each in match.granted}}
    return {
        key: Choices(
            tuple(text for text in patterns.get(key, ()) if key not in match.absent or text.lower() != ABSENT_WORD),
            ranges.get(key, ()),
            key in match.absent,
        )
        for key in (*patterns, *ranges, *match.absent)
    }


def is_exact(pattern: str) -> bool:
    return not re.search(r"[*?]|\[.*\]", pattern)


def covers(outer: Match, inner: Match) -> bool:
    """Return whether every job that meets `inner` also meets `outer`."""
    narrow = choices_of(inner)
    return all(
        (key in _ALWAYS and "*" in wide.patterns) or (key in narrow and _includes(wide, narrow[key]))
        for key, wide in choices_of(outer).items()
    )


def _includes(wide: Choices, narrow: Choices) -> bool:
    def has_pattern(text: str) -> bool:
        usable = (each for each in wide.patterns if is_exact(text) or is_exact(each.replace("*", "")))
        return text in wide.patterns or any(fnmatchcase(text, each) for each in usable)

    def has_range(each: Range) -> bool:
        return any(_low(other) <= _low(each) and _high(each) <= _high(other) for other in wide.ranges)

    if narrow.absent and not wide.absent:
        return False
    return all(map(has_pattern, narrow.patterns)) and all(map(has_range, narrow.ranges))


def exclude_each_other(first: Match, second: Match, ignoring: str) -> bool:
    """Return whether no job can meet both conditions, leaving aside the key `ignoring`.

    A condition on what a job is granted counts as one on what it asks for.
    """
    ours, theirs = ({key.removeprefix(GRANTED): each for key, each in choices_of(m).items()} for m in (first, second))
    shared = ours.keys() & theirs.keys() - {ignoring, *_SEVERAL}
    return any(not _overlap(ours[key], theirs[key]) for key in shared)


def _overlap(first: Choices, second: Choices) -> bool:
    def may_agree(one: str, other: str) -> bool:
        return fnmatchcase(one, other) or fnmatchcase(other, one) or not (is_exact(one) or is_exact(other))

    return (
        (first.absent and second.absent)
        or any(may_agree(one, other) for one in first.patterns for other in second.patterns)
        or any(max(_low(a), _low(b)) <= min(_high(a), _high(b)) for a in first.ranges for b in second.ranges)
    )


def _low(each: Range) -> float:
    return each.low or 0


def _high(each: Range) -> float:
    return math.inf if each.high is None else each.high
