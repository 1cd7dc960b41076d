"""Writes simulated schedules as JSON, text and CSV, and draws them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Optional

import numpy as np

from jobcore.units import format_seconds
from jobfit.output import views
from jobfit.output.files import write_plot
from jobfit.output.views import Json, money
from jobfit.plan.simulation import model, under_policy
from jobfit.plan.simulation.engine import Floats
from jobfit.plan.simulation.model import CPUS, MEMORY, Schedule, Simulator, Trace

_POINTS = 1500
_LISTED, _SHOWN = 1000, 5
_EARLIEST_DATE = 10**8  # a smaller time counts from the start of some log
PLANNED = "planned"
TITLES = {
    "asked": "as asked",
    "predicted": "at R_predict",
    "optimal": "at R_opt",
    "policy": "under the policy",
    PLANNED: "under plans",
}


def summary_of(simulator: Simulator, schedule: Schedule) -> Json:
    return {
        **model.summarise(simulator, schedule),
        "unplaceable_jobs": model.unplaceable(simulator, schedule, _LISTED),
    }


def losses(run: under_policy.Result) -> Json:
    """Return what the policy cost the jobs."""
    lost = run.losses
    return {
        "lost_to_full_node": len(run.lost),
        "lost_jobs": run.lost[:_LISTED],
        "rejected": run.rejected,
        "held": lost.held,
        "held_s": lost.held_s,
        "longest_hold_s": lost.longest_hold_s,
        "shared_s": lost.shared_s,
        "credited_s": lost.credited_s,
        "extra_time_pct": 100 * (lost.held_s + lost.shared_s) / lost.work_s if lost.work_s else 0.0,
    }


def table(summaries: Mapping[str, Json]) -> str:
    def column(summary: Json) -> dict[str, str]:
        shares = {"CPU": "cpus", "memory": "memory", "GPU": "gpus"}
        return {
            "completed": f"{summary['completed']:,}",
            "fit nowhere": f"{summary['unplaceable']:,}",
            "  as the policy rejects them": _number(summary.get("rejected"), ","),
            "lost to a full node": _number(summary.get("lost_to_full_node"), ","),
            "jobs held on a node": _number(summary.get("held"), ","),
            "longest hold": duration(summary.get("longest_hold_s")),
            "time held, in all": duration(summary.get("held_s")),
            "time lost to sharing CPUs": duration(summary.get("shared_s")),
            "run time added, %": _number(summary.get("extra_time_pct"), ",.2f"),
            "time credited": duration(summary.get("credited_s")),
            "jobs with a plan": _number(summary.get("planned"), ","),
            "jobs requeued": _number(summary.get("requeued"), ","),
            "requeues": _number(summary.get("requeues"), ","),
            "mean wait": duration(summary["mean_wait_s"]),
            "median wait": duration(summary["median_wait_s"]),
            "95% wait at most": duration(summary["p95_wait_s"]),
            "longest wait": duration(summary["max_wait_s"]),
            "mean stretch": _number(summary["mean_stretch"], ",.2f"),
            "all done after": duration(summary["makespan_s"]),
            **{f"{name} utilisation": _number(summary["utilisation"][key], ".1%") for name, key in shares.items()},
            "utilisation is over the first": duration(summary["utilisation_span_s"] or None),
            "GiB-hours reserved": _number(summary["reserved_gib_hours"], ",.1f"),
            "node-hours of the jobs": _number(summary["job_node_hours"], ",.1f"),
            "of those, lost work": _number(summary["lost_node_hours"] if "planned" in summary else None, ",.1f"),
            "node-hours until all done": _number(summary["node_hours"], ",.1f"),
            "cost until all done": "-" if summary["cost"] is None else money(summary["cost"], summary["currency"]),
        }

    columns = list(map(column, summaries.values()))
    lines = [(label, *(each[label] for each in columns)) for label in columns[0]]
    return views.table([row for row in lines if set(row[1:]) != {"-"}], ("", *map(TITLES.__getitem__, summaries)))


def duration(seconds: Optional[float]) -> str:
    return "-" if seconds is None else format_seconds(round(seconds, 1 if seconds < 60 else None))


def _number(value: Optional[float], form: str) -> str:
    return "-" if value is None else format(value, form)


def misfits(summary: Json) -> list[str]:
    """Return the lines that name the jobs which fit no node."""
    jobs = [
        f"  {job['job'][:60]}: {views.counted(job['cpus'], 'CPU')}, {job['memory_gib']:g} GiB, "
        + views.counted(job["gpus"], "GPU")
        for job in summary["unplaceable_jobs"][:_SHOWN]
    ]
    if summary["unplaceable"] > _SHOWN:
        jobs.append(f"  and {summary['unplaceable'] - _SHOWN} more, which --csv lists")
    return ["These fit no node, and are in no average:", *jobs, ""] if jobs else []


def rows(simulator: Simulator, schedule: Schedule) -> Iterator[tuple[object, ...]]:
    """Yield a CSV header, and each job's times and node."""
    trace = simulator.trace
    dated = trace.submit_s[0] >= _EARLIEST_DATE
    date_titles = ("submit_time", "start_time", "end_time") if dated else ()
    yield "job", "submit", "start", "end", "node", *date_titles
    columns = (model.queued_s(simulator, schedule), *schedule)
    for name, *times_s, host in zip(trace.names, *(column.tolist() for column in columns)):
        shown = [int(time) if time % 1 == 0 else time for time in times_s[: 3 if host >= 0 else 1]]
        blanks = [""] * (3 - len(shown))
        dates = [*map(views.when, shown), *blanks] if dated else []
        node = simulator.servers[host].name if host >= 0 else ""
        yield name, *shown, *blanks, node, *dates


