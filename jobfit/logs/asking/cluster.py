"""Describes what a scheduler says of its cluster, in the same terms for LSF and Slurm."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Optional

from jobcore.cost import Node
from jobcore.site.model import Site
from jobfit.logs.log import Log

DEFAULT_S = 30 * 86400
EARLIEST = 1_000_000_000  # in 2001, before either scheduler's present logs


@dataclass(frozen=True)
class Cluster:
    """What a scheduler says of its site."""

    name: str
    site: Site  # with the scheduler's settings in it
    logs: Sequence[Log]
    node: Node  # of the kind that has most of the CPUs
    queue_nodes: Mapping[str, Node] = field(default_factory=dict)  # the usual node of each queue
    notes: Sequence[str] = ()  # what its settings mean for the figures


@dataclass(frozen=True)
class Nodes:
    """A scheduler's nodes. Each is of the class that says how its scheduler shares it out."""

    usual: Node  # of the kind that has most of the CPUs
    of_queue: Mapping[str, Node] = field(default_factory=dict)  # the usual node of each queue
    sizes: Mapping[str, Node] = field(default_factory=dict)  # of each node, by its short name

    def of(self, host: str, queue: Optional[str]) -> Node:
        """Return the node of this name, or the queue's usual one if the scheduler lists none of that name."""
        usual = self.of_queue.get(queue or "", self.usual)
        return type(usual)(*self.sizes.get(short_name(host), usual))


def short_name(host: str) -> str:
    """Return a host's name without its domain, which the scheduler and the host may not both give."""
    return host.partition(".")[0]


def main_kind(nodes: Iterable[Node]) -> Node:
    """Return the kind of node that has most of the CPUs."""
    counts = collections.Counter(nodes)
    return max(counts, key=lambda kind: (kind.cpus * counts[kind], kind))
