"""Draws schedules: the queue and the load over time, and how the waits are spread."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jobfit.output.files import write_plot
from jobfit.plan.simulation import figures
from jobfit.plan.simulation.engine import Floats
from jobfit.plan.simulation.model import CPUS, MEMORY, Schedule, Simulator

_POINTS = 1500


def time_unit(seconds: float) -> tuple[str, int]:
    """The name and the length in seconds of a unit that suits an axis of this span."""
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next(((name, size) for name, size in units if seconds >= 3 * size), ("seconds", 1))


def _level(times_s: Floats, from_s: Floats, to_s: Floats, amounts: Floats) -> Floats:
    """The sum, at each time, of the amounts that are held then."""
    rises, falls = (np.bincount(np.searchsorted(times_s, each), amounts, len(times_s) + 1) for each in (from_s, to_s))
    return np.asarray(np.cumsum(rises - falls)[:-1], float)


def plot(results: Mapping[str, tuple[Simulator, Schedule]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    (queue, spread), (cpus, memory) = figure.subplots(2, 2)
    first_s = min(simulator.trace.submit_s[0] for simulator, _ in results.values())
    last_s = max(np.nanmax(schedule.end_s, initial=first_s + 1) for _, schedule in results.values())
    times_s, (unit, unit_s) = np.linspace(first_s, last_s, _POINTS), time_unit(last_s - first_s)
    longest_s = max(figures.waits_s(*result).max(initial=10) for result in results.values())
    waited_s = np.concatenate([[0], np.geomspace(0.1, 1.2 * longest_s, _POINTS)])
    clock = (times_s - first_s) / unit_s
    for name, (simulator, schedule) in results.items():
        ran, waits_s = schedule.host >= 0, figures.waits_s(simulator, schedule)
        start_s, end_s = schedule.start_s[ran], schedule.end_s[ran]
        queue.plot(
            clock,
            _level(times_s, figures.queued_s(simulator, schedule)[ran], start_s, np.ones(len(start_s))),
            label=name,
        )
        held = figures.held(simulator, schedule, np.arange(len(simulator.servers)))
        for axes, resource in ((cpus, CPUS), (memory, MEMORY)):
            axes.plot(
                clock, 100 * _level(times_s, start_s, end_s, held[:, resource]) / simulator.capacity[:, resource].sum()
            )
        spread.step(
            waited_s, 100 * np.searchsorted(np.sort(waits_s), waited_s, "right") / max(len(waits_s), 1), where="post"
        )
    queue.set(xlabel=unit, ylabel="jobs waiting")
    cpus.set(xlabel=unit, ylabel="CPUs reserved, %", ylim=(0, 103))
    memory.set(xlabel=unit, ylabel="memory reserved, %", ylim=(0, 103))
    spread.set_xscale("symlog", linthresh=10)
    spread.set(xlabel="wait in seconds", ylabel="jobs that waited no longer, %", xlim=(0, None), ylim=(0, 103))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    drains_s = [figures.drain_begins_s(*result) for result in results.values() if (result[1].host >= 0).any()]
    if drains_s and max(drains_s) < last_s:
        for axes in (queue, cpus, memory):
            label = "the drain, which is not in the utilisation"
            axes.axvspan((max(drains_s) - first_s) / unit_s, clock[-1], color="0.92", zorder=0, label=label)
    figure.legend(*queue.get_legend_handles_labels(), loc="outside lower center", ncols=len(results) + 1)
    figure.suptitle(title)
    write_plot(path, figure, dpi=110)
