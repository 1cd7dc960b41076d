"""A node of 50 MiB that is given more hot memory than it holds."""

import os
import signal
import time

import pytest

from jobcache.shared_fs import following
from jobcore.records import Ending
from jobcore.resources import MemoryBasis
from support.lab import actions, is_frozen, rusage
from support.rig import wait_for


def hot_job(rig, workload, *options, rounds=50, reservation=6, extra=""):
    return rig.bsub(*options, *rusage(reservation, extra), workload, "paced", 11, 100, 11, rounds)


def start_in_order(rig, submissions):
    jobs = []
    for submission in submissions:
        jobs.append(rig.dispatch(submission))
        wait_for(lambda: "workload" in os.readlink(f"/proc/{jobs[-1].pid}/exe"))
    return jobs


def end_all(rig, jobs):
    for job in jobs:
        job.kill()
    return [rig.finish(job) for job in jobs]


def test_twice_the_hot_memory_all_finishes(rig, node, workload):
    node.resize(50)
    jobs = [rig.dispatch(job) for job in [hot_job(rig, workload) for _ in range(8)]]
    runs = [rig.finish(job) for job in jobs]
    assert {run.ending for run in runs} == {Ending.COMPLETED}
    frozen = [run for run in runs if actions(run, "frozen")]
    assert frozen
    assert min(runs, key=lambda run: run.started) not in frozen
    for run in frozen:
        assert len(actions(run, "thawed")) == len(actions(run, "frozen"))
        assert abs(run.ended - run.started - run.usage.frozen_s - run.usage.elapsed_s) < 0.1
    text = rig.jobfit("why", frozen[0].job_id).stdout
    assert "frozen: the node thrashed" in text
    assert "thawed: after" in text


@pytest.mark.long
def test_who_may_be_frozen_and_what_thaws_them(rig, node, workload):
    node.resize(50)
    long = {"rounds": 100_000}
    oldest, signalled, timed, orphaned, *spared = start_in_order(
        rig,
        [
            hot_job(rig, workload, reservation=15, **long),
            hot_job(rig, workload, **long),
            hot_job(rig, workload, "-W", 2, **long),
            hot_job(rig, workload, **long),
            hot_job(rig, workload, "-I", **long),
            hot_job(rig, workload, extra=":simulator_licence=1", **long),
            hot_job(rig, workload, "-n", 2, "-R", "span[ptile=1]", **long),
        ],
    )
    wait_for(lambda: all(is_frozen(job.pid) for job in (signalled, orphaned)), "the guard to freeze")
    signalled.send_signal(signal.SIGTERM)
    assert signalled.wait(30) == -signal.SIGTERM

    time.sleep(15)  # a tenth of the walltime of 2 minutes, and a little more
    assert not is_frozen(timed.pid)
    assert is_frozen(orphaned.pid)
    rig.stop("sidecar", signal.SIGKILL)
    wait_for(lambda: not is_frozen(orphaned.pid), "the watchdog to thaw", 20)
    for job in (oldest, timed, orphaned, *spared):
        job.kill()
    rig.start("sidecar")
    oldest_run, timed_run, _, *spared_runs = end_all(rig, [oldest, timed, orphaned, *spared])
    assert "its walltime could spare no more" in actions(timed_run, "thawed")[-1]
    assert timed_run.usage.frozen_s <= 12.5
    assert not any(actions(run, "frozen") for run in (oldest_run, *spared_runs))


def test_a_trapped_signal_reaches_a_frozen_job(rig, node, workload):
    node.resize(30)
    script = f"trap 'echo trapped; exit 3' USR2; {workload} paced 11 100 11 100000 & wait"
    holders = start_in_order(rig, [hot_job(rig, workload, reservation=15, rounds=100_000) for _ in range(2)])
    job = rig.launch(*rusage(2), script)
    wait_for(lambda: is_frozen(job.pid), "the guard to freeze")
    os.killpg(job.pid, signal.SIGUSR2)
    run = rig.finish(job)
    end_all(rig, holders)
    assert (job.output, job.returncode) == ("trapped\n", 3)
    assert "a signal was waiting" in actions(run, "thawed")[0]


def test_a_rise_that_does_not_fit_its_host_leaves_the_job_the_one_that_gives_way(rig, node, workload, tmp_path):
    """LSF grants any rise to a running job. The steward's part is played here."""
    node.resize(50)
    with rig.places.as_account():
        following.set_wanted(rig.places, wanted=True)
    script = f"until [ -e {tmp_path}/grow ]; do sleep 1; done; exec {workload} paced 30 100 30 100000"
    risen = rig.launch("-q", "learn", *rusage(4), script)
    holders = start_in_order(rig, [hot_job(rig, workload, reservation=15, rounds=100_000) for _ in range(2)])
    host = os.uname().nodename
    (seen,) = wait_for(lambda: (report := following.read_reports(rig.places).get(host)) and report.jobs)
    named, rise = (seen.job_id, seen.uid, seen.decision_id), following.Adjustment(time.time(), 45, "")
    with rig.places.as_account():
        following.write_notice(
            rig.places, host, [following.Followed(1, *named, host, seen.started, 4, 45, MemoryBasis(), (rise,))]
        )
        following.set_wanted(rig.places, wanted=False)
    wait_for(lambda: any("reservations" in path.read_text() for path in (rig.places.node / "jobs").glob("[!.]*")))
    (tmp_path / "grow").touch()
    wait_for(lambda: is_frozen(risen.pid), "the guard to freeze")
    risen_run, *others = end_all(rig, [risen, *holders])
    assert (risen_run.granted.reservation_mib, risen_run.reservations[0][1]) == (4, 45)
    assert not any(actions(run, "frozen") for run in others)


def test_cold_memory_in_swap_is_no_reason_to_freeze(rig, node, workload):
    node.resize(50)
    cold = [rig.bsub(*rusage(8), workload, "paced", 12, 100, 3, 80) for _ in range(6)]
    runs = [rig.finish(job) for job in start_in_order(rig, cold)]
    assert {run.ending for run in runs} == {Ending.COMPLETED}
    assert [run.actions for run in runs if actions(run, "frozen")] == []
