"""Sizes and durations as people write them. Every size step is 1024, as in both schedulers."""

from __future__ import annotations

import math
import re
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})\s*(?:([kmgtp])(?:i?b|i)?|b)", re.I | re.A)
_NUMBER = re.compile(r"\d+(\.\d+)?", re.A)
_SPAN = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)\s*([a-z]+)\s*", re.A)
_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,6})(?::([0-5]?\d))?(?::([0-5]?\d))?", re.A)
_SECONDS = {
    word: seconds
    for words, seconds in (
        ("ms", Fraction(1, 1000)),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for word in words.split()
}


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)


def round_up(amount: int, step: int) -> int:
    return ceil_div(amount, step) * step


def unit_bytes(letter: str) -> int:
    """Bytes in one K, M, G, T, P, E or Z."""
    return 1 << 10 * ("KMGTPEZ".index(letter.upper()) + 1)


def parse_bytes(text: str) -> int:
    text = text.strip()
    match = _SIZE.fullmatch(text)
    if match:
        size = math.ceil(Fraction(match[1]) * (unit_bytes(match[2]) if match[2] else 1))
        if size == 0:
            raise ValueError(f'"{text}" is no size, and the schedulers read 0 as "no limit"; leave the key out')
        return size
    if _NUMBER.fullmatch(text):
        raise ValueError(f'"{text}" has no unit, so it could be KiB, MiB or GiB; write {text}MiB or {text}GiB')
    if re.match(r"\d+,\d", text):
        raise ValueError(f'the comma in "{text}" could mark decimals or thousands; write it like 1.5GiB or 1500MiB')
    raise ValueError(f'"{text}" is not a size; write it like 512MiB or 4GiB')


def parse_mib(text: str) -> int:
    return ceil_div(parse_bytes(text), MIB)


def parse_seconds(text: str) -> float:
    """Read 90m, 1h30m, 12:00:00 or 2-12:00:00. Forms that the schedulers read differently are refused."""
    text = text.strip().lower()
    if _NUMBER.fullmatch(text):
        raise ValueError(f'"{text}" has no unit, so it could be seconds, minutes or hours; write {text}m or {text}h')
    if clock := _CLOCK.fullmatch(text):
        if clock[1] is None and clock[4] is None:
            first, second = int(clock[2]), int(clock[3] or 0)
            raise ValueError(
                f'"{text}" is ambiguous: hours:minutes to LSF, minutes:seconds to Slurm; '
                f"write {first}h{second}m or {first}m{second}s"
            )
        total = Fraction(sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1))))
    else:
        spans = _SPAN.findall(text)
        if not spans or _SPAN.sub("", text) or any(unit not in _SECONDS for _, unit in spans):
            raise ValueError(f'"{text}" is not a duration; write it like 90m, 12h, 14d or 12:00:00')
        total = sum((Fraction(number) * _SECONDS[unit] for number, unit in spans), Fraction())
    if total == 0:
        raise ValueError(f'"{text}" is no time, and the schedulers read 0 as "no limit"; leave the key out')
    return float(total)


def format_mib(mib: float) -> str:
    if mib >= 1024 and mib % 1024 == 0:
        return f"{int(mib) // 1024} GiB"
    return f"{math.ceil(mib)} MiB"


def format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3):g}s"
    rest, parts = round(seconds), []
    for letter, unit in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, unit)
        if count:
            parts.append(f"{count}{letter}")
    return "".join(parts)


def parse_cpu_list(text: str) -> frozenset[int]:
    """Read the kernel's list format, such as 0-3,8."""
    cpus: set[int] = set()
    for part in filter(None, text.replace(" ", "").strip().split(",")):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part, re.A)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f'"{text}" is not a list of CPU numbers; write it like 0-3,8')
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)
