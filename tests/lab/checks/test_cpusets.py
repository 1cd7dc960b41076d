"""Six CPUs on two NUMA nodes, with CPU 0 held back for the system."""

import os
import subprocess

import pytest

from support.lab import POLICY, actions
from support.rig import Rig, wait_for

NODES = ({0, 1, 2}, {3, 4, 5})


@pytest.fixture(scope="module")
def numa():
    with Rig("/run/lab/numa", POLICY, {"node": {"system_cpus": "0"}}) as rig:
        yield rig.install().start("submit", "sidecar", "collector")


def start(rig, *options, **how):
    job = rig.launch(*options, "echo started; read end", stdin=subprocess.PIPE, **how)
    job.stdout.readline()
    return job


def end(rig, job):
    job.communicate("\n")
    return rig.story(job.job_id).run


def cpus(job):
    return os.sched_getaffinity(job.pid)


def test_sets_are_exclusive_and_stay_on_one_node_where_they_fit(numa):
    assert len([name for name in os.listdir("/sys/devices/system/node") if name.startswith("node")]) == 2
    plain = start(numa)
    assert cpus(plain) == {1, 2, 3, 4, 5}
    two, three = (start(numa, "-q", "exclusive", "-n", count) for count in (2, 3))
    assert (cpus(two), cpus(three)) == ({1, 2}, {3, 4, 5})
    assert not cpus(plain) & (cpus(two) | cpus(three))
    os.sched_setaffinity(two.pid, range(6))
    assert cpus(two) == {1, 2}
    assert "fewer than 1 CPUs are free" in actions(end(numa, start(numa, "-q", "exclusive")), "not-applied")[0]

    assert actions(end(numa, three), "cpu-set") == ["CPUs 3,4,5 to itself"]
    wait_for(lambda: cpus(plain) == {3, 4, 5})
    end(numa, two)
    four = start(numa, "-q", "exclusive", "-n", 4)
    assert len(cpus(four)) == 4
    assert NODES[1] < cpus(four) and 0 not in cpus(four)  # noqa: PT018
    end(numa, four), end(numa, plain)


def test_a_job_that_its_scheduler_binds_is_left_alone(numa):
    job = start(numa, "-q", "exclusive", preexec_fn=lambda: os.sched_setaffinity(0, {4}))
    assert cpus(job) == {4}
    assert "its scheduler binds it" in actions(end(numa, job), "not-applied")[0]
