"""The model: what a choice of analyses to run in transit costs, with the best numbers of nodes and helper cores.

N nodes have c cores and memory m, or m' in transit, and receive at bandwidth b. The simulation has work W0 and memory
P0. W, P and V are the sums of the work, memory and input of the analyses on one side. With t transit nodes, s = N - t
simulation nodes and h helper cores on each of those, one iteration takes:

    the simulation   W0 / (s (c - h))          if P0 + P <= s m, with the P of the analyses in situ
    in situ          W / (s h)
    in transit       W / (t c) + V / (t b)     if P <= t m'

The period is the longest of the three. A simulation that pauses has no helper cores, and takes (W0 + W) / (s c).
k iterations take the simulation's time, k - 1 periods, and the longer of the other two times. So the split with the
shortest period is within a k-th of the least time for k iterations.

Every program is taken as perfectly parallel, with its memory spread evenly, and sending costs the simulation nothing.
With equal nodes, whatever fits split also fits all in situ, and transit wins only because cores come whole.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Optional

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The rows of an array of loads: all that the model needs to know of a choice. Each is a sum over analyses.
SITU_WORK, SITU_MIB, TRANSIT_NODE_S, TRANSIT_MIB = range(4)


@dataclass(frozen=True)
class Nodes:
    """The job's `count` nodes. A node that runs only analyses has `transit_mib`, and the rest have `memory_mib`."""

    count: int
    cores: int
    memory_mib: int
    transit_mib: int
    bytes_per_s: float


@dataclass(frozen=True)
class Task:
    """The simulation or an analysis, for one iteration. `work_s` is in core-seconds."""

    name: str
    work_s: float
    memory_mib: int
    input_bytes: float = 0
    measured: Optional[str] = None  # which of its figures come from which runs, for people


@dataclass(frozen=True)
class Spec:
    nodes: Nodes
    simulation: Task
    analyses: tuple[Task, ...]
    pauses: bool = False  # the simulation stops for the analyses in situ, which then use all of its cores
    iterations: Optional[int] = None

    @property
    def allows_in_situ(self) -> bool:
        """Return whether analyses can run in situ, which takes a pause or a core to spare."""
        return self.pauses or self.nodes.cores > 1


@dataclass(frozen=True)
class Split:
    """A division of nodes and cores. The times are for one iteration."""

    in_situ: tuple[Task, ...]
    in_transit: tuple[Task, ...]
    simulation_nodes: int
    transit_nodes: int
    helper_cores: int
    simulation_s: float  # with its pause, if it makes one
    in_situ_s: float  # on the helper cores
    in_transit_s: float

    @property
    def period_s(self) -> float:
        return max(self.simulation_s, self.in_situ_s, self.in_transit_s)

    def makespan_s(self, iterations: int) -> float:
        return self.simulation_s + (iterations - 1) * self.period_s + max(self.in_situ_s, self.in_transit_s)


def memory_mib(tasks: Collection[Task]) -> int:
    return sum(task.memory_mib for task in tasks)


def loads_of(spec: Spec, task: Task, in_transit: bool) -> Floats:
    """Return what one analysis adds to the loads."""
    node_s = task.work_s / spec.nodes.cores + task.input_bytes / spec.nodes.bytes_per_s
    return np.array((0, 0, node_s, task.memory_mib) if in_transit else (task.work_s, task.memory_mib, 0, 0), float)


def periods_s(spec: Spec, loads: Floats) -> Floats:
    """Return the shortest period for each column of loads, and infinity where the loads do not fit.

    The period never falls when a load rises, so the least loads of a group of choices give a bound for all of them.
    """
    return _best_nodes(spec, loads)[0]


