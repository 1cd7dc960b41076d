"""Parses the values of options."""

from __future__ import annotations

import argparse
import math
import re
import time
from argparse import Namespace
from pathlib import PosixPath
from typing import Optional

from jobcore import units
from jobcore.errors import InputError
from jobcore.units import parse_mib
from jobfit.logs.tables.values import CellFormat


class OutputPath(PosixPath):
    """The path of a file that the command writes. `jobfit.overwrites` checks that writing it destroys nothing."""


def size(text: str) -> int:
    """Parse a size such as 2GiB into MiB."""
    try:
        return parse_mib(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def amount(text: str) -> float:
    """Parse a plain number, or a time such as 10m into seconds."""
    try:
        return CellFormat().seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}; give seconds, or a time such as 10m") from None


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,5}", text, re.A):
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number from 1 to 999999')
    return int(text)


def node(text: str) -> tuple[int, int, int]:
    """Parse CPUS:MEMORY[:GPUS] into CPUs, MiB and GPUs."""
    cpus, *others = (part.strip() for part in text.split(":"))
    if len(others) not in (1, 2):
        raise argparse.ArgumentTypeError(
            f'"{text}" is not a node; write its CPUs, its memory and any GPUs, as in 64:256GiB or 64:256GiB:4'
        )
    memory, gpus, *_ = *others, "0"
    return count(cpus), size(memory), 0 if gpus == "0" else count(gpus)


def price(text: str) -> tuple[float, str]:
    """Parse a price into its amount and its currency, which may be empty."""
    parts = re.fullmatch(r"([^\s\d.,-]{0,12}) ?(\d{1,9}(?:\.\d{1,9}|,\d\d?)?|\.\d{1,9}) ?([^\s\d.,-]{0,12})", text)
    if not (parts and text.isprintable()) or (parts[1] and parts[3]):
        raise argparse.ArgumentTypeError(f'"{text}" is not a price; write it like 1.50, 1.50EUR or £1.50')
    return float(parts[2].replace(",", ".")), parts[1] or parts[3]


def share(text: str) -> float:
    """Parse 40% or 0.4 into a fraction."""
    if not re.fullmatch(r"\d{1,3}(\.\d+)?%|0?\.\d+|1", text, re.A) or not 0 < float(text.rstrip("%")) <= 100:
        raise argparse.ArgumentTypeError(f'"{text}" is not a share above 0 and up to 100%, such as 40%')
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def factor(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d{0,6})?", text, re.A) or not float(text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a number above 0, such as 1.5')
    return float(text)


def hours(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d{0,9})?", text, re.A):
        raise argparse.ArgumentTypeError(f'"{text}" is not a number of hours, such as 10 or 0.5')
    return float(text)


def period_of(arguments: Namespace) -> tuple[float, float]:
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
