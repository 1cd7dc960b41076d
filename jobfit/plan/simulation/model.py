"""The simulation's traces, servers and schedules, the simulator, and the figures that sum a schedule up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

import numpy as np
from numpy.typing import NDArray

from jobcore.cost import Node
from jobfit.output.views import Json
from jobfit.plan.simulation import engine
from jobfit.plan.simulation.engine import Floats, Ints

# Memory is counted in a unit that makes whole numbers of both a MiB and Hutchison's millionth of a gigabyte.
PER_MIB, PER_KB = 15625, 16
PER_GIB = 1024 * PER_MIB
MEMORY, CPUS, GPUS = range(3)
NO_SIGNATURE = 0  # the kind of every job in a table that does not tell them apart
SCHEDULERS = ("best-fit", "fcfs", "sjf", "easy")
RESOURCES = {"cpus": CPUS, "memory": MEMORY, "gpus": GPUS}
_SHORT_S = 10  # a job counts as at least this long in its stretch, or the shortest would swamp the mean


@dataclass(frozen=True)
class Server:
    """A node, or a quote for one."""

    name: str
    memory: float
    cpus: int
    gpus: int = 0
    speed: float = 1.0  # relative to the machines on which the trace ran
    swap_iops: Optional[int] = None  # 0 for no swap, and None where nobody said
    price: Optional[float] = None
    price_per_hour: Optional[float] = None
    category: str = ""
    currency: str = ""  # of its prices, where that is known


@dataclass(frozen=True)
class Trace:
    """Columns with a value for each job, in the order of submission and then of the file. NaN is unknown."""

    names: Sequence[str]
    submit_s: Floats
    run_s: Floats
    estimate_s: Floats  # never less than run_s
    memory: Floats
    cpus: Floats
    gpus: Floats
    demand: Floats
    hot: Floats
    r_predict: Floats
    r_opt: Floats
    slowdown: Floats  # at R_opt
    swap_iops: Floats  # of the device on which the slowdown was measured
    measured: Sequence[str] = field(default_factory=tuple)
    assumed: Sequence[str] = field(default_factory=tuple)
    kinds: Optional[Ints] = None  # equal for jobs that learn a walltime plan from each other; -1 for one that gets none
    lost_s: Optional[Floats] = None  # under plans, where a row is an attempt: the part of run_s that is not kept

    def __len__(self) -> int:
        return len(self.submit_s)

    @property
    def firsts(self) -> Ints:
        """Return the row of each job's first attempt. Later attempts follow it, and have no `submit_s`."""
        return np.flatnonzero(~np.isnan(self.submit_s))


class Sizing(NamedTuple):
    """What each job reserves on one build of server, and by what factor that lengthens it."""

    memory: Floats
    factor: Floats


def select_sizings(sizings: Sequence[Sizing], jobs: Ints) -> list[Sizing]:
    """Return the sizings of only the jobs at these positions. Servers that shared an entry still do."""
    builds = {id(sizing): sizing for sizing in sizings}
    selected = {key: Sizing(sizing.memory[jobs], sizing.factor[jobs]) for key, sizing in builds.items()}
    return [selected[id(sizing)] for sizing in sizings]


class Schedule(NamedTuple):
    """When and on which node each job of a trace ran."""

    start_s: Floats
    end_s: Floats
    host: Ints  # -1 for a job that fits nowhere

    @classmethod
    def empty(cls, jobs: int) -> Schedule:
        return cls(np.full(jobs, np.nan), np.full(jobs, np.nan), np.full(jobs, -1, np.int64))


def ranks(keys: Floats) -> Ints:
    """Return the position that each key would have after a stable sort."""
    rank = np.empty(len(keys), np.int64)
    rank[np.argsort(keys, kind="stable")] = np.arange(len(keys))
    return rank


