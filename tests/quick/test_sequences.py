"""The mathematics of walltime plans."""

import itertools
import random

import pytest

from jobcache.learning.walltime.sequences import (
    ALWAYS,
    NEVER,
    WHERE_IT_PAYS,
    Costs,
    Discrete,
    Step,
    cheapest,
    expected_cost,
    from_runs,
    requests_s,
)
from jobfit.plan.walltime import distributions
from jobfit.plan.walltime.strategies import STRATEGIES, Problem, periodic_steps

EXAMPLE = Discrete.of([(20, 0.66), (40, 0.26), (80, 0.08)])


def fixed(seconds, *prices):
    return Costs(*prices, checkpoint_s=lambda _: seconds, restart_s=lambda _: seconds)


def test_the_worked_examples():
    costs, plans = fixed(7), ([Step(20), Step(80)], [Step(20, True), Step(40), Step(80)])
    assert [expected_cost(steps, EXAMPLE, costs) for steps in plans] == pytest.approx([47.2, 41.54])
    best = [cheapest(EXAMPLE, costs, kind) for kind in (NEVER, ALWAYS, WHERE_IT_PAYS)]
    assert [expected_cost(steps, EXAMPLE, costs) for steps in best] == pytest.approx([40, 42.32, 39.74])
    assert requests_s(best[2], costs) == [20, 40 + 7, 7 + 40]


def played_out(steps, seconds, costs):
    """The cost of one run, attempt by attempt."""
    total = saved = 0
    for (milestone, checkpoint), request in zip(steps, requests_s(steps, costs)):
        finishes = seconds <= milestone
        used = (costs.restart_s(saved) if saved else 0) + seconds - saved if finishes else request
        total += costs.alpha * request + costs.beta * used + costs.gamma
        if finishes:
            return total
        saved = milestone if checkpoint else saved
    raise AssertionError


@pytest.mark.parametrize("seed", range(4))
def test_the_programmes_equal_exhaustive_search(seed):
    seeded = random.Random(seed)
    for _ in range(40):
        masses = [
            (time, seeded.choice([seeded.random() ** 3, 1]))
            for time in seeded.sample(range(1, 100), seeded.randint(1, 6))
        ]
        write, read = ({time: seeded.choice([3, seeded.uniform(0, 15)]) for time, _ in masses} for _ in range(2))
        prices = (seeded.choice([0, 1, 1, 2.5]), seeded.choice([0, 1, 0.3]), seeded.choice([0, 0, 9]))
        law, costs = Discrete.of(masses), Costs(*prices, write.get, read.get)

        def true_cost(steps, masses=masses, costs=costs):
            return sum(weight * played_out(steps, time, costs) for time, weight in masses) / sum(w for _, w in masses)

        for kind, marks in ((NEVER, [False]), (ALWAYS, [True]), (WHERE_IT_PAYS, [False, True])):
            choices = itertools.product([None, *marks], repeat=len(masses) - 1)
            plans = (
                [*(Step(t, m) for t, m in zip(law.times, choice) if m is not None), Step(law.high_s)]
                for choice in choices
            )
            steps = cheapest(law, costs, kind)
            assert true_cost(steps) == pytest.approx(expected_cost(steps, law, costs)) == min(map(true_cost, plans))


def test_the_envelope_agrees_with_the_plain_recurrence_on_many_points():
    seeded = random.Random(1)
    law, costs = Discrete.of((seeded.lognormvariate(5, 1.5), 1) for _ in range(300)), Costs(1, 0.5, 3)
    times, beyond, best = [0, *law.times], [1, *law.beyond], [0] * 301
    for known in range(299, -1, -1):
        best[known] = min(
            (times[j] + 3) * beyond[known] + 0.5 * times[j] * beyond[j] + best[j] for j in range(known + 1, 301)
        )
    assert expected_cost(cheapest(law, costs), law, costs) == pytest.approx(best[0] + 0.5 * law.mean_s)


@pytest.mark.parametrize(
    ("name", "optimum_h", "always", "never"),
    [
        ("exponential", 1.3385, {25: 1.00, 200: 2.44}, {13: 1.38, 1000: 35.33}),
        ("uniform", 1.2511, {1: 1.2, 400: 32.57}, {200: 40.56}),
    ],
)
def test_cells_of_the_period_tables(name, optimum_h, always, never):
    law, costs = distributions.named(name), fixed(360)
    optimum = expected_cost(STRATEGIES["dyn-prog-count"](Problem(law, costs, points=300)).steps, law, costs)
    assert optimum / 3600 == pytest.approx(optimum_h, rel=0.002)
    for checkpoint, cells in ((True, always), (False, never)):
        ratios = {n: expected_cost(periodic_steps(law, n, checkpoint=checkpoint), law, costs) / optimum for n in cells}
        assert ratios == pytest.approx(cells, rel=0.01)


def test_a_run_that_timed_out_is_a_lower_bound():
    law = from_runs([(10, False), (20, True), (30, False), (40, False)])
    assert (law.times, law.beyond) == ([10, 30, 40], [0.75, 0.375, 0])
    assert from_runs([(10, False), (20, True)]).survival([20, 40]) == [0.5, 0]


def test_a_limit_leaves_room_for_a_run_longer_than_any_seen():
    law = from_runs([(10, False)] * 9, most_s=1000)
    assert (law.survival([10]), law.high_s) == (pytest.approx([0.1]), 1000)
