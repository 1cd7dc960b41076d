"""Finds routes that lead in a circle.

`set` is applied once, so no job goes round for ever. But with rules from queue A to B and from B to A, a job that asks
for B is sent to A, and no admin means that.
"""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from esub.policy.model import Policy, Rule
from jobfit.admin.lint.conditions import covers, exclude_each_other, is_exact

_MOST_STEPS = 50_000  # of the search, for each key


class _Step(NamedTuple):
    position: int
    rule: Rule
    sources: tuple[str, ...]  # none for a rule that takes a job from anywhere
    target: str


def find(policy: Policy) -> Iterator[str]:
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
