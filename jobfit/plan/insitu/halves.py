"""Lists every choice for each half of the analyses: twice 2^15 choices stand for the 2^30 of 30 analyses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jobfit.plan.insitu.model import Floats, Spec, loads_of


@dataclass(frozen=True)
class Half:
    """Choice k has the loads in column k, and sends `numbers[n]` in transit if its bit n is set."""

    numbers: Sequence[int]
    loads: Floats

    def moved(self, choice: int) -> frozenset[int]:
        return frozenset(number for bit, number in enumerate(self.numbers) if choice >> bit & 1)


def halves(spec: Spec) -> tuple[Half, Half]:
    """Each has its share of the large analyses."""
    by_work = sorted(range(len(spec.analyses)), key=lambda number: spec.analyses[number].work_s)
    return _half(spec, by_work[::2]), _half(spec, by_work[1::2])


def _half(spec: Spec, numbers: Sequence[int]) -> Half:
    loads = np.zeros((4, 1))
    for number in numbers:
        loads = np.hstack([loads + loads_of(spec, spec.analyses[number], moved)[:, None] for moved in (False, True)])
    return Half(numbers, loads)
