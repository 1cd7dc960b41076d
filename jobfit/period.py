"""Reads the period that --since and --until give."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from typing import Optional

from jobcore import units
from jobcore.errors import InputError
from jobfit.logs.tables.values import CellFormat


def of(arguments: Namespace) -> tuple[float, float]:
    """Return the period's start and end as Unix times. A start or end that is not given is infinite."""
    since, until = _moment("--since", arguments.since, -math.inf), _moment("--until", arguments.until, math.inf)
    if since >= until:
        raise InputError("--since is not before --until; swap them")
    return since, until


def _moment(option: str, text: Optional[str], default: float) -> float:
    if text is None:
        return default
    try:
        return CellFormat().time(text) if text[4:5] == "-" else time.time() - units.parse_seconds(text)
    except ValueError:
        raise InputError(f'{option}: "{text}" is neither a date such as 2024-03-01 nor an age such as 30d') from None
