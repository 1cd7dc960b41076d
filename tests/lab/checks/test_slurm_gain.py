"""R_opt on a real Slurm. The node is given 60 MiB for jobs, in Slurm's books and in fact."""

import json
import statistics
import subprocess
import sys
from datetime import datetime

from support.lab import slurm_node
from support.rig import wait_for

LEFT_MIB, JOBS, REPEATS = 60, 8, 3


def simulated_gain(rig, since, until):
    """Of R_opt, on the jobs of that time. Under emulation, compiling the simulator takes far longer than running it."""
    (rig.directory / "nodes.csv").write_text(f"name,mem_mib,cpus,swap_iops\nnode1,{LEFT_MIB},15,1000\n")
    code = "import sys; sys.modules['numba'] = None; import jobfit.__main__"
    options = ["--nodes", rig.directory / "nodes.csv", "--since", since.isoformat(), "--until", until.isoformat()]
    command = [sys.executable, "-c", code, *rig.options, "simulate", "--json", "--what-if", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["completed"] == JOBS, result
    return 1 - result["what_if"]["optimal"]["makespan_s"] / result["what_if"]["asked"]["makespan_s"]


def test_an_array_gets_the_r_opt_that_tune_found_and_gains_what_was_simulated(slurm, workload, figure):
    rig, command = slurm.rig, f"{workload} paced 24 100 4 130"
    rig.write_policy(f"{slurm.policy}  - {{name: unchanged, match: {{queue: long}}, mode: shadow}}\n")
    blocker = slurm.sbatch(f"--mem={8000 - LEFT_MIB}", "--wrap", "sleep 3000")  # Slurm has only the rest to give
    wait_for(lambda: slurm.show(blocker)["JobState"] == "RUNNING")
    with open("/run/home/alice/jobs", "w") as jobs:
        jobs.write(f"{command}\n" * 11)
    node = slurm_node()
    node.resize(node.used_mib() + LEFT_MIB + 4 * 5)  # each job brings a slurmstepd and a shell

    def held_mib():
        return int(slurm.show(slurm.sbatch("--hold", f"--mem={LEFT_MIB}", "--wrap", command))["MinMemoryNode"][:-1])

    def array(*options):
        job = slurm.sbatch(f"--array=1-{JOBS}", "--mem=30", *options, "--wrap", command)
        slurm.wait(job)
        runs = [rig.job_history(f"{job}_{index}").run for index in range(1, JOBS + 1)]
        at_once = max(sum(other.started <= run.started < other.ended for other in runs) for run in runs)
        return runs[0].granted.reservation_mib, at_once, max(r.ended for r in runs) - min(r.started for r in runs)

    try:
        sizes = ("--node-memory", f"{LEFT_MIB}MiB", "--slots", 4)
        found = rig.json(
            "tune", "--json", "--on", "slurm", "--jobs", "jobs", *sizes, user="alice", cwd="/run/home/alice"
        )
        assert (found["r_opt_mib"], found["failed"]) == (15, []), found
        wait_for(lambda: held_mib() == 15, "R_opt to be published")
        subprocess.run(["swapoff", "/dev/vda"], check=True)
        try:
            wait_for(lambda: held_mib() != 15, "the sidecars to report")
            assert 24 < held_mib() < LEFT_MIB
        finally:
            subprocess.run(["swapon", "/dev/vda"], check=True)
        wait_for(lambda: held_mib() == 15, "the sidecars to report again")
        gains, periods = [], []
        for _ in range(REPEATS):
            since, plain = datetime.now(), array("--partition=long")
            periods.append((since, datetime.now()))
            tuned = array()
            figure(f"reservation, jobs at once and seconds: {tuned} at R_opt, and {plain} in shadow mode")
            assert (tuned[:2], plain[:2]) == ((15, 4), (30, 2))
            gains.append(1 - tuned[2] / plain[2])
    finally:
        node.resize(None)
        slurm.run("scancel", blocker)

    simulated = [simulated_gain(rig, *period) for period in periods]
    figure(f"share of the time saved: {gains} measured, and {simulated} simulated from the arrays in shadow mode")

    assert min(gains) > 0
    assert abs(statistics.fmean(simulated) / statistics.fmean(gains) - 1) <= 0.15
