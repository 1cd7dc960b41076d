"""`replay --timelines --follow`, and that none of its grants knows the future."""

import csv
import json
import random

import pytest

from jobcore.errors import InputError
from jobfit.plan.replay.timelines import Span, Timelines

HEADER = "job,t_s,mem_mib,cpus_used\n"


def made_up_jobs(seed):
    """Overlapping jobs of two kinds, each a start and a sample for every minute. One kind falls from an early peak."""
    chance, jobs = random.Random(seed), {}
    for job in range(17):
        minutes, peak = chance.randrange(25, 40), chance.randrange(5000, 6000)
        early = [peak] * 8 + [chance.randrange(500, 600) for _ in range(minutes)]
        waves = [mib for _ in range(4) for mib in [chance.randrange(300, 6000)] * (minutes // 3)]
        jobs[job] = (600 * job, waves if job % 3 == 2 else early)
    return jobs


def replay(jobfit, jobs, follow, policy="lean"):
    directory = jobfit.directory
    rows = [
        f"{j},kind{'ab'[j % 3 == 2]},16000,{at},{at + 60 * len(mibs)},{max(mibs)}\n" for j, (at, mibs) in jobs.items()
    ]
    (directory / "jobs.csv").write_text("job,signature,request_mib,start,end,peak_mib\n" + "".join(rows))
    samples = [f"{job},{60 * minute},{mib},1\n" for job, (_, mibs) in jobs.items() for minute, mib in enumerate(mibs)]
    (directory / "use.csv").write_text(HEADER + "".join(samples))
    options = ["--timelines", directory / "use.csv", "--follow", follow, "--grants", directory / "grants.csv"]
    done = jobfit("--policy", policy, "replay", directory / "jobs.csv", "--resize-pending", "--json", *options)
    with open(directory / "grants.csv", encoding="utf-8-sig") as file:
        return done, [(int(row["job"]), int(row["t_s"]), int(row["mem_reserve_mib"])) for row in csv.DictReader(file)]


@pytest.mark.parametrize("follow", ["both", "down"])
def test_no_grant_depends_on_its_jobs_future_or_on_a_run_that_had_not_ended(jobfit, follow):
    """All that happens from some instant on is replaced: later samples, and so peaks, and the ends of jobs."""
    jobs, chance = made_up_jobs(1), random.Random(2)
    grants = replay(jobfit, jobs, follow)[1]
    changes = sorted(jobs[job][0] + at for job, at, _ in grants if at)
    assert len(changes) >= 8
    later_differ = 0
    for instant in changes[1 :: len(changes) // 4]:
        other = dict(jobs)
        for job, (start, mibs) in jobs.items():
            if start + 60 * len(mibs) > instant:  # a sample that is still open at the instant goes too
                future = [chance.choice([10, 15_000])] * chance.randrange(1, 30)
                other[job] = start, mibs[: max((instant - start) // 60, 0)] + future
        changed = replay(jobfit, other, follow)[1]
        before = [[grant for grant in each if jobs[grant[0]][0] + grant[1] <= instant] for each in (grants, changed)]
        assert before[0] == before[1]
        later_differ += grants != changed
    assert later_differ >= 3


def test_the_figures_count_what_was_held_over_time(jobfit):
    done, grants = replay(jobfit, {0: (0, [1000] * 30 + [3000] * 30)}, "both")
    result, gbh = json.loads(done.out), 2**20 / 1e9 / 3600
    assert grants == [(0, 0, 16000), (0, 315, 1378), (0, 1875, 3878)]
    assert result["reserved_gbh"] == pytest.approx((315 * 16000 + 1560 * 1378 + 1725 * 3878) * gbh)
    assert result["above_gbh"] == pytest.approx(75 * (3000 - 1378) * gbh, abs=1e-6)
    assert result["freed_gbh"] == pytest.approx(result["requested_gbh"] - result["reserved_gbh"])


def test_it_says_what_is_missing_for_a_job_to_be_followed(jobfit):
    done, grants = replay(jobfit, {0: (0, [1000] * 30)}, "both", "default")
    assert (grants, "follow_running: true" in done.err) == ([(0, 0, 16000)], True)
    jobs = jobfit.directory / "jobs.csv"
    assert "add --timelines" in jobfit("replay", jobs, "--follow", "down", status=2).err
    strangers = jobfit.file("strangers.csv", f"{HEADER}x,0,5,1\n")
    assert "no samples of 1 job" in jobfit("replay", jobs, "--timelines", strangers).err


def test_timelines_come_in_any_order_and_as_spreadsheets_save_them(jobfit):
    text = "\ufeffUse\r\n\r\nJob;t (min);Mem (GiB);CPUs used\r\n7;1;1,5;\r\n7,0;0;2;0,5\r\n7;x;2;1\r\n7;9;2;1\r\n"
    timelines = Timelines(jobfit.file("use.csv", text))
    assert timelines.of("7", 100) == [Span(0, 60, 2048, 0.5), Span(60, 100, 1536, None)]
    assert [row.line for row in timelines.bad_rows] == [6]
    timelines.close()


@pytest.mark.parametrize(
    ("text", "said"),
    [("job,t_s\n1,0\n", "need the columns"), ("job,t_s,mem\n1,0,5\n", "has no unit"), (HEADER, "No sample")],
)
def test_a_file_with_no_usable_sample_is_refused_with_the_cause(jobfit, text, said):
    with pytest.raises(InputError, match=said):
        Timelines(jobfit.file("use.csv", text))


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ("1,0,4000\n1,600,500\n", ""),
        ("1,0,3.9\n1,600,0.5\n", "give the memory column its unit"),
        ("1,0,4096000\n1,600,512000\n", "give the memory column its unit"),
        ("1,0,4000\n1,600000,500\n", "seconds since the job's start"),
        ("1,1790000000,4000\n", "seconds since the job's start"),
    ],
)
def test_samples_in_another_unit_get_a_warning(jobfit, rows, said):
    log = jobfit.file("jobs.csv", "job,signature,request_mib,elapsed_s,peak_mib\n1,a,16000,3600,4000\n")
    use = jobfit.file("use.csv", f"job,t_s,mem_mib\n{rows}")
    done = jobfit("--policy", "lean", "replay", log, "--timelines", use, "--follow", "both")
    assert said in done.err if said else "use.csv" not in done.err
