"""Tells what harm jobfit did to a run, if any."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Optional

from jobcache.accounting.charges import Charge
from jobcore.records import Ending
from jobcore.units import format_seconds

_NOTICED_SHARE, _NOTICED_S = 0.1, 1.0
_KILLS = {
    Ending.CEILING: "killed at the ceiling that the policy set",
    Ending.NODE_FULL: "killed on a full node",
    Ending.SCHEDULER_LIMIT: "killed at the scheduler's limit, within its own request",
}


class Harm(NamedTuple):
    """What jobfit cost a job. `key` is for programs, and `text` for people."""

    key: str
    text: str


def harm_of(charge: Charge) -> Optional[Harm]:
    """Return the worst harm that jobfit did to a run, or None. Passing a reservation is no harm in itself."""
    run = charge.run
    if charge.was_killed_by_jobfit:
        return Harm("killed", _KILLS[run.ending])
    if charge.ran_out_of_time:
        return Harm("timed_out", f"reached its walltime {' and '.join(_hindrances(charge))}")
    if run.was_sent_back and (run.usage.elapsed_s or 0) > _NOTICED_S:
        return Harm(
            "sent_back", f"sent back to the queue after {format_seconds(round(run.usage.elapsed_s or 0))} of work"
        )
    if run.usage.guard_frozen_s:
        return Harm("frozen", f"frozen for {format_seconds(round(run.usage.guard_frozen_s, 1))} on a full node")
    asked_s, lost_s = charge.asked_hours * 3600, (charge.hours - charge.asked_hours) * 3600
    if asked_s and lost_s > max(_NOTICED_SHARE * asked_s, _NOTICED_S):
        swap_s = (charge.stall_s or 0) if charge.was_squeezed else 0
        causes = {
            "held for memory": run.usage.held_s,
            "waiting for swap": swap_s,
            _fewer_cpus(charge): lost_s - run.usage.held_s - swap_s,
        }
        return Harm("slowed", f"ran {lost_s / asked_s:.0%} longer, {max(causes, key=causes.__getitem__)}")
    return None


def _hindrances(charge: Charge) -> Iterator[str]:
    if charge.was_confined:
        yield _fewer_cpus(charge)
    if charge.was_squeezed:
        yield "with less memory set aside than it used"
    if charge.lacked_credit:
        yield (
            "after a freeze on a full node"
            if charge.run.usage.guard_frozen_s
            else "after losing time that was not credited"
        )


def _fewer_cpus(charge: Charge) -> str:
    if charge.borrowed_cpus:
        return f"sharing CPUs, with {charge.cpus} reserved of the {charge.asked_cpus} that it asked for"
    return f"on fewer CPUs, {charge.cpus} of the {charge.asked_cpus} that it asked for"
