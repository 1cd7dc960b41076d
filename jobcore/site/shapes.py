"""The shape of a value in an admin's file: how it is read, and its JSON Schema, so that the two cannot differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Optional, TypeVar, Union

from jobcore.site.strict_yaml import Node

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Shape(Generic[T]):
    """A reader and its schema. The schema lets through all that the reader takes, and catches the usual mistakes."""

    read: Callable[[Node], T]
    schema: Schema


class Key(NamedTuple):
    """A key of a mapping. Its value goes to `field`; with no field it is a mapping of further fields."""

    field: Optional[str]
    shape: Shape[Any]
    help: str


def text_like(pattern: str, *examples: str) -> Schema:
    return {"type": "string", "pattern": pattern, "examples": list(examples)}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def words(*allowed: str) -> Schema:
    """Return the schema of these words in any letter case. It allows for YAML 1.1 taking a bare `off` for false."""
    cases = ("".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in word) for word in allowed)
    listed = [*allowed, *([False, "no", "false"] if "off" in allowed else [])]
    return either({"enum": listed}, {"type": "string", "pattern": f"^({'|'.join(cases)})$"})


TEXT = Shape(Node.text, {"type": ["string", "number", "boolean"]})
BOOLEAN = Shape(Node.boolean, either({"type": "boolean"}, words("true", "false", "yes", "no", "on", "off")))
COUNT = Shape(Node.count, either({"type": "integer", "minimum": 1}, text_like("^[0-9]+$")))
SHARE = Shape(Node.share, text_like("^[0-9.]+ ?%$", "10%"))
SIZE = Shape(Node.mib, text_like(r"^\s*[0-9.]+\s*[A-Za-z]+\s*$", "512MiB", "4GiB"))
# YAML 1.1 takes 12:00:00 for a number.
DURATION = Shape(Node.seconds, either(text_like("[0-9].*[A-Za-z:]", "90m", "14d"), {"type": "number", "minimum": 3600}))


def choice(*allowed: str) -> Shape[str]:
    return Shape(lambda node: node.choice(*allowed), words(*allowed))


def one_or_more(schema: Schema) -> Schema:
    return either(schema, {"type": "array", "items": schema, "minItems": 1})


TEXTS = Shape(Node.texts, one_or_more(TEXT.schema))


def several(shape: Shape[U]) -> Shape[tuple[U, ...]]:
    """Return the shape of one value or a list of values."""

    def read(node: Node) -> tuple[U, ...]:
        if node.value == []:
            raise node.error("the list is empty; add an entry, or leave the key out")
        return tuple(map(shape.read, node.items() if isinstance(node.value, list) else [node]))

    return Shape(read, one_or_more(shape.schema))


def word_or(shape: Shape[U], allowed: tuple[str, ...], meaning: V) -> Shape[Union[U, V]]:
    """Return a shape that reads any of the `allowed` words as `meaning`, and all else with `shape`."""

    def read(node: Node) -> Union[U, V]:
        return meaning if isinstance(node.value, str) and node.value.lower() in allowed else shape.read(node)

    return Shape(read, either(words(*allowed), shape.schema))


def then(shape: Shape[U], make: Callable[[U, Node], V]) -> Shape[V]:
    """Return a shape that reads with `shape`, and has `make` check or convert the value."""
    return Shape(lambda node: make(shape.read(node), node), shape.schema)


def mapping(keys: Mapping[str, Key]) -> Shape[dict[str, Any]]:
    """Return the shape of a mapping that may have only these keys. It is read as a dict of their fields."""

    def read(node: Node) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, entry in node.section(*keys).nodes.items():
            field, value = keys[name].field, keys[name].shape.read(entry)
            fields.update(value if field is None else {field: value})
        return fields

    properties = {name: {"description": key.help, **key.shape.schema} for name, key in keys.items()}
    return Shape(read, {"type": ["object", "null"], "properties": properties, "additionalProperties": False})


def record(kind: Callable[..., U], keys: Mapping[str, Key]) -> Shape[U]:
    """Return the shape of a mapping whose fields are the arguments of `kind`."""
    return then(mapping(keys), lambda fields, node: kind(**fields))


def named(shape: Shape[U], make: Callable[[str, U, Node], V]) -> Shape[tuple[V, ...]]:
    """Return the shape of a mapping whose keys are the admin's own names."""
    return Shape(
        lambda node: tuple(make(name, shape.read(entry), entry) for name, entry in node.entries().items()),
        {"type": ["object", "null"], "additionalProperties": shape.schema},
    )


def list_of(schema: Schema) -> Schema:
    return {"type": ["array", "null"], "items": schema}


def document_schema(shape: Shape[Any], title: str) -> dict[str, Any]:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **shape.schema}
