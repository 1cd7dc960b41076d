"""Puts the simulated packages in order, and finds out which of the leaders the trace can tell apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Optional

import numpy as np

from jobfit.output.views import Json
from jobfit.plan.procurement.packages import Packages, categories_of, totals
from jobfit.plan.procurement.trials import Trials, in_parallel
from jobfit.plan.simulation import model, traces
from jobfit.plan.simulation.engine import Floats, Ints
from jobfit.plan.simulation.model import Simulator, Sizing, select_sizings

SHAKES, SHAKE_S, SHAKE_SHARE = 10, 60, 0.1


def prices(packages: Packages) -> Floats:
    """Return the total price of each package."""
    return packages.total([quote.price or 0 for quote in packages.quotes])


def in_order(trials: Trials, simulated: Ints) -> Ints:
    """Sort the simulated packages, best first: by the jobs that fit nowhere, then by wait, then by price."""
    keys = (prices(trials.packages), trials.score_s(trials.mean_wait_s), trials.tier)
    return np.asarray(simulated[np.lexsort((simulated, *(key[simulated] for key in keys)))])


def _shaken(simulator: Simulator, sizings: Sequence[Sizing], random: np.random.Generator) -> Simulator:
    """Return a simulator for the trace with each job a little later, and a little longer or shorter."""
    trace = simulator.trace
    submit_s = trace.submit_s + random.uniform(0, SHAKE_S, len(trace))
    run_s = np.minimum(trace.run_s * random.uniform(1 - SHAKE_SHARE, 1 + SHAKE_SHARE, len(trace)), trace.estimate_s)
    order = np.argsort(submit_s, kind="stable")
    trace = traces.select(replace(trace, submit_s=submit_s, run_s=run_s), order.tolist())
    return Simulator(trace, simulator.servers, simulator.scheduler, select_sizings(sizings, order))


def rank(
    trials: Trials, leaders: Ints, sizings: Sequence[Sizing], seed: int, advance: Callable[[int], object]
) -> list[Json]:
    """Describe the leading packages, and simulate each again on randomly perturbed ("shaken") traces.

    A package is `tied` with the first unless it is worse on the shaken traces by twice the spread of that gap.
    """
    random, waits_s = np.random.default_rng(seed), []
    for _ in range(SHAKES):
        simulator = _shaken(trials.simulator, sizings, random)
        waits_s.append(list(in_parallel(partial(trials.wait_s, simulator=simulator), leaders.tolist())))
        advance(len(leaders))
    shaken_s = np.array(waits_s)
    scores_s = trials.score_s(shaken_s, leaders)
    gaps_s = scores_s - scores_s[:, :1]
    tied = (gaps_s.mean(axis=0) <= 2 * gaps_s.std(axis=0, ddof=1)) & (trials.tier[leaders] == trials.tier[leaders[0]])
    return [
        {
            "rank": at + 1,
            **entry,
            "shaken_wait_s": float(shaken_s[:, at].mean()),
            "shaken_spread_s": float(shaken_s[:, at].std(ddof=1)),
            "tied": bool(tied[at]),
        }
        for at, entry in enumerate(in_parallel(partial(describe, trials), leaders.tolist()))
    ]


def describe(trials: Trials, package: int) -> Json:
    """Simulate a package, and return its servers, price, totals and waits."""
    quotes, contents, nodes = trials.packages.quotes, trials.packages.contents(package), trials.nodes(package)
    summary = model.summarise(trials.simulator, trials.simulator.run(nodes), nodes)
    spent = dict.fromkeys(categories_of(quotes), 0.0)
    for quote, count in contents:
        spent[quotes[quote].category] += count * (quotes[quote].price or 0)
    return {
        "servers": {quotes[quote].name: count for quote, count in contents},
        "price": round(sum(spent.values()), 2),
        "spent": spent,
        **{name: sum(each[quote] * count for quote, count in contents) for name, each in totals(quotes).items()},
        **{key: summary[key] for key in ("mean_wait_s", "p95_wait_s", "mean_stretch", "unplaceable", "utilisation")},
    }


def budget_split(ranking: Sequence[Json]) -> dict[str, float]:
    """Return the share of these packages' total price that goes to each category."""
    whole = sum(entry["price"] for entry in ranking)
    return {kind: sum(entry["spent"][kind] for entry in ranking) / whole for kind in ranking[0]["spent"]}


def with_nothing_bought(simulator: Simulator, first: int) -> Json:
    """Return the figures of the site's own nodes, which are the simulator's servers from `first` on."""
    nodes = np.arange(first, len(simulator.servers))
    return model.summarise(simulator, simulator.run(nodes), nodes)


def best_without_swap(trials: Trials, order: Ints) -> Optional[Json]:
    """Return the best simulated package with no swap, or None if all packages have swap or none has."""
    packages: Packages = trials.packages
    swapping = packages.total([quote.swap_iops != 0 for quote in packages.quotes])[order] > 0
    if swapping.all() or not swapping.any():
        return None
    return {"rank": int(swapping.argmin()) + 1, **describe(trials, int(order[swapping.argmin()]))}


def shortest_wait(trials: Trials, order: Ints) -> Optional[Json]:
    """Return the package with the shortest wait if it lost for leaving more jobs out, or else None."""
    at = int(trials.mean_wait_s[order].argmin())
    if trials.tier[order[at]] == trials.tier[order[0]]:
        return None
    return {"rank": at + 1, **describe(trials, int(order[at]))}
