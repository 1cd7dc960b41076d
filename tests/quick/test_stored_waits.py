"""What the store keeps of the time that a job lost and was credited."""

import pytest

from jobcache.store.merging import merge_parts
from jobcore import bounds
from jobcore.records import Usage
from support.deciding import made_up_run


def part(host, at, **usage):
    return made_up_run(1, at, id="one", hosts=(host,), ended=at + 100, usage=Usage(0, 1, **usage))


def test_waits_add_up_on_one_host_and_overlap_between_hosts():
    first = part("a", 0, frozen_s=30, held_s=30, shared_s=1, credited_s=60)
    later = part("a", 100, frozen_s=20, held_s=10, shared_s=2, credited_s=60)
    beside = part("b", 0, frozen_s=35, held_s=35, shared_s=9, credited_s=120)
    usage = merge_parts([first, later, beside]).usage
    assert (usage.frozen_s, usage.held_s, usage.shared_s, usage.credited_s, usage.elapsed_s) == (50, 40, 9, 240, 150)
    assert merge_parts([merge_parts([first, later]), beside]).usage == usage


@pytest.mark.parametrize("field", ["held_s", "shared_s", "credited_s"])
@pytest.mark.parametrize("value", [-1, float("nan"), 1e10])
def test_an_impossible_wait_is_out_of_bounds(field, value):
    assert "time lost or credited" in bounds.fault_of(part("a", 0, **{field: value}))