class Simulator:
    """Schedules a trace.

    It is prepared once for some kinds of server, and runs on any number of each. Threads may share it.
    """

    def __init__(
        self, trace: Trace, servers: Sequence[Server], scheduler: str, sizings: Optional[Sequence[Sizing]] = None
    ) -> None:
        """Prepare the trace. `sizings` has an entry for each server. Servers that share an entry are one build."""
        self.trace, self.servers, self.scheduler = trace, servers, scheduler
        sizings = sizings or [Sizing(trace.memory, np.ones(len(trace)))] * len(servers)
        builds: Mapping[int, Sizing] = {id(sizing): sizing for sizing in sizings}
        self.build = np.array([list(builds).index(id(sizing)) for sizing in sizings], np.int64)
        self.factor = np.column_stack([sizing.factor for sizing in builds.values()])
        shapes, self.shape = distinct([trace.cpus, trace.gpus, *(sizing.memory for sizing in builds.values())])
        self.need = np.empty((len(shapes), len(builds), 3))
        self.need[..., MEMORY] = shapes[:, 2:]
        self.need[..., CPUS] = shapes[:, :1]
        self.need[..., GPUS] = shapes[:, 1:2]
        self.capacity = np.array([(server.memory, server.cpus, server.gpus) for server in servers], float)
        self._speed = np.array([server.speed for server in servers], float)
        kinds, self._kind = distinct([*self.capacity.T, self.build.astype(float)])
        self._fits = np.array([(self.need[:, int(kind[3])] <= kind[:3]).all(axis=1) for kind in kinds])
        self._rank = ranks(trace.estimate_s) if scheduler == "sjf" else np.arange(len(trace), dtype=np.int64)

    def placeable(self, nodes: Ints) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        """Return whether each job fits at least one of `nodes`, which are positions in `servers`."""
        return np.asarray(self._fits[np.unique(self._kind[nodes])].any(axis=0))[self.shape]

    def run(self, nodes: Optional[Ints] = None) -> Schedule:
        """Schedule the trace on `nodes`: positions in `servers`, which may repeat. The default is one of each."""
        trace, nodes = self.trace, np.arange(len(self.servers)) if nodes is None else nodes
        schedule = Schedule.empty(len(trace))
        shape = np.where(self.placeable(nodes), self.shape, -1)
        cluster = (shape, self.need, self.factor, self.capacity[nodes], self.build[nodes], self._speed[nodes])
        if self.scheduler in ("best-fit", "sjf"):
            loop = engine.compiled(engine.by_score)
            loop(trace.submit_s, trace.run_s, self._rank, *cluster, self.scheduler == "best-fit", *schedule)
        else:
            loop = engine.compiled(engine.in_order)
            loop(trace.submit_s, trace.run_s, trace.estimate_s, *cluster, self.scheduler == "easy", *schedule)
        return schedule


def distinct(columns: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], Ints]:
    """Return the distinct rows, and which of them each row is. `numpy.unique` is several times slower on rows."""
    order = np.lexsort(columns)
    rows = np.column_stack(columns)[order]
    is_new = np.concatenate([[True], (rows[1:] != rows[:-1]).any(axis=1)])
    which = np.empty(len(order), np.int64)
    which[order] = np.cumsum(is_new) - 1
    return rows[is_new], which


def queued_s(simulator: Simulator, schedule: Schedule) -> Floats:
    """Return when each job, or each attempt of a job, came into the queue."""
    submit_s = simulator.trace.submit_s
    return np.where(np.isnan(submit_s), np.roll(schedule.end_s, 1), submit_s)


def _by_job(simulator: Simulator, schedule: Schedule, values: Floats) -> Floats:
    """Return, for each job that ran, the sum of `values` over its attempts."""
    firsts = simulator.trace.firsts
    sums = values if len(firsts) == len(values) else np.add.reduceat(values, firsts)
    return np.asarray(sums[schedule.host[firsts] >= 0])


def waits_s(simulator: Simulator, schedule: Schedule) -> Floats:
    """Return the wait of each job that ran, over all its attempts."""
    return _by_job(simulator, schedule, schedule.start_s - queued_s(simulator, schedule))


def held(simulator: Simulator, schedule: Schedule, nodes: Ints) -> Floats:
    """Return the memory, CPUs and GPUs of each job that ran."""
    ran = schedule.host >= 0
    return np.asarray(simulator.need[simulator.shape[ran], simulator.build[nodes[schedule.host[ran]]]])


def _work_s(simulator: Simulator, schedule: Schedule) -> Floats:
    """Return the logged run time of each job that ran."""
    trace = simulator.trace
    return _by_job(simulator, schedule, trace.run_s if trace.lost_s is None else trace.run_s - trace.lost_s)


