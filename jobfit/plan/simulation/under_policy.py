"""Runs the jobs of a log or of the store on a cluster twice: as they asked, and under the policy."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jobcache.store import reader
from jobcore.errors import InputError, JobfitError
from jobfit import period
from jobfit.context import Context
from jobfit.logs import stored
from jobfit.logs.log import Log, timed
from jobfit.output import views
from jobfit.plan.replay.deciding import Decider, Row
from jobfit.plan.simulation import traces
from jobfit.plan.simulation.learning_cluster import SCHEDULERS, LearningCluster
from jobfit.plan.simulation.model import Schedule, Server, Simulator, Trace

ASKED, POLICY = "asked", "policy"


class Result(NamedTuple):
    """One run. The simulator's trace has what each job was granted."""

    simulator: Simulator
    schedule: Schedule
    lost: list[str]  # the jobs that a full node killed
    rejected: int


def simulate(context: Context, arguments: Namespace, nodes: Sequence[Server]) -> dict[str, Result]:
    """Under ASKED and POLICY."""
    if arguments.scheduler not in SCHEDULERS:
        raise InputError(f"--apply-policy has no {arguments.scheduler} scheduler; choose from {', '.join(SCHEDULERS)}")
    if arguments.what_if or arguments.reservation != ASKED:
        raise InputError("--apply-policy takes the place of --what-if and --reservation; give one of them")
    decider = Decider(context.settings, resize_pending=arguments.resize_pending)
    rows, assumed = _select(_read(context, arguments, decider), arguments)
    results = {}
    with views.progress(2 * len(rows), "job") as (advance, _):
        for name in (ASKED, POLICY):
            cluster = LearningCluster(rows, decider, nodes, arguments.scheduler)
            cluster.run(advance, as_asked=name == ASKED)
            simulator = Simulator(_trace(rows, cluster, assumed), nodes, arguments.scheduler)
            results[name] = Result(
                simulator, cluster.schedule, [rows[j].job_id for j in cluster.lost], cluster.rejected
            )
    return results


def _read(context: Context, arguments: Namespace, decider: Decider) -> Iterator[Row]:
    if arguments.jobs:
        log = Log(arguments.jobs, context.site, arguments.dates)
        yield from (
            decider.row(job, (submitted, started, ended)) for job, submitted, started, ended in timed(iter(log))
        )
        traces.refuse_or_warn(
            log.path, [(row.line, row.cause) for row in log.bad_rows], log.bad, arguments.skip_bad_rows
        )
        return
    if not context.owns_state:
        raise JobfitError(
            "the store holds every user's jobs; run this as root or the jobfit account, or add --jobs FILE"
        )
    context.catch_up()
    for job_history in reader.all_job_histories(context.places):
        if past := stored.past_job(job_history, context.site):
            yield decider.row(*past, named=True)


def _select(every: Iterator[Row], arguments: Namespace) -> tuple[list[Row], list[str]]:
    """The jobs to simulate in the order of their submission, and what is assumed of them."""
    (since, until), rows, spread = period.of(arguments), list[Row](), 0
    for row in every:
        if since <= row.submitted < until:
            if isinstance(row.hosts, int) and row.hosts > 1:
                spread += 1
            else:
                rows.append(row)
        if len(rows) > traces.MAX_JOBS:
            raise InputError(f"there are over {traces.MAX_JOBS:,} jobs; simulate a shorter time")
    if not rows:
        raise InputError(
            "no job on one host was submitted in that time; widen --since and --until, or give another log"
        )
    rows.sort(key=lambda row: row.submitted)
    first = rows[0].submitted
    assumed = [
        "the policy starts with no history, and no job needs a GPU",
        "a job uses its peak, or its request if that is less, all the time, and nodes have no swap",
        *[f"{views.counted(spread, 'job')} on several hosts left out"] * bool(spread),
        *[f"jobs arrive {arguments.load:g} times as fast"] * (arguments.load != 1),
    ]
    return [row._replace(submitted=first + (row.submitted - first) / arguments.load) for row in rows], assumed


def _trace(rows: Sequence[Row], cluster: LearningCluster, assumed: Sequence[str]) -> Trace:
    run_s, unknown = np.array([row.elapsed_s for row in rows], float), np.full(len(rows), np.nan)
    return Trace(
        names=[row.job_id for row in rows],
        submit_s=np.array([row.submitted for row in rows], float),
        run_s=run_s,
        estimate_s=run_s,
        memory=cluster.held[:, 0],
        cpus=cluster.held[:, 1],
        gpus=np.zeros(len(rows)),
        **dict.fromkeys(("demand", "hot", "r_predict", "r_opt", "slowdown", "swap_iops"), unknown),
        measured=["submissions, requests, run times, peaks, and CPU use where it is recorded"],
        assumed=assumed,
    )
