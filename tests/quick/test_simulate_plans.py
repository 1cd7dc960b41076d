"""`simulate --walltime planned`."""

import csv
import random

import numpy as np
import pytest

from jobcore.records import Reruns
from jobfit.plan.simulation import engine
from jobfit.plan.simulation.model import Server, Simulator, Trace
from jobfit.plan.simulation.under_plans import Attempt, played_out
from support.clusters import plain_schedule, random_jobs, random_nodes
from support.commands import Commands

HEADER = "name,signature,submit,elapsed_s,walltime_s,cpus,mem_gb\n"
LESSONS = "".join(f"lesson,a,{1000 * n},100,3600,1,1\n" for n in range(20))  # from which 2 minutes are planned


@pytest.fixture
def jobfit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(engine, "compiled", lambda loop: loop)
    return Commands(tmp_path, capsys)


def options(jobfit, jobs):
    files = "--jobs", jobfit.file("jobs.csv", jobs), "--nodes", jobfit.file("nodes.csv", "mem_gb,cpus\n64,4\n")
    return "simulate", *files, "--walltime", "planned"


@pytest.mark.parametrize("scheduler", ["best-fit", "fcfs", "sjf", "easy"])
@pytest.mark.parametrize("deep", [200, 2], ids=["shallow", "through the index"])
def test_each_scheduler_queues_an_attempt_when_the_one_before_it_ends(jobfit, monkeypatch, scheduler, deep):
    monkeypatch.setattr(engine, "_DEEP", deep)
    for seed in range(4):
        seeded, nodes, jobs = random.Random(seed), random_nodes(seed, 1 + seed), []
        for job in sorted(random_jobs(seed, 30, 200), key=lambda job: job.submit):
            more = seeded.choice([0, 0, 1, 2]) if job.actual else 0
            jobs += [
                job,
                *(job._replace(name=f"{job.name}.{n}", submit=None, requested=40 * (n + 1)) for n in range(more)),
            ]
        names, *numbers = zip(*jobs)
        memory, cpus, gpus, requested, actual, submit = (np.array(column, float) for column in numbers)
        trace = Trace(
            names, submit, np.minimum(actual, requested), requested, memory, cpus, gpus, *[actual * np.nan] * 6
        )
        start_s, _, host = Simulator(trace, [Server(*node) for node in nodes], scheduler).run()
        found = {name: (start, nodes[node][0]) for name, start, node in zip(names, start_s, host) if node >= 0}
        assert found == plain_schedule(jobs, nodes, scheduler), seed


def test_an_attempt_loses_all_its_work_or_only_its_checkpoint_and_restart():
    plan, reruns = ((120, True), (180, False)), Reruns(20, 5)
    assert list(played_out(plan, 900, 90, reruns)) == [Attempt(120, 90, 0)]
    assert list(played_out(plan, 900, 200, reruns)) == [Attempt(120, 110, 20), Attempt(180, 115, 5)]
    assert list(played_out(plan, 900, 900, reruns))[1:] == [Attempt(180, 180, 180), Attempt(900, 815, 5)]


def test_a_shorter_request_is_backfilled_where_the_users_own_is_not(jobfit):
    jobs = HEADER + LESSONS + "running,,30000,1000,1000,3,1\nwide,,30001,10,10,4,1\nsmall,a,30002,100,3600,1,1\n"
    result = jobfit.json(*options(jobfit, jobs))
    assert (result["scheduler"], result["planned"], result["requeues"], result["lost_node_hours"]) == ("easy", 16, 0, 0)
    assert [23 * each["mean_wait_s"] for each in (result["as_asked"], result)] == pytest.approx([999 + 1008, 999])


def test_a_job_that_outlasts_its_plan_runs_again_behind_those_that_wait(jobfit):
    jobs = HEADER + LESSONS + "long,a,30000,3000,3600,1,1\nwide,,30001,50,50,4,1\n"
    result = jobfit.json(
        *options(jobfit, jobs), "--csv", jobfit.directory / "out.csv", "--plot", jobfit.directory / "a.svg"
    )
    rows = [row[1:4] for row in csv.reader((jobfit.directory / "out.csv").read_text().splitlines()) if row[0] == "long"]
    assert rows[:2] == [["30000", "30000", "30120"], ["30120", "30170", "30530"]]
    lost_s = sum(int(end) - int(start) for _, start, end in rows) - 3000
    assert (result["jobs"], result["completed"], result["requeued"], result["requeues"]) == (22, 22, 1, len(rows) - 1)
    assert (result["max_wait_s"], result["lost_node_hours"]) == (119, pytest.approx(lost_s / 4 / 3600))
    assert result["job_node_hours"] - result["lost_node_hours"] == pytest.approx(result["as_asked"]["job_node_hours"])
    with_checkpoints = jobfit.json(*options(jobfit, jobs), "--checkpoint", 5)
    assert 0 < with_checkpoints["lost_node_hours"] < result["lost_node_hours"] / 4
    assert "of those, lost work" in jobfit(*options(jobfit, jobs)).out


def test_a_plan_knows_only_like_jobs_that_have_ended_and_needs_a_walltime(jobfit):
    def planned(jobs):
        return jobfit.json(*options(jobfit, jobs))["planned"]

    assert planned(HEADER + "j,a,0,100,3600,1,1\n" * 30) == 0
    assert planned(HEADER + LESSONS + "other,b,30000,100,3600,1,1\nunlimited,a,30000,100,,1,1\n") == 15
    assert planned(HEADER.replace("signature", "remark") + LESSONS + "other,a,30000,100,3600,2,1\n") == 15


@pytest.mark.parametrize(
    ("more", "remedy"),
    [
        ("--what-if", "give one of them"),
        ("--restart 5", "add --checkpoint"),
        ("--walltime keep --checkpoint 5", "add --walltime"),
    ],
)
def test_options_that_do_not_go_together_say_so(jobfit, more, remedy):
    assert remedy in jobfit(*options(jobfit, HEADER + LESSONS), *more.split(), status=2).err
