"""Made-up specs for `insitu`, and the model of jobfit/plan/insitu/model.py by exhaustive search."""

import itertools
import math
import random
from dataclasses import replace

from jobfit.plan.insitu.model import Nodes, Spec, Task, halves, periods_s

GIB, NODE_MIB = 1 << 30, 256 * 1024
KINDS = (
    "unrelated",
    "wide",
    "proportional",
    "opposed",
    "alike",
    "whole numbers",
    "few cores",
    "nearly full",
    "full",
    "full, in whole GiB",
)


def made_up_spec(kind, seed, analyses, count):
    """All kinds but the first two are meant to be hard."""
    draw = random.Random(f"{kind} {seed}")
    shares = [[draw.uniform(0.05, 1) for _ in range(3)] for _ in range(analyses)]
    if kind == "wide":  # over four powers of ten
        shares = [[10 ** draw.uniform(-4, 0) for _ in range(3)] for _ in shares]
    elif kind == "proportional":  # a subset sum
        shares = [[work] * 3 for work, _, _ in shares]
    elif kind == "opposed":  # what saves most memory costs most time, as in a strongly correlated knapsack
        shares = [[work, (work + data) / 2 + 0.1, data] for work, _, data in shares]
    elif kind == "whole numbers":  # a subset sum with many ties
        shares = [[math.ceil(10 * work)] * 3 for work, _, _ in shares]
    elif kind == "alike":
        shares = [[1 + share / 100 for share in each] for each in shares]
    work, memory, data = ([share / sum(column) for share in column] for column in zip(*shares))
    node_mib, grain_mib = (NODE_MIB + 1, 1024) if kind == "full, in whole GiB" else (NODE_MIB, 1)
    if "full" in kind:  # equal nodes of two cores, so that transit wins only because cores come whole
        cores, transit_mib, work_s, transfer_s, filled = 2, node_mib, draw.uniform(1.5, 4), 0.01, 0.7
    else:  # the analyses do not all fit in situ, and moving them costs time
        cores, transit_mib = 4 if kind == "few cores" else draw.choice([16, 64, 128]), node_mib * draw.choice([4, 8])
        work_s, transfer_s, filled = draw.uniform(0.1, 0.4), draw.uniform(0.1, 0.4), draw.uniform(0.8, 1.1)
    sizes_mib = [math.ceil(share * filled * count * node_mib / grain_mib) * grain_mib for share in memory]
    spare_mib = node_mib // 10 if kind == "nearly full" else 0
    own_mib = count * node_mib - sum(sizes_mib) - spare_mib if "full" in kind else count * node_mib * 3 // 10
    tasks = (
        Task(f"a{n}", work[n] * work_s * count * cores, sizes_mib[n], data[n] * transfer_s * count * 10 * GIB)
        for n in range(analyses)
    )
    nodes = Nodes(count, cores, node_mib, transit_mib, 10 * GIB)
    return Spec(nodes, Task("simulation", count * cores, own_mib), tuple(tasks))


def period_s(spec, in_transit, transit_nodes, helpers):
    """Infinite for a plan that the model does not allow."""
    nodes, in_situ = spec.nodes, [task for task in spec.analyses if task not in in_transit]
    own_nodes, situ_work_s = nodes.count - transit_nodes, sum(task.work_s for task in in_situ)
    if (
        bool(transit_nodes) != bool(in_transit)
        or bool(helpers) != bool(in_situ and not spec.pauses)
        or sum(task.memory_mib for task in [spec.simulation, *in_situ]) > own_nodes * nodes.memory_mib
        or sum(task.memory_mib for task in in_transit) > transit_nodes * nodes.transit_mib
    ):
        return math.inf
    return max(
        (spec.simulation.work_s + situ_work_s * spec.pauses) / (own_nodes * (nodes.cores - helpers)),
        situ_work_s / (own_nodes * helpers) if helpers else 0,
        sum((task.work_s / nodes.cores + task.input_bytes / nodes.bytes_per_s) / transit_nodes for task in in_transit),
    )


def best_period_s(spec):
    """Of every set of analyses, number of nodes and number of helper cores."""
    sets = (each for size in range(len(spec.analyses) + 1) for each in itertools.combinations(spec.analyses, size))
    plans = itertools.product(sets, range(spec.nodes.count), range(spec.nodes.cores))
    return min(period_s(spec, *plan) for plan in plans)


def fits(spec):
    """The helper cores matter only in that there is one."""
    return best_period_s(replace(spec, nodes=replace(spec.nodes, cores=min(spec.nodes.cores, 2)))) < math.inf


def best_of_every_set_s(spec):
    """For specs too large for `best_period_s`. It trusts the best numbers of nodes and cores that the model gives."""
    first, second = halves(spec)
    return min(periods_s(spec, second.loads + loads[:, None]).min() for loads in first.loads.T)
