"""Splits shell text into simple commands. It evaluates nothing and accepts anything."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Optional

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
# Most lines are comments, or have no quote and no operator. Those are split in one go.
_SIMPLE_LINES = re.compile(r"(?:(?:#[^\n]*|[\w \t$./=,:+@%~*{}-]*)\n)+")
_ONE_WORD = re.compile(r"^[ \t]*(\w+)[ \t]*$", re.M)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.S)
_ARRAY = re.compile(r"([A-Za-z_]\w*)\+?=")
_ARITHMETIC = re.compile(r"\([^()\n]{0,200}\)\)")
_CONDITION = re.compile(r"\b(?:if|elif|while|until)[ \t!]*\Z")
_PATTERNS = re.compile(r"\([^\s()/;&]{1,200}\)")
_LEADING = frozenset({"if", "then", "elif", "else", "while", "until", "do", "!", "{", "}", "fi", "done", "esac"})


@dataclass
class Command:
    """A simple command, with the file or the text that is its standard input."""

    words: list[str] = field(default_factory=list)
    input_file: str = ""
    input_text: str = ""
    inert: bool = False  # the words are no command: a pattern of `case`, arithmetic, or the elements of an array
    array: str = ""  # the name of that array
    defines: bool = False  # the word is the name of a function, whose body follows
    doubtful: bool = False  # the words may be no command, since this is not shell as far as it is understood here


class _Brackets:
    """Tells the parentheses of a subshell from those that hold no commands."""

    def __init__(self) -> None:
        self.opened: list[Command] = []  # for each, what the words inside it are
        self._alternatives: list[Command] = []
        self._among_arguments: list[bool] = []  # for each parenthesis, whether a command's words go on after it

    def next_command(self, text: str, at: int, commands: list[Command]) -> Command:
        """The command that starts after the operator at `at`. Marks those before it, where it shows what they were."""
        operator, last = text[at], commands[-1]
        inside = self.opened[-1] if self.opened else _OUTSIDE
        goes_on = False
        if operator == "(":
            array = _ARRAY.fullmatch(last.words[-1]) if last.words and text[at - 1] == "=" else None
            last.defines = not array and len(last.words) == 1 and text[at + 1 : at + 2] == ")"
            is_arithmetic = at > 0 and text[at - 1] == "(" and bool(_ARITHMETIC.match(text, at))
            inside = Command(
                inert=inside.inert or is_arithmetic or bool(array),
                array=array[1] if array else "",
                doubtful=inside.doubtful or not _is_subshell(text, at, last),
            )
            self.opened.append(inside)
            self._among_arguments.append(last.doubtful or (bool(last.words) and not last.defines))
        elif operator == ")" and self.opened:
            goes_on = bool(self._among_arguments) and self._among_arguments.pop()
            self.opened.pop()
            inside = self.opened[-1] if self.opened else _OUTSIDE
        elif operator == ")":
            for pattern in (*self._alternatives, last):
                pattern.inert = len(pattern.words) == 1
        elif operator in "&|" and last.words[:1] == ["[["] and "]]" not in last.words:
            self.opened.append(_TEST)
            inside = _TEST
        elif inside is _TEST and (operator in "\n;" or "]]" in last.words):
            self.opened.pop()
            inside = self.opened[-1] if self.opened else _OUTSIDE
        self._alternatives = [*self._alternatives[-16:], last] if operator == "|" else []
        return Command([], "", "", inside.inert, inside.array, doubtful=inside.doubtful or goes_on)


def _is_subshell(text: str, at: int, last: Command) -> bool:
    """Return whether the parenthesis surely holds commands. In csh and zsh many hold a test or a list of words."""
    if text[at - 1 : at] in ("<", ">"):
        return True
    follows_words = last.words not in ([], ["time"])
    return not (follows_words or _CONDITION.search(text, max(at - 32, 0), at) or _PATTERNS.match(text, at))


_OUTSIDE, _TEST = Command(), Command(inert=True)  # the second is the rest of `[[ a && b ]]`


def split_commands(text: str) -> list[Command]:
    commands = [Command()]
    documents: list[tuple[Command, str]] = []
    redirect, position, brackets = "", 0, _Brackets()
    understood: Optional[int] = None  # how many commands come before the first thing that is not
    if simple := _SIMPLE_LINES.match(text):
        commands[:0], position = _split_simple(simple[0]), simple.end()
    while match := _TOKEN.search(text, position):
        kind, token, position, command = match.lastgroup, match[0], match.end(), commands[-1]
        if understood is None and kind in ("word", "redirect") and _loses_track(token, text[position : position + 1]):
            understood = len(commands) - (not command.words or "=" in command.words[-1])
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
            is_plain = token in "\n;" and not brackets.opened
            commands.append(Command() if is_plain else brackets.next_command(text, match.start(), commands))
            while token == "\n" and documents:
                reader, mark = documents.pop(0)
                end = next((line for line in _ONE_WORD.finditer(text, position) if line[1] == mark), None)
                reader.input_text = text[position : end.start() if end else len(text)]
                position = end.end() if end else len(text)
            if is_plain and not documents and (simple := _SIMPLE_LINES.match(text, position)):
                commands[-1:-1], position = _split_simple(simple[0]), simple.end()
    for command in commands[understood:] if understood is not None else ():
        command.doubtful = True
    return [command for command in commands if command.words]


def _loses_track(token: str, following: str) -> bool:
    """Return whether the words after this token may be the inside of a quote, a substitution or a document."""
    if token == "<":
        return following == "<"  # a here-document whose mark is no word
    if token[-2:-1] == "\\" and token[-1].isspace():  # a line that was meant to go on
        return following in "\r\n \t"
    if ("$(" in token and token.count("(") != token.count(")")) or token.count("${") > token.count("}"):
        return True
    if "'" not in token and '"' not in token and "`" not in token:
        return False
    bare = _QUOTED.sub("", token)
    return "'" in bare or '"' in bare or bare.count("`") % 2 == 1


def first_line_bound(text: str) -> Optional[int]:
    """Return where the first comment or here-document starts, since only a line break can end those."""
    if "#" in text or "<<" in text:
        for match in _TOKEN.finditer(text):
            if match.lastgroup == "document" or match[0][0] == "#":
                return match.start()
    return None


def _split_simple(lines: str) -> list[Command]:
    split = [line.split() for line in lines.split("\n") if line[:1] != "#"]
    return [
        Command(list(itertools.dropwhile(_LEADING.__contains__, words)) if words[0] in _LEADING else words)
        for words in split
        if words
    ]


def _unquote(match: re.Match[str]) -> str:
    if match[2] is not None:
        return re.sub(r'\\(["\\$`])', r"\1", match[2])
    return match[1] if match[1] is not None else match[3]
