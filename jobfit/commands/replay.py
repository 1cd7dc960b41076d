"""`jobfit replay`: scores a policy on past jobs, from logs, from the scheduler or from the store."""

from __future__ import annotations

import functools
import itertools
import math
import sqlite3
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Optional

from esub.scheduler import registry
from esub.scheduler.cluster_watch import ask_and_apply
from jobcache.store.reader import all_job_histories
from jobcore.cost import DEFAULT_NODE, Node
from jobcore.errors import InputError, JobfitError
from jobfit import period
from jobfit.context import Context
from jobfit.logs import stored
from jobfit.logs.asking import cluster as asking
from jobfit.logs.asking import lsf as asking_lsf
from jobfit.logs.asking import slurm as asking_slurm
from jobfit.logs.asking.cluster import Cluster, Nodes
from jobfit.logs.log import Log, timed
from jobfit.logs.repeats import distinct_jobs
from jobfit.output import files, spreadsheet, views
from jobfit.plan.replay import doubts, forms, page, scenarios
from jobfit.plan.replay.engine import Replay, Result, TimedGrant
from jobfit.plan.replay.own_requests import OwnRequests
from jobfit.plan.replay.pricing import price_of
from jobfit.plan.replay.score import Score
from jobfit.plan.replay.stored import score_recorded
from jobfit.plan.replay.timelines import Timelines
from jobfit.report.cluster import ClusterFacts

_ASKERS = {"slurm": asking_slurm.ask, "lsf": asking_lsf.ask}
_LATER_OPTIONS = ("node", "grants", "timelines", "follow", "scheduler", "since", "until", "html", "price")


def execute(context: Context, arguments: Namespace) -> int:
    arguments = Namespace(**{**dict.fromkeys(_LATER_OPTIONS), **vars(arguments)})  # for callers that do not give them
    _check(arguments)
    cluster = _cluster(context, arguments)
    contexts = [context, *([Context(context.sources.site, arguments.compare, None)] if arguments.compare else [])]
    chosen = [scenarios.of(each, cluster.site, resize_pending=arguments.resize_pending) for each in contexts]
    further = list(scenarios.further_steps(chosen[0])) if arguments.html else []
    top = arguments.top or (1000 if arguments.json else 10)
    own = OwnRequests(context, min((log.period[0] for log in cluster.logs), default=-math.inf))
    try:
        timelines = Timelines(arguments.timelines) if arguments.timelines else None
        every, recorded = _replay(context, arguments, cluster, [*chosen, *further], timelines, top, own)
    except sqlite3.OperationalError as error:
        raise JobfitError(f"the jobs cannot be sorted on disk ({error}); set TMPDIR to a directory with room") from None
    results, logs, node = every[: len(chosen)], cluster.logs, cluster.node
    warnings = [*cluster.notes, *doubts.of_results(results, cluster.site, request_given=bool(arguments.request))]
    warnings += own.warnings()
    for log in logs:
        log.warn()
    if timelines:
        timelines.close()
        timelines.warn()
        warnings += doubts.of_timelines(timelines, results, arguments.follow)
    for warning in warnings:
        views.warn(warning)
    price, policies = price_of(node, cluster.site, arguments.price), [each.policy for each in chosen]
    if arguments.html:
        html = page.as_html(cluster, list(zip([*chosen, *further], every)), price, warnings)
        files.write(arguments.html, html.encode("utf-8", "replace"), 0o600)
    if not arguments.json:
        print(forms.as_text(results, policies, recorded, logs, top, node, timed=bool(timelines), price=price))
        print(views.printable(f"\nThe page is in {arguments.html}\n") if arguments.html else "", end="")
        return 0
    first, *others = (forms.as_json(result, policy, top) for result, policy in zip(results, policies))
    views.print_json(
        {
            **first,
            "resize_pending": arguments.resize_pending,
            "follow": arguments.follow,
            "node": {"cpus": node.cpus, "memory_mib": node.mib},
            "price": price._asdict(),
            "saved_money": round(price.amount * results[0].total.saved_node_hours, 2),
            "compared": others[0] if others else None,
            "recorded": {group: score.to_json() for group, score in recorded.items()},
            "bad_rows": sum(log.bad for log in logs) + (timelines.bad if timelines else 0),
            "files": [log.to_json() for log in logs],
            "warnings": warnings,
        }
    )
    return 0


