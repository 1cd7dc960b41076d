"""Checks the policy against site.yaml, for what neither file shows by itself."""

from __future__ import annotations

from collections.abc import Iterator

from esub import scheduler
from esub.settings import Settings
from jobcache.findings import Finding, note
from jobcache.site.paths import Places

_NAMED_RULES = 5


def check_default_queue(settings: Settings, places: Places) -> Iterator[Finding]:
    """A hook sees no queue for a job that names none, so that job would escape what is said about the queue."""
    rules = [rule for rule in settings.policy.rules if rule.match.queue and rule.mode != "off"]
    if settings.site.default_queue or not (rules or settings.site.queues):
        return
    told = {name for name, each in scheduler.every().items() if each.names_default_queue(settings, places)}
    names = [f'"{rule.name}"' for rule in rules if not told or told.isdisjoint(rule.match.scheduler or told)]
    if names:
        more = f" and {len(names) - _NAMED_RULES} more" if len(names) > _NAMED_RULES else ""
        escapes = f"{'rules' if names[1:] else 'rule'} {', '.join(names[:_NAMED_RULES])}{more}"
    elif settings.site.queues and not told:
        escapes = "the ranges under queues"
    else:
        return
    yield note(
        f"site.yaml has no default_queue, so a job that names no queue escapes {escapes}",
        "Set default_queue to the queue that such a job lands in",
    )
