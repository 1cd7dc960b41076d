"""Reads the options of sbatch, srun and salloc as getopt_long does: abbreviated, bundled or glued.

They stand on a command line, in a script's #SBATCH lines, or in the #PBS and #BSUB lines that sbatch translates.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from esub.request import Unreadable
from esub.scheduler.messages import directive_words
from jobcore.units import MIB, ceil_div, unit_bytes

# "=" takes a value; "?" takes one only if it is attached. A letter before "/" is the short form.
_COMMON = """
    A/account= acctg-freq= bb= bbf= b/begin= D/chdir= cluster-constraint= M/clusters= cluster= comment= C/constraint=
    container= container-id= contiguous S/core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c/cpus-per-task=
    deadline= delay-boot= d/dependency= m/distribution= x/exclude= exclusive? extra= B/extra-node-info= gid=
    gpu-bind= gpu-freq= G/gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= h/help hint= H/hold
    J/job-name= L/licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus=
    mem-update= network= nice? k/no-kill? F/nodefile= w/nodelist= N/nodes= n/ntasks= ntasks-per-core= ntasks-per-gpu=
    ntasks-per-node= tasks-per-node= ntasks-per-socket= oom-kill-step? O/overcommit s/oversubscribe p/partition=
    power= prefer= priority= profile= q/qos= Q/quiet reboot reservation= segment= signal= sockets-per-node= spread-job
    stepmgr switches= thread-spec= threads-per-core= t/time= time-min= tmp= tres-bind= tres-per-task= uid= usage
    use-min-nodes v/verbose V/version wckey=
"""
_STREAMS = "e/error= export= i/input= open-mode= o/output= propagate? test-only"
_OWN = {
    "sbatch": f"""{_STREAMS} a/array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue
        parsable requeue W/wait wait-all-nodes= wrap=""",
    "srun": f"""{_STREAMS} accel-bind= bcast? bcast-exclude= compress? cpu-bind= cpu_bind= X/disable-status epilog=
        exact het-group= I/immediate? jobid= K/kill-on-bad-exit? l/label mpi= msg-timeout= multi-prog Z/no-allocate
        overlap E/preserve-env prolog= pty? quit-on-interrupt r/relative= resv-ports? send-libs? slurmd-debug=
        task-epilog= task-prolog= T/threads= u/unbuffered W/wait= x11?""",
    "salloc": "bell get-user-env? I/immediate? K/kill-command? no-bell no-shell wait-all-nodes= x11?",
}
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "cpu_bind": "cpu-bind"}
Options = dict[str, str]
_BSUB = {"J": "job-name", "q": "partition", "W": "time", "m": "nodelist"}
_PBS = {"N": "job-name", "q": "partition", "A": "account"}
_PBS_RESOURCES = {"walltime": "time", "ncpus": "mincpus", "proc": "constraint"}


@functools.cache
def _table(program: str) -> tuple[dict[str, str], dict[str, str]]:
    kinds, letters = {}, {}
    for entry in f"{_COMMON} {_OWN[program]}".split():
        letter, _, spelled = entry.rpartition("/")
        name = spelled.rstrip("=?")
        kinds[name] = spelled[len(name) :]
        letters[letter] = name
    return kinds, letters


def read_options(program: str, arguments: Sequence[str]) -> tuple[Options, list[str]]:
    """Return the options by their full names, the last of each winning, and the words after them."""
    kinds, letters = _table(program)
    options: Options = {}
    words = list(arguments)
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            given, equals, value = word[2:].partition("=")
            found = [(_complete(given, kinds), value if equals else None)]
        else:
            found = _bundle(word[1:], kinds, letters)
        for name, attached in found:
            if attached is None and kinds[name] == "=":
                if not words:
                    raise Unreadable(f"--{name} needs a value")
                attached = words.pop(0)
            elif attached is not None and not kinds[name]:
                raise Unreadable(f"--{name} takes no value")
            options[_SYNONYMS.get(name, name)] = attached or ""
    return options, words


def _complete(given: str, kinds: dict[str, str]) -> str:
    names = [given] if given in kinds else [name for name in kinds if name.startswith(given)]
    if len({_SYNONYMS.get(name, name) for name in names}) != 1:
        raise Unreadable(f"--{given} is {'ambiguous' if names else 'not an option that jobfit knows'}")
    return names[0]


def _bundle(word: str, kinds: dict[str, str], letters: dict[str, str]) -> list[tuple[str, str | None]]:
    found: list[tuple[str, str | None]] = []
    for position, letter in enumerate(word):
        if letter not in letters:
            raise Unreadable(f"-{letter} is not an option that jobfit knows")
        if kinds[letters[letter]]:
            return [*found, (letters[letter], word[position + 1 :] or None)]
        found.append((letters[letter], None))
    return found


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
