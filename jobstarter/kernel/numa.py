"""The machine's NUMA nodes, from /sys: their CPUs, their memory and their distances."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from jobcore.units import parse_cpu_list
from jobstarter.kernel import procfs

_SYSTEM = Path("/sys/devices/system")
_RECLAIMABLE = ("Active_file", "Inactive_file", "SReclaimable")


@dataclass(frozen=True)
class NumaNode:
    """One node, as it is now. Sizes are in bytes."""

    number: int
    cpus: tuple[int, ...]  # online, with the threads of a core next to each other
    free: int
    cache: int = 0  # which the kernel can drop
    distances: tuple[int, ...] = ()  # to each of the machine's nodes, by rising number


def online_cpus() -> frozenset[int]:
    return parse_cpu_list(procfs.read(_SYSTEM / "cpu/online").decode())


def nodes() -> list[NumaNode]:
    """Return the NUMA nodes by rising number, including any with no CPUs. A kernel without NUMA has one."""
    online = online_cpus()
    found = [
        _node(
            int(path.name.removeprefix("node")),
            _cpus(path) & online,
            procfs.read(path / "meminfo"),
            procfs.read(path / "distance"),
        )
        for path in _SYSTEM.glob("node/node[0-9]*")
    ]
    return sorted(found, key=lambda node: node.number) or [_node(0, online, procfs.read("/proc/meminfo"), b"")]


def nodes_of(cpus: Collection[int]) -> frozenset[int]:
    """Return the numbers of the nodes that have any of these CPUs."""
    paths = _SYSTEM.glob("node/node[0-9]*")
    return frozenset(int(path.name.removeprefix("node")) for path in paths if not _cpus(path).isdisjoint(cpus))


def sum_by_node(numa_stat: bytes, names: Collection[bytes]) -> dict[int, int]:
    """Add up the lines of a cgroup's memory.numa_stat that have these names, in the file's own unit."""
    sums: dict[int, int] = {}
    for name, amounts in re.findall(rb"^(\w+)(.*)", numa_stat, re.M):
        for node, amount in re.findall(rb" N(\d+)=(\d+)", amounts) if name in names else ():
            sums[int(node)] = sums.get(int(node), 0) + int(amount)
    return sums


def _cpus(node_directory: Path) -> frozenset[int]:
    return parse_cpu_list(procfs.read(node_directory / "cpulist").decode())


def _node(number: int, cpus: Collection[int], meminfo: bytes, distances: bytes) -> NumaNode:
    sizes = procfs.numbers(re.sub(rb"(?m)^Node \d+ ", b"", meminfo).replace(b"(file)", b"_file"))
    return NumaNode(
        number=number,
        cpus=tuple(sorted(cpus, key=_core)),
        free=sizes.get("MemFree", 0),
        cache=sum(sizes.get(name, 0) for name in _RECLAIMABLE),
        distances=tuple(map(int, distances.split())),
    )


def _core(cpu: int) -> tuple[int, int]:
    siblings = parse_cpu_list(procfs.read(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list").decode())
    return min(siblings, default=cpu), cpu
