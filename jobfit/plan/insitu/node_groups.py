"""Turns a split into the groups of nodes that a scheduler is asked for."""

from __future__ import annotations

from esub.scheduler.whole_nodes import NodeGroup, Program
from jobcore.units import ceil_div
from jobfit.plan.insitu.model import Spec, Split, memory_mib


def node_groups(spec: Spec, split: Split) -> list[NodeGroup]:
    """The simulation's nodes, and then any in transit. Programs share a node's spare memory as they share its need."""
    cores, node_mib, transit_mib = spec.nodes.cores, spec.nodes.memory_mib, spec.nodes.transit_mib
    needed_mib = memory_mib([spec.simulation, *split.in_situ])
    programs = [Program("./simulation", cores, node_mib)]
    if split.helper_cores:
        helpers_mib = max(node_mib * memory_mib(split.in_situ) // needed_mib, 1)
        programs = [
            Program("./simulation", cores - split.helper_cores, node_mib - helpers_mib),
            Program("./in-situ", split.helper_cores, helpers_mib),
        ]
    count = split.simulation_nodes
    groups = [NodeGroup(count, cores, node_mib, ceil_div(needed_mib, count), tuple(programs))]
    if count := split.transit_nodes:
        each_mib = ceil_div(memory_mib(split.in_transit), count)
        groups.append(NodeGroup(count, cores, transit_mib, each_mib, (Program("./in-transit", cores, transit_mib),)))
    return groups
