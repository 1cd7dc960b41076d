"""`replay` in node-hours, and `simulate` under a policy."""

import csv
import os
import random
import re
import time

import pytest

from jobcache.shared_fs import spool
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from support.deciding import made_up_run

START = 1_700_000_000
HEADER = "job,user,project,command,workdir,submit,start,elapsed_s,cpus,request_mib,peak_mib,%cpu\n"
OWN_RUNS = "rules: [{reservation: predicted, cpus: predicted, min_runs: 1}]"


def rows(*jobs, burst=False, user="ann", command="solve", cpus=8, asked=8192, first=0):
    """Jobs of an hour, one every two hours. Each is a peak and a use of CPUs."""
    starts = {number: START + 7200 * number for number in range(first, first + len(jobs))}
    return "".join(
        f"j{number},{user},p,{command},/{user},{START if burst else start},{start},"
        f"3600,{cpus},{asked},{peak},{100 * use}\n"
        for (number, start), (peak, use) in zip(starts.items(), jobs)
    )


def replay(jobfit, text, *options):
    """The figures, and each job's CPUs and reservation."""
    figures = jobfit.json("replay", "--policy", "lean", "--grants", "grants.csv", *options, jobfit.file("log", text))
    with open(jobfit.directory / "grants.csv") as file:
        grants = list(csv.DictReader(file))
    assert {(*row, row["t_s"]) for row in grants} == {("job", "t_s", "cpus", "mem_reserve_mib", "0")}
    return figures, {row["job"]: (int(row["cpus"]), int(row["mem_reserve_mib"])) for row in grants}


def test_a_job_costs_its_larger_share_of_the_node_for_its_stretched_time(jobfit):
    log = HEADER + rows((1000, 1), (4000, 1.5))
    figures, grants = replay(jobfit, log, "--node", "8:16GiB")
    assert grants == {"j0": (8, 8192), "j1": (1, 1166)}
    assert figures["requested_node_hours"] == 2
    assert figures["node_hours"] == pytest.approx(1 + 1.5 * 4000 / 16384, abs=1e-5)
    assert figures["extra_time_pct"] == 25
    assert replay(jobfit, log)[0]["requested_node_hours"] == 2 * 8 / 64
    assert "node-hours" in jobfit("replay", "log").out


def test_no_grant_depends_on_a_run_that_had_not_ended(jobfit):
    def grants(last):
        return replay(jobfit, HEADER + rows((1000, 1), (1000, 1), last, burst=True), "--resize-pending")[1]

    assert grants((8000, 8)) == grants((1, 0.1))
    assert set(replay(jobfit, HEADER + rows(*[(1000, 1)] * 3, burst=True))[1].values()) == {(8, 8192)}


def test_a_run_on_fewer_cpus_ends_later(jobfit):
    _, grants = replay(jobfit, HEADER + rows((1000, 1), (1000, 3), (1000, 3), (1000, 3)))
    assert [cpus for cpus, _ in grants.values()] == [8, 1, 1, 3]


def test_families_and_pools_count_as_at_submission(jobfit):
    policy = jobfit.file(
        "policy.yaml", "rules: [{reservation: predicted, cpus: predicted, min_runs: 1, share: project}]"
    )
    log = HEADER + rows(*[(1000, 1)] * 3) + rows((1000, 1), command="solve --fast", first=3)
    log += rows((1000, 1), user="bob", first=4) + rows((1000, 1), command="mesh", first=5)
    _, grants = replay(jobfit, log, "--policy", policy)
    assert [grants[job] for job in ("j3", "j4", "j5")] == [(1, 1514), (1, 1514), (8, 8192)]


def test_the_prior_counts_as_at_submission(jobfit):
    log = HEADER + rows(*[(1000, 1)] * 3) + rows((1000, 1), command="mesh", first=3)
    _, grants = replay(jobfit, log + rows((1000, 1), user="bob", command="plot", first=4), "--node", "64:16GiB")
    assert [grants[job] for job in ("j3", "j4")] == [(4, 1147), (8, 8192)]


