"""Reads policy.yaml and the conf.d beside it."""

from __future__ import annotations

import hashlib
import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from esub.policy.keys import ACTIONS, ADMISSION, ENVIRONMENT, MATCH, REFUSED
from esub.policy.model import ABSENT_WORD, PLACE_KEYS, Actions, Example, Policy, Rule, policy_files
from jobcore import codec
from jobcore.errors import InputError
from jobcore.resources import ABSENT
from jobcore.schedulers import traits
from jobcore.site import strict_yaml
from jobcore.site.shapes import (
    BOOLEAN,
    COUNT,
    DURATION,
    SIZE,
    TEXT,
    TEXTS,
    Key,
    Shape,
    choice,
    list_of,
    mapping,
    then,
    word_or,
)
from jobcore.site.strict_yaml import Node

MAX_FILES = 100
MAX_RULES = 10_000
_ACTION_FIELDS = frozenset(field.name for field in fields(Actions))


def load_policy(path: Path) -> Policy:
    """Read the policy and its conf.d.

    A later file sets `mode` and `notices` anew, adds rules, and replaces in place a rule of the same name.
    """
    policy, rules = Policy(), dict[str, Rule]()
    files = policy_files(path)
    if len(files) > MAX_FILES:
        raise InputError(f"{files[-1].parent}: more than {MAX_FILES} files; join some of them")
    for file in files:
        document = strict_yaml.load(file)
        if file == path and document.value is None:
            raise document.error("the policy is empty; write `mode: off` if it is meant to do nothing")
        top = POLICY.read(document)
        rules.update(top.pop("rules", {}))
        if len(rules) > MAX_RULES:
            raise document.entries()["rules"].error(
                f"more than {MAX_RULES} rules; match lists of users or queues instead"
            )
        policy = replace(policy, examples=(*policy.examples, *top.pop("examples", ())), **top)
    policy = replace(policy, rules=tuple(rules.values()))
    return replace(policy, version=hashlib.sha256(codec.dumps(replace(policy, examples=())).encode()).hexdigest()[:12])


def _rules(listed: Node) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    lines: dict[str, int] = {}
    for node in listed.items():
        named = node.entries().get("name")
        name = named.text() if named else f"{Path(node.file).name}:{node.line}"
        while not named and name in lines:  # several on one line
            name += "+"
        if name in lines:
            raise replace(node, context="").error(f'rule "{name}" is already defined on line {lines[name]}; rename one')
        lines[name] = node.line
        rules[name] = _rule(name, replace(node, context=f'rule "{name}": '))
    return rules


def _rule(name: str, node: Node) -> Rule:
    values: dict[str, Any] = {**_RULE.read(node), "name": name}
    actions = Actions(**{field: values.pop(field) for field in _ACTION_FIELDS & values.keys()})
    rule, keys = Rule(**values, actions=actions), node.entries()
    if rule.reject == REFUSED and rule.message:
        rule = replace(rule, reject=rule.message)
    elif "message" in keys and not keys.keys() & {"max", "min", "require"}:
        raise keys["message"].error('this belongs to the caps of the same rule; add "max" here, "min" or "require"')
    if "over_max" in keys and not keys.keys() & {"max", "min"}:
        raise keys["over_max"].error('this belongs to the caps of the same rule; add "max" here, or "min"')
    if rule.only_sets_mode and rule.mode is None:
        raise node.error('it does nothing; give it an action, such as "reservation: predicted", or a mode')
    if rule.unless and not (rule.unless.keys() or rule.unless.granted):
        raise keys["unless"].error("it is empty, so every job would be exempt; fill it in, or leave it out")
    others = keys.keys() - {"name", "match", "unless", "mode", "set", "warn"}
    if rule.after_sizing and (others or not rule.admits):
        raise node.error("`granted` is known only once a job is sized, so this rule can only `set` or `warn`; split it")
    return rule


def _example(fields: dict[str, Any], node: Node) -> Example:
    *commands, last = traits.submit_commands()
    if not fields.get("argv") or fields["argv"][0] not in (*commands, last):
        raise node.error(f'an example needs "submit", with a {", ".join(commands)} or {last} command line')
    return Example(where=f"{node.file}:{node.line}", **fields)


def _pairs(keys: dict[str, Key]) -> Shape[tuple[tuple[str, Any], ...]]:
    return then(mapping(keys), lambda fields, node: tuple(fields.items()))


_GRANTED = {
    key: Key(field, word_or(shape, (ABSENT_WORD,), ABSENT), "A value, or absent")
    for key, field, shape in (
        ("cpus", "cpus", COUNT),
        ("hosts", "hosts", COUNT),
        ("reservation", "reservation_mib", SIZE),
        ("limit", "limit_mib", SIZE),
        ("walltime", "walltime_s", DURATION),
        ("gpus", "gpus", COUNT),
    )
}
_PLACE = word_or(then(TEXTS, lambda texts, node: ",".join(texts)), (ABSENT_WORD,), None)
EXAMPLE = then(
    mapping(
        {
            "submit": Key("argv", Shape(lambda node: tuple(node.parse(shlex.split)), TEXT.schema), "A command line"),
            "user": Key("user", TEXT, "Who submits it"),
            "groups": Key("groups", TEXTS, "That user's groups"),
            "granted": Key("granted", _pairs(_GRANTED), "What it is to get"),
            "placement": Key(
                "placement", _pairs({key: Key(key, _PLACE, "A value, or absent") for key in PLACE_KEYS}), "Where to"
            ),
            "rejected": Key("rejected", BOOLEAN, "Whether it is to be rejected"),
            "warned": Key("warned", BOOLEAN, "Whether it is to get a warning"),
            "says": Key("says", TEXT, "A part of the rejection, or of a warning"),
        }
    ),
    _example,
)


_MODE = choice("off", "shadow", "enforce")
_RULE = mapping(
    {
        "name": Key("name", TEXT, "Shown in explanations and rejections"),
        "match": Key("match", MATCH, "The jobs that the rule is for: those that meet every key"),
        "unless": Key("unless", MATCH, "The jobs that are exempt: those that meet every key"),
        "mode": Key("mode", _MODE, "For this rule's actions, or in a rule with none, for the whole job"),
        **ADMISSION,
        **ACTIONS,
        "over_max": Key("clamp", then(choice("reject", "clamp"), lambda word, _: word == "clamp"), "For max and min"),
        "message": Key("message", TEXT, "For a job that this rule's max, min or require rejects"),
        "environment": Key("environment", ENVIRONMENT, "Variables for the job. They may hold {decision} and {user}"),
    }
)
POLICY = mapping(
    {
        "mode": Key("mode", _MODE, "shadow only records what the rules would do"),
        "notices": Key("notices", BOOLEAN, "Whether a user at a terminal is told of a change"),
        "rules": Key("rules", Shape(_rules, list_of(_RULE.schema)), "All that match a job apply"),
        "examples": Key(
            "examples",
            Shape(lambda node: tuple(map(EXAMPLE.read, node.items())), list_of(EXAMPLE.schema)),
            "Submissions that `jobfit check` tries",
        ),
    }
)
