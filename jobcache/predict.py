"""What is learned from runs: R_predict for one user's signature on each server type."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.optimum import Evidence
from jobcache.records import Ending, Run
from jobcache.resources import number

MIN_RUNS = 3
WINDOW = 20
HEADROOM_MIB = 16
NO_REPORT = "no sidecar has reported swap"


@dataclass(frozen=True)
class Estimate:
    server_type: str
    runs: int  # usable ones, in the window
    demand_mib: Optional[float] = None
    predict_mib: Optional[int] = None
    withheld: Optional[str] = None  # why there is no R_predict
    usual_mib: Optional[int] = None  # the median request
    failed_mib: Optional[int] = None  # a request that failed, with no success above it since
    cpus: Optional[int] = None
    elapsed_s: Optional[int] = None
    hot_mib: Optional[float] = None
    hot_runs: int = 0
    evidence: Optional[Evidence] = None  # for R_opt


@dataclass(frozen=True)
class Knowledge:
    signature: str
    label: str = ""
    estimates: tuple[Estimate, ...] = ()
    pinned_mib: Optional[int] = None

    def on(self, server_type: str) -> Optional[Estimate]:
        return next((estimate for estimate in self.estimates if estimate.server_type == server_type), None)


def is_usable(run: Run) -> bool:
    """Whether the run shows all that the job needed. Without privilege, the exit status may be unknown."""
    return run.ending in (Ending.COMPLETED, Ending.UNKNOWN) and not run.incomplete and run.usage.demand_mib is not None


def saw_less(run: Run) -> bool:
    """Whether the job could have sized itself from a lowered value: Slurm always shows it in `ulimit -m`."""
    if run.scheduler != "slurm" or run.requested is None or run.granted is None:
        return False
    return (run.granted.memory_mib or 0) < (run.requested.memory_mib or 0)


def estimate(server_type: str, runs: Sequence[Run], anchor: Optional[Run] = None) -> Estimate:
    """`runs` are the latest WINDOW, oldest first; `anchor` is the latest usable run that saw its whole request.

    The anchor counts however old it is, so that a program that takes a share of what it sees cannot ratchet down.
    """
    usable = [run for run in runs if is_usable(run)]
    killed = [run for run in runs if run.ending.for_memory]
    demands = [run.usage.demand_mib or 0 for run in usable + killed]
    anchored = (anchor.usage.demand_mib or 0) if anchor and any(map(saw_less, runs)) else 0
    demand = max([*demands, anchored]) if demands else None
    since_kill = sum(run.started >= killed[-1].ended for run in usable) if killed else MIN_RUNS
    withheld = None
    if since_kill < MIN_RUNS:
        withheld = f"suspended after a run was killed for memory, with {since_kill} of {MIN_RUNS} good runs since"
    elif len(usable) < MIN_RUNS:
        withheld = f"{len(usable)} of the {MIN_RUNS} good runs needed"
    elif len(runs) == WINDOW and all(map(saw_less, runs)) and max(demands) < anchored / 2:
        withheld = "demand fell once the reservation was lowered, so a run at the full request must confirm it"
    asked = [run.requested.memory_mib for run in usable if run.requested and run.requested.memory_mib]
    hot = [run.usage.hot_mib for run in usable if run.usage.hot_mib is not None]
    return Estimate(
        server_type=server_type,
        runs=len(usable),
        demand_mib=demand,
        predict_mib=None if withheld or demand is None else with_margin(demand, len(usable)),
        withheld=withheld,
        usual_mib=statistics.median_low(asked) if asked else None,
        failed_mib=_failed_request(runs),
        cpus=max((number(run.requested.cpus) or 1 for run in usable if run.requested), default=None),
        elapsed_s=max((math.ceil(run.usage.elapsed_s or 0) for run in usable), default=None),
        hot_mib=max(hot, default=None),
        hot_runs=len(hot),
    )


def with_margin(demand_mib: float, runs: int) -> int:
    """30% over the largest of three runs, falling to 13% over the largest of twenty."""
    return math.ceil(demand_mib * (1.1 + 0.6 / runs)) + HEADROOM_MIB


def _failed_request(runs: Sequence[Run]) -> Optional[int]:
    failed: list[int] = []
    for run in runs:
        asked = run.requested.memory_mib if run.requested else None
        if asked is None:
            continue
        if is_usable(run):
            failed = [amount for amount in failed if amount >= asked]
        elif run.ending not in (Ending.COMPLETED, Ending.UNKNOWN):
            failed.append(asked)
    return min(failed, default=None)
