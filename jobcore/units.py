"""The one parser of sizes and durations, for settings and tables. Every size step is 1024, as in the schedulers."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import Optional

KIB = 1 << 10
MIB = 1 << 20
BYTES_OF = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **{letter + ending: 1 << 10 * power for power, letter in enumerate("kmgtp", 1) for ending in ("", "b", "ib", "i")},
}
SECONDS_OF: dict[str, Fraction] = {
    word: Fraction(seconds)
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
_AMOUNT = re.compile(r"(.*?[\d.])\s*([A-Za-z]*)")
_NUMBER = re.compile(r"\d{1,18}(\.\d{1,18})?|\.\d{1,18}", re.A)
_SPAN = re.compile(r"([\d.,]+)\s*([a-z]+)\s*", re.A)
_CLOCK = re.compile(
    r"(?:(\d{1,6})(?:-| days?,? ))?(\d{1,6})(?::([0-5]?\d))?(?::([0-5]?\d|60))?(?:[.,](\d{1,9}))?", re.A
)


def ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)


def round_up(amount: int, step: int) -> int:
    return ceil_div(amount, step) * step


def unit_bytes(letter: str) -> int:
    """Return the bytes in one K, M, G, T, P, E or Z."""
    return 1 << 10 * ("KMGTPEZ".index(letter.upper()) + 1)


def split_size(text: str) -> Optional[tuple[str, Optional[int]]]:
    """Split a size into its number as written and the bytes in its unit, if any. Return None if it is no size."""
    match = _AMOUNT.fullmatch(text) if len(text) <= 64 else None
    if match is None or (match[2] and match[2].lower() not in BYTES_OF):
        return None
    return match[1], BYTES_OF.get(match[2].lower())


def clock_seconds(text: str) -> Optional[float]:
    """Read M:S, H:M:S, D-H, D-H:M or D-H:M:S, as Slurm does. None for anything else."""
    match = _CLOCK.fullmatch(text)
    if match is None:
        return None
    days, *fields, decimals = match.groups()
    parts = [int(field) for field in fields if field]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    if not (days or parts[1:]) or (decimals and len(parts) < len(units)):
        return None
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units)) + float(f"0.{decimals or 0}")


def split_spans(text: str) -> Optional[list[tuple[str, Fraction]]]:
    """Read 90m or 1h 30min: each number as it is written, with the seconds in its unit. None for anything else."""
    spans = _SPAN.findall(text.lower())
    if not spans or _SPAN.sub("", text.lower()) or any(unit not in SECONDS_OF for _, unit in spans):
        return None
    return [(digits, SECONDS_OF[unit]) for digits, unit in spans]


def parse_bytes(text: str) -> int:
    """Parse a size in a setting or an option, where it must have a unit. Raises ValueError with the remedy."""
    text = text.strip()
    digits, unit = split_size(text) or ("", None)
    if re.match(r"\d+,\d", text):
        raise ValueError(f'the comma in "{text}" could mark decimals or thousands; write it like 1.5GiB or 1500MiB')
    if not _NUMBER.fullmatch(digits):
        raise ValueError(f'"{text}" is not a size; write it like 512MiB or 4GiB')
    if unit is None:
        raise ValueError(f'"{text}" has no unit, so it could be KiB, MiB or GiB; write {text}MiB or {text}GiB')
    if (size := math.ceil(Fraction(digits) * unit)) == 0:
        raise ValueError(f'"{text}" is no size, and the schedulers read 0 as "no limit"; leave the key out')
    return size


def parse_mib(text: str) -> int:
    """Parse a size that has a unit, and round it up to MiB. Raises ValueError with the remedy."""
    return ceil_div(parse_bytes(text), MIB)


def parse_seconds(text: str) -> float:
    """Read 90m, 1h30m, 12:00:00 or 2-12:00:00. Forms that the schedulers read differently are refused."""
    text = text.strip().lower()
    if _NUMBER.fullmatch(text):
        raise ValueError(f'"{text}" has no unit, so it could be seconds, minutes or hours; write {text}m or {text}h')
    if pair := re.fullmatch(r"(\d{1,6}):(\d\d?)", text, re.A):
        first, second = int(pair[1]), int(pair[2])
        raise ValueError(
            f'"{text}" is ambiguous: hours:minutes to LSF, minutes:seconds to Slurm; '
            f"write {first}h{second}m or {first}m{second}s"
        )
    total, spans = clock_seconds(text), split_spans(text)
    if spans and all(_NUMBER.fullmatch(digits) for digits, _ in spans):
        total = float(sum(Fraction(digits) * seconds for digits, seconds in spans))
    if total is None:
        raise ValueError(f'"{text}" is not a duration; write it like 90m, 12h, 14d or 12:00:00')
    if total == 0:
        raise ValueError(f'"{text}" is no time, and the schedulers read 0 as "no limit"; leave the key out')
    return total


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
