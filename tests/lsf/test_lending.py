"""Lowered jobs that all grow to their whole request at once, on a host that has room for only some of them."""

import contextlib
import re
import sys
import threading
import time

import psutil
import pytest

from jobcore.records import HELD, SENT_BACK
from support.lab import actions
from support.lsf import PATIENCE_S, Lsf
from support.rig import IN_GUEST, Rig, wait_for

HOST_MIB, ASKED_MIB, NEIGHBOUR_MIB = 1500, 500, 300
POLICY = 'rules: [{name: learned, reservation: predicted, min_runs: 1, signature: "{name}"}]'
# It tells how far it has come through files, and goes on when the test makes one.
JOB = """
import os, sys, time
def reach(stage, then):
    open(f"{stage}.{os.environ['LSB_JOBID']}", "w").write(str(os.getpid()))
    while not os.path.exists(then):
        time.sleep(0.05)
reach("started", "grow")
block = b"x" * (int(sys.argv[1]) - 20 << 20)
reach("whole", "end")
"""


@pytest.fixture
def lsf(request, tmp_path):
    """A cluster with a small host, whose jobfit has learned that `grows` needs little. Its parameter is a long wait."""
    node = {"longest_wait": getattr(request, "param", "10m")}
    site = {"server_types": {"small": {"memory": f"{HOST_MIB}MiB"}}, "node": node}
    with Rig(tmp_path, POLICY, site) as rig:
        lsf = Lsf(rig)
        (tmp_path / "job.py").write_text(JOB)
        rig.wait_until_learned(lsf.finish(lsf.bsub("-J", "grows", "-R", "rusage[mem=500]", "sleep 1")).signature, 1)
        yield lsf
        lsf.run("bkill", *lsf.submitted)
        assert "Traceback" not in "".join(map(rig.log, rig.services))


def start(lsf, count, *options, name="grows", mib=ASKED_MIB):
    """Submit jobs, and return them once each has begun."""
    command = f"{sys.executable} -I -S job.py {mib}"
    jobs = [lsf.bsub("-J", name, "-R", f"rusage[mem={mib}]", *options, command) for _ in range(count)]
    wait_for(lambda: reached(lsf, "started", jobs) == jobs, "the jobs to start", PATIENCE_S)
    return jobs


def reached(lsf, stage, jobs):
    files = {job: lsf.rig.directory / f"{stage}.{job}" for job in jobs}
    return [job for job, file in files.items() if file.exists() and file.read_text()]


def reserved_mib(lsf, job):
    return int(re.search(r"Requested Resources <.*?rusage\[mem=(\d+)", lsf.show(job))[1])


class Onlooker(threading.Thread):
    """Reads the jobs' processes from the kernel, apart from the sidecar, until all have ended."""

    def __init__(self, lsf, jobs):
        super().__init__(daemon=True)
        self.processes = {job: psutil.Process(int((lsf.rig.directory / f"started.{job}").read_text())) for job in jobs}
        self.most_mib, self.stopped = 0, set()
        self.start()

    def run(self):
        while any(process.is_running() for process in self.processes.values()):
            total = 0
            for job, process in self.processes.items():
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    total += memory.rss - memory.shared
                    if process.status() == psutil.STATUS_STOPPED:
                        self.stopped.add(job)
            self.most_mib = max(self.most_mib, total >> 20)
            time.sleep(0.5 if IN_GUEST else 0.02)


@pytest.mark.usefixtures("elim")
def test_jobs_that_grow_together_take_turns_on_a_closed_host_and_get_their_time_back(lsf):
    (neighbour,) = start(lsf, 1, name="unknown", mib=NEIGHBOUR_MIB)
    lowered = start(lsf, 4, "-W", 30)  # a fifth would have to wait before its first command
    assert reserved_mib(lsf, neighbour) == NEIGHBOUR_MIB
    assert sum(reserved_mib(lsf, job) for job in lowered) < ASKED_MIB
    onlooker = Onlooker(lsf, [neighbour, *lowered])

    (lsf.rig.directory / "grow").touch()
    wait_for(lambda: lsf.host_state() == "closed_Busy", "the host to close", PATIENCE_S)
    late = lsf.bsub("true")

    def without_time():
        return [job for job in lowered if not reached(lsf, "whole", [job]) and lsf.run_limit(job) <= 30]

    wait_for(lambda: not without_time(), "the held jobs' limits to be raised", PATIENCE_S)
    held = [job for job in lowered if not reached(lsf, "whole", [job])]  # perhaps all, until the neighbour ends
    time.sleep(3)  # in which LSF would have started the late job
    assert (reached(lsf, "whole", [neighbour]), len(held) >= 2, lsf.state(late)) == ([neighbour], True, "PEND")

    (lsf.rig.directory / "end").touch()
    runs = {job: lsf.finish(job) for job in (neighbour, *lowered, late)}
    assert ({lsf.state(job) for job in runs}, reached(lsf, "whole", lowered)) == ({"DONE"}, lowered)
    assert ASKED_MIB < onlooker.most_mib <= HOST_MIB
    assert (neighbour in onlooker.stopped, actions(runs[neighbour], HELD)) == (False, [])
    for job in held:
        assert 0 < runs[job].usage.held_s <= runs[job].usage.credited_s + 5
        assert "this job is waiting for memory" in lsf.output(job)
    assert not lsf.rig.places.closed.exists()


@pytest.mark.parametrize("lsf", ["5s"], indirect=True)
def test_after_a_long_wait_only_a_rerunnable_job_goes_back_and_then_has_its_own_request(lsf):
    (neighbour,) = start(lsf, 1, name="unknown", mib=900)  # beside which neither of the others can have its request
    (rerunnable,), (patient,) = start(lsf, 1, "-r", "-W", 30), start(lsf, 1)
    lsf.run("badmin", "hclose", lsf.host)  # so that it stays in the queue, to be looked at
    try:
        (lsf.rig.directory / "grow").touch()
        wait_for(lambda: reserved_mib(lsf, rerunnable) == ASKED_MIB, "the job to go back", PATIENCE_S)
        wait_for(lambda: lsf.state(rerunnable) == "PEND", "it to be let go", PATIENCE_S)
        minutes = lsf.run_limit(rerunnable)
    finally:
        lsf.run("badmin", "hopen", lsf.host)
    assert (minutes, lsf.state(patient)) == (30, "RUN")
    assert reserved_mib(lsf, patient) < ASKED_MIB

    (lsf.rig.directory / "end").touch()
    jobs = [neighbour, rerunnable, patient]
    for job in jobs:
        lsf.wait(job)
    assert ({lsf.state(job) for job in jobs}, reached(lsf, "whole", jobs)) == ({"DONE"}, jobs)
    wait_for(lambda: len(lsf.rig.job_histories(rerunnable)) == 2, "both of its runs")
    runs = sorted((each.run for each in lsf.rig.job_histories(rerunnable)), key=lambda run: run.started)
    assert [len(actions(run, SENT_BACK)) for run in runs] == [1, 0]
    assert (runs[0].granted.reservation_mib < ASKED_MIB, runs[1].granted.reservation_mib) == (True, ASKED_MIB)
