"""Reads the commands that set up a case for a program which is told nothing: `ln`, `cp`, `echo`, `sed` and the like."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from esub.signature import arguments, choices, details
from esub.signature.shell import PIPE, basename

PLACERS = frozenset({"ln", "mv", "cp", "rsync"})
NAMES = PLACERS | {"echo", "printf", "sed", "set"}
_MAX_WORDS = 64
_EQUALS = re.compile(r" ?= ?")
_REPLACEMENT = re.compile(r"s([/|#:@])(.{0,200}?)\1(.{0,200}?)\1")
_NAME = re.compile(r"[A-Za-z_]\w*")


class Staged(NamedTuple):
    """What a command sets up. It counts only if a program follows."""

    tokens: Sequence[str]
    data: Sequence[str] = ()  # for the variant
    aliases: Sequence[str] = ()  # a program that is given one of these gets the file as it gets any argument
    as_argument: Sequence[str] = ()  # the tokens in that case


def may_stage(words: Sequence[str], output: str) -> bool:
    """Return whether a command that starts with one of `NAMES` does more than to print a message or set an option."""
    if words[0] in ("echo", "printf"):
        return bool(output) and not output.startswith("/dev/") and not choices.is_written(basename(output))
    return words[0] != "set" or any("=" in word for word in words)  # csh assigns with it


def staged_by(name: str, words: Sequence[str], output: str) -> list[Staged]:
    """Return what one of `NAMES` sets up with these arguments, whose variables are filled in."""
    words = [word for word in words[:_MAX_WORDS] if word[:1] != "-"]
    if name in PLACERS:
        sources, target = (words[:-1], words[-1]) if words[1:] else (words, "")
        return [_placed(source, target) for source in sources if choices.has_name(source)]
    if name == "sed":
        replacements = _REPLACEMENT.findall(" ".join(words))
        words = [f"{''.join(_NAME.findall(old)[:1])}={new}" if "=" not in new else new for _, old, new in replacements]
    elif output != PIPE and len(words) == 1 and words[0].isdigit():  # as in `echo 7 >seed`
        words = [f"{basename(output).partition('.')[0]}={words[0]}"]
    return [_text(words)] if words else []


def _placed(source: str, target: str) -> Staged:
    """Return a file or a directory that is put where a program may look for it."""
    name = details.file_name("", source)
    aliases = [alias for alias in (basename(source.rstrip("/")), basename(target)) if choices.has_name(alias)]
    return Staged([name or arguments.mask_place(source)], (), aliases, [name] if name else [])


def _text(words: Sequence[str]) -> Staged:
    """Return a text that a program may read, whose words count as its arguments would."""
    words = _EQUALS.sub("=", arguments.mask_code(" ".join(words).replace("\\n", " "))).split()[:_MAX_WORDS]
    reduced = arguments.reduce_arguments(words)
    found = details.of_arguments("", words, reduced)
    return Staged([*reduced, *found.telling, *found.files], found.data)
