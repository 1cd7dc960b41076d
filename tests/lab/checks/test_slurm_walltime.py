"""Walltime plans on a real Slurm. Its shortest request is a minute, so these are slow."""

from pathlib import Path

import pytest

from jobcore.records import Ending
from support.lab import actions
from support.rig import wait_for

HOME = Path("/run/home/alice")
COUNTER = """#SBATCH -J planned -t 30 --mem=100
#JOBFIT rerun checkpoint=1s,restart=1s
read goal <goal
step=0
[ ! -e saved.$SLURM_JOB_ID ] || read step <saved.$SLURM_JOB_ID
echo from $step
trap 'echo $step >saved.$SLURM_JOB_ID; exit 85' USR1
while [ $step -lt $goal ]; do sleep 1; step=$((step + 1)); done
echo done $step"""


@pytest.fixture(scope="module")
def script(slurm):
    (HOME / "goal").write_text("1\n")
    path = slurm.script(COUNTER)
    run = slurm.finish(slurm.sbatch("--array=1-5", path))
    slurm.rig.wait_until_learned(run.signature, 5, run.uid)
    return path


def test_a_checkpointing_job_outlives_its_first_request_and_its_dependant_runs(slurm, script):
    (HOME / "goal").write_text("62\n")
    with slurm.steward():
        job = slurm.sbatch(script)
        dependant = slurm.sbatch(f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap", "echo after")
        assert slurm.show(job)["TimeLimit"] == "00:01:00"
        slurm.wait(dependant)
    first, second, *_, last = slurm.output(job).splitlines()
    assert (first, 10 < int(second.removeprefix("from ")) < 60, last) == ("from 0", True, "done 62")
    assert (slurm.output(dependant), slurm.show(job)["JobState"]) == ("after\n", "COMPLETED")
    wait_for(lambda: slurm.rig.job_histories(job)[0].run.ending is Ending.COMPLETED)
    *_, resumed, stopped = (job_history.run for job_history in slurm.rig.job_histories(job))
    assert (stopped.ending, len(actions(stopped, "checkpoint"))) == (Ending.WALLTIME, 1)
    assert "attempt 2" in actions(resumed, "extended")[0]
    assert "stopped at its walltime" in slurm.rig.jobfit("why", job, user="alice").stdout


@pytest.mark.long
def test_with_no_steward_a_job_that_times_out_gets_its_own_request(slurm, script):
    (HOME / "goal").write_text("1000\n")
    job = slurm.sbatch("--hold", script)
    dependant = slurm.sbatch(f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap", "echo after")
    slurm.rig.stop("sidecar")  # so no signal comes either, and Slurm itself ends the attempt
    slurm.run("scontrol", "release", job)
    wait_for(lambda: (HOME / f"slurm-{job}.out").exists() and "from" in slurm.output(job))
    (HOME / "goal").write_text("1\n")
    slurm.rig.start("sidecar")
    slurm.wait(dependant)
    assert (slurm.output(dependant), slurm.show(job)["TimeLimit"]) == ("after\n", "00:30:00")
