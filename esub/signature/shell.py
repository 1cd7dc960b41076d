"""Splits shell text into simple commands. It evaluates nothing and accepts anything."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""
      (?P<plain>(?:[ \t]*[^\s;&|()<>'"\\`$\#]+(?=[ \t\n]|\Z))+)  # several words at once, for speed
    | (?P<skip>[^\S\n]+|\\\n|\#[^\n]*)
    | (?P<document><<-?[ \t]*['"\\]?(?P<mark>\w+)['"]?)
    | (?P<redirect>\d?(?:&>>?|<<<|>>|>&|<&|>\||[<>]))
    | (?P<end>[;&|()\n])
    | (?P<word>(?:[^\s;&|()<>'"\\`$]+ | '[^']*' | "(?:[^"\\]|\\.)*" | \\[^\n] | `[^`]*`
               | \$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\) | [$'"`])+)
    """,
    re.X | re.S,
)
_ONE_WORD = re.compile(r"^[ \t]*(\w+)[ \t]*$", re.M)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.S)
_LEADING = frozenset({"if", "then", "elif", "else", "while", "until", "do", "!", "{", "}", "fi", "done", "esac"})


@dataclass
class Command:
    """A simple command, with the file or the text that is its standard input."""

    words: list[str] = field(default_factory=list)
    input_file: str = ""
    input_text: str = ""


def split_commands(text: str) -> list[Command]:
    commands = [Command()]
    documents: list[tuple[Command, str]] = []
    redirect, position = "", 0
    while match := _TOKEN.search(text, position):
        kind, token, position, command = match.lastgroup, match[0], match.end(), commands[-1]
        if kind == "plain" or kind == "word":
            words = token.split() if kind == "plain" else [_QUOTED.sub(_unquote, token)]
            if redirect == "<":
                command.input_file = words[0]
            elif redirect == "<<<":
                command.input_text = words[0]
            words = words[1:] if redirect else words
            command.words += words if command.words else itertools.dropwhile(_LEADING.__contains__, words)
            redirect = ""
        elif kind == "redirect":
            redirect = token
        elif kind == "document":
            documents.append((command, match["mark"]))
        elif kind == "end":
            redirect = ""
            commands.append(Command())
            while token == "\n" and documents:
                reader, mark = documents.pop(0)
                end = next((line for line in _ONE_WORD.finditer(text, position) if line[1] == mark), None)
                reader.input_text = text[position : end.start() if end else len(text)]
                position = end.end() if end else len(text)
    return [command for command in commands if command.words]


def _unquote(match: re.Match[str]) -> str:
    if match[2] is not None:
        return re.sub(r'\\(["\\$`])', r"\1", match[2])
    return match[1] if match[1] is not None else match[3]