def test_a_regression_saves_as_much_when_some_of_its_tests_fail(jobfit):
    def saving(failing):
        chance, lines = random.Random(1), [HEADER.replace("\n", ",exit_code\n")]
        for job in range(2000):
            peak, seconds, fails = chance.randrange(500, 1500), chance.randrange(20, 900), chance.random() < failing
            start = START + 30 * job
            lines.append(
                f"{job},ann,p,sim{job % 20} +seed={job},/a,{start},{start},{seconds},1,16384,{peak},100,{fails:d}\n"
            )
        figures = replay(jobfit, "".join(lines), "--resize-pending")[0]
        assert figures["jobs"] == pytest.approx(2000 * (1 - failing), abs=20)
        return 100 - 100 * figures["all_node_hours"] / figures["all_requested_node_hours"]

    assert saving(0) > 70
    assert saving(0.05) == pytest.approx(saving(0), abs=2)


def test_the_page_says_how_much_shorter_the_waits_would_have_been(jobfit):
    replay(
        jobfit, HEADER + rows(*[(1000, 1)] * 9, burst=True), "--resize-pending", "--node", "8:16GiB", "--html", "page"
    )
    assert "The mean wait would have gone from 4.00 hours to 53 minutes" in (jobfit.directory / "page").read_text()


def test_a_nextflow_trace_gives_its_task_ids_and_its_cpu_use(jobfit):
    trace = "task_id\thash\tprocess\tstatus\tcpus\tmemory\trealtime\tpeak_rss\t%cpu\n"
    trace += "".join(f"{n}\tab/{n}\tA:QC\tCOMPLETED\t6\t36 GB\t1m 5s\t1 GB\t195.5%\n" for n in (7, 9))
    assert replay(jobfit, trace)[1] == {"7": (6, 36864), "9": (2, 1194)}


@pytest.mark.parametrize(("step", "cpus"), [("batch", 2), ("0", 8)])
def test_sacct_gives_cpu_time_and_steps(jobfit, step, cpus):
    text = "JobID|JobName|State|Elapsed|NCPUS|ReqMem|MaxRSS|TotalCPU\n"
    for job in (1, 2):
        text += f"{job}|fit|COMPLETED|00:10:00|8|8G||19:30.125\n{job}.{step}|fit|COMPLETED|00:10:00|8||1G|19:30.125\n"
    assert replay(jobfit, text)[1]["2"][0] == cpus


def test_grants_never_overwrite_the_log(jobfit):
    log = jobfit.file("log", HEADER + rows((1000, 1)))
    assert "would be lost" in jobfit("replay", "--grants", log, log, status=2).err


@pytest.mark.parametrize("node", ["64", "0:1GiB", "64:256", "x:y"])
def test_a_wrong_node_is_refused(jobfit, node):
    with pytest.raises(SystemExit, match="2"):
        jobfit("replay", "--node", node, "log")


def simulate(jobfit, log, *options, memory_gib=16):
    nodes = jobfit.file("nodes", f"name,cpus,mem_gb\nn1,8,{memory_gib}\n")
    words = ("--policy", "lean", "--apply-policy", "--nodes", nodes, "--jobs", jobfit.file("log", HEADER + log))
    assert "under the policy" in jobfit("simulate", *words, *options).out
    return jobfit.json("simulate", *words, *options)


@pytest.mark.parametrize("scheduler", ["best-fit", "fcfs", "sjf", "easy"])
def test_the_first_job_of_a_burst_scouts_for_those_that_wait(jobfit, scheduler):
    log = rows(*[(1000, 1)] * 9, burst=True)
    result = simulate(jobfit, log, "--resize-pending", "--scheduler", scheduler, "--swap", "100%")
    assert (result["as_asked"]["makespan_s"], result["makespan_s"], result["lost_to_full_node"]) == (9 * 3600, 7200, 0)
    assert result["mean_wait_s"] == 8 * 3600 / 9
    assert simulate(jobfit, log, "--scheduler", scheduler)["makespan_s"] == 9 * 3600


