"""`why` beside what a scheduler says. The lab and tests/lsf do the same on the real ones."""

import grp
import json
import os
import pwd
import threading
import time
from dataclasses import replace

import pytest

from esub.lsf.attempts import parse_bjobs
from esub.request import Submitter
from esub.service import access, queries
from jobcache.shared_fs import ledger, spool
from jobcache.shared_fs.ledger import Amendment, Ledger
from jobcore.records import (
    HELD,
    LONG_WAIT,
    RELEASED,
    SENT_BACK,
    SHARES_CPUS,
    Action,
    DecisionContext,
    DecisionRecord,
    Ending,
    Outcome,
    Usage,
)
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.deciding import made_up_run
from support.rig import ROOT
from support.telling import attempts

CAPTURES = ROOT / "tests/cases/lsf-captures"
ME, OTHER, STRANGER = os.getuid(), 4242, 4243
NEW, OLD = "0123456789abcdef", "fedcba9876543210"
T = 1_700_000_000


class Cluster:
    """A store, and scheduler's commands that print what they are given."""

    def __init__(self, jobfit):
        self.jobfit, self.places = jobfit, Places.of(Site(), jobfit.directory / "state")
        self.places.prepare()

    def answers(self, status=0, **outputs):
        for name, text in outputs.items():
            self.jobfit.file(f"{name}.txt", text)
            self.jobfit.file(name, f"#!/bin/sh\n/bin/cat $0.txt; exit {status}\n").chmod(0o755)

    def store(self, *records):
        spool.write_batch(self.places.spool, records)

    def amend(self, *amendments):
        ledger.write(self.places, NEW, Ledger(1, (), amendments=amendments))

    def why(self, job="7", *more):
        return self.jobfit.json("why", job, *more), self.jobfit("why", job, *more).out


@pytest.fixture
def cluster(jobfit, monkeypatch):
    monkeypatch.setenv("PATH", str(jobfit.directory))
    monkeypatch.setattr("jobcore.schedulers.slurm_commands.USUAL_DIRECTORIES", "/nowhere")
    return Cluster(jobfit)


def decision(mib=84, name=NEW, uid=ME, scheduler="slurm", ceiling_mib=4000, at=T, **granted):
    outcome = Outcome(Resources(reservation_mib=mib, **granted), ceiling_mib=ceiling_mib)
    asked, context = Resources(reservation_mib=4000, **granted), DecisionContext((), resizable=True)
    return DecisionRecord(name, at, uid, scheduler, "ab" * 8, "vvp", "enforce", "", asked, outcome, context=context)


def run(demand_mib, at, mib=84, ending=Ending.COMPLETED, **more):
    more = {"uid": ME, "scheduler": "slurm", "job_id": "7", "decision_id": NEW, **more}
    return made_up_run(demand_mib, at, ending, granted_mib=mib, **more)


def squeue(state, mib, submitted=T, started="N/A", job="7", raw="7", uid=ME, name=NEW):
    tres = f"cpu=1,mem={mib}M,node=1,billing=1"
    return f"{job}|{raw}|{uid}|{state}|{submitted}|{started}|N/A|UNLIMITED|main|0:0|Priority|{tres}|jobfit={name}|\n"


def sacct(state, mib, submitted=T, ran=True, job="7", raw="7", uid=ME, name=NEW, status="0:0"):
    tres, start = f"billing=1,cpu=1,mem={mib}M,node=1", submitted + 10 if ran else "None"
    times = f"{submitted}|{start}|{submitted + 20}"
    return f"{job}|{raw}|{uid}|{state}|{times}|UNLIMITED|main|{status}|{tres}|{tres * ran}|jobfit={name}\n"


def test_the_stewards_value_is_what_a_waiting_job_is_granted(cluster):
    cluster.store(decision(4000))
    cluster.amend(Amendment(T + 5, ledger.RESIZED, 262, "R_predict"), Amendment(T + 6, "requeued", 9, "", "8"))
    cluster.answers(squeue=squeue("PENDING", 262), sacct=sacct("PENDING", 4000, ran=False))
    told, text = cluster.why()
    assert (attempts(told), told["at_submission"]["mem_reserve_mib"]) == ([("waiting", 262, 1)], 4000)
    assert (len(told["amendments"]), told["changed_outside"], told["waits_for"]) == (1, [], "Priority")
    assert ["reservation", "4000", "MiB", "4000", "MiB", "262", "MiB"] in map(str.split, text.splitlines())


