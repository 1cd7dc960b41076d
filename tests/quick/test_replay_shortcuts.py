"""What `replay` and `simulate` work out from changes alone is what starting afresh would give."""

import random

import pytest

from jobcache.learning import cpus, prior
from jobcache.learning.samples import FAILED, GOOD, KILLED, Sample
from jobfit.plan.simulation import lending
from jobfit.plan.simulation.waiting import Queue
from jobstarter.lending import holding_rule


def sample(seeded):
    asked_cpus, elapsed_s = seeded.choice((1, 8, 48)), seeded.randrange(1, 5000)
    outcome, cpu_use = seeded.choice((GOOD, GOOD, FAILED, KILLED)), round(seeded.uniform(0, asked_cpus), 3)
    return Sample(outcome, seeded.randrange(1, 50) * 20, 0, 0, elapsed_s, 1000, asked_cpus, cpu_use=cpu_use)


def test_a_share_follows_the_latest_runs_however_seldom_it_is_asked_for():
    seeded, habits, runs = random.Random(1), prior.Habits(), []
    for gap in (1, 2, 30, 480, 1, 7, 700, 3, 250):
        for _ in range(gap):
            runs.append(sample(seeded))
            habits.add(runs[-1])
        like = [run for run in runs[-prior.HISTORY :] if run.outcome != FAILED and run.cpus == 8]
        whole_s = sum(run.elapsed_s for run in like)
        within_s = {mib: sum(r.elapsed_s for r in like if r.demand_mib <= mib) for mib in range(20, 1000, 20)}
        expected = min(mib for mib, seconds in within_s.items() if seconds >= 0.9 * whole_s) / 1000
        assert habits.share("memory", (8, 1000), 3) == (expected if len(like) >= 3 else None)


def test_a_need_that_answers_when_asked_agrees_with_the_stored_one():
    seeded = random.Random(2)
    for count in range(1, 40):
        runs = [sample(seeded) for _ in range(count)]
        stored, pending = (cpus.need_of(runs, to_store=each) for each in (True, False))
        for budget in (0, 0.02, 0.1, 0.5):
            assert pending.to_reserve(budget) == stored.to_reserve(budget)


@pytest.mark.parametrize("nodes", [2, 30])
@pytest.mark.parametrize("scheduler", ["best-fit", "sjf", "fcfs"])
def test_the_queue_starts_what_a_look_at_every_job_and_node_would(scheduler, nodes):
    seeded, waiting, running, closed = random.Random(3), {}, [], set()
    whole = [seeded.choice([(64, 16, 0), (32, 8, 2)]) for _ in range(nodes - 1)] + [(64, 16, 4)]
    queue, free = Queue(whole, scheduler), [list(node) for node in whole]

    def starts():
        for rank in sorted(waiting)[: 1 if scheduler == "fcfs" else None]:
            for node in set(range(nodes)) - closed:
                left = [(have - need) / max(of, 1) for have, need, of in zip(free[node], waiting[rank], whole[node])]
                if min(left) >= 0:
                    yield (
                        (sum(left) / 3 if waiting[rank][2] else sum(left[:2]) / 2) * (scheduler == "best-fit"),
                        rank,
                        node,
                    )

    for rank in seeded.sample(range(250), 250):
        waiting[rank] = (seeded.randrange(1, 64), seeded.choice((1, 4, 12)), seeded.choice((0, 0, 0, 1)))
        queue.add(rank, waiting[rank], 0)
        node = seeded.randrange(nodes)
        if seeded.random() < 0.2:
            (queue.reopen if node in closed else queue.close)(node)
            closed ^= {node}
        if running and seeded.random() < 0.7:
            node, need = running.pop(seeded.randrange(len(running)))
            queue.release(node, need)
            free[node] = [have + amount for have, amount in zip(free[node], need)]
        while start := queue.next_start(0):
            assert start == min(starts())
            need = waiting.pop(start.rank)
            queue.remove(start.rank)
            queue.take(start.node, need)
            running.append((start.node, need))
            free[start.node] = [have - amount for have, amount in zip(free[start.node], need)]
        assert not list(starts())


def test_a_node_with_room_for_every_peak_holds_as_the_whole_rule_would(monkeypatch):
    def ends():
        seeded, node, now, found = random.Random(4), lending.LendingNode(16_000, 0, 8), 0.0, []
        for number in range(150):
            now += seeded.expovariate(1 / 300)
            while node.due <= now:
                found += [(job.number, job.since, job.held_s, job.shared_s) for job in node.advance(node.due)]
            if not node.is_closed:
                peak_mib, busy = seeded.randrange(500, 7000), seeded.uniform(0.5, 3)
                stages = lending.stages_of(lending.curve_of(str(number), peak_mib, (), 1000), [(0.0, busy)])
                node.add(lending.Job(number, 1000, 1000, 8000, stages, 1, 4), now)
        return found

    quick = ends()
    monkeypatch.setattr(holding_rule, "can_all_step", lambda *_: False)
    assert quick == ends()
    assert 0 < sum(held_s > 0 for _, _, held_s, _ in quick) < len(quick)
