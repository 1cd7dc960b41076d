"""R_opt on a real Slurm. The node is given 60 MiB for jobs, in Slurm's books and in fact."""

import subprocess

from support.lab import slurm_node
from support.rig import wait_for

LEFT_MIB = 60


def test_an_array_gets_the_r_opt_that_tune_found(slurm, workload, figure):
    rig, command = slurm.rig, f"{workload} paced 24 100 4 130"
    blocker = slurm.sbatch(f"--mem={8000 - LEFT_MIB}", "--wrap", "sleep 3000")  # Slurm has only the rest to give
    wait_for(lambda: slurm.show(blocker)["JobState"] == "RUNNING")
    with open("/run/home/alice/jobs", "w") as jobs:
        jobs.write(f"{command}\n" * 11)
    node = slurm_node()
    node.resize(node.used_mib() + LEFT_MIB + 4 * 5)  # each job brings a slurmstepd and a shell

    def array(memory_mib, **options):
        job = slurm.sbatch("--array=1-4", f"--mem={memory_mib}", "--wrap", command, **options)
        slurm.wait(job)
        runs = [rig.story(f"{job}_{index}").run for index in range(1, 5)]
        at_once = max(sum(other.started <= run.started < other.ended for other in runs) for run in runs)
        return runs[0].granted.reservation_mib, at_once, max(r.ended for r in runs) - min(r.started for r in runs)

    try:
        sizes = ("--node-memory", f"{LEFT_MIB}MiB", "--slots", 4)
        found = rig.json(
            "tune", "--json", "--on", "slurm", "--jobs", "jobs", *sizes, user="alice", cwd="/run/home/alice"
        )
        assert (found["r_opt_mib"], found["failed"]) == (15, []), found
        plain, tuned = array(30, environment={"JOBFIT_OPT_OUT": "1"}), array(LEFT_MIB)
        figure(f"reservation, jobs at once and seconds: {tuned} with jobfit, and {plain} without")
        assert (tuned[:2], plain[:2]) == ((15, 4), (30, 2))
        assert tuned[2] < plain[2]
    finally:
        node.resize(None)
        slurm.run("scancel", blocker)

    def held_mib():
        return int(slurm.show(slurm.sbatch("--hold", f"--mem={LEFT_MIB}", "--wrap", command))["MinMemoryNode"][:-1])

    subprocess.run(["swapoff", "/dev/vda"], check=True)
    try:
        wait_for(lambda: held_mib() != 15, "the sidecars to report")
        assert 24 < held_mib() < LEFT_MIB
    finally:
        subprocess.run(["swapon", "/dev/vda"], check=True)
