"""The steward on a real Slurm."""

from pathlib import Path

import pytest

from jobcore.records import Ending
from support.lab import actions
from support.rig import wait_for

HOME = Path("/run/home/alice")


def elements(slurm, job, count):
    slurm.wait(job)
    return [slurm.rig.job_history(f"{job}_{index}").run for index in range(1, count + 1)]


def test_the_waiting_tail_of_an_array_is_resized(slurm, workload):
    work = f"{workload} hold 21 300; echo $SLURM_MEM_PER_NODE; srun --mem=2000 echo step"
    script = slurm.script(f"#JOBFIT signature=tail\n{work}")
    job = slurm.sbatch("--hold", "--array=1-6", "--mem=2000", "-o", "%A_%a.out", script)
    assert slurm.run("scontrol", "update", f"JobId={job}_6", "MinMemoryNode=1500").returncode == 0
    with slurm.steward():
        slurm.run("scontrol", "release", f"{job}_[1-3]")
        wait_for(lambda: slurm.show(f"{job}_5")["MinMemoryNode"] != "2000M", "the resize", 200)
    resized = int(slurm.show(f"{job}_4")["MinMemoryNode"].rstrip("M"))
    assert 21 < resized < 500  # three runs that differ a little get a wide margin
    assert slurm.show(f"{job}_6")["MinMemoryNode"] == "1500M"
    slurm.run("scancel", f"{job}_[5-6]")
    slurm.run("scontrol", "release", f"{job}_4")
    run = elements(slurm, job, 4)[-1]
    assert (run.granted.reservation_mib, run.ceiling_mib) == (resized, 2000)
    assert "R_predict" in actions(run, "resized")[0]
    assert (HOME / f"{job}_4.out").read_text() == "2000\nstep\n"


@pytest.mark.long
def test_an_over_asking_array_finishes_sooner(slurm, workload, figure):
    def array(milliseconds):
        job = slurm.sbatch("--array=1-14", "--mem=2600", "--wrap", f"{workload} hold 22 {milliseconds}")
        runs = elements(slurm, job, 14)
        at_once = max(sum(other.started <= run.started < other.ended for other in runs) for run in runs)
        return round(max(run.ended for run in runs) - min(run.started for run in runs)), at_once

    alone = array(15000)
    with slurm.steward():
        slurm.rig.jobfit("cache", "forget", slurm.rig.job_history("last").run.signature, "--user", "alice")
        helped = array(15000)
    figure(f"seconds and jobs at once: {helped} with the steward, and {alone} without")
    assert (alone[1], helped[1] > 3, helped[0] < alone[0]) == (3, True, True)


def test_a_job_killed_by_its_lowered_limit_runs_again_as_asked(slurm, workload):
    name, options = "limit", "--mem=400 -J tied"
    (HOME / name).write_text("20")
    work = f"read size <{name}\necho started\n{workload} hold $size 1500"
    script = slurm.script(f"#SBATCH {options}\n#JOBFIT signature={name}\n{work}")
    taught = slurm.teach(script)
    (HOME / name).write_text("200")
    with slurm.steward():
        job = slurm.sbatch("--hold", "--requeue", script)
        fixed = slurm.sbatch("--hold", script)  # Slurm's default is nobody's consent
        assert int(slurm.show(job)["MinMemoryNode"].rstrip("M")) < 100
        dependant = slurm.sbatch(f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap", "echo after")
        slurm.run("scontrol", "release", f"{fixed},{job}")  # together, or the first kill would get the other raised
        wait_for(lambda: slurm.show(job)["Restarts"] == "1", "the requeue")
        slurm.wait(dependant)
    assert (slurm.output(dependant), slurm.show(fixed)["Restarts"]) == ("after\n", "0")
    assert [slurm.show(job)[field] for field in ("JobState", "MinMemoryNode", "Restarts")] == ["COMPLETED", "400M", "1"]
    second, first = (
        job_history.run
        for job_history in wait_for(lambda: slurm.rig.job_histories(job)[1:] and slurm.rig.job_histories(job))
    )
    assert (first.ending, second.ending) == (Ending.CEILING, Ending.COMPLETED)
    assert (slurm.output(job).count("started\n"), "jobfit: this job is being ended" in slurm.output(job)) == (2, True)
    assert "its own request" in actions(second, "requeued")[0]
    slurm.rig.wait_until_learned(taught.signature, 4, taught.uid)
    assert slurm.show(slurm.sbatch("--hold", script))["MinMemoryNode"] == "400M"


def test_cli_filter_tells_the_size_of_the_input(slurm, workload):
    (HOME / "it's.dat").write_bytes(bytes(3 << 20))
    job = slurm.sbatch("--hold", "--mem=100", "--wrap", f'{workload} stream 1 "it\'s.dat"')
    assert slurm.rig.job_history(slurm.decision_id(job)).decision.context.input_mib == 3
