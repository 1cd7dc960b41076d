"""Reads the spec file of nodes, simulation and analyses, and fills in figures from measured runs."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jobcache.learning.samples import is_usable, need_mib
from jobcore import units
from jobcore.records import Run
from jobcore.site import strict_yaml
from jobcore.site.strict_yaml import Node, Section
from jobfit.output.views import counted
from jobfit.plan.insitu.model import Nodes, Spec, Task

# The search's time and memory double with every two analyses.
MOST_ANALYSES, MOST_NODES, MOST_CORES, LONGEST_NAME = 40, 1_000_000, 100_000, 64
MOST_MIB = 1 << 40  # sums of sizes stay exact as floats

_TASK_KEYS = ("work", "memory", "signature", "measured_iterations")
_MEANINGS = {
    "nodes": "what the job may use, as in nodes: {count: 4, cores: 8, memory: 32GiB, bandwidth: 2GiB/s}",
    "simulation": "what it needs, as in simulation: {work: 18s, memory: 80GiB}",
    "analyses": "a list of entries such as - {name: slice, work: 6s, memory: 12GiB, input: 2GiB}",
    "count": "the number of nodes in all, as in count: 4",
    "cores": "the cores of one node, as in cores: 8",
    "memory": "a size, as in memory: 32GiB",
    "bandwidth": "how fast one node can receive, as in bandwidth: 2GiB/s",
    "name": "a name for it, as in name: slice",
    "work": "its CPU time for one iteration over all cores, as in work: 6s",
    "input": "what it takes from the simulation in one iteration, as in input: 2GiB, or 0",
}


@dataclass(frozen=True)
class Measured:
    """What one iteration of a program needs, by the measured runs of its signature."""

    figures: dict[str, float]  # by the spec's keys, in core-seconds, MiB and bytes. One that is unknown is absent
    origin: str


Measure = Callable[[str, int], Measured]  # from a signature, and the iterations in each of its runs


def measure_runs(signature: str, runs: Sequence[Run], iterations: int) -> Measured:
    """Return what one iteration needs, from runs that are listed newest first. Raise ValueError if that is unknown."""
    usable = [run for run in runs if is_usable(run)]
    if not usable:
        doubt = next((f" (one is incomplete: {run.incomplete[0]})" for run in runs if run.incomplete), "")
        raise ValueError(f"no recent run of {signature} ended well and was measured whole{doubt}; give the figures")
    most_mib = max(map(need_mib, usable))
    if any(run.ending.for_memory for run in runs[: runs.index(usable[0])]):
        raise ValueError(
            f"a run of {signature} has since been killed for memory, so its need is unknown; "
            "run it with more, or give the figures"
        )
    figures: dict[str, float] = {"memory": max(math.ceil(most_mib), 1)}
    if cpu_s := [run.usage.cpu_s for run in usable if run.usage.cpu_s]:
        figures = {"work": statistics.median(cpu_s) / iterations, **figures}
    if read := [run.usage.read_chars for run in usable if run.usage.read_chars is not None]:
        figures["input"] = statistics.median(read) / iterations
    return Measured(figures, f"{counted(len(usable), 'run')} of {signature}, each {counted(iterations, 'iteration')}")


def read_spec(path: Path, measure: Measure) -> Spec:
    """Read the spec, or raise InputError with the line and a remedy."""
    root = strict_yaml.load(path)
    top = root.section("nodes", "simulation", "analyses", "iterations")
    nodes, simulation = _nodes(_required(root, top, "nodes")), _required(root, top, "simulation")
    own = simulation.section(*_TASK_KEYS, "pauses")
    return Spec(
        nodes=nodes,
        simulation=_task("simulation", simulation, own, measure, has_input=False),
        analyses=_analyses(_required(root, top, "analyses"), measure),
        pauses=own.get("pauses", Node.boolean, False),
        iterations=top.optional("iterations", Node.count),
    )


def _required(parent: Node, section: Section, key: str) -> Node:
    if key not in section.nodes:
        raise parent.error(f'"{key}" is missing; give {_MEANINGS[key]}')
    return section.nodes[key]


def _nodes(node: Node) -> Nodes:
    section = node.section("count", "cores", "memory", "transit_memory", "bandwidth")
    memory_mib = _memory_mib(_required(node, section, "memory"))
    return Nodes(
        count=_count(_required(node, section, "count"), MOST_NODES),
        cores=_count(_required(node, section, "cores"), MOST_CORES),
        memory_mib=memory_mib,
        transit_mib=section.get("transit_memory", _memory_mib, memory_mib),
        bytes_per_s=_bytes_per_s(_required(node, section, "bandwidth")),
    )


def _analyses(node: Node, measure: Measure) -> tuple[Task, ...]:
    entries = node.items()
    if not entries:
        raise node.error(f"there are none; give {_MEANINGS['analyses']}")
    if len(entries) > MOST_ANALYSES:
        raise node.error(f"{len(entries)} are more than {MOST_ANALYSES}; add up the smallest into one entry")
    tasks: dict[str, Task] = {}
    for entry in entries:
        section = entry.section("name", *_TASK_KEYS, "input")
        name = _required(entry, section, "name").text().strip()
        if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
            raise entry.error(f"give it a name of 1 to {LONGEST_NAME} characters, on one line")
        if name in tasks:
            raise entry.error(f'two are named "{name}"; rename one')
        tasks[name] = _task(name, entry, section, measure, has_input=True)
    return tuple(tasks.values())


def _task(name: str, node: Node, section: Section, measure: Measure, *, has_input: bool) -> Task:
    """Read a task. A figure in the file takes the place of a measured one."""
    readers = {"work": _work_s, "memory": _memory_mib, **({"input": _input_bytes} if has_input else {})}
    figures: dict[str, float] = {}
    origin, unstated = None, [key for key in readers if key not in section.nodes]
    if "signature" in section.nodes and unstated:
        iterations = section.get("measured_iterations", Node.count, 1)
        measured = section.nodes["signature"].parse(lambda signature: measure(signature, iterations))
        figures = {key: value for key, value in measured.figures.items() if key in unstated}
        if unknown := [key for key in unstated if key not in figures]:
            raise node.error(f'its runs do not tell "{unknown[0]}"; give {_MEANINGS[unknown[0]]}')
        origin = f"{', '.join(figures)} from {measured.origin}"
    elif "measured_iterations" in section.nodes and "signature" not in section.nodes:
        raise node.error('"measured_iterations" is about the runs of a signature; name one, or leave the key out')
    for key, read in readers.items():
        if key not in figures:
            figures[key] = read(_required(node, section, key))
    return Task(name, figures["work"], int(figures["memory"]), figures.get("input", 0), origin)


def _count(node: Node, most: int) -> int:
    if node.count() > most:
        raise node.error(f"{node.count():,} is more than {most:,}; check the number")
    return node.count()


def _is_zero(node: Node) -> bool:
    return bool(re.fullmatch(r"0+(\.0+)? ?[A-Za-z/]*", node.text().strip()))


def _above_zero(node: Node) -> Node:
    """Refuse a zero here, since the parsers of units would advise leaving the key out."""
    if _is_zero(node):
        raise node.error("it must be more than 0; give the smallest that it may be")
    return node


def _work_s(node: Node) -> float:
    return _above_zero(node).parse(units.parse_seconds)


def _memory_mib(node: Node) -> int:
    if (mib := _above_zero(node).mib()) > MOST_MIB:
        raise node.error(f'"{node.text()}" is more than 1024 PiB; check the unit')
    return mib


def _input_bytes(node: Node) -> int:
    return 0 if _is_zero(node) else node.parse(units.parse_bytes)


def _bytes_per_s(node: Node) -> int:
    text = _above_zero(node).text().strip()
    if re.search(r"(?i:bits?\b|bps$)|[KMGTkmgt]b\b", text):
        raise node.error(f'"{text}" may be in bits; write bytes, as in 11.6GiB/s for 100 Gbit/s')
    size = re.fullmatch(r"(.+)/ ?(s|sec)", text, re.I)
    if not size:
        raise node.error(f'"{text}" is not a bandwidth; write it like 2GiB/s')
    return node.parse(lambda _: units.parse_bytes(size[1]))
