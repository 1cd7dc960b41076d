"""`jobfit simulate`: schedules a trace of jobs on a list of nodes, and reports waits and utilisation."""

from __future__ import annotations

import math
from argparse import Namespace
from typing import Optional

from jobcore import masking
from jobcore.errors import InputError
from jobcore.records import Reruns
from jobfit.context import Context
from jobfit.output import files, views
from jobfit.plan.simulation import output, sheets, under_policy, whatif
from jobfit.plan.simulation.output import PLANNED


def execute(context: Context, arguments: Namespace) -> int:
    reruns = _reruns(arguments)
    arguments.scheduler = arguments.scheduler or ("easy" if reruns else "best-fit")
    nodes = sheets.read_nodes(arguments.nodes, context.site, arguments.logged_speed)
    if arguments.apply_policy:
        runs = under_policy.simulate(context, arguments, nodes)
        results = {name: (run.simulator, run.schedule) for name, run in runs.items()}
        summaries = {name: {**output.summary_of(*results[name]), **output.losses(run)} for name, run in runs.items()}
        shown, more = under_policy.POLICY, {"as_asked": summaries[under_policy.ASKED]}
    elif given := next((name for name in ("swap", "bursts", "resize_pending") if getattr(arguments, name)), None):
        raise InputError(f"--{given.replace('_', '-')} is for a policy; add --apply-policy")
    elif reruns:
        results, of_plans = whatif.run_under_plans(context, arguments, nodes, reruns)
        summaries = {name: output.summary_of(*result) for name, result in results.items()}
        summaries[PLANNED].update(of_plans)
        shown, more = PLANNED, {"as_asked": summaries[arguments.reservation], "reservation": arguments.reservation}
    else:
        results = whatif.run_what_if(context, arguments, nodes)
        summaries = {name: output.summary_of(*result) for name, result in results.items()}
        shown, more = arguments.reservation, {}
    trace = results[shown][0].trace
    jobs = len(trace.firsts)
    title = f"{views.counted(jobs, 'job')} on {views.counted(len(nodes), 'node')}, by {arguments.scheduler}"
    if arguments.csv:
        files.write_csv(arguments.csv, output.rows(*results[shown]))
    if arguments.plot:
        output.plot({output.TITLES[name]: result for name, result in results.items()}, title, arguments.plot)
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
        misfits = output.misfits(summaries[shown])
        print(masking.lines([f"{title}.", "", output.table(summaries), "", *misfits, *output.basis_lines(trace)]))
    return 0


def _reruns(arguments: Namespace) -> Optional[Reruns]:
    """Return the checkpoint and restart times that every job is taken to have, or None without walltime plans."""
    write_s, read_s = arguments.checkpoint, arguments.restart
    if arguments.walltime != PLANNED:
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
