"""Simulates packages on every core, and keeps the results so that an interrupted run carries on."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Optional, TypeVar

import numpy as np

from jobfit.plan.procurement.packages import Packages
from jobfit.plan.simulation import engine, model
from jobfit.plan.simulation.engine import Floats, Ints
from jobfit.plan.simulation.model import Simulator, distinct

T = TypeVar("T")
_RESULT = re.compile(r"^(\d{1,9}) (\d+\.\d+(?:e[-+]\d+)?)\n", re.M | re.A)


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
