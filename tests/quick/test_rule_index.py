"""The index of a policy's conditions, whose memory of facts must neither change an answer nor grow without bound."""

import tracemalloc

import pytest

from esub.policy.matching import MAX_REMEMBERED, Index
from esub.policy.model import Match


def index_of_names():
    return Index([Match(name=("*0",)), Match(name=("*5",)), Match(user=("ann",))])


def test_answers_hold_after_more_facts_than_are_remembered():
    index = index_of_names()
    for number in [*range(2 * MAX_REMEMBERED + 10), *range(20), *range(20)]:
        by_name = {0: 0b001, 5: 0b010}.get(number % 10, 0)
        assert index.narrow(index.every, {"name": (f"job{number}",)}) == 0b100 | by_name


@pytest.mark.parametrize(("count", "length"), [(10 * MAX_REMEMBERED, 100), (500, 10_000)])
def test_neither_many_names_nor_long_ones_pile_up(count, length):
    index = index_of_names()
    tracemalloc.start()
    try:
        for number in range(count):
            index.narrow(index.every, {"name": (str(number).rjust(length, "x"),)})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 << 20


def test_many_patterns_that_start_alike_each_match_one_whole_value():
    index = Index([Match(command=(f"*tool{number}x*y",)) for number in range(40)])
    assert index.narrow(index.every, {"command": ("a tool7x y", "tool12x", "y", "tools")}) == 1 << 7
    assert index.narrow(index.every, {"command": ("tools",)}) == 0
