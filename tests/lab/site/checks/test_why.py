"""`why` against sacct, at each turn that a job's life can take, and `why` and `report` for others."""

import json
import subprocess

import pytest

from lab.site.witness import accounted, agreed, why
from support import site
from support.rig import wait_for
from support.telling import attempts

ASKED = "--mem=4000"


def text(job):
    done = site.alice("jobfit", "why", job)
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout


def until(job, state):
    wait_for(lambda: site.show(job)["JobState"] == state, f"job {job} to be {state}", 200)


def bob(*words):
    return subprocess.run(["as-user", "bob", "jobfit", *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def lowered():
    """Submits a job of a kind that is given 84 MiB."""
    site.pin(*site.teach(("told", ASKED, "sleep 1")), 84)
    path = site.script(site.HOME / "told", '"$@"', "told")
    return lambda options, *command: site.sbatch(f"{ASKED} {options}", path, *command)


@pytest.fixture
def steward():
    site.root("systemctl start jobfit-steward")
    yield
    site.root("systemctl stop jobfit-steward")


def test_just_after_submission_and_cancelled_while_waiting(lowered):
    site.root("systemctl kill --signal=STOP jobfit-collector")  # so that `why` is there before the decision
    try:
        job = lowered("--hold", "true")
        (early,) = why(job)
    finally:
        site.root("systemctl kill --signal=CONT jobfit-collector")
    assert (early["decision_id"], early["waits_for"], attempts(early)) == (None, "JobHeldUser", [("waiting", 84, 1)])
    job = lowered("--hold", "true")
    told = agreed(job)
    assert (told["state"], told["requested"]["mem_reserve_mib"], told["changed_outside"]) == ("waiting", 4000, [])
    assert [each["job_id"] for each in why(told["decision_id"], "last")] == [job, job]
    site.alice("scancel", job)
    assert agreed(job)["ending"] == "cancelled"
    assert "cancelled by alice while it waited" in text(job)


def test_changed_by_its_owner_then_running_then_cancelled():
    # A kind of its own, since the next job of a kind that was ended so is not lowered.
    site.pin(*site.teach(("changed", ASKED, "sleep 1")), 84)
    job = site.sbatch(f"--hold {ASKED}", site.script(site.HOME / "changed", "sleep 600", "changed"))
    assert site.alice("scontrol", "update", f"JobId={job}", "MinMemoryNode=3000").returncode == 0
    change = [{"field": "mem_reserve_mib", "before": 84, "after": 3000}]
    assert (attempts(told := agreed(job)), told["changed_outside"]) == ([("waiting", 3000, 1)], change)
    site.alice("scontrol", "release", job)
    until(job, "RUNNING")
    assert attempts(agreed(job)) == [("running", 3000, 1)]
    site.alice("scancel", job)
    site.wait(job)
    site.run_of(job)
    told = agreed(job)
    assert (told["ending"], told["cancelled_by"], told["changed_outside"]) == ("cancelled", "alice", change)
    said = text(job)
    assert "went from 84 MiB to 3000 MiB outside jobfit" in said
    assert "signal" not in said


def test_far_over_its_reservation(lowered):
    job = lowered("", "workload", "hold", "760", "2000")
    site.wait(job)
    site.run_of(job)
    assert attempts(told := agreed(job)) == [("completed", 84, 1)]
    assert " times its reservation of 84 MiB" in told["remarks"][0]


def test_an_array_with_elements_that_ran_wait_and_were_cancelled(lowered):
    job = lowered("--hold -a 1-4", "true")
    for index, mib in ((2, 500), (3, 300)):
        site.alice("scontrol", "update", f"JobId={job}_{index}", f"MinMemoryNode={mib}")
    site.alice("scancel", f"{job}_3")
    site.alice("scontrol", "release", f"{job}_1")
    site.run_of(f"{job}_1")
    wait_for(lambda: ("completed", 84, 1) in accounted(job)[job], "the first element", 60)
    each = [attempts(told) for told in why(*(f"{job}_{index}" for index in (1, 2, 3, 4)))]
    assert each == [[("completed", 84, 1)], [("waiting", 500, 1)], [("cancelled", 300, 1)], [("waiting", 84, 1)]]
    assert attempts(*why(job)) == sorted(row for (row,) in each)
    site.alice("scancel", job)


def test_resized_by_the_steward(steward):
    work = "workload hold 60 1000"
    job = site.sbatch(f"--hold {ASKED}", site.script(site.HOME / "resized", work, "resized"))
    site.teach(("resized", ASKED, work))
    mib = wait_for(lambda: int(site.show(job)["MinMemoryNode"][:-1]) % 4000, "the resize", 200)
    for state in ("waiting", "completed"):
        if state == "completed":
            site.alice("scontrol", "release", job)
            site.wait(job)
            site.run_of(job)
        told = agreed(job)
        assert (attempts(told), told["changed_outside"]) == ([(state, mib, 1)], [])
        assert (told["at_submission"]["mem_reserve_mib"], told["amendments"][-1]["reservation_mib"]) == (4000, mib)
    assert "At submission: no learned value" in text(job)


def test_requeued_after_a_kill_shows_each_attempt_apart(lowered, steward):
    with site.policy("rules: [{reservation: optimal, memory_limit: reservation}]"):
        site.pin(*site.teach(("tied", ASKED, "sleep 1")), 57)
        job = site.sbatch(f"{ASKED} --requeue", site.script(site.HOME / "tied", "workload hold 300 2000", "tied"))
        wait_for(lambda: len(site.job_histories(job)) == 2, "the second attempt", 400)
        site.wait(job)
    told = agreed(job)
    (first,) = told["other_attempts"]
    assert (told["state"], told["granted"]["mem_reserve_mib"], told["ceiling_mib"]) == ("completed", 4000, 4000)
    assert (first["granted"]["mem_reserve_mib"], first["ending"]) == (57, "scheduler_limit")
    assert "Ceiling: 4000 MiB" in text(job)
    harmed = json.loads(site.alice("jobfit", "report", "--json").stdout)["harmed_jobs"]
    assert [(row["job_id"], row["harm"]) for row in harmed] == [(job, "killed")]


def test_the_helpdesk_and_slurms_administrator_may_look_at_others_jobs(lowered):
    job = lowered("", "true")
    site.run_of(job)
    refused = bob("why", job)
    assert (refused.returncode, refused.stdout, f"job {job} is alice's" in refused.stderr) == (1, "", True)
    assert (bob("report", "--user", "alice").returncode, json.loads(bob("report", "--json").stdout)["jobs"]) == (1, 0)
    settings = site.root("cat /etc/jobfit/site.yaml")
    ways = {
        "groupadd -f -U bob help; echo 'helpdesk_group: help' >>/etc/jobfit/site.yaml": "groupdel help",
        "sacctmgr -i modify user bob set AdminLevel=Administrator": "sacctmgr -i modify user bob set AdminLevel=None",
    }
    for grant, revoke in ways.items():
        site.root(f"{grant}; systemctl restart jobfit-submit")
        try:
            told = wait_for(lambda: bob("why", "--json", job).stdout, "bob to be let in", 120)
            assert json.loads(told)["granted"]["mem_reserve_mib"] == 84
            his, roots = json.loads(bob("report", "--json").stdout), json.loads(site.root("jobfit report --json"))
            assert (his["jobs"], his["node_hours"]) == (roots["jobs"], pytest.approx(roots["node_hours"]))
            assert bob("cache", "forget", "--user", "alice", site.run_of(job).signature).returncode == 1
        finally:
            site.root(f"{revoke}; cat >/etc/jobfit/site.yaml <<'E'\n{settings}E")


def test_an_id_that_has_come_round_again_shows_the_new_job(lowered):
    old = lowered("", "true")
    site.wait(old)
    site.accounted(old)
    earlier = site.run_of(old).decision_id
    site.root("scancel --user=alice; systemctl stop slurmctld; rm /var/lib/slurm/state/job_state*")
    with site.slurm_files({"slurm.conf": f"FirstJobId={old}\n{(site.ETC / 'slurm.conf').read_text()}"}):
        assert site.sbatch("--hold --mem=700 --wrap 'exit 3'") == old
        (waiting,) = why(old)
        site.alice("scontrol", "release", old)
        site.wait(old)
        wait_for(lambda: site.run_of(old).decision_id != earlier, "the new run", 200)
        wait_for(lambda: accounted(old)[old] == [("completed", 84, 1), ("failed", 700, 1)], "both jobs in sacct", 60)
        (ended,) = why(old)
    assert (attempts(waiting), attempts(ended)) == ([("waiting", 700, 1)], [("failed", 700, 1)])
    assert waiting["decision_id"] == ended["decision_id"] != earlier
    assert (waiting["usage"]["elapsed_s"], ended["exit_code"]) == (None, 3)
