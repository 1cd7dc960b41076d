"""Settings that contradict each other."""

from __future__ import annotations

from collections.abc import Iterator

from esub.policy.model import Rule
from jobcore.resources import WORDS
from jobcore.site.model import Site
from jobcore.site.strict_yaml import suggest
from jobcore.units import format_mib


def of_rule(rule: Rule) -> Iterator[str]:
    actions, name = rule.actions, f'rule "{rule.name}"'
    for field, value, least, most in (
        ("cpus", actions.default_cpus, actions.min_cpus, actions.max_cpus),
        ("cpus", actions.cpus_per_gpu, None, actions.max_cpus),
        ("reservation_mib", actions.default_memory_mib, actions.min_memory_mib, actions.max_memory_mib),
        ("reservation_mib", actions.reservation, actions.min_memory_mib, actions.max_memory_mib),
        ("limit_mib", actions.memory_limit, None, actions.max_memory_mib),
        ("walltime_s", actions.default_walltime_s, actions.min_walltime_s, actions.max_walltime_s),
    ):
        if _is_above(value, most):
            yield f"{name}: the {WORDS[field]} that it sets is above its own maximum; lower it"
        if _is_above(least, value):
            yield f"{name}: the {WORDS[field]} that it sets is below its own minimum; raise it"
    for key in ("cpus", "memory_mib", "hosts", "walltime_s", "gpus"):
        if _is_above(getattr(actions, f"min_{key}"), getattr(actions, f"max_{key}")):
            yield f"{name}: its minimum of {key.partition('_')[0]} is above its maximum, so no job passes; swap them"
    defaults = {
        "cpus": actions.default_cpus,
        "memory": actions.default_memory_mib,
        "walltime": actions.default_walltime_s,
    }
    for key in rule.require:
        if defaults.get(key):
            yield f"{name}: it requires {key}, so its default can never apply; keep one of the two"
    reservation, limit = actions.reservation, actions.memory_limit
    if isinstance(limit, int) and _is_above(reservation, limit):
        yield f"{name}: it reserves more than its limit of {format_mib(limit)} lets a job use"


def _is_above(value: object, bound: object) -> bool:
    return isinstance(value, int) and isinstance(bound, int) and value > bound


def of_site(site: Site) -> Iterator[str]:
    for kind in site.server_types[:-1]:
        if not kind.hosts:
            yield f'server type "{kind.name}" has no hosts, so it takes every host and hides the types after it'
    known = [queue for kind in site.server_types for queue in kind.queues]
    all_listed = known and all(kind.queues for kind in site.server_types)
    if site.default_queue and all_listed and site.default_queue not in known:
        yield f'default_queue "{site.default_queue}" belongs to no server type; {suggest(site.default_queue, known)}'
