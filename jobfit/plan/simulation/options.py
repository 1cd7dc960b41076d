"""Builds the trace and its what-if from the options that `simulate` and `procure` share."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jobcache.store import reader
from jobcore.errors import InputError, JobfitError
from jobfit import period
from jobfit.context import Context
from jobfit.local.tuning.profiling import read_saved
from jobfit.output import views
from jobfit.plan.simulation import engine, traces
from jobfit.plan.simulation.model import Server, Trace
from jobfit.plan.simulation.whatif import ASKED, Assumptions, WhatIf


def check_outputs(arguments: Namespace) -> None:
    """Check before the work that a --plot can be drawn."""
    if arguments.plot:
        views.check_plot(arguments.plot)


def _trace(context: Context, arguments: Namespace) -> Trace:
    since, until = period.of(arguments)
    if arguments.jobs:
        trace = traces.read_trace(arguments.jobs, context.site, dates=arguments.dates, skip_bad=arguments.skip_bad_rows)
    elif not context.owns_state:
        raise JobfitError(
            "the store holds every user's jobs; run this as root or the jobfit account, or add --jobs FILE"
        )
    else:
        context.catch_up()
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


def basis_lines(trace: Trace) -> list[str]:
    """The lines that tell the user what was measured and what was assumed."""
    notes = (("Measured", trace.measured), ("Assumed", trace.assumed))
    return [f"{kind}: {note}." for kind, each in notes for note in each]
