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
_MAX_LINES = 1000  # LSF has about a hundred parameters
_LINE = re.compile(r'(LS[BF]_SUB\w*)=(?:"(.*)"|([^\s"]*))', re.A)
_PLAIN_LINE = re.compile(r'LS[BF]_SUB\w*=(?:"(?:[^"]|(?<=\\)")*"|[^\s"]*)', re.A)
_PLAIN_VALUE = re.compile(r"""[^\s,'"\\]+""")
_MAX_SEARCHED = 16_384


class Bare(str):
    """A value written without quotes."""


RESET = Bare("SUB_RESET")
Value = Union[str, int]


def parse_parm(text: str) -> dict[str, str]:
    """Parse a parameter file into values by name. Raises Unreadable."""
    lines = text.rstrip("\n").split("\n")
    start = next((number for number, line in enumerate(lines) if line.startswith(f'{COMMAND}="')), None)
    parm = {}
    if start is not None:
        # The command may hold line breaks and quotes. It ends where only well-formed lines follow.
        end = len(lines) - 1
        while end > max(start, len(lines) - _MAX_LINES) and _PLAIN_LINE.fullmatch(lines[end]):
            end -= 1
        end = next((number for number in range(end, len(lines)) if lines[number].endswith('"')), -1)
        if end < 0:
            raise Unreadable("the command line has no closing quote")
        parm[COMMAND] = "\n".join(lines[start : end + 1])[len(COMMAND) + 2 : -1]
        del lines[start : end + 1]
    if len(lines) > _MAX_LINES:
        raise Unreadable(f"the parameter file has more than {_MAX_LINES} lines")
    for line in filter(None, lines):
        match = _LINE.fullmatch(line)
        if match is None or match[1] in parm:
            raise Unreadable("the parameter file has a line that is malformed or repeated")
        parm[match[1]] = match[3] if match[2] is None else match[2].replace('\\"', '"')
    return parm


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
