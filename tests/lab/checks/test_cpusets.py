"""Six CPUs on two NUMA nodes of 1 GiB, with CPU 0 held back for the system."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from support.lab import POLICY, actions, rusage
from support.rig import PATIENCE_S, Rig, wait_for

NODES = ({0, 1, 2}, {3, 4, 5})


@pytest.fixture(scope="module")
def numa():
    with Rig("/run/lab/numa", POLICY, {"node": {"system_cpus": "0"}}) as rig:
        yield rig.install().start("submit", "sidecar", "collector")
        assert "Traceback" not in rig.log("sidecar")


@pytest.fixture
def uncached(numa):
    """The kernel would go to the other node before it dropped page cache. Balancing would hide a bad placement."""
    Path("/proc/sys/kernel/numa_balancing").write_text("0")
    Path("/proc/sys/vm/drop_caches").write_text("1")
    yield
    numa.end_jobs()


def start(rig, *options, **how):
    job = rig.launch(*options, "echo started; read end", stdin=subprocess.PIPE, **how)
    job.stdout.readline()
    return job


def end(rig, job):
    job.communicate("\n")
    return rig.job_history(job.job_id).run


def cpus(job):
    return os.sched_getaffinity(job.pid)


def reserve(rig, workload, mib, *options, uses=None):
    """An exclusive job that takes its memory only at `fill`, and holds it until `end`."""
    command = f"echo started; read go; {workload} hold {uses or mib} 1000000 & echo $!; read end; kill $!; wait"
    job = rig.launch("-q", "exclusive", *rusage(mib), *options, command, stdin=subprocess.PIPE)
    job.stdout.readline()
    job.mib = uses or mib
    return job


def fill(job):
    """Returns the share of its pages that is local, by the kernel's walk of the page tables."""
    print(file=job.stdin, flush=True)
    process = Path("/proc", job.stdout.readline().strip())

    def held_mib():
        sizes = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", (process / "status").read_text())
        return sum(map(int, sizes)) / 1024

    # The kernel adds these counters up lazily, so they may stay a few pages short.
    wait_for(lambda: held_mib() >= job.mib - 1, "the job to take its memory", 3 * PATIENCE_S)
    pages = re.findall(r"N(\d)=(\d+)", "".join(re.findall(r".*anon=.*", (process / "numa_maps").read_text())))
    return sum(int(count) for node, count in pages if int(node) in nodes(job)) / sum(int(count) for _, count in pages)


def nodes(job):
    return {number for number, node in enumerate(NODES) if node & cpus(job)}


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


def test_two_jobs_that_each_need_most_of_a_node_get_one_each(numa, workload, uncached, figure):
    first = reserve(numa, workload, 600)
    second = reserve(numa, workload, 600)  # while the first has taken nothing yet
    assert nodes(first) | nodes(second) == {0, 1}
    local = [fill(first), fill(second)]
    runs = [end(numa, first), end(numa, second)]
    figure(f"local: {local}; far, as recorded: {[run.usage.far_share for run in runs]}")
    assert min(local) >= 0.95
    assert all(run.usage.far_share <= 0.05 and not actions(run, "far-memory") for run in runs)


def test_a_job_larger_than_a_node_spills_finishes_and_leaves_its_neighbour_local(numa, workload, uncached, figure):
    large = reserve(numa, workload, 1150)
    small = reserve(numa, workload, 200)
    assert nodes(large) != nodes(small)
    local = [fill(large), fill(small)]
    run = end(numa, large)
    figure(f"local: {local}; far, as recorded: {run.usage.far_share}; {actions(run, 'far-memory')}")
    assert (large.returncode, run.usage.exit_code) == (0, 0)
    assert 0.1 < run.usage.far_share == pytest.approx(1 - local[0], abs=0.03)
    assert "no room beside its CPUs" in actions(run, "far-memory")[0]
    assert local[1] >= 0.95
    assert end(numa, small).usage.far_share <= 0.05


@pytest.mark.long
def test_a_sidecar_that_restarts_keeps_a_jobs_room(numa, workload, uncached):
    first = reserve(numa, workload, 600)
    placed = cpus(first)
    numa.stop("sidecar", signal.SIGKILL)
    numa.start("sidecar")
    second = reserve(numa, workload, 600)
    assert cpus(first) == placed
    assert nodes(first) != nodes(second)
    for job in (first, second):
        job.terminate()
        numa.finish(job)


@pytest.mark.long
def test_a_job_keeps_clear_of_a_neighbour_that_took_more_than_it_reserved(numa, workload, uncached):
    greedy = reserve(numa, workload, 50, uses=600)
    fill(greedy)
    honest = reserve(numa, workload, 500)
    assert nodes(greedy) != nodes(honest)
    assert fill(honest) >= 0.95
    end(numa, greedy), end(numa, honest)


@pytest.mark.long
def test_with_zone_reclaim_page_cache_pushes_no_job_far(numa, workload, uncached, figure):
    mode, local = Path("/proc/sys/vm/zone_reclaim_mode"), {}
    for setting in "10":
        mode.write_text(setting)
        job = reserve(numa, workload, 600)
        Path("/proc/sys/vm/drop_caches").write_text("1")
        cache = f"taskset -c {min(cpus(job))} dd if=/disk/cached of=/dev/null bs=1M status=none"
        subprocess.run(f"truncate -s 600M /disk/cached && {cache}", shell=True, check=True)
        local[setting] = fill(job)
        assert end(numa, job).usage.far_share == pytest.approx(1 - local[setting], abs=0.03)
    figure(f"local, by vm.zone_reclaim_mode: {local}")
    assert local["0"] < 0.95 <= local["1"]
