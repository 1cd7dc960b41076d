"""Reads sbatch, srun and salloc command lines into the job descriptions that slurmctld would get."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.request import Unreadable
from esub.slurm.adapter import INFINITE
from esub.slurm.syntax.options import Options, read_options, sbatch_components, translated_options
from jobcore.site.hostlist import most_hosts
from jobcore.units import MIB, ceil_div, unit_bytes

_MEMORY_KINDS = ("mem", "mem-per-cpu", "mem-per-gpu")
_PREFIXES = {"sbatch": "SBATCH_", "salloc": "SALLOC_", "srun": "SLURM_"}
_VARIABLES = {
    "MEM_PER_NODE": "mem",
    "TIMELIMIT": "time",
    **{
        name.upper().replace("-", "_"): name
        for name in """mem-per-cpu mem-per-gpu account partition constraint exclusive job-name gpus gpus-per-node
        gpus-per-task cpus-per-gpu gpus-per-socket gres overcommit ignore-pbs export qos wckey reservation
        tres-per-task""".split()
    },
}
_INHERITED = (
    "mem",
    "time",
    "account",
    "job-name",
    "chdir",
    "qos",
    "wckey",
    "reservation",
    "mail-user",
)  # by the later components of a heterogeneous job
_TEXTS = {
    "partition": "partition",
    "account": "account",
    "job-name": "name",
    "constraint": "features",
    "nodelist": "req_nodes",
    "licenses": "licenses",
    "chdir": "work_dir",
    "qos": "qos",
    "wckey": "wckey",
    "mail-user": "mail_user",
    "reservation": "reservation",
}
_COUNTS = {
    "cpus-per-task": "cpus_per_task",
    "ntasks-per-node": "ntasks_per_node",
    "ntasks-per-gpu": "ntasks_per_tres",
    "mincpus": "pn_min_cpus",
    "sockets-per-node": "sockets_per_node",
}
_IN_A_NODE = ("sockets-per-node", "cores-per-socket", "threads-per-core")  # in the order of -B
_PER_GPU = {
    "gpus": "tres_per_job",
    "gpus-per-node": "tres_per_node",
    "gpus-per-socket": "tres_per_socket",
    "gpus-per-task": "tres_per_task",
    "cpus-per-gpu": "cpus_per_tres",
}


@dataclass(frozen=True)
class CommandLine:
    """An sbatch, srun or salloc command line, as the job descriptions that Slurm would make of it."""

    components: list[dict[str, str]]
    script: Optional[str]  # None for srun and salloc
    arguments: tuple[str, ...]  # of the script, or the whole command
    unreadable: Optional[str] = None
    exports: str = ""  # the list of `--export`, with a value for each name in it that has one
    has_deadline: bool = False


def wrapped(command: str) -> str:
    """Return the script that sbatch makes of `--wrap`."""
    return f"#!/bin/sh\n{command}\n"


def read_command_line(
    argv: Sequence[str],
    environment: Mapping[str, str],
    read_stdin: Callable[[], str],
    read_script: Callable[[str], Optional[str]],
) -> CommandLine:
    """Read a command line. Raises Unreadable only if not even the job's script or command can be found."""
    program, given = argv[0], []
    options, words = read_options(program, argv[1:])
    while words[:1] == [":"]:
        given.append(options)
        options, words = read_options(program, words[1:])
    given.append(options)
    script, name = None, posixpath.basename("".join(words[:1]))
    if program == "sbatch":
        if wrap := next((options["wrap"] for options in given if "wrap" in options), None):
            if words:
                raise Unreadable("--wrap takes no script arguments")
            script, name = wrapped(wrap), "wrap"
        else:
            script = read_script(words.pop(0)) if words else read_stdin()
            if script is None:
                raise Unreadable("the batch script cannot be read")
    prefix = _PREFIXES[program]
    inherited = {option: environment[prefix + key] for key, option in _VARIABLES.items() if prefix + key in environment}
    try:
        components = _merge(given, inherited, None if name == "wrap" else script)
        descriptions = [_description({"job-name": name or program, **options}) for options in components]
    except Unreadable as error:
        return CommandLine([], script, tuple(words), str(error))
    if len(descriptions) > 1:
        descriptions = [{**fields, "het_job_offset": str(offset)} for offset, fields in enumerate(descriptions)]
    names = components[0].get("export", "").split(",")
    exports = ",".join(f"{name}={environment[name]}" if name in environment else name for name in names)
    return CommandLine(descriptions, script, tuple(words), exports=exports, has_deadline="deadline" in components[0])


