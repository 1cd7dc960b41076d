"""Expands host lists with number ranges, such as node[01-04,7],big1."""

from __future__ import annotations

import math
import re

MAX_HOSTS = 20_000  # in one list
MAX_NODES = 100_000  # in all the lists of a file
_LONGEST_NAME = 255
_PART = re.compile(r"(?:\[[^\]]*\]?|[^,\s\[])+")


def expand_hosts(text: str) -> list[str]:
    """Return the names in a host list. A * or ? is left as it is.

    Raises ValueError for a malformed range or more than MAX_HOSTS names.
    """
    parts = _PART.findall(text)
    if any("[" in part and len(re.sub(r"\[[^\]]*\]?", "0", part)) > _LONGEST_NAME for part in parts):
        raise ValueError(f"a host's name may have {_LONGEST_NAME} characters; separate the names with commas")
    if most_hosts(text) > MAX_HOSTS:  # NodeSet would fill the memory first
        raise ValueError(f"at most {MAX_HOSTS} hosts can be listed; use a pattern such as node*")
    return [host for part in parts for host in (_expand(part) if "[" in part else [part])]


def most_hosts(text: str) -> int:
    """Count the names in a host list without expanding it. One that is listed twice counts twice."""
    return sum(map(_most_names, _PART.findall(text)))


def _most_names(part: str) -> int:
    def size(ranges: str) -> int:
        spans = re.findall(r"(\d{1,20})(?:-(\d{1,20}))?", ranges, re.A)
        return sum(abs(int(last or first) - int(first)) + 1 for first, last in spans)

    return math.prod(max(size(ranges), 1) for ranges in re.findall(r"\[([^\]]*)", part))


def _expand(part: str) -> list[str]:
    # Imported here, since an esub that decides alone reads site.yaml, and most have no range in it.
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    if re.search(r"\[[^\]]*[^\d,\]-][^\]]*\]", part):  # a class of letters, as in gpu[ab]*, is a pattern
        return [part]
    try:
        return list(NodeSet(part, resolver=RESOLVER_NOGROUP))
    except NodeSetException as error:
        raise ValueError(f'"{part[:80]}" is not a list of hosts ({error}); write it like node[01-16]') from None
