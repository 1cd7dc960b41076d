"""Finds the program behind a launcher, where `wrappers.py` does not.

What `wrappers.py` makes of a command is part of released signatures, so new launchers and new options go here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.signature import labels
from esub.signature.arguments import is_code
from esub.signature.wrappers import WRAPPERS

SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh"})
INTERPRETER = re.compile(r"(?:i?python|pypy|perl|ruby|julia|node|lua|tclsh|php)[\d.]*|R|Rscript|octave|matlab")


@dataclass(frozen=True)
class Launch:
    """The command that a launcher starts."""

    words: list[str]
    options: Sequence[str] = ()  # the launcher's own
    image: str = ""
    is_entry_point: bool = False  # `words` are only the arguments of the image's own program


@dataclass(frozen=True)
class _Syntax:
    valued: frozenset[str]  # options that take the next word
    verbs: frozenset[str]  # one of these must come first
    operands: int  # words between the options and the command
    has_image: bool


def _syntaxes(programs: str, valued: str = "", verbs: str = "", operands: int = 0) -> dict[str, _Syntax]:
    """Return the syntax of each of these programs, with what `wrappers.py` lists for it added."""
    found = {}
    for program in programs.split():
        wrapper = WRAPPERS.get(program, WRAPPERS["nohup"])
        found[program] = _Syntax(
            frozenset(f"{valued} {wrapper.valued} {wrapper.kept}".split()),
            frozenset((verbs or wrapper.verbs).split()),
            operands or wrapper.operands,
            wrapper.keeps_operands or program in ("podman-hpc", "udocker", "sarus", "enroot", "ch-run"),
        )
    return found


_MPI_OPTIONS = f"""{WRAPPERS["mpirun"].valued} {WRAPPERS["mpirun"].kept} -c -map-by -rank-by -rf --rankfile -wd
    --output-filename -iface -bootstrap -launcher -genvlist -envlist -configfile --ppn -perhost --cpu-bind --depth
    -prefix --hosts --tune"""
_DOCKER_OPTIONS = f"""{WRAPPERS["docker"].valued} {WRAPPERS["docker"].kept} -h --hostname --net --runtime --ulimit
    --cap-add --cap-drop --security-opt --pull --tmpfs --userns --pid --add-host --cpuset-cpus --memory-swap"""
_TAKES_TWO = frozenset({"--mca", "-mca", "--gmca", "-gmca", "--prtemca", "--pmixmca", "-genv", "-env"})
_OF_TASKS = {
    **_syntaxes(
        """mpirun mpiexec mpiexec.hydra orterun prterun mpirun.lsf mpirun.openmpi mpirun.mpich mpiexec.openmpi
        mpiexec.mpich mpirun_rsh mpiexec_mpt mpprun oshrun upcrun cafrun prun horovodrun""",
        _MPI_OPTIONS,
    ),
    **_syntaxes(
        "srun",
        """--gpus-per-task --gpus-per-node --gpu-bind --cpus-per-gpu --mem-per-gpu --mem-bind --cpu_bind --hint
        --ntasks-per-socket --ntasks-per-core --ntasks-per-gpu --tasks-per-node --threads-per-core --jobid -q --qos
        -x --exclude -r --relative -W --wait --reservation --container --container-name --container-mounts
        --container-workdir --open-mode --network --cpu-freq --het-group -L --licenses""",
    ),
    **_syntaxes(
        "jsrun",
        """-n --nrs -a --tasks_per_rs -c --cpu_per_rs -g --gpu_per_rs -r --rs_per_host -p --np -b --bind -d
        --launch_distribution -l --latency_priority -E --env -M --smpiargs -o -k -e -h --chdir -m -K -U""",
    ),
    **_syntaxes("aprun", "-n -N -d -j -S -cc --cc -e -L -m -F -t"),
    **_syntaxes("ibrun", "-n -np -o"),
    **_syntaxes("charmrun", "+p ++p ++ppn ++nodelist ++remote-shell"),
    **_syntaxes("blaunch", "-z -u", operands=1),
    **_syntaxes("lsrun lsgrun", "-m -R -n -f"),
    **_syntaxes("pam", "-g -n -R"),
    **_syntaxes("poe"),
    **_syntaxes("flux", "-n -N -c -g -o -t", "run"),
}
_SYNTAXES = {
    **_syntaxes(" ".join(WRAPPERS)),
    **_OF_TASKS,
    **_syntaxes("docker podman podman-hpc udocker sarus", _DOCKER_OPTIONS, "run", 1),
    **_syntaxes("apptainer singularity", "--network --hostname --security --home --memory --cpus --fusemount"),
    **_syntaxes("enroot", "-m --mount -e --env -c --conf", "start", 1),
    **_syntaxes("ch-run", "-b --bind -c --cd", operands=1),
    **_syntaxes("shifter", "--image --volume -V --module -m --env -e --workdir -w"),
    **_syntaxes("uv poetry pipenv pixi", "--extra --group --directory --env-file --environment --manifest-path -p"),
    **_syntaxes("unbuffer valgrind task_affinity omplace dplace", "-nt -c -s"),
    **_syntaxes("strace ltrace", "-o -e"),
    **_syntaxes("perf", "-e -o -F", "stat record"),
    **_syntaxes("nsys", "-o --output -t --trace -f --force-overwrite -s --sample --stats", "profile"),
}
_PYTHON_LAUNCHERS = frozenset({"torchrun", "deepspeed", "accelerate", "colossalai", "fabric", "coverage"})
_LAUNCHING_MODULES = frozenset(
    """torch.distributed.run torch.distributed.launch accelerate.commands.launch deepspeed.launcher.runner mpi4py
    mpi4py.futures cProfile memory_profiler coverage scoop""".split()
)
_INTERPRETER_OPTIONS = {
    "python": frozenset({"-W", "-X"}),
    "perl": frozenset({"-I"}),
    "ruby": frozenset({"-I", "-r", "-C"}),
    "node": frozenset({"-r", "--require"}),
    "julia": frozenset("-t --threads -p --procs -J --sysimage -L --load --machine-file".split()),
    "matlab": frozenset({"-logfile", "-sd", "-c"}),
    "octave": frozenset({"-p", "--path"}),
}
NAMES = frozenset({*_SYNTAXES, *_PYTHON_LAUNCHERS})
_NO_PROGRAM = re.compile(r"[\d.]+[A-Za-z]?|[^/$]*[=,:].*", re.S)


def launched(program: str, words: Sequence[str], resolve: Callable[[str], str]) -> Optional[Launch]:
    """Return what one of `NAMES` starts, or None if these arguments start nothing. `resolve` fills in variables."""
    if program in _PYTHON_LAUNCHERS:
        return _python_script(words, resolve)
    syntax, words = _SYNTAXES[program], list(words)
    verb, operands, position, splices = "", syntax.operands, 0, 8
    while position < len(words):
        word = words[position]
        if word[:1] == "$" and splices and (options := resolve(word))[:1] == "-":
            words[position : position + 1], splices = options.split(), splices - 1
            continue
        if word in _TAKES_TWO and program in _OF_TASKS:
            position += 2
        elif word in syntax.valued:
            position += 1
            if program == "blaunch":  # these name the hosts, in place of the operand
                operands = 0
        elif word[:1] in ("-", "+"):
            pass
        elif syntax.verbs and not verb:
            if word not in syntax.verbs:
                return None
            verb = word
        elif operands and syntax.has_image:
            return _in_container(verb, words[:position], word, words[position + 1 :], resolve)
        elif operands:
            operands -= 1
        elif not (program in _OF_TASKS and _NO_PROGRAM.fullmatch(word)):  # the value of an option that is not listed
            break
        position += 1
    return Launch(words[position:], words[:position])


def is_sure(program: str, launch: Launch) -> bool:
    """Return whether what this launcher seems to start cannot be the value of an option that is not listed."""
    words = [launch.image, *launch.words] if launch.image else launch.words
    if program in _PYTHON_LAUNCHERS or INTERPRETER.fullmatch(program):  # its script was found by its suffix
        script = [word for word in words[1:] if word[:1] != "-"]
        return "-m" in words[:2] or not script or not labels.may_be_a_value(program, launch.options, script)
    syntax, options = _SYNTAXES[program], launch.options
    if not words:
        return False
    if syntax.operands and not syntax.has_image:  # a value that was taken for the operand shifts all that follows
        last = max([at for at, option in enumerate(options) if option[:1] == "-"], default=-1)
        options = options[: last + 1]
    return (
        _starts_others(words[0]) or len(words) == 1 or not labels.may_be_a_value(program, options, words, syntax.valued)
    )


def interpreted(name: str, words: Sequence[str], resolve: Callable[[str], str]) -> Optional[Launch]:
    """Return an interpreter's command without what hides its script, or None if nothing does.

    A script is hidden by an option whose value looks like one, or by a module that only starts it.
    """
    kind, position, misleads = name.rstrip("0123456789."), 0, False
    flags = []
    while position + 1 < len(words) and words[position][:1] == "-":
        word, following = words[position : position + 2]
        if kind == "python" and word == "-m" and following in _LAUNCHING_MODULES:
            return _python_script(words[position + 2 :], resolve)
        if word in _INTERPRETER_OPTIONS.get(kind, ()):
            misleads |= following != "ignore" and not following.isdigit()
            position += 2
        else:
            flags.append(word)
            position += 1
    return Launch([name, *flags, *words[position:]], words[:position]) if misleads else None


def _python_script(words: Sequence[str], resolve: Callable[[str], str]) -> Optional[Launch]:
    """Return the script that a Python launcher starts. It is found by its suffix, as the options are too many."""
    for position, word in enumerate(words):
        if word in ("--no-python", "--no_python"):
            rest = next((at for at in range(position, len(words)) if words[at][:1] != "-"), len(words))
            return Launch(list(words[rest:]), words[:rest])
        if word in ("-m", "--module"):
            return Launch(["python", "-m", *words[position + 1 :]], words[:position])
        if word[:1] != "-" and resolve(word).endswith(".py"):
            return Launch(["python", *words[position:]], words[:position])
    return None


def _in_container(verb: str, options: list[str], image: str, words: list[str], resolve: Callable[[str], str]) -> Launch:
    """Return what a container runs. `run` hands its words to the entry point, which often runs them as a command."""
    words = words[1:] if words[:1] == ["--"] else words
    for option, following in zip(options, [*options[1:], ""]):
        name, _, value = option.partition("=")
        if name == "--entrypoint" and (value or following):
            return Launch([value or following, *words], options, image)
    is_command = bool(words) and (verb != "run" or _is_command("".join(resolve(words[0]).split()[:1])))
    return Launch(words, options, image, is_entry_point=not is_command)


def _is_command(word: str) -> bool:
    name = word.rpartition("/")[2]
    is_known = _starts_others(name) or name == "java"
    return word[:1] != "-" and (is_code(name) or is_known or "/bin/" in word or "$" in name)


def _starts_others(name: str) -> bool:
    return name in SHELLS or name in NAMES or bool(INTERPRETER.fullmatch(name))
