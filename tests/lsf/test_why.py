"""`why` against bjobs, at each turn that a job's life can take. It must run as an LSF administrator."""

import re
import shutil

import pytest

from support.rig import wait_for
from support.telling import attempts

ASKED = ("-R", "rusage[mem=4000]")


def text(lsf, job):
    return lsf.rig.jobfit("why", job).stdout


def until(lsf, job, status):
    wait_for(lambda: f"Status <{status}>" in lsf.show(job), f"job {job} to be {status}", 90)


@pytest.fixture
def lowered(lsf, tmp_path):
    """Submits a job of a new kind, which is given 84 MiB."""
    named = {"env": {**lsf.environment, "JOBFIT_SIGNATURE": tmp_path.name}}
    signature = lsf.finish(lsf.bsub(*ASKED, "sleep 1", **named)).signature
    lsf.rig.wait_until_learned(signature, 1)
    lsf.rig.json("cache", "pin", "--json", signature, "84MiB")
    wait_for(lambda: "LSB_SUB_RES_REQ" in lsf.rig.bsub(*ASKED, "true", environment=named["env"]).modify, "the pin")
    return lambda *words: lsf.bsub(*ASKED, *words, **named)


@pytest.fixture
def steward(lsf):
    lsf.rig.start("steward")
    yield
    lsf.rig.stop("steward")


def test_just_after_submission_and_cancelled_while_waiting(lsf, lowered):
    job = lowered("-H", "true")
    told = lsf.agreed(job)
    assert (attempts(told), told["requested"]["mem_reserve_mib"]) == ([("waiting", 84, 1)], 4000)
    assert [lsf.rig.json("why", "--json", name)["job_id"] for name in (told["decision_id"], "last")] == [job, job]
    lsf.run("bkill", job)
    until(lsf, job, "EXIT")
    assert lsf.agreed(job)["ending"] == "cancelled"
    assert re.search(r"cancelled by \w+ while it waited", text(lsf, job))


def test_changed_by_its_owner_then_running_then_cancelled(lsf, lowered):
    job, change = lowered("-H", "sleep 600"), [{"field": "mem_reserve_mib", "before": 84, "after": 4000}]
    assert lsf.run("bmod", *ASKED, job).returncode == 0
    assert (attempts(told := lsf.agreed(job)), told["changed_outside"]) == ([("waiting", 4000, 1)], change)
    lsf.run("bresume", job)
    until(lsf, job, "RUN")
    assert attempts(lsf.agreed(job)) == [("running", 4000, 1)]
    lsf.run("bkill", job)
    lsf.finish(job)
    told = lsf.agreed(job)
    assert (attempts(told), told["ending"], told["changed_outside"]) == ([("cancelled", 4000, 1)], "cancelled", change)
    assert (told["reservation_mib"], told["remarks"]) == (4000, [])
    assert "went from 84 MiB to 4000 MiB outside jobfit" in text(lsf, job)


def test_far_over_its_reservation(lsf, lowered, workload):
    job = lowered(workload, "hold", 760, 2000)
    lsf.wait(job)
    assert attempts(told := lsf.agreed(job)) == [("completed", 84, 1)]
    assert " times its reservation of 84 MiB" in told["remarks"][0]


def test_an_array_with_elements_that_ran_wait_and_were_cancelled(lsf, lowered):
    job = lowered("-H", "-J", "told[1-4]", "sleep 1")
    lsf.run("bmod", "-R", "rusage[mem=500]", f"{job}[2]")
    lsf.run("bkill", f"{job}[3]")
    lsf.run("bresume", f"{job}[1]")
    lsf.finish(f"{job}[1]")
    each = [attempts(lsf.agreed(f"{job}[{index}]")) for index in (1, 2, 3, 4)]
    assert each == [[("completed", 84, 1)], [("waiting", 500, 1)], [("cancelled", 84, 1)], [("waiting", 84, 1)]]
    assert attempts(lsf.agreed(job)) == sorted(row for (row,) in each)


def test_resized_by_the_steward(lsf, workload, steward):
    work = (*ASKED, shutil.copy(workload, lsf.rig.directory / "resized"), "hold", 60, 1000)
    job = lsf.bsub("-H", *work)
    for sibling in [lsf.bsub(*work) for _ in range(3)]:
        lsf.finish(sibling)
    mib = wait_for(lambda: int(re.search(r"Resources <rusage\[mem=(\d+)", lsf.show(job))[1]) % 4000, "the resize", 60)
    for state in ("waiting", "completed"):
        if state == "completed":
            lsf.run("bresume", job)
            lsf.finish(job)
        told = lsf.agreed(job)
        assert (attempts(told), told["changed_outside"]) == ([(state, mib, 1)], [])
        assert (told["at_submission"]["mem_reserve_mib"], told["amendments"][-1]["reservation_mib"]) == (4000, mib)
    assert "At submission: no learned value" in text(lsf, job)


def test_requeued_after_a_kill_shows_each_attempt_apart(lsf, lowered, workload, steward):
    job = lowered("-P", "tied", "-r", workload, "hold", 300, 2000)
    until(lsf, job, "DONE")
    told = lsf.agreed(job)
    (first,) = told["other_attempts"]
    assert (told["granted"]["mem_reserve_mib"], told["ceiling_mib"], told["changed_outside"]) == (4000, 4000, [])
    assert (first["state"], first["granted"]["mem_reserve_mib"], first["ending"]) == ("requeued", 84, "ceiling")
    assert "Ceiling: 4000 MiB" in text(lsf, job)
    harmed = lsf.rig.json("report", "--json")["harmed_jobs"]
    assert [(row["granted_mib"], row["harm"]) for row in harmed if row["job_id"] == job] == [(84, "killed")]


def test_a_job_with_a_description_of_its_own(lsf, lowered):
    job = lowered("-H", "-Jd", "mine", "sleep 1")
    told = lsf.agreed(job)
    lsf.run("bresume", job)
    decision_id = lsf.finish(job).decision_id
    assert (attempts(told), told["decision_id"]) == ([("waiting", 84, 1)], decision_id)
    assert lsf.agreed(job)["decision_id"] == decision_id
