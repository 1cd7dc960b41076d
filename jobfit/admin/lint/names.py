"""Checks that the queues and QOSs which the policy names exist on this machine's schedulers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from esub.policy.model import Rule
from esub.request import Placement
from esub.routing.placing import host_memories
from esub.scheduler import registry
from esub.scheduler.cluster_watch import ask_and_apply
from esub.settings import Settings
from jobcore.schedulers.traits import traits_of
from jobcore.site.model import Site
from jobcore.site.strict_yaml import suggest
from jobfit.admin.lint.conditions import choices_of, is_exact


def with_queues(settings: Settings) -> Site:
    """Return the site with the queues of each scheduler that answers, if the policy or the site file names any."""
    site = settings.site
    if not (site.default_queue or any(_named(rule, "queue") for rule in settings.policy.rules)):
        return site
    return ask_and_apply(settings).site


def find(rules: Collection[Rule], site: Site) -> Iterator[str]:
    """Yield a finding for each queue or QOS that does not exist. `site` must come from `with_queues`."""
    queues = {each.scheduler: list(each.queues_by_name) for each in site.clusters if each.queues}
    asks_for_qos = any(_named(rule, "qos") for rule in rules)
    qos = {name: each.known_qos(site) for name, each in registry.every().items()} if asks_for_qos else {}
    for rule in rules:
        yield from _missing(rule, "queue", "queue", queues)
        yield from _missing(rule, "qos", "QOS", {name: names for name, names in qos.items() if names})
    every = [name for names in queues.values() for name in names]
    for name in (site.default_queue or "").replace(",", " ").split():
        if every and name not in every:
            yield f'default_queue "{name}" does not exist; {suggest(name, every)}'


def _named(rule: Rule, key: str) -> list[str]:
    matched = (text for each in rule.conditions if (choices := choices_of(each).get(key)) for text in choices.patterns)
    names = [*filter(is_exact, matched), *(name for name in dict(rule.sets).get(key, ()) if "{" not in name)]
    return list(dict.fromkeys(names)) if rule.mode != "off" else []


def _missing(rule: Rule, key: str, word: str, existing: Mapping[str, Collection[str]]) -> Iterator[str]:
    asked = [name for name in existing if name in (rule.match.scheduler or existing)]
    names = [each for name in asked for each in existing[name]]
    titles = " or ".join(traits_of(name).title for name in asked)
    for name in _named(rule, key):
        if asked and name not in names:
            yield f'rule "{rule.name}": {word} "{name}" does not exist on {titles}; {suggest(name, names)}'


def unsized_destinations(rules: Collection[Rule], site: Site) -> Iterator[str]:
    """Yield a warning for each queue to which sized jobs are sent, if nothing says how much memory it has."""
    capped = [rule.match.queue for rule in rules if isinstance(rule.actions.max_memory_mib, int)]
    senders = {name: rule for rule in rules if rule.after_sizing for name in dict(rule.sets).get("queue", ())}
    for name, rule in senders.items():
        sizes = (next(host_memories(site, each, Placement((name,))), None) for each in registry.every())
        ranged = any(queue.name == name and queue.max_reservation_mib for queue in site.queues)
        has_cap = any(fnmatchcase(name, pattern) for queues in capped for pattern in queues or ("*",))
        if not (any(sizes) or ranged or has_cap):
            yield (
                f'rule "{rule.name}" moves sized jobs to {name}, and nothing here says how much memory a job can '
                "have there. Give its server type a `memory` in site.yaml, or that queue a `max` of memory"
            )
