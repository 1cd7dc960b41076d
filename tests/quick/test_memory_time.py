"""Plans that reserve the least memory-time: the mathematics, and `walltime --cost memory`."""

import itertools
import random
import statistics

import pytest

from jobcache.learning.walltime import memory_time
from jobcache.learning.walltime.memory_time import Envelope
from jobcache.learning.walltime.sequences import (
    ALWAYS,
    NEVER,
    WHERE_IT_PAYS,
    Costs,
    Discrete,
    Step,
    cheapest,
    expected_cost,
)
from jobfit.plan.walltime.samples import read_timelines
from jobfit.plan.walltime.strategies import STRATEGIES

PHASES = "0,4000\n1500,48000\n4500,10000\n8000,10000\n"
RUNS = "7000\n" * 9 + "8000\n"


def played_out(steps, seconds, costs, sizes):
    """The cost of one run, attempt by attempt. `sizes` has the memory in each second of the work."""
    total = saved = 0
    for milestone, checkpoint in steps:
        restart = costs.restart_s(saved) if saved else 0
        request = restart + milestone - saved + checkpoint * costs.checkpoint_s(milestone)
        used = restart + seconds - saved if seconds <= milestone else request
        share = max(sizes[max(saved - 1, 0) : milestone]) / max(sizes)
        total += costs.alpha * share * request + costs.beta * used + costs.gamma
        if seconds <= milestone:
            return total
        saved = milestone if checkpoint else saved
    raise AssertionError


def every_plan(longest, kind):
    """With a milestone at any whole second."""
    ways = {NEVER: (None, False), ALWAYS: (None, True), WHERE_IT_PAYS: (None, False, True)}[kind]
    for ends in itertools.product(ways, repeat=longest - 1):
        yield [*(Step(at, end) for at, end in enumerate(ends, 1) if end is not None), Step(longest)]


@pytest.mark.parametrize("kind", [NEVER, ALWAYS, WHERE_IT_PAYS])
def test_the_programme_equals_exhaustive_search(kind):
    seeded = random.Random(kind)
    for _ in range(40):
        longest = seeded.randint(1, 6 if kind == WHERE_IT_PAYS else 9)
        runs = [longest, *(seeded.randint(1, longest) for _ in range(seeded.randint(0, 4)))]
        sizes = [seeded.choice([1, 1, 4, 50]) for _ in range(longest)]
        write, per_mib = seeded.choice([0, 0.05, 0.4]), seeded.choice([0, 0.002, 0.03])
        by_size = {at: write + per_mib * mib for at, mib in enumerate([0, *sizes])}
        prices = (seeded.choice([1, 1, 2.5]), seeded.choice([0, 0, 0.3]), seeded.choice([0, 0, 0.2]))
        costs = Costs(*prices, checkpoint_s=by_size.get, restart_s=lambda at, by_size=by_size: by_size[at] / 2)
        law, envelope = Discrete.of((seconds, 1) for seconds in runs), Envelope(range(1, longest + 1), sizes)
        steps = memory_time.cheapest(Discrete.at([*runs, *envelope.turns_s()], law), costs, envelope, kind)
        ours, *others = (
            statistics.fmean(played_out(plan, seconds, costs, sizes) for seconds in runs)
            for plan in (steps, *every_plan(longest, kind))
        )
        assert (ours, memory_time.expected_cost(steps, law, costs, envelope)) == pytest.approx((min(others),) * 2)


@pytest.mark.parametrize("kind", [NEVER, ALWAYS, WHERE_IT_PAYS])
def test_with_flat_memory_it_is_the_plan_for_time(kind):
    seeded = random.Random(1)
    law = Discrete.of((seeded.lognormvariate(7, 1), 1) for _ in range(80))
    costs, flat = Costs(1, 0.5, 30, lambda at: 60 + at % 97, lambda at: 40), Envelope([law.high_s], [500])
    steps = memory_time.cheapest(law, costs, flat, kind)
    assert expected_cost(steps, law, costs) == pytest.approx(expected_cost(cheapest(law, costs, kind), law, costs))


def test_the_envelope_covers_every_run_and_a_peak_of_no_length():
    runs = [(100, [(0, 1), (40, 9), (50, 2)]), (80, [(5, 3), (60, 7), (60, 1), (80, 5)])]
    envelope = Envelope.of(runs)
    spans = [(0, 4), (0, 40), (0, 40.01), (51, 59), (59, 61), (61, 79), (79, 80), (81, 100)]
    assert [envelope.most_mib(*span) for span in spans] == [3, 3, 9, 3, 7, 2, 5, 2]
    assert [envelope.until(longest).most_mib(101, longest) for longest in (105, 130, 300)] == [2, 5, 9]


