"""Gives back, under `from_prior`, what a guess has taken from a job for no gain or at the risk of a long wait."""

from __future__ import annotations

import math
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import JobBounds, least_hosts, possible_server_types
from esub.decision.rewrite import Rewrite
from esub.request import Request
from esub.scheduler import registry
from jobcore.cost import Node
from jobcore.records import Change, Source
from jobcore.resources import Resources, number
from jobcore.site.model import Site

# Of a request for a whole node. It is over a half, so that two such jobs never share one and have to take turns.
_KEPT_WITHOUT_SWAP = 2 / 3
_GUESSES = (Source.PREDICTED, Source.PRIOR)


def size_by_cost(rewrite: Rewrite, own: Resources, site: Site, inputs: DecisionInputs, bounds: JobBounds) -> None:
    """Raise the guessed CPUs and reservation towards `own`, the job's amounts without them."""
    guessed = {change.field: change for change in rewrite.changes if change.source in _GUESSES}
    request, cpus, memory = rewrite.request, guessed.get("cpus"), guessed.get("reservation_mib")
    if not (guessed and inputs.guesses_for_all and own.memory_mib):
        return
    hosts, gpus = least_hosts(request, own), number(rewrite.now.gpus) or 0
    on_each_mib = own.memory_mib / hosts
    if (node := inputs.node or _node_of(request, site, bounds, on_each_mib, gpus / hosts)) is None:
        return
    has_swap = _has_swap(request, site, inputs)
    if memory and has_swap is False:
        of_node = min(on_each_mib / node.mib, 1)
        least_mib = math.ceil(_KEPT_WITHOUT_SWAP * of_node * own.memory_mib)
        _give_back(rewrite, memory, least_mib, "with no swap, a job that may need much of a node could have to wait")
    share = node.share(number(rewrite.now.cpus) or 1, rewrite.now.memory_mib or 0, gpus)
    by_gpus = "GPUs" if gpus and share == node.share(0, 0, gpus) else None
    if cpus:
        reason = f"fewer would free no part of a node, given its {by_gpus or 'memory'}"
        _give_back(rewrite, cpus, math.floor(share * node.cpus), reason)
    # Memory below that share still serves a neighbour that needs much of it, so it is kept only against a wait.
    if memory and not has_swap and memory.source is Source.PRIOR:
        free_mib = min(math.floor(share * node.mib), own.memory_mib)
        _give_back(rewrite, memory, free_mib, f"less would free no part of a node, given its {by_gpus or 'CPUs'}")


def _give_back(rewrite: Rewrite, guessed: Change, least: int, reason: str) -> None:
    """Raise a guessed amount to `least`, or to what it was before the guess if that is less."""
    if least <= (number(getattr(rewrite.now, guessed.field)) or 0):
        return
    if least < (number(guessed.before) or math.inf):
        rewrite.set(guessed.field, least, guessed.rule, reason, down=True, source=guessed.source)
    else:
        rewrite.set(guessed.field, guessed.before, guessed.rule, reason)
        rewrite.frees_nothing(guessed.field, reason)


def _node_of(request: Request, site: Site, bounds: JobBounds, asked_mib: float, gpus: float) -> Optional[Node]:
    """Return the kind of node with the least memory for each CPU on which the job's request fits, if any is known."""
    kinds = map(site.server_type, possible_server_types(site, request.placement))
    sizes = [(kind.slots, kind.memory_mib, kind.gpus or 0) for kind in kinds]
    sizes += [(host.cpus, host.memory_mib, host.gpus) for host in bounds.hosts]
    nodes = [Node(cpus, mib, its_gpus) for cpus, mib, its_gpus in sizes if cpus and mib and mib >= asked_mib]
    with_enough_gpus = [node for node in nodes if node.gpus >= gpus]
    return min(with_enough_gpus or nodes, key=lambda node: node.mib / node.cpus, default=None)


def _has_swap(request: Request, site: Site, inputs: DecisionInputs) -> Optional[bool]:
    """Return whether the job could swap wherever it may land, or None if some of those nodes have not said."""
    reports = [inputs.report_of(name) for name in possible_server_types(site, request.placement)]
    is_limited = registry.get(request.scheduler).memory_limits.why_no_swap(site, inputs.measured)
    if is_limited or any(report.no_swap for report in reports if report):
        return False
    return all(reports) or None
