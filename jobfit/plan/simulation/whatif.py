"""Builds the trace of `simulate` and `procure`, and schedules its jobs as asked, at R_predict and at R_opt."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Optional

import numpy as np
from numpy.typing import ArrayLike

from esub.decision.sizing.below_demand import DEFAULT_BUDGET
from jobcache.learning import r_predict
from jobcache.learning.r_opt import MIB_PER_OPERATION
from jobcache.store import reader
from jobcore.errors import InputError
from jobcore.records import Reruns
from jobfit.context import Context
from jobfit.local.tuning.profiling import Profile, read_saved
from jobfit.local.tuning.strategies import DEFAULT_SWAP_IOPS, SLACK
from jobfit.options.values import period_of
from jobfit.output import views
from jobfit.output.views import Json
from jobfit.plan.simulation import engine, traces, under_plans
from jobfit.plan.simulation.engine import Floats
from jobfit.plan.simulation.model import PER_GIB, PER_MIB, Schedule, Server, Simulator, Sizing, Trace
from jobfit.plan.simulation.output import PLANNED

SCENARIOS = ASKED, PREDICTED, OPTIMAL = "asked", "predicted", "optimal"
_SINGULAR = {"jobs": "job", "servers": "server", "have": "has", "their": "its"}
_SINGULAR.update({verb: f"{verb}s" for verb in ("use", "get", "keep", "stay", "follow", "name")})


@dataclass(frozen=True)
class Assumptions:
    """What to assume of jobs whose demand, hot set or slowdown is not in the trace."""

    demand_share: Optional[float] = None  # of the request
    hot_share: Optional[float] = None  # of the demand
    profile: Optional[Profile] = None
    profile_iops: Optional[int] = None
    budget: float = DEFAULT_BUDGET


class WhatIf:
    """Sizes a trace's jobs under each scenario, from what the trace holds and otherwise from the assumptions."""

    def __init__(self, trace: Trace, assumptions: Assumptions) -> None:
        self._given, self._assumptions = trace, assumptions
        demand = _filled(trace.demand, trace.memory * (assumptions.demand_share or np.nan))
        covering = r_predict.steady_predict(demand, PER_MIB)
        self._demand, self._hot = demand, _filled(trace.hot, demand * (assumptions.hot_share or np.nan))
        # A job that the store or a log gives no R_predict has none. In a bare table nothing tells the kinds apart.
        guessed = np.isnan(trace.demand) | np.isnan(trace.r_predict).all()
        predicted = _filled(trace.r_predict, np.where(guessed, np.ceil(covering / PER_MIB) * PER_MIB, np.nan))
        self._r_predict, self._learnable = np.fmin(predicted, trace.memory), ~np.isnan(predicted)
        self._measured = trace.r_opt < self._r_predict

    def sizings(self, scenario: str, servers: Sequence[Server]) -> list[Sizing]:
        """Return, for each server, what the jobs reserve there in this scenario, and how much that slows them."""
        unslowed = Sizing(self._given.memory if scenario == ASKED else self._r_predict, np.ones(len(self._given)))
        if scenario != OPTIMAL:
            return [unslowed] * len(servers)
        # Nodes of one model report slightly different memory, and are not worth telling apart.
        builds = [
            Server("", float(f"{s.memory / PER_GIB:.2g}") * PER_GIB, s.cpus, swap_iops=s.swap_iops) for s in servers
        ]
        sized = {build: unslowed if build.swap_iops == 0 else self._optimal(build) for build in set(builds)}
        return [sized[build] for build in builds]

    def _optimal(self, server: Server) -> Sizing:
        trace, profile = self._given, self._assumptions.profile
        memory, slowdown = self._by_curve(server, profile) if profile else self._by_model(server)
        memory = np.ceil(memory / PER_MIB) * PER_MIB
        gains = (slowdown <= self._assumptions.budget) & (memory * (1 + slowdown) < self._demand) & self._learnable
        memory, slowdown = np.where(gains, memory, np.inf), np.where(gains, slowdown, 0)
        seen = np.nan_to_num(trace.slowdown) * np.nan_to_num(trace.swap_iops / (server.swap_iops or np.nan), nan=1)
        holds = self._measured & (trace.r_opt * (1 + seen) < self._r_predict)
        memory, slowdown = np.where(holds, trace.r_opt, memory), np.where(holds, seen, slowdown)
        lower = memory < self._r_predict
        return Sizing(np.where(lower, memory, self._r_predict), np.where(lower, 1 + slowdown, 1))

    def _by_model(self, server: Server) -> tuple[Floats, Floats]:
        """Return each job's reservation and slowdown by the guided search's model.

        What does not fit is written to swap once, on a device that a node full of such jobs shares.
        """
        trace = self._given
        memory = np.maximum(self._hot + SLACK * (self._demand - self._hot), PER_MIB)
        together = np.maximum(np.floor(np.minimum(server.cpus / np.maximum(trace.cpus, 1), server.memory / memory)), 1)
        mib_per_s = (server.swap_iops or DEFAULT_SWAP_IOPS) * MIB_PER_OPERATION
        stall_s = together * np.maximum(self._demand - memory, 0) / PER_MIB / mib_per_s
        return memory, stall_s / np.maximum(trace.run_s, 1e-3)

    def _by_curve(self, server: Server, profile: Profile) -> tuple[Floats, Floats]:
        iops = self._assumptions.profile_iops
        slower = iops / server.swap_iops if iops and server.swap_iops else 1
        curve = [
            (p.limit_mib / profile.demand_mib, max(p.slowdown.mean, 0) * slower) for p in profile.points if p.limit_mib
        ]
        within = [point for point in curve if point[1] <= self._assumptions.budget]
        share, slowdown = min(within, key=lambda point: point[0] * (1 + point[1]), default=(1.0, 0.0))
        return np.fmax(share * self._demand, self._hot), np.full(len(self._given), slowdown)

    def explained(self, scenarios: Sequence[str], servers: Sequence[Server]) -> Trace:
        """Return the trace, with notes added on what these scenarios take from measurements and what they assume."""
        trace, given = self._given, self._assumptions
        if list(scenarios) == [ASKED]:
            return trace
        swapless = [OPTIMAL in scenarios and server.swap_iops == 0 for server in servers]
        measured, assumed = list(trace.measured), list(trace.assumed)
        if given.demand_share:
            assumed += _note(np.isnan(trace.demand), "{jobs} {use} {0:.0%} of {their} request", given.demand_share)
        guessed = "{jobs} {get} an R_predict just above {their} own demand, or {keep} a lower request"
        assumed += _note(self._learnable & np.isnan(trace.r_predict), guessed)
        assumed += _note(~self._learnable, "{jobs} {have} no R_predict, and {stay} as asked")
        assumed += _note(swapless, "{servers} {have} no swap, so R_predict holds there")
        if OPTIMAL in scenarios and not all(swapless):
            measured += _note(self._measured, "{jobs} {have} an R_opt, and a slowdown at it, from real runs")
            assumed += self._notes_on_swap(servers)
        return replace(trace, measured=measured, assumed=assumed)

    def _notes_on_swap(self, servers: Sequence[Server]) -> Iterator[str]:
        """Yield what is assumed of the jobs with no measured R_opt, and of the servers' swap devices."""
        given, rest, has_hot = self._assumptions, self._learnable & ~self._measured, ~np.isnan(self._hot)
        if given.profile:
            yield from _note(rest, "{jobs} {follow} the measured delay curve of --profile")
        else:
            guessed = rest & has_hot & np.isnan(self._given.hot)
            yield from _note(guessed, "{jobs} {keep} {0:.0%} of {their} demand hot", given.hot_share or 0)
            modelled = "{jobs} may go near {their} hot set, slowed by at most {0:.0%} as the swap model has it"
            yield from _note(rest & has_hot, modelled, given.budget)
            yield from _note(rest & ~has_hot, "{jobs} {have} no hot set, and {stay} at R_predict")
        unsure = [server.swap_iops is None for server in servers]
        rate = "{servers} {name} no swap_iops, so the rate is as measured, or else {0}"
        yield from _note(unsure, rate, DEFAULT_SWAP_IOPS)

    @property
    def changes_nothing(self) -> bool:
        """Return whether no job has an R_predict or an R_opt, so that all scenarios are the same."""
        return not (self._learnable.any() or self._measured.any())


def _note(holds: ArrayLike, text: str, *values: float) -> list[str]:
    """Return a note on the jobs or servers for which `holds` is true, or none. Words in braces agree in number."""
    count = np.count_nonzero(holds)
    words = {plural: singular if count == 1 else plural for plural, singular in _SINGULAR.items()}
    return [f"{count:,} {text.format(*values, **words)}"] if count else []


def _filled(values: Floats, others: Floats) -> Floats:
    return np.where(np.isnan(values), others, values)


def _trace(context: Context, arguments: Namespace) -> Trace:
    since, until = period_of(arguments)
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
