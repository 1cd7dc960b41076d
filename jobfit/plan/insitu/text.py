"""A split in words and as a picture in the terminal, and why none fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Optional

from jobcore.units import format_mib, format_seconds
from jobfit.output import views
from jobfit.plan.insitu.fitting import Remedy
from jobfit.plan.insitu.model import Spec, Split, Task, memory_mib
from jobfit.plan.insitu.search import Solution

SPEC_KEYS = {"count": "count", "cores": "cores", "memory_mib": "memory", "transit_mib": "transit_memory"}
_UNITS = (("TiB", 1 << 20), ("GiB", 1 << 10), ("MiB", 1), ("KiB", 1 / 1024))
_WIDEST = 32  # cores that are drawn one by one


def seconds(time_s: float) -> str:
    """With the digits that tell two periods apart."""
    return f"{time_s:.4g}s" if time_s < 1000 else format_seconds(time_s)


def size(mib: float) -> str:
    """Rounded, unlike `format_mib`."""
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
    """One node of each kind, with a letter for each core, or for each few."""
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
