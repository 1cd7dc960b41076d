"""`cpus: predicted` through a real bsub and bmod. It must run as an LSF administrator."""

import re

import pytest

from support.lab import actions
from support.rig import wait_for

SPIN = "for _ in $(seq $(cat {0})); do timeout 3 sh -c 'while :; do :; done' & done; wait"
WORK = "for _ in $(seq $(cat {0})); do sh -c 'ulimit -t 10; while :; do :; done' & done; wait"  # 10 s of CPU time each
SHOW = "echo slots: $LSB_MCPU_HOSTS $LSB_HOSTS $JOBFIT_SLOTS"


def submission(lsf, name, threads, spin=SPIN):
    """A job that asks for four slots, and starts as many threads as a file says."""
    (lsf.rig.directory / name).write_text(str(threads))
    command = f"{spin.format(name)}; {SHOW}"
    return "-P", "lean", "-J", name, "-n", 4, "-M", 900, "-R", "span[hosts=1] rusage[mem=900]", command


def slots(lsf, job):
    shown = re.search(r"(\d+) (?:Task\(s\)|Processors Requested)", lsf.show(job))
    return int(shown[1]) if shown else 1


def learn(lsf, job, runs):
    run = lsf.finish(job)
    lsf.rig.wait_until_learned(run.signature, runs)
    return run


@pytest.fixture
def steward(lsf):
    lsf.rig.start("steward")
    yield
    if "steward" in lsf.rig.services:
        lsf.rig.stop("steward")
    assert "Traceback" not in lsf.rig.log("steward")


def test_a_serial_job_gets_one_slot_and_gets_the_rest_back_once_it_needs_them(lsf):
    job = submission(lsf, "serial", 1)
    first, second = (learn(lsf, lsf.bsub(*job), runs) for runs in (1, 2))
    # Runs weigh by the time that they would take on their own CPUs, so this one must outweigh the others on any host.
    busy = learn(lsf, lsf.bsub(*submission(lsf, "serial", 4, WORK)), 3)
    assert [run.granted.cpus for run in (first, second, busy)] == [4, 1, 1]
    assert re.search(r"^slots: (\S+) 4 \1 \1 \1 \1$", lsf.output(second.job_id), re.M)
    assert max(busy.cpu_profile, key=lambda entry: entry[1])[0] == pytest.approx(4, abs=0.5)
    assert slots(lsf, lsf.bsub("-H", *job)) == 4


def test_a_parallel_job_keeps_its_slots(lsf):
    job = submission(lsf, "parallel", 4)
    learn(lsf, lsf.bsub(*job), 1)
    assert slots(lsf, lsf.bsub("-H", *job)) == 4


@pytest.mark.usefixtures("steward")
def test_the_first_element_scouts_for_the_rest_and_restore_gives_their_slots_back(lsf):
    job = [f"{word}[1-4]" if word == "scouted" else word for word in submission(lsf, "scouted", 1)]
    array = lsf.bsub("-H", *job)
    first, second, third, owners = (f"{array}[{index}]" for index in (1, 2, 3, 4))
    assert lsf.run("bmod", "-n", 3, owners).returncode == 0
    lsf.run("bresume", first)
    wait_for(lambda: [slots(lsf, each) for each in (second, third)] == [1, 1], "the resize", 60)
    lsf.run("bresume", second)
    run = lsf.finish(second)
    assert (run.granted.cpus, run.own_cpus, len(actions(run, "resized"))) == (1, 4, 1)
    assert re.findall(r"^slots: \S+ (\d+)", lsf.output(array), re.M) == ["4", "4"]
    assert "and its CPUs to 1" in lsf.rig.jobfit("why", second).stdout
    try:
        said = lsf.rig.jobfit("off", "--restore").stdout
        assert (slots(lsf, third), slots(lsf, owners)) == (4, 3)
    finally:
        lsf.rig.stop("steward")
        lsf.rig.jobfit("on")
    assert re.search(rf"^{re.escape(third)} +CPUs 1 -> 4, reservation", said, re.M), said
    lsf.run("bresume", third)
    assert lsf.finish(third).granted.cpus == 4
