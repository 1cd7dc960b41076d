"""Finds rules that can never match, settings that contradict each other, and routes that lead in a circle."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from esub.policy.model import PLACE_KEYS, Match, Policy, Rule
from esub.scheduler import registry
from jobcore.resources import WORDS
from jobcore.schedulers.traits import traits_of
from jobcore.site.model import Site
from jobcore.site.strict_yaml import suggest
from jobcore.units import format_mib
from jobfit.admin.lint.conditions import Choices, choices_of, covers, exclude_each_other, is_exact

_MOST_STEPS = 50_000  # of the search, for each key


def dead_rules(policy: Policy) -> Iterator[str]:
    """Yield a finding for each rule, and each `unless`, that can never match."""
    routes = [rule for rule in policy.rules if "queue" in dict(rule.sets) and rule.mode != "off"]
    entered = {name for rule in routes for name in dict(rule.sets)["queue"]}
    for rule in policy.rules:
        causes = [*_contradictions(rule.match), *_other_causes(rule), *_emptied_queue(rule, routes, entered)]
        if causes:
            yield f'rule "{rule.name}" can never match: {causes[0]}'
        if cause := next(_contradictions(rule.unless or Match()), None):
            yield f'rule "{rule.name}": its `unless` can never match: {cause}'


def _contradictions(match: Match) -> Iterator[str]:
    """Yield each reason why no job can meet a condition."""
    choices = choices_of(match)
    yield from _impossible_keys(choices)
    yield from _conflicting_keys(choices)
    for name in match.scheduler:
        supported = {*registry.get(name).spellings, *registry.get(name).settable}
        for key in PLACE_KEYS:
            if supported and key in choices and key not in supported and not choices[key].absent:
                yield f"{traits_of(name).title} has no {key}; drop that key, or name the other scheduler"


def _impossible_keys(choices: dict[str, Choices]) -> Iterator[str]:
    for key, each in choices.items():
        if any(ends.high is not None and (ends.low or 0) > ends.high for ends in each.ranges):
            yield f"in its range of {key}, min is above max; swap them"
        if each.patterns and all(text.startswith("^") for text in each.patterns):
            yield f'"{each.patterns[0]}" looks like a regular expression; write a pattern with *, ? and [a-z]'


def _conflicting_keys(choices: dict[str, Choices]) -> Iterator[str]:
    nothing = Choices()
    if choices.get("gpus", nothing).only_absent:
        for key in ("gpu_type", "cpus_per_gpu"):
            if key in choices and not choices[key].absent:
                yield f"a job with no GPUs has no {key}; drop one of the two keys"
    given = choices.get("given", nothing).patterns
    if given and all(choices.get(key, nothing).only_absent for key in given):
        yield f"{given[0]} cannot be both given and absent; drop one of the two"
    hosts, cpus = choices.get("hosts", nothing), choices.get("cpus", nothing)
    pairs = [(each.low or 0, other.high) for each in hosts.ranges for other in cpus.ranges]
    if pairs and not (hosts.absent or cpus.absent) and all(most is not None and least > most for least, most in pairs):
        yield "it asks for more hosts than CPUs, and both are job totals; widen one range"


def _other_causes(rule: Rule) -> Iterator[str]:
    if rule.unless and covers(rule.unless, rule.match):
        yield "its `unless` exempts every job that it matches; narrow that"
    if dict(rule.match.texts).get("update") == ("true",) and (rule.after_sizing or not _may_judge(rule)):
        yield "an update is only rejected or warned of; give it `reject`, `require`, `warn`, `min` or `max`"


def _may_judge(rule: Rule) -> bool:
    return bool(rule.reject or rule.require or rule.warn) or rule.actions.has_bounds or rule.only_sets_mode


def _emptied_queue(rule: Rule, routes: list[Rule], entered: set[str]) -> Iterator[str]:
    """Yield a reason if another rule's `set` first moves every such job out of the queue that this rule matches."""
    queues = rule.match.queue
    if rule.sets or not queues or not all(map(is_exact, queues)) or any(each in entered for each in queues):
        return
    if dict(rule.match.texts).get("update") or any("{" in each for each in entered):
        return
    for route in routes:
        enforced = route.mode != "shadow" and not route.unless and not route.after_sizing
        if enforced and route.match.queue and covers(route.match, rule.match):
            yield f'rule "{route.name}" first sends all such jobs to {dict(route.sets)["queue"][0]}; match that queue'


