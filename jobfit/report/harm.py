"""What jobfit cost a job, if anything."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Optional

from jobcache.learning.r_opt import stall_s
from jobcore.records import Ending
from jobcore.units import format_seconds
from jobfit.report.charges import Charge

_NOTICED_SHARE, _NOTICED_S = 0.1, 1.0
_KILLS = {
    Ending.CEILING: "killed at the ceiling that the policy set",
    Ending.NODE_FULL: "killed on a full node",
    Ending.SCHEDULER_LIMIT: "killed at the scheduler's limit, within its own request",
}


class Harm(NamedTuple):
    """`key` is for programs, and `text` for people."""

    key: str
    text: str


def harm_of(charge: Charge) -> Optional[Harm]:
    """The worst that befell it. Passing a reservation is no harm in itself."""
    run = charge.run
    if charge.was_killed_by_jobfit:
        return Harm("killed", _KILLS[run.ending])
    if charge.ran_out_of_time:
        return Harm("timed_out", f"reached its walltime {' and '.join(_hindrances(charge))}")
    if run.usage.frozen_s > 0:
        return Harm("frozen", f"frozen for {format_seconds(round(run.usage.frozen_s, 1))} on a full node")
    asked_s, lost_s = charge.asked_hours * 3600, (charge.hours - charge.asked_hours) * 3600
    if asked_s and lost_s > max(_NOTICED_SHARE * asked_s, _NOTICED_S):
        by_swap = charge.was_squeezed and (charge.cpus >= charge.asked_cpus or (stall_s(run) or 0) > lost_s / 2)
        cause = "waiting for swap" if by_swap else _fewer_cpus(charge)
        return Harm("slowed", f"ran {lost_s / asked_s:.0%} longer, {cause}")
    return None


def _hindrances(charge: Charge) -> Iterator[str]:
    if charge.cpus < charge.asked_cpus:
        yield _fewer_cpus(charge)
    if charge.was_squeezed:
        yield "with less memory set aside than it used"
    if charge.run.usage.frozen_s > 0:
        yield "after a freeze on a full node"


def _fewer_cpus(charge: Charge) -> str:
    return f"on fewer CPUs, {charge.cpus} of the {charge.asked_cpus} that it asked for"
