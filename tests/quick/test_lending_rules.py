"""The rules for closing a node, sharing CPUs, credit and long waits."""

import pytest

from jobstarter.lending import rules
from jobstarter.lending.rules import Load

DAY = 86400


@pytest.mark.parametrize(
    ("loads", "is_full"),
    [
        ([], False),
        ([Load(50, 50, lowered=True), Load(50, 50, lowered=False)], False),
        ([Load(95, 50, lowered=False)], False),
        ([Load(89, 10, lowered=True)], False),
        ([Load(90, 10, lowered=True)], True),
        ([Load(40, 10, lowered=True), Load(1, 50, lowered=False)], True),
        ([Load(40, 10, lowered=True), Load(1, 50, lowered=True)], False),
    ],
)
def test_a_node_is_full_only_when_a_lowered_job_is_over_its_reservation(loads, is_full):
    assert rules.is_full(loads, 100) is is_full


def test_cpus_are_borrowed_from_no_owner_first_then_from_few_borrowers_then_nearby():
    def borrowed(asked):
        return rules.borrowed_cpus([3], asked, range(8), owned={2, 4}, borrowers={1: 1, 5: 2})

    assert [borrowed(asked) for asked in (0, 1, 4, 5, 6)] == [(), (), (0, 6, 7), (0, 1, 6, 7), (0, 1, 5, 6, 7)]
    assert borrowed(99) == (0, 1, 2, 4, 5, 6, 7)
    assert rules.borrowed_cpus([3], 2, range(8), (), {}) in ((2,), (4,))


def test_a_job_with_no_known_cpus_borrows_none():
    assert rules.borrowed_cpus([], 4, range(8), (), {}) == ()


@pytest.mark.parametrize("borrowed", [(), (5,), (4, 5, 6), (4, 5, 6, 7, 8, 9, 10)])
def test_tasks_that_were_apart_stay_apart_and_together_get_every_cpu(borrowed):
    own = (0, 1, 2)
    parts = [rules.widened({cpu}, own, borrowed) for cpu in own]
    assert sorted(cpu for part in parts for cpu in part) == [*own, *borrowed]
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert rules.widened(own, own, borrowed) == {*own, *borrowed}


@pytest.mark.parametrize(
    ("ran_s", "runnable_s", "lost_s"),
    [(0, 0, 0), (40, 40, 0), (10, 40, 7.5), (2, 5, 3), (40, 160, 0), (20, 160, 5), (0, 40, 10), (41, 40, 0)],
)
def test_only_time_lost_against_the_cpus_asked_for_counts(ran_s, runnable_s, lost_s):
    assert rules.lost_to_sharing_s(10, ran_s, runnable_s, asked_cpus=4) == lost_s


def test_no_time_is_lost_in_no_time():
    assert rules.lost_to_sharing_s(0, 0, 1, 4) == 0


def test_credit_keeps_up_with_a_long_wait_in_few_calls():
    credited_s = calls = 0
    for lost_s in range(2 * DAY):
        if minutes := rules.minutes_to_credit(lost_s, credited_s):
            credited_s, calls = credited_s + 60 * minutes, calls + 1
        assert lost_s - 5 <= credited_s <= 1.05 * lost_s + 60
    assert calls < 130


def test_credit_could_run_into_maintenance_only_if_both_times_are_known():
    assert not rules.could_run_into(None, 3600, 1)
    assert not rules.could_run_into(60, None, 1)
    assert [rules.could_run_into(DAY + hours * 3600, 3600, 1) for hours in (1.9, 2)] == [True, False]
    assert [rules.could_run_into(DAY + hours * 3600, 3600, 8) for hours in (7.9, 8)] == [True, False]


def test_a_wait_is_long_after_the_longest_wait_and_the_time_that_the_job_had_run():
    waits = [(599, 0), (600, 0), (600, 601), (7200, 7200)]
    assert [rules.is_long_wait(waited_s, ran_s, 600) for waited_s, ran_s in waits] == [False, True, False, True]
