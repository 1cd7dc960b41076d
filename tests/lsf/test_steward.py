"""The steward through a real bjobs, bmod and brequeue. It must run as an LSF administrator."""

import re
import shutil

import pytest

from jobcore.records import Ending
from support.lab import actions
from support.rig import wait_for


@pytest.fixture(autouse=True)
def _steward(lsf):
    lsf.rig.start("steward")
    yield
    lsf.rig.stop("steward")
    assert "Traceback" not in lsf.rig.log("steward")


def requirement(lsf, job):
    return re.search(r"Requested Resources <(.*?)>[,;]", lsf.show(job))[1]


def test_waiting_jobs_are_resized_unless_their_owner_has_changed_them(lsf, workload):
    asked = "select[mem>900] rusage[mem=900]"
    program = shutil.copy(workload, lsf.rig.directory / "waiter")  # of a kind that no other test has taught
    job = ("-H", "-M", 900, "-R", asked, program, "hold", 23, 4000)
    array, whole = lsf.bsub("-J", "tail[1-6]", *job), lsf.bsub("-J", "whole[1-3]", *job)
    single, limited = lsf.bsub(*job), lsf.bsub(*job)
    assert lsf.run("bmod", "-R", "rusage[mem=800]", f"{array}[6]").returncode == 0
    assert lsf.run("bmod", "-M", 2000, limited).returncode == 0
    lsf.run("bresume", f"{array}[1-3]")
    for resized in (f"{array}[4]", f"{array}[5]", f"{whole}[3]", single):
        wait_for(lambda resized=resized: requirement(lsf, resized) != asked, f"the resize of {resized}", 60)
    selected, reserved = map(int, re.findall(r"\d+", requirement(lsf, single)))
    assert 23 < selected == reserved < 100
    assert [requirement(lsf, j) for j in (f"{array}[1]", f"{array}[6]", limited)] == [asked, "rusage[mem=800]", asked]
    assert "the steward set its reservation" in lsf.rig.jobfit("why", single).stdout
    lsf.run("bresume", single)
    run = lsf.finish(single)
    assert (run.granted.reservation_mib, run.ceiling_mib, len(actions(run, "resized"))) == (reserved, None, 1)


def test_a_rerunnable_job_that_a_tied_limit_killed_runs_again(lsf, workload):
    (lsf.rig.directory / "size").write_text("20")
    job = ("-P", "tied", "-R", "rusage[mem=400]", f"read size <size; {workload} hold $size 2000")
    runs = [lsf.finish(each) for each in [lsf.bsub(*job) for _ in range(3)]]
    lsf.rig.wait_until_learned(runs[0].signature, 3)
    (lsf.rig.directory / "size").write_text("200")
    rerunnable, plain = lsf.bsub("-H", "-r", *job), lsf.bsub("-H", *job)
    lsf.run("bresume", rerunnable, plain)
    wait_for(lambda: "Status <DONE>" in lsf.show(rerunnable), "the second attempt", 60)
    assert "Status <EXIT>" in lsf.show(plain)
    job_histories = wait_for(lambda: lsf.rig.job_histories(rerunnable)[1:] and lsf.rig.job_histories(rerunnable))
    assert [
        (job_history.run.ending.for_memory, job_history.run.ceiling_mib > 200) for job_history in job_histories
    ] == [
        (False, True),
        (True, False),
    ]
    assert [job_history.run.ending for job_history in lsf.rig.job_histories(plain)] == [Ending.CEILING]


def test_a_job_that_outlives_its_planned_walltime_runs_again_with_the_next(lsf):
    (lsf.rig.directory / "seconds").write_text("1\n")
    job = ("-P", "planned", "-r", "-W", 30, "read seconds <seconds; echo 1 >seconds; sleep $seconds")
    runs = [lsf.finish(each) for each in [lsf.bsub(*job) for _ in range(5)]]
    lsf.rig.wait_until_learned(runs[0].signature, 5)
    (lsf.rig.directory / "seconds").write_text("900\n")
    long = lsf.bsub(*job)
    assert re.search(r"RUNLIMIT\s+1\.0 min", lsf.show(long))
    job_histories = wait_for(
        lambda: lsf.rig.job_histories(long)[1:] and lsf.rig.job_histories(long), "the second attempt", 200
    )
    assert (job_histories[1].run.ending, job_histories[0].run.granted.walltime_s) == (Ending.WALLTIME, 1800)
    assert re.search(r"RUNLIMIT\s+30\.0 min", lsf.show(long))
