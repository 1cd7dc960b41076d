"""`jobfit simulate`: schedules a trace of jobs on a list of nodes, and reports waits and utilisation."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Optional

from jobcache.units import format_seconds
from jobfit import spreadsheet, views
from jobfit.context import Context
from jobfit.simulation import figures, options, sheets
from jobfit.simulation.model import Schedule, Simulator
from jobfit.simulation.plotting import plot
from jobfit.simulation.whatif import SCENARIOS
from jobfit.views import Json

_LISTED, _SHOWN = 1000, 5
_TITLES = {"asked": "as asked", "predicted": "at R_predict", "optimal": "at R_opt"}


def execute(context: Context, arguments: Namespace) -> int:
    options.check_outputs(arguments)
    nodes = sheets.read_nodes(arguments.nodes, context.site, arguments.logged_speed)
    scenarios = SCENARIOS if arguments.what_if else [arguments.reservation]
    trace, what_if = options.prepare(context, arguments, scenarios, nodes)
    simulators = {
        name: Simulator(trace, nodes, arguments.scheduler, what_if.sizings(name, nodes)) for name in scenarios
    }
    results = {name: (simulator, simulator.run()) for name, simulator in simulators.items()}
    summaries = {
        name: {**figures.summarise(*result), "unplaceable_jobs": figures.unplaceable(*result, _LISTED)}
        for name, result in results.items()
    }
    title = f"{views.counted(len(trace), 'job')} on {views.counted(len(nodes), 'node')}, by {arguments.scheduler}"
    if arguments.csv:
        spreadsheet.write(arguments.csv, _rows(*results[arguments.reservation]))
    if arguments.plot:
        plot({_TITLES[name]: result for name, result in results.items()}, title, arguments.plot)
    if arguments.json:
        views.print_json(
            {
                **summaries[arguments.reservation],
                **{"jobs": len(trace), "nodes": len(nodes), "scheduler": arguments.scheduler},
                **{"reservation": arguments.reservation, "what_if": summaries if arguments.what_if else None},
                **{"measured": trace.measured, "assumed": trace.assumed},
            }
        )
    elif not spreadsheet.is_stdout(arguments.csv):
        shown = summaries[arguments.reservation]
        print("\n".join([f"{title}.\n", _table(summaries), "", *_misfits(shown), *options.basis_lines(trace)]))
    return 0


def _table(summaries: Mapping[str, Json]) -> str:
    def time(seconds: Optional[float]) -> str:
        return "-" if seconds is None else format_seconds(round(seconds, 1 if seconds < 60 else None))

    def column(summary: Json) -> dict[str, str]:
        shares = {"CPU": "cpus", "memory": "memory", "GPU": "gpus"}
        return {
            "completed": f"{summary['completed']:,}",
            "fit nowhere": f"{summary['unplaceable']:,}",
            "mean wait": time(summary["mean_wait_s"]),
            "median wait": time(summary["median_wait_s"]),
            "95% wait at most": time(summary["p95_wait_s"]),
            "longest wait": time(summary["max_wait_s"]),
            "mean stretch": _number(summary["mean_stretch"], ",.2f"),
            "all done after": time(summary["makespan_s"]),
            **{f"{name} utilisation": _number(summary["utilisation"][key], ".1%") for name, key in shares.items()},
            "GiB-hours reserved": _number(summary["reserved_gib_hours"], ",.1f"),
            "node-hours": _number(summary["node_hours"], ",.1f"),
            "cost": _number(summary["cost"], ",.2f"),
        }

    columns = list(map(column, summaries.values()))
    rows = [(label, *(each[label] for each in columns)) for label in columns[0]]
    return views.table([row for row in rows if set(row[1:]) != {"-"}], ("", *map(_TITLES.__getitem__, summaries)))


def _number(value: Optional[float], form: str) -> str:
    return "-" if value is None else format(value, form)


def _misfits(summary: Json) -> list[str]:
    jobs = [
        f"  {job['job'][:60]}: {job['cpus']} CPUs, {job['memory_gib']:g} GiB, {job['gpus']} GPUs"
        for job in summary["unplaceable_jobs"][:_SHOWN]
    ]
    more = [f"  and {summary['unplaceable'] - _SHOWN} more, which --csv lists"] * (summary["unplaceable"] > _SHOWN)
    return list(map(views.printable, ["These fit no node, and are in no average:", *jobs, *more, ""])) if jobs else []


def _rows(simulator: Simulator, schedule: Schedule) -> Iterator[tuple[object, ...]]:
    yield "job", "submit", "start", "end", "node"
    trace = simulator.trace
    for name, *times_s, host in zip(trace.names, trace.submit_s.tolist(), *(column.tolist() for column in schedule)):
        shown = [int(time) if time % 1 == 0 else time for time in times_s[: 3 if host >= 0 else 1]]
        yield (name, *shown, simulator.servers[host].name) if host >= 0 else (name, *shown, "", "", "")