def basis_lines(trace: Trace) -> list[str]:
    """Return the lines that tell the user what was measured and what was assumed."""
    notes = (("Measured", trace.measured), ("Assumed", trace.assumed))
    return [f"{kind}: {note}." for kind, each in notes for note in each]


def time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and the length in seconds of a unit that suits an axis of this span."""
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next(((name, size) for name, size in units if seconds >= 3 * size), ("seconds", 1))


def _level(times_s: Floats, from_s: Floats, to_s: Floats, amounts: Floats) -> Floats:
    """Return, for each of `times_s`, the sum of the amounts that are held then."""
    rises, falls = (np.bincount(np.searchsorted(times_s, each), amounts, len(times_s) + 1) for each in (from_s, to_s))
    return np.asarray(np.cumsum(rises - falls)[:-1], float)


def plot(results: Mapping[str, tuple[Simulator, Schedule]], title: str, path: Path) -> None:
    """Draw the queue and the load over time, and how the waits are spread."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    (queue, spread), (cpus, memory) = figure.subplots(2, 2)
    first_s = min(simulator.trace.submit_s[0] for simulator, _ in results.values())
    last_s = max(np.nanmax(schedule.end_s, initial=first_s + 1) for _, schedule in results.values())
    times_s, (unit, unit_s) = np.linspace(first_s, last_s, _POINTS), time_unit(last_s - first_s)
    longest_s = max(model.waits_s(*result).max(initial=10) for result in results.values())
    waited_s = np.concatenate([[0], np.geomspace(0.1, 1.2 * longest_s, _POINTS)])
    clock = (times_s - first_s) / unit_s
    for name, (simulator, schedule) in results.items():
        ran, waits_s = schedule.host >= 0, model.waits_s(simulator, schedule)
        start_s, end_s = schedule.start_s[ran], schedule.end_s[ran]
        queue.plot(
            clock,
            _level(times_s, model.queued_s(simulator, schedule)[ran], start_s, np.ones(len(start_s))),
            label=name,
        )
        held = model.held(simulator, schedule, np.arange(len(simulator.servers)))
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
    drains_s = [model.drain_begins_s(*result) for result in results.values() if (result[1].host >= 0).any()]
    if drains_s and max(drains_s) < last_s:
        for axes in (queue, cpus, memory):
            label = "the drain, which is not in the utilisation"
            axes.axvspan((max(drains_s) - first_s) / unit_s, clock[-1], color="0.92", zorder=0, label=label)
    figure.legend(*queue.get_legend_handles_labels(), loc="outside lower center", ncols=len(results) + 1)
    figure.suptitle(title)
    write_plot(path, figure, dpi=110)
