"""The swap tiers, the pool's memory and the pager's batches. The lab has them on a real kernel."""

from dataclasses import replace

import pytest

from jobcore.records import Usage
from jobcore.tag import Controls, Tag
from jobcore.units import MIB
from jobstarter import checkup
from jobstarter.allocation import Allocation
from jobstarter.control import pager
from jobstarter.job import Job
from jobstarter.kernel import procfs, swap
from jobstarter.measure.locality import SwapCost, Swapping
from support.deciding import made_up_run

DISK, ZRAM = "/dev/sda2 partition 8388604 0 -2", "/dev/zram0 partition 1048572 0 {}"


@pytest.fixture
def machine(monkeypatch):
    def set_up(*areas, zswap="N", meminfo="", readahead=0):
        files = {
            "/proc/swaps": "\n".join(["Filename Type Size Used Priority", *areas]),
            "/proc/meminfo": f"SwapTotal: 1024 kB\nSwapFree: 624 kB\n{meminfo}",
            "/proc/sys/vm/page-cluster": f"{readahead}\n",
            "/sys/block/zram0/mm_stat": "4000 900 1000 0 1000 0 0 0\n",
            swap.ZSWAP_SWITCH: f"{zswap}\n",
        }
        monkeypatch.setattr(procfs, "read", lambda path: files.get(path, "").encode())

    return set_up


@pytest.mark.parametrize(
    ("areas", "zswap", "tier"),
    [
        ((), "Y", None),
        ((DISK,), "N", "disk"),
        ((DISK,), "", "disk"),
        ((r"/swap\040file file 1024 0 -2",), "Y", "zswap"),
        ((DISK, ZRAM.format(100)), "Y", "zram"),
        ((ZRAM.format(-3), DISK), "N", "disk"),
    ],
)
def test_the_tier_is_where_a_page_goes_first(machine, areas, zswap, tier):
    machine(*areas, zswap=zswap)
    assert swap.tier() == tier


@pytest.mark.parametrize(
    ("area", "settings", "charged", "uncharged", "pool"),
    [
        (DISK, {}, 0, 0, 0),
        (ZRAM.format(5), {}, 0, 25, 25),
        (DISK, {"zswap": "Y", "meminfo": "Zswap: 40 kB\n"}, 30, 0, 30),
        (DISK, {"zswap": "Y", "meminfo": "Zswap: 40 kB\n"}, None, 10, 10),  # cgroup v1
        (DISK, {"zswap": "Y"}, None, 50, 50),  # before Linux 5.19
    ],
)
def test_a_job_s_part_of_the_pool_counts_once(machine, area, settings, charged, uncharged, pool):
    machine(area, **settings)
    swapping = Swapping()
    swapping.add(100, charged)
    assert (swapping.uncharged, swapping.most_pool) == (uncharged, pool)


def test_doctor_says_how_to_get_swap_and_what_wastes_cpu_time(machine):
    machine()
    assert "zramctl" in str(list(checkup._swap()))
    machine(ZRAM.format(5), zswap="Y", readahead=3)
    said = str(list(checkup._swap()))
    assert ("by zram" in said, "compressed twice" in said, "page-cluster=0" in said) == (True, True, True)


def test_the_node_s_cost_is_the_median_of_its_runs_on_that_tier():
    cost = SwapCost(swap_iops=1000)
    assert (cost.s_per_mib("disk"), cost.s_per_mib("zram")) == (0.02, None)
    for stall_s, swapped_mib in ((1, 400), (2, 400), (90, 400), (50, 1)):
        usage = Usage(elapsed_s=900, demand_mib=1000, swapin_delay_s=stall_s, paging_cpu_s=1, swapped_mib=swapped_mib)
        cost.add(made_up_run(1000, 0, usage=replace(usage, swapin_bytes=200 * MIB)), "zram")
    assert (cost.s_per_mib("disk"), cost.s_per_mib("zram")) == (0.02, 0.005)


@pytest.mark.parametrize(
    ("change", "batch_mib"),
    [
        ({}, 40),
        ({"spare": 500}, 0),  # its node has room
        ({"growth": 0}, 0),
        ({"resident": 900}, 0),  # it stays within its reservation
        ({"growth": 1}, 20),  # no dribs and drabs
        ({"growth": 900}, 100),
        ({"growth": 900, "resident": 500, "cap": 1000}, 0),  # its first burst
        ({"hot": 1090}, 10),
        ({"below_demand": False}, 0),  # it has merely outgrown its reservation
        ({"enforced": False}, 0),
        ({"below_demand": False, "spare": 500, "cap": 1000, "resident": 990}, 30),
    ],
)
def test_only_a_growing_job_that_is_short_of_room_is_paged(change, batch_mib):
    case = {"spare": 0, "growth": 20, "resident": 1100, "hot": 100, "below_demand": True, "enforced": True, **change}
    controls = Controls(below_demand=case["below_demand"])
    tag = Tag("id", 0, "ab", None, None, controls, enforced=case["enforced"], hot_mib=case["hot"])
    job = Job(Allocation("id", "part", 0, "local", "1", 0, tag=tag, reservation_mib=1000))
    job.capped, job.cap_mib = "cap" in case, case.get("cap")
    job.meter.resident, job.swapping.growth_per_s = case["resident"] * MIB, case["growth"] * MIB
    assert pager.batch(job, case["spare"] * MIB) == batch_mib * MIB
