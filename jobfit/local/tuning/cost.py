"""The cost model: a node is paid for by the hour, so a job costs its batch's time over the batch's size."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning.r_opt import stall_s
from jobcache.learning.samples import is_usable
from jobcore.records import Ending, Run

DISTURBED = 0.15  # the share of a job's time spent waiting for a CPU that somebody else held


@dataclass(frozen=True)
class Node:
    """The node on which batches run. Its slots and cores are counted in jobs of the set."""

    host: str
    server_type: str
    memory_mib: int
    slots: int  # how many of these jobs it takes at most
    cores: int
    price_per_hour: Optional[float] = None
    swap_iops: Optional[int] = None

    def parallelism(self, reservation_mib: float) -> int:
        """Return how many jobs with this reservation run at once, which is at least 1."""
        return max(min(self.slots, int(self.memory_mib // max(reservation_mib, 1))), 1)

    def reservation_mib(self, parallelism: int) -> int:
        """Return the largest reservation that lets so many jobs run at once."""
        return self.memory_mib // parallelism

    def price(self, seconds: float) -> Optional[float]:
        """Return what the node costs for so long, or None if it has no price."""
        return None if self.price_per_hour is None else seconds / 3600 * self.price_per_hour


@dataclass(frozen=True)
class Batch:
    """Jobs that were started together on one node. Times are means over its jobs, but for `elapsed_s`."""

    parallelism: int
    elapsed_s: float  # from the first start to the last end
    job_s: float
    job_error_s: float = 0.0
    stall_s: float = 0.0
    foreign_s: float = 0.0  # waited for a CPU that the batch's own jobs cannot have held
    frozen: bool = False
    spoilt: bool = False  # a job was killed for memory or time, or none ended well
    demand_mib: float = 0.0  # the largest of any job
    hot_mib: Optional[float] = None
    cpu_s: Optional[float] = None
    swap_tier: Optional[str] = None

    @property
    def disturbed(self) -> bool:
        """Return whether other work on the node held the CPUs for enough of the time to distort the result."""
        return self.foreign_s > DISTURBED * self.job_s

    @property
    def cost_s(self) -> float:
        """Return the node-seconds that one job cost."""
        return self.elapsed_s / self.parallelism


def measure(runs: Sequence[Run], parallelism: int, cores: int) -> Batch:
    """Summarise the runs of one batch."""
    elapsed_s = max(run.ended for run in runs) - min(run.started for run in runs)
    good = list(filter(is_usable, runs))
    spoilt = not good or any(map(_was_killed, runs))
    runs = good or runs  # one that failed early would make the batch look cheap
    walls = [run.ended - run.started for run in runs]
    cpu = [run.usage.cpu_s for run in runs if run.usage.cpu_s is not None]
    own_wait_s = statistics.fmean(cpu or [0]) * max(parallelism / cores - 1, 0)
    return Batch(
        parallelism=parallelism,
        elapsed_s=round(elapsed_s, 3),
        # Jobs that took turns say nothing of running at once.
        job_s=round(statistics.fmean(walls) if _ran_together(runs) else elapsed_s, 3),
        job_error_s=round(statistics.stdev(walls) / len(walls) ** 0.5, 3) if len(walls) > 1 else 0.0,
        stall_s=round(statistics.fmean(stall_s(run) or 0 for run in runs), 3),
        foreign_s=round(max(statistics.fmean(run.usage.cpu_delay_s or 0 for run in runs) - own_wait_s, 0), 3),
        frozen=any(run.usage.frozen_s > 0 for run in runs),
        spoilt=spoilt,
        demand_mib=max((run.usage.demand_mib or 0 for run in good), default=0),
        hot_mib=_largest_hot_mib(runs),
        cpu_s=round(statistics.median(cpu), 3) if cpu else None,
        swap_tier=runs[0].swap_tier,
    )


def _was_killed(run: Run) -> bool:
    return run.ending.for_memory or run.ending is Ending.WALLTIME


def _largest_hot_mib(runs: Sequence[Run]) -> Optional[float]:
    return max((run.usage.hot_mib for run in runs if run.usage.hot_mib is not None), default=None)


def _ran_together(runs: Sequence[Run]) -> bool:
    """Return whether there was a moment at which all the runs were running."""
    return max(run.started for run in runs) < min(run.ended for run in runs)
