"""Gives a script that was piped to bsub its lines again. LSF shows it to the esub with ";" for each line break."""

from __future__ import annotations

from esub.signature.shell import first_line_bound

_MAX_SEARCHED = 16_384


def with_line_breaks(command: str) -> str:
    """Return the command with a line break for each ";" if it is such a script, and otherwise as it is.

    The difference matters only to a comment and a here-document, which would swallow or spill the lines after them.
    """
    is_script = command.startswith("#") or ";#" in command
    if not is_script and "\n" not in command:
        position = first_line_bound(command[:_MAX_SEARCHED])
        is_script = position is not None and ";" in command[position:]
    return command.replace(";", "\n") if is_script else command
