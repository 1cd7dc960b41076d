"""Reads the options in a batch script: its #SBATCH lines, and the #PBS and #BSUB lines that sbatch translates."""

from __future__ import annotations

import re
from collections.abc import Iterator

from esub.request import Unreadable
from esub.scheduler.messages import directive_words
from esub.slurm.syntax.options import Options, read_options
from jobcore.units import MIB, ceil_div, unit_bytes

_BSUB = {"J": "job-name", "q": "partition", "W": "time", "m": "nodelist"}
_PBS = {"N": "job-name", "q": "partition", "A": "account"}
_PBS_RESOURCES = {"walltime": "time", "ncpus": "mincpus", "proc": "constraint"}


def _lines(script: str, *markers: str) -> Iterator[list[str]]:
    """Yield the words of each directive, up to the first line that is neither blank nor a comment."""
    for line in script.split("\n"):
        if marker := next((marker for marker in markers if line.startswith(marker)), None):
            yield directive_words(line[len(marker) :])
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def sbatch_components(script: str) -> list[Options]:
    """Return the #SBATCH options of each component of the job."""
    if not script.startswith("#!"):
        raise Unreadable("a batch script must start with #!")
    if "\r\n" in script:
        raise Unreadable("the batch script has DOS line breaks")
    components: list[list[str]] = [[]]
    for words in _lines(script, "#SBATCH", "#SLURM"):
        if words[:1] in (["hetjob"], ["packjob"]):
            components.append([])
        else:
            components[-1] += words
    parsed = [read_options("sbatch", words) for words in components]
    if stray := next((rest[0] for _, rest in parsed if rest), None):
        raise Unreadable(f'"{stray}" in an #SBATCH line belongs to no option')
    return [options for options, _ in parsed]


def translated_options(script: str) -> Options:
    """Return the options that sbatch takes from a script's #PBS and #BSUB lines."""
    options: Options = {}
    for letter, value in _pairs(script, "#BSUB"):
        if letter in _BSUB:
            options[_BSUB[letter]] = value
        elif letter == "n":
            options["ntasks"] = value.rpartition(",")[2]
        elif letter == "M":
            options["mem-per-cpu"] = f"{value}K" if value.isdigit() else value
        elif letter == "x":
            options["exclusive"] = ""
    for letter, value in _pairs(script, "#PBS"):
        if letter in _PBS:
            options[_PBS[letter]] = value
        elif letter == "l":
            options.update(_pbs_resources(value))
    return options


def _pairs(script: str, marker: str) -> Iterator[tuple[str, str]]:
    for words in _lines(script, marker):
        for word, following in zip(words, [*words[1:], ""]):
            if re.match("-[A-Za-z]", word):
                yield word[1], word[2:] or following


def _pbs_resources(text: str) -> Options:
    options = {}
    for name, value in re.findall(r"(\w+)=([^,]*?)(?=,|:[a-z]+=|$)", text):
        if name in _PBS_RESOURCES:
            options[_PBS_RESOURCES[name]] = value
        elif name in ("mem", "mppmem") and (size := re.fullmatch(r"(\d{1,15})([kmgt])?b?", value, re.I)):
            options["mem"] = str(ceil_div(int(size[1]) * unit_bytes(size[2] or "M"), MIB))
        elif name in ("nodes", "select"):
            options["nodes"] = value
        elif name in ("ppn", "mpiprocs"):
            options["ntasks-per-node"] = value
    return options
