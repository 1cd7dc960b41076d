"""kill -9 of the sidecar."""

import signal
import subprocess

import pytest

from jobcore.files import finished_files
from jobcore.records import Ending
from support.lab import CGROUPS
from support.rig import wait_for


def test_a_killed_sidecar_harms_no_job_and_loses_no_run(rig, workload):
    def waiting(then):
        job = rig.launch("-M", 90, f"echo started; read go; {then}", stdin=subprocess.PIPE, user="alice")
        job.stdout.readline()
        return job

    ends_meanwhile = waiting(f"{workload} hold 60 200; echo fine")
    outlasts, oversteps = waiting("exit 7"), waiting(f"exec {workload} grow 100 20 1")
    # With the spool away, a finished run can only be in the sidecar's own outbox.
    away = rig.places.spool.with_name("away")
    rig.stop("collector")
    rig.places.spool.rename(away)
    rig.places.spool.touch()
    ended_before = rig.launch(workload, "hold", 30, 200)
    ended_before.wait()
    outbox, mark = rig.places.node / "outbox", f'"job_id":"{ended_before.job_id}"'
    wait_for(lambda: any(mark in path.read_text() for path in finished_files(outbox)), "the run to be written")

    rig.stop("sidecar", signal.SIGKILL)
    assert ends_meanwhile.communicate("\n")[0] == "fine\n"
    rig.places.spool.unlink()
    away.rename(rig.places.spool)
    rig.start("sidecar", "collector")
    for job in (outlasts, oversteps):
        job.communicate("\n")

    jobs = (ended_before, ends_meanwhile, outlasts, oversteps)
    before, meanwhile, lasted, stepped = (rig.job_history(job.job_id).run for job in jobs)
    assert [len(rig.job_histories(job.job_id)) for job in jobs] == [1, 1, 1, 1]
    assert (before.ending, before.incomplete) == (Ending.COMPLETED, ())
    assert meanwhile.incomplete == ("the sidecar was down for part of the run",)
    assert (outlasts.returncode, lasted.usage.exit_code) == (7, 7)
    assert stepped.ending is Ending.CEILING
    wait_for(lambda: not list((CGROUPS / "jobfit").glob("job-*")), "the cgroups to go")


@pytest.mark.long
def test_a_job_runs_while_no_sidecar_can_be_reached(rig, workload):
    rig.stop("sidecar", signal.SIGKILL)
    try:
        job = rig.launch("echo unharmed", user="alice", stderr=subprocess.PIPE)
        assert job.communicate() == ("unharmed\n", "")
    finally:
        rig.start("sidecar")
