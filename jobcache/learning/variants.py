"""Sizes the variants of a signature apart, once its runs show that they differ."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Optional

from jobcache.learning import margin
from jobcache.learning.samples import Sample

_LEAST_RUNS = 2  # of a variant: one run cannot tell its variant from chance
_EXPLAINED, _APART = 0.7, 1.5


@dataclass(frozen=True)
class Variant:
    """The estimate from one variant's own runs."""

    name: str
    runs: int
    demand_mib: float
    predict_mib: int
    input_mib: Optional[float] = None  # the largest


def variants_of(good: Sequence[Sample]) -> tuple[Variant, ...]:
    """Those that have run more than once, if the variant explains most of how their demands differ. Else none."""
    by_name = collections.defaultdict(list)
    for sample in good:
        if sample.variant:
            by_name[sample.variant].append(sample)
    repeated = {name: runs for name, runs in by_name.items() if len(runs) >= _LEAST_RUNS}
    if len(repeated) < 2:
        return ()
    demands = [[run.demand_mib for run in runs] for runs in repeated.values()]
    peaks, whole = list(map(max, demands)), _scatter([demand for each in demands for demand in each])
    if max(peaks) <= _APART * min(peaks) or sum(map(_scatter, demands)) > (1 - _EXPLAINED) * whole:
        return ()
    return tuple([_variant(name, runs) for name, runs in repeated.items()])


def _scatter(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum([(value - mean) ** 2 for value in values])


def _variant(name: str, runs: Sequence[Sample]) -> Variant:
    demands = [run.demand_mib for run in runs]
    predict_mib = margin.with_margin(max(demands), len(runs), margin.spread_of(demands))
    input_mib = max([run.input_mib for run in runs if run.input_mib is not None], default=None)
    return Variant(name, len(runs), max(demands), predict_mib, input_mib)