def test_an_owner_who_undoes_the_stewards_change_is_believed(cluster):
    cluster.store(decision(4000))
    cluster.amend(Amendment(T + 5, ledger.RESIZED, 262, "R_predict"))
    cluster.answers(squeue=squeue("RUNNING", 4000, started=T + 10), sacct="")
    told, text = cluster.why()
    assert (attempts(told), told["changed_outside"][0]["before"]) == ([("running", 4000, 1)], 262)
    assert "went from 262 MiB to 4000 MiB outside jobfit" in text


def test_a_planned_attempts_own_memory_is_jobfits_doing(cluster):
    cluster.store(decision())
    cluster.amend(Amendment(T + 21, ledger.EXTENDED, 901, "attempt 2", "7", 600, 1))
    cluster.answers(squeue=squeue("PENDING", 901, T + 21).replace("UNLIMITED", "10:00"), sacct=sacct("REQUEUED", 84))
    told, _ = cluster.why()
    assert (attempts(told), told["changed_outside"]) == ([("requeued", 84, 1), ("waiting", 901, 1)], [])


def test_a_resize_that_came_after_an_elements_start_is_not_its_own(cluster):
    cluster.store(decision(4000), run(50, T + 10, 4000, job_id="8", job_aliases=("7_1", "7")))
    cluster.amend(Amendment(T + 30, ledger.RESIZED, 262, "R_predict"))
    ran, waits = {"job": "7_1", "raw": "8"}, {"job": "7_2"}
    rows = sacct("COMPLETED", 4000, **ran) + sacct("PENDING", 4000, job="7_[2]", ran=False)
    cluster.answers(squeue=squeue("PENDING", 262, **waits), sacct=rows)
    first, second = cluster.why("7_1")[0], cluster.why("7_2")[0]
    assert (attempts(first), first["amendments"], first["changed_outside"]) == ([("completed", 4000, 1)], [], [])
    assert (attempts(second), second["usage"]["demand_mib"]) == ([("waiting", 262, 1)], None)
    assert attempts(cluster.why("7")[0]) == [("completed", 4000, 1), ("waiting", 262, 1)]


def test_each_attempt_has_its_own_reservation_ceiling_and_ending(cluster):
    killed = run(55, T + 10, 57, Ending.SCHEDULER_LIMIT, ceiling_mib=57)
    cluster.store(decision(57, ceiling_mib=57), killed)
    cluster.amend(Amendment(T + 21, ledger.REQUEUED, 4000, "its own request", "7"))
    cluster.answers(squeue=squeue("PENDING", 4000, T + 21), sacct=sacct("REQUEUED", 57))
    told, _ = cluster.why()
    assert (told["state"], told["ceiling_mib"], told["usage"]["demand_mib"]) == ("waiting", 4000, None)
    cluster.store(run(301, T + 31, 4000, ceiling_mib=4000))
    cluster.answers(squeue="", sacct=sacct("REQUEUED", 57) + sacct("COMPLETED", 4000, T + 21))
    told, text = cluster.why()
    assert (attempts(told), told["changed_outside"]) == ([("completed", 4000, 1), ("requeued", 57, 1)], [])
    assert (told["other_runs"][0]["ceiling_mib"], "Ceiling: 4000 MiB" in text) == (57, True)
    assert "killed at the scheduler's memory limit (exit status 1), and requeued" in text


@pytest.mark.parametrize(("status", "exit_code"), [("3:0", 3), ("0:9", 137), ("768", 3)])
def test_squeue_alone_serves_a_site_with_no_slurmdbd(cluster, status, exit_code):
    row = squeue("FAILED", 84, started=T + 10).replace("0:0", status).replace("84M", "1.50G")
    cluster.answers(squeue=row)
    cluster.answers(1, sacct="Slurm accounting storage is disabled")
    told, _ = cluster.why()
    assert (attempts(told), told["exit_code"]) == ([("failed", 1536, 1)], exit_code)


def test_a_cancelled_job_says_who_cancelled_it(cluster):
    cluster.store(decision(), run(20, T + 10, ending=Ending.SIGNALLED))
    cluster.answers(squeue=squeue("CANCELLED", 84, started=T + 10), sacct=sacct("CANCELLED by 0", 84))
    told, text = cluster.why()
    assert (told["ending"], told["cancelled_by"], "signal" in text) == ("cancelled", "root", False)


