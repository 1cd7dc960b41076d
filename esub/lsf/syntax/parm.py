"""Reads and writes the esub's parameter files, which look like shell but do not escape the command at all."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Union

from esub.request import Unreadable
from esub.signature.shell import first_line_bound

COMMAND = "LSB_SUB_COMMAND_LINE"
RES_REQ, LIMIT, WALLTIME = "LSB_SUB_RES_REQ", "LSB_SUB_RLIMIT_RSS", "LSB_SUB_RLIMIT_RUN"
# The least and the most tasks of -n, in the older names and in IBM's.
TASK_COUNTS = ("LSB_SUB_NUM_PROCESSORS", "LSB_SUB_MAX_NUM_PROCESSORS", "LSB_SUB_NUM_TASKS", "LSB_SUB_MAX_NUM_TASKS")
TIME_ESTIMATE = "LSB_SUB3_RUNTIME_ESTIMATION"  # -We, in seconds
HOST_LIMIT = "LSB_SUB_MEM_SWAP_HOST_LIMIT"  # -hl
# -gpu. IBM's name for it is unconfirmed, so each of these is taken for it.
GPU = ("LSB_SUB4_GPU_REQ", "LSF_SUB4_GPU_REQ", "LSB_SUB_GPU_REQ", "LSB_SUB_GPU")
_COMMAND_START = f'\n{COMMAND}="'
_MAX_LINES = 1000  # LSF has about a hundred parameters
_LINE = re.compile(r'^(LS[BF]_SUB\w*)=(?:"(.*)"|([^\s"]*))$', re.A | re.M)
_PLAIN_LINE = re.compile(r'LS[BF]_SUB\w*=(?:"[^"]*(?:(?<=\\)"[^"]*)*"|[^\s"]*)', re.A)
_PLAIN_VALUE = re.compile(r"""[^\s,'"\\]+""")
_MAX_SEARCHED = 16_384


class Bare(str):
    """A value written without quotes."""


RESET = Bare("SUB_RESET")
Value = Union[str, int]


def parse_parm(text: str) -> dict[str, str]:
    """Parse a parameter file into values by name. Raises Unreadable."""
    before, found, rest = f"\n{text}".partition(_COMMAND_START)
    command = None
    if found:
        command, after = _split_command(rest)
        before = "\n".join([before, *after])
    lines = before.strip("\n").split("\n")
    if len(lines) > _MAX_LINES:
        raise Unreadable(f"the parameter file has more than {_MAX_LINES} lines")
    parm = {name: bare or quoted.replace('\\"', '"') for name, quoted, bare in _LINE.findall(before)}
    if len(parm) != len(lines) - lines.count("") or (found and COMMAND in parm):
        raise Unreadable("the parameter file has a line that is malformed or repeated")
    if command is not None:
        parm[COMMAND] = command
    return parm


def _split_command(text: str) -> tuple[str, list[str]]:
    """Return the command with which the text starts, and the lines after it.

    The command may hold line breaks and quotes. It ends where only well-formed lines follow.
    """
    lines = f'"{text}'.rstrip("\n").split("\n")
    end, first = len(lines) - 1, max(0, len(lines) - _MAX_LINES)
    while end > first and _PLAIN_LINE.fullmatch(lines[end]):
        end -= 1
    while not lines[end].endswith('"'):
        end += 1
        if end == len(lines):
            raise Unreadable("the command line has no closing quote")
    return "\n".join(lines[: end + 1])[1:-1], lines[end + 1 :]


def format_parm(values: Mapping[str, Value]) -> str:
    """Return the text of a parameter or modify file. LSF drops a quoted number and an unquoted string."""
    lines = []
    for name, value in values.items():
        if isinstance(value, (int, Bare)):
            lines.append(f"{name}={value}\n")
        else:
            text = value if name == COMMAND else value.replace("\n", "").replace('"', '\\"')
            lines.append(f'{name}="{text}"\n')
    return "".join(lines)


def with_variables(listed: str, variables: Mapping[str, str]) -> str:
    """Return the list of `bsub -env`, changed so that these variables, which the esub has set, reach the job too."""
    entries = [] if listed.strip().lower() == "none" else listed.rstrip(", ").split(",")
    passes_all = bool(entries) and entries[0].strip().lower() == "all"
    names = {entry.strip().partition("=")[0] for entry in entries}
    missing = [name for name, value in variables.items() if value and (not passes_all or f"~{name}" in names)]
    if not missing:
        return listed
    kept = [entry for entry in entries if entry.strip().lstrip("~") not in missing]
    if not passes_all:
        kept += [f"{name}={variables[name]}" if _PLAIN_VALUE.fullmatch(variables[name]) else name for name in missing]
    return ",".join(kept)


def with_line_breaks(command: str) -> str:
    """Return a script that was piped to bsub with its lines, which LSF has joined with ";". Other commands stay.

    The difference matters only to a comment and a here-document, which would swallow or spill the lines after them.
    """
    is_script = command.startswith("#") or ";#" in command
    if not is_script and "\n" not in command:
        position = first_line_bound(command[:_MAX_SEARCHED])
        is_script = position is not None and ";" in command[position:]
    return command.replace(";", "\n") if is_script else command
