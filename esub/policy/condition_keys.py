"""The keys of `match` and `unless`."""

from __future__ import annotations

import re
from typing import Any, Optional

from esub.policy.model import ABSENT_WORD, GIVEN_KEYS, MATCH_FIELDS, RANGE_KEYS, Match, Range, Ranges
from esub.request import OPTIONS
from jobcore.schedulers import traits
from jobcore.site.shapes import (
    BOOLEAN,
    COUNT,
    DURATION,
    SIZE,
    TEXTS,
    Key,
    Shape,
    choice,
    either,
    mapping,
    several,
    then,
    word_or,
)
from jobcore.site.strict_yaml import Node

AMOUNTS = {"cpus": COUNT, "memory": SIZE, "hosts": COUNT, "walltime": DURATION, "gpus": COUNT}
_ALWAYS_GIVEN = ("user", "group", "name", "command", "scheduler")  # so "absent" is a name like any other


def refuse_commas(node: Node) -> None:
    """Refuse `a, b` outside brackets, which YAML takes for one name."""
    if isinstance(node.value, str) and re.fullmatch(r"[\w.*-]+(, ?[\w.*-]+)+", node.value):
        raise node.error(f'"{node.value}" would be one name; for several, write [{node.value}]')


def _patterns(patterns: tuple[str, ...], node: Node) -> tuple[str, ...]:
    refuse_commas(node)
    for pattern in patterns:
        if pattern.startswith("!"):
            raise node.error(f'"{pattern}" would match only a name that starts with "!"; put it under `unless`')
        if pattern.count("*") > 8:
            raise node.error("a pattern may hold at most 8 stars; split it")
    return patterns


def _range(amount: Shape[int]) -> Shape[Range]:
    """Return the shape of a range: {min, max}, or one amount that is both."""
    ends = mapping({"min": Key("low", amount, "Included"), "max": Key("high", amount, "Included")})

    def read(node: Node) -> Range:
        if isinstance(node.value, str) and node.value[:1].isdigit():
            return Range(amount.read(node), amount.read(node))
        if not isinstance(node.value, dict) or not node.value:
            raise node.error("write a range with min, max or both, such as {min: 2, max: 8}, or absent")
        return Range(**ends.read(node))

    return Shape(read, either({**ends.schema, "type": "object", "minProperties": 1}, amount.schema))


def _or_none(count: Node) -> int:
    return 0 if count.value == "0" else count.count()


_NUMBER = Shape(_or_none, either({"const": 0}, COUNT.schema))


def _ranges(key: str) -> Shape[tuple[Optional[Range], ...]]:
    amount = AMOUNTS[key] if key in ("memory", "walltime") else _NUMBER
    return several(word_or(_range(amount), (ABSENT_WORD,), None))


def _granted(fields: dict[str, tuple[Optional[Range], ...]], node: Node) -> Ranges:
    if not fields or any(None in ranges for ranges in fields.values()):
        raise node.error("write ranges here, such as {memory: {max: 64GiB}}")
    return tuple((key, tuple(filter(None, ranges))) for key, ranges in fields.items())


def _match(fields: dict[str, Any], node: Node) -> Match:
    if node.value is None:
        raise node.error("it is empty, so every job would match; fill it in, or leave it out")
    own = {key: fields.pop(key) for key in (*MATCH_FIELDS, "interactive", "granted") if key in fields}
    ranges = {key: fields.pop(key) for key in RANGE_KEYS if key in fields}
    texts = {**{key: own.get(key, ()) for key in MATCH_FIELDS if key not in _ALWAYS_GIVEN}, **fields}
    absent = [key for key, patterns in texts.items() if ABSENT_WORD in map(str.lower, patterns)]
    absent += [key for key, each in ranges.items() if None in each]
    if any(each and 0 in (each.low, each.high) for each in ranges.get("gpus", ())):
        absent.append("gpus")
    return Match(
        **own,
        texts=tuple(fields.items()),
        ranges=tuple((key, tuple(filter(None, each))) for key, each in ranges.items() if any(each)),
        absent=tuple(absent),
    )


_PATTERNS = then(TEXTS, _patterns)
_TRUTH = then(BOOLEAN, lambda value, node: (str(value).lower(),))
_PATTERN_HELP = {
    "user": "The submitter",
    "group": "Any of the submitter's groups",
    "queue": "The queue or partition, as named or by default",
    "project": "The project or account that the job names",
    "name": "The job's name",
    "command": "A program's name, or it with its arguments",
    "qos": "The QOS that the job names",
    "gpu_type": "The model of GPU that the job names",
    "constraint": "A feature in its constraint or select, or all of that",
    "licences": "The name of a licence that it asks for",
    "workdir": "Its working directory",
    **dict.fromkeys(OPTIONS, "The scheduler's option of this kind"),
}
_GRANTED = mapping({key: Key(key, _ranges(key), "Once the job is sized") for key in AMOUNTS})
MATCH = then(
    mapping(
        {
            **{key: Key(key, _PATTERNS, text) for key, text in _PATTERN_HELP.items()},
            **{key: Key(key, _ranges(key), "As asked, for the whole job") for key in RANGE_KEYS},
            "scheduler": Key(
                "scheduler",
                Shape(lambda node: (node.choice(*traits.REGISTRY),), choice(*traits.REGISTRY).schema),
                "Whose job it is",
            ),
            "interactive": Key("interactive", BOOLEAN, "srun, salloc or bsub -I"),
            "exclusive": Key("exclusive", word_or(_TRUTH, (ABSENT_WORD,), ("false",)), "Whether it has whole nodes"),
            "update": Key("update", _TRUTH, "true for bmod and scontrol update, false for a submission"),
            "given": Key("given", several(choice(*GIVEN_KEYS)), "Options of which the user typed at least one"),
            "granted": Key("granted", then(_GRANTED, _granted), "For a rule that only sets or warns"),
        }
    ),
    _match,
)
