"""Tells the lines that only seem to start a shell, an interpreter or an unknown program."""

from __future__ import annotations

from collections.abc import Sequence

from esub.signature.launchers import INTERPRETER
from esub.signature.shell import Command

_QUESTIONS = frozenset({"--version", "-version", "-V", "-VV", "--help", "-help"})
_COMPARISONS = frozenset({"==", "!=", "=~", "!~"})


def is_harmless(name: str, words: Sequence[str], command: Command) -> bool:
    """Return whether a command only prints its program's version or help, or is a test or a list of csh."""
    if command.inert:
        return False
    if "$" in name and (command.listed or name.startswith(("$?", "$#")) or _compares(words, command)):
        return True
    if command.input_file or command.input_text or not all(word[:1] == "-" and "=" not in word for word in words):
        return False
    if any(word.partition(":")[0] in _QUESTIONS for word in words):
        return True
    # To Python and the shells, -v means verbose.
    return bool(INTERPRETER.fullmatch(name)) and (words == ["-h"] or (words == ["-v"] and "py" not in name))


def _compares(words: Sequence[str], command: Command) -> bool:
    """Return whether a variable is compared with something. `$i < 3` has been read as a redirection."""
    return words[0] in _COMPARISONS if words else command.doubtful and (command.input_file or command.output).isdigit()
