"""How a run's ending becomes known without the kernel's exit records, and that no fault loses the run."""

import json
import os
import queue
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jobcache.learning import samples
from jobcache.learning.walltime import planning
from jobcache.shared_fs import spool
from jobcore.records import Ending, StillRunning
from jobcore.resources import Resources
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Server
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobcore.tag import Tag
from jobstarter.allocation import Allocation
from jobstarter.job import Job
from jobstarter.kernel import procfs
from jobstarter.measure.tracking import ProcTracker
from jobstarter.sidecar import reporter, watcher
from jobstarter.sidecar.journal import Journal
from jobstarter.sidecar.reporter import Reporter
from support.deciding import made_up_run


def test_a_run_whose_ending_is_unknown_is_not_a_good_one():
    run = made_up_run(100, 0, Ending.UNKNOWN)
    assert (samples.is_usable(run), samples.sample_of(run).outcome) == (False, samples.VOID)
    assert (samples.outcome_of(Ending.UNKNOWN, whole=True), planning.durations([run])) == (samples.VOID, [])


def test_steps_that_completed_do_not_make_a_good_run_of_a_job_whose_script_went_unseen():
    run = made_up_run(100, 0)
    assert [samples.is_usable(replace(run, leads=leads)) for leads in (True, False)] == [True, False]


def test_replay_says_that_a_job_with_no_status_has_no_known_ending(jobfit):
    rows = (f"{job} {job}00 0 60 1 50 4096 1 600 8192 {status} 3 1 7 1 1 -1 -1\n" for job, status in ((1, 1), (2, -1)))
    printed = jobfit("replay", "--json", jobfit.file("log.swf", "".join(rows))).out
    assert json.loads(printed)["left_out"] == {"have no known ending": 1}


@pytest.fixture
def unprivileged(tmp_path, monkeypatch, needs):
    """A watcher without CAP_NET_ADMIN, and a function that gives it a job whose command has ended unreaped."""
    needs(hasattr(os, "pidfd_open"), "pidfd_open")
    monkeypatch.setattr(watcher, "open_tracker", ProcTracker)
    server, runs, children = Server(tmp_path / "socket", lambda *_: None), [], []
    reporter = Reporter(Places.of(Site(), tmp_path), tmp_path / "outbox", Journal(tmp_path / "journal"))
    watching = watcher.Watcher(
        Site(), Places.of(Site(), tmp_path), tmp_path, server, reporter, lambda job, run: runs.append(run)
    )

    def ended_job(script):
        child = subprocess.Popen(["sh", "-c", script])
        children.append(child)
        job = watching.jobs["a"] = Job(Allocation("a", "a", os.getuid(), "local", "pid-1", 0))
        job.counters.roots[child.pid] = procfs.stat(child.pid).start
        watching.watch_root(job, child.pid)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        return job

    yield SimpleNamespace(watcher=watching, ended_job=ended_job, poll=lambda: server.poll(5), runs=runs)
    for child in children:
        child.wait()
    watching.close()
    server.close()


@pytest.mark.parametrize(
    ("script", "code", "ending"),
    [("true", 0, Ending.COMPLETED), ("exit 3", 3, Ending.FAILED), ("kill -9 $$", 137, Ending.SIGNALLED)],
)
def test_a_sidecar_without_privilege_reads_the_exit_status(unprivileged, script, code, ending):
    unprivileged.ended_job(script)
    unprivileged.poll()
    assert [(run.usage.exit_code, run.ending) for run in unprivileged.runs] == [(code, ending)]


TAG = Tag("d1", os.getuid(), "signature", Resources(), Resources())


def reported_so_far(outbox):
    return [record for path in sorted(outbox.glob("*")) for record in spool.read_batch(path)]


def test_a_long_job_is_reported_after_an_hour_and_whenever_its_run_time_has_doubled(unprivileged, tmp_path):
    job, reports = unprivileged.ended_job("true"), []
    job.allocation = replace(job.allocation, tag=TAG)
    for hours in (0.9, 1.1, 2.1, 2.3, 4.5, 4.7):
        job.began = time.monotonic() - hours * 3600
        unprivileged.watcher.report_long_jobs()
        reports.append(len(reported_so_far(tmp_path / "outbox")))
    assert reports == [0, 1, 1, 2, 2, 3]
    assert {(type(each), each.run.id) for each in reported_so_far(tmp_path / "outbox")} == {(StillRunning, "a")}
    assert (unprivileged.runs, list(unprivileged.watcher.jobs)) == ([], ["a"])


