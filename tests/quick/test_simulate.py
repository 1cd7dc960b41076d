import csv
import gzip
import json
import shutil
from dataclasses import asdict

import pytest

from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.local.tuning.profiling import Mean, Point, Profile
from jobfit.plan.simulation import engine
from support.clusters import GB, JOBS_HEADER, NODES_HEADER, Job, as_csv, plain_schedule, random_jobs, random_nodes
from support.commands import Commands
from support.rig import ROOT

SCHEDULERS = ["best-fit", "fcfs", "sjf", "easy"]
ONE_NODE = "name,mem_gb,cpus,swap_iops\nn,8,8,1000\n"


@pytest.fixture
def jobfit(tmp_path, capsys, monkeypatch):
    """Compiling takes longer than these tests, so it is left to those of `procure` and to one here."""
    monkeypatch.setattr(engine, "compiled", lambda loop: loop)
    return Commands(tmp_path, capsys)


def files(jobfit, jobs, nodes):
    jobs = jobs if isinstance(jobs, str) else as_csv(JOBS_HEADER, jobs)
    nodes = nodes if isinstance(nodes, str) else as_csv(NODES_HEADER, nodes)
    return "--jobs", jobfit.file("jobs.csv", jobs), "--nodes", jobfit.file("nodes.csv", nodes)


def schedule(jobfit, jobs, nodes, *options):
    jobfit("simulate", *files(jobfit, jobs, nodes), "--csv", jobfit.directory / "out.csv", *options)
    rows = csv.DictReader((jobfit.directory / "out.csv").read_text().splitlines())
    return {row["job"]: (float(row["start"]), row["node"]) for row in rows if row["node"]}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("deep", [200, 2], ids=["shallow", "through the index"])
def test_each_scheduler_follows_its_rules(jobfit, monkeypatch, scheduler, deep):
    monkeypatch.setattr(engine, "_DEEP", deep)
    for seed in range(12):
        jobs, nodes = random_jobs(seed, 70), random_nodes(seed, 1 + seed % 5)
        assert schedule(jobfit, jobs, nodes, "--scheduler", scheduler) == plain_schedule(jobs, nodes, scheduler), seed


def test_the_compiled_backfill_follows_them_too(tmp_path, capsys):
    jobs, nodes = random_jobs(99, 90), random_nodes(99, 4)
    assert schedule(Commands(tmp_path, capsys), jobs, nodes, "--scheduler", "easy") == plain_schedule(
        jobs, nodes, "easy"
    )


def test_backfill_passes_the_first_job_only_where_it_does_not_delay_it(jobfit):
    sizes = {"running": (3, 100), "wide": (4, 10), "long": (1, 500), "short": (1, 90)}
    jobs = [Job(name, GB, cpus, 0, time, time, at) for at, (name, (cpus, time)) in enumerate(sizes.items())]
    starts = {
        scheduler: [
            start for start, _ in schedule(jobfit, jobs, [("n", 8 * GB, 4, 0)], "--scheduler", scheduler).values()
        ]
        for scheduler in ("fcfs", "easy", "best-fit")
    }
    assert starts == {"fcfs": [0, 100, 110, 110], "easy": [0, 100, 110, 3], "best-fit": [0, 502, 2, 100]}


def test_figures_by_hand_with_a_job_that_fits_nowhere(jobfit):
    jobs = [
        Job("a", 4 * GB, 2, 0, 3600, 9999, 0),
        Job("b", 8 * GB, 1, 0, 7200, 3600, 0),
        Job("=big", GB, 1, 1, 9, 9, 5),
    ]
    options = files(jobfit, jobs, "name,memory,cores,price per hour\nn,8 GB,4,$1.500\n")
    result = jobfit.json("simulate", *options, "--csv", jobfit.directory / "out.csv")
    assert (result["mean_wait_s"], result["completed"], result["unplaceable"]) == (1800, 2, 1)
    assert (result["mean_stretch"], result["makespan_s"], result["cost"]) == (1.5, 7200, 3)
    assert result["utilisation"] == {"cpus": 0.375, "memory": 0.75, "gpus": None}
    assert (jobfit.directory / "out.csv").read_text().splitlines()[-1] == "'=big,5,,,"
    assert "=big: 1 CPU, 1 GiB, 1 GPU\n" in jobfit("simulate", *options).out


def test_with_no_job_placed_there_is_no_wait(jobfit):
    options = files(jobfit, [Job("a", 9 * GB, 1, 0, 5, 5, 0)], ONE_NODE)
    result = jobfit.json("simulate", *options, "--plot", jobfit.directory / "plot.png")
    assert (result["mean_wait_s"], result["completed"], result["unplaceable"]) == (None, 0, 1)


