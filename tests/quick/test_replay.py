"""`import` and `replay`, as an admin runs them."""

import getpass
import os
import time
from dataclasses import replace

import pytest

from jobcache.shared_fs import spool
from jobcore.records import DecisionRecord, Ending, Outcome
from jobcore.resources import Resources
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobfit.plan.replay.score import is_in_band, waste_gbh
from support.deciding import made_up_run

GB, NOW = 1e9 / 2**20, int(time.time()) - 86400
HEADER = "job,user,name,submit,start,end,status,request_mib,peak_mib\n"


def log(peaks, *, burst=False, name="solve", user="ann", asked=4000):
    """One job after another, an hour each."""
    starts = (NOW + 3600 * at for at in range(len(peaks)))
    rows = (
        f"{name}{at},{user},{name},{NOW if burst else at},{at},{at + 3600},done,{asked},{peak}\n"
        for at, peak in zip(starts, peaks)
    )
    return "".join(rows)


def test_a_failed_attempt_is_charged_whole_and_tried_at_double():
    assert waste_gbh(10 * GB, 4 * GB, 1800) == pytest.approx(3)
    assert waste_gbh(1 * GB, 3 * GB, 3600) == pytest.approx(1 + 2 + 1)


def test_the_band_is_that_of_the_thesis():
    assert [is_in_band(1024 * predicted, 1024 * 10) for predicted in (9.9, 10, 14.1, 14.2)] == [
        False,
        True,
        True,
        False,
    ]
    assert [is_in_band(1024 * predicted, 100) for predicted in (3.9, 4)] == [True, False]


def test_a_job_learns_only_from_runs_that_had_finished(jobfit):
    file = jobfit.file("log", HEADER + log([100] * 10, burst=True))
    submitted, resized = jobfit.json("replay", file), jobfit.json("replay", "--resize-pending", file)
    assert submitted["waste_gbh"] == submitted["requested_waste_gbh"] == pytest.approx(10 * 3900 / GB)
    assert (resized["jobs"], resized["lowered"], resized["undersized_pct"], resized["in_band_pct"]) == (10, 7, 0, 100)
    assert resized["waste_gbh"] == pytest.approx(resized["requested_waste_gbh"] - resized["freed_gbh"])
    assert not (jobfit.directory / "state").exists()


def test_the_order_of_the_rows_does_not_matter(jobfit):
    rows = log([100, 120, 90, 300, 100, 110]).splitlines(keepends=True)
    results = [jobfit.json("replay", jobfit.file("log", HEADER + "".join(order))) for order in (rows, rows[::-1])]
    assert results[0] == results[1]


def test_harm_is_shown_by_user_and_signature(jobfit):
    text = HEADER + log([100] * 4 + [900, 100]) + log([5000] * 4, name="big", user="bo") + "1,bo,x,1,1,2,done,1,oops\n"
    result = jobfit.json("replay", jobfit.file("log", text))
    assert [result[key] for key in ("jobs", "undersized", "newly_undersized", "killed", "bad_rows")] == [10, 5, 1, 0, 1]
    assert {user["user"]: user["newly_undersized"] for user in result["by_user"]} == {"ann": 1, "bo": 0}
    assert {kind["name"]: kind["verdict"] for kind in result["by_signature"]}["big"] == "high-risk"
    printed = jobfit("replay", "log")
    assert ("log:12: peak_mib" in printed.err, "high-risk" in printed.out) == (True, True)


def test_an_undersized_job_dies_only_where_the_policy_ties_its_limit_and_then_suspends_its_signature(jobfit):
    site = jobfit.file("site.yaml", "slurm: {constrain_ram: true}")
    jobs = jobfit.file("log", HEADER + log([100] * 4 + [900, 100, 100]))
    result = jobfit.json("replay", "--site", site, jobs)
    assert (result["killed"], result["lowered"]) == (0, 4)
    tied = jobfit.file("tied.yaml", "rules: [{reservation: predicted, memory_limit: reservation}]")
    result = jobfit.json("replay", "--site", site, "--policy", tied, jobs)
    assert (result["killed"], result["lowered"]) == (1, 2)


def test_two_policies_stand_side_by_side(jobfit):
    other = jobfit.file(
        "other.yaml", "rules: [{match: {user: ann}, reservation: 1000MiB}, {match: {name: b*}, max: {memory: 1GiB}}]"
    )
    file = jobfit.file("log", HEADER + log([100] * 5) + log([100], name="big", user="bo"))
    result = jobfit.json("replay", "--compare", other, file)
    assert (result["lowered"], result["compared"]["lowered"], result["compared"]["rejected"]) == (2, 5, 1)
    assert jobfit.json("replay", "--policy", "observe", file)["waste_gbh"] == result["waste_gbh"]
    assert "waste, other" in jobfit("replay", "--compare", other, file).out


def test_a_request_is_assumed_only_where_the_log_has_none(jobfit):
    bare = jobfit.file("bare", HEADER + log([100], asked=""))
    assert "16 GB" in jobfit("replay", bare).err
    assert jobfit.json("replay", "--request", "1GiB", bare)["requested_waste_gbh"] == pytest.approx(924 / GB, abs=1e-5)
    mixed = jobfit.json("replay", bare, jobfit.file("log", HEADER + log([100])))
    assert (mixed["jobs"], mixed["left_out"]) == (1, {"made no request": 1})


