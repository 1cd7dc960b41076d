"""Compressed swap, and paging ahead of need, on a real kernel."""

from jobcore.records import POOL_TOO_LARGE
from jobcore.units import MIB
from support.lab import CGROUPS, actions, cgroup_of, rusage
from support.rig import Rig, wait_for
from support.tiers import swap_on, zram_pool_mib


def cgroup_mib(job, name):
    text = (CGROUPS / cgroup_of(job.pid)[1:] / name).read_text()
    return int(text) / MIB if text.strip().isdigit() else None


def test_zram_s_pool_comes_out_of_a_job_s_cap(rig, node, workload):
    with swap_on("zram"):
        job = rig.launch("-q", "capped", *rusage(30), workload, "noisy", 50, 8000, 25)
        wait_for(lambda: zram_pool_mib() > 5 and cgroup_mib(job, "memory.high") + zram_pool_mib() < 32, "the cap")
        run = rig.finish(job)
    assert (run.usage.exit_code, run.swap_tier, actions(run, "cap-lifted")) == (0, "zram", [])
    assert 0.2 < run.usage.pool_mib / run.usage.swapped_mib < 0.4
    assert run.swap_s_per_mib > 0


def test_a_cap_is_lifted_from_a_job_that_does_not_compress(rig, node, workload):
    with swap_on("zram"):
        run = rig.run("-q", "capped", *rusage(20), workload, "noisy", 40, 6000, 100)
    assert (run.usage.exit_code, len(actions(run, POOL_TOO_LARGE))) == (0, 1)
    assert "does not compress enough" in actions(run, "cap-lifted")[0]


def test_zswap_keeps_a_tenth_of_a_cap_and_the_rest_goes_to_disk(rig, node, workload):
    with swap_on("zswap"):
        run = rig.run("-q", "capped", *rusage(30), workload, "noisy", 60, 2000, 50)
    assert (run.usage.exit_code, run.swap_tier, run.usage.swapped_mib > 25) == (0, "zswap", True)
    assert 1 < run.usage.pool_mib < 4


def test_a_growing_job_is_paged_in_the_background(rig, node, workload, figure):
    run = rig.run("-q", "capped", *rusage(40), workload, "grow", 55, 200, 1)
    figure(f"{run.usage.paging_cpu_s} s in the pager, and {run.usage.freepages_delay_s} s in the job's own reclaim")
    assert (run.usage.exit_code, run.usage.swapped_mib > 14, run.usage.paging_cpu_s > 0) == (0, True, True)


def test_tune_does_not_pack_jobs_that_zram_cannot_hold(node, workload, tmp_path):
    (tmp_path / "jobs").write_text(f"{workload} noisy 24 7000 100\n" * 3)
    options = ("--node-memory", "34MiB", "--slots", 2, "--strategy", "one-way")
    with swap_on("zram"), Rig(tmp_path) as own:
        result = own.json("tune", "--json", "--jobs", "jobs", *options)
    assert ([batch["parallelism"] for batch in result["batches"]], result["failed"]) == ([1], [])
    assert result["reason"] == "their memory does not compress enough for more"