def test_run_times_follow_the_speed_and_arrivals_the_load(jobfit):
    options = files(jobfit, [Job(n, GB, 1, 0, 900, 600, 100 * n) for n in range(2)], "mem_gb,cpus,speed\n8,1,300\n")
    result = jobfit.json("simulate", *options, "--logged-speed", 100, "--load", 2)
    assert (result["makespan_s"], result["max_wait_s"]) == (400, 150)


def what_if(jobfit, columns, cells, *options, nodes=ONE_NODE):
    jobs = f"submit,elapsed_s,cpus,mem_gb,{columns}\n" + f"0,1000,1,8,{cells}\n" * 8
    result = jobfit.json("simulate", *files(jobfit, jobs, nodes), "--what-if", *options)
    return [each["makespan_s"] for each in result["what_if"].values()], result


def test_what_if_takes_measured_values_and_scales_their_delay_to_the_device(jobfit):
    given = "r_predict_gib,r_opt_gib,slowdown,swap_iops", "4,1,20%,1000"
    times, result = what_if(jobfit, *given, "--plot", jobfit.directory / "plot.svg")
    assert times == [8000, 4000, 1200]
    assert "8 jobs have an R_opt, and a slowdown at it, from real runs" in result["measured"]
    assert "at R_opt" in (jobfit.directory / "plot.svg").read_text()
    by_device = [what_if(jobfit, *given, nodes=ONE_NODE.replace("1000", iops))[0][2] for iops in ("500", "10", "0")]
    assert by_device == [1400, 4000, 4000]


def test_a_slowdown_may_have_its_percent_sign_in_the_title(jobfit):
    assert what_if(jobfit, "r_predict_gib,r_opt_gib,slowdown %,swap_iops", "4,1,20,1000")[0] == [8000, 4000, 1200]


def test_what_if_models_swap_from_the_hot_set_within_the_budget(jobfit):
    times, result = what_if(jobfit, "demand_mib,hot_mib", "3000,1000", nodes=ONE_NODE.replace("1000", "4000"))
    assert times == pytest.approx([8000, 4000, 2 * (1000 + 6 * 1700 / 200)])
    assert any("swap model" in note for note in result["assumed"])
    assert what_if(jobfit, "demand_mib,hot_mib", "3000,1000")[0][2] == 4000
    assert what_if(jobfit, "demand_mib,hot_mib", "3000,3000", "--slowdown", "100%")[0][2] == 4000


def test_what_if_follows_a_profile(jobfit):
    curve = [(None, 0), (75, 0.01), (50, 0.05), (25, 0.5)]
    points = tuple(Point(mib, 3, Mean(1), Mean(slowdown), 0, True, ()) for mib, slowdown in curve)
    profile = jobfit.file("profile.json", json.dumps({"profiles": [asdict(Profile("default", "h", 100, points))]}))
    assert what_if(jobfit, "demand_mib", "3000", "--profile", profile)[0] == [8000, 4000, 2100]


def test_what_if_assumes_nothing_unasked(jobfit):
    options = files(jobfit, [Job(n, 8 * GB, 1, 0, 1000, 1000, 0) for n in range(4)], ONE_NODE)
    assert "--assume-demand" in jobfit("simulate", *options, "--what-if").err
    result = jobfit.json("simulate", *options, "--reservation", "predicted", "--assume-demand", "40%")
    assert (result["makespan_s"], result["assumed"][0]) == (2000, "4 jobs use 40% of their request")


def test_a_log_and_the_store_that_imported_it_agree(jobfit):
    rows = [f"{n},solve,1700000000,{1700000000 + 600 * n},{1700000600 + 600 * n},8192,{900 + n}" for n in range(8)]
    log = "job,name,submit,start,end,request_mib,peak_mib\n" + "\n".join(rows)
    options = (*files(jobfit, log, ONE_NODE), "--what-if")
    jobfit("import", options[1])
    for result in (jobfit.json("simulate", *options), jobfit.json("simulate", *options[2:])):
        assert [each["makespan_s"] for each in result["what_if"].values()] == [4800, 1200, 1200]
    assert "widen" in jobfit("simulate", *options[2:], "--since", "1d", status=2).err


SPREADSHEET_JOBS = """﻿Jobs of March;;;;;;

job name;REQMEM;Req CPUs;Req GPUs;Req Duration;Actual Duration;Submit
a;12 GB;2;0;1:00:00;1.800,0;2024-03-01 10:00:00
;;;;;;
"b";8.000.000;2;;1h;600;2024-03-01T10:00:10
"""


