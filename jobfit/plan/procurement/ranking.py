"""Simulates packages on every core, puts them in order, and finds which leaders the trace can tell apart."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Optional, TypeVar

import numpy as np

from jobfit.output.views import Json
from jobfit.plan.procurement.packages import Packages, categories_of, totals
from jobfit.plan.simulation import engine, model, traces
from jobfit.plan.simulation.engine import Floats, Ints
from jobfit.plan.simulation.model import Simulator, Sizing, distinct, select_sizings

T = TypeVar("T")
_RESULT = re.compile(r"^(\d{1,9}) (\d+\.\d+(?:e[-+]\d+)?)\n", re.M | re.A)
SHAKES, SHAKE_S, SHAKE_SHARE = 10, 60, 0.1


def cores() -> int:
    return len(os.sched_getaffinity(0))


def in_parallel(work: Callable[[int], T], items: Iterable[int]) -> Generator[T, None, None]:
    """Map `work` over the items with a thread for each core. Closing the generator cancels what has not started."""
    pool = ThreadPoolExecutor(cores())
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


class Trials:
    """Simulates packages and holds their mean waits.

    The simulator's servers are the quotes, followed by the nodes that the site already has.
    """

    def __init__(self, simulator: Simulator, packages: Packages, unplaceable_wait_s: Optional[float] = None) -> None:
        self.simulator, self.packages, self._unplaceable_wait_s = simulator, packages, unplaceable_wait_s
        self._existing = np.arange(len(packages.quotes), len(simulator.servers))
        self.mean_wait_s = np.full(len(packages), np.nan)  # of the jobs that ran
        self._file: Optional[Path] = None
        # Which jobs fit depends only on which models a package has, so it needs no simulation.
        _, models = distinct(list(np.where(packages.count > 0, packages.quote, -1).T))
        _, examples = np.unique(models, return_index=True)
        misfits = np.array([(~simulator.placeable(self.nodes(package))).sum() for package in examples], np.int64)
        self.unplaceable: Ints = misfits[models]
        # Packages compete on their score only within a tier.
        self.tier = self.unplaceable if unplaceable_wait_s is None else np.zeros_like(self.unplaceable)

    def nodes(self, package: int) -> Ints:
        """Return the cluster with this package bought, as positions in the simulator's servers."""
        quotes, counts = zip(*self.packages.contents(package))
        return np.concatenate([self._existing, np.repeat(quotes, counts)])

    def score_s(self, mean_wait_s: Floats, packages: Optional[Ints] = None) -> Floats:
        """Return the mean waits plus the charge for jobs that fit nowhere. The packages are on the last axis."""
        if self._unplaceable_wait_s is None:
            return mean_wait_s
        share = self.unplaceable[slice(None) if packages is None else packages] / len(self.simulator.trace)
        return np.asarray((1 - share) * mean_wait_s + share * self._unplaceable_wait_s)

    def wait_s(self, package: int, simulator: Optional[Simulator] = None) -> float:
        """Simulate the package, and return the mean wait of the jobs that ran."""
        simulator = simulator or self.simulator
        waits_s = model.waits_s(simulator, simulator.run(self.nodes(package)))
        return float(waits_s.mean()) if len(waits_s) else 0.0

    def keep_in(self, directory: Path, *, restart: bool) -> int:
        """Save results in `directory` from now on, and load those of an earlier run on the same input.

        Returns how many were loaded. `restart` discards them.
        """
        simulator, trace, digest = self.simulator, self.simulator.trace, hashlib.sha256()
        for part in (trace.submit_s, trace.run_s, trace.estimate_s, simulator.shape, simulator.need, simulator.factor):
            digest.update(part.tobytes())
        digest.update(self.packages.quote.tobytes() + self.packages.count.tobytes() + simulator.build.tobytes())
        digest.update(repr((simulator.servers, simulator.scheduler)).encode() + Path(engine.__file__).read_bytes())
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self._file = directory / digest.hexdigest()[:32]
        text = "" if restart or not self._file.exists() else self._file.read_text("ascii", "replace")
        results = [(int(package), float(wait_s)) for package, wait_s in _RESULT.findall(text)]
        for package, wait_s in results:
            if package < len(self.packages):
                self.mean_wait_s[package] = wait_s
        with open(self._file, "a") as file:
            file.truncate(text.rfind("\n") + 1)  # a crash may have torn the last line
        return int((~np.isnan(self.mean_wait_s)).sum())

    def run(self, packages: Ints, advance: Callable[[int], object]) -> None:
        """Simulate the packages that have no result yet. `advance` is told how many more are done."""
        new = packages[np.isnan(self.mean_wait_s[packages])].tolist()
        advance(len(packages) - len(new))
        with (
            open(self._file or os.devnull, "a", buffering=1) as file,
            contextlib.closing(in_parallel(self.wait_s, new)) as waits_s,
        ):
            for package, wait_s in zip(new, waits_s):
                self.mean_wait_s[package] = wait_s
                file.write(f"{package} {wait_s:.17e}\n")
                advance(1)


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