def test_sacct_splits_a_job_that_was_resized_while_it_ran_and_why_does_not(cluster):
    cluster.store(decision(4000), run(20, T + 10, 4000, ended=T + 40, reservations=((10, 101),)))
    cluster.answers(squeue="", sacct=sacct("RESIZING", 4000) + sacct("COMPLETED", 101, T + 20))
    told, _ = cluster.why()
    assert (attempts(told), told["reservation_mib"], told["changed_outside"]) == ([("completed", 101, 1)], 4000, [])


@pytest.mark.parametrize(("demand_mib", "remarks"), [(90, 0), (756, 1)])
def test_a_job_far_over_its_reservation_gets_a_remark(cluster, demand_mib, remarks):
    cluster.store(decision(), run(demand_mib, T + 10))
    told, text = cluster.why()
    assert (len(told["remarks"]), text.count("9.0 times its reservation of 84 MiB. That is within")) == (remarks,) * 2


@pytest.mark.parametrize(("far_share", "shown"), [(0.314, "31.4% was on other NUMA"), (0.0, "0.0% was on other NUMA")])
def test_a_run_on_its_own_cpus_tells_how_much_of_its_memory_was_far(cluster, far_share, shown):
    ended = run(60, T + 100)
    cluster.store(decision(), replace(ended, usage=replace(ended.usage, far_share=far_share)))
    told, text = cluster.why()
    assert (told["usage"]["far_share"], shown in text) == (far_share, True)


def test_it_waits_for_the_decision_of_a_job_that_was_just_submitted(cluster):
    cluster.answers(squeue=squeue("PENDING", 84, int(time.time())), sacct="")
    threading.Timer(0.3, cluster.store, [decision(at=time.time())]).start()
    assert cluster.why()[0]["decision_id"] == NEW
    assert [cluster.why(name)[0]["job_id"] for name in (NEW, "last")] == ["7", "7"]


def test_a_job_whose_decision_is_lost_still_shows_what_it_holds(cluster):
    cluster.answers(squeue=squeue("PENDING", 84), sacct="")
    told, text = cluster.why()
    assert (attempts(told), f"Its decision, {NEW}, has not reached" in text) == ([("waiting", 84, 1)], True)


def test_an_older_job_with_the_same_id_is_not_shown(cluster):
    cluster.store(decision(500, OLD, at=T - 9000), run(400, T - 8990, 500, decision_id=OLD), decision())
    older = sacct("COMPLETED", 500, T - 9000, name=OLD)
    cluster.answers(squeue=squeue("PENDING", 84), sacct=older)
    assert (attempts(told := cluster.why()[0]), told["decision_id"]) == ([("waiting", 84, 1)], NEW)
    cluster.answers(squeue="", sacct=older + sacct("FAILED", 84, status="3:0"))
    assert (attempts(told := cluster.why()[0]), told["usage"]["demand_mib"]) == ([("failed", 84, 1)], None)
    cluster.store(run(60, T + 10))
    for rows in (older, ""):  # slurmdbd lags, or there is none
        cluster.answers(sacct=rows)
        told, _ = cluster.why()
        assert (told["decision_id"], told["other_runs"], told["usage"]["demand_mib"]) == (NEW, [], 60)


def test_an_admin_gets_the_latest_job_with_an_id_whoever_had_it_before(cluster):
    cluster.store(run(400, T - 8990, decision_id=OLD), run(60, T + 10, uid=OTHER))
    assert cluster.why()[0]["usage"]["demand_mib"] == 60
    cluster.answers(squeue="", sacct=sacct("COMPLETED", 84, uid=OTHER))
    told, text = cluster.why("7", "--user", ME)
    assert (told["usage"]["demand_mib"], "This is an earlier job" in text) == (400, True)


def test_a_scheduler_that_fails_is_named_and_the_records_are_shown(cluster):
    cluster.store(decision(), run(60, T + 10))
    cluster.answers(1, squeue="Unable to contact slurm controller", sacct="no")
    printed = cluster.jobfit("why", "7")
    assert ("not checked against the scheduler" in printed.err, "completed" in printed.out) == (True, True)
    assert "nothing is recorded of job 8" in cluster.jobfit("why", "8", status=1).err


