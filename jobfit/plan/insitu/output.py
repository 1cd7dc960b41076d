"""Writes a split as text, as JSON, as a plot and as the nodes to ask a scheduler for, and says why no split fits."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from esub.scheduler.client import NodeGroup, Program, WholeNodes
from jobcore.units import ceil_div, format_mib, format_seconds
from jobfit.output import views
from jobfit.output.files import write_plot
from jobfit.output.views import Json
from jobfit.plan.insitu.model import Spec, Split, Task, memory_mib
from jobfit.plan.insitu.search import Remedy, Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SPEC_KEYS = {"count": "count", "cores": "cores", "memory_mib": "memory", "transit_mib": "transit_memory"}
_UNITS = (("TiB", 1 << 20), ("GiB", 1 << 10), ("MiB", 1), ("KiB", 1 / 1024))
_WIDEST = 32  # cores that are drawn one by one
_SIMULATION, _IN_SITU, _IN_TRANSIT = "tab:blue", "tab:orange", "tab:green"
_MOST_LINES, _ITERATIONS = 64, 3


def seconds(time_s: float) -> str:
    """Format a time with enough digits to tell two periods apart."""
    return f"{time_s:.4g}s" if time_s < 1000 else format_seconds(time_s)


def size(mib: float) -> str:
    """Format a size, rounded to one decimal in the largest unit that it reaches."""
    unit, step = next(((unit, step) for unit, step in _UNITS if mib >= step), _UNITS[-1])
    return f"{round(mib / step, 1):,.12g} {unit}"


def describe(spec: Spec, solution: Solution, baselines: dict[str, Optional[Split]]) -> Iterator[str]:
    split = solution.split
    yield f"An iteration every {seconds(split.period_s)}. {_standing(solution)}"
    others = (f"{name}: {seconds(each.period_s) if each else 'does not fit'}." for name, each in baselines.items())
    yield " ".join(others)
    if spec.iterations:
        makespan = seconds(split.makespan_s(spec.iterations))
        yield f"The time for {views.counted(spec.iterations, 'iteration')} is {makespan}."
    yield f"\n{_picture(spec, split)}\n\n{_parts(spec, split)}"
    if measured := [task for task in (spec.simulation, *spec.analyses) if task.measured]:
        yield ""
        yield from (f"{task.name}: {task.measured}. It needs {_needs(task)}." for task in measured)


def _standing(solution: Solution) -> str:
    if solution.is_exact:
        return "No split is faster."
    gain = 1 - solution.bound_s / solution.split.period_s
    return f"The search was cut short: another split could take up to {gain * 100:.2g}% less."


def _needs(task: Task) -> str:
    reads = f", and reads {size(task.input_bytes / (1 << 20))}" if task.input_bytes else ""
    return f"{seconds(task.work_s)} of CPU and {size(task.memory_mib)}{reads}"


def _picture(spec: Spec, split: Split) -> str:
    """Return a picture of one node of each kind, with a letter for each core or for each few cores."""
    cores, width = spec.nodes.cores, min(spec.nodes.cores, _WIDEST)
    helpers = min(max(round(width * split.helper_cores / cores), 1), width - 1) if split.helper_cores else 0
    kinds = (
        (split.simulation_nodes, "S" * (width - helpers) + "h" * helpers, [spec.simulation, *split.in_situ]),
        (split.transit_nodes, "T" * width, list(split.in_transit)),
    )
    return views.table(
        (views.counted(count, "node"), f"[{' '.join(letters)}]", f"{size(memory_mib(tasks) / count)} of {size(mib)}")
        for (count, letters, tasks), mib in zip(kinds, (spec.nodes.memory_mib, spec.nodes.transit_mib))
        if count
    )


def _parts(spec: Spec, split: Split) -> str:
    def names(tasks: Sequence[Task]) -> str:
        return ", ".join(task.name for task in tasks)

    cores, nodes = spec.nodes.cores, split.simulation_nodes
    paused = f"{names(split.in_situ)}, while it pauses" if spec.pauses and split.in_situ else ""
    parts = (
        ("S  simulation", nodes, cores - split.helper_cores, split.simulation_s, paused),
        ("h  in situ", nodes, split.helper_cores, split.in_situ_s, names(split.in_situ)),
        ("T  in transit", split.transit_nodes, cores, split.in_transit_s, names(split.in_transit)),
    )
    rows = [(title, f"{count} x {each}", seconds(time_s), what) for title, count, each, time_s, what in parts if time_s]
    return views.table(rows, ("", "nodes x cores", "iteration", "analyses"))


def remedies_json(remedies: Sequence[Remedy]) -> Json:
    """Return the JSON for a spec that no split fits."""
    keys = {field: f"{key}_mib" if field.endswith("_mib") else key for field, key in SPEC_KEYS.items()}
    no_split = dict.fromkeys(("period_s", "in_transit", "transit_nodes", "helper_cores"))
    return {**no_split, "fits_with": {keys[each.field]: each.value for each in remedies}}


def why_nothing_fits(spec: Spec, remedies: Sequence[Remedy]) -> str:
    nodes, own_mib = spec.nodes, spec.simulation.memory_mib
    room = f"{format_mib(nodes.count * nodes.memory_mib)} on {views.counted(nodes.count, 'node')}"
    if own_mib > nodes.count * nodes.memory_mib:
        cause = f"the simulation alone needs {format_mib(own_mib)} of memory, and there is {room}"
    elif any(remedy.field == "cores" for remedy in remedies):
        cause = "a node of one core has no helper core, and there are too few nodes to run every analysis in transit"
    else:
        cause = (
            f"the simulation and its analyses need {format_mib(own_mib + memory_mib(spec.analyses))} of memory, there "
            f"is {room}, and transit nodes of {format_mib(nodes.transit_mib)} do not make up for that"
        )
    values = (
        f"{SPEC_KEYS[each.field]}: {format_mib(each.value) if each.field.endswith('_mib') else each.value}"
        for each in remedies
    )
    return f"no split fits: {cause}. Under `nodes`, the least that fits is {', or '.join(values)}"


def node_groups(spec: Spec, split: Split) -> list[NodeGroup]:
    """Return the simulation's nodes, and then any in transit. Programs get memory by their share of the need."""
    cores, node_mib, transit_mib = spec.nodes.cores, spec.nodes.memory_mib, spec.nodes.transit_mib
    needed_mib = memory_mib([spec.simulation, *split.in_situ])
    programs = [Program("./simulation", cores, node_mib)]
    if split.helper_cores:
        helpers_mib = max(node_mib * memory_mib(split.in_situ) // needed_mib, 1)
        programs = [
            Program("./simulation", cores - split.helper_cores, node_mib - helpers_mib),
            Program("./in-situ", split.helper_cores, helpers_mib),
        ]
    count = split.simulation_nodes
    groups = [NodeGroup(count, cores, node_mib, ceil_div(needed_mib, count), tuple(programs))]
    if count := split.transit_nodes:
        each_mib = ceil_div(memory_mib(split.in_transit), count)
        groups.append(NodeGroup(count, cores, transit_mib, each_mib, (Program("./in-transit", cores, transit_mib),)))
    return groups


def as_json(
    spec: Spec, solution: Solution, baselines: dict[str, Optional[Split]], requests: dict[str, WholeNodes]
) -> Json:
    split = solution.split
    return {
        "period_s": split.period_s,
        **vars(split),
        "in_situ": [task.name for task in split.in_situ],
        "in_transit": [task.name for task in split.in_transit],
        "exact": solution.is_exact,
        "bound_s": solution.bound_s,
        "makespan_s": split.makespan_s(spec.iterations) if spec.iterations else None,
        **{f"{name.lower().replace(' ', '_')}_s": each.period_s if each else None for name, each in baselines.items()},
        "simulation": vars(spec.simulation),
        "analyses": [vars(task) for task in spec.analyses],
        "requests": {name: vars(request) for name, request in requests.items()},
    }


def plot(spec: Spec, split: Split, path: Path) -> None:
    """Draw the cores of each node, a node's memory, and the first iterations."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplot_mosaic("CM;CT", width_ratios=(1, 1.1))
    _cores(axes["C"], spec, split)
    _memory(axes["M"], spec, split)
    _timeline(axes["T"], split)
    patches = [Patch(color=_SIMULATION, label="simulation")]
    for side, tasks, colour in (("in situ", split.in_situ, _IN_SITU), ("in transit", split.in_transit, _IN_TRANSIT)):
        if tasks:
            names = textwrap.fill(f"{side}: {', '.join(task.name for task in tasks)}", 110, max_lines=3)
            patches.append(Patch(color=colour, label=names.replace("$", r"\$")))  # or it would be read as a formula
    figure.legend(handles=patches, loc="outside lower left", frameon=False)
    figure.suptitle(f"An iteration every {seconds(split.period_s)}")
    write_plot(path, figure)


def _cores(axes: Axes, spec: Spec, split: Split) -> None:
    count, cores, own_nodes = spec.nodes.count, spec.nodes.cores, split.simulation_nodes
    own_cores = cores - split.helper_cores
    axes.broken_barh([(0, own_cores)], (0, own_nodes), color=_SIMULATION)
    axes.broken_barh([(own_cores, split.helper_cores)], (0, own_nodes), color=_IN_SITU, linewidth=0)
    axes.broken_barh([(0, cores)], (own_nodes, split.transit_nodes), color=_IN_TRANSIT, linewidth=0)
    if cores <= _MOST_LINES:
        axes.vlines(range(1, cores), 0, count, color="white", linewidth=0.7)
    if count <= _MOST_LINES:
        axes.hlines(range(1, count), 0, cores, color="white", linewidth=min(24 / count, 4))
    helpers = views.counted(split.helper_cores, "helper core")
    axes.set(
        title=f"{helpers}, {views.counted(split.transit_nodes, 'transit node')}",
        xlabel="cores of a node",
        xlim=(0, cores),
        xticks=sorted({0, own_cores}),
        ylabel="nodes",
        ylim=(count, 0),
        yticks=sorted({0, own_nodes}),
    )


def _memory(axes: Axes, spec: Spec, split: Split) -> None:
    nodes = spec.nodes
    room_mib = split.simulation_nodes * nodes.memory_mib
    own = 100 * spec.simulation.memory_mib / room_mib
    row = f"simulation\n{size(nodes.memory_mib)}"
    axes.barh(row, own, color=_SIMULATION)
    axes.barh(row, 100 * memory_mib(split.in_situ) / room_mib, left=own, color=_IN_SITU)
    if split.transit_nodes:
        used = 100 * memory_mib(split.in_transit) / (split.transit_nodes * nodes.transit_mib)
        axes.barh(f"in transit\n{size(nodes.transit_mib)}", used, color=_IN_TRANSIT)
    axes.set(title="Memory of a node", xlabel="% used", xlim=(0, 100), ylim=(1.6, -0.6))


def _timeline(axes: Axes, split: Split) -> None:
    """Draw the first iterations. The analyses of each iteration run during the next."""
    parts = (
        ("simulation", 0.0, split.simulation_s, _SIMULATION),
        ("in situ", split.simulation_s, split.in_situ_s, _IN_SITU),
        ("in transit", split.simulation_s, split.in_transit_s, _IN_TRANSIT),
    )
    for row, first_s, time_s, colour in parts:
        if time_s:
            starts_s = [first_s + number * split.period_s for number in range(_ITERATIONS)]
            axes.barh([row] * _ITERATIONS, time_s, left=starts_s, color=colour, edgecolor="white")
    axes.set(title=f"The first {_ITERATIONS} iterations", xlabel="seconds")
    axes.invert_yaxis()
