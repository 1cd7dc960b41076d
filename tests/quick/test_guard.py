"""The guard's decisions, on made-up jobs and cgroups. The lab makes a real node thrash."""

import time
from types import SimpleNamespace

import pytest

from jobcore.resources import Resources
from jobcore.tag import Tag
from jobcore.units import MIB
from jobstarter.allocation import Allocation
from jobstarter.cgroups.interface import MemoryPool
from jobstarter.control import guard
from jobstarter.job import Job
from jobstarter.measure.tracking import Activity


class Node:
    """1000 MiB, on a clock that moves only with the guard's ticks."""

    def __init__(self, monkeypatch):
        self.now, self.stalled, self.read_back_mib, self.jobs, self.told = 1000.0, 0.9, 50, [], []
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(guard, "Freeze", lambda *_: SimpleNamespace(thaw=lambda: None))
        self.guard = guard.Guard(self)

    def activity(self, counters):
        return Activity(self.now * self.stalled, self.now * (1 - self.stalled), self.now * self.read_back_mib * MIB)

    def memory_pool(self):
        held = sum(job.meter.resident for job in self.jobs)
        return MemoryPool("", 1000 * MIB, 1000 * MIB, 1000 * MIB - held)

    def add(self, mib, reservation_mib, hosts=1, walltime_s=None, **tag):
        self.now += 1
        granted = Resources(reservation_mib=reservation_mib, **({"walltime_s": walltime_s} if walltime_s else {}))
        sealed = Tag("d", 0, "s", granted, granted, **tag)
        job = Job(Allocation("i", "p", 0, "lsf", "1", 0, hosts=hosts, tag=sealed, reservation_mib=reservation_mib))
        job.began, job.meter.resident = self.now, mib * MIB
        job.error_output = SimpleNamespace(tell=self.told.append)
        job.cgroup = SimpleNamespace(
            name="/jobs/one", memory_pool=self.memory_pool, evictor=str, freezers=list, protect=int
        )
        self.jobs.append(job)
        self.guard.admit(job)
        return job

    def end(self, job):
        self.jobs.remove(job)
        self.guard.dismiss(job)

    def frozen_after(self, seconds):
        for _ in range(seconds * 4):
            self.now += 0.25
            self.guard.tick()
        return [job for job in self.jobs if job.frozen_since]


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch)


def test_the_job_furthest_over_its_reservation_is_frozen_and_told(node):
    furthest, _, _ = node.add(400, 50), node.add(400, 400), node.add(400, 300)
    assert node.frozen_after(5) == [furthest]
    assert len(node.told) == 1
    assert "350 MiB over its reservation" in node.told[0]
    assert "JOBFIT_OPT_OUT=1" in node.told[0]


def test_of_jobs_as_far_over_the_youngest_go_first_and_no_more_than_needed(node):
    jobs = [node.add(300 - n, 100) for n in range(5)]
    assert node.frozen_after(10) == jobs[3:]


def test_a_neighbour_within_its_reservation_is_never_frozen(node):
    over, *_ = node.add(120, 100), node.add(600, 600), node.add(600, 600)
    assert node.frozen_after(10) == [over]


@pytest.mark.parametrize(
    "spared", [{"enforced": False}, {"freezable": False}, {"hosts": 2}, {"walltime_s": 100, "expected_s": 90}], ids=str
)
def test_some_jobs_are_never_frozen(node, spared):
    node.add(600, 600)
    node.add(600, 100, **spared)
    assert node.frozen_after(10) == []


@pytest.mark.parametrize(("stalled", "read_back_mib"), [(0.1, 50), (0.9, 0)], ids=["few stalls", "cold pages leave"])
def test_a_full_node_that_does_not_thrash_is_left_alone(node, stalled, read_back_mib):
    node.stalled, node.read_back_mib = stalled, read_back_mib
    node.add(600, 100), node.add(600, 100)
    assert node.frozen_after(int(guard.LONGEST_S) - 5) == []


def test_the_last_running_job_is_not_frozen(node):
    node.add(1500, 100)
    assert node.frozen_after(70) == []


def test_jobs_are_thawed_oldest_first_as_room_comes(node):
    first, second, third = (node.add(600, 100) for _ in range(3))
    assert node.frozen_after(15) == [second, third]
    node.end(first)
    assert node.frozen_after(1) == [third]
    assert "there was room again" in second.actions[-1].detail


def test_a_job_is_thawed_before_its_walltime_is_at_risk(node):
    node.add(600, 600)
    job = node.add(600, 100, walltime_s=200)
    assert node.frozen_after(10) == [job]
    assert node.frozen_after(20) == []
    assert job.frozen_s <= guard.UNKNOWN_LENGTH_SHARE * 200
