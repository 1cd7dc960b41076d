"""The simulated node of `simulate --apply-policy`, which holds, shares, closes and credits."""

import math
import random

import pytest

from jobcache.shared_fs import spool
from jobcore.records import Usage
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.plan.simulation.lending import Job, LendingNode, bursts_of, curve_of, stages_of
from support.deciding import made_up_run

GIB = 1024


def job(number, curve, reserved=1, asked=8, cpus=(1, 1, 1), work_s=1000, **more):
    """Sizes are in GiB, and `cpus` are those reserved, asked for and busy."""
    stages = stages_of([(at, gib * GIB) for at, gib in curve], [(0.0, cpus[2])])
    return Job(number, work_s, reserved * GIB, asked * GIB, stages, *cpus[:2], **more)


def node_with(*jobs, swap=0):
    node = LendingNode(10 * GIB, swap * GIB, cpus=8)
    for each in jobs:
        node.add(each, 0)
    return node


def ends(node):
    found = {}
    while (now := node.due) < math.inf:
        found.update({each.number: now for each in node.advance(now)})
    return found


def test_of_two_jobs_that_outgrow_the_node_one_waits_for_the_other():
    first, second = job(0, [(0, 1), (0.2, 8)]), job(1, [(0, 1), (0.5, 8)])
    node = node_with(first, second)
    node.advance(200)
    node.advance(500)
    assert (node.is_closed, ends(node), node.is_closed, node.lost) == (True, {0: 1000, 1: 1500}, False, set())
    assert (first.held_s, second.held_s, second.longest_hold_s, second.credited_s) == (0, 500, 500, 540)


def test_with_swap_none_waits_but_the_node_closes():
    node = node_with(job(0, [(0, 8)]), job(1, [(0, 8)]), swap=10)
    assert (node.is_closed, ends(node)) == (True, {0: 1000, 1: 1000})


def test_a_job_that_was_not_lowered_waits_only_before_its_first_command():
    whole = job(1, [(0, 6)], reserved=6, asked=6)
    assert (ends(node_with(job(0, [(0, 5)]), whole)), whole.held_s) == ({0: 1000, 1: 2000}, 1000)
    whole = job(1, [(0, 6)], reserved=6, asked=6)
    assert (ends(node_with(whole, job(0, [(0, 5)]))), whole.held_s) == ({1: 1000, 0: 2000}, 0)


def test_lowered_jobs_share_only_the_cpus_that_no_other_job_owns():
    owner, modest, greedy = (
        job(number, [(0, 1)], asked=1, cpus=cpus) for number, cpus in enumerate([(4, 4, 4), (1, 4, 1), (1, 6, 6)])
    )
    node = node_with(owner, modest, greedy)
    assert (node.is_closed, ends(node)) == (True, {0: 1000, 1: 1000, 2: 1500})
    assert (owner.shared_s, modest.shared_s, greedy.shared_s, greedy.credited_s) == (0, 0, 500, 540)


def test_a_curve_is_the_runs_timeline_or_else_one_seeded_jump():
    assert curve_of("7", 900, [(1, 100), (25, 1000), (50, 200), (100, 5)], 100) == [(0, 100), (0.25, 900), (0.5, 200)]
    (start, jump), other = curve_of("7", 1000, (), 100), curve_of("8", 1000, (), 100)
    assert (start, jump[1], 0 < jump[0] < 1) == ((0, 300), 1000, True)
    assert (curve_of("7", 1000, (), 100)[1], other[1] != jump) == (jump, True)


@pytest.mark.parametrize("seed", range(20))
def test_every_job_ends_after_its_work_and_the_time_that_it_lost(seed):
    rng, jobs = random.Random(seed), []
    for number in range(8):
        asked = rng.randint(1, 12)
        curve = [(0, 0), (rng.random(), rng.randint(1, min(asked, 10)))]
        jobs.append(job(number, curve, asked=asked, cpus=(1, 4, rng.uniform(0.1, 4)), work_s=rng.randint(0, 1000)))
    node = node_with(*jobs)
    assert ends(node) == {each.number: pytest.approx(each.work_s + each.held_s + each.shared_s) for each in jobs}
    assert node.lost == set()


@pytest.mark.parametrize(("timeline", "held"), [(((0, 3900),), 1), (((0, 100), (1, 100)), 0)])
def test_runs_of_the_store_follow_their_timelines(jobfit, timeline, held):
    def run(at, mib, **more):
        return made_up_run(mib, at, usage=Usage(0, 100, demand_mib=mib), ended=at + 100, **more)

    learned = [run(1_700_000_000 + 200 * number, 100) for number in range(5)]
    large = [run(1_700_002_000 + number, 3900, timeline=timeline) for number in range(2)]
    spool.write_batch(Places.of(Site(), jobfit.directory / "state").spool, [*learned, *large])
    nodes = jobfit.file("nodes", "name,cpus,mem_gb\nn1,8,6\n")
    assert jobfit.json("simulate", "--policy", "lean", "--apply-policy", "--nodes", nodes)["held"] == held


@pytest.mark.parametrize(("mean", "own"), [(0.5, 8), (1.5, 2), (2.0, 16), (8.0, 8)])
def test_bursts_keep_a_jobs_mean_use(mean, own):
    load = bursts_of("job", mean, own)
    ends = [done for done, _ in load[1:]] + [1.0]
    assert sum((end - done) * cpus for (done, cpus), end in zip(load, ends)) == pytest.approx(mean)
    assert max(cpus for _, cpus in load) == (own if mean > 1 else mean)
