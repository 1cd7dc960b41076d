"""Lists every package that a budget buys: one model from each category, with too little left for another server."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jobcore.errors import InputError
from jobcore.site.hostlist import MAX_NODES
from jobfit.plan.simulation.engine import Floats, Ints
from jobfit.plan.simulation.model import PER_GIB, Server, distinct

MAX_PACKAGES, MAX_CHOICES = 2_000_000, 20_000
GPU_NODES = "gpu"
_TOO_MANY = "lower --budget, or leave some quotes out, or put them in fewer categories"


class Constraint(NamedTuple):
    """A lower or upper bound on something that a package contains."""

    name: str  # of a category, a quote or a total
    amount: float
    at_least: bool = True


@dataclass(frozen=True)
class Packages:
    """A table with a row for each distinct package, and a column for each category.

    `quote` holds positions in `quotes`, and `count` how many are bought. Where the count is 0, so is the quote.
    """

    quotes: Sequence[Server]
    quote: Ints
    count: Ints
    listed: int = 0  # the number before merging packages that differ only in a model of which they buy none

    def __len__(self) -> int:
        return len(self.count)

    def total(self, each: Sequence[float]) -> Floats:
        """Return, for each package, the sum over its servers of `each`, which has a value for each quote."""
        return np.asarray((np.array(each, float)[self.quote] * self.count).sum(axis=1))

    def contents(self, package: int) -> list[tuple[int, int]]:
        """Return the package's (quote, count) pairs, in the order of the file of quotes."""
        return sorted(pair for pair in zip(self.quote[package].tolist(), self.count[package].tolist()) if pair[1])


def categories_of(quotes: Sequence[Server]) -> list[str]:
    return list(dict.fromkeys(quote.category for quote in quotes))


def totals(quotes: Sequence[Server]) -> dict[str, list[float]]:
    """Return, for each total (nodes, CPUs, memory and GPUs), what one server of each quote adds to it."""
    return {
        "nodes": [1] * len(quotes),
        "cpus": [quote.cpus for quote in quotes],
        "memory_gib": [quote.memory / PER_GIB for quote in quotes],
        "gpus": [quote.gpus for quote in quotes],
    }


def _weights(quotes: Sequence[Server], name: str) -> list[float]:
    measures = {
        GPU_NODES: [float(quote.gpus > 0) for quote in quotes],
        **totals(quotes),
        **{kind.name.lower(): [float(quote is kind) for quote in quotes] for kind in quotes},
        **{kind: [float(q.category == kind) for q in quotes] for kind in categories_of(quotes) if kind != GPU_NODES},
    }
    if name.lower() not in measures:
        known = ", ".join(dict.fromkeys([*categories_of(quotes), GPU_NODES, *totals(quotes)]))
        raise InputError(f'no constraint can be put on "{name}"; name a quote, or one of {known}')
    return measures[name.lower()]


def list_packages(quotes: Sequence[Server], budget: float, constraints: Sequence[Constraint] = ()) -> Packages:
    """Return the packages that spend the budget and meet the constraints. Raise InputError for none or too many."""
    weights = [_weights(quotes, constraint.name) for constraint in constraints]
    cents, budget_cents = [round(100 * (quote.price or 0)) for quote in quotes], round(100 * budget)
    if budget_cents < min(cents):
        cheapest = quotes[cents.index(min(cents))]
        raise InputError(
            f"a budget of {budget:,.0f} buys nothing; the cheapest is {cheapest.name}, at {cheapest.price:,.0f}"
        )
    if budget_cents // min(cents) > MAX_NODES:
        raise InputError(f"that buys over {MAX_NODES:,} nodes, and too many packages to list; lower --budget")
    groups = [[at for at, quote in enumerate(quotes) if quote.category == kind] for kind in categories_of(quotes)]
    if math.prod(map(len, groups)) > MAX_CHOICES:
        raise InputError(f"too many packages to list, with over {MAX_CHOICES:,} choices of models; {_TOO_MANY}")
    room, choices, counts = MAX_PACKAGES, [], []
    for choice in itertools.product(*groups):
        counts.append(_fillings([min(cents[at], budget_cents + 1) for at in choice], budget_cents, room))
        choices.append(np.where(counts[-1] > 0, choice, 0))
        room -= len(counts[-1])
    every = Packages(quotes, np.concatenate(choices), np.concatenate(counts))
    allowed = every.count.any(axis=1)
    for constraint, each in zip(constraints, weights):
        amounts = every.total(each)
        meets = amounts >= constraint.amount if constraint.at_least else amounts <= constraint.amount
        if not (allowed & meets).any():
            word, best = ("least", amounts[allowed].max()) if constraint.at_least else ("most", amounts[allowed].min())
            raise InputError(
                f"no package that spends a budget of {budget:,.0f} has at {word} {constraint.amount:g} of "
                f"{constraint.name}; change --budget, or give --at-{word} {constraint.name}={best:g}"
            )
        allowed &= meets
    rows = np.hstack([every.quote[allowed], every.count[allowed]])
    rows = distinct(list(rows.T[::-1]))[0][:, ::-1]  # reversed, since the last column sorts first
    return Packages(quotes, rows[:, : len(groups)], rows[:, len(groups) :], int(allowed.sum()))


def _fillings(prices: Sequence[int], budget: int, room: int) -> Ints:
    """Return each way to spend the budget: any counts of the dearer models, and the rest on the cheapest."""
    *dearer, cheapest = sorted(range(len(prices)), key=lambda at: -prices[at])
    counts, left = np.zeros((1, len(prices)), np.int64), np.array([budget], np.int64)
    for at in dearer:
        options = left // prices[at] + 1
        if options.sum() > room:
            raise InputError(f"too many packages to list: over {MAX_PACKAGES:,}; {_TOO_MANY}")
        counts, left = np.repeat(counts, options, axis=0), np.repeat(left, options)
        counts[:, at] = np.arange(len(left)) - np.repeat(np.cumsum(options) - options, options)
        left -= counts[:, at] * prices[at]
    counts[:, cheapest] = left // prices[cheapest]
    return counts
