"""Chooses a running job's next reservation. It is a pure function of the job's past and of earlier runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional

from jobcache.learning.phases import WINDOW_ROUNDS, Decline, Use
from jobcore.units import format_mib, format_seconds

MARGIN, HEADROOM_MIB = 1.25, 128
NEAR = 0.9
# Where a reservation can rise again, a wider gap keeps it from going to and fro.
WORTH_LOWERING_BOTH_WAYS, WORTH_LOWERING = 0.8, 0.9
MOST_CHANGES = 64  # of one job


@dataclass(frozen=True)
class Bounds:
    """What the policy, the scheduler and earlier runs say of one running job."""

    least_mib: int
    most_mib: int  # its own request
    both_ways: bool
    predict_mib: Optional[int] = None  # what a submission would get now, from runs of its own kind
    predict_reason: str = ""
    decline: Optional[Decline] = None
    least_reason: str = "the least that the policy allows"


class Held(NamedTuple):
    """A job's reservations so far, the first being the one that it started with, and the age of the last."""

    mibs: Sequence[int]
    since_s: float


class Wish(NamedTuple):
    """A new reservation, with its evidence."""

    mib: int
    reason: str


def next_reservation(use: Use, held: Held, bounds: Bounds, round_s: float) -> Optional[Wish]:
    """None while the present reservation will do."""
    present = held.mibs[-1]
    if bounds.both_ways and (rise := _rise(use, held, bounds)) and rise.mib >= min(bounds.least_mib, held.mibs[0]):
        return rise
    if bounds.both_ways and present < min(bounds.least_mib, held.mibs[0]):
        return Wish(min(bounds.least_mib, held.mibs[0]), bounds.least_reason)
    if len(held.mibs) >= MOST_CHANGES - 1 or min(use.watched_s, held.since_s) < _settling_s(held, round_s):
        return None
    wish = _by_own_use(use, round_s) if bounds.both_ways else _by_earlier_runs(use, bounds)
    worth = WORTH_LOWERING_BOTH_WAYS if bounds.both_ways else WORTH_LOWERING
    if wish is None or max(wish.mib, bounds.least_mib) > min(worth * present, present - HEADROOM_MIB):
        return None
    return wish if wish.mib >= bounds.least_mib else Wish(bounds.least_mib, f"{wish.reason}; it may go no lower")


def _covering(mib: float) -> int:
    return math.ceil(MARGIN * mib) + HEADROOM_MIB


def _rise(use: Use, held: Held, bounds: Bounds) -> Optional[Wish]:
    first, present, heading = held.mibs[0], held.mibs[-1], use.now_mib + use.growth_mib
    # The first reservation may be a learned one, which its job is meant to come close to.
    if present >= bounds.most_mib or (use.now_mib <= present if present == first else heading < NEAR * present):
        return None
    if len(held.mibs) >= MOST_CHANGES:
        return Wish(bounds.most_mib, f"its own request, since its reservation has changed {MOST_CHANGES} times")
    most = min(first, bounds.most_mib) if use.now_mib <= first and present < first else bounds.most_mib
    growing = ", and is growing" if use.growth_mib > HEADROOM_MIB else ""
    return Wish(min(_covering(heading), most), f"it holds {format_mib(use.now_mib)}{growing}")


def _settling_s(held: Held, round_s: float) -> float:
    """A job waits a window before it is lowered, and twice as long for each lowering that had to be taken back."""
    mibs = held.mibs
    taken_back = sum(before > low < after for before, low, after in zip(mibs, mibs[1:], mibs[2:]))
    return WINDOW_ROUNDS * round_s * 2.0**taken_back


def _by_own_use(use: Use, round_s: float) -> Wish:
    span = format_seconds(WINDOW_ROUNDS * round_s)
    return Wish(
        _covering(use.recent_mib + use.growth_mib), f"it has held at most {format_mib(use.recent_mib)} for {span}"
    )


def _by_earlier_runs(use: Use, bounds: Bounds) -> Optional[Wish]:
    """For a reservation that cannot rise again. A job that has outgrown the earlier runs is not like them."""
    decline = bounds.decline
    if decline and decline.has_begun(use) and use.peak_mib <= MARGIN * decline.peak_mib:
        reason = f"its peak is past, and after theirs {decline.runs} runs held at most {format_mib(decline.after_mib)}"
        return Wish(_covering(max(decline.after_mib, use.now_mib)), reason)
    if bounds.predict_mib and use.peak_mib + use.growth_mib <= bounds.predict_mib:
        return Wish(bounds.predict_mib, bounds.predict_reason)
    return None