@pytest.mark.parametrize("forgotten", [False, True], ids=["bjobs and bhist", "bhist alone"])
def test_lsfs_attempts_each_have_the_options_of_their_time(cluster, forgotten):
    shown = "Job <1> is not found" if forgotten else (CAPTURES / "bjobs-UF.txt").read_text()
    cluster.answers(bjobs=shown, bhist=(CAPTURES / "bhist-l.txt").read_text())
    cluster.store(decision(uid=0, scheduler="lsf", cpus=2, limit_mib=500, walltime_s=600, ceiling_mib=500))
    told, text = cluster.why("1")
    assert attempts(told) == [("cancelled", 300, 1), ("requeued", 300, 1), ("requeued", 300, 2)]
    assert [each["after"] for each in told["changed_outside"]] == [1, 300, 700, 1200]
    assert (told["ceiling_mib"], told["exit_code"], "cancelled by root" in text) == (700, 130, True)
    assert attempts(cluster.why("2")[0]) == [("cancelled", 84, 1), ("failed", 84, 1), ("failed", 99, 1)]
    assert attempts(cluster.why("2[2]")[0]) == [("failed", 99, 1)]
    assert attempts(cluster.why("17")[0]) == [("completed", 4000, 1), ("requeued", 84, 1)]


def test_a_job_name_cannot_pass_for_another_owner_and_ibms_reasons_are_read():
    entry = (CAPTURES / "bjobs-UF.txt").read_text().strip("-\n").partition("-----")[0]
    assert list(parse_bjobs(entry.replace(", User", ", Job Name <a>, User <daemon>, >, User", 1), Site())) == []
    ibms = f"{entry}Wed Dec 30 05:08:49: Completed <exit>; TERM_MEMLIMIT: job killed after reaching its limit.\n"
    assert [attempt.state.value for attempt in parse_bjobs(ibms, Site())] == ["out_of_memory"]


def test_cache_rows_of_one_program_can_be_told_apart(cluster):
    for index in (1, 2):
        signature, name = f"{index}" * 16, f"{index}a" * 8
        usage = Usage(0, elapsed_s=60 * index, demand_mib=30)
        finished = run(30, T + index, signature=signature, decision_id=name, job_id=f"70{index}", usage=usage)
        cluster.store(replace(decision(name=name), signature=signature), finished)
    rows = [line.split() for line in cluster.jobfit("cache", "list").out.splitlines()[1:]]
    assert [(row[1], row[2], row[7]) for row in rows] == [("vvp", "702", "2m"), ("vvp", "701", "1m")]


@pytest.fixture
def ask(cluster, monkeypatch):
    """A query of the submit service, by a user who is in the group `help`."""
    monkeypatch.setattr(access, "submitter_of", lambda uid: Submitter(uid, f"user{uid}", ("help",)))
    access._runs_a_scheduler.cache_clear()
    cluster.store(decision(uid=OTHER), run(60, T + 10, uid=OTHER))
    cluster.jobfit("cache", "list")
    yield lambda group, **message: queries.consult(cluster.places, STRANGER, message, Site(helpdesk_group=group))
    access._runs_a_scheduler.cache_clear()


@pytest.mark.parametrize("group", [None, "staff", "help"])
def test_only_the_helpdesk_sees_others_jobs_and_it_changes_nothing(ask, group):
    allowed = group == "help"
    for operation in ("why", "users", "runs"):
        assert ("refused" in ask(group, op=operation, job="7", uid=str(OTHER))) != allowed
    assert [NEW in ask(group, op="why", job=job)["result"] for job in ("7", NEW, "last")] == [allowed, allowed, False]
    assert json.loads(ask(group, op="users")["result"])[:2] == [allowed, [OTHER if allowed else STRANGER]]
    for operation in ("list", "show", "durations", "pin", "forget", "tuned"):
        assert "refused" in ask(group, op=operation, signature="abab", uid=str(OTHER))


def test_the_helpdesk_group_may_be_given_by_its_gid():
    account = pwd.getpwuid(ME)
    user, strange = Submitter(ME, account.pw_name), max(group.gr_gid for group in grp.getgrall()) + 1
    assert [access._is_in(user, str(gid)) for gid in (account.pw_gid, strange)] == [True, False]


