"""Reads a bsub command line and its #BSUB lines into the parameters that bsub would hand to an esub."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.lsf.adapter import ADVANCE_RESERVATION, DEADLINE, ENV_VARS, MAX_TASKS, TASKS
from esub.lsf.syntax.parm import COMMAND, GPU, LIMIT, RES_REQ, TIME_ESTIMATE, WALLTIME, Bare, Value
from esub.request import Unreadable
from esub.scheduler.messages import directive_words

_INTERACTIVE = ("I", "Ip", "Is", "IS", "ISp", "ISs", "IX")
_FLAGS = frozenset(
    (*_INTERACTIVE, *"""B H K N Ne r rn x h V hl ar ti tty ul XF Zs ignkrb""".split()),
)
_FROM_FILES = ("pack", "json", "yaml", "jsdl", "jsdl_strict")
_VALUED = frozenset(
    (
        *_FROM_FILES,
        *"""a alloc_flags app b C c clusters cn_cu cn_mem core_isolation csm cwd D data datagrp datachk E e
        Ep eo env eptl ext extsched F f freq G g gpu hostfile i is J Jd jobaff jsm k L ln_mem ln_slots
        Lp M m mig n network nnodes notify O o oo outdir P p ptl Q q R rcacct rnc S s sla smt sp stage
        step_cgroup T t U u v W w wa We wt X""".split(),
    )
)
_STRINGS = {
    "q": "LSB_SUB_QUEUE",
    "J": "LSB_SUB_JOB_NAME",
    "P": "LSB_SUB_PROJECT_NAME",
    "L": "LSB_SUB_LOGIN_SHELL",
    "m": "LSB_SUB_HOSTS",
    "a": "LSB_SUB_ADDITIONAL",
    "Jd": "LSB_SUB_JOB_DESCRIPTION",
    "cwd": "LSB_SUB3_CWD",
    "env": ENV_VARS,
    "gpu": GPU[0],
    "app": "LSB_SUB3_APP",
    "u": "LSB_SUB_MAIL_USER",
    "E": "LSB_SUB_PRE_EXEC",
    "Ep": "LSB_SUB_POST_EXEC",
    "t": DEADLINE,
    "U": ADVANCE_RESERVATION,
}
Options = dict[str, list[str]]


@dataclass(frozen=True)
class Bsub:
    """A bsub command line, with the parameters that LSF would hand its esub."""

    parm: dict[str, Value]
    argv: tuple[str, ...]  # runs the command; empty where the job is the script from stdin
    script: Optional[str] = None
    unreadable: Optional[str] = None


def read_bsub(
    arguments: Sequence[str],
    read_stdin: Callable[[], str],
    read_file: Callable[[str], Optional[str]],
    parses_scripts: Optional[bool],
) -> Bsub:
    """Read bsub's arguments. Raises Unreadable only if not even the job's command can be found in them."""
    options, words = _options(arguments)
    if given := next((name for name in _FROM_FILES if name in options), None):
        raise Unreadable(f"with -{given}, the options come from a file")
    # bsub hands the job to a shell. One word goes as typed; of several, those with a space or a quote are quoted.
    command = " ".join(map(_quoted, words)) if len(words) > 1 else next(iter(words), None)
    plain = not words or (command == shlex.join(words) and "=" not in words[0])
    argv = tuple(words) if plain else ("/bin/sh", "-c", command or "")
    script = read_stdin() if command is None else None
    try:
        header = script if command is None else _script_as_command(words[0], read_file, parses_scripts)
        parm = _parm({**_directives(header or ""), **options})
    except Unreadable as error:
        return Bsub({}, argv, script, str(error))
    parm[COMMAND] = command if command is not None else ";".join((script or "").splitlines())
    return Bsub(parm, argv, script)


def _quoted(word: str) -> str:
    """Quote a word as bsub does, which leaves a lone > or | to the shell."""
    return shlex.quote(word) if re.search(r"""^\$|^$|[\s'"\\()]""", word) else word


def _script_as_command(
    path: str, read_file: Callable[[str], Optional[str]], parses_scripts: Optional[bool]
) -> Optional[str]:
    if parses_scripts is False or "/" not in path:
        return None
    text = read_file(path)
    if parses_scripts is None and text and "#BSUB" in text:
        raise Unreadable("its #BSUB lines count only with LSB_BSUB_PARSE_SCRIPT=Y; set lsf.parses_scripts in site.yaml")
    return text


def _options(arguments: Sequence[str]) -> tuple[Options, list[str]]:
    options: Options = {}
    words = list(arguments)
    while words and words[0].startswith("-"):
        word = words.pop(0)[1:]
        if word == "-":
            break
        if word in _FLAGS:
            options[word] = []
        elif word in _VALUED:
            if not words:
                raise Unreadable(f"-{word} needs a value")
            options.setdefault(word, []).append(words.pop(0))
        elif name := max((name for name in _VALUED if word.startswith(name)), key=len, default=None):
            options.setdefault(name, []).append(word[len(name) :])
        else:
            raise Unreadable(f"-{word} is not a bsub option that jobfit knows")
    return options, words


def _directives(script: str) -> Options:
    options: Options = {}
    for line in re.findall(r"^#BSUB[ \t]+(.*)", script, re.M):
        found, _ = _options(directive_words(line))
        for name, values in found.items():
            options.setdefault(name, []).extend(values)
    return options


def _parm(options: Options) -> dict[str, Value]:
    for name in ("n", "M", "W"):
        if len(set(options.get(name, ()))) > 1:
            raise Unreadable(f"-{name} is given twice, and LSF releases differ on which one wins")
    parm: dict[str, Value] = {_STRINGS[name]: values[-1] for name, values in options.items() if name in _STRINGS}
    if "R" in options:
        parm[RES_REQ] = " ".join(options["R"])
    if any(name in options for name in _INTERACTIVE):
        parm["LSB_SUB_INTERACTIVE"] = Bare("Y")
    if "r" in options and "rn" not in options:
        parm["LSB_SUB_RERUNNABLE"] = Bare("Y")
    if "x" in options:
        parm["LSB_SUB_EXCLUSIVE"] = Bare("Y")
    if "n" in options:
        tasks = _value(options, "n", r"([1-9]\d{0,8})(?:,([1-9]\d{0,8}))?", "a number of tasks")
        parm[TASKS], parm[MAX_TASKS] = int(tasks[1]), int(tasks[2] or tasks[1])
    if "M" in options:
        parm[LIMIT] = Bare(_value(options, "M", r"\d+(\.\d+)?([KMGTPEZ]B?)?!?", "a size with an upper-case unit")[0])
    for name, key in (("W", WALLTIME), ("We", TIME_ESTIMATE)):
        if name in options:
            time = _value(options, name, r"(?:(\d{1,7}):)?(\d{1,9})(?:/\S+)?", "[hours:]minutes")
            parm[key] = (int(time[1] or 0) * 60 + int(time[2])) * 60
    return parm


def _value(options: Options, name: str, pattern: str, expected: str) -> re.Match[str]:
    match = re.fullmatch(pattern, options[name][-1], re.A)
    if match is None:
        raise Unreadable(f'-{name} takes {expected}, not "{options[name][-1]}"')
    return match
