"""The `walltime` command, and plans from the collector to the submission."""

import os
import random
from dataclasses import replace

import pytest

from jobcache.learning.r_predict import Estimate, Knowledge
from jobcache.learning.walltime import planning
from jobcache.shared_fs import spool
from jobcore.records import Action, Ending, Reruns, Usage
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.plan.walltime.strategies import STRATEGIES
from support.deciding import decide, made_up_run

EXAMPLE = "20\n" * 33 + "40\n" * 13 + "80\n" * 4
PLANNING = "rules: [{name: sequences, walltime: planned}]"
CHECKPOINTS = Reruns(60, 60, 10)


def timed(seconds, at, reruns=Reruns(), ending=Ending.COMPLETED, **more):  # noqa: B008
    usage, asked = Usage(elapsed_s=seconds, demand_mib=100), Resources(walltime_s=86400)
    return made_up_run(100, at, ending, **{"usage": usage, "requested": asked, "reruns": reruns, **more})


def test_the_worked_example(jobfit):
    file = jobfit.file("runs", EXAMPLE)
    result = jobfit.json("walltime", "--samples", file, "--checkpoint", 7, "--restart", 7)
    assert (result["requests_s"], result["checkpoints"]) == ([20, 47, 47], [False, True, False])
    assert (result["expected_cost"], result["cost_at_maximum"]) == (pytest.approx(39.74), 80)
    assert "50.0% less than asking for 1m20s" in jobfit("walltime", "--samples", file, "--plot", "plan.svg").out
    assert "attempt" in (jobfit.directory / "plan.svg").read_text()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_covers_the_longest_run_and_none_beats_the_optimum(jobfit, strategy):
    memory = ("--memory", jobfit.file("memory", "0,100\n80,100\n"), "--checkpoint-per-gb", 0, "--periods", 3)
    result = jobfit.json(
        "walltime", "--samples", jobfit.file("runs", EXAMPLE), "--checkpoint", 7, "--strategy", strategy, *memory
    )
    assert (result["milestones_s"][-1] >= 80, result["expected_cost"] >= 39.739) == (True, True)


def test_the_second_memory_strategy_checkpoints_before_the_job_grows(jobfit):
    files = (
        "--samples",
        jobfit.file("runs", "3000\n" * 5 + "6000\n" * 5),
        "--memory",
        jobfit.file("memory", "0,100\n2900,50000\n6000,50000\n"),
    )
    names = ("all-checkpoint", "mem-all-ckpt", "mem-all-ckpt-v2")
    peak, first, second = (
        jobfit.json("walltime", *files, "--checkpoint-per-gb", 40, "--strategy", name) for name in names
    )
    assert peak["expected_cost"] >= first["expected_cost"] >= second["expected_cost"]
    jobfit.file("runs", "2000\n" * 8 + "6000\n" * 2)
    jobfit.file("memory", "0,50000\n2100,100\n2400,50000\n6000,50000\n")
    first, second = (
        jobfit.json("walltime", *files, "--checkpoint-per-gb", 40, "--strategy", name) for name in names[1:]
    )
    assert (2100 < second["milestones_s"][0] <= 2400, second["expected_cost"] < first["expected_cost"]) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffseconds\r\n20,5\r\n\r\n1.040,0\r\n",
        "run;makespan\n1;20,5\n2;1040\n",
        "# x\n20.5\n17m20s\n",
        "2.05e1\n00:17:20",
    ],
)
def test_samples_read_the_same_however_they_were_saved(jobfit, text):
    assert jobfit.json("walltime", "--samples", jobfit.file("runs", text))["requests_s"] == [20.5, 1040]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("0\n", "no run time"),
        ("5\n-3\n", 'runs:2: "-3" is negative'),
        ("5\n\nnan\n", 'runs:3: "nan" is not a number'),
    ],
)
def test_bad_samples_get_the_line_and_the_cause(jobfit, text, cause):
    assert cause in jobfit("walltime", "--samples", jobfit.file("runs", text), status=2).err


def test_a_large_problem_is_coarsened_and_says_so_or_is_refused(jobfit):
    seeded = random.Random(1)
    options = (
        "--samples",
        jobfit.file("runs", "".join(f"{seeded.expovariate(0.001)}\n" for _ in range(400))),
        "--checkpoint",
        60,
    )
    exact, coarse = jobfit.json("walltime", *options), jobfit.json("walltime", *options, "--points", 50)
    assert (exact["coarsened"], coarse["coarsened"]["points"] <= 50) == (None, True)
    assert (
        0
        <= coarse["expected_cost"] - exact["expected_cost"]
        <= coarse["coarsened"]["rounding_s"] * sum(exact["chances"])
    )
    assert "at most 2000 points" in jobfit("walltime", *options, "--points", 5000, status=2).err


