"""Finds the best packages with few simulations: a random sample, then round after round of the model's favourites."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Optional

import numpy as np

from jobfit.output.views import Json
from jobfit.plan.procurement import surrogate
from jobfit.plan.procurement.trials import Trials
from jobfit.plan.simulation.engine import Floats, Ints

FEWEST = 40  # the model needs some to learn from, and some to be tested on
_SHARE, _USUAL_LEAST, _USUAL_MOST = 0.15, 500, 20_000
_SAMPLED, _ROUNDS = 0.25, 10


class Found(NamedTuple):
    """The packages that a search simulated, and the test results of its model."""

    simulated: Ints
    sample: Ints  # the part that was drawn at random
    model: Optional[Json]
    first_guess_s: Optional[Floats]  # of every package, from the sample alone


def usual_simulations(packages: int) -> int:
    """The default number of simulations for so many packages."""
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
    features = np.column_stack(list(surrogate.describe(trials.packages, trials.unplaceable).values()))
    settings, model = surrogate.choose_and_test(features[sample], trials.mean_wait_s[sample])
    first_guess_s = None
    for rounds_left in range(0 if everything else _ROUNDS, 0, -1):
        guess_s = surrogate.guess(settings, features[chosen], trials.mean_wait_s[chosen], features)
        first_guess_s = guess_s if first_guess_s is None else first_guess_s
        order = np.lexsort((trials.score_s(guess_s), trials.tier))
        favourites = order[~np.isin(order, chosen)][: math.ceil((simulations - len(chosen)) / rounds_left)]
        trials.run(favourites, advance)
        chosen = np.concatenate([chosen, favourites])
    return Found(chosen, sample, model, first_guess_s)
