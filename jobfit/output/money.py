"""Writes an amount of money for people."""

from __future__ import annotations

_WHOLE_FROM = 100


def money(amount: float, currency: str) -> str:
    """Format an amount, with cents only if it is small. A sign such as € goes before it, and a code after it."""
    rounded = round(amount, 2) if round(abs(amount), 2) < _WHOLE_FROM else round(amount)
    digits = f"{abs(rounded):,.{2 if abs(rounded) < _WHOLE_FROM else 0}f}"
    minus = "-" if rounded < 0 else ""
    return f"{minus}{digits} {currency}" if currency[-1:].isalpha() else f"{minus}{currency}{digits}"