def files(jobfit, phases=PHASES):
    return "walltime", "--samples", jobfit.file("runs", RUNS), "--memory", jobfit.file("memory", phases)


@pytest.mark.parametrize("how", ["--cost memory", "--strategy mem-all-ckpt-v2"])
def test_checkpoints_fall_on_either_side_of_the_peak_where_they_are_small(jobfit, how):
    result = jobfit.json(*files(jobfit), "--checkpoint-per-gb", 5, *how.split())
    assert result["milestones_s"] == [1500, pytest.approx(4510, abs=10), 7000, 8000]
    assert (result["memory_mib"], result["checkpoints"][:2]) == ([4000, 48000, 10000, 10000], [True, True])
    assert result["requests_s"][0] == pytest.approx(1500 + 5 * 4.194, abs=0.01)
    attempts = zip(result["requests_s"], result["memory_mib"], result["chances"])
    mib_s = sum(seconds * mib * chance for seconds, mib, chance in attempts)
    assert (result["expected_gib_hours"], result["expected_cost"]) == pytest.approx(
        (mib_s / 1024 / 3600, mib_s / 48000)
    )


@pytest.mark.parametrize(
    ("timeline", "status", "said"),
    [
        ("1790000000,10\n1790001200,900\n1790008000,10\n", 2, "give seconds since the run's start"),
        ("0,10\n1200000,900\n8000000,10\n", 2, "give seconds since the run's start"),
        ("0,10\n9000,900\n9500,10\n", 0, "no attempt has the peak of 900 MiB"),
        ("0,10\n1200,900\n3000,10\n", 0, "holds its peak later than this plan allows"),
    ],
)
def test_timelines_that_do_not_match_the_runs_are_named(jobfit, timeline, status, said):
    assert said in jobfit(*files(jobfit, timeline), "--checkpoint-per-gb", 5, "--cost", "memory", status=status).err


def test_a_plan_for_time_reserves_the_peak_and_knows_no_memory_unless_it_is_given(jobfit):
    result = jobfit.json(*files(jobfit), "--checkpoint-per-gb", 5, "--strategy", "mem-all-ckpt")
    assert (result["cost"], result["milestones_s"], result["memory_mib"]) == ("time", [7000, 8000], [48000, 48000])
    assert jobfit.json(*files(jobfit)[:3])["memory_mib"] is None


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_strategy_reserves_less_than_the_default_or_less_than_its_attempts_hold(jobfit, strategy):
    options = (*files(jobfit), "--cost", "memory", "--checkpoint", 60, "--periods", 4, "--points", 20)
    result = jobfit.json(*options, "--strategy", strategy)
    assert result["expected_cost"] >= jobfit.json(*options)["expected_cost"] - 1e-6
    assert result["memory_mib"][[milestone > 1500 for milestone in result["milestones_s"]].index(True)] == 48000


def test_a_job_that_cannot_checkpoint_needs_the_peak_from_then_on(jobfit):
    options = files(jobfit)
    jobfit.file("runs", "1000\n" * 9 + "7000\n8000\n")
    result = jobfit.json(*options, "--cost", "memory")
    assert (result["requests_s"], result["memory_mib"]) == ([1000, 8000], [4000, 48000])


def test_the_table_and_the_plot_show_each_attempts_memory(jobfit):
    text = jobfit(*files(jobfit), "--cost", "memory", "--checkpoint", 60, "--plot", "plan.svg").out
    assert ["1", "26m", "4000", "MiB", "yes"] in [line.split()[:5] for line in text.splitlines()]
    assert "1: 4000 MiB" in (jobfit.directory / "plan.svg").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "0,100.5\n1500,48000\n",
        '"0","100.5",\r\n"1500","48000",\r\n',
        "sep=;\n0;100,5\n1500;48000\n",
        "seconds,MiB\n0 100.5\n1500 48000\n",
        "Memory of SLANT\n\nRun;t (min);used (GiB)\na;25;46,875\na;0;0,09814453125\n",
    ],
)
def test_timelines_read_the_same_however_they_were_saved(jobfit, text):
    assert read_timelines(jobfit.file("memory", text)) == [(1500, [(0, 100.5), (1500, 48000)])]


def test_runs_and_times_are_not_taken_for_times_and_memory(jobfit):
    assert (
        "needs run, t_s and used_mib" in jobfit(*files(jobfit, "run,t_s\n1,0\n2,60\n"), "--cost=memory", status=2).err
    )


def test_memory_that_is_unknown_or_none_is_refused(jobfit):
    for options in (files(jobfit)[:3], files(jobfit, "0,0\n90,0\n")):
        assert "give --memory FILE" in jobfit(*options, "--cost", "memory", status=2).err
