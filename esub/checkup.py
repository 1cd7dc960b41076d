"""Checks the policy and site.yaml against each other, and against the schedulers on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Optional

from esub.policy.model import Rule
from esub.scheduler import registry
from esub.scheduler.cluster_watch import ask_clusters, saved_cluster
from esub.settings import Settings
from jobcore.findings import Finding, note, ok, problem
from jobcore.schedulers.traits import traits_of
from jobcore.service import wire
from jobcore.site.accounts import Accounts
from jobcore.site.model import Site
from jobcore.site.paths import Places

_NAMED_RULES = 5


def check_default_queue(settings: Settings) -> Iterator[Finding]:
    """Note what a job that names no queue escapes, where neither site.yaml nor the scheduler tells its queue."""
    site, live = settings.site, [rule for rule in settings.policy.rules if rule.mode != "off"]
    rules = [rule for rule in live if rule.match.queue and "queue" not in rule.match.absent]
    if site.default_queue or any(map(_gives_every_job_a_queue, live)) or not (rules or site.queues):
        return
    if escapes := _escaped(rules, site):
        yield note(
            f"site.yaml has no default_queue, so a job that names no queue escapes {escapes}",
            "Set default_queue to the queue that such a job lands in",
        )


def _escaped(rules: list[Rule], site: Site) -> Optional[str]:
    """Return words for the rules or ranges that apply on no scheduler that tells its default queue, if any."""
    told = {each.scheduler for each in ask_clusters(site) if any(queue.default for queue in each.queues)}
    names = [f'"{rule.name}"' for rule in rules if not told or told.isdisjoint(rule.match.scheduler or told)]
    if not names:
        return "the ranges under queues" if site.queues and not told else None
    more = f" and {len(names) - _NAMED_RULES} more" if len(names) > _NAMED_RULES else ""
    return f"{'rules' if len(names) > 1 else 'rule'} {', '.join(names[:_NAMED_RULES])}{more}"


def check_limits(site: Site) -> Iterator[Finding]:
    """Report whether each scheduler on this machine tells jobfit its limits, without which no job is lowered."""
    for cluster in ask_clusters(site):
        title = traits_of(cluster.scheduler).title
        if cluster.unread:
            yield problem(f"no job is lowered, since {cluster.unread.reason}", cluster.unread.remedy)
            continue
        yield ok(f"{title} tells its limits on a job, in {len(cluster.queues)} queues")
        for queue in (*cluster.queues, *cluster.applications):
            if queue.unread:
                yield problem(f"no job is lowered in {queue.name}, since {queue.unread.reason}", queue.unread.remedy)
        if cluster.accounts:
            yield from _check_accounts(cluster.accounts)


def check_service_limits(site: Site, places: Places) -> Iterator[Finding]:
    """Check that the submit service, which lacks the admin's PATH and rights, can read the scheduler's limits."""
    if not (os.access(places.state, os.W_OK) and wire.answers(places.submit_socket)):
        return
    for name in [name for name, each in registry.every().items() if each.is_here(site)]:
        told = saved_cluster(places, name)
        if told is None:
            text = f"the submit service has not found {traits_of(name).title}, and so lowers no job"
            yield problem(text, f"Run `jobfit install {name}` again where its commands work, and restart the services")
        elif told.unread:
            yield problem(f"the submit service lowers no job, since {told.unread.reason}", told.unread.remedy)


def _check_accounts(accounts: Accounts) -> Iterator[Finding]:
    if relative := [qos.name for qos in accounts.qos if qos.is_relative]:
        yield note(
            f"no job is lowered under a QOS whose limits are relative: {', '.join(relative)}",
            "State their limits as amounts",
        )
    limits = [limit for qos in accounts.qos for limit in qos.limits]
    limits += [limit for association in accounts.associations for limit in association.limits]
    if shared := sorted({limit.setting for limit in limits if limit.is_shared}):
        yield note(
            f"{', '.join(shared)} count what a job is granted, so more lowered jobs run at once under them",
            "If they are meant to ration use and not reservations, lower them or limit the number of jobs",
        )


def _gives_every_job_a_queue(rule: Rule) -> bool:
    takes_all = not rule.match.keys() or (rule.match.keys() == {"queue"} and "queue" in rule.match.absent)
    return "queue" in dict(rule.sets) and takes_all and not rule.unless and not rule.after_sizing
