"""Finds the cluster and the jobs to replay, and replays them under each scenario."""

from __future__ import annotations

import functools
import itertools
import math
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Optional

from esub.request import Request
from esub.scheduler import registry
from esub.scheduler.cluster_watch import ask_and_apply
from esub.settings import Settings
from esub.slurm.cluster import NO_TASK_PROLOG
from jobcache.learning.cpu_profile import stretch
from jobcache.learning.samples import is_usable
from jobcache.shared_fs.snapshot import JobHistory
from jobcache.store.reader import all_job_histories
from jobcore.cost import DEFAULT_NODE, Node
from jobcore.errors import JobfitError
from jobcore.garbage import rare_collections
from jobcore.resources import Resources, number
from jobcore.site.model import Site
from jobfit.context import SHIPPED, Context
from jobfit.logs import stored
from jobfit.logs.asking import cluster as asking
from jobfit.logs.asking import lsf as asking_lsf
from jobfit.logs.asking import slurm as asking_slurm
from jobfit.logs.asking.cluster import Cluster, Nodes
from jobfit.logs.log import Log, distinct_jobs, timed
from jobfit.logs.past_job import PastJob
from jobfit.logs.stored import SHADOW, group_of
from jobfit.options.values import period_of
from jobfit.output import files, views
from jobfit.plan.replay import following
from jobfit.plan.replay.engine import GrantRow, Replay
from jobfit.plan.replay.own_requests import OwnRequests
from jobfit.plan.replay.result import Result
from jobfit.plan.replay.rows import Rows, Size
from jobfit.plan.replay.score import Score
from jobfit.plan.replay.table import JobTable
from jobfit.plan.replay.timelines import Timelines, cpu_profile_of, spans_of
from jobfit.report.cluster import ClusterFacts

_ASKERS = {"slurm": asking_slurm.ask, "lsf": asking_lsf.ask}
_JOBS_A_STEP = 256  # of the progress bar
_TimedJob = tuple[PastJob, tuple[float, float, float]]  # with its submission, start and end


class Scenario(NamedTuple):
    """A policy and the settings under which it is replayed."""

    policy: Path
    settings: Settings
    resize_pending: bool
    step: str = ""  # what it adds to the scenario before it


def of(context: Context, site: Site, *, resize_pending: bool) -> Scenario:
    """Return the scenario of the context's policy on this site, once jobfit's hooks are installed there."""
    site = replace(site, clusters=tuple(replace(each, for_past_jobs=True) for each in site.clusters))
    if (config := site.slurm.config) and config.forbids_lowering == NO_TASK_PROLOG:
        site = replace(site, slurm=replace(site.slurm, config=replace(config, forbids_lowering=None)))
    return Scenario(context.sources.policy, replace(context.settings, site=site), resize_pending)


def further_steps(first: Scenario) -> Iterator[Scenario]:
    """Yield a scenario for what else the site could turn on, each on top of the one before."""
    settings = first.settings
    if not first.resize_pending:
        yield Scenario(first.policy, settings, True, "With the steward, which resizes waiting jobs")
    if not any(rule.actions.sizes_cpus for rule in settings.policy.rules):
        lean = of(Context(None, SHIPPED / "policies/lean.yaml", None), settings.site, resize_pending=True)
        yield lean._replace(step="And with the policy lean, which also sizes CPUs")


def cluster_of(context: Context, arguments: Namespace) -> Cluster:
    """Return the cluster as the scheduler of --from tells of it, or else from the files, options and this machine."""
    node, settings = arguments.node and Node(*arguments.node), context.settings
    if arguments.scheduler:
        since, until = period_of(arguments)
        since = min(until, time.time()) - asking.DEFAULT_S if since == -math.inf else since
        cluster = _ASKERS[arguments.scheduler](settings.site, max(since, asking.EARLIEST), until)
        return replace(cluster, node=type(cluster.node)(*node), queue_nodes={}) if node else cluster
    # A file may be another cluster's, so its reader chooses between site.yaml's unit and that of the LSF here.
    site = replace(ask_and_apply(settings).site, lsf=settings.site.lsf)
    logs = [Log(path, site, arguments.dates, arguments.format, period=period_of(arguments)) for path in arguments.files]
    if logs or node:
        return Cluster("", site, logs, node or DEFAULT_NODE)
    facts = ClusterFacts(site)  # the store's jobs ran on this machine's cluster, as a file's need not have
    nodes = next(filter(None, map(facts.nodes, registry.every())), Nodes(DEFAULT_NODE))
    return Cluster("", site, logs, nodes.usual, nodes.of_queue, facts.doubts)


