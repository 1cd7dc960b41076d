"""`jobfit replay`: scores a policy on past jobs, from logs, from the scheduler or from the store."""

from __future__ import annotations

import math
import sqlite3
from argparse import Namespace
from collections.abc import Sequence
from typing import Optional

from jobcore import masking
from jobcore.errors import InputError, JobfitError
from jobfit.context import Context
from jobfit.logs.asking.cluster import Cluster
from jobfit.output import files, views
from jobfit.plan.replay import output, scenarios
from jobfit.plan.replay.own_requests import OwnRequests
from jobfit.plan.replay.result import Result
from jobfit.plan.replay.score import price_of
from jobfit.plan.replay.timelines import Timelines


def execute(context: Context, arguments: Namespace) -> int:
    _check(arguments)
    cluster = scenarios.cluster_of(context, arguments)
    contexts = [context]
    if arguments.compare:
        contexts.append(Context(context.sources.site, arguments.compare, None))
    chosen = [scenarios.of(each, cluster.site, resize_pending=arguments.resize_pending) for each in contexts]
    further = list(scenarios.further_steps(chosen[0])) if arguments.html else []
    top = arguments.top or (1000 if arguments.json else 10)
    own = OwnRequests(context, min((log.period[0] for log in cluster.logs), default=-math.inf))
    try:
        timelines = Timelines(arguments.timelines) if arguments.timelines else None
        every, recorded = scenarios.replay_all(context, arguments, cluster, [*chosen, *further], timelines, top, own)
    except sqlite3.OperationalError as error:
        raise JobfitError(f"the jobs cannot be sorted on disk ({error}); set TMPDIR to a directory with room") from None
    results, logs, node = every[: len(chosen)], cluster.logs, cluster.node
    warnings = _warn(arguments, cluster, results, own, timelines)
    price, policies = price_of(node, cluster.site, arguments.price), [each.policy for each in chosen]
    if arguments.html:
        from jobfit.plan.replay import page  # Jinja2 takes a tenth of a small replay's time to load

        html = page.as_html(cluster, list(zip([*chosen, *further], every)), price, warnings)
        files.write(arguments.html, html.encode("utf-8", "replace"), 0o600)
    if not arguments.json:
        print(output.as_text(results, policies, recorded, logs, top, node, timed=bool(timelines), price=price))
        if arguments.html:
            print(masking.printable(f"\nThe page is in {arguments.html}\n"), end="")
        return 0
    views.print_json(
        {
            **output.as_json(results[0], policies[0], top),
            "resize_pending": arguments.resize_pending,
            "follow": arguments.follow,
            "node": {"cpus": node.cpus, "memory_mib": node.mib, **({"gpus": node.gpus} if node.gpus else {})},
            "price": price._asdict(),
            "saved_money": round(price.amount * results[0].total.saved_node_hours, 2),
            "compared": output.as_json(results[1], policies[1], top) if arguments.compare else None,
            "recorded": {group: score.to_json() for group, score in recorded.items()},
            "bad_rows": sum(log.bad for log in logs) + (timelines.bad if timelines else 0),
            "files": [log.to_json() for log in logs],
            "warnings": warnings,
        }
    )
    return 0


def _check(arguments: Namespace) -> None:
    """Refuse options that do not go together, before work that may take long."""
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


def _warn(
    arguments: Namespace, cluster: Cluster, results: Sequence[Result], own: OwnRequests, timelines: Optional[Timelines]
) -> list[str]:
    """Tell the user of bad rows and of doubts about the figures, and return the doubts."""
    warnings = [*cluster.notes, *output.doubts_of_results(results, request_given=bool(arguments.request))]
    warnings += own.warnings()
    for log in cluster.logs:
        log.warn()
    if timelines:
        timelines.close()
        timelines.warn()
        warnings += output.doubts_of_timelines(timelines, results, arguments.follow)
    for warning in warnings:
        views.warn(warning)
    return warnings
