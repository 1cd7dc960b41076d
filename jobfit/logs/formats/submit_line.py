"""Reads sacct's SubmitLine as sbatch would. It has lost its quotes, and lacks the script's own #SBATCH lines."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, Optional

from esub.request import HAS_DEADLINE, IN_ADVANCE_RESERVATION, Unreadable
from esub.slurm.syntax.options import Options, read_options
from jobfit.logs.past_job import WHOLE_NODES

WHOLE_MEMORY = "it asks for all of its nodes' memory"
_FIXED_ENDS = {"deadline": HAS_DEADLINE, "reservation": IN_ADVANCE_RESERVATION}
_NO_MEMORY = re.compile(r"0+[KMGTB]{0,2}", re.I)
# Options that a wrapped program is unlikely to have. Those with a hyphen in their names count too.
_SBATCHS_OWN = frozenset(
    """account array chdir constraint deadline dependency exclusive export gres gpus hold licenses mem nodelist nodes
    ntasks parsable partition qos requeue reservation time wckey""".split()
)
_OPTION = re.compile(r" (-\S+)(?= (\S*)|$)")
_MOST_OPTIONS, _LONGEST_LINE = 100, 4096
_VALUE, _SPACE = "\0", "\1"  # stand for the next word, and for a space within a value
Agrees = Callable[[str, str], Optional[bool]]  # whether the job had this value of an option; None if unknown


class Asks(NamedTuple):
    """What the line shows of the request."""

    interactive: bool = False
    whole: Optional[str] = None  # why it holds whole nodes, or all their memory
    tasks: int = 1
    per_cpu: bool = False
    default_memory: bool = False
    fixed_end: Optional[str] = None  # why no time could be added to it


class Typed(NamedTuple):
    """What the line shows of the job."""

    asks: Asks = Asks()
    wrapped: Optional[str] = None
    script: str = ""
    arguments: str = ""  # of the script
    exports: str = ""


_NOTHING, _INTERACTIVE = Typed(), Typed(Asks(interactive=True))


def read_submit_line(line: str, values: Iterable[str] = (), agrees: Agrees = lambda name, value: None) -> Typed:
    """Read a line. `values` are texts, such as the job's name, each of which is one word even if it has spaces."""
    program, _, rest = line.partition(" ")
    if not rest or program.rpartition("/")[2] in ("srun", "salloc"):
        return _INTERACTIVE if program.endswith(("srun", "salloc")) else _NOTHING
    for value in values:
        if " " in value and not rest.endswith(f"wrap {value}"):
            rest = rest.replace(value, value.replace(" ", _SPACE), 1)
    options, rest = _leading_options(rest)
    if "wrap" in options:
        command, later = _wrapped(f"{options.pop('wrap')} {rest}".rstrip(), options, agrees)
        options.update(later)
        return Typed(_asks(options, wraps=True), command.replace(_SPACE, " ") or None, exports=_exports(options))
    script, *arguments = rest[:_LONGEST_LINE].split() or [""]
    if not options:
        return Typed(_NOTHING.asks, None, script.replace(_SPACE, " "), " ".join(arguments).replace(_SPACE, " "))
    words = (text.replace(_SPACE, " ") for text in (script, " ".join(arguments)))
    return Typed(_asks(options, wraps=False), None, next(words), next(words), _exports(options))


@functools.lru_cache(maxsize=4096)
def _options_in(word: str) -> Options:
    """Return the options that one word gives. It gives none if it is unknown, as those of a site's plugins are."""
    try:
        return read_options("sbatch", [word, _VALUE])[0]
    except Unreadable:
        return {}


def _leading_options(text: str) -> tuple[Options, str]:
    """Return the options up to the script, or up to the first word of --wrap, and the text after them."""
    options: Options = {}
    for _ in range(_MOST_OPTIONS):
        text = text.lstrip(" ")
        if not text.startswith(("-", ": ")) or "wrap" in options:  # a colon parts a heterogeneous job
            break
        word, _, text = text.partition(" ")
        if word == "--":
            break
        for name, value in _options_in(word).items():
            options[name] = value
            if value == _VALUE:
                options[name], _, text = text.partition(" ")
    return options, text


def _wrapped(text: str, earlier: Options, agrees: Agrees) -> tuple[str, Options]:
    """Tell the command of --wrap from the options of sbatch that follow it.

    They start at the first option that is surely sbatch's, and from which on the job's row contradicts none.
    """
    for found in _OPTION.finditer(text, max(len(text) - _LONGEST_LINE, 0)):
        word = found[1]
        for name, value in list(_options_in(word).items())[:1]:
            is_spelt = word.partition("=")[0] == f"--{name}" and ("-" in name or name in _SBATCHS_OWN)
            if not (is_spelt or agrees(name, found[2] or "" if value == _VALUE else value)):
                continue
            later, rest = _leading_options(text[found.start() :])
            verdicts = (agrees(name, value.replace(_SPACE, " ")) for name, value in later.items())
            if not (rest or later.keys() & earlier.keys() or False in verdicts):
                return text[: found.start()], later
    return text, {}


def _exports(options: Options) -> str:
    listed = options.get("export", "")
    return listed if "=" in listed else ""


def _asks(options: Options, *, wraps: bool) -> Asks:
    tasks = options.get("ntasks") or options.get("ntasks-per-node", "")
    memory = options.get("mem") or options.get("mem-per-cpu") or options.get("mem-per-gpu", "")
    all_memory = WHOLE_MEMORY if _NO_MEMORY.fullmatch(memory) else None
    return Asks(
        whole=WHOLE_NODES if options.get("exclusive") in ("", "exclusive") else all_memory,
        tasks=int(tasks) if tasks.isdecimal() and len(tasks) < 10 else 1,
        per_cpu="mem-per-cpu" in options,
        default_memory=wraps and not memory,
        fixed_end=next((reason for name, reason in _FIXED_ENDS.items() if name in options), None),
    )
