"""Walltime plans on a real Slurm, in which each attempt reserves the memory of its own phase."""

from dataclasses import replace
from pathlib import Path

import pytest

from jobcache.shared_fs import spool
from jobcore.records import Ending
from support.rig import wait_for

HOME = Path("/run/home/alice")
# It counts up to `goal`, or until it is told to save. Each attempt first holds `mib` for a moment.
JOB = """#SBATCH -J planned -t 60 --mem=1000
#JOBFIT signature={name}
#JOBFIT rerun checkpoint=1s,restart=1s
trap 'touch saved.$SLURM_JOB_ID; exit 85' USR1
read goal mib <goal
[ ! -e saved.$SLURM_JOB_ID ] || goal=0
{workload} hold $mib 500 && echo has $SLURM_MEM_PER_NODE
for ((step = 0; step < goal; step++)); do sleep 1; done"""


def taught(slurm, workload, name, history):
    """A script whose one real run is followed by made-up ones, each (seconds, timeline), which would take an hour."""
    (HOME / "goal").write_text("0 15\n")
    script = slurm.script(JOB.format(name=name, workload=workload))
    real = slurm.finish(slurm.sbatch(script))
    runs = [
        replace(
            real,
            **{"id": f"{name}{n}", "part": f"{name}{n}", "job_id": f"9{n}", "timeline": timeline},
            usage=replace(real.usage, elapsed_s=seconds, demand_mib=max(mib for _, mib in timeline)),
        )
        for n, (seconds, timeline) in enumerate(history)
    ]
    with slurm.rig.places.as_account():
        spool.write_batch(slurm.rig.places.spool, runs)
    slurm.rig.wait_until_learned(real.signature, len(runs) + 1, real.uid)
    (HOME / "goal").write_text("1000 300\n")
    return script


def held(slurm, job):
    shown = slurm.show(job)
    return shown["TimeLimit"], int(shown["MinMemoryNode"].rstrip("M"))


@pytest.mark.long
def test_the_attempt_after_the_peak_reserves_less_and_may_still_use_all(slurm, workload, figure):
    with slurm.constrained(), slurm.steward():
        job = slurm.sbatch(taught(slurm, workload, "falls", [(1500, ((0, 303), (10, 20)))] * 20))
        first = held(slurm, job)
        assert first[0] == "00:01:00", slurm.rig.jobfit("why", job, user="alice").stdout
        slurm.wait(job)
        second, state = held(slurm, job), slurm.show(job)["JobState"]
        wait_for(lambda: slurm.rig.job_histories(job)[0].run.ending is Ending.COMPLETED)
    figure(f"attempts of {first} and {second}")
    assert (state, slurm.output(job)) == ("COMPLETED", "has 1000\n" * 2)
    assert (303 < first[1] < 500, second[1] < 100, "00:20:00" < second[0] < "00:30:00") == (True, True, True)
    resumed, stopped = (job_history.run for job_history in slurm.rig.job_histories(job))
    assert [(run.granted.reservation_mib, run.attempt, run.goes_on) for run in (stopped, resumed)] == [
        (first[1], 0, True),
        (second[1], 1, False),
    ]
    assert (resumed.usage.demand_mib > 300, resumed.ceiling_mib) == (True, 1000)


@pytest.mark.long
def test_with_no_steward_the_next_attempt_has_the_memory_of_the_whole_job(slurm, workload):
    history = [(30, ((0, 20),))] * 38 + [(200, ((0, 20), (100, 303)))] * 2
    script = taught(slurm, workload, "rises", history)
    job = slurm.sbatch(script)
    first = held(slurm, job)
    assert first[0] == "00:01:00", slurm.rig.jobfit("why", job, user="alice").stdout
    slurm.wait(job)
    second = held(slurm, job)
    assert (first[1] < 300, second[0], second[1] > 303) == (True, "01:00:00", True)
    assert slurm.output(job) == "has 1000\n" * 2
