"""What a Slurm node asks of slurmctld. The site guest's test_control.py asks a real one. The formats are 24.11's."""

import os
import time
from dataclasses import replace

import pytest

from esub.slurm.queue import parse_line
from jobcore.resources import Resources
from jobcore.schedulers import slurm_commands
from jobcore.site.model import Site
from jobcore.tag import OwnMemory, Tag
from jobstarter.allocation import Allocation
from jobstarter.schedulers import registry
from jobstarter.schedulers.control import NodeFacts
from jobstarter.schedulers.slurm.control import NO_RESERVATIONS, NO_UPDATES
from jobstarter.schedulers.slurm.node_facts import next_maintenance
from support.stewarding import Cluster

ID = "a" * 16
JOB = {
    **{"id": "7", "listed": "7", "uid": "1000", "state": "RUNNING", "nodes": "node1", "limit": "10:00"},
    **{"requeue": "1", "batch": "1", "restarts": "0", "deadline": "N/A", "reservation": "(null)", "tasks": "1"},
    **{"cpus": "1", "gpu_cpus": "N/A", "per_task": "N/A", "memory": "50M", "gpu_memory": "N/A"},
    "comment": f"jobfit={ID}",
}
STEPS = """\
StepId=7_2.batch UserId=1000 StartTime=1798910000 TimeLimit=UNLIMITED State=RUNNING Partition=main NodeList=node1
StepId=7_2.0 UserId=1000 StartTime=1798910001 TimeLimit=00:05:00 State=RUNNING Partition=main NodeList=node1
StepId=7_2.1 UserId=1000 StartTime=1798910001 TimeLimit=UNLIMITED State=RUNNING Partition=main NodeList=node1
StepId=7_1.0 UserId=1000 StartTime=1798910001 TimeLimit=00:09:00 State=RUNNING Partition=main NodeList=node1
"""
PIDS = "PID      JOBID    STEPID   LOCALID GLOBALID\n812      7        batch    0       0       \n"
RESERVATION = (
    "ReservationName={} StartTime={} EndTime={} Duration=00:05:00 Nodes={} NodeCnt=2 CoreCnt=32 Features=(null)"
    " PartitionName=(null) Flags={} TRES=cpu=32 Users=root Groups=(null) Accounts=(null) Licenses=(null)"
    " State=INACTIVE BurstBuffer=(null) MaxStartDelay=(null)\n"
)


def row(**changes):
    return "".join(f"{cell}|" for cell in {**JOB, **changes}.values()) + "\n"


class Slurm:
    """Stands in for Slurm's commands. One that holds any of the `refused` words fails."""

    def __init__(self):
        self.calls, self.refused = [], []
        self.answers = {
            "squeue": row(),
            "sinfo": "node1|250|\nnode1|250|\nnode2|0|\n",
            "show aliases": "node1\n",
            "show node": "NodeName=node1 Arch=x86_64\n   CPUAlloc=5 CPUEfctv=14 CPUTot=16 CPULoad=0.90\n",
            "show reservation": "No reservations in the system\n",
            "listpids * node1": PIDS,
        }

    def query(self, site, *words):
        call = " ".join(words)
        self.calls.append(call)
        if any(word in call for word in self.refused):
            return None
        return next((text for key, text in self.answers.items() if key in call), "")

    def changes(self):
        calls = [call.removeprefix("scontrol ") for call in self.calls if call.startswith("scontrol")]
        return [call for call in calls if "show " not in call and "listpids" not in call]


@pytest.fixture
def slurm(monkeypatch):
    made = Slurm()
    monkeypatch.setattr(slurm_commands, "query", made.query)
    return made


def control(node="node1"):
    return registry.get("slurm").control(Site(), None, node)


def allocation(own=None, **tagged):
    tag = Tag(ID, 1000, "", Resources(cpus=4), Resources(cpus=1), **tagged)
    return Allocation("id", "part", 1000, "slurm", "7", 0, tag=tag, own_memory=own)


def test_the_facts_are_this_nodes_and_rights_are_tried_only_until_they_work(slurm):
    here = control("")
    assert here.ask() == NodeFacts(cpus=14, reserved_mib=250)
    assert [call.split()[0] for call in slurm.changes()] == ["create", "delete", "update"]
    assert slurm.changes()[-1] == "update JobId=7 TimeLimit=10"
    slurm.calls.clear()
    here.ask()
    assert [call.split()[0] for call in slurm.calls] == ["sinfo", "scontrol"]
    slurm.refused = ["sinfo"]
    assert here.ask() is None