def test_files_from_a_spreadsheet_read_like_clean_ones(jobfit):
    clean = [Job("a", 12 * GB, 2, 0, 3600, 1800, 0), Job("b", 8 * GB, 2, 0, 3600, 600, 10)]
    expected = jobfit.json("simulate", *files(jobfit, clean, [("n", 16 * GB, 4, 0)]))
    options = files(jobfit, SPREADSHEET_JOBS, "Our cluster\r\nNode\tMemory\tCores\r\nn\t16 GB\t4 cores\r\n")
    options[1].write_bytes(gzip.compress(options[1].read_bytes()))
    assert {**jobfit.json("simulate", *options), "measured": 0} == {**expected, "measured": 0}
    assert expected["mean_wait_s"] == 895


def test_a_row_of_totals_is_neither_a_job_nor_a_node(jobfit):
    jobs, nodes = "name,submit,elapsed_s,cpus,mem_gb\na,0,5,1,1\nb,0,7,1,1\n", "name,mem_gb,cpus\nn,8,2\nTotal:,8,2"
    results = [jobfit.json("simulate", *files(jobfit, f"{jobs}Total,0,{s},2,2", nodes)) for s in (12, 9)]
    assert [(result["jobs"], result["nodes"]) for result in results] == [(2, 1), (3, 1)]


@pytest.mark.parametrize(
    ("jobs", "nodes", "message"),
    [
        (f"{JOBS_HEADER}\na,1,1,0,5,5,0\nb,1,two,0,5,5,0", ONE_NODE, 'jobs.csv:3: ReqCPUs: "two" is not a number'),
        (f"{JOBS_HEADER}\na,1,1,0,5,-5,0", ONE_NODE, 'jobs.csv:2: ActualDuration: "-5" is negative'),
        (f"{JOBS_HEADER}\na,1,1,0,5,5,", ONE_NODE, "jobs.csv:2: Submit is empty"),
        (f"{JOBS_HEADER}\na,1,1,0,5", ONE_NODE, "jobs.csv:2: 5 cells"),
        (JOBS_HEADER, ONE_NODE, "no job to simulate"),
        ("submit,runtime,cpus,memory\n0,5,1,512", ONE_NODE, '"512" has no unit'),
        ("JobName,ReqMem,ReqCPUs\na,1,1", ONE_NODE, "no column is named Submit or ActualDuration"),
        (JOBS_HEADER, f"{NODES_HEADER}\nn,256,8,0", 'nodes.csv:2: TotalMemory: "256" is taken as kB'),
        (JOBS_HEADER, "name,mem_gb,cpus\nn,8,0", "nodes.csv:2: cpus is empty or 0"),
        (JOBS_HEADER, "name,mem_gb,cpus,count\nn,8,1,999999999", "over 100,000 nodes"),
        (JOBS_HEADER, "name,mem_gb,cpus,count\nn[1-4],8,1,3", "names 4 hosts, but counts 3"),
        (
            JOBS_HEADER,
            "mem_gb,cpus,price_per_hour\n8,1,$1\n8,1,2 USD\n8,1,€1",
            "nodes.csv:4: the prices are in EUR and USD",
        ),
        (JOBS_HEADER, NODES_HEADER, "lists no node"),
    ],
)
def test_bad_input_names_its_cause(jobfit, jobs, nodes, message):
    assert message in jobfit("simulate", *files(jobfit, jobs, nodes), status=2).err


def test_bad_rows_are_skipped_only_on_request(jobfit):
    printed = jobfit(
        "simulate",
        "--json",
        "--skip-bad-rows",
        *files(jobfit, f"{JOBS_HEADER}\na,x,1,0,5,5,0\nb,1,1,0,5,5,0", ONE_NODE),
    )
    assert (json.loads(printed.out)["completed"], "jobs.csv:2: ReqMem" in printed.err) == (1, True)


def test_what_could_be_a_slip_is_said(jobfit):
    jobs = "Submit,Elapsed (h),ReqMem,ReqCPUs,ReqDuration,Cards\n0,1:30,64000,1,,1\n0,2,64000,1,120,1"
    options = files(jobfit, jobs, "name,mem_gb,cpus\nnode[01-16],8,1")
    printed = jobfit("simulate", *options)
    assert "jobs.csv: not used: Cards" in printed.err
    for text in ("2 jobs on 16 nodes", "1h30m", "a bare ReqMem is in kB", "1 job ran past the walltime"):
        assert text in printed.out
    assert jobfit("simulate", *options, "--csv", "-").out.splitlines()[1] == "line 2,0,0,5400,node01"


