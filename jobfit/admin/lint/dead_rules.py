"""Rules that can never match."""

from __future__ import annotations

from collections.abc import Iterator

from esub.policy.model import PLACE_KEYS, Match, Policy, Rule
from esub.scheduler import registry
from jobcore.schedulers.traits import traits_of
from jobfit.admin.lint.conditions import Choices, choices_of, covers, is_exact


def find(policy: Policy) -> Iterator[str]:
    routes = [rule for rule in policy.rules if "queue" in dict(rule.sets) and rule.mode != "off"]
    entered = {name for rule in routes for name in dict(rule.sets)["queue"]}
    for rule in policy.rules:
        causes = [*_contradictions(rule.match), *_other_causes(rule), *_emptied_queue(rule, routes, entered)]
        if causes:
            yield f'rule "{rule.name}" can never match: {causes[0]}'
        for cause in list(_contradictions(rule.unless or Match()))[:1]:
            yield f'rule "{rule.name}": its `unless` can never match: {cause}'


def _contradictions(match: Match) -> Iterator[str]:
    choices, nothing = choices_of(match), Choices()
    for key, each in choices.items():
        if any(ends.high is not None and (ends.low or 0) > ends.high for ends in each.ranges):
            yield f"in its range of {key}, min is above max; swap them"
        if each.patterns and all(text.startswith("^") for text in each.patterns):
            yield f'"{each.patterns[0]}" looks like a regular expression; write a pattern with *, ? and [a-z]'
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
    for name in match.scheduler:
        known = {*registry.get(name).spellings, *registry.get(name).settable}
        for key in PLACE_KEYS:
            if known and key in choices and key not in known and not choices[key].absent:
                yield f"{traits_of(name).title} has no {key}; drop that key, or name the other scheduler"


def _other_causes(rule: Rule) -> Iterator[str]:
    if rule.unless and covers(rule.unless, rule.match):
        yield "its `unless` exempts every job that it matches; narrow that"
    if dict(rule.match.texts).get("update") == ("true",) and (rule.after_sizing or not _may_judge(rule)):
        yield "an update is only rejected or warned of; give it `reject`, `require`, `warn`, `min` or `max`"


def _may_judge(rule: Rule) -> bool:
    return bool(rule.reject or rule.require or rule.warn) or rule.actions.has_bounds or rule.only_sets_mode


def _emptied_queue(rule: Rule, routes: list[Rule], entered: set[str]) -> Iterator[str]:
    """The other rules see a job only where `set` has put it."""
    queues = rule.match.queue
    if rule.sets or not queues or not all(map(is_exact, queues)) or any(each in entered for each in queues):
        return
    if dict(rule.match.texts).get("update") or any("{" in each for each in entered):
        return
    for route in routes:
        enforced = route.mode != "shadow" and not route.unless and not route.after_sizing
        if enforced and route.match.queue and covers(route.match, rule.match):
            yield f'rule "{route.name}" first sends all such jobs to {dict(route.sets)["queue"][0]}; match that queue'
