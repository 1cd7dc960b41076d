"""Splits shell text into simple commands, evaluating nothing, and bounds the work that reading a script may take."""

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
# Most lines are comments, or have no quote and no operator, and such lines are split in one go.
_SIMPLE_LINE = r"(?:#[^\n]*|[\w \t$./=,:+@%~*{}-]*)"
_SIMPLE_LINES = re.compile(rf"(?:{_SIMPLE_LINE}\n)+")
_ONLY_SIMPLE_LINES = re.compile(rf"(?:{_SIMPLE_LINE}\n)*{_SIMPLE_LINE}")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*\n?", re.M)
_ONE_WORD = re.compile(r"^[ \t]*(\w+)[ \t]*$", re.M)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.S)
_ARRAY = re.compile(r"([A-Za-z_]\w*)\+?=")
_ARITHMETIC = re.compile(r"\([^()\n]{0,200}\)\)")
_CONDITION = re.compile(r"\b(?:if|elif|while|until)[ \t!]*\Z")
_PATTERNS = re.compile(r"\([^\s()/;&]{1,200}\)")
_TAKE_LISTS = ("foreach", "set", "switch")
_LEADING = frozenset({"if", "then", "elif", "else", "while", "until", "do", "!", "{", "}", "fi", "done", "esac"})

_EXPANSION = re.compile(r"\$\{(?:[^{}\n$]|\$\{[^{}\n]{0,200}\}|\$(?!\{)){1,200}\}|\$\[[^][\n]{1,200}\]")
_SEPARATORS = re.compile(r"[ \t;&|<>]+")

PIPE = "|"
MAX_WORDS = 10_000  # more than an ordinary script of 16 KiB takes, unless its variables multiply them
CHARS_A_WORD, SCANNED_A_WORD = 32, 512  # characters that count as a word, in text that is masked or only searched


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
    listed: bool = False  # the words are a list of csh, as in `foreach f ($list)`
    output: str = ""  # the file that takes its standard output, or PIPE


class _Brackets:
    """Tells the parentheses of a subshell from parentheses that hold no commands."""

    def __init__(self) -> None:
        self.opened: list[Command] = []  # for each open bracket, a model of the commands inside it
        self._alternatives: list[Command] = []  # the words before each `|`, which may be patterns of a `case`
        self._among_arguments: list[bool] = []  # for each parenthesis, whether a command's words go on after it

    @property
    def _inside(self) -> Command:
        return self.opened[-1] if self.opened else _OUTSIDE

    def next_command(self, text: str, at: int, last: Command) -> Command:
        """Return the command that starts after the operator at `at`, and mark earlier words that prove to be none."""
        operator, goes_on = text[at], False
        if operator == "(":
            self._open(text, at, last)
        elif operator == ")" and self.opened:
            if self._among_arguments:
                goes_on = self._among_arguments.pop()
            self.opened.pop()
        elif operator == ")":
            for pattern in (*self._alternatives, last):
                pattern.inert = len(pattern.words) == 1
        elif operator in "&|" and last.words[:1] == ["[["] and "]]" not in last.words:
            self.opened.append(_TEST)
        elif self._inside is _TEST and (operator in "\n;" or "]]" in last.words):
            self.opened.pop()
        self._alternatives = [*self._alternatives[-16:], last] if operator == "|" else []
        inside = self._inside
        return Command(
            [], "", "", inside.inert, inside.array, doubtful=inside.doubtful or goes_on, listed=inside.listed
        )

    def _open(self, text: str, at: int, last: Command) -> None:
        array = _ARRAY.fullmatch(last.words[-1]) if last.words and text[at - 1] == "=" else None
        last.defines = not array and len(last.words) == 1 and text[at + 1 : at + 2] == ")"
        is_arithmetic = at > 0 and text[at - 1] == "(" and bool(_ARITHMETIC.match(text, at))
        inert = self._inside.inert or is_arithmetic or bool(array)
        doubtful = self._inside.doubtful or not _is_subshell(text, at, last)
        listed = "".join(last.words[:1]) in _TAKE_LISTS
        self.opened.append(Command(inert=inert, array=array[1] if array else "", doubtful=doubtful, listed=listed))
        self._among_arguments.append(last.doubtful or (bool(last.words) and not last.defines))


def _is_subshell(text: str, at: int, last: Command) -> bool:
    """Return whether the parenthesis surely holds commands. In csh and zsh many hold a test or a list of words."""
    if text[at - 1 : at] in ("<", ">"):
        return True
    follows_words = last.words not in ([], ["time"])
    return not (follows_words or _CONDITION.search(text, max(at - 32, 0), at) or _PATTERNS.match(text, at))


_OUTSIDE, _TEST = Command(), Command(inert=True)  # _TEST stands for the rest of `[[ a && b ]]`


