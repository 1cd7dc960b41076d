"""The pure rules for shared CPUs, closing a node, credit and long waits. `holding_rule` has the one for memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Optional

from jobcore.records import NOTABLE_LOSS_S

FULL = 0.9  # of a node's memory or CPUs
_AHEAD = 0.05  # of the loss so far, so that a long wait takes few calls to the scheduler
_HOLD_HORIZON_S = 86400.0


class Load(NamedTuple):
    """One job's part of a node's memory, or of its CPUs."""

    use: float
    reservation: float
    lowered: bool


def is_full(loads: Collection[Load], capacity: float) -> bool:
    """Return whether lowered jobs use so much more than is reserved that the node should take no new job.

    While every job is within its reservation, the scheduler's own count is right.
    """
    if not any(load.lowered and load.use > load.reservation for load in loads):
        return False
    return sum(load.use if load.lowered else max(load.use, load.reservation) for load in loads) >= FULL * capacity


def borrowed_cpus(
    own: Sequence[int], asked: int, usable: Collection[int], owned: Collection[int], borrowers: Mapping[int, int]
) -> tuple[int, ...]:
    """Choose the CPUs that bring a lowered job's `own` up to the number that it `asked` for.

    The best are those not `owned` by a job that was not lowered, then those with fewest `borrowers`, then the nearest.
    """
    if not own:
        return ()
    others = sorted(set(usable) - set(own), key=lambda cpu: (cpu in owned, borrowers.get(cpu, 0), abs(cpu - own[0])))
    return tuple(sorted(others[: max(asked - len(own), 0)]))


def widened(cpus: Collection[int], own: Sequence[int], borrowed: Sequence[int]) -> set[int]:
    """Return a step's or a task's `cpus` with their part of the job's borrowed ones. Tasks that were apart stay so."""
    part = {cpu for at, cpu in enumerate(borrowed) if own[at * len(own) // len(borrowed)] in cpus}
    return set(cpus) | part


def lost_to_sharing_s(span_s: float, ran_s: float, runnable_s: float, asked_cpus: int) -> float:
    """Return how much of `span_s` a job has lost against the CPUs that it asked for.

    `ran_s` is its CPU time, and `runnable_s` adds the time that its threads waited for a CPU. Threads beyond
    `asked_cpus` would have waited without jobfit too.
    """
    due_s = min(runnable_s, asked_cpus * span_s)
    return max(due_s - ran_s, 0.0) / max(due_s / span_s, 1.0) if span_s > 0 else 0.0


def minutes_to_credit(lost_s: float, credited_s: float) -> int:
    """Return the minutes to add to a job's time limit now. The credit keeps a little ahead of the loss."""
    owed_s = lost_s - credited_s
    return math.ceil((owed_s + _AHEAD * lost_s) / 60) if owed_s > NOTABLE_LOSS_S else 0


def could_run_into(maintenance_in_s: Optional[float], walltime_s: Optional[int], cpus_factor: float) -> bool:
    """Return whether credit could carry a starting job into maintenance. It asked for `cpus_factor` times its CPUs."""
    if maintenance_in_s is None or walltime_s is None:
        return False
    return maintenance_in_s < walltime_s * max(cpus_factor, 2.0) + _HOLD_HORIZON_S


def is_long_wait(waited_s: float, ran_s: float, longest_s: float) -> bool:
    """Return whether a wait has lasted so long that starting again elsewhere would be better."""
    return waited_s >= max(longest_s, ran_s)
