"""`follow_running` on Slurm 26.05, which lowers a running job and rewrites its cgroups."""

import json
import re
import time
from pathlib import Path

import pytest

from jobstarter.cgroups import covers
from lab.site.witness import why
from support import site
from support.following import OBEDIENT, halted, order, tell, write_wrapper
from support.rig import wait_for
from support.telling import attempts

ASKED, NODE_MIB = 900, 3700  # which the guest really has, or the job that starts early would have to wait
KINDS, OPTIONS = ("early", "stepping", "requeued", "stewardless", "unwatched"), "-N 1 -n 2"
PEAK = "workload hold 300 3000"
GROWS = "workload hold 700 1000"
SITE, HALTS, SCONTROL = Path("/etc/jobfit/site.yaml"), Path("/var/lib/jobfit/halts"), Path("/usr/bin/scontrol")


@pytest.fixture(scope="module", autouse=True)
def _following():
    settings = (site.ETC / "slurm.conf").read_text().replace("RealMemory=32000", f"RealMemory={NODE_MIB}")
    files, before = {"slurm.conf": settings + "PrologFlags=Contain\n"}, SITE.read_text()
    site.root(f"install -d -o jobfit {HALTS}; mkdir -p /opt/real; mv {SCONTROL} /opt/real")
    write_wrapper(SCONTROL, "/opt/real/scontrol", "MinMemoryNode", HALTS)
    SITE.write_text(before.replace("interval: 5s", "interval: 2s"))
    try:
        with site.policy("rules: [{name: follow, follow_running: true}]"), site.slurm_files(files):
            site.root("systemctl restart jobfit-sidecar jobfit-steward")
            site.teach(*[(name, f"--mem={ASKED} {OPTIONS} -a 1-3%1", f"{PEAK}; sleep 8") for name in KINDS])
            yield
    finally:
        SITE.write_text(before)
        site.root(f"systemctl stop jobfit-steward; mv /opt/real/scontrol {SCONTROL}; systemctl restart jobfit-sidecar")


@pytest.fixture(autouse=True)
def _empty_queue():
    yield
    site.root("scancel --user alice; systemctl start jobfit-sidecar jobfit-steward")
    wait_for(lambda: not site.root("squeue --noheader"), "the queue to empty", 200)


def start(name):
    """Each has a signature of its own, since a run that grows again shows that its kind's peak is never past."""
    where = site.directory(name)
    job = site.sbatch(f"--mem={ASKED} {OPTIONS}", site.script(where / "job", OBEDIENT, name), directory=where)
    return job, where


def reserved_mib(job):
    return int(site.show(job)["MinMemoryNode"].rstrip("M"))


def lowered(job):
    def is_done():
        return reserved_mib(job) < 300 and site.show(job)["JobState"] == "RUNNING"

    wait_for(is_done, f"job {job} to be lowered", 300)
    return reserved_mib(job)


def limits_mib():
    """The kernel's hard and soft limit of the one running job, and of its script."""
    (step,) = Path("/sys/fs/cgroup/system.slice").glob("*slurmstepd.scope/*/step_batch")
    directories = [covers.kernel_directory(each, covers.MEMORY) for each in (step.parent, step / "user")]
    files = (directory / f"memory.{name}" for directory in directories for name in ("max", "high"))
    return [int(file.read_text()) >> 20 for file in files]


def told(job):
    changes = json.loads(site.alice("jobfit", "why", job, "--json").stdout)["followed"]
    return [(each["reservation_mib"], each["confirmed"]) for each in changes]


def finish(job, where):
    tell(where, "")
    site.wait(job)
    output = (where / f"slurm-{job}.out").read_text()
    assert (site.show(job)["JobState"], output.endswith("finished\n")) == ("COMPLETED", True), output
    return output


def test_doctor_says_that_it_can_be_done():
    assert "can change the reservations of running jobs" in site.root("jobfit doctor || true")


