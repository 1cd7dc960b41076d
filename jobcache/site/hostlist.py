"""Host lists with number ranges, such as node[01-04,7],big1."""

from __future__ import annotations

import re

MAX_HOSTS = 20_000
_RANGES = re.compile(r"\[([\d,-]+)\]", re.A)


def expand_hosts(text: str) -> list[str]:
    """Raises ValueError for a malformed range or more than MAX_HOSTS names."""
    hosts: list[str] = []
    pending = re.findall(r"(?:\[[^\]]*\]|[^,\s\[])+", text)[::-1]
    while pending:
        name = pending.pop()
        if match := _RANGES.search(name):
            numbers = _numbers(match[1])
            pending.extend(name[: match.start()] + number + name[match.end() :] for number in reversed(numbers))
        else:
            hosts.append(name)
        if len(hosts) + len(pending) > MAX_HOSTS:
            raise ValueError(f"more than {MAX_HOSTS} hosts; use a pattern such as node*")
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < MAX_HOSTS - len(numbers):
            raise ValueError(f'"[{ranges}]" is not a range of at most {MAX_HOSTS} hosts; write it like node[01-16]')
        numbers.extend(str(n).zfill(len(match[1])) for n in range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers
