"""Strict YAML for the admin's files.

Every value stays text, with its file and line, until the reader of its key says what it is. That
avoids YAML 1.1's guesses, which turn 12:00:00 into 43200 and a queue named "no" into false.
"""

from __future__ import annotations

import codecs
import difflib
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Optional, TypeVar, Union

import yaml

from jobcore import units
from jobcore.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 12
MAX_VALUES = 200_000

T = TypeVar("T")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPOGRAPHIC = re.compile(r"[\u00a0\u200b\u2018\u201c\u201d]|(?<!\w)\u2019|\u2019(?!\w)")  # but no apostrophe in a word
_OTHER_WORDS = {  # the schedulers' words for jobfit's
    **{"partition": "queue", "account": "project", "nodes": "hosts", "time": "walltime", "mem": "memory"},
    **{"gres": "gpus", "features": "constraint", "cwd": "workdir", "nodelist": "host_list", "cores": "cpus"},
}


@dataclass(frozen=True)
class Node:
    """A YAML value with its file and line. Each reader raises an InputError that names them."""

    value: Union[str, list[Node], dict[str, Node], None]
    file: str
    line: int
    context: str = ""

    def error(self, cause: str) -> InputError:
        """Return an error to raise, with this value's file, line and context before `cause`."""
        return InputError(f"{self.file}:{self.line}: {self.context}{cause}")

    def entries(self) -> dict[str, Node]:
        """Read a mapping whose keys are the admin's own names."""
        if self.value is None:
            return {}
        if isinstance(self.value, list):
            raise self.error("expected keys and values, and not a list; write it like {key: value, other: value}")
        if not isinstance(self.value, dict):
            raise self.error("expected keys and values; write `key: value`, with a space after the colon")
        return {key: Node(n.value, n.file, n.line, f"{self.context}{key}: ") for key, n in self.value.items()}

    def section(self, *allowed: str) -> Section:
        """Read a mapping that may have only the `allowed` keys."""
        entries = self.entries()
        for key, node in entries.items():
            if key not in allowed:
                is_text = node.value is None and re.search(r"[ .!]", key)
                remedy = "put text that holds a comma in quotes" if is_text else suggest(key, allowed)
                raise replace(node, context=self.context).error(f'unknown key "{key}"; {remedy}')
        return Section(entries)

    def items(self) -> list[Node]:
        """Read the entries of a list. An empty value counts as an empty list."""
        if self.value is None:
            return []
        if not isinstance(self.value, list):
            raise self.error("expected a list; start each entry with `- `")
        return [Node(n.value, n.file, n.line, self.context) for n in self.value]

    def text(self) -> str:
        if self.value is None:
            raise self.error("the value is missing; give one, or leave the key out")
        if not isinstance(self.value, str):
            raise self.error("expected one value; put it in quotes if it starts with [ or {")
        return self.value

    def texts(self) -> tuple[str, ...]:
        """Read one text or a list of texts."""
        if self.value == []:
            raise self.error("the list is empty; add an entry, or leave the key out")
        return tuple(node.text() for node in self.items()) if isinstance(self.value, list) else (self.text(),)

    def parse(self, parser: Callable[[str], T]) -> T:
        """Parse the text, and turn the parser's ValueError into an error with the file and line."""
        try:
            return parser(self.text())
        except ValueError as error:
            raise self.error(str(error)) from None

    def choice(self, *words: str) -> str:
        """Return the one of `words` that the text names, in any case. `false` and `no` also mean `off`."""
        text = self.text()
        meant = "off" if _BOOLEANS.get(text.lower()) is False else text.lower()
        for word in words:
            if word.lower() == meant:
                return word
        raise self.error(f'"{text}" is not allowed here; {suggest(text, words)}')

    def boolean(self) -> bool:
        if self.text().lower() not in _BOOLEANS:
            raise self.error(f'"{self.text()}" is neither true nor false; write one of those')
        return _BOOLEANS[self.text().lower()]

    def count(self) -> int:
        """Read a whole number above 0."""
        if not re.fullmatch(r"\d{1,9}", self.text(), re.A) or int(self.text()) == 0:
            raise self.error(f'"{self.text()}" is not a whole number above 0; write it like 16')
        return int(self.text())

    def share(self) -> float:
        """Read a percentage from 0% to 100%, as a fraction of 1."""
        match = re.fullmatch(r"(\d{1,3}(?:\.\d{1,6})?) ?%", self.text(), re.A)
        if not match or float(match[1]) > 100:
            raise self.error(f'"{self.text()}" is not a share from 0% to 100%; write it like 10%, with the sign')
        return float(match[1]) / 100

    def mib(self) -> int:
        return self.parse(units.parse_mib)

    def seconds(self) -> int:
        return math.ceil(self.parse(units.parse_seconds))

    def word_or_mib(self, *words: str) -> Union[str, int]:
        """Read one of `words`, or a size in MiB."""
        if re.match(r"[\d.]", self.text()):
            return self.mib()
        if self.text().lower() not in words:
            raise self.error(f'"{self.text()}" is not allowed here; {suggest(self.text(), (*words, "a size"))}')
        return self.text().lower()