def of_rule(rule: Rule) -> Iterator[str]:
    """Yield a finding for each pair of a rule's values that contradict each other."""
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
    """Yield a finding for each server type that hides others, and for a default queue that has no server type."""
    for kind in site.server_types[:-1]:
        if not kind.hosts:
            yield f'server type "{kind.name}" has no hosts, so it takes every host and hides the types after it'
    listed = [queue for kind in site.server_types for queue in kind.queues]
    all_listed = listed and all(kind.queues for kind in site.server_types)
    if site.default_queue and all_listed and site.default_queue not in listed:
        yield f'default_queue "{site.default_queue}" belongs to no server type; {suggest(site.default_queue, listed)}'


class _Step(NamedTuple):
    position: int
    rule: Rule
    sources: tuple[str, ...]  # none for a rule that takes a job from anywhere
    target: str


def routing_loops(policy: Policy) -> Iterator[str]:
    """Yield a finding for each set of routes that leads in a circle.

    `set` is applied once, so no job goes round for ever. But with rules from queue A to B and from B to A, a job that
    asks for B is sent to A, and no admin means that.
    """
    for key in ("queue", "qos", "project"):
        steps = [
            _Step(position, rule, rule.match.patterns().get(key, ()), target)
            for position, rule in enumerate(policy.rules)
            for target in dict(rule.sets).get(key, ())
            if rule.mode != "off" and "{" not in target
        ]
        for loop in _loops(_without_ends(steps), key):
            path = " -> ".join([loop[-1].target, *(step.target for step in loop)])
            names = ", ".join(f'"{step.rule.name}"' for step in loop)
            yield f"the routes of rules {names} form a loop, {key} {path}; narrow one of them, or drop it"


def _without_ends(steps: list[_Step]) -> list[_Step]:
    """Drop the steps that no other leads to, or that lead to no other, until only possible parts of loops are left."""
    while True:
        targets = {step.target for step in steps}
        patterns = {source for step in steps for source in step.sources or ("*",)}
        entered = {
            each for each in patterns if each in targets or (not is_exact(each) and fnmatch.filter(targets, each))
        }
        left = {*(targets & patterns), *(name for each in entered - targets for name in fnmatch.filter(targets, each))}
        kept = [step for step in steps if step.target in left and not entered.isdisjoint(step.sources or ("*",))]
        if len(kept) == len(steps):
            return kept
        steps = kept


def _loops(steps: Sequence[_Step], key: str) -> Iterator[tuple[_Step, ...]]:
    """Yield the loops, shortest first, and skip any that shares a rule with an earlier one."""
    exact = collections.defaultdict[str, list[_Step]](list)
    for step in steps:
        for source in step.sources:
            exact[source if is_exact(source) else "*"].append(step)
    paths, reported = collections.deque[tuple[_Step, ...]]((step,) for step in steps), set[int]()
    for _ in range(_MOST_STEPS):
        if not paths:
            return
        path = paths.popleft()
        first, here = path[0], path[-1].target
        if reported.intersection(step.position for step in path):
            continue
        if path[1:] and _takes(first, here, key) and (first.sources or _is_overridden(path)):
            reported.update(step.position for step in path)
            yield path
            continue
        for step in (*exact.get(here, ()), *exact.get("*", ())):
            if _continues(path, step, key):
                paths.append((*path, step))


def _continues(path: Sequence[_Step], step: _Step, key: str) -> bool:
    """Return whether a job at the end of the path could take this step, to a place where it has not been."""
    if any(step.target == each.target or step.position == each.position for each in path):
        return False
    return _takes(step, path[-1].target, key) and all(_may_meet(step.rule, each.rule, key) for each in path)


def _takes(step: _Step, name: str, key: str) -> bool:
    """Return whether the step's rule moves a job out of the queue, QOS or project called `name`."""
    unless = step.rule.unless
    exempt = unless.patterns().get(key, ()) if unless and unless.keys() == {key} else ()
    stays = name in dict(step.rule.sets)[key] or any(fnmatch.fnmatchcase(name, each) for each in exempt)
    return not stays and any(fnmatch.fnmatchcase(name, each) for each in step.sources or ("*",))


def _is_overridden(path: Sequence[_Step]) -> bool:
    """Return whether the path's other rules are applied after its first, which takes a job from anywhere."""
    return all(step.position > path[0].position or step.rule.after_sizing for step in path[1:])


def _may_meet(first: Rule, second: Rule, key: str) -> bool:
    """Return whether one job could match both rules, if it had different values of `key`."""
    for one, other in ((first, second), (second, first)):
        if one.unless and key not in one.unless.keys() and covers(one.unless, other.match):  # noqa: SIM118
            return False
    return not exclude_each_other(first.match, second.match, ignoring=key)
