"""The ceiling, the OOM killer's choice, and the limits that a policy sets."""

import subprocess
from pathlib import Path

import pytest

from jobcache.records import Ending
from support.lab import CGROUPS, V2, actions, cgroup_of, rusage
from support.rig import wait_for


@pytest.mark.parametrize("job", ["hold 110 8000", "grow 120 20 4"])
def test_a_job_over_its_ceiling_dies_with_swap_on(rig, workload, job):
    process = rig.launch("-M", 64, workload, *job.split(), user="alice")
    run = rig.finish(process)
    assert process.returncode != 0
    assert run.ending is Ending.CEILING


def test_a_job_mostly_in_swap_dies_at_its_ceiling_and_why_says_so(rig, workload):
    process = rig.launch("-q", "capped", "-M", 64, *rusage(24), workload, "grow", 100, 20, 1, user="alice")
    rig.finish(process)
    assert process.returncode == -9
    assert "killed for passing its ceiling" in rig.jobfit("why", process.job_id, user="alice").stdout


@pytest.mark.long
def test_address_space_and_page_cache_do_not_count_against_the_ceiling(rig, workload):
    script = f"{workload} reserve 4000 500 && dd if=/dev/vdb of=/dev/null bs=1M count=200 status=none"
    assert rig.run("-M", 32, script).ending is Ending.COMPLETED


@pytest.mark.parametrize("processes", [1, pytest.param(5, marks=pytest.mark.long)])
def test_on_a_full_node_the_job_over_its_reservation_dies_and_not_its_larger_neighbour(rig, node, workload, processes):
    subprocess.run(["swapoff", "/dev/vda"], check=True)
    node.resize(200)
    neighbour = rig.launch(*rusage(130), f"{workload} hold 120 600000 & echo $!; wait $!", user="bob")
    holder = int(neighbour.stdout.readline())
    wait_for(lambda: int(open(f"/proc/{holder}/statm").read().split()[1]) > 120 * 256)  # noqa: SIM115
    over = rig.launch(*rusage(40), workload, "grow", 100, 25 * processes, processes, user="alice")
    run = rig.finish(over)
    assert neighbour.poll() is None
    subprocess.run(["kill", str(holder)], check=True)
    assert over.returncode != 0
    assert run.ending is Ending.NODE_FULL
    assert not rig.finish(neighbour).ending.for_memory
    if processes == 1:
        assert "killed because the node ran out of memory" in rig.jobfit("why", over.job_id, user="alice").stdout


def test_a_resident_cap_is_not_set_without_swap(rig, node, workload):
    subprocess.run(["swapoff", "/dev/vda"], check=True)
    run = rig.run("-q", "capped", *rusage(16), workload, "hold", 48, 200)
    assert run.ending is Ending.COMPLETED
    assert "no swap" in actions(run, "not-applied")[0]


def test_memory_within_a_reservation_is_protected(rig, node, workload):
    job = rig.launch(*rusage(77), "echo started; read end", stdin=subprocess.PIPE)
    job.stdout.readline()
    if V2:  # v1's soft limit is only a hint, which recent kernels do not even keep
        assert int((CGROUPS / cgroup_of(job.pid)[1:] / "memory.low").read_text()) == 77 << 20
    adjustment = int(Path(f"/proc/{job.pid}/oom_score_adj").read_text())
    job.communicate("\n")
    assert 0 < adjustment < 50  # 50 is for a job with no memory reserved


def test_an_io_limit_holds(rig, workload, figure):
    free, slow = (rig.launch("-q", queue, workload, "direct", 16, "/dev/vdb") for queue in ("normal", "slow"))
    rig.finish(free), rig.finish(slow)
    figure(f"{16 / float(slow.output):.2f} MiB/s under a limit of 4, and {16 / float(free.output):.0f} without")
    assert 16 / float(slow.output) <= 4 * 1.1 < 16 / float(free.output)


def test_a_process_limit_holds(rig, workload):
    job = rig.launch("-q", "few", workload, "crowd", 30)
    rig.finish(job)
    assert int(job.output) == 10
