"""The keys of a rule that say where a job goes, and whether it may."""

from __future__ import annotations

import re
from typing import Any, Optional

from esub.policy.action_keys import refuse_what_lsf_cuts, template
from esub.policy.condition_keys import refuse_commas
from esub.policy.model import ABSENT_WORD, GIVEN_KEYS
from jobcore.site.shapes import BOOLEAN, COUNT, TEXT, Key, Shape, choice, mapping, several, then
from jobcore.site.strict_yaml import Node

REFUSED = "The site does not take such a job."  # for `reject: true` with no message
_MAX_TEXT = 1000


def _value(pattern: str, expected: str, *placeholders: str) -> Shape[str]:
    def read(node: Node) -> str:
        refuse_what_lsf_cuts(node)
        refuse_commas(node)
        text = template(node, *placeholders) if placeholders else node.text()
        filled = re.sub(r"\{\w+\}", "x", text) if placeholders else text
        if not re.fullmatch(pattern, filled) or text.lower() == ABSENT_WORD or len(text) > _MAX_TEXT:
            raise node.error(f'"{text[:60]}" cannot be set here; write {expected}')
        return text

    return Shape(read, TEXT.schema)


def _one(shape: Shape[Any]) -> Shape[tuple[str, ...]]:
    return then(shape, lambda value, node: (str(value).lower() if isinstance(value, bool) else str(value),))


def _sets(fields: dict[str, tuple[str, ...]], node: Node) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if not fields:
        raise node.error("write it like {queue: gpu}")
    return tuple(fields.items())


def _said(node: Node) -> str:
    text = node.text().strip()
    if not text or text.lower() in ("true", "yes", "on", "false", "no", "off"):
        raise node.error("write what the user is to read. To exempt some jobs from a rule, give that rule an `unless`")
    if len(text) > _MAX_TEXT:
        raise node.error(f"a message may have {_MAX_TEXT} characters; shorten it")
    return text


def _rejection(node: Node) -> Optional[str]:
    return REFUSED if node.text().lower() in ("true", "yes", "on") else _said(node)


_NAME = _value(r"[^\s,{}]+", "one name", "project", "user")
_COMMAND = _value(r".+", "a command", "user")
_LICENCE = _value(r"[\w.@-]+(:[1-9]\d{0,8})?", "a licence, such as matlab or matlab:2")
_SET = {
    "queue": Key("queue", several(_NAME), "One queue or partition, or a list of them"),
    "qos": Key("qos", _one(_NAME), "Slurm's QOS"),
    "project": Key("project", _one(_NAME), "The project or account. It may hold {project} and {user}"),
    "constraint": Key("constraint", several(_value(r"[\w.-]+", "a feature's name")), "Added to the job's own"),
    "licences": Key("licences", several(_LICENCE), "NAME or NAME:COUNT, beside the job's others"),
    "exclusive": Key("exclusive", _one(BOOLEAN), "Whether the job has whole nodes"),
    "app": Key("app", _one(_NAME), "LSF's application profile"),
    "wckey": Key("wckey", _one(_NAME), "Slurm's wckey"),
    "mail": Key("mail", _one(_NAME), "The address for the job's mail. It may hold {user}"),
    "advance_reservation": Key("advance_reservation", _one(_NAME), "Slurm's --reservation"),
    "switches": Key("switches", _one(COUNT), "Slurm's --switches"),
    "admin_comment": Key("admin_comment", _one(_value(r".+", "some text", "project", "user")), "Slurm's"),
    "pre_exec": Key("pre_exec", _one(_COMMAND), "LSF's -E"),
    "post_exec": Key("post_exec", _one(_COMMAND), "LSF's -Ep"),
}
ADMISSION = {  # the fields are those of Rule
    "set": Key("sets", then(mapping(_SET), _sets), "Where the job goes. It is applied first, once"),
    "require": Key("require", several(choice(*GIVEN_KEYS)), "Rejects a job that does not give all of these"),
    "reject": Key("reject", Shape(_rejection, TEXT.schema), "Rejects the job, with this text"),
    "warn": Key("warn", Shape(_said, {"type": "string"}), "Lets the job through, with this text on stderr"),
}
