"""`jobfit check`: looks for mistakes in the policy and site.yaml, and runs the policy's examples."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from esub.checkup import check_default_queue
from esub.pipeline import Pipeline
from esub.policy import Example
from esub.request import Submitter, Unreadable
from esub.settings import Settings
from jobcache.resources import WORDS, describe
from jobcache.site.strict_yaml import suggest
from jobcache.units import format_mib
from jobfit import views
from jobfit.context import Context
from jobfit.hook_emulation import read_submission, submit
from jobfit.service_client import plain_counter


def execute(context: Context, arguments: Namespace) -> int:
    settings = context.settings
    policy, desk = settings.policy, Pipeline(settings)
    findings = [*_lint(settings), *(finding for example in policy.examples for finding in _try(desk, example))]
    for remark in check_default_queue(settings, context.places):
        views.warn(f"{remark.text}. {remark.remedy}")
    if arguments.json:
        summary = {"policy": policy.version, "mode": policy.mode, "rules": len(policy.rules)}
        views.print_json({"ok": not findings, "findings": findings, "examples": len(policy.examples), **summary})
    elif findings:
        print(views.printable("\n".join(findings)))
    else:
        counts = f"rules: {len(policy.rules)}, examples passed: {len(policy.examples)}"
        print(f"{context.sources.policy}: ok (policy {policy.version}, mode {policy.mode}, {counts})")
    return 1 if findings else 0


def _lint(settings: Settings) -> Iterator[str]:
    for rule in settings.policy.rules:
        actions = rule.actions
        for field, default, cap in (
            ("cpus", actions.default_cpus, actions.max_cpus),
            ("reservation_mib", actions.default_memory_mib, actions.max_memory_mib),
            ("reservation_mib", actions.reservation, actions.max_memory_mib),
            ("limit_mib", actions.memory_limit, actions.max_memory_mib),
            ("walltime_s", actions.default_walltime_s, actions.max_walltime_s),
        ):
            if isinstance(default, int) and isinstance(cap, int) and default > cap:
                yield f'rule "{rule.name}": the {WORDS[field]} that it sets is above its own maximum; lower it'
        reservation, limit = actions.reservation, actions.memory_limit
        if isinstance(reservation, int) and isinstance(limit, int) and reservation > limit:
            yield f'rule "{rule.name}": it reserves more than its limit of {format_mib(limit)} lets a job use'
    site = settings.site
    for kind in site.server_types[:-1]:
        if not kind.hosts:
            yield f'server type "{kind.name}" has no hosts, so it takes every host and hides the types after it'
    known = [queue for kind in site.server_types for queue in kind.queues]
    if (
        site.default_queue
        and all(kind.queues for kind in site.server_types)
        and known
        and site.default_queue not in known
    ):
        yield f'default_queue "{site.default_queue}" belongs to no server type; {suggest(site.default_queue, known)}'


def _try(desk: Pipeline, example: Example) -> Iterator[str]:
    """Run an example and yield each expectation that it misses.

    It runs with no history, so it does not depend on what has been learned.
    """
    counter = plain_counter(desk, Submitter(0, example.user, example.groups))
    try:
        result = submit(read_submission(example.argv, desk.site, {}, str), counter, dry=True)
    except Unreadable as error:
        yield f"{example.where}: the example cannot be read: {error}"
        return
    if result.decision is None:
        yield f"{example.where}: the example cannot be read: {result.passed}"
        return
    outcome = result.decision.shadow or result.decision.outcome
    if outcome.rejected and not example.rejected:
        yield f"{example.where}: expected it to pass, but {outcome.rejected}"
    elif example.rejected and not outcome.rejected:
        yield f"{example.where}: expected a rejection, but it passes"
    elif not outcome.rejected:
        for field, expected in example.granted:
            if (granted := getattr(outcome.granted, field)) != expected:
                wanted, got = describe(field, expected), describe(field, granted)
                yield f"{example.where}: expected {WORDS[field]} {wanted}, but it gets {got}"