def test_a_node_of_a_large_cluster_seldom_lists_all_nodes_or_reservations(slurm):
    slurm.answers["sinfo"] = "".join(f"node{number}|9|\n" for number in range(5000))
    slurm.answers["show reservation"] = RESERVATION.format("jobfit-closed-x", 1, 2, "x", "OVERLAP") * 500
    here = control()
    here.ask()
    slurm.calls.clear()
    assert here.ask().reserved_mib == 9
    assert [call.split()[-1] for call in slurm.calls] == ["--nodes=node1"]


@pytest.mark.parametrize(("refused", "reason"), [("create", NO_RESERVATIONS), ("update JobId", NO_UPDATES)])
def test_a_missing_right_is_told_to_the_sidecar_and_by_doctor(slurm, monkeypatch, refused, reason):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert [finding.level for finding in control().check()] == ["ok", "ok"]
    slurm.refused, here = [refused], control()
    assert here.ask().no_credit == reason
    assert [reason in finding.text for finding in here.check() if finding.level == "problem"] == [True]
    slurm.refused, later = [], time.monotonic() + 600
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert here.ask().no_credit is None


def test_doctor_tries_nothing_on_a_machine_that_is_no_node(slurm):
    slurm.answers["show aliases"] = "login\n"
    assert (list(control("").check()), slurm.changes()) == ([], [])


def test_maintenance_is_the_first_maint_reservation_on_this_node_that_has_not_ended():
    rows = [
        ("over", 10, 20, "node[1-2]", "MAINT,SPEC_NODES"),
        ("elsewhere", 200, 300, "node[2-10]", "MAINT"),
        ("class", 300, 400, "node1", ""),
        ("later", 900, 950, "node[1-90000]", "MAINT,ALL_NODES"),
        ("fix", 500, 600, "node[1-2]", "MAINT,IGNORE_JOBS,SPEC_NODES"),
    ]
    shown = "".join(RESERVATION.format(*each) for each in rows)
    assert [next_maintenance(shown, "node1", now) for now in (100, 550, 700, 999)] == [500, 500, 900, None]


def test_closing_renews_its_own_reservation_and_a_job_cannot_name_another_node(slurm):
    here = control("node2")
    slurm.refused = ["update"]
    assert here.close()
    slurm.refused = []
    assert here.close()
    here.reopen()
    name = "ReservationName=jobfit-closed-node1"
    assert slurm.changes()[1].startswith(f"create {name} Nodes=node1 StartTime=now EndTime=now+120 ")
    assert slurm.changes()[2:] == [f"update {name} EndTime=now+120", f"delete {name}"]


def test_a_name_that_only_the_nodes_own_steps_show_is_believed(slurm):
    slurm.answers.update({"show aliases": "", "listpids * cloud-9": PIDS})
    control("cloud-9").reopen()
    assert slurm.changes() == ["delete ReservationName=jobfit-closed-cloud-9"]


def test_time_goes_to_one_element_and_its_timed_steps_and_never_lands_on_a_planned_limit(slurm):
    comment = f"site|note jobfit={ID} jobfit-credit=12:10"
    slurm.answers["squeue"] = row(id="8", listed="7_1") + row(listed="7_2", limit="12:00", comment=comment)
    slurm.answers["show step"] = STEPS
    assert control().add_time(allocation(attempts=((600, False), (1200, False))), 8)
    assert slurm.changes() == [
        f"update JobId=7_2 TimeLimit=21 AdminComment=site|note jobfit={ID} jobfit-credit=21:10",
        "update StepId=7.0 TimeLimit=13",
    ]


def test_a_job_with_no_limit_needs_no_time_and_a_refusal_is_told(slurm):
    slurm.refused = ["update"]
    assert not control().add_time(allocation(), 5)
    slurm.answers["squeue"] = row(limit="UNLIMITED")
    assert control().add_time(allocation(), 5)