def test_importing_again_adds_only_what_is_new_and_the_store_replays_as_the_file(jobfit):
    peaks = [100, 130, 110, 120, 400, 100]
    assert jobfit.json("import", jobfit.file("log", HEADER + log(peaks[:4])))["new"] == 4
    assert jobfit.json("import", jobfit.file("log", HEADER + log(peaks)))["new"] == 2
    assert "6 jobs in the format csv, 0 of them new" in jobfit("import", "log").out
    stored, direct = jobfit.json("replay"), jobfit.json("replay", "log")
    assert (stored["by_user"], stored["jobs"]) == (direct["by_user"], 6)


def sacct(name, directory):
    times = "|".join(time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(NOW + at)) for at in (0, 600))
    rows = (
        f"{n}|{getpass.getuser()}|{name}|{directory}|COMPLETED|{times}|4000M|\n{n}.batch||||COMPLETED|{times}||100M\n"
        for n in range(3)
    )
    return "JobID|User|JobName|WorkDir|State|Start|End|ReqMem|MaxRSS\n" + "".join(rows)


def test_imported_runs_size_the_next_job_until_it_has_its_own(jobfit):
    def explain():
        return jobfit.json("explain", "--", "sbatch", "--mem=4000", "run7.sh")

    def add(*runs):
        mine = (replace(run, uid=os.getuid(), signature=first["signature"]) for run in runs)
        spool.write_batch(Places.of(Site(), jobfit.directory / "state").spool, mine)

    jobfit.file("run7.sh", "#!/bin/sh\n./solve\n")
    jobfit("import", jobfit.file("log", sacct("run3.sh", jobfit.directory)))
    first = explain()
    assert (115 < first["granted"]["mem_reserve_mib"] < 200, "3 imported runs" in first["changes"][0]["reason"]) == (
        True,
        True,
    )
    assert "imported" in jobfit("cache", "list").out
    add(made_up_run(900, NOW))
    assert explain()["granted"]["mem_reserve_mib"] == 4000
    add(made_up_run(900, NOW + 1), made_up_run(900, NOW + 2))
    assert 900 < explain()["granted"]["mem_reserve_mib"] < 1500


def test_an_imported_command_and_a_traced_process_are_known_at_submission(jobfit):
    jobfit.file("run.sh", "#!/bin/sh\n./solve\n")
    commands = "".join(f"./run.sh s{n}.dat,{jobfit.directory},{NOW + n},60,100\n" for n in range(3))
    trace = "".join(f"{n},A:B,COMPLETED,{NOW}000,60000,{100 << 20}\n" for n in range(3))
    jobfit(
        "import",
        jobfit.file("a", f"command,cwd,end,elapsed,peak_mib\n{commands}"),
        jobfit.file("b", f"task_id,process,status,submit,realtime,peak_rss\n{trace}"),
    )
    for words, known in (
        (["./run.sh", "s9.dat"], True),
        (["-J", "nf-A_B_(s9)", "bash .command.run"], True),
        (["./other"], False),
    ):
        assert (
            jobfit.json("explain", "--", "bsub", "-M", "4000", *words)["granted"]["mem_reserve_mib"] is not None
        ) == known


def test_no_job_name_is_stored_and_a_measured_job_is_not_counted_twice(jobfit):
    places = Places.of(Site(), jobfit.directory / "state")
    spool.write_batch(places.spool, [made_up_run(100, NOW + 590, uid=os.getuid(), job_id="1")])
    jobfit("cache", "list")
    assert jobfit.json("import", jobfit.file("log", sacct("patient-smith", "/w")))["new"] == 2
    assert not any(b"smith" in path.read_bytes() for path in places.state.rglob("*") if path.is_file())


def test_shadow_mode_and_the_control_group_feed_the_same_figures(jobfit):
    asked, lowered = Resources(reservation_mib=4000), Outcome(Resources(reservation_mib=200))
    records = []
    for at, (mode, control) in enumerate([("shadow", False), ("enforce", True), ("enforce", False)]):
        run = made_up_run(300, at, decision_id=str(at), granted_mib=200 if at == 2 else 4000)
        outcome, shadow = (lowered, None) if at == 2 else (Outcome(asked), lowered)
        records += [
            run,
            DecisionRecord(str(at), at, 1000, "lsf", "ab" * 8, "a", mode, "", asked, outcome, shadow, control=control),
        ]
    spool.write_batch(Places.of(Site(), jobfit.directory / "state").spool, [*records, made_up_run(1, 9, Ending.FAILED)])
    result = jobfit.json("replay")
    assert {group: score["undersized"] for group, score in result["recorded"].items()} == {
        "shadow": 1,
        "control": 0,
        "enforced": 1,
    }
    assert (result["jobs"], result["left_out"]) == (3, {"did not end well": 1})
    assert "as recorded" in jobfit("replay").out
