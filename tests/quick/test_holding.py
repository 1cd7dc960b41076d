"""Holding with real hooks, services and processes. With no cgroups here, jobs are stopped by signals."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from jobcore.records import HELD, LONG_WAIT, RELEASED
from support.growing import after_gate
from support.rig import Rig, wait_for

POLICY = "rules: [{name: lowered, match: {queue: lowered}, reservation: 20MiB}]"
# Two jobs fit with their first grant of 256 MiB, and only one can reach its request beside the other's.
NODE_MIB, ASKED_MIB, NEEDED_MIB = 760, 500, 300
SITE = {"server_types": {"small": {"memory": f"{NODE_MIB}MiB"}}, "node": {"longest_wait": "2s"}}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("holding"), POLICY, SITE) as rig:
        yield rig.install().start("submit", "sidecar", "collector")
        assert "Traceback" not in "".join(map(rig.log, rig.services))


@pytest.fixture
def launch(rig, workload, tmp_path):
    """Starts a job that grows once the file `NAME-grow` is there, and ends once `NAME-end` is."""

    def start(name, queue="lowered", asked_mib=ASKED_MIB, needed_mib=NEEDED_MIB, queued=lambda: None, **options):
        grow = f"{workload} hold {needed_mib} 1000000"
        keep = f"{grow} & {after_gate(tmp_path / f'{name}-end', 'kill $!')}"
        script = f"echo started; until [ -e {tmp_path}/{name}-grow ]; do sleep 0.05; done; {keep}"
        submitted = rig.bsub("-q", queue, "-R", f"rusage[mem={asked_mib}]", script)
        queued()
        job = rig.dispatch(submitted, **options)
        job.grow, job.end = (tmp_path / f"{name}-grow").touch, (tmp_path / f"{name}-end").touch
        return job

    yield start
    rig.end_jobs()
    rig.start(*{"sidecar"} - rig.services.keys())
    wait_for(lambda: not rig.places.lending.exists(), "the node to stop lending")


def is_stopped(job):
    return psutil.Process(job.pid).status() == psutil.STATUS_STOPPED


def has_grown(job):
    with contextlib.suppress(psutil.NoSuchProcess):  # its children include each short `sleep`
        return any(child.memory_info().rss > 280 << 20 for child in psutil.Process(job.pid).children())


def kinds(run):
    return [action.kind for action in run.actions]


def one_held(launch, **options):
    first = launch("first")
    assert first.stdout.readline() == "started\n"
    second = launch("second", **options)
    assert second.stdout.readline() == "started\n"
    first.grow()
    wait_for(lambda: has_grown(first), "growth")
    second.grow()
    wait_for(lambda: is_stopped(second), "the hold")
    return first, second


def test_a_job_waits_until_its_neighbour_has_ended_and_is_told_so(rig, launch, tmp_path):
    with open(tmp_path / "said", "w") as said:
        first, second = one_held(launch, stderr=said)
    wait_for(lambda: "has waited" in (tmp_path / "said").read_text(), "the word of a long wait")
    first.end(), second.end()
    ahead, behind = rig.finish(first), rig.finish(second)
    assert (first.output, second.output) == ("done\n",) * 2
    assert (kinds(ahead), kinds(behind)[:3]) == ([], [HELD, LONG_WAIT, RELEASED])
    assert 2 <= behind.usage.held_s == behind.usage.frozen_s
    assert behind.usage.elapsed_s == pytest.approx(behind.ended - behind.started - behind.usage.held_s, abs=0.1)
    assert "this job is waiting for memory on its node" in (tmp_path / "said").read_text()


def test_a_job_that_would_make_the_node_unsafe_waits_before_its_first_command_also_while_jobfit_is_off(rig, launch):
    first = launch("first")
    assert first.stdout.readline() == "started\n"
    try:
        large = launch("large", queue="normal", asked_mib=700, needed_mib=1, queued=rig.places.off.touch)
        time.sleep(1)
        assert "jobstarter" in " ".join(psutil.Process(large.pid).cmdline())
        first.kill()
        assert large.stdout.readline() == "started\n"
    finally:
        rig.places.off.unlink(missing_ok=True)


def test_a_signal_that_the_jobs_shell_survives_does_not_start_a_job_that_waits(rig, launch):
    first = launch("first")
    assert first.stdout.readline() == "started\n"
    environment = {"PATH": os.defpath, "LSB_JOBID": "9", **rig.bsub("-R", "rusage[mem=700]", "true").environment}
    script = f"trap : INT TERM; {rig.hooks}/jobstarter --attach $$; echo started"
    job = subprocess.Popen(["sh", "-c", script], env=environment, start_new_session=True, stdout=subprocess.PIPE)
    wait_for(lambda: any("waiting_since" in path.read_text() for path in (rig.places.node / "jobs").glob("[!.]*")))
    for number in (signal.SIGINT, signal.SIGTERM):
        os.killpg(job.pid, number)
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(1)
    first.kill()
    assert job.communicate(timeout=20)[0] == b"started\n"


def test_jobs_that_were_not_lowered_never_wait_for_each_other(rig, launch):
    jobs = [launch(name, queue="normal", asked_mib=700, needed_mib=1) for name in "ab"]
    assert [job.stdout.readline() for job in jobs] == ["started\n"] * 2


@pytest.mark.parametrize("successor", ["sidecar", "limits"])
def test_a_held_job_stays_held_when_the_sidecar_is_killed_and_is_released_in_its_turn(rig, launch, successor):
    first, second = one_held(launch)
    wait_for(lambda: any("waiting_since" in path.read_text() for path in (rig.places.node / "jobs").glob("[!.]*")))
    rig.stop("sidecar", signal.SIGKILL)
    rig.start(successor)
    if successor == "limits":
        wait_for(rig.places.stand_in_socket.exists, "the stand-in")
    assert is_stopped(second)
    first.end(), second.end()
    assert rig.finish(second).usage.held_s > 0
    assert second.output == "done\n"
    if successor == "limits":
        rig.start("sidecar")
        wait_for(lambda: not rig.places.stand_in_socket.exists(), "the stand-in to make way")
        rig.stop("limits")