def test_a_fit_finds_the_family_and_a_name_takes_parameters(jobfit):
    seeded = random.Random(1)
    file = jobfit.file("runs", "".join(f"{seeded.lognormvariate(7, 1):.1f}\n" for _ in range(500)))
    assert jobfit.json("walltime", "--samples", file, "--fit")["distribution"].startswith("lognormal:median=1")
    assert jobfit.json("walltime", "--distribution", "uniform:low=1h,high=2h")["requests_s"] == [7200]
    assert 'did you mean "weibull"' in jobfit("walltime", "--distribution", "weibul", status=2).err
    assert "no run times" in jobfit("walltime", "--distribution", "gamma:shape=0", status=2).err


def test_a_signatures_history_is_read_with_its_timelines(jobfit):
    runs = [timed(seconds, at, uid=os.getuid(), timeline=((0, 1000),)) for at, seconds in enumerate([100] * 6 + [900])]
    runs[-1] = replace(runs[-1], ending=Ending.WALLTIME)
    spool.write_batch(Places.of(Site(), jobfit.directory / "state").spool, runs)
    result = jobfit.json("walltime", "--signature", "abab", "--strategy", "mem-all-ckpt", "--checkpoint-per-gb", 10)
    assert (result["requests_s"][0], result["maximum_s"]) == (pytest.approx(110.49, abs=0.01), 1800)


def test_the_attempts_of_a_job_add_up_to_one_run():
    job = {"reruns": CHECKPOINTS, "decision_id": "d", "job_id": "7"}
    first = timed(660, 1, ending=Ending.WALLTIME, actions=(Action(600, "checkpoint", ""),), **job)
    assert planning.durations([first]) == [planning.Duration(660, True)]
    assert planning.durations([timed(260, 2, **job), first, timed(5, 3, ending=Ending.FAILED)]) == [
        planning.Duration(800)
    ]


def planned(line, reruns=Reruns(), policy=PLANNING, jobs=30, **more):  # noqa: B008
    runs = [timed(600 if at % 10 else 7000, at, reruns) for at in range(jobs)]
    knowledge = Knowledge("any", estimates=(Estimate("default", jobs, walltime=planning.plan(runs)),))
    return decide(line, policy, knowledge=knowledge, **more)


def test_a_plan_starts_short_and_ends_at_the_users_own_request():
    result = planned("bsub -r -W 24:00 ./a")
    attempts = result.decision.outcome.attempts
    assert (attempts[0], attempts[-1], result.edits["LSB_SUB_RLIMIT_RUN"]) == ((660, False), (86400, False), "660")
    assert planned("bsub -r -W 60 ./a").decision.outcome.attempts == ((660, False), (3600, False))
    assert planned("bsub -r -W 10 ./a").decision.outcome.attempts == ()


def test_on_slurm_a_job_may_declare_checkpoints():
    result = planned("sbatch -t 1-0", CHECKPOINTS, stdin="#!/bin/sh\n#JOBFIT rerun checkpoint=1m\n./a\n")
    assert (result.decision.outcome.attempts[0], result.edits["requeue"]) == ((720, True), "1")
    assert "jobfit-minutes=1440" in result.edits["admin_comment"]
    assert planned("sbatch --requeue -t 1-0 --wrap ./a").edits["time_limit"] == "11"


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("bsub -W 24:00 ./a", {}),
        ("bsub -r ./a", {}),
        ("bsub -r -W 24:00 ./a", {"policy": "default"}),
        ("bsub -r -W 24:00 ./a", {"jobs": 4}),
        ("bsub -r -W 24:00 ./a", {"reruns": CHECKPOINTS}),
        ("bsub -r -W 24:00 ./a", {"environment": {"JOBFIT_RERUN": "no"}}),
        ("bsub -r -W 24:00 ./a", {"environment": {"JOBFIT_RERUN": "checkpoint=soon"}}),
        ("bsub -r -W 24:00 ./a", {"environment": {"JOBFIT_OPT_OUT": "1"}}),
        ("sbatch --no-requeue -t 1-0 --wrap ./a", {"environment": {"JOBFIT_RERUN": "yes"}}),
    ],
)
def test_no_walltime_is_shortened_without_consent_and_evidence(line, more):
    decision = planned(line, **more).decision
    assert (decision.outcome.granted.walltime_s, decision.outcome.attempts) == (decision.requested.walltime_s, ())


def test_attempts_that_hardly_any_run_needs_are_summed_up_in_one_line(jobfit):
    options = ("walltime", "--distribution", "exponential", "--checkpoint", "10m", "--points", 200)
    chances, text = jobfit.json(*options)["chances"], jobfit(*options).out
    rare = sum(chance < 0.001 for chance in chances)
    assert (rare > 3, " 0.0%" in text, f"in {rare} more attempts" in text) == (True, False, True)
