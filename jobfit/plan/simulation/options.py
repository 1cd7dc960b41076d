"""Builds a trace and its what-if from the options of `simulate` and `procure`, and schedules its scenarios."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jobcache.store import reader
from jobcore.errors import InputError
from jobcore.records import Reruns
from jobfit import period
from jobfit.context import Context
from jobfit.local.tuning.profiling import read_saved
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.plan.simulation import engine, traces, under_plans
from jobfit.plan.simulation.model import Schedule, Server, Simulator, Trace
from jobfit.plan.simulation.output import PLANNED
from jobfit.plan.simulation.whatif import ASKED, SCENARIOS, Assumptions, WhatIf


def _trace(context: Context, arguments: Namespace) -> Trace:
    since, until = period.of(arguments)
    if arguments.jobs:
        trace = traces.read_trace(arguments.jobs, context.site, dates=arguments.dates, skip_bad=arguments.skip_bad_rows)
    else:
        traces.open_store(context)
        with reader.knowledge_lookup(context.places) as lookup:
            job_histories = reader.all_job_histories(context.places, since)
            trace = traces.from_store(job_histories, lookup, context.site, arguments.slowdown)
    chosen = np.flatnonzero((trace.submit_s >= since) & (trace.submit_s < until))
    if not len(chosen):
        raise InputError("no job was submitted in that time; widen --since and --until")
    trace = trace if len(chosen) == len(trace) else traces.select(trace, chosen.tolist())
    if arguments.load == 1:
        return trace
    submit_s = trace.submit_s[0] + (trace.submit_s - trace.submit_s[0]) / arguments.load
    return replace(trace, submit_s=submit_s, assumed=[*trace.assumed, f"jobs arrive {arguments.load:g} times as fast"])


def prepare(
    context: Context, arguments: Namespace, scenarios: Sequence[str], servers: Sequence[Server]
) -> tuple[Trace, WhatIf]:
    """Load the trace and build its what-if. The trace's notes say what these scenarios measure and assume."""
    profile = read_saved(arguments.profile)[0] if arguments.profile else None
    if profile and profile.demand_mib <= 0:
        raise InputError(f"{arguments.profile}: it shows no demand; profile a job that runs for longer")
    iops = context.site.server_type(profile.server_type).swap_iops if profile else None
    assumptions = Assumptions(arguments.assume_demand, arguments.assume_hot, profile, iops, arguments.slowdown)
    what_if = WhatIf(_trace(context, arguments), assumptions)
    if list(scenarios) != [ASKED] and what_if.changes_nothing:
        views.warn(
            "nothing is known of these jobs' demand, so they stay as asked; use the store or a log with peaks, "
            "or say what to assume, as in --assume-demand 40% --assume-hot 50%"
        )
    if not engine.can_compile():
        views.warn("Numba is missing, so this is far slower; pip install 'jobfit[plan]'")
    trace = what_if.explained(scenarios, servers)
    alike = all(server.speed == 1 for server in servers)
    pace = (
        "every node is as fast as the machines on which the jobs ran" if alike else "run times follow the nodes' speed"
    )
    return replace(trace, assumed=[*trace.assumed, pace]), what_if


def run_under_plans(
    context: Context, arguments: Namespace, nodes: Sequence[Server], reruns: Reruns
) -> tuple[dict[str, tuple[Simulator, Schedule]], Json]:
    """Return the schedules with and without walltime plans, and the figures that only plans have."""
    trace, what_if = prepare(context, arguments, [arguments.reservation], nodes)
    sizings = what_if.sizings(arguments.reservation, nodes)
    asked = Simulator(trace, nodes, arguments.scheduler, sizings)
    as_asked = asked.run()
    with views.progress(len(trace), "job") as (advance, _):
        simulator, schedule, more = under_plans.simulate(asked, as_asked, sizings, reruns, advance)
    if arguments.scheduler not in ("easy", "sjf"):
        views.warn(f"{arguments.scheduler} pays no heed to walltimes, so plans can only lose; try --scheduler easy")
    return {arguments.reservation: (asked, as_asked), PLANNED: (simulator, schedule)}, more


def run_what_if(
    context: Context, arguments: Namespace, nodes: Sequence[Server]
) -> dict[str, tuple[Simulator, Schedule]]:
    """Return the schedule for --reservation, or with --what-if one for each kind of reservation."""
    scenarios = SCENARIOS if arguments.what_if else [arguments.reservation]
    trace, what_if = prepare(context, arguments, scenarios, nodes)
    simulators = {
        name: Simulator(trace, nodes, arguments.scheduler, what_if.sizings(name, nodes)) for name in scenarios
    }
    return {name: (simulator, simulator.run()) for name, simulator in simulators.items()}