def drain_begins_s(simulator: Simulator, schedule: Schedule) -> float:
    """Return the time from which the cluster empties only because the trace has ended. Some job must have run.

    That time is the last submission. Jobs that all come within a typical job's run time are a batch, which drains from
    the first end that no start follows.
    """
    ran = schedule.host >= 0
    submit_s, start_s, end_s = simulator.trace.submit_s[ran], schedule.start_s[ran], schedule.end_s[ran]
    if np.nanmax(submit_s) - np.nanmin(submit_s) > np.median(_work_s(simulator, schedule)):
        return float(np.nanmax(submit_s))
    return float(end_s[end_s > start_s.max()].min(initial=end_s.max()))


def summarise(simulator: Simulator, schedule: Schedule, nodes: Optional[Ints] = None) -> Json:
    """Return the schedule's figures. Waits and stretch are over the jobs that ran, and None if no job ran."""
    trace, nodes = simulator.trace, np.arange(len(simulator.servers)) if nodes is None else nodes
    ran, waits = schedule.host >= 0, waits_s(simulator, schedule)
    lengths_s, some = (schedule.end_s - schedule.start_s)[ran], bool(ran.any())
    first_s, drain_s = (np.nanmin(trace.submit_s[ran]), drain_begins_s(simulator, schedule)) if some else (0.0, 0.0)
    span_s, amounts = float(schedule.end_s[ran].max() - first_s) if some else 0.0, held(simulator, schedule, nodes)
    used = np.clip(drain_s - schedule.start_s[ran], 0, lengths_s) @ amounts
    offered = simulator.capacity[nodes].sum(axis=0) * (drain_s - first_s)
    hosts = simulator.capacity[nodes[schedule.host[ran]]].T
    of_gpus = amounts[:, GPUS] / np.maximum(hosts[GPUS], 1)
    shares = Node(hosts[CPUS], hosts[MEMORY], 1).share(amounts[:, CPUS], amounts[:, MEMORY], of_gpus, np.maximum)
    prices = [simulator.servers[node].price_per_hour for node in nodes.tolist()]
    in_system_s = waits + _by_job(simulator, schedule, schedule.end_s - schedule.start_s)
    stretch = np.maximum(in_system_s / np.maximum(_work_s(simulator, schedule), _SHORT_S), 1)
    lost = np.zeros(len(lengths_s)) if trace.lost_s is None else trace.lost_s[ran] / np.maximum(trace.run_s[ran], 1e-9)
    median_s, p95_s, longest_s = np.quantile(waits, [0.5, 0.95, 1]).tolist() if some else [None] * 3
    return {
        "mean_wait_s": float(waits.mean()) if some else None,
        "completed": len(waits),
        "unplaceable": len(trace.firsts) - len(waits),
        "median_wait_s": median_s,
        "p95_wait_s": p95_s,
        "max_wait_s": longest_s,
        "mean_stretch": float(stretch.mean()) if some else None,
        "makespan_s": span_s,
        "utilisation": {name: float(used[r] / offered[r]) if offered[r] else None for name, r in RESOURCES.items()},
        "utilisation_span_s": float(drain_s - first_s),
        "reserved_gib_hours": float(lengths_s @ amounts[:, MEMORY] / PER_GIB / 3600),
        "job_node_hours": float(lengths_s @ shares / 3600),
        "lost_node_hours": float((lost * lengths_s) @ shares / 3600),
        "node_hours": len(nodes) * span_s / 3600,
        "cost": None if None in prices else sum(filter(None, prices)) * span_s / 3600,
        "currency": None if None in prices else simulator.servers[nodes[0]].currency,
    }


def unplaceable(simulator: Simulator, schedule: Schedule, most: int) -> list[Json]:
    """Describe the first `most` jobs that fit no node."""
    trace, firsts = simulator.trace, simulator.trace.firsts
    jobs = firsts[schedule.host[firsts] < 0][:most].tolist()
    least = simulator.need[simulator.shape[jobs], :, MEMORY].min(axis=1) / PER_GIB
    return [
        {"job": trace.names[job], "cpus": int(trace.cpus[job]), "memory_gib": gib, "gpus": int(trace.gpus[job])}
        for job, gib in zip(jobs, least.tolist())
    ]
