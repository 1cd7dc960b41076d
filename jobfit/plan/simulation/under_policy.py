"""Runs the jobs of a log or of the store on a cluster twice: as they asked, and under the policy."""

from __future__ import annotations

import array
import marshal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from esub.request import Request
from jobcache.store import reader
from jobcore.cost import Node
from jobcore.errors import InputError
from jobcore.garbage import rare_collections
from jobcore.resources import number
from jobfit.context import Context
from jobfit.logs import stored
from jobfit.logs.log import Log, timed
from jobfit.logs.past_job import PastJob
from jobfit.options.values import period_of
from jobfit.output import views
from jobfit.plan.replay.rows import Rows
from jobfit.plan.simulation import lending, traces
from jobfit.plan.simulation.learning_cluster import Jobs, LearningCluster, Losses, Timeline
from jobfit.plan.simulation.model import PER_MIB, Schedule, Server, Simulator, Trace

ASKED, POLICY = "asked", "policy"
_Timelines = dict[tuple[str, float], Timeline]


class Result(NamedTuple):
    """One run of the simulation. The simulator's trace has what each job was granted."""

    simulator: Simulator
    schedule: Schedule
    losses: Losses
    lost: list[str]  # the jobs that a full node would have killed
    rejected: int


def simulate(context: Context, arguments: Namespace, nodes: Sequence[Server]) -> dict[str, Result]:
    """Return the results of the two runs, under the keys ASKED and POLICY."""
    if arguments.what_if or arguments.reservation != ASKED:
        raise InputError("--apply-policy takes the place of --what-if and --reservation; give one of them")
    kinds = sorted(
        dict.fromkeys(Node(each.cpus, int(each.memory // PER_MIB), each.gpus) for each in nodes),
        key=lambda kind: kind.mib / kind.cpus,
    )

    def node_of(request: Request) -> Node:
        return next((kind for kind in kinds if kind.gpus >= (number(request.resources.gpus) or 0)), kinds[0])

    rows, results = Rows(context.settings, node_of, backfills=arguments.scheduler == "easy"), {}
    with rare_collections():
        jobs, trace = _select(context, arguments, rows, has_gpus=any(node.gpus for node in nodes))
    with views.progress(2 * len(trace), "job") as (advance, _), rare_collections():
        for name in (ASKED, POLICY):
            cluster = LearningCluster(
                jobs,
                nodes,
                arguments.scheduler,
                advance,
                as_asked=name == ASKED,
                resize_pending=arguments.resize_pending,
                swap=arguments.swap or 0,
                bursts=arguments.bursts,
            )
            cluster.run()
            granted = replace(trace, memory=cluster.held[:, 0], cpus=cluster.held[:, 1], gpus=cluster.held[:, 2])
            simulator, lost = Simulator(granted, nodes, arguments.scheduler), [trace.names[j] for j in cluster.lost]
            results[name] = Result(simulator, cluster.schedule, cluster.losses, lost, cluster.rejected)
    return results


def _read(
    context: Context, arguments: Namespace, timelines: _Timelines
) -> Iterator[tuple[PastJob, tuple[float, float, float]]]:
    """Yield the jobs of the log or the store, and put the timeline of each that has one in `timelines`."""
    if arguments.jobs:
        log = Log(arguments.jobs, context.site, arguments.dates)
        for job, submitted, started, ended in timed(iter(log)):
            yield job, (submitted, started, ended)
        bad_rows = [(row.line, row.cause) for row in log.bad_rows]
        traces.refuse_or_warn(log.path, bad_rows, log.bad, arguments.skip_bad_rows)
        return
    traces.open_store(context)
    for job_history in reader.all_job_histories(context.places):
        if past := stored.past_job(job_history, context.site):
            if job_history.run and job_history.run.timeline:
                timelines[past[0].job_id, past[1][1]] = job_history.run.timeline
            yield past


def _select(context: Context, arguments: Namespace, rows: Rows, *, has_gpus: bool) -> tuple[Jobs, Trace]:
    """Return the jobs to simulate in the order of their submission, and their trace without what each holds."""
    (since, until), timelines, spread = period_of(arguments), _Timelines(), 0
    packed, names, submit_s, run_s = [], [], array.array("d"), array.array("d")
    with views.progress(0, "job") as (advance, _):
        for job, times in _read(context, arguments, timelines):
            advance(1)
            if not since <= times[0] < until:
                continue
            if (number(job.request.resources.hosts) or 1) > 1:
                spread += 1
                continue
            packed.append(marshal.dumps(rows.values(job, times, not arguments.jobs)[0]))
            names.append(job.log_id or job.job_id)
            submit_s.append(times[0])
            run_s.append(job.elapsed_s)
            if len(packed) > traces.MAX_JOBS:
                raise InputError(f"there are over {traces.MAX_JOBS:,} jobs; simulate a shorter time")
    if not packed:
        raise InputError(
            "no job on one host was submitted in that time; widen --since and --until, or give another log"
        )
    order, first, unknown = np.argsort(submit_s, kind="stable"), min(submit_s), np.full(len(packed), np.nan)
    trace = Trace(
        names=[names[job] for job in order],
        submit_s=first + (np.array(submit_s)[order] - first) / arguments.load,
        run_s=np.array(run_s)[order],
        estimate_s=np.array(run_s)[order],
        **dict.fromkeys(("memory", "cpus", "gpus", "demand", "hot"), unknown),
        **dict.fromkeys(("r_predict", "r_opt", "slowdown", "swap_iops"), unknown),
        measured=["submissions, requests, run times, peaks, and CPU use where it is recorded"],
        assumed=_assumed(arguments, spread, has_gpus=has_gpus),
    )
    return Jobs(rows, [packed[job] for job in order], trace.submit_s, timelines), trace


def _assumed(arguments: Namespace, spread: int, *, has_gpus: bool) -> list[str]:
    """Return notes on what the simulation assumes. `spread` jobs ran on several hosts."""
    assumed = [
        "the policy starts with no history" + ("" if has_gpus else ", and no job needs a GPU"),
        f"a job does its parallel work in {lending.BURSTS} bursts on all its CPUs, and the rest on one"
        if arguments.bursts
        else "a job uses its mean CPUs throughout; see --bursts",
        f"a job with no timeline jumps from {lending.FIRST_SHARE:.0%} of its peak to all of it, at a random time",
        f"nodes have swap of {arguments.swap:.0%} of their memory, and paging costs no time"
        if arguments.swap
        else "nodes have no swap; see --swap",
        "a node closes at once, and no held job is requeued",
    ]
    if arguments.scheduler == "easy":
        assumed.append("backfill goes by a job's time estimate where the policy gives one, and else by its walltime")
    if spread:
        assumed.append(f"{views.counted(spread, 'job')} on several hosts left out")
    if arguments.load != 1:
        assumed.append(f"jobs arrive {arguments.load:g} times as fast")
    return assumed