@dataclass(frozen=True)
class Section:
    """A mapping whose keys have been checked. Its readers give a default or None for an absent key."""

    nodes: dict[str, Node]

    def get(self, key: str, read: Callable[[Node], T], default: T) -> T:
        return read(self.nodes[key]) if key in self.nodes else default

    def optional(self, key: str, read: Callable[[Node], T]) -> Optional[T]:
        return read(self.nodes[key]) if key in self.nodes else None


def suggest(word: str, allowed: Collection[str]) -> str:
    """Return the remedy for an unknown word: the closest allowed one, or else a list of them all."""
    spellings = {known.lower(): known for known in allowed}
    if (meant := _OTHER_WORDS.get(word.lower())) in spellings:
        return f'did you mean "{meant}"?'
    close = difflib.get_close_matches(word[:64].lower().replace("-", "_"), list(spellings), n=1)
    return f'did you mean "{spellings[close[0]]}"?' if close else f"use one of: {', '.join(allowed)}"


def load(path: Path) -> Node:
    """Read a file of one YAML document. Raises InputError with the line and a remedy."""
    text = _read(path)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        return _Composer(str(path), yaml.parse(text, Loader=loader)).document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain_syntax(path, text, error)) from None
    except yaml.YAMLError:
        stray = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, stray.start() if stray else 0) + 1
        raise InputError(f"{path}:{line}: a control character is not YAML; remove it") from None


def _read(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB; use lists and patterns to shorten it")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    # Text pasted from a web page or a word processor brings these, and they would end up inside names.
    for number, content in enumerate(text.splitlines(), 1):
        if stray := _TYPOGRAPHIC.search(content.partition("#")[0]):
            raise InputError(
                f"{path}:{number}: U+{ord(stray[0]):04X} is a typographic quote or space; type a plain one"
            )
    return text


def _explain_syntax(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    index = mark.line if mark else 0
    content = "".join(text.splitlines()[index : index + 1])
    if "\t" in content[: len(content) - len(content.lstrip())]:
        remedy = "indent with spaces, not tabs"
    elif "nesting" in (error.problem or ""):
        remedy = f"it is nested more than {MAX_DEPTH} deep, so check the brackets"
    elif "alias" in (error.context or ""):
        remedy = "put a pattern that starts with * in quotes"
    elif error.context_mark and error.context_mark.line != index:
        remedy = f"check indentation, quotes and brackets from line {error.context_mark.line + 1} on"
    else:
        remedy = "check indentation and brackets, and put quotes around text that holds : # [ ] { } or *"
    return f"{path}:{index + 1}: not valid YAML: {error.problem}; {remedy}"


class _Composer:
    """Builds nodes from parser events, so that the limits apply before anything large is built."""

    def __init__(self, file: str, events: Iterable[Any]) -> None:
        self._file = file
        self._events: Iterator[Any] = iter(events)
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._values = 0

    def document(self) -> Node:
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if node.value is not None and root is not None:
                    raise node.error("a second YAML document starts here; remove the `---` line")
                root = root if node.value is None else node
        return root or Node(None, self._file, 1)

    def _node(self, event: Any, depth: int) -> Node:
        here = Node(None, self._file, event.start_mark.line + 1)
        if depth > MAX_DEPTH:
            raise here.error(f"nested more than {MAX_DEPTH} deep; no setting needs that, so check the brackets")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f'"*{event.anchor}" names no anchor; put a pattern that starts with * in quotes')
            node, size = self._anchors[event.anchor]
            self._count(here, size)
            return node
        if event.tag:
            raise here.error(
                f'"{event.tag}" is a YAML tag, and none is used here; put text that starts with ! in quotes'
            )
        before = self._values
        self._count(here, 1)
        node = Node(self._value(event, depth), here.file, here.line)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _value(self, event: Any, depth: int) -> Union[str, list[Node], dict[str, Node], None]:
        if isinstance(event, yaml.ScalarEvent):
            return None if not event.style and event.value in ("", "~", "null") else str(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return list(self._children(depth))
        mapping: dict[str, Node] = {}
        children = self._children(depth)
        for key in children:
            name = key.text()
            if name in mapping:
                raise key.error(f'duplicate key "{name}", first given on line {mapping[name].line}; keep one')
            mapping[name] = Node(next(children).value, key.file, key.line)
        return mapping

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _count(self, here: Node, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise here.error(f"more than {MAX_VALUES} values, with aliases expanded; use patterns to shorten it")
