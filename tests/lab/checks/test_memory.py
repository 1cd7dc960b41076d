"""Demand and the hot set, against jobs for which both are known."""

import os
import subprocess

import pytest

from jobcore.units import MIB
from support.lab import is_close, rusage


@pytest.fixture(scope="module")
def large_file():
    with open("/disk/large", "wb") as file:
        for _ in range(300):
            file.write(b"x" * MIB)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return file.name


def test_demand(rig, workload, large_file, figure):
    jobs = {
        "plain": (200, rig.launch(workload, "hold", 200, 1500)),
        "eight sharing one block": (160, rig.launch(workload, "share", 160, 1500, 8)),
        "streaming 300 MiB": (40, rig.launch(workload, "stream", 40, large_file)),
        "half in swap": (120, rig.launch("-q", "capped", *rusage(60), workload, "paced", 120, 100, 20, 30)),
    }
    measured = {name: (true, rig.finish(job).usage.demand_mib) for name, (true, job) in jobs.items()}
    figure(", ".join(f"{name}: {demand} of {true} MiB" for name, (true, demand) in measured.items()))
    assert all(is_close(demand, true) for true, demand in measured.values()), measured


def test_a_spike_between_two_samples_is_caught(rig, workload):
    job = rig.launch(f"echo started; read go; exec {workload} spike 20 400 100", stdin=subprocess.PIPE)
    job.stdout.readline()
    sidecar = rig.services["sidecar"].pid
    subprocess.run(["kill", "-STOP", str(sidecar)], check=True)  # so that no sample can see it
    try:
        job.communicate("\n")
    finally:
        subprocess.run(["kill", "-CONT", str(sidecar)], check=True)
    assert is_close(rig.job_history(job.job_id).run.usage.demand_mib, 120)


@pytest.mark.long
def test_the_timeline_follows_the_job(rig, workload):
    run = rig.run(f"{workload} hold 80 2000; {workload} hold 20 2000")
    levels = [mib for _, mib in run.timeline]
    assert is_close(max(levels), 80)
    assert any(is_close(mib, 20) for mib in levels[levels.index(max(levels)) :])


def test_hot_set(rig, workload, figure):
    jobs = {hot: rig.launch(workload, "paced", 64, 100, hot, 100) for hot in (16, 32, 64)}
    measured = {hot: rig.finish(job).usage.hot_mib for hot, job in jobs.items()}
    figure(", ".join(f"{reading} of {hot} MiB" for hot, reading in measured.items()))
    assert all(abs(reading - hot) <= 0.15 * hot for hot, reading in measured.items()), measured


@pytest.mark.long
def test_a_job_in_swap_reads_right_without_a_cgroup_too(rig, node, workload, tmp_path):
    """`jobfit run` makes no cgroup unless site.yaml says so, and then has only /proc."""
    from support.rig import Rig

    node.resize(100)
    (node.directory / "squeeze").mkdir(exist_ok=True)
    inner = f"echo $$ >{node.directory}/squeeze/cgroup.procs; exec {workload} paced 160 100 20 20"
    with Rig(tmp_path) as alone:
        alone.jobfit("run", "--report", tmp_path / "report", "--", "sh", "-c", inner)
        report = alone.json("why", "--json")
    (node.directory / "squeeze").rmdir()
    assert report["cgroup"] is None
    assert is_close(report["usage"]["demand_mib"], 160)
