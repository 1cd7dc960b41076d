"""The XGBoost model that guesses a package's mean wait, and how good its guesses are on packages it has not seen."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Optional

import numpy as np
import xgboost

from jobfit.output.views import Json
from jobfit.plan.procurement.packages import Packages, categories_of, totals
from jobfit.plan.simulation.engine import Floats, Ints

HITS = 0.05  # Hutchison counts this share of the packages, those with the lowest waits, as hits
Settings = Mapping[str, float]
_FOLDS, _TREES, _HELD_OUT, _MOST_FOR_CHOOSING = 5, 200, 0.25, 2000
_GRID = [{"max_depth": depth, "min_child_weight": weight} for depth, weight in itertools.product((3, 6), (1, 5))]
_MOST_THRESHOLDS = 4


def describe(packages: Packages, unplaceable: Ints) -> dict[str, Floats]:
    """The model's features for each package, by name.

    They are Hutchison's totals, and how much of each total is on nodes that the larger jobs fit.
    """
    quotes = packages.quotes
    each = {**totals(quotes), "work": [quote.cpus * quote.speed for quote in quotes]}
    each["swap_iops"] = [quote.swap_iops or 0 for quote in quotes]
    for kind in categories_of(quotes)[:10]:
        each[f"{kind} nodes"] = [quote.category == kind for quote in quotes]
    for size in ("memory", "cpus", "gpus"):
        sizes = sorted({getattr(quote, size) for quote in quotes})[1:]
        for least, total in itertools.product(sizes[:: math.ceil(len(sizes) / _MOST_THRESHOLDS) or 1], totals(quotes)):
            each[f"{total} where {size} >= {least}"] = [
                v * (getattr(q, size) >= least) for q, v in zip(quotes, each[total])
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
    """Precision, recall and F1 of the k packages with the lowest guesses. One that ties with the last hit is a hit."""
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


def correlations(columns: Mapping[str, Floats]) -> dict[str, dict[str, Optional[float]]]:
    """Pearson's correlation between each two columns, or None where one of them is constant."""

    def between(first: Floats, second: Floats) -> Optional[float]:
        return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None

    return {name: {other: between(columns[name], columns[other]) for other in columns} for name in columns}
