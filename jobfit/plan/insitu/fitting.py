"""Decides exactly whether any split fits in memory, however slow, and finds the limit at fault if none does."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Optional

import numpy as np
from numpy.typing import NDArray

from jobcore.units import ceil_div
from jobfit.plan.insitu.model import TRANSIT_MIB, Floats, Nodes, Spec, halves, memory_mib, split_of


@dataclass(frozen=True)
class Remedy:
    """A field of `Nodes`, and its least value at which a split fits with all else unchanged."""

    field: str
    value: int


class Fitting:
    """Tells whether the simulation and the analyses of one spec fit the memory of given nodes."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self.halves = spec, halves(spec)
        self._analyses_mib = memory_mib(spec.analyses)
        self._total_mib = spec.simulation.memory_mib + self._analyses_mib

    @functools.cached_property
    def _sums(self) -> list[tuple[Floats, NDArray[np.intp]]]:
        """Return, for each half, the sizes that it can move in rising order, and a choice for each size."""
        return [np.unique(half.loads[TRANSIT_MIB], return_index=True) for half in self.halves]

    def on(self, nodes: Nodes) -> Optional[frozenset[int]]:
        """Return analyses that fit in transit on the fewest nodes while the rest fit in situ, or None if none do."""
        spec = replace(self._spec, nodes=nodes)
        if not spec.allows_in_situ:
            everything = frozenset(range(len(spec.analyses)))
            return everything if split_of(spec, everything) else None
        lack_mib = self._total_mib - nodes.count * nodes.memory_mib  # with everything in situ
        if lack_mib <= 0:
            return frozenset()
        if nodes.transit_mib <= nodes.memory_mib:
            return None
        transit_nodes = ceil_div(lack_mib, nodes.transit_mib - nodes.memory_mib)
        # Each node given to transit pushes more memory out of the rest, which may in turn need more nodes.
        while (excess_mib := lack_mib + transit_nodes * nodes.memory_mib) <= self._analyses_mib:
            moved_mib, moved = self._least_to_move(excess_mib)
            if moved_mib <= transit_nodes * nodes.transit_mib:
                return moved
            transit_nodes = ceil_div(moved_mib, nodes.transit_mib)
        return None

    def remedies(self) -> Iterator[Remedy]:
        """Yield a remedy for each limit that is enough to raise alone."""
        nodes = self._spec.nodes
        enough = {
            "count": ceil_div(self._total_mib, min(nodes.memory_mib, nodes.transit_mib)) + 1,
            "cores": 2,
            "memory_mib": self._total_mib,
            "transit_mib": self._analyses_mib,
        }
        for field, high in enough.items():
            low = getattr(nodes, field)
            if high > low and self._fits_with(field, high):
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (low, middle) if self._fits_with(field, middle) else (middle, high)
                yield Remedy(field, high)

    def _fits_with(self, field: str, value: int) -> bool:
        return self.on(replace(self._spec.nodes, **{field: value})) is not None

    def _least_to_move(self, at_least_mib: int) -> tuple[int, frozenset[int]]:
        """Return the least total memory of any analyses that is at least `at_least_mib`, and those analyses."""
        (first_mib, first_choices), (second_mib, second_choices) = self._sums
        partners = np.minimum(np.searchsorted(second_mib, at_least_mib - first_mib), len(second_mib) - 1)
        sums_mib = first_mib + second_mib[partners]
        at = int(np.where(sums_mib >= at_least_mib, sums_mib, np.inf).argmin())
        first, second = self.halves
        return int(sums_mib[at]), first.moved(int(first_choices[at])) | second.moved(int(second_choices[partners[at]]))
