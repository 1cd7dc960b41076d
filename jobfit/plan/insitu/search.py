"""Finds the split with the shortest period, by branch and bound over both halves of the analyses at once.

The choices of each half go into a k-d tree by their loads. A box of one tree with a box of the other stands for many
splits, and their least loads bound the period of all of them. The search goes down both trees, and drops each pair of
boxes that cannot beat the best split so far. If more pairs remain than it has room for, it follows those with the
lowest bounds, and the lowest bound of the rest is how much better a split could be.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Optional

import numpy as np
from numpy.typing import NDArray

from jobcore.units import ceil_div
from jobfit.plan.insitu.model import (
    TRANSIT_MIB,
    Floats,
    Half,
    Nodes,
    Spec,
    Split,
    halves,
    memory_mib,
    periods_s,
    split_of,
)

Ints = NDArray[np.int64]

WIDTHS = (1 << 8, 1 << 13, 1 << 18)  # the pairs kept at each level. A narrow pass finds a split to prune the next with
_TRIED = 1 << 12  # the pairs at each level from which a split is tried
_MEMORY_WEIGHTS = (0.0, 1.0)  # some specs are decided by time and some by memory, so there are trees for each
_BETTER = 1 - 1e-9  # periods closer than this count as equal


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
        """Return the least total memory of any analyses that is at least `at_least_mib`, and those analyses.

        If no total is that large, it returns a smaller one.
        """
        (first_mib, first_choices), (second_mib, second_choices) = self._sums
        partners = np.minimum(np.searchsorted(second_mib, at_least_mib - first_mib), len(second_mib) - 1)
        sums_mib = first_mib + second_mib[partners]
        at = int(np.where(sums_mib >= at_least_mib, sums_mib, np.inf).argmin())
        first, second = self.halves
        return int(sums_mib[at]), first.moved(int(first_choices[at])) | second.moved(int(second_choices[partners[at]]))


@dataclass(frozen=True)
class Solution:
    split: Split
    bound_s: float  # no split has a shorter period

    @property
    def is_exact(self) -> bool:
        return self.bound_s == self.split.period_s


class _Tree:
    """A k-d tree of a half's choices. Box k holds boxes 2k and 2k + 1 of the next level, down to single choices."""

    def __init__(self, half: Half, weights: Floats) -> None:
        self.half, self.depth = half, len(half.numbers)
        self.choices = np.arange(1 << self.depth)
        self._least: list[Floats] = []  # for each level but the last, which would double the memory
        for level in range(self.depth):
            boxes = self.choices.reshape(1 << level, -1)
            loads = half.loads.take(boxes, 1)
            self._least.append(loads.min(axis=2))
            widest = ((loads.max(axis=2) - self._least[-1]) * weights[:, None]).argmax(axis=0)
            order = loads[widest, np.arange(len(boxes))].argpartition(boxes.shape[1] // 2, axis=1)
            self.choices = np.take_along_axis(boxes, order, axis=1).ravel()

    def least(self, level: int, boxes: Ints) -> Floats:
        """Return the least loads in each of these boxes."""
        if level == self.depth:
            return self.half.loads.take(self.choices[boxes], 1)
        return self._least[level].take(boxes, 1)

    def samples(self, level: int, boxes: Ints) -> Ints:
        """Return a choice from each of these boxes."""
        size = 1 << self.depth - level
        return self.choices[boxes * size + size // 2]


class _Search:
    """Keeps the best split so far, starting from any split that fits."""

    def __init__(self, spec: Spec, moved: frozenset[int], period_s: float) -> None:
        self._spec, self.moved, self.period_s = spec, moved, period_s

    def descend(self, trees: Sequence[_Tree], width: int) -> float:
        """Go down both trees once, and return the lowest bound of the pairs for which there was no room."""
        pairs, levels, dropped_s = np.zeros((2, 1), np.int64), [0, 0], np.inf
        for step in range(len(self._spec.analyses)):
            side = step % 2
            levels[side] += 1
            pairs = pairs.repeat(2, axis=1)
            pairs[side] = 2 * pairs[side] + np.arange(pairs.shape[1]) % 2
            first, second = (tree.least(level, boxes) for tree, level, boxes in zip(trees, levels, pairs))
            bounds_s = periods_s(self._spec, first + second)
            tried = pairs[:, _lowest(bounds_s, _TRIED)]
            self._try(trees, [tree.samples(level, boxes) for tree, level, boxes in zip(trees, levels, tried)])
            hopeful = np.flatnonzero(bounds_s < self.period_s * _BETTER)
            if len(hopeful) > width:
                hopeful = hopeful[_lowest(bounds_s[hopeful], width)]
                dropped_s = min(dropped_s, float(bounds_s[hopeful].max()))
            if not len(hopeful):
                break
            pairs = pairs[:, hopeful]
        return dropped_s

    def _try(self, trees: Sequence[_Tree], choices: Sequence[Ints]) -> None:
        first, second = (tree.half for tree in trees)
        found_s = periods_s(self._spec, first.loads[:, choices[0]] + second.loads[:, choices[1]])
        at = int(found_s.argmin())
        if found_s[at] < self.period_s * _BETTER:
            self.period_s = float(found_s[at])
            self.moved = first.moved(int(choices[0][at])) | second.moved(int(choices[1][at]))


def solve(spec: Spec, widths: Sequence[int] = WIDTHS) -> Optional[Solution]:
    """Return the fastest split, or None if none fits. An analysis is in transit only if that saves time."""
    fitting = Fitting(spec)
    moved = fitting.on(spec.nodes)
    start = None if moved is None else split_of(spec, moved)
    if moved is None or start is None:
        return None
    search, bound_s = _Search(spec, moved, start.period_s), 0.0

    @functools.cache
    def trees(memory_weight: float) -> list[_Tree]:
        return [_Tree(half, _weights(spec.nodes, memory_weight * search.period_s)) for half in fitting.halves]

    for width, memory_weight in itertools.product(widths, _MEMORY_WEIGHTS):
        bound_s = max(bound_s, search.descend(trees(memory_weight), width))
        if bound_s >= search.period_s * _BETTER:
            break
    split = _brought_back(spec, search.moved)
    return Solution(split, split.period_s if bound_s >= split.period_s * _BETTER else bound_s)


def _weights(nodes: Nodes, held_s: float) -> Floats:
    """Return the node-seconds that a unit of each load stands for, so that a box is cut where it matters most."""
    return np.array([1 / nodes.cores, held_s / nodes.memory_mib, 1, held_s / nodes.transit_mib])


def _lowest(values: Floats, count: int) -> Ints:
    """Return the positions of the `count` lowest values, in no order."""
    return np.argpartition(values, count)[:count] if len(values) > count else np.arange(len(values))


def _brought_back(spec: Spec, moved: frozenset[int]) -> Split:
    """Return the split after moving back in situ each analysis that costs no time there."""
    split = split_of(spec, moved)
    assert split is not None
    for number in sorted(moved):
        other = split_of(spec, moved - {number})
        if other and other.period_s <= split.period_s:
            return _brought_back(spec, moved - {number})
    return split
