"""Draws a split: the cores of each node, a node's memory, and the first iterations."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from jobfit.output.files import write_plot
from jobfit.output.views import counted
from jobfit.plan.insitu.model import Spec, Split, memory_mib
from jobfit.plan.insitu.text import seconds, size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIMULATION, _IN_SITU, _IN_TRANSIT = "tab:blue", "tab:orange", "tab:green"
_MOST_LINES, _ITERATIONS = 64, 3


def plot(spec: Spec, split: Split, path: Path) -> None:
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
    axes.set(
        title=f"{counted(split.helper_cores, 'helper core')}, {counted(split.transit_nodes, 'transit node')}",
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
    """The analyses of one iteration run during the next."""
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