def test_a_waiting_job_starts_early_and_the_one_that_shrank_keeps_its_ceiling_and_its_steps(figure):
    job, where = start("early")
    order(where, PEAK)
    waiter = site.sbatch(f"--mem={NODE_MIB - 400} --wrap true")
    wait_for(lambda: site.show(waiter)["Reason"] == "Resources", "the second job to wait", 60)
    assert reserved_mib(job) == ASKED
    low = lowered(job)
    site.wait(waiter)
    assert (site.show(waiter)["JobState"], site.show(job)["JobState"]) == ("COMPLETED", "RUNNING")
    wait_for(lambda: limits_mib() == [ASKED] * 4, "its limits to be set back", 30)
    (running,) = why(job)
    assert (attempts(running), running["changed_outside"]) == ([("running", reserved_mib(job), 2)], [])
    order(where, GROWS)
    order(where, f"srun -n 1 sh -c 'echo $SLURM_MEM_PER_NODE; {GROWS}'")
    order(where, "srun -n 1 --mem=500 workload hold 400 500")
    order(where, "! srun -n 1 --mem=200 workload hold 400 500 2>/dev/null")
    assert finish(job, where).split() == [str(ASKED), "finished"]
    run = site.run_of(job)
    assert (run.granted.reservation_mib, run.ceiling_mib, run.reservations[-1][1]) == (ASKED, ASKED, low)
    assert told(job)[-1] == (low, True)
    records = site.root(f"sacct -nPXD -o State -j {job}").split()
    figure(f"{ASKED} -> {low} MiB after {run.reservations[-1][0]} s; sacct has {records}")


def test_a_step_that_runs_through_the_change_keeps_its_limit_and_one_that_starts_in_it_waits():
    job, where = start("stepping")
    order(where, PEAK)
    order(where, f"srun -n 1 --mem=800 sh -c 'until [ -e grow ]; do sleep 1; done; {GROWS}' & step=$!")
    with halted(HALTS, "before"):
        tell(where, "srun -n 1 --mem=50 touch stepped")
        time.sleep(15)
        assert not (where / "stepped").exists()
    lowered(job)
    (where / "grow").touch()
    wait_for((where / "obeyed").exists, "the step that waited", 200)
    order(where, "wait $step")
    finish(job, where)


def test_a_requeued_job_gets_its_reservation_back_and_finishes():
    job, where = start("requeued")
    order(where, PEAK)
    lowered(job)
    site.root(f"scontrol requeuehold {job}")
    wait_for(lambda: reserved_mib(job) == ASKED, "its reservation to come back", 200)
    site.root(f"scontrol update JobId={job} StartTime=now; scontrol release {job}")
    order(where, f"srun -n 1 {GROWS}", 400)
    finish(job, where)


@pytest.mark.long
def test_with_the_steward_killed_in_a_change_why_agrees_with_slurm_and_a_requeue_works():
    job, where = start("stewardless")
    order(where, PEAK)
    with halted(HALTS, "after", abandon=True):
        site.root("systemctl kill --signal=KILL jobfit-steward; systemctl stop jobfit-steward")
    low = lowered(job)
    assert told(job) == [(low, True)]
    wait_for(lambda: limits_mib() == [ASKED] * 4, "its limits to be set back", 30)
    order(where, f"srun -n 1 {GROWS}", 400)
    site.root(f"scontrol requeue {job}")
    wait_for(lambda: site.show(job)["JobState"] == "PENDING", "the requeue", 200)
    site.root(f"scontrol update JobId={job} StartTime=now")
    order(where, f"echo $SLURM_MEM_PER_NODE; srun -n 1 {GROWS}; {GROWS}", 400)
    assert reserved_mib(job) == low
    assert re.search(f"^{ASKED}$", finish(job, where), re.M)


def test_with_the_sidecar_killed_in_a_change_a_job_keeps_its_limits_and_may_grow():
    job, where = start("unwatched")
    order(where, PEAK)
    with halted(HALTS, "before"):
        site.root("systemctl kill --signal=KILL jobfit-sidecar; systemctl stop jobfit-sidecar.socket jobfit-sidecar")
    low = lowered(job)
    assert limits_mib() == [ASKED] * 4
    order(where, GROWS)
    assert told(job) == [(low, True)]
    site.root("systemctl start jobfit-sidecar")
    order(where, f"srun -n 1 {GROWS}", 400)
    finish(job, where)
    assert [mib for _, mib in site.run_of(job).reservations] == [low]
