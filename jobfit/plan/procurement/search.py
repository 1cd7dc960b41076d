"""Finds the best packages with few simulations: a random sample, then round after round of a model's favourites.

The model is XGBoost's. It guesses a package's mean wait, and is tested on packages that it has not seen.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Optional

import numpy as np
import xgboost

from jobfit.output.views import Json
from jobfit.plan.procurement.packages import Packages, categories_of, totals
from jobfit.plan.procurement.ranking import Trials
from jobfit.plan.simulation.engine import Floats, Ints

FEWEST = 40  # the model needs some to learn from, and some to be tested on
_SHARE, _USUAL_LEAST, _USUAL_MOST = 0.15, 500, 20_000
_SAMPLED, _ROUNDS = 0.25, 10
HITS = 0.05  # Hutchison counts this share of the packages, those with the lowest waits, as hits
_FOLDS, _TREES, _HELD_OUT, _MOST_FOR_CHOOSING = 5, 200, 0.25, 2000
_GRID = [{"max_depth": depth, "min_child_weight": weight} for depth, weight in itertools.product((3, 6), (1, 5))]
_MOST_THRESHOLDS = 4


class Found(NamedTuple):
    """The packages that a search simulated, and the test results of its model."""

    simulated: Ints
    sample: Ints  # the part that was drawn at random
    model: Optional[Json]
    first_guess_s: Optional[Floats]  # the wait of every package, from the sample alone


def usual_simulations(packages: int) -> int:
    """Return the default number of simulations for so many packages."""
    return min(max(math.floor(_SHARE * packages), _USUAL_LEAST), _USUAL_MOST)


def search(trials: Trials, simulations: int, seed: int, advance: Callable[[int], object]) -> Found:
    """Simulate a random sample of the packages, and then those that the model ranks best, `simulations` in all.

    It uses only the results that it asked for, so a resumed search ends as if it had never stopped.
    """
    shuffled = np.random.default_rng(seed).permutation(len(trials.packages))
    everything = simulations >= len(shuffled)
    sample = chosen = shuffled if everything else shuffled[: max(round(_SAMPLED * simulations), FEWEST // 2)]
    trials.run(sample, advance)
    if everything and len(sample) < FEWEST:
        return Found(chosen, sample, None, None)
    features = np.column_stack(list(features_of(trials.packages, trials.unplaceable).values()))
    settings, model = choose_and_test(features[sample], trials.mean_wait_s[sample])
    first_guess_s = None
    for rounds_left in range(0 if everything else _ROUNDS, 0, -1):
        guess_s = guess(settings, features[chosen], trials.mean_wait_s[chosen], features)
        first_guess_s = guess_s if first_guess_s is None else first_guess_s
        order = np.lexsort((trials.score_s(guess_s), trials.tier))
        favourites = order[~np.isin(order, chosen)][: math.ceil((simulations - len(chosen)) / rounds_left)]
        trials.run(favourites, advance)
        chosen = np.concatenate([chosen, favourites])
    return Found(chosen, sample, model, first_guess_s)


Settings = Mapping[str, float]


def features_of(packages: Packages, unplaceable: Ints) -> dict[str, Floats]:
    """Return the model's features by name: Hutchison's totals, and the part of each on nodes that larger jobs fit."""
    quotes = packages.quotes
    each = {**totals(quotes), "work": [quote.cpus * quote.speed for quote in quotes]}
    each["swap_iops"] = [quote.swap_iops or 0 for quote in quotes]
    for kind in categories_of(quotes)[:10]:
        each[f"{kind} nodes"] = [quote.category == kind for quote in quotes]
    for size in ("memory", "cpus", "gpus"):
        sizes = sorted({getattr(quote, size) for quote in quotes})[1:]
        for least, total in itertools.product(sizes[:: math.ceil(len(sizes) / _MOST_THRESHOLDS) or 1], totals(quotes)):
            each[f"{total} where {size} >= {least}"] = [
                v if getattr(q, size) >= least else 0 for q, v in zip(quotes, each[total])
            ]
    distinct = {tuple(values): name for name, values in reversed(each.items()) if any(values)}
    features = {name: packages.total(values) for values, name in reversed(distinct.items())}
    return {**features, "unplaceable": unplaceable.astype(float)}


def guess(settings: Settings, features: Floats, waits_s: Floats, others: Floats) -> Floats:
    """Train on `features` and `waits_s`, and predict the waits of `others`.

    The model learns the logarithm, since the waits span orders of magnitude and only the low ones matter.
    """
    parameters = {**settings, "eta": 0.08, "subsample": 0.8, "colsample_bytree": 0.7, "seed": 0, "verbosity": 0}
    # Its threads spin while they wait, which on a shared machine is far slower than one thread.
    data = xgboost.DMatrix(features, np.log1p(waits_s), nthread=1)
    model = xgboost.train({**parameters, "nthread": 1}, data, _TREES)
    return np.asarray(np.maximum(np.expm1(model.inplace_predict(others).astype(float)), 0))


def _rmse(guessed: Floats, true: Floats) -> float:
    return float(np.sqrt(np.mean((guessed - true) ** 2)))


def _cross_validated(settings: Settings, features: Floats, waits_s: Floats) -> Floats:
    fold, guessed = np.arange(len(waits_s)) % _FOLDS, np.empty(len(waits_s))
    for left_out in (fold == each for each in range(_FOLDS)):
        guessed[left_out] = guess(settings, features[~left_out], waits_s[~left_out], features[left_out])
    return guessed


def at_k(guessed_s: Floats, true_s: Floats, k: int) -> Json:
    """Return precision, recall and F1 of the k packages with the lowest guesses. A tie with the last hit is a hit."""
    is_hit = true_s <= np.sort(true_s)[math.ceil(HITS * len(true_s)) - 1]
    found = int(is_hit[np.argsort(guessed_s, kind="stable")[:k]].sum())
    return {"k": k, "precision": found / k, "recall": found / is_hit.sum(), "f1": 2 * found / (k + is_hit.sum())}


def choose_and_test(features: Floats, waits_s: Floats) -> tuple[Settings, Json]:
    """Choose the model's settings by cross-validation, and score them on packages that had no part in the choice.

    The packages must be a random sample in random order, since the last of them are held out.
    """
    split = len(waits_s) - math.ceil(_HELD_OUT * len(waits_s))
    few = min(split, _MOST_FOR_CHOOSING)
    guesses = [_cross_validated(settings, features[:few], waits_s[:few]) for settings in _GRID]
    best = int(np.argmin([_rmse(np.log1p(guessed), np.log1p(waits_s[:few])) for guessed in guesses]))
    guessed_s, true_s = guess(_GRID[best], features[:split], waits_s[:split], features[split:]), waits_s[split:]
    ks = sorted({math.ceil(HITS * len(true_s)), *(k for k in (10, 50, 100) if k <= len(true_s) // 2)})
    return _GRID[best], {
        "settings": _GRID[best],
        "trained_on": split,
        "held_out": len(true_s),
        "cross_validated_rmse_s": _rmse(guesses[best], waits_s[:few]),
        "rmse_s": _rmse(guessed_s, true_s),
        "spread_s": float(true_s.std()),
        "at_k": [at_k(guessed_s, true_s, k) for k in ks],
    }


def correlations(trials: Trials, sample: Ints) -> dict[str, dict[str, Optional[float]]]:
    """Return Pearson's correlation between each two of the packages' totals and waits, or None for a constant."""
    quotes = trials.packages.quotes
    amounts: dict[str, list[float]] = {**totals(quotes), "swap_iops": [quote.swap_iops or 0 for quote in quotes]}
    columns = {name: trials.packages.total(each)[sample] for name, each in amounts.items() if any(each)}
    columns["mean_wait_s"] = trials.mean_wait_s[sample]

    def between(first: Floats, second: Floats) -> Optional[float]:
        return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None

    return {name: {other: between(columns[name], columns[other]) for other in columns} for name in columns}
