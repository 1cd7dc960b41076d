"""What a node asks of the real Slurm: to add time to a job, to send one back, and to close the node."""

import contextlib
import json
import pwd
import time
from dataclasses import replace
from pathlib import Path

import pytest

from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import OwnMemory, Tag
from jobstarter.allocation import Allocation
from jobstarter.schedulers.slurm import control as slurm_control
from support import site
from support.rig import wait_for

PLACES = Places(Path("/var/lib/jobfit"), Path("/shared/jobfit"), Path("/run/jobfit"))
SLEEP = ("--wrap", "echo started; sleep 900")


@pytest.fixture
def control():
    made = slurm_control.SlurmControl(Site(), PLACES, "")
    yield made
    site.root("scancel --partition=main; scancel --partition=both")
    made.reopen()


@contextlib.contextmanager
def undone_by(script):
    try:
        yield
    finally:
        site.root(script)


@pytest.fixture
def one_minute():
    """The partition `brief` and the QOS `small` allow a job one minute."""
    site.root("scontrol create PartitionName=brief Nodes=node1 MaxTime=1; sacctmgr -i modify qos small set MaxWall=1")
    with undone_by(
        "scontrol update PartitionName=brief MaxTime=UNLIMITED; sacctmgr -i modify qos small set MaxWall=-1"
    ):
        yield "-p brief --qos=small -t 1 --mem=50"
    site.root("scancel --partition=brief")
    wait_for(lambda: not site.root("squeue -h -p brief"), "its jobs to end", 200)
    site.root("scontrol delete PartitionName=brief")


def states():
    return dict(line.split() for line in site.root("squeue -h --array -o '%i %T'").splitlines())


def until_running(*jobs):
    wait_for(lambda: {*map(states().get, jobs)} == {"RUNNING"}, "the jobs to start", 200)


def until_restarted(*jobs):
    """Slurm keeps a requeued job waiting for two minutes, unless it is given a start after it has left its node."""
    wait_for(lambda: "COMPLETING" not in map(states().get, jobs), "the jobs to leave the node", 200)
    site.root("; ".join(f"scontrol update JobId={job} StartTime=now || true" for job in jobs))
    until_running(*jobs)


def allocation(job, user="alice", **more):
    return Allocation("id", "part", pwd.getpwnam(user).pw_uid, "slurm", site.show(job)["JobId"], time.time(), **more)


@pytest.mark.long
def test_time_is_added_past_every_limit_and_only_to_the_users_own_job_here(control, one_minute):
    capped = site.sbatch(one_minute, *SLEEP)
    array = site.sbatch("-a 1-2 -t 10 --mem=50", *SLEEP)
    endless = site.sbatch("--mem=50", "--wrap", "srun --time=5 sleep 900")
    dated = site.sbatch("-t 10 --deadline=now+20minutes --mem=50", *SLEEP)
    away = site.sbatch("-p both -w node2 -t 10 --mem=50", *SLEEP)
    until_running(capped, f"{array}_1", f"{array}_2", endless, dated, away)
    wait_for(lambda: f"{endless}.0" in site.root("squeue -hs -o %i"), "the step", 200)
    site.root(
        "scontrol create Reservation=fix Nodes=node1 StartTime=now+1800 Duration=5 Users=root Flags=MAINT,IGNORE_JOBS"
    )
    with undone_by("scontrol delete Reservation=fix"):
        facts = control.ask()
        assert (facts.cpus, facts.reserved_mib, facts.no_credit) == (16, 250, None)
        assert facts.maintenance == float(site.root("SLURM_TIME_FORMAT=%s scontrol show res").split()[1][10:])
        assert all(control.add_time(allocation(job), 30) for job in (capped, f"{array}_2", endless, dated))
    assert not control.add_time(allocation(f"{array}_1", "bob"), 30)
    assert not control.add_time(allocation(away), 30)
    assert not control.send_back(allocation(dated), 30)
    limits = dict(line.split() for line in site.root("squeue -h -o '%i %l'; squeue -hs -o '%i %l'").splitlines())
    expected = {capped: "31:00", f"{array}_1": "10:00", f"{array}_2": "40:00", dated: "40:00", away: "10:00"}
    assert {job: limits[job] for job in expected} == expected
    assert limits[f"{endless}.0"] == "35:00"

    site.root(f"scontrol requeue {capped}")
    until_restarted(capped)
    findings = json.loads(site.root("jobfit doctor --json || true"))
    assert "root on node1 may add time to a job" in str(findings)
    assert "root on node1 may make the reservation" in str(findings)


