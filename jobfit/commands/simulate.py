"""`jobfit simulate`: schedules a trace of jobs on a list of nodes, and reports waits and utilisation."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Optional

from jobcore.errors import InputError
from jobcore.records import Reruns
from jobcore.units import format_seconds
from jobfit.context import Context
from jobfit.output import files, spreadsheet, views
from jobfit.output.money import money
from jobfit.output.views import Json
from jobfit.plan.simulation import figures, options, sheets, under_plans, under_policy
from jobfit.plan.simulation.model import Schedule, Server, Simulator
from jobfit.plan.simulation.plotting import plot
from jobfit.plan.simulation.whatif import SCENARIOS

_LISTED, _SHOWN = 1000, 5
_EARLIEST_DATE = 10**8  # a smaller time counts from the start of some log
_PLANNED = "planned"
_TITLES = {
    "asked": "as asked",
    "predicted": "at R_predict",
    "optimal": "at R_opt",
    "policy": "under the policy",
    _PLANNED: "under plans",
}


def execute(context: Context, arguments: Namespace) -> int:
    options.check_outputs(arguments)
    reruns = _reruns(arguments)
    arguments.scheduler = arguments.scheduler or ("easy" if reruns else "best-fit")
    nodes = sheets.read_nodes(arguments.nodes, context.site, arguments.logged_speed)
    if getattr(arguments, "apply_policy", False):
        runs = under_policy.simulate(context, arguments, nodes)
        results = {name: (run.simulator, run.schedule) for name, run in runs.items()}
        summaries = {name: {**_summary(*results[name]), **_losses(run)} for name, run in runs.items()}
        shown, more = under_policy.POLICY, {"as_asked": summaries[under_policy.ASKED]}
    elif getattr(arguments, "resize_pending", False):
        raise InputError("--resize-pending is for a policy; add --apply-policy")
    elif reruns:
        results, of_plans = _under_plans(context, arguments, nodes, reruns)
        summaries = {name: _summary(*result) for name, result in results.items()}
        summaries[_PLANNED].update(of_plans)
        shown, more = _PLANNED, {"as_asked": summaries[arguments.reservation], "reservation": arguments.reservation}
    else:
        results = _what_if(context, arguments, nodes)
        summaries = {name: _summary(*result) for name, result in results.items()}
        shown, more = arguments.reservation, {}
    trace = results[shown][0].trace
    jobs = len(trace.firsts)
    title = f"{views.counted(jobs, 'job')} on {views.counted(len(nodes), 'node')}, by {arguments.scheduler}"
    if arguments.csv:
        spreadsheet.write(arguments.csv, _rows(*results[shown]))
    if arguments.plot:
        plot({_TITLES[name]: result for name, result in results.items()}, title, arguments.plot)
    if arguments.json:
        views.print_json(
            {
                **summaries[shown],
                **{"jobs": jobs, "nodes": len(nodes), "scheduler": arguments.scheduler},
                **{"reservation": shown, "what_if": summaries if arguments.what_if else None},
                **{"measured": trace.measured, "assumed": trace.assumed, **more},
            }
        )
    elif not files.is_stdout(arguments.csv):
        misfits = _misfits(summaries[shown])
        print(views.lines([f"{title}.", "", _table(summaries), "", *misfits, *options.basis_lines(trace)]))
    return 0


def _reruns(arguments: Namespace) -> Optional[Reruns]:
    """What every job is taken to allow under walltime plans. None with no plans."""
    write_s, read_s = getattr(arguments, "checkpoint", None), getattr(arguments, "restart", None)
    if getattr(arguments, "walltime", None) != _PLANNED:
        if (write_s, read_s) != (None, None):
            raise InputError("--checkpoint and --restart are for plans; add --walltime planned")
        return None
    if arguments.what_if or arguments.apply_policy:
        raise InputError("--walltime planned takes the place of --what-if and --apply-policy; give one of them")
    if write_s is None:
        if read_s is not None:
            raise InputError("--restart is the time to read a checkpoint; add --checkpoint SECONDS")
        return Reruns()
    return Reruns(max(math.ceil(write_s), 1), math.ceil(write_s if read_s is None else read_s))


def _under_plans(
    context: Context, arguments: Namespace, nodes: Sequence[Server], reruns: Reruns
) -> tuple[dict[str, tuple[Simulator, Schedule]], Json]:
    trace, what_if = options.prepare(context, arguments, [arguments.reservation], nodes)
    sizings = what_if.sizings(arguments.reservation, nodes)
    asked = Simulator(trace, nodes, arguments.scheduler, sizings)
    as_asked = asked.run()
    with views.progress(len(trace), "job") as (advance, _):
        simulator, schedule, more = under_plans.simulate(asked, as_asked, sizings, reruns, advance)
    if arguments.scheduler not in ("easy", "sjf"):
        views.warn(f"{arguments.scheduler} pays no heed to walltimes, so plans can only lose; try --scheduler easy")
    return {arguments.reservation: (asked, as_asked), _PLANNED: (simulator, schedule)}, more


def _what_if(context: Context, arguments: Namespace, nodes: Sequence[Server]) -> dict[str, tuple[Simulator, Schedule]]:
    scenarios = SCENARIOS if arguments.what_if else [arguments.reservation]
    trace, what_if = options.prepare(context, arguments, scenarios, nodes)
    simulators = {
        name: Simulator(trace, nodes, arguments.scheduler, what_if.sizings(name, nodes)) for name in scenarios
    }
    return {name: (simulator, simulator.run()) for name, simulator in simulators.items()}


def _summary(simulator: Simulator, schedule: Schedule) -> Json:
    misfits = figures.unplaceable(simulator, schedule, _LISTED)
    return {**figures.summarise(simulator, schedule), "unplaceable_jobs": misfits}


def _losses(run: under_policy.Result) -> Json:
    return {"lost_to_full_node": len(run.lost), "lost_jobs": run.lost[:_LISTED], "rejected": run.rejected}


def _table(summaries: Mapping[str, Json]) -> str:
    def time(seconds: Optional[float]) -> str:
        return "-" if seconds is None else format_seconds(round(seconds, 1 if seconds < 60 else None))

    def column(summary: Json) -> dict[str, str]:
        shares = {"CPU": "cpus", "memory": "memory", "GPU": "gpus"}
        return {
            "completed": f"{summary['completed']:,}",
            "fit nowhere": f"{summary['unplaceable']:,}",
            "  as the policy rejects them": _number(summary.get("rejected"), ","),
            "lost to a full node": _number(summary.get("lost_to_full_node"), ","),
            "jobs with a plan": _number(summary.get("planned"), ","),
            "jobs requeued": _number(summary.get("requeued"), ","),
            "requeues": _number(summary.get("requeues"), ","),
            "mean wait": time(summary["mean_wait_s"]),
            "median wait": time(summary["median_wait_s"]),
            "95% wait at most": time(summary["p95_wait_s"]),
            "longest wait": time(summary["max_wait_s"]),
            "mean stretch": _number(summary["mean_stretch"], ",.2f"),
            "all done after": time(summary["makespan_s"]),
            **{f"{name} utilisation": _number(summary["utilisation"][key], ".1%") for name, key in shares.items()},
            "utilisation is over the first": time(summary["utilisation_span_s"] or None),
            "GiB-hours reserved": _number(summary["reserved_gib_hours"], ",.1f"),
            "node-hours of the jobs": _number(summary["job_node_hours"], ",.1f"),
            "of those, lost work": _number(summary["lost_node_hours"] if "planned" in summary else None, ",.1f"),
            "node-hours until all done": _number(summary["node_hours"], ",.1f"),
            "cost until all done": "-" if summary["cost"] is None else money(summary["cost"], summary["currency"]),
        }

    columns = list(map(column, summaries.values()))
    rows = [(label, *(each[label] for each in columns)) for label in columns[0]]
    return views.table([row for row in rows if set(row[1:]) != {"-"}], ("", *map(_TITLES.__getitem__, summaries)))


def _number(value: Optional[float], form: str) -> str:
    return "-" if value is None else format(value, form)


def _misfits(summary: Json) -> list[str]:
    jobs = [
        f"  {job['job'][:60]}: {views.counted(job['cpus'], 'CPU')}, {job['memory_gib']:g} GiB, "
        + views.counted(job["gpus"], "GPU")
        for job in summary["unplaceable_jobs"][:_SHOWN]
    ]
    more = [f"  and {summary['unplaceable'] - _SHOWN} more, which --csv lists"] * (summary["unplaceable"] > _SHOWN)
    return ["These fit no node, and are in no average:", *jobs, *more, ""] if jobs else []


def _rows(simulator: Simulator, schedule: Schedule) -> Iterator[tuple[object, ...]]:
    trace = simulator.trace
    dated = trace.submit_s[0] >= _EARLIEST_DATE
    yield "job", "submit", "start", "end", "node", *("submit_time", "start_time", "end_time") * bool(dated)
    columns = (figures.queued_s(simulator, schedule), *schedule)
    for name, *times_s, host in zip(trace.names, *(column.tolist() for column in columns)):
        shown = [int(time) if time % 1 == 0 else time for time in times_s[: 3 if host >= 0 else 1]]
        dates, blanks = [views.when(time) for time in shown if dated], [""] * (3 - len(shown))
        node = simulator.servers[host].name if host >= 0 else ""
        yield name, *shown, *blanks, node, *dates, *blanks * bool(dated)
