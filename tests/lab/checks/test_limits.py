"""The ceiling, the OOM killer's choice, and the limits that a policy sets."""

import resource
import subprocess
from pathlib import Path

import pytest

from jobcore.records import Ending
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
    assert process.returncode < 0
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


def test_a_resident_cap_does_not_hold_a_job_whose_memory_is_locked(rig, node, workload):
    def may_lock():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    run = rig.run("-q", "capped", *rusage(16), workload, "pinned", 64, 200, preexec_fn=may_lock)
    assert (run.ending, run.usage.elapsed_s < 30) == (Ending.COMPLETED, True)
    assert "could not be moved" in actions(run, "cap-lifted")[0] if V2 else "lock" in actions(run, "not-applied")[0]


def test_a_resident_cap_is_lifted_when_swapping_is_turned_off_under_it(rig, node, workload):
    job = rig.launch(
        "-q", "capped", *rusage(16), f"echo started; read go; {workload} hold 64 200", stdin=subprocess.PIPE
    )
    job.stdout.readline()
    (CGROUPS / cgroup_of(job.pid)[1:] / ("memory.swap.max" if V2 else "memory.swappiness")).write_text("0")
    job.stdin.write("\n")
    run = rig.finish(job)
    assert (run.ending, run.usage.elapsed_s < 30) == (Ending.COMPLETED, True)
    assert "could not be moved" in actions(run, "cap-lifted")[0]


def test_a_lifted_cap_gives_the_job_lsfs_limit_back(rig, node, workload):
    lsf = CGROUPS / "lsf" / "job.7"
    lsf.mkdir(parents=True, exist_ok=True)
    if V2:
        for directory in (CGROUPS, lsf.parent):
            (directory / "cgroup.subtree_control").write_text("+memory")
    limit = lsf / ("memory.max" if V2 else "memory.limit_in_bytes")
    limit.write_text(str(200 << 20))
    script = f"echo started; read go; {workload} hold 64 200; cat {limit}"
    options = {"stdin": subprocess.PIPE, "preexec_fn": lambda: (lsf / "cgroup.procs").write_text("0")}
    job = rig.launch("-q", "capped", *rusage(16), script, **options)
    job.stdout.readline()
    (lsf / ("memory.swap.max" if V2 else "memory.swappiness")).write_text("0")
    job.stdin.write("\n")
    run = rig.finish(job)
    assert (len(actions(run, "cap-lifted")), job.output.split()[-1]) == (1, str(200 << 20))


def test_a_gpu_job_is_capped_only_on_cgroup_v2(rig, node, workload):
    submitted = rig.bsub("-q", "capped", *rusage(16), workload, "hold", 24, 200)
    run = rig.finish(rig.dispatch(submitted, {"CUDA_VISIBLE_DEVICES": "0"}))
    assert (run.ending, run.resident_cap_mib) == (Ending.COMPLETED, 16 if V2 else None)


def test_no_resident_cap_is_set_where_the_kernel_will_not_swap(rig, node, workload):
    swappiness = Path("/proc/sys/vm/swappiness") if V2 else node.directory / "memory.swappiness"
    swappiness.write_text("0")
    try:
        run = rig.run("-q", "capped", *rusage(16), workload, "hold", 64, 200)
    finally:
        swappiness.write_text("60")
    assert (run.ending, "swappiness is 0" in actions(run, "not-applied")[0]) == (Ending.COMPLETED, True)


def test_memory_within_a_reservation_is_protected(rig, node, workload):
    job = rig.launch(*rusage(77), "echo started; read end", stdin=subprocess.PIPE)
    job.stdout.readline()
    if V2:  # v1's soft limit is only a hint, which recent kernels do not even keep
        assert int((CGROUPS / cgroup_of(job.pid)[1:] / "memory.low").read_text()) == 77 << 20
        parent = node.directory / "memory.low"
        for wrong in (0, 500 << 20):  # as after a daemon-reload, and after larger jobs have ended
            parent.write_text(str(wrong))
            wait_for(lambda: int(parent.read_text()) == 77 << 20, "its parent to pass down just that")
    adjustment = int(Path(f"/proc/{job.pid}/oom_score_adj").read_text())
    job.communicate("\n")
    assert adjustment == 0  # only a job past its request is offered to the OOM killer


def test_an_io_limit_holds(rig, workload, figure):
    free, slow = (rig.launch("-q", queue, workload, "direct", 16, "/dev/vdb") for queue in ("normal", "slow"))
    rig.finish(free), rig.finish(slow)
    figure(f"{16 / float(slow.output):.2f} MiB/s under a limit of 4, and {16 / float(free.output):.0f} without")
    assert 16 / float(slow.output) <= 4 * 1.1 < 16 / float(free.output)


def test_a_process_limit_holds(rig, workload):
    job = rig.launch("-q", "few", workload, "crowd", 30)
    rig.finish(job)
    assert int(job.output) == 10
