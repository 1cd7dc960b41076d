"""Reads a text file as numbered lines, once and in little memory, whether or not it is compressed."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jobcore.errors import InputError

MAX_BYTES = 32 << 30  # unpacked
MAX_LINE = 1 << 20
MAX_BLANK_LINES = 1_000_000  # beyond one for each line of text
MAX_PACKING, ANY_PACKING_BYTES = 200, 4 << 20  # a file of more bytes may be packed by at most this factor
HEAD, HEAD_SIZE = 500, 4 << 20  # the lines that tell the format
_BLOCK = 1 << 16
_PACKINGS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"\xfd7zXZ": lzma.LZMAFile,
    b"BZh": bz2.BZ2File,
}
_NOT_TEXT = "not a text file; give plain text, or that packed with gzip, xz or bzip2"
_OTHER_FILES = {
    b"PK\x03\x04": "a spreadsheet or zip file; save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or pipe it from zstdcat and give - as the file",
}
_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*(?:"|\}|$)|\s*\[\s*\]?\s*$')
# What may stand before JSON: a comment, or a complaint that was saved with 2>&1.
_PREAMBLE = re.compile(r"#|[\w./-]+: (?:warning|error|info|debug\d?|verbose): ", re.I)
Line = tuple[int, str]


class Lines:
    """The lines of a file that are not blank. `head` holds the first of them, to tell the format by.

    For JSON, `head` holds only the first line, and `pieces` yields the whole text.
    """

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path, self._text, self.is_json = path, text, False
        self._rest = itertools.chain.from_iterable(self._blocks())
        self.head: list[Line] = []
        size = 0
        for entry in self._rest:
            self.head.append(entry)
            size += len(entry[1])
            if len(self.head) == HEAD or size >= HEAD_SIZE:
                break
        if not self.head:
            raise InputError(f"{path}: the file is empty; check the command that wrote it")
        if any("\0" in line for _, line in self.head[:3]):
            raise InputError(f"{path}: {_NOT_TEXT}")
        if self.is_json:
            self.head = self.head[-1:]

    def __iter__(self) -> Iterator[Line]:
        return itertools.chain(self.head, self._rest)

    def pieces(self) -> Iterator[str]:
        """Yield the text of a file of JSON, whose lines may have any length."""
        yield self.head[0][1]
        yield from iter(lambda: self._text.read(MAX_LINE), "")

    def _blocks(self) -> Iterator[Iterable[Line]]:
        """Yield the lines that are not blank, many at a time, and stop after one that starts JSON."""
        count, blank, may_be_json = 0, 0, True
        while text := ("" if may_be_json else self._text.read(_BLOCK)) + self._text.readline(MAX_LINE):
            if may_be_json and _JSON.match(text[:4096]):
                self.is_json = True
                yield [(count + 1, text)]
                return
            lines = text.removesuffix("\n").split("\n")
            if "\x1a" in text:  # the end of a file under DOS
                lines = [line.rstrip("\x1a") for line in lines]
            first, count = count + 1, count + len(lines)
            if len(lines[-1]) >= MAX_LINE:
                raise InputError(f"{self.path}:{count}: the line is over 1 MiB long; is this the right file?")
            kept = list(itertools.compress(enumerate(lines, first), map(str.strip, lines)))
            blank += len(lines) - len(kept)
            if blank - (count - blank) > MAX_BLANK_LINES:
                raise InputError(f"{self.path}:{count}: over {MAX_BLANK_LINES:,} blank lines; take them out")
            may_be_json = may_be_json and (not kept or bool(_PREAMBLE.match(text)))
            yield kept


class _Counted(io.RawIOBase):
    """The bytes of a file or a pipe, up to MAX_BYTES."""

    def __init__(self, path: Path, source: Any) -> None:
        self._path, self._source, self.size = path, source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._source.readinto(buffer)
        self.size += count
        _check_size(self._path, self.size)
        return count


class _Unpacked(_Counted):
    """The bytes that a packed file holds, as long as they are in proportion to it."""

    def __init__(self, path: Path, source: Any, unpack: Callable[[Any], Any]) -> None:
        self._packed = _Counted(path, source)
        super().__init__(path, unpack(self._packed))

    def readinto(self, buffer: Any) -> int:
        try:
            count = super().readinto(buffer)
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            raise InputError(f"{self._path}: its packed data is damaged ({error}); copy it again") from None
        if self.size > max(ANY_PACKING_BYTES, MAX_PACKING * self._packed.size):
            raise InputError(
                f"{self._path}: it unpacks to over {MAX_PACKING} times its size; check it, and unpack it first"
            )
        return count


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: it holds over {MAX_BYTES >> 30} GiB; split it, or give a shorter period")


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    """Open a plain or packed file, or standard input for `-`. A byte that is not UTF-8 is kept, as in a file's name."""
    with open("/dev/stdin" if str(path) == "-" else path, "rb") as file:
        _check_size(path, os.fstat(file.fileno()).st_size)
        unpack = next((each for magic, each in _PACKINGS.items() if file.peek(8).startswith(magic)), None)
        data = io.BufferedReader(_Unpacked(path, file, unpack) if unpack else _Counted(path, file), _BLOCK)
        start = data.peek(4)[:4]
        for magic, what in _OTHER_FILES.items():
            if start.startswith(magic):
                raise InputError(f"{path}: this is {what}")
        try:
            yield Lines(path, io.TextIOWrapper(data, json.detect_encoding(start), "surrogateescape"))
        except UnicodeDecodeError:
            raise InputError(f"{path}: {_NOT_TEXT}") from None
