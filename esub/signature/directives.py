"""Reads what a job's text asks for outright: `#JOBFIT` lines, and memory that it tells a program to use."""

from __future__ import annotations

import functools
import re
from typing import Optional

from jobcore.units import MIB, ceil_div, parse_mib

WORDS = ("opt-out", "signature", "rerun")
_LINE = re.compile(r"^#(?:JOBFIT|jobfit)[ \t]+-{0,2}([A-Za-z][\w-]{0,40})(?:[ =]+(\S+))?", re.M)
_OPT_OUT = re.compile(r"opt[-_]?out.*")
_JVM_OVERHEAD = 1.1
_JVM_BASE_MIB = 128
_HEAP = re.compile(r"-(?:Xm[xs]|XX:MaxHeapSize=)(?:(\d{1,15})([kmgt]?)\b|[$`])", re.I)
_MAY_NAME_ONE = re.compile(r"-(?:[-_]*(?:[xmdejh]|to|ra|bu)|s[= \d])", re.I)  # much quicker than the full patterns
_NODE_HEAP = re.compile(r"--max[-_]old[-_]space[-_]size=(\d{1,9})")
_BUDGET = re.compile(
    r"(?:^| )(?:--?(?:max|driver|executor|java|total)?[-_]?(?:mem|memory|ram|heap)(?:[-_]?(?:limit|size|max))?"
    r"|--buffer-size|-S|-m)[= ]?(\d{1,9}(?:\.\d{1,9})? ?[mgt](?:i?b)?)(?= |$)",
    re.I,
)


def read_directives(script: str) -> dict[str, str]:
    """Return the word and value of each `#JOBFIT` line. An opt-out that is spelt a little differently counts too."""
    if "#JOBFIT" not in script and "#jobfit" not in script:
        return {}
    return {_OPT_OUT.sub("opt-out", word.lower()): value for word, value in _LINE.findall(script)}


class UnknownHeap(Exception):
    """The heap size is worked out when the job runs."""


@functools.lru_cache(maxsize=256)
def floor_mib(command: str) -> Optional[int]:
    """Return the largest heap or memory budget that the command names. Raises UnknownHeap."""
    if not _MAY_NAME_ONE.search(command):
        return None
    floors = [int(size) for size in _NODE_HEAP.findall(command)]
    floors += [parse_mib(size) for size in _BUDGET.findall(command) if size.strip("0. ")[:1].isdigit()]
    for digits, unit in _HEAP.findall(command):
        if not digits:
            raise UnknownHeap
        heap = parse_mib(digits + unit) if unit and int(digits) else ceil_div(int(digits), MIB)
        floors.append(int(heap * _JVM_OVERHEAD) + _JVM_BASE_MIB)
    return max(floors, default=None)