def split_commands(text: str) -> list[Command]:
    """Return the simple commands of a script, in order."""
    if "$" not in text and _ONLY_SIMPLE_LINES.fullmatch(text):
        return _simple_commands(text)
    commands = [Command()]
    documents: list[tuple[Command, str]] = []  # each command that waits for a here-document, with its end mark
    redirect, brackets = "", _Brackets()
    understood: Optional[int] = None  # how many commands come before the first token that is not understood
    position = _take_simple_lines(text, 0, commands)
    while match := _TOKEN.search(text, position):
        kind, token, position, command = match.lastgroup, match[0], match.end(), commands[-1]
        if understood is None and kind in ("word", "redirect") and _loses_track(token, text[position : position + 1]):
            has_program = command.words and "=" not in command.words[-1]
            understood = len(commands) if has_program else len(commands) - 1
        if kind in ("plain", "word"):
            _add_words(command, token.split() if kind == "plain" else [_QUOTED.sub(_unquote, token)], redirect)
            redirect = ""
        elif kind == "redirect":
            redirect = token
        elif kind == "document":
            documents.append((command, match["mark"]))
        elif kind == "end":
            redirect = ""
            if token == PIPE and "||" not in text[max(position - 2, 0) : position + 1]:
                command.output = command.output or PIPE
            is_plain = token in "\n;" and not brackets.opened
            commands.append(Command() if is_plain else brackets.next_command(text, match.start(), command))
            if documents and token == "\n":
                position = _take_documents(text, position, documents)
            if is_plain and not documents:
                position = _take_simple_lines(text, position, commands)
    return _finished(commands, understood)


def _finished(commands: list[Command], understood: Optional[int]) -> list[Command]:
    """Return the commands that have words, with all but the first `understood` marked as doubtful."""
    if understood is not None:
        for command in commands[understood:]:
            command.doubtful = True
    output = ""
    for command in reversed(commands):  # the output of `{ echo a; echo b; }` comes after its last command
        if command.words and command.words[0] not in ("echo", "printf"):
            output = ""
        elif not command.words:
            output = command.output or output
        elif output:
            command.output = command.output or output
    return [command for command in commands if command.words]


def _add_words(command: Command, words: list[str], redirect: str) -> None:
    """Add words to a command. After a redirection, the first is its target."""
    if redirect == "<":
        command.input_file = words[0]
    elif redirect == "<<<":
        command.input_text = words[0]
    elif redirect in (">", ">>", ">|", "1>", "1>>"):
        command.output = words[0]
    if redirect:
        words = words[1:]
    command.words += words if command.words else _without_keywords(words)


def _take_documents(text: str, position: int, documents: list[tuple[Command, str]]) -> int:
    """Give each waiting command its here-document, and return the position after the last."""
    for reader, mark in documents:
        end = next((line for line in _ONE_WORD.finditer(text, position) if line[1] == mark), None)
        reader.input_text = text[position : end.start() if end else len(text)]
        position = end.end() if end else len(text)
    documents.clear()
    return position


def _take_simple_lines(text: str, position: int, commands: list[Command]) -> int:
    """Insert the commands of the simple lines at `position` before the last command, and return where they end."""
    simple = _SIMPLE_LINES.match(text, position)
    if simple is None:
        return position
    commands[-1:-1] = _simple_commands(simple[0])
    return simple.end()


def _simple_commands(lines: str) -> list[Command]:
    commands = []
    for line in lines.split("\n"):
        if (
            line[:1] != "#"
            and (words := line.split())
            and (words[0] not in _LEADING or (words := _without_keywords(words)))
        ):
            commands.append(Command(words))
    return commands


def _without_keywords(words: list[str]) -> list[str]:
    return list(itertools.dropwhile(_LEADING.__contains__, words))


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


def with_whole_expansions(text: str) -> str:
    """Return a script in which an expansion such as `${ids[ $N - 1 ]}` has nothing that would end a word."""
    if "${" not in text and "$[" not in text:
        return text
    return _EXPANSION.sub(lambda found: _SEPARATORS.sub(",", found[0]), text)


def first_line_bound(text: str) -> Optional[int]:
    """Return where the first comment or here-document starts, since only a line break can end either."""
    if "#" in text or "<<" in text:
        for match in _TOKEN.finditer(text):
            if match.lastgroup == "document" or match[0][0] == "#":
                return match.start()
    return None


def without_comments(text: str) -> str:
    """Return a script without the lines that are only a comment."""
    return _COMMENT_LINE.sub("", text)


def basename(path: str) -> str:
    """Return the last part of a path. This is several times quicker than `posixpath.basename`."""
    return path.rpartition("/")[2]


def _unquote(match: re.Match[str]) -> str:
    if match[2] is not None:
        return re.sub(r'\\(["\\$`])', r"\1", match[2])
    return match[1] if match[1] is not None else match[3]


class TooCostly(Exception):
    """The script takes more work to read than one job may have."""


class Effort:
    """Counts the work in words, so that a script gets the same verdict on every machine."""

    def __init__(self, words: int = MAX_WORDS) -> None:
        self.limit, self.spent = words, 0

    def spend(self, words: int) -> None:
        """Count work that is about to be done. Raises TooCostly."""
        self.spent += words
        if self.spent > self.limit:
            raise TooCostly