@pytest.mark.parametrize("job", [{"uid": "1001"}, {"nodes": "node[2-3]"}, {"state": "PENDING"}, {"id": "8"}])
def test_nothing_is_done_to_a_job_that_is_not_that_users_or_does_not_run_here(slurm, job):
    slurm.answers["squeue"] = row(**job)
    assert not control().add_time(allocation(), 5)
    assert not control().send_back(allocation(), 0)
    assert slurm.changes() == []


@pytest.mark.parametrize(
    ("job", "own", "own_cpus", "settings"),
    [
        ({}, OwnMemory(600), None, "MinMemoryNode=600"),
        ({"memory": "900M"}, OwnMemory(600), 4, "CPUsPerTask=4 MinCPUsNode=4 NumCPUs=4"),
        ({"tasks": "2", "per_task": "cpu=1"}, None, 4, "CPUsPerTask=2 MinCPUsNode=2 NumCPUs=4 TresPerTask=cpu=2"),
        ({"memory": "200M"}, OwnMemory(600, "cpus"), 4, "CPUsPerTask=4 MinCPUsNode=4 NumCPUs=4 MinMemoryCPU=150"),
        ({"cpus": "4"}, OwnMemory(600, "cpus"), 4, "MinMemoryCPU=150"),
        ({"gpu_memory": "gres/gpu:50"}, OwnMemory(600, "gpus"), None, "MemPerTres=gres/gpu:600"),
        ({"gpu_cpus": "gres/gpu:1"}, None, 4, "CpusPerTres=gres/gpu:4"),
    ],
)
def test_a_job_goes_back_with_its_own_size_as_it_was_written_and_in_its_owners_name(
    slurm, job, own, own_cpus, settings
):
    slurm.answers["squeue"] = row(**job)
    assert control().send_back(allocation(own, own_cpus=own_cpus), 0)
    assert slurm.changes() == [
        f"update JobId=7 AdminComment=jobfit={ID} jobfit-sent-back=0",
        "requeue 7",
        f"--uid=1000 update JobId=7 {settings}",
    ]


def test_a_job_goes_back_without_its_credit_even_where_owners_may_change_nothing(slurm):
    slurm.answers["squeue"] = row(limit="25:00", comment='{"site": 1, "jobfit-credit": "25:10"}')
    slurm.refused = ["--uid"]
    assert control().send_back(allocation(OwnMemory(600)), 15)
    assert slurm.changes()[0].endswith('{"site": 1, "jobfit-credit": "25:10", "jobfit-sent-back": "0"}')
    assert slurm.changes()[3:] == ["update JobId=7 MinMemoryNode=600", "update JobId=7 TimeLimit=10"]


@pytest.mark.parametrize(
    "job",
    [
        {"requeue": "0"},
        {"batch": "0"},
        {"deadline": "1798913600"},
        {"reservation": "class"},
        {"restarts": "1", "comment": "jobfit-sent-back=0"},
    ],
)
def test_a_job_stays_if_it_might_never_run_again_or_has_gone_back_before(slurm, job):
    slurm.answers["squeue"] = row(**job)
    assert (control().send_back(allocation(OwnMemory(600)), 0), slurm.changes()) == (False, [])


def test_the_steward_sees_a_credited_jobs_planned_limit_and_that_it_was_sent_back():
    def listed(limit, restarts):
        comment = f"jobfit={ID} jobfit-credit=21:10 jobfit-sent-back=0"
        job = parse_line(f"7|1000|COMPLETING|a|1 1 1|50M N/A|{limit}|1 {restarts}|1|TimeLimit|{comment}|")
        return job.walltime_s, job.sent_back

    assert [listed("21:00", 0), listed("20:00", 1)] == [(600, False), (1200, True)]


def test_the_steward_does_not_lower_a_job_that_was_sent_back(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.queue.set(cluster.submit(), sent_back=True)
    cluster.finish(100, 100, 100)
    assert cluster.round() == [4000]


@pytest.mark.parametrize(("end", "expected"), [("1600", 600), (str(1000 + 365 * 86400), None), ("", None)])
def test_a_job_with_no_walltime_in_its_tag_has_the_one_that_slurm_tells_it(end, expected):
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_START_TIME": "1000", "SLURM_JOB_END_TIME": end}
    issued = registry.issue("slurm", 1000, os.getpid(), variables, allocation().tag, Site())
    assert issued.walltime_s == expected
    assert replace(issued, tag=replace(issued.tag, granted=Resources(walltime_s=60))).walltime_s == 60
