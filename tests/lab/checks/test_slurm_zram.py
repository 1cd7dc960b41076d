"""R_opt from plain submissions, on a real Slurm whose only swap is zram. The node has 60 MiB for jobs."""

import statistics

from support.lab import actions, slurm_node
from support.rig import wait_for
from support.tiers import swap_on, zram_pool_mib

LEFT_MIB, JOBS, REPEATS, MOST_RUNS = 60, 6, 5, 7
POLICY = """
rules:
  - {name: learned, reservation: optimal, min_runs: 1, trials: 100%}
  - {name: unchanged, match: {queue: long}, mode: shadow}
"""


def test_plain_jobs_get_below_their_demand_and_an_array_ends_sooner(slurm, workload, figure):
    rig, command = slurm.rig, f"{workload} paced 24 100 4 100"
    rig.write_policy(POLICY)
    blocker = slurm.sbatch("--partition=long", f"--mem={8000 - LEFT_MIB}", "--wrap", "sleep 3000")
    wait_for(lambda: slurm.show(blocker)["JobState"] == "RUNNING")
    node = slurm_node()

    def array(*options):
        job, pools = slurm.sbatch(f"--array=1-{JOBS}", "--mem=30", *options, "--wrap", command), [0]
        wait_for(lambda: pools.append(zram_pool_mib()) or not slurm.run("squeue", "-hj", job).stdout, "the array", 300)
        runs = [rig.job_history(f"{job}_{index}").run for index in range(1, JOBS + 1)]
        assert {run.usage.exit_code for run in runs} == {0}
        elapsed_s = max(run.ended for run in runs) - min(run.started for run in runs)
        return runs[0].granted.reservation_mib, round(elapsed_s, 1), round(max(pools), 1)

    try:
        with swap_on("zram"):
            for count in range(1, MOST_RUNS + 1):
                slurm.wait(job := slurm.sbatch("--mem=30", "--wrap", command))
                run = rig.job_history(job).run
                figure(f"run {count}: {run.granted.reservation_mib} MiB, {actions(run, 'resident-cap')}")
                rig.wait_until_learned(run.signature, count, run.uid)
                if run.granted.reservation_mib <= LEFT_MIB // 3:
                    break
            assert (run.swap_tier, run.granted.reservation_mib < run.usage.demand_mib) == ("zram", True)
            rig.write_policy(POLICY.replace("100%", "off"))
            node.resize(node.used_mib() + LEFT_MIB + 4 * 5)  # each job brings a slurmstepd and a shell
            gains = []
            for _ in range(REPEATS):
                plain, learned = array("--partition=long"), array()
                figure(f"reservation, seconds and MiB of zram: {learned} at R_opt, and {plain} in shadow mode")
                gains.append(100 * (1 - learned[1] / plain[1]))
    finally:
        node.resize(None)
        slurm.run("scancel", blocker)
    figure(f"saved {statistics.fmean(gains):.1f}% ± {statistics.stdev(gains) / REPEATS**0.5:.1f}")
    assert min(gains) > 0
