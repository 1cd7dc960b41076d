"""Applies the `set` of some rules to a request."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Optional

from esub.policy.model import Rule
from esub.request import Request, has_open_alternatives, required_features
from esub.scheduler import registry
from jobcore.codec import changed
from jobcore.records import Move

_ADDED = ("constraint", "licences")  # each rule adds its own; of any other key, the last rule's wins
_NOT_RECORDED = ("pre_exec", "post_exec")  # a user's own command
_PLAIN_NAME = re.compile(r"[\w.@+-]{1,200}")
_MAX_RECORDED = 200
_NO_NAME = "the job names no project, or that or its user has more than letters, digits and .@+-_"
_WHOLE_NODES = "it is given whole nodes"
_TEXTS: dict[str, Callable[[Request], Optional[str]]] = {
    "queue": lambda request: None if request.placement.by_default else ",".join(request.placement.queues),
    "qos": lambda request: request.placement.qos,
    "project": lambda request: request.project,
    "constraint": lambda request: request.placement.constraint,
    "licences": lambda request: ",".join([f"{name}:{count}" for name, count in request.placement.licences]),
    "exclusive": lambda request: "true" if request.placement.exclusive else "false",
}


def apply_sets(request: Request, rules: Sequence[Rule], user: str) -> tuple[Request, tuple[Move, ...], tuple[str, ...]]:
    """Apply the rules' `set`. Return the moved request, its moves, and notes on what could not be set."""
    last = {key: rule.name for rule in rules for key, _ in rule.sets}
    wishes = [(key, values, rule) for rule in rules for key, values in rule.sets]
    placed, moves, notes = request, [], []
    for key, templates, rule in wishes:
        if key not in _ADDED and last[key] != rule.name:
            continue
        before, values = text_of(placed, key), _filled(templates, key, request, user)
        moved = _with(placed, key, values) if values else placed
        if values and text_of(moved, key) == before:
            continue
        obstacle = _obstacle(request, key)
        if obstacle or not values:
            notes.append(f'{key} left alone by rule "{rule.name}": {obstacle or _NO_NAME}')
            continue
        shown = "its own" if before and key in _NOT_RECORDED else before
        after = text_of(moved, key) or ""
        moves.append(Move(key, shown[:_MAX_RECORDED] if shown else None, after[:_MAX_RECORDED], rule.name))
        placed = moved
    return placed, tuple(moves), tuple(notes)


def describe_move(move: Move) -> str:
    return f"{move.before or 'absent'} -> {move.after or 'absent'}"


def text_of(request: Request, key: str) -> Optional[str]:
    """Return what the request gives for one of the keys under `set`."""
    read = _TEXTS.get(key)
    return (read(request) if read else dict(request.placement.options).get(key)) or None


def _obstacle(request: Request, key: str) -> Optional[str]:
    if key not in registry.get(request.scheduler).settable:
        return f"jobfit cannot set that on {request.traits.title}"
    return dict(request.placement.fixed).get(key)


def _filled(templates: tuple[str, ...], key: str, request: Request, user: str) -> Optional[tuple[str, ...]]:
    """Fill in the placeholders. Return None if one has no value that is safe in every option."""
    names = {"{user}": user, "{project}": request.project or request.default_project or ""}
    values = []
    for text in templates:
        if key == "project" and "{project}" in text:  # a project that fits the template already is not wrapped again
            own = names["{project}"]
            text = own if own and fnmatch.fnmatchcase(own, re.sub(r"\{\w+\}", "?*", text)) else text
        if any(placeholder in text and not _PLAIN_NAME.fullmatch(name) for placeholder, name in names.items()):
            return None
        values.append(text.replace("{user}", user).replace("{project}", names["{project}"]))
    return tuple(values)


def _with(request: Request, key: str, values: tuple[str, ...]) -> Request:
    place, value = request.placement, values[0]
    if key == "project":
        return changed(request, project=value)
    if key == "exclusive":
        return _with_exclusive(request, value == "true")
    if key == "queue":
        place = changed(place, queues=values, by_default=False)
    elif key == "qos":
        place = changed(place, qos=value)
    elif key == "constraint":
        own = place.constraint or ""
        added = [name for name in values if name not in required_features(own)]
        bound = f"({own})" if added and has_open_alternatives(own) else own
        constraint = "&".join(filter(None, [bound, *added]))
        place = changed(place, constraint=constraint, features=(*place.features, *added))
    elif key == "licences":
        counts = dict(place.licences)
        for name, _, count in (text.partition(":") for text in values):
            counts[name] = int(count) if count else counts.get(name, 1)
        place = changed(place, licences=tuple(counts.items()))
    elif key == "admin_comment":
        own = dict(place.options).get(key, "")
        place = changed(place, options=_options(request, key, own if value in own else f"{own} {value}".strip()))
    else:
        place = changed(place, options=_options(request, key, value))
    return changed(request, placement=place, holds_licence=request.holds_licence or key == "licences")


def _options(request: Request, key: str, value: str) -> tuple[tuple[str, str], ...]:
    return tuple({**dict(request.placement.options), key: value}.items())


def _with_exclusive(request: Request, exclusive: bool) -> Request:
    """Give the job whole nodes or take them away. With whole nodes it keeps its request, as less saves nothing."""
    if exclusive == request.placement.exclusive:
        return request
    place = changed(request.placement, exclusive=exclusive)
    if exclusive:
        return changed(request, placement=place, keeps_request=request.keeps_request or _WHOLE_NODES)
    if request.if_shared is None:
        return changed(request, placement=place)
    resources, notation = request.if_shared
    return changed(request, placement=place, resources=resources, notation=notation, keeps_request=None, if_shared=None)
