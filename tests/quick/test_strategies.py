"""The searches, over noisy cost curves."""

import random
import statistics
from dataclasses import replace

import pytest

from jobcore.records import Ending
from jobfit.local.tuning.cost import Node, measure
from jobfit.local.tuning.session import STRATEGIES
from jobfit.local.tuning.strategies import Search
from support.curves import CURVES, GIB

SEEDS = range(10)
COLD, HOT = CURVES["3.4 test1"], CURVES["3.7 network"]


def search(curve, strategy, seed=0, jobs=1000, alter=lambda runs, batches: runs, **settings):
    """Returns the chosen parallelism and the batches."""
    seeded = random.Random(seed)
    node = Node("node1", "default", curve.node_gib * GIB, curve.slots, curve.slots)
    state = Search(node, round(1.08 * curve.demand_mib), curve.demand_mib, curve.hot_gib * GIB, jobs)
    state = replace(state, **settings)
    while not (step := STRATEGIES[strategy](state)).final:
        assert 0 < step.parallelism <= min(state.remaining, node.slots)
        runs = [curve.run(node.reservation_mib(step.parallelism), 0, seeded) for _ in range(step.parallelism)]
        batch = measure(alter(runs, state.batches), step.parallelism, node.cores)
        state = replace(state, batches=(*state.batches, batch), remaining=state.remaining - step.parallelism)
    return step.parallelism, state.batches


def best_s(curve):
    return min(map(curve.cost_s, range(1, curve.slots + 1)))


def extra_s(curve, strategy, seed):
    return sum(batch.elapsed_s - batch.parallelism * best_s(curve) for batch in search(curve, strategy, seed)[1])


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize(("strategy", "within"), [("guided", 1.05), ("golden", 1.1), ("sweep", 1.05)])
def test_the_choice_is_near_the_best(name, strategy, within):
    curve = CURVES[name]
    if (strategy, name) == ("guided", "3.7 NVMe"):
        within = 1.11  # the price of leaving a hot job alone, on a fast disk
    costs = [curve.cost_s(search(curve, strategy, seed)[0]) for seed in SEEDS]
    assert statistics.fmean(costs) <= within * best_s(curve)


@pytest.mark.parametrize("name", CURVES)
def test_one_way_goes_up_by_one_and_stops_at_the_first_rise(name):
    chosen, batches = search(CURVES[name], "one-way")
    tried, costs = [batch.parallelism for batch in batches], [batch.cost_s for batch in batches]
    assert tried == list(range(tried[0], tried[-1] + 1))
    assert costs[:-1] == sorted(costs[:-1], reverse=True)
    assert chosen == (tried[-2] if costs[-1] > costs[-2] else CURVES[name].slots)


def test_golden_tries_no_parallelism_twice():
    for curve in CURVES.values():
        tried = [batch.parallelism for batch in search(curve, "golden")[1]]
        assert len(tried) == len(set(tried))


def test_the_batches_of_guided_cost_at_most_half_the_extra_time_of_one_ways():
    def total(strategy):
        return sum(extra_s(curve, strategy, seed) for curve in CURVES.values() for seed in SEEDS)

    assert total("guided") <= total("one-way") / 2


def test_guided_leaves_a_hot_job_alone():
    chosen, batches = search(HOT, "guided")
    assert [chosen, *(batch.parallelism for batch in batches)] == [5, 5]


def test_guided_does_not_try_what_the_rest_cannot_repay():
    assert [batch.parallelism for batch in search(COLD, "guided", jobs=20)[1]] == [13]
    slow_disk = Node("node1", "default", 30 * GIB, 32, 32, swap_iops=100)
    assert search(COLD, "guided", node=slow_disk)[0] == 13


def test_guided_feels_its_way_with_no_hot_set():
    assert COLD.cost_s(search(COLD, "guided", hot_mib=None)[0]) <= 1.1 * best_s(COLD)


def test_guided_repeats_a_batch_that_a_neighbour_disturbed():
    def disturb_second(runs, batches):
        mib = 30 * GIB // len(runs)
        return [COLD.run(mib, 0, random.Random(1), foreign=2) for _ in runs] if len(batches) == 1 else runs

    chosen, batches = search(COLD, "guided", alter=disturb_second)
    assert (batches[1].disturbed, batches[2].parallelism) == (True, batches[1].parallelism)
    assert chosen == search(COLD, "guided")[0]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_parallelism_at_which_a_job_was_killed_is_never_chosen(strategy):
    def kill_one(runs, batches):
        return [replace(runs[0], ending=Ending.NODE_FULL), *runs[1:]] if len(runs) > 16 else runs

    assert search(COLD, strategy, alter=kill_one)[0] <= 16


def test_guided_backs_away_from_a_batch_that_had_to_be_frozen():
    def freeze(runs, batches):
        return [replace(run, usage=replace(run.usage, frozen_s=9)) for run in runs] if len(runs) > 24 else runs

    assert 13 < search(COLD, "guided", alter=freeze)[0] <= 24


def test_jobs_that_took_turns_are_no_evidence_of_running_at_once():
    runs = [COLD.run(COLD.demand_mib, 1000 * turn, random.Random(turn)) for turn in range(4)]
    assert measure(runs, 4, 4).job_s > 3000
