"""Rounds the report's numbers for people. JSON, CSV and the metrics have them in full."""

from __future__ import annotations

from typing import Optional

from jobcore.units import format_mib, format_seconds

_IN_GIB_FROM_MIB = 2048


def amount(value: Optional[float], error: Optional[float] = None) -> str:
    """Format a number with three significant digits."""
    if value is None:
        return "unknown"
    text = f"{float(f'{value:.3g}'):,.10f}".rstrip("0").rstrip(".")
    return text if error is None else f"{text} +/- {amount(error)}"


def hours(value: Optional[float]) -> str:
    """Format a sum of hours for a table, in which a very small one is noise."""
    return "-" if value is None else amount(round(value, 3) or 0.0)


def percent(share: Optional[float]) -> str:
    return "not measured" if share is None else f"{share:.1%}"


def share(part: Optional[float], whole: float = 1) -> str:
    """Format `part` as a whole percentage of `whole`, with a decimal only where it would read as 0% or 100%."""
    if part is None:
        return "-"
    ratio = part / whole if whole else 0.0
    return f"{ratio:.1%}" if 0 < abs(ratio) < 0.01 or 0.99 < ratio < 1 else f"{ratio:.0%}"


def size(mib: Optional[float], absent: str = "-") -> str:
    if mib is None:
        return absent
    return format_mib(mib) if mib < _IN_GIB_FROM_MIB else f"{amount(mib / 1024)} GiB"


def duration(seconds: Optional[float]) -> str:
    """Format a time in its two largest units."""
    if seconds is None:
        return "-"
    step = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1 if seconds >= 10 else 0.1
    return format_seconds(round(seconds / step) * step)
