"""Masks text from users and files, so that it cannot move a terminal's cursor, turn a line round or forge one."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, TextIO

_UNDECODED = range(0xDC80, 0xDD00)  # where Python keeps the bytes that are not UTF-8
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Block(str):
    """Masked text whose line breaks are jobfit's own, such as a table."""


def one_line(text: str) -> str:
    """Return the text with a space for each line break, and a ? for each control or format character."""
    return text if text.isprintable() else "".join(map(_shown, text))


def _shown(character: str) -> str:
    if character.isprintable():
        return character
    if character == "\n" or unicodedata.category(character) == "Zs":
        return " "
    return f"\\x{ord(character) & 0xFF:02x}" if ord(character) in _UNDECODED else "?"


def encodable(text: str) -> str:
    """Return the text with each byte that was not UTF-8 written like \\xf6, so that any file or database takes it."""
    return text if text.isascii() else _SURROGATE.sub(lambda found: _shown(found[0]), text)


def lines(parts: Iterable[str], separator: str = "\n") -> Block:
    """Join the parts, with each masked and kept to one line unless it is a `Block`."""
    return Block(separator.join(part if isinstance(part, Block) else one_line(part) for part in parts))


def printable(text: str) -> Block:
    """Mask text whose line breaks are all to be kept. Where a user's text may have one, use `lines`."""
    return lines(text.split("\n"))


class MaskedOutput:
    """A text stream that masks all that is written to it, but for the ends of its lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\r\n".join(map(printable, text.split("\r\n"))))  # CSV ends its rows so
        return len(text)

    def writelines(self, texts: Iterable[str]) -> None:
        self.write("".join(texts))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LogFormatter(logging.Formatter):
    """Writes each message masked and on one line, with any traceback indented below it."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))

    def formatException(self, details: Any) -> str:
        return lines(f"    {line}" for line in super().formatException(details).split("\n"))


def start_log(service: str) -> None:
    """Send this process's log to stderr, with the service's name before each message."""
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(f"jobfit {service}: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