def test_the_schedule_never_replaces_an_input(jobfit):
    options = files(jobfit, [Job("a", GB, 1, 0, 5, 5, 0)], ONE_NODE)
    before = options[1].read_text()
    assert "would be lost" in jobfit("simulate", *options, "--csv", options[1], status=2).err
    assert options[1].read_text() == before


def test_what_if_takes_r_opt_from_the_store(jobfit):
    places = Places.of(Site(), jobfit.directory / "state")
    places.prepare()
    shutil.copytree(ROOT / "tests/samples/1/spool", places.spool)
    result = jobfit.json("simulate", "--nodes", jobfit.file("nodes.csv", ONE_NODE), "--what-if")["what_if"]
    reserved_mib = [1024 * 3600 * result[name]["reserved_gib_hours"] / 1.5 for name in ("asked", "optimal")]
    assert reserved_mib == pytest.approx([4000, 60])


def test_utilisation_leaves_out_the_drain_however_long_the_last_job_runs(jobfit):
    for last_s in (100, 10**6):
        jobs = [Job(n, GB, 4, 0, 100, 100, 100 * n) for n in range(10)] + [Job("last", GB, 1, 0, last_s, last_s, 1000)]
        result = jobfit.json("simulate", *files(jobfit, jobs, ONE_NODE))
        assert (result["utilisation"]["cpus"], result["utilisation_span_s"]) == (0.5, 1000)
        assert result["job_node_hours"] == pytest.approx((500 + last_s / 8) / 3600)


def test_a_batch_drains_from_the_first_end_that_no_start_follows(jobfit):
    jobs = [Job(n, GB, 4, 0, seconds, seconds, 0) for n, seconds in enumerate([100, 100, 100, 9000])]
    result = jobfit.json("simulate", *files(jobfit, jobs, ONE_NODE))
    assert (result["utilisation"]["cpus"], result["utilisation_span_s"], result["makespan_s"]) == (1, 200, 9100)


@pytest.mark.parametrize(
    ("title", "cell", "shown"),
    [
        ("price_per_hour", "1.5", "£3.00"),
        ("price per hour", "€1.5", "3.00 EUR"),
        ("cost/hour (USD)", "900", "1,800 USD"),
    ],
)
def test_a_cost_has_the_currency_of_the_file_or_else_of_the_site(jobfit, title, cell, shown):
    nodes = f"mem_gb,cpus,{title.replace('/', ' per ')}\n8,8,{cell}\n"
    options = files(jobfit, [Job("a", GB, 1, 0, 7200, 7200, 0)], nodes)
    assert shown in jobfit("--site", jobfit.file("site.yaml", "currency: £"), "simulate", *options).out


def test_a_row_of_totals_needs_no_submission(jobfit):
    jobs = "name,submit,elapsed_s,cpus,mem_gb\na,2025-03-01 08:00:00,60,1,1\nTotal,,60,1,1\n"
    assert jobfit.json("simulate", *files(jobfit, jobs, ONE_NODE))["jobs"] == 1


def test_the_schedule_gives_dates_where_the_trace_has_them(jobfit):
    options = files(jobfit, "submit,elapsed_s,cpus,mem_gb\n2025-03-01 08:00:00,60,1,1\n", ONE_NODE)
    row = jobfit("simulate", *options, "--csv", "-").out.splitlines()[1]
    assert row.endswith(",n,2025-03-01 08:00:00,2025-03-01 08:00:00,2025-03-01 08:01:00")


def test_sacct_needs_no_peaks_and_its_steps_are_no_jobs(jobfit):
    times = "2025-03-01T08:00:00|2025-03-01T08:00:00|2025-03-01T09:00:00"
    rows = [("1", "cpu=4,mem=4G"), ("1.batch", ""), ("1.0", ""), ("2", "cpu=4,mem=4G,gres/gpu=1"), ("3", "gres/gpu=1")]
    log = "JobID|State|Submit|Start|End|ReqCPUS|ReqTRES\n" + "".join(f"{n}|COMPLETED|{times}|4|{r}\n" for n, r in rows)
    result = jobfit.json("simulate", *files(jobfit, log, "mem_gb,cpus,gpus\n64,16,1\n"))
    assert (result["completed"], result["max_wait_s"], result["reserved_gib_hours"]) == (3, 3600, 8)
    assert result["measured"] == ["submissions, requests, run times, from the log"]
