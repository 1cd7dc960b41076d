"""Checks the policy against site.yaml, for what neither file shows by itself."""

from __future__ import annotations

from collections.abc import Iterator

from esub.settings import Settings
from esub.slurm import cluster
from jobcache.findings import Finding, note
from jobcache.site.paths import Places

_NAMED_RULES = 5


def check_default_queue(settings: Settings, places: Places) -> Iterator[Finding]:
    """A hook sees no queue for a job that names none, so that job would escape what is said about the queue."""
    rules = [rule for rule in settings.policy.rules if rule.match.queue and rule.mode != "off"]
    if settings.site.default_queue or not (rules or settings.site.queues):
        return
    slurm = cluster.with_cluster(settings, places).site.slurm.config
    slurm_knows = bool(slurm and slurm.default_partition)
    names = [f'"{rule.name}"' for rule in rules if not slurm_knows or rule.match.scheduler == ("lsf",)]
    if names:
        more = f" and {len(names) - _NAMED_RULES} more" if len(names) > _NAMED_RULES else ""
        escapes = f"{'rules' if names[1:] else 'rule'} {', '.join(names[:_NAMED_RULES])}{more}"
    elif settings.site.queues and not slurm_knows:
        escapes = "the ranges under queues"
    else:
        return
    yield note(
        f"site.yaml has no default_queue, so a job that names no queue escapes {escapes}",
        "Set default_queue to the queue that such a job lands in",
    )
