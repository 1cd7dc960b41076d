"""Looks through programs that only start another: launchers, environment managers and container runtimes.

Released signatures depend on these tables, so additions go into `launchers.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional


class Wrapped(NamedTuple):
    """A wrapper's arguments, divided."""

    kept: list[str]  # its own options and operands that belong in the signature
    words: list[str]  # of the command that it starts


@dataclass(frozen=True)
class _Wrapper:
    valued: str = ""  # options that take the next word
    kept: str = ""  # further such options, which bear on the work
    verbs: str = ""  # one of these must come first
    operands: int = 0  # words between the options and the command
    keeps_operands: bool = False


_MPI = _Wrapper(
    "-H -host --host -hosts -hostfile --hostfile -machinefile --machinefile -f -x -wdir --wdir --map-by --bind-to "
    "-bind-to --rank-by --prefix",
    kept="-n -np --np -N -ppn -npernode --npernode",
)
_CONDA = _Wrapper("--cwd", kept="-n --name -p --prefix", verbs="run")
_APPTAINER = _Wrapper(
    "-B --bind -H --home -W --workdir --pwd --cwd --env --env-file -o --overlay -S --scratch --mount --no-mount",
    kept="--app",
    verbs="exec run",
    operands=1,
    keeps_operands=True,
)
_DOCKER = _Wrapper(
    "-v --volume -e --env --env-file -w --workdir -u --user --name --mount --gpus --network -p --publish --cpus "
    "-l --label --device --ipc --platform --group-add --cpu-shares",
    kept="--entrypoint -m --memory --shm-size",
    verbs="run",
    operands=1,
    keeps_operands=True,
)
WRAPPERS = {
    "env": _Wrapper("-u --unset -C --chdir"),
    "exec": _Wrapper("-a"),
    "command": _Wrapper(),
    "nohup": _Wrapper(),
    "setsid": _Wrapper(),
    "time": _Wrapper("-o --output -f --format"),
    "nice": _Wrapper("-n --adjustment"),
    "ionice": _Wrapper("-c -n --class --classdata"),
    "stdbuf": _Wrapper("-i -o -e"),
    "timeout": _Wrapper("-s --signal -k --kill-after", operands=1),
    "taskset": _Wrapper(operands=1),
    "flock": _Wrapper("-w --timeout", operands=1),
    "numactl": _Wrapper("-N -m -C -i -p --cpunodebind --membind --physcpubind --interleave"),
    "xvfb-run": _Wrapper("-s -n -e -f --server-args"),
    "srun": _Wrapper(
        "-o --output -e --error -i --input -J --job-name -t --time -p --partition -A --account -w --nodelist "
        "--mem --mem-per-cpu --mpi --cpu-bind --gres -G --gpus --export -D --chdir -m --distribution -C --constraint",
        kept="-n --ntasks -c --cpus-per-task -N --nodes --ntasks-per-node --container-image",
    ),
    **dict.fromkeys(("mpirun", "mpiexec", "mpiexec.hydra", "orterun"), _MPI),
    **dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA),
    **dict.fromkeys(("uv", "poetry", "pipenv", "pixi"), _Wrapper("--with --project --python", "-e", "run")),
    **dict.fromkeys(("singularity", "apptainer"), _APPTAINER),
    **dict.fromkeys(("docker", "podman"), _DOCKER),
}


def unwrap(program: str, words: Sequence[str]) -> Optional[Wrapped]:
    """Divide a wrapper's arguments into its own and the command that it starts. Return None if it is no wrapper."""
    wrapper = WRAPPERS.get(program)
    if wrapper is None:
        return None
    kept, position = [], 0
    verbs, operands, keep = wrapper.verbs.split(), wrapper.operands, wrapper.kept.split()
    while position < len(words):
        word = words[position]
        name, equals, value = word.partition("=")
        if name in keep or name in wrapper.valued.split():
            if not equals:
                position += 1
                value = "".join(words[position : position + 1])
            if name in keep:
                kept += [name, value]
        elif word.startswith("-"):
            if word[:2] in keep and word[2:].isdigit():
                kept += [word[:2], word[2:]]
        elif verbs:
            if word not in verbs:
                return None
            verbs = []
        elif operands:
            if wrapper.keeps_operands:  # what follows an image is the command's own
                return Wrapped([*kept, word], list(words[position + 1 :]))
            operands -= 1
        else:
            break
        position += 1
    return Wrapped(kept, list(words[position:]))