def replay_all(
    context: Context,
    arguments: Namespace,
    cluster: Cluster,
    chosen: Sequence[Scenario],
    timelines: Optional[Timelines],
    top: int,
    own: OwnRequests,
) -> tuple[list[Result], dict[str, Score]]:
    """Return the result of each scenario and, for the store, the scores of what was in fact decided."""
    node_of = functools.partial(_node_of, cluster)
    tables = {id(each.settings): JobTable(Rows(each.settings, node_of)) for each in chosen}
    replays = [
        Replay(tables[id(each.settings)], each.resize_pending, timelines, arguments.follow, no_swap=arguments.no_swap)
        for each in chosen
    ]
    replays[0].for_page = bool(arguments.html)
    if arguments.grants:
        replays[0].on_grants = functools.partial(_write_grants, arguments.grants)
    recorded: dict[str, Score] = {}
    from_logs, count = arguments.files or arguments.scheduler, 0
    jobs = _of_logs(cluster.logs, timelines, own) if from_logs else _of_store(context, cluster, arguments, recorded)
    with views.progress(0, "job") as (advance, _), rare_collections():
        for count, (job, times) in enumerate(jobs, 1):
            if not count % _JOBS_A_STEP:
                advance(_JOBS_A_STEP)
            if timelines and (profile := cpu_profile_of(timelines.of(job.log_id or job.job_id, job.elapsed_s))):
                job = job._replace(cpu_profile=profile)
            for table in tables.values():
                table.add(job, times, named=not from_logs)
    with views.progress(count * len(replays), "job") as (advance, _), rare_collections():
        results = [replay.run(arguments.request, top, advance) for replay in replays]
    for table in tables.values():
        table.db.close()
    return results, recorded


def _node_of(cluster: Cluster, request: Request) -> Node:
    """Return the node in which a job's cost is counted. One with GPUs has to have run on a node with GPUs."""
    node = cluster.queue_nodes.get("".join(request.placement.queues[:1]), cluster.node)
    if node.gpus or not number(request.resources.gpus):
        return node
    with_gpus = [each for each in (cluster.node, *cluster.queue_nodes.values()) if each.gpus]
    return type(node)(*asking.main_kind(with_gpus)) if with_gpus else node


def _write_grants(path: Path, grants: Iterator[GrantRow]) -> None:
    rows = ((job, int(at_s) if at_s % 1 == 0 else round(at_s, 3), cpus, mib) for job, at_s, cpus, mib in grants)
    files.write_csv(path, itertools.chain([("job", "t_s", "cpus", "mem_reserve_mib")], rows))


def _of_logs(logs: Sequence[Log], timelines: Optional[Timelines], own: OwnRequests) -> Iterator[_TimedJob]:
    for job, submitted, started, ended in timed(map(own.restore, distinct_jobs(logs))):
        if timelines:
            timelines.compare(job)
        yield job, (submitted, started, ended)


def _of_store(
    context: Context, cluster: Cluster, arguments: Namespace, recorded: dict[str, Score]
) -> Iterator[_TimedJob]:
    """Yield the store's jobs, and add what was in fact decided for each to `recorded`."""
    if not context.owns_state:
        raise JobfitError("the store holds every user's jobs; replay it as root or the jobfit account, or name a FILE")
    context.catch_up()
    since, until = period_of(arguments)
    for job_history in all_job_histories(context.places):
        if job_history.run and since <= job_history.run.ended <= until:
            job, times = stored.past_job(job_history, context.site) or stored.untagged_job(
                job_history.run, context.site
            )
            score_recorded(job_history, recorded, _node_of(cluster, job.request))
            yield job, times


def score_recorded(job_history: JobHistory, scores: dict[str, Score], node: Node) -> None:
    """Add a stored run to the score of its group.

    A job in shadow mode counts with what it would have got, and one in the control group as it ran.
    """
    run, decision, group = job_history.run, job_history.decision, group_of(job_history)
    if not (run and decision and group and is_usable(run)) or not (asked_mib := decision.requested.memory_mib):
        return
    granted = decision.shadow.granted if group == SHADOW and decision.shadow else run.granted
    granted_mib = (granted and granted.memory_mib) or asked_mib
    score, peak_mib, elapsed_s = scores.setdefault(group, Score()), run.usage.demand_mib or 0, run.usage.elapsed_s or 0
    score.count(asked_mib, granted_mib, peak_mib, elapsed_s)
    asked_cpus = number(decision.requested.cpus) or 1
    had, cpus = _cpus(run.granted, asked_cpus), _cpus(granted, asked_cpus)
    asked_s, granted_s = (elapsed_s * stretch(run.cpu_profile, had, count) for count in (asked_cpus, cpus))
    pieces, changes = [], 0
    if run.reservations and elapsed_s and (spans := spans_of([(*step, None) for step in run.timeline], elapsed_s)):
        pieces = list(following.pieces(spans, [(0, granted_mib), *run.reservations], granted_s / elapsed_s))
        changes = len(run.reservations)
    gpus = number(decision.requested.gpus) or run.usage.gpus or 0
    asked = Size.on(node, asked_cpus, asked_mib, gpus)
    held = Size.on(node, cpus, granted_mib, (granted and number(granted.gpus)) or gpus)
    score.count_held(node, asked, held, asked_s, granted_s, peak_mib, pieces, changes)


def _cpus(resources: Optional[Resources], default: int) -> int:
    return (number(resources.cpus) if resources else None) or default