@pytest.mark.parametrize("unlike", [{"tag": None}, {"hosts": 2}, {"leads": False}])
def test_a_long_job_is_not_reported_if_it_is_untagged_or_this_host_sees_only_a_part(unprivileged, tmp_path, unlike):
    job = unprivileged.ended_job("true")
    job.allocation = replace(job.allocation, **{"tag": TAG, **unlike})
    job.began -= 7200
    unprivileged.watcher.report_long_jobs()
    assert reported_so_far(tmp_path / "outbox") == []


def test_the_status_of_a_reaped_process_is_right_or_unknown(needs):
    needs(hasattr(os, "pidfd_open"), "pidfd_open")
    child = subprocess.Popen(["sh", "-c", "exit 3"])
    start, pidfd = procfs.stat(child.pid).start, os.pidfd_open(child.pid)
    child.wait()
    kernel = tuple(map(int, os.uname().release.partition("-")[0].split(".")[:2]))
    assert procfs.exit_status(child.pid, start, pidfd) in ((3 << 8,) if kernel >= (6, 15) else (3 << 8, None))
    os.close(pidfd)


def fail(*_, **__):
    raise RuntimeError("a fault")


@pytest.mark.parametrize("where", ["sample", "sample_cpus", "update", "finish", "dismiss", "tier", "usage"])
def test_a_fault_as_a_job_ends_does_not_lose_its_run(unprivileged, monkeypatch, tmp_path, where):
    job, watching = unprivileged.ended_job("true"), unprivileged.watcher
    owners = {"update": watching.tracker, "finish": watching.tracker, "dismiss": watching.guard, "tier": watcher.swap}
    if where == "usage":
        job.thawed_s = "no number"
    else:
        monkeypatch.setattr(owners.get(where, job), where, fail)
    unprivileged.poll()
    assert ([run.id for run in unprivileged.runs], watching.jobs) == (["a"], {})
    assert list((tmp_path / "outbox").iterdir())
    assert where == "tier" or "the sidecar met a fault" in unprivileged.runs[0].gaps


BJOBS = "JOBID USER STAT QUEUE\n7 alice {} normal"


@pytest.mark.parametrize(
    ("scheduler", "answers", "ending"),
    [
        ("slurm", ["7|1000|0|RUNNING", "7|1000|0|COMPLETING", "7|1000|0|COMPLETED"], Ending.COMPLETED),
        ("slurm", ["8|1000|0|COMPLETED\n7|1000|0|FAILED"], Ending.FAILED),
        ("slurm", ["7|1000|0|OUT_OF_MEMORY"], Ending.SCHEDULER_LIMIT),
        ("slurm", ["7|1000|1|COMPLETED"], Ending.UNKNOWN),  # a later run of the job
        ("slurm", ["7|1001|0|COMPLETED"], Ending.UNKNOWN),
        ("slurm", ["7|1000|0|RUNNING"] * 4, Ending.UNKNOWN),
        ("lsf", [BJOBS.format("RUN"), BJOBS.format("DONE")], Ending.COMPLETED),
        ("lsf", [BJOBS.format("EXIT")], Ending.FAILED),
        ("lsf", [BJOBS.format("PEND")], Ending.UNKNOWN),
        ("lsf", [], Ending.UNKNOWN),
    ],
)
def test_the_scheduler_is_asked_for_an_ending_that_the_kernel_did_not_tell(
    tmp_path, monkeypatch, scheduler, answers, ending
):
    for number, answer in enumerate(answers):
        (tmp_path / f"answer{number}").write_text(f"{answer}\n")
    program = tmp_path / {"slurm": "squeue", "lsf": "bjobs"}[scheduler]
    program.write_text(f'#!/bin/sh\nset -- {tmp_path}/answer*; cat "$1" && rm "$1"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.setattr(reporter, "_PAUSES_S", (0, 0, 0))
    reported, run = queue.Queue(), replace(made_up_run(100, 0, Ending.UNKNOWN), scheduler=scheduler)
    asking = reporter.Inquiries(Site(), BackgroundCalls(lambda call: call()))
    asking.settle(Allocation("a", "a", 1000, scheduler, "7", 0), run, reported.put)
    assert reported.get(timeout=20).ending is ending
    assert not list(tmp_path.glob("answer*"))
