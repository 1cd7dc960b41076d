"""Where exclusive CPU sets go, and the far share. The lab's NUMA guests try the same on a kernel."""

import itertools
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from jobcache.store.merging import merge_parts
from jobstarter.control.cpusets import Claim, Placement, choose
from jobstarter.kernel import numa
from jobstarter.kernel.numa import NumaNode
from jobstarter.measure.locality import Locality
from support.deciding import made_up_run


def machine(*free, cpus=4, cache=()):
    """Nodes in a row, each with this much free memory."""
    numbers = range(len(free))
    return [
        NumaNode(n, tuple(range(n * cpus, (n + 1) * cpus)), size, cached, tuple(10 + abs(n - to) for to in numbers))
        for n, size, cached in itertools.zip_longest(numbers, free, cache, fillvalue=0)
    ]


def test_small_jobs_share_a_node_and_leave_the_other_whole():
    assert choose(machine(100, 100), [Claim((0,), 10)], (), 1, 10) == Placement((1,), 0)


def test_memory_that_a_neighbour_has_yet_to_take_is_kept_for_it():
    assert choose(machine(100, 100), [Claim((0,), 60)], (), 1, 60) == Placement((4,), 0)


def test_a_job_too_large_for_one_node_gets_cpus_on_two():
    assert choose(machine(100, 100), [], (), 2, 150) == Placement((0, 4), 0)


def test_one_cpu_with_too_much_memory_goes_to_the_roomiest_node_and_spills():
    assert choose(machine(80, 100), [], (), 1, 130) == Placement((4,), 30)


def test_what_a_neighbour_will_spill_counts_on_the_node_nearest_to_it():
    assert choose(machine(100, 100, 70), [Claim((0,), 150)], (), 1, 60) == Placement((8,), 0)


def test_free_memory_is_chosen_before_page_cache_unless_that_splits_the_job():
    assert choose(machine(10, 60, cache=(90, 0)), [], (0,), 1, 50) == Placement((4,), 0)
    assert choose(machine(30, 30, cache=(70, 0)), [], (), 2, 50) == Placement((0, 1), 0)


def test_a_node_with_only_memory_or_only_cpus_is_no_home():
    nodes = [NumaNode(0, (0, 1), 0), NumaNode(1, (), 500), NumaNode(2, (2, 3), 100)]
    assert choose(nodes, [], (), 2, 100) == Placement((2, 3), 0)
    assert choose(nodes, [], (0,), 4, 100) is None


@given(
    free=st.lists(st.integers(0, 60), min_size=1, max_size=3),
    held=st.sets(st.integers(0, 8), max_size=5),
    count=st.integers(1, 5),
    each=st.integers(1, 40),
)
def test_no_other_cpus_leave_less_memory_far_or_fit_on_fewer_nodes(free, held, count, each):
    def far(cpus):
        return sum(max(each * sum(cpu // 3 == node for cpu in cpus) - size, 0) for node, size in enumerate(free))

    def spread(cpus):
        return len({cpu // 3 for cpu in cpus})

    choices = list(itertools.combinations(sorted(set(range(3 * len(free))) - held), count))
    placement = choose(machine(*free, cpus=3), [], held, count, each * count)
    assert (placement is None) == (not choices)
    if placement:
        assert placement.cpus in choices
        assert placement.far == far(placement.cpus) == min(map(far, choices))
        assert placement.far or spread(placement.cpus) == min(spread(cpus) for cpus in choices if not far(cpus))


def test_numa_stat_is_read_in_both_versions():
    v1 = b"anon=7 N0=3 N1=4\nhierarchical_anon=30 N0=10 N1=20\nhierarchical_file=9 N0=9 N1=0\n"
    v2 = b"anon N0=1 N12=1\nactive_anon N0=4096 N12=0\ninactive_anon N0=4096 N12=8192\n"
    assert numa.sum_by_node(v1, [b"hierarchical_anon"]) == {0: 10, 1: 20}
    assert numa.sum_by_node(v2, [b"active_anon", b"inactive_anon"]) == {0: 8192, 12: 8192}


def test_the_far_share_is_that_at_the_peak_and_unknown_without_a_reading(monkeypatch):
    class Readings(dict):
        resident_by_node = dict.copy

    monkeypatch.setattr(numa, "nodes_of", lambda cpus: frozenset({0}))
    locality, shares = Locality(), []
    for by_node in ({}, {0: 100, 1: 0}, {0: 300, 1: 100}, {0: 0, 1: 10}):
        locality.sample(Readings(by_node), (1,), sum(by_node.values()))
        shares.append(locality.far_share)
    assert shares == [None, 0, 0.25, 0.25]


def test_hosts_count_towards_the_far_share_by_their_demand():
    def part(host, demand_mib, far_share):
        run = made_up_run(demand_mib, 0)
        return replace(run, part=host, hosts=(host,), usage=replace(run.usage, far_share=far_share))

    assert merge_parts([part("a", 300, 0.0), part("b", 100, 0.8)]).usage.far_share == 0.2
    assert merge_parts([part("a", 300, None), part("b", 100, 0.8)]).usage.far_share is None
