"""The keys of an entry of `examples:`."""

from __future__ import annotations

import shlex
from typing import Any

from esub.policy.model import ABSENT_WORD, PLACE_KEYS, Example
from jobcore.resources import ABSENT
from jobcore.schedulers import traits
from jobcore.site.shapes import BOOLEAN, COUNT, DURATION, SIZE, TEXT, TEXTS, Key, Shape, mapping, then, word_or
from jobcore.site.strict_yaml import Node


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
