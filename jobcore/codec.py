"""Frozen dataclasses to JSON values and back.

A field's key is its name, unless its class lists another in `STORED_AS`.
A field at its default is left out, and an unknown key is ignored, so a field with a default can be added
without a new format version. A released default must therefore never change.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import typing
from collections.abc import Callable
from typing import Any, Optional, TypeVar, Union

T = TypeVar("T")
_PLAIN = (str, int, float, bool, type(None))


def _fields(value: Any) -> Any:
    """Return the JSON value of an enum or a dataclass, which the JSON encoder does not know."""
    kind: Any = type(value)
    layout = _layout(kind)
    if layout is None:
        return value.value
    fields, written = value.__dict__, {}
    for name, key, default, is_singleton in layout:
        # Comparing two dataclasses is slow, so it is left to the last.
        if (item := fields[name]) is not default and (is_singleton or item != default):
            written[key] = item
    return written


def decode(kind: type[T], data: Any) -> T:
    """Build a `kind` from JSON values. Raises ValueError if the data does not have its shape."""
    try:
        value: T = _decoder(kind)(data)  # type: ignore[arg-type]
    except (TypeError, AttributeError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None
    return value


# JSONEncoder.encode makes such an encoder anew for each value, which takes as long as encoding a small one.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, _fields, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)


def dumps(value: Any) -> str:
    """Return the JSON of a value, with no spaces."""
    return "".join(_encode(value, 0))


def changed(value: T, **fields: Any) -> T:
    """Copy a dataclass with these fields changed. It is five times as fast as `replace`, and skips `__post_init__`."""
    copy = object.__new__(type(value))
    object.__setattr__(copy, "__dict__", value.__dict__ | fields)
    return copy


def dumps_without(value: Any, *names: str) -> str:
    """Return the JSON of a dataclass without the named fields, which `with_fields` can put in later."""
    fields = _fields(value)
    for name in names:
        fields.pop(name, None)
    return dumps(fields)


def with_fields(text: str, **fields: Any) -> str:
    """Add fields to the JSON of an object that is not empty. A field that is None is left out."""
    added = dumps({name: item for name, item in fields.items() if item is not None})
    return f"{added[:-1]},{text[1:]}" if added != "{}" else text


def loads(kind: type[T], text: Union[str, bytes]) -> T:
    return decode(kind, json.loads(text))


@functools.cache
def _keys(kind: Any) -> tuple[tuple[str, str, Any], ...]:
    """Return the name, the key and the default of each field."""
    stored_as = getattr(kind, "STORED_AS", {})
    return tuple((each.name, stored_as.get(each.name, each.name), each.default) for each in dataclasses.fields(kind))


@functools.cache
def _layout(kind: Any) -> Optional[tuple[tuple[str, str, Any, bool], ...]]:
    """Return `_keys` of a dataclass, each with whether its default equals only itself. An enum has None."""
    if issubclass(kind, enum.Enum):
        return None
    return tuple((*field, field[2] is None or field[2] is dataclasses.MISSING) for field in _keys(kind))


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Union:
        return _union_decoder(kind, arguments)
    if origin is tuple:
        parts = [_decoder(argument) for argument in arguments if argument is not ...]
        if arguments[-1] is ...:
            return lambda data: tuple(map(parts[0], data))
        return lambda data: tuple([part(item) for part, item in zip(parts, _of_length(data, len(parts)))])
    if kind in _PLAIN:
        return _union_decoder(kind, (kind,))
    if issubclass(kind, enum.Enum):
        return typing.cast(Callable[[Any], Any], kind)
    hints = typing.get_type_hints(kind)
    fields = {key: (name, _plain_types(hints[name]), _decoder(hints[name])) for name, key, _ in _keys(kind)}

    def decode_fields(data: Any) -> Any:
        values = {}
        for key, item in data.items():
            if key in fields:
                name, plain, decode_field = fields[key]
                values[name] = item if type(item) in plain else decode_field(item)
        return kind(**values)

    return decode_fields


def _plain_types(kind: Any) -> frozenset[type]:
    """Return the types of the JSON values that are of this kind as they are."""
    members = typing.get_args(kind) if typing.get_origin(kind) is Union else (kind,)
    return frozenset([member for member in members if member in _PLAIN] + ([int] if float in members else []))


def _of_length(data: Any, least: int) -> Any:
    if len(data) < least:
        raise TypeError(f"{len(data)} values in place of {least}")
    return data


def _union_decoder(kind: Any, members: tuple[Any, ...]) -> Callable[[Any], Any]:
    plain = _plain_types(kind)
    others = [member for member in members if member not in _PLAIN]
    floats = next((kind for kind in others if isinstance(kind, type) and issubclass(kind, float)), None)
    other = next((_decoder(member) for member in others if member is not floats), None)

    def decode_member(data: Any) -> Any:
        if type(data) in plain:
            return data
        if floats and type(data) is float:  # a type that gives a number its meaning
            return floats(data)
        if other is None:
            raise TypeError(f"unexpected {type(data).__name__}")
        return other(data)

    return decode_member