def _check(arguments: Namespace) -> None:
    """Before the work, which may take long."""
    samples = arguments.timelines
    if arguments.scheduler and arguments.files:
        raise InputError("--from asks the scheduler for its jobs; give either that or a FILE")
    if arguments.follow and not samples:
        raise InputError("--follow needs the jobs' use over time; add --timelines FILE")
    if samples and str(samples) == "-" and samples in arguments.files:
        raise InputError("standard input can be the log or the timelines, but not both; give one of them as a file")
    for option, path in (("--grants", arguments.grants), ("--html", arguments.html)):
        if files.is_stdout(path):
            raise InputError(f"standard output is for the figures; give {option} a file")


def _cluster(context: Context, arguments: Namespace) -> Cluster:
    """As its scheduler tells of it, or else as the files, the options and any scheduler on this machine do."""
    node, settings = arguments.node and Node(*arguments.node), context.settings
    if arguments.scheduler:
        since, until = period.of(arguments)
        since = min(until, time.time()) - asking.DEFAULT_S if since == -math.inf else since
        cluster = _ASKERS[arguments.scheduler](settings.site, max(since, asking.EARLIEST), until)
        return replace(cluster, node=type(cluster.node)(*node), queue_nodes={}) if node else cluster
    # A file may be another cluster's, so its reader chooses between site.yaml's unit and that of the LSF here.
    site = replace(ask_and_apply(settings).site, lsf=settings.site.lsf)
    logs = [Log(path, site, arguments.dates, arguments.format, period=period.of(arguments)) for path in arguments.files]
    if logs or node:
        return Cluster("", site, logs, node or DEFAULT_NODE)
    facts = ClusterFacts(site)  # the store's jobs ran on this machine's cluster, as a file's need not have
    nodes = next(filter(None, map(facts.nodes, registry.every())), Nodes(DEFAULT_NODE))
    return Cluster("", site, logs, nodes.usual, nodes.of_queue, facts.doubts)


def _replay(
    context: Context,
    arguments: Namespace,
    cluster: Cluster,
    chosen: Sequence[scenarios.Scenario],
    timelines: Optional[Timelines],
    top: int,
    own: OwnRequests,
) -> tuple[list[Result], dict[str, Score]]:
    """The result of each scenario, and for the store the scores of what was in fact decided."""
    replays = [
        Replay(
            each.settings,
            resize_pending=each.resize_pending,
            node=cluster.node,
            timelines=timelines,
            follow=arguments.follow,
            on_timed_grants=functools.partial(_write_grants, arguments.grants) if arguments.grants and not at else None,
            queue_nodes=cluster.queue_nodes,
        )
        for at, each in enumerate(chosen)
    ]
    recorded: dict[str, Score] = {}
    with views.progress(0, "job") as (advance, _):
        if arguments.files or arguments.scheduler:
            _read_logs(cluster.logs, replays, advance, timelines, own)
        else:
            recorded = _read_store(context, replays, advance, cluster.node, period.of(arguments))
    with views.progress(sum(log.jobs for log in cluster.logs) * len(replays), "job") as (advance, _):
        return [replay.finish(arguments.request, top, advance) for replay in replays], recorded


def _write_grants(path: Path, grants: Iterator[TimedGrant]) -> None:
    rows = ((job, int(at_s) if at_s % 1 == 0 else round(at_s, 3), cpus, mib) for job, at_s, cpus, mib in grants)
    spreadsheet.write(path, itertools.chain([("job", "t_s", "cpus", "mem_reserve_mib")], rows))


def _read_logs(
    logs: Sequence[Log],
    replays: Sequence[Replay],
    advance: Callable[[int], object],
    timelines: Optional[Timelines],
    own: OwnRequests,
) -> None:
    for job, submitted, started, ended in timed(map(own.restore, distinct_jobs(logs))):
        advance(1)
        if timelines:
            timelines.compare(job)
        for replay in replays:
            replay.add(job, (submitted, started, ended))


def _read_store(
    context: Context,
    replays: Sequence[Replay],
    advance: Callable[[int], object],
    node: Node,
    within: tuple[float, float],
) -> dict[str, Score]:
    if not context.owns_state:
        raise JobfitError("the store holds every user's jobs; replay it as root or the jobfit account, or name a FILE")
    context.catch_up()
    recorded: dict[str, Score] = {}
    for job_history in all_job_histories(context.places):
        advance(1)
        if job_history.run and not within[0] <= job_history.run.ended <= within[1]:
            continue
        score_recorded(job_history, recorded, node)
        if job_history.run:
            past = stored.past_job(job_history, context.site) or stored.untagged_job(job_history.run, context.site)
            for replay in replays:
                replay.add(*past, named=True)
    return recorded