@pytest.mark.long
def test_a_credited_job_outlives_its_first_limit_and_its_deadline(control, one_minute):
    work = ("--wrap", "sleep 160")
    capped, plain = site.sbatch(one_minute, *work), site.sbatch(one_minute, *work)
    dated = site.sbatch(one_minute, "--deadline=now+150", *work)
    until_running(capped, dated)
    assert control.add_time(allocation(capped), 5)
    assert control.add_time(allocation(dated), 5)
    site.wait(capped, plain, dated)
    assert [site.show(job)["JobState"] for job in (capped, plain, dated)] == ["COMPLETED", "TIMEOUT", "COMPLETED"]


@pytest.mark.long
def test_a_job_goes_back_once_with_its_own_memory_cpus_and_time(control):
    def lowered(job, own):
        tag = Tag("0" * 16, 0, "", Resources(cpus=4), Resources(cpus=1), own_cpus=4)
        return replace(allocation(job), tag=tag, own_memory=own)

    array = site.sbatch("-a 1-2 -t 10 -c 1 --mem=50 --open-mode=append", *SLEEP)
    each_cpu = site.sbatch("-t 10 -c 1 --mem-per-cpu=50", *SLEEP)
    each_gpu = site.sbatch("-t 10 -c 1 --gpus=1 --mem-per-gpu=50", *SLEEP)
    once = site.sbatch("-t 10 --mem=50 --no-requeue", *SLEEP)
    owns = {f"{array}_2": OwnMemory(600), each_cpu: OwnMemory(600, "cpus"), each_gpu: OwnMemory(600, "gpus")}
    until_running(*owns, f"{array}_1", once)
    wait_for(lambda: site.root(f"cat {site.HOME}/slurm-{array}_2.out || true"), "its output", 200)
    for job, own in owns.items():  # as for a job that was lowered from this much
        site.root(f"scontrol update JobId={job} AdminComment=jobfit-memory=600:{own.per}:100:0:raise")
    assert control.add_time(allocation(each_cpu), 7)
    assert all(control.send_back(lowered(job, own), 0) for job, own in owns.items())
    assert not control.send_back(lowered(once, OwnMemory(600)), 0)
    until_restarted(*owns)
    for job in owns:
        shown = site.show(job)
        assert (shown["AllocTRES"].split(",")[:2], shown["TimeLimit"]) == (["cpu=4", "mem=600M"], "00:10:00"), shown
    assert [site.show(job)["Restarts"] for job in (f"{array}_1", f"{array}_2", once)] == ["0", "1", "0"]
    assert not control.send_back(lowered(each_cpu, owns[each_cpu]), 0)
    wait_for(lambda: site.output(f"{array}_2").count("started") == 2, "the output of both runs", 200)


def test_a_closed_node_takes_no_job_and_opens_by_itself_but_stays_drained(control, monkeypatch):
    running = site.sbatch("-t 10 --mem=50", *SLEEP)
    until_running(running)
    site.root(
        "scontrol create Reservation=class Nodes=node1 StartTime=now Duration=30 Users=alice Flags=IGNORE_JOBS,FLEX"
    )
    with undone_by("scancel --user=alice --reservation=class; scontrol update Reservation=class EndTime=now+1"):
        assert control.close()
        assert control.close()
        waiting = [site.sbatch(f"-t 1 --mem=50 {how}", *SLEEP) for how in ("", "--reservation=class")]
        elsewhere = site.sbatch("-p both -w node2 -t 1 --mem=50", *SLEEP)
        until_running(elsewhere)
        assert [*map(states().get, [running, *waiting])] == ["RUNNING", "PENDING", "PENDING"]
        monkeypatch.setattr(slurm_control, "CLOSED_S", 5)
        assert control.close()
        until_running(waiting[1])
    until_running(waiting[0])

    site.root("scontrol update NodeName=node1 State=DRAIN Reason=fan")
    with undone_by("scontrol update NodeName=node1 State=RESUME"):
        assert control.close()
        control.reopen()
        assert site.root("sinfo -h -p main -o '%T %E'").split() == ["draining", "fan"]
    assert "jobfit" not in site.root("scontrol show reservation")