@pytest.mark.parametrize(("level", "allowed"), [("Administrator", True), ("Operator", False)])
def test_slurms_administrator_sees_others_jobs(ask, cluster, level, allowed):
    users = f"accounting_storage/slurmdbd\nUserName=u({STRANGER}) DefAccount=a AdminLevel={level}\n"
    cluster.answers(squeue="", scontrol=users)
    assert ("result" in ask(None, op="why", job="7", uid=str(OTHER))) == allowed


@pytest.mark.parametrize(("names", "allowed"), [("lsfadmin help", True), ("lsfadmin # help", False)])
def test_lsfs_administrator_sees_others_jobs(ask, cluster, monkeypatch, names, allowed):
    monkeypatch.setenv("LSF_ENVDIR", str(cluster.jobfit.directory))
    cluster.answers(bjobs="", lsid="My cluster name is c1\n")
    cluster.jobfit.file("lsf.conf", "")
    cluster.jobfit.file("lsf.cluster.c1", f"Begin   ClusterAdmins\nAdministrators = {names}\nEnd ClusterAdmins\n")
    assert ("result" in ask(None, op="why", job="7", uid=str(OTHER))) == allowed


WAITED = Usage(0, 10, frozen_s=700, demand_mib=900, held_s=700, shared_s=4, credited_s=780)
GOES_BACK = (Action(5, SENT_BACK, "it had waited 10m for memory"),)


def with_limit(listed, minutes):
    return listed.replace("UNLIMITED", f"{minutes}:00")


def test_why_tells_of_a_wait_and_takes_the_credit_for_jobfits_own(cluster):
    kinds = (SHARES_CPUS, HELD, LONG_WAIT, "credited", RELEASED)
    actions = tuple(Action(at, kind, "detail") for at, kind in enumerate(kinds))
    cluster.store(decision(walltime_s=600), run(900, T + 10, usage=WAITED, actions=actions))
    cluster.answers(squeue="", sacct=with_limit(sacct("COMPLETED", 84), 23))
    told, text = cluster.why()
    assert (told["held_s"], told["shared_s"], told["credited_s"], told["changed_outside"]) == (700, 4, 780, [])
    assert (
        "It waited 11m40s for memory on its node. It lost 4s to sharing CPUs. Its time limit was raised by 13m" in text
    )
    assert [kind for kind in kinds if f", {kind}: detail" not in text] == []
    assert ("11m40s held" in text, "frozen" in text, "killed" in text) == (True, False, False)
    cluster.answers(sacct=with_limit(sacct("COMPLETED", 84), 50))
    assert cluster.why()[0]["changed_outside"] == [{"field": "walltime_s", "before": 600, "after": 3000}]


def test_a_running_jobs_longer_walltime_may_be_credit(cluster):
    cluster.store(decision(walltime_s=600))
    cluster.answers(squeue=with_limit(squeue("RUNNING", 84, started=T + 10), 12), sacct="")
    told, text = cluster.why()
    assert (told["held_s"], told["credited_s"], told["changed_outside"]) == (None, None, [])
    assert "from 10m to 12m: credit for time that it lost" in text


@pytest.mark.parametrize(("mib", "outside"), [(4000, []), (84, []), (9000, [(4000, 9000)])])
def test_a_job_that_was_sent_back_is_neither_killed_nor_changed_outside(cluster, mib, outside):
    usage = replace(WAITED, exit_code=137)
    cluster.store(decision(), run(900, T + 10, ending=Ending.SIGNALLED, usage=usage, actions=GOES_BACK))
    cluster.answers(squeue=squeue("PENDING", mib, T + 21), sacct=sacct("REQUEUED", 84))
    told, text = cluster.why()
    assert [(each["before"], each["after"]) for each in told["changed_outside"]] == outside
    assert [(each["ending"], each["held_s"]) for each in told["other_attempts"]] == [("sent_back", 700)]
    assert "its node sent it back to the queue with its own request, after a wait of 11m40s" in text
    assert ("killed" in text, "signal" in text) == (False, False)


def test_a_run_that_was_sent_back_says_so_with_no_scheduler_to_ask(cluster):
    cluster.store(decision(), run(900, T + 10, ending=Ending.SIGNALLED, usage=WAITED, actions=GOES_BACK))
    told, text = cluster.why()
    assert (told["ending"], "sent back to the queue" in text, "lower bound" in text) == ("sent_back", True, True)