@pytest.mark.parametrize("large", [{"asked": 20_000}, {"cpus": 9}])
def test_a_job_that_fits_no_node_as_asked_fits_none_under_the_policy(jobfit, large):
    result = simulate(jobfit, rows(*[(1000, 1)] * 3) + rows((1000, 1), command="mesh", first=3, **large))
    assert (result["unplaceable"], result["as_asked"]["unplaceable"], result["completed"]) == (1, 1, 3)


def test_two_jobs_that_may_each_need_the_node_do_not_share_one_without_swap(jobfit):
    result = simulate(jobfit, rows((100, 1), (5000, 1), (4000, 1), burst=True), "--resize-pending", memory_gib=8)
    assert (result["held"], result["makespan_s"]) == (0, 3 * 3600)


def test_a_job_waits_on_a_full_node_unless_it_has_swap(jobfit):
    log = rows((100, 1), (5000, 1), (4000, 1), burst=True)
    result = simulate(jobfit, log, "--resize-pending", "--policy", jobfit.file("own.yaml", OWN_RUNS), memory_gib=8)
    assert (result["lost_jobs"], result["completed"], result["held"], result["as_asked"]["held"]) == ([], 3, 1, 0)
    assert (result["makespan_s"], result["held_s"], result["longest_hold_s"]) == (3 * 3600, 3600, 3600)
    assert (result["extra_time_pct"], result["credited_s"]) == (pytest.approx(100 / 3), 63 * 60)
    with_swap = simulate(jobfit, log, "--resize-pending", "--swap", "100%", memory_gib=8)
    assert (with_swap["makespan_s"], with_swap["held"], with_swap["extra_time_pct"]) == (2 * 3600, 0, 0)


def test_a_node_listed_with_no_swap_has_none(jobfit):
    nodes = jobfit.file("nodes", "name,cpus,mem_gb,swap_iops\nn1,8,8,0\n")
    log = jobfit.file("log", HEADER + rows((100, 1), (5000, 1), (4000, 1), burst=True))
    words = (
        "simulate",
        "--policy",
        jobfit.file("own.yaml", OWN_RUNS),
        "--nodes",
        nodes,
        "--jobs",
        log,
        "--swap",
        "100%",
    )
    assert jobfit.json(*words, "--apply-policy", "--resize-pending")["held"] == 1
    assert "add --apply-policy" in jobfit(*words, status=2).err


def test_a_job_with_fewer_cpus_borrows_those_that_are_idle(jobfit):
    result = simulate(jobfit, rows(*[(100, 1)] * 4, (100, 8)))
    assert (result["job_node_hours"] < 2, result["shared_s"], result["makespan_s"]) == (True, 0, 9 * 3600)


def test_a_job_that_fits_no_node_is_listed(jobfit):
    result = simulate(jobfit, rows((100, 1)) + rows((100, 1), command="mesh", cpus=99, first=1))
    assert [job["job"] for job in result["unplaceable_jobs"]] == ["j1"]


def test_a_log_with_no_cpu_use_is_pointed_out(jobfit):
    log = jobfit.file("log", HEADER + rows((1000, 0), (1000, 1)))
    assert "no CPU use is recorded for 1 job" in jobfit("replay", "--policy", "lean", log).err
    assert jobfit("replay", log).err == ""
    assert "larger than the node" in jobfit("replay", "--node", "2:64GiB", log).err


def test_the_cache_shows_what_lean_would_give(jobfit):
    places = Places.of(Site(), jobfit.directory / "state")
    places.prepare()
    asked = Resources(8, 4000)
    run = made_up_run(1000, time.time() - 9, uid=os.getuid(), requested=asked, granted=asked, cpu_profile=((2.0, 60),))
    spool.write_batch(places.spool, [run])
    assert re.search("1717 MiB.*with `min_runs: 1`, needs 2 of 8 CPUs", jobfit("cache", "list").out)