def _merge(given: list[Options], inherited: Options, script: Optional[str]) -> list[Options]:
    """Return each component's options. The command line beats the environment, which beats the script."""
    directed = sbatch_components(script) if script is not None else [{}]
    if script is not None and not any("ignore-pbs" in options for options in (*given, inherited, *directed)):
        directed[0] = {**translated_options(script), **directed[0]}
    components: list[Options] = []
    for offset in range(max(len(given), len(directed))):
        flags, lines = (source[offset] if offset < len(source) else {} for source in (given, directed))
        kinds = {kind for kind in _MEMORY_KINDS if kind in flags or kind in lines}
        if len(kinds or inherited.keys() & set(_MEMORY_KINDS)) > 1:
            raise Unreadable("--mem, --mem-per-cpu and --mem-per-gpu exclude each other")
        carried = {name: value for name, value in (components or [{}])[-1].items() if name in _INHERITED}
        merged = {**carried, **lines, **inherited, **flags}
        components.append({k: v for k, v in merged.items() if not kinds or k in kinds or k not in _MEMORY_KINDS})
    return components


def _description(options: Options) -> dict[str, str]:
    fields = {field: options[name] for name, field in _TEXTS.items() if name in options}
    fields.update({field: str(_count(name, options[name])) for name, field in _COUNTS.items() if name in options})
    fields.update(_tres(options))
    if per_task := re.search(r"(?:^|,)cpu[:=](\d{1,9})(?:,|$)", options.get("tres-per-task", "")):
        fields.setdefault("cpus_per_task", per_task[1])
    if "switches" in options:
        fields["req_switch"] = str(_count("switches", options["switches"].partition("@")[0]))
    fields.update({field: str(count) for field, count in _layout(options).items() if count})
    for name, field in (("mem", "min_mem_per_node"), ("mem-per-cpu", "min_mem_per_cpu")):
        if name in options:
            fields[field] = str(parse_memory(options[name]))
    if "mem-per-gpu" in options:
        fields["mem_per_tres"] = f"gres:gpu:{parse_memory(options['mem-per-gpu'])}"
    for name, field in (("time", "time_limit"), ("time-min", "time_min")):
        if name in options:
            fields[field] = str(parse_minutes(options[name]))
    if options.get("exclusive") in ("", "exclusive"):
        fields["shared"] = "0"
    if options.keys() & {"requeue", "no-requeue"}:
        fields["requeue"] = "0" if "no-requeue" in options else "1"
    if "overcommit" in options:
        fields["min_cpus"] = fields.get("min_nodes", "1")
    return fields


def _layout(options: Options) -> dict[str, int]:
    """Return the nodes and the tasks as sbatch adjusts them, in `_opt_verify` of its opt.c. 0 is not given."""
    least = most = 0
    tasks = _count("ntasks", options["ntasks"]) if "ntasks" in options else 0
    if "nodes" in options:
        low, _, high = options["nodes"].partition("-")
        least, most = _count("nodes", low), _count("nodes", high or low)
    elif "/" not in options.get("nodelist", "/"):  # a path names a file of them
        least = most_hosts(options["nodelist"][:4096])
    if tasks and tasks < least:
        least = most = tasks
    elif tasks:
        most = min(most, tasks)
    elif (least or "extra-node-info" in options) and most in (0, least) and "ntasks-per-node" not in options:
        given = {**dict(zip(_IN_A_NODE, options.get("extra-node-info", "").split(":"))), **options}
        counts = [
            _count(name, given[name].partition("-")[0]) for name in _IN_A_NODE if given.get(name, "") not in ("", "*")
        ]
        tasks = math.prod(counts, start=least or 1) if counts else 0
    return {"min_nodes": least, "max_nodes": most, "num_tasks": tasks}


def _tres(options: Options) -> dict[str, str]:
    """Return the TRES fields for the GPU options. Each option may hold a list, and two may share a field."""
    entries = {
        field: [f"gres:gpu:{part}" for part in options[name].split(",")]
        for name, field in _PER_GPU.items()
        if name in options
    }
    for name, field in (("gres", "tres_per_node"), ("tres-per-task", "tres_per_task")):
        if name in options:
            entries.setdefault(field, []).append(options[name])
    return {field: ",".join(parts) for field, parts in entries.items()}


def _count(name: str, text: str) -> int:
    match = re.fullmatch(r"0*([1-9]\d{0,8})([kKmM]?)", text, re.A)
    if match is None:
        raise Unreadable(f'--{name} takes a number above 0, not "{text}"')
    return int(match[1]) * (unit_bytes(match[2]) if match[2] else 1)


def parse_memory(text: str) -> int:
    """Parse a size as Slurm's options take it, into MiB."""
    match = re.fullmatch(r"(\d{1,15})(?:([KMGT])B?)?", text, re.I | re.A)
    if match is None:
        raise Unreadable(f'Slurm takes memory as a whole number with K, M, G or T, not "{text}"')
    return ceil_div(int(match[1]) * unit_bytes(match[2] or "M"), MIB)


def parse_minutes(text: str) -> int:
    """Parse a time limit as Slurm's options take it, into minutes."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return INFINITE
    match = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", text, re.A)
    if match is None:
        raise Unreadable(f'Slurm takes a time as minutes, M:S, H:M:S or D-H:M:S, not "{text}"')
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] is None and match[4] is None:
        return first + ceil_div(second, 60)
    return (days * 24 + first) * 60 + second + ceil_div(third, 60)