def split_of(spec: Spec, moved: Collection[int]) -> Optional[Split]:
    """Return the best split with the analyses of these numbers in transit, or None if it does not fit."""
    loads = sum((loads_of(spec, task, n in moved) for n, task in enumerate(spec.analyses)), np.zeros(4))[:, None]
    period_s, transit_nodes = (float(each[0]) for each in _best_nodes(spec, loads))
    if period_s == np.inf:
        return None
    own_nodes, helpers = spec.nodes.count - int(transit_nodes), int(_best_helpers(spec, loads[SITU_WORK])[1][0])
    situ_work_s = float(loads[SITU_WORK, 0])
    own_work_s = spec.simulation.work_s + (situ_work_s if spec.pauses else 0)
    return Split(
        in_situ=tuple(task for n, task in enumerate(spec.analyses) if n not in moved),
        in_transit=tuple(task for n, task in enumerate(spec.analyses) if n in moved),
        simulation_nodes=own_nodes,
        transit_nodes=int(transit_nodes),
        helper_cores=helpers,
        simulation_s=own_work_s / (own_nodes * (spec.nodes.cores - helpers)),
        in_situ_s=situ_work_s / (own_nodes * helpers) if helpers else 0.0,
        in_transit_s=float(loads[TRANSIT_NODE_S, 0]) / max(transit_nodes, 1),
    )


def _best_helpers(spec: Spec, situ_work_s: Floats) -> tuple[Floats, Floats]:
    """Return the node-seconds of the simulation with its analyses in situ, and the best number of helper cores."""
    work_s, cores = spec.simulation.work_s, spec.nodes.cores
    if spec.pauses:
        return (work_s + situ_work_s) / cores, np.zeros_like(situ_work_s)
    if not spec.allows_in_situ:
        return np.where(situ_work_s > 0, np.inf, work_s), np.zeros_like(situ_work_s)
    least = (situ_work_s > 0).astype(float)
    return _best_share(cores, work_s, situ_work_s, least, least * (cores - 1))


def _best_nodes(spec: Spec, loads: Floats) -> tuple[Floats, Floats]:
    """Return the shortest period, and the number of transit nodes that gives it."""
    nodes = spec.nodes
    least = np.ceil(loads[TRANSIT_MIB] / nodes.transit_mib)
    most = nodes.count - np.ceil((spec.simulation.memory_mib + loads[SITU_MIB]) / nodes.memory_mib)
    own_node_s = _best_helpers(spec, loads[SITU_WORK])[0]
    period_s, transit_nodes = _best_share(nodes.count, own_node_s, loads[TRANSIT_NODE_S], least, most)
    return np.where(least <= most, period_s, np.inf), transit_nodes


def _best_share(units: int, own: float | Floats, other: Floats, least: Floats, most: Floats) -> tuple[Floats, Floats]:
    """Divide units between two kinds of work so that both end soonest. Return when, and the units for `other`.

    `other` gets from `least` to `most`. One time falls with that number and the other rises, so the best whole number
    lies next to where they meet.
    """
    meeting = np.floor(units * other / (own + other))
    fewer, more = (np.minimum(np.maximum(count, least), most) for count in (meeting, meeting + 1))
    with_fewer, with_more = (np.maximum(own / (units - count), other / np.maximum(count, 1)) for count in (fewer, more))
    return np.minimum(with_fewer, with_more), np.where(with_fewer <= with_more, fewer, more)


@dataclass(frozen=True)
class Half:
    """Every choice of what to run in transit, for half of the analyses.

    Choice k has the loads in column k, and sends `numbers[n]` in transit if its bit n is set.
    """

    numbers: Sequence[int]
    loads: Floats

    def moved(self, choice: int) -> frozenset[int]:
        return frozenset(number for bit, number in enumerate(self.numbers) if choice >> bit & 1)


def halves(spec: Spec) -> tuple[Half, Half]:
    """Divide the analyses, the large ones evenly, so that twice 2^15 choices stand for the 2^30 of 30 analyses."""
    by_work = sorted(range(len(spec.analyses)), key=lambda number: spec.analyses[number].work_s)
    return _half(spec, by_work[::2]), _half(spec, by_work[1::2])


def _half(spec: Spec, numbers: Sequence[int]) -> Half:
    loads = np.zeros((4, 1))
    for number in numbers:
        loads = np.hstack([loads + loads_of(spec, spec.analyses[number], moved)[:, None] for moved in (False, True)])
    return Half(numbers, loads)
