"""Figures that must tell what happened: shares of all jobs, the scheduler's nodes, advice, and what is listed."""

import csv
import io
import os
import time
from dataclasses import replace

import pytest

from esub.slurm.attempts import parse_sacct
from esub.submitters import submitter_of
from jobcache.shared_fs import spool
from jobcore.records import Ending, Usage
from jobcore.resources import UNLIMITED, Resources
from jobcore.site.cluster import Cluster, KnownQueue
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.schedulers import registry
from support.deciding import decide, knowing, made_up_run

START, GIB = int(time.time()) - 5 * 86400, 1024
ME, NO_SITE = os.getuid(), Site()
TITLES = "JobID|User|JobName|State|Submit|Start|End|NCPUS|NTasks|ReqMem|MaxRSS"


@pytest.fixture
def store(jobfit):
    def add(*groups):
        places = Places.of(Site(), jobfit.directory / "state")
        spool.write_batch(places.spool, [record for group in groups for record in group])
        jobfit("report")

    return add


@pytest.fixture
def commands(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def write(**outputs):
        for name, script in outputs.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.fixture
def slurm(commands):
    def install(parameters="CR_CORE_MEMORY"):
        commands(
            sinfo="echo 'main node1 16 32000\nmain node2 16 32000\nmain fat 16 320000'",
            scontrol=f"[ $2 = config ] && echo 'SelectTypeParameters = {parameters}' || echo PartitionName=main",
            squeue="",
            sbatch="",
        )

    return install


def ran(
    number,
    line,
    demand_mib=100,
    ending=Ending.COMPLETED,
    *,
    learned_mib=None,
    stdin="",
    usage=None,
    site=NO_SITE,
    **more,
):
    """An hour's run of a job as the real decision leaves it, with that decision."""
    decision = decide(line, site=site, knowledge=learned_mib and knowing(learned_mib), stdin=stdin).decision
    record, at = replace(decision, id=str(number), uid=more.get("uid", ME)), START + 7200 * number
    fields = {
        **{"requested": record.requested, "granted": record.outcome.granted, "decision_id": record.id},
        **{"usage": replace(Usage(0, 3600, demand_mib=demand_mib), **usage or {}), "ended": at + 3600, "uid": ME},
        **{"signature": record.signature, "scheduler": record.scheduler, "job_id": str(number)},
    }
    return made_up_run(0, at, ending, **{**fields, **more}), record


def sacct_rows(numbers, state="COMPLETED", memory="32G", name="fit", user="ann"):
    rows = []
    for number in numbers:
        at = START + 7200 * number
        times = f"{state}|{at}|{at}|{at + 3600}"
        rows += [f"{number}|{user}|{name}|{times}|1||{memory}|", f"{number}.batch||batch|{times}|1|1||100M"]
    return "\n".join(rows) + "\n"


def test_every_view_of_a_replay_counts_the_jobs_that_did_not_end_well(jobfit):
    log = jobfit.file("jobs", f"{TITLES}\n{sacct_rows(range(1, 7))}{sacct_rows(range(7, 13), 'TIMEOUT', name='b')}")
    figures = jobfit.json("replay", log, "--node", "32:32GiB")
    assert (figures["jobs"], figures["requested_node_hours"], figures["lowered"]) == (6, 6, 3)
    assert (figures["all_jobs"], figures["all_requested_node_hours"]) == (12, 12)
    assert figures["all_node_hours"] == pytest.approx(6 + 6 / 32)
    text = " ".join(jobfit("replay", log, "--node", "32:32GiB", "--html", "page").out.split())
    assert "node-hours 12 6.19 (52%)" in text
    assert "jobs with less memory 6 (50.00%)" in text
    assert figures["bound_node_hours"] == pytest.approx(12 / 32)
    assert "48% saved" in (jobfit.directory / "page").read_text()
    assert (jobfit.directory / "page").stat().st_mode & 0o077 == 0


def test_a_job_that_jobfit_never_saw_counts_among_all_jobs(jobfit, store):
    unseen, _ = ran(2, "bsub ./b", requested=None, granted=None, signature=None, decision_id=None)
    store(ran(1, "bsub -R rusage[mem=16384] ./a", learned_mib=4096), [replace(unseen, untagged=Resources(8))])
    report = jobfit.json("report", "--node", "16:16GiB")
    assert (report["requested_node_hours"], report["node_hours"]) == (1.5, 0.75)
    assert jobfit.json("replay", "--node", "16:16GiB")["all_requested_node_hours"] == 1.5


def test_a_replay_after_enforcing_counts_the_users_own_requests(jobfit, store):
    store(*(ran(number, "sbatch --mem=32G --wrap ./a", learned_mib=200) for number in range(1, 4)))
    rows = sacct_rows(range(1, 4), memory="200M", user=submitter_of(ME).name)
    other = sacct_rows([1], memory="16G", user="somebody-else")
    figures = jobfit.json("replay", jobfit.file("jobs", f"{TITLES}\n{rows}{other}"), "--node", "32:32GiB")
    assert figures["all_requested_node_hours"] == 3.5
    assert any("had lowered 3 jobs already" in warning for warning in figures["warnings"])


def test_a_report_counts_each_job_in_the_schedulers_node_that_it_ran_on(jobfit, store, slurm):
    slurm()
    line = "sbatch --mem=16000 --wrap ./a"
    store(ran(1, line, learned_mib=4000), ran(2, line, learned_mib=4000, hosts=("fat.example.org",)))
    report = jobfit.json("report")
    assert (report["requested_node_hours"], report["node_hours"]) == (1 / 2 + 1 / 16, 1 / 8 + 1 / 16)
    assert (report["node"], report["on_default_node"]) == ({"cpus": 16, "memory_mib": 32000}, 0)
    assert jobfit.json("replay")["node"] == report["node"]
    assert jobfit.json("report", "--node", "16:16000MiB")["requested_node_hours"] == 2


def test_memory_that_slurm_does_not_set_aside_saves_no_node(jobfit, store, slurm):
    slurm("CR_CORE")
    store(ran(1, "sbatch --mem=16000 --wrap ./a", learned_mib=4000))
    assert [jobfit.json("report", *node)["saved_node_hours"] for node in ((), ("--node", "16:16GiB"))] == [0, 0]


def test_a_scheduler_that_does_not_answer_is_named_and_the_node_assumed(jobfit, store, slurm, commands):
    slurm()
    commands(sinfo="echo down >&2; exit 1")
    store(ran(1, "sbatch --mem=16000 --wrap ./a"))
    text = jobfit("report").out
    assert ("sinfo failed (down)" in text, "taken to have 64 CPUs" in text) == (True, True)


def finished(number, requirement, project="default"):
    at = START + 7200 * number
    return (
        f'"JOB_FINISH" "22" {at + 3600} {number} {ME} 0 1 {at} 0 0 {at} "u" "normal" "{requirement}" "" "" "node1"'
        f' "" "" "" "" "1.{number}" 0 1 "node1" 64 100.0 "" "./a" 1.0 1.0 100 {"0 " * 16}""'
        f' "{project}" 0 1 "" 0 -1 -1 "" ""\n'
    )


@pytest.mark.parametrize("whose", [(), ("--user", ME)])
def test_an_owners_bmod_is_neither_saving_nor_loss(jobfit, store, commands, monkeypatch, whose):
    commands(bjobs="", lsid="")
    commands(lshosts="printf 'HOST_NAME type model cpuf ncpus maxmem maxswp server\\nnode1 X X 1 16 16000M - Yes\\n'")
    monkeypatch.setenv("LSF_ENVDIR", str(jobfit.directory))
    jobfit.file("lsf.conf", "LSF_UNIT_FOR_LIMITS=MB\n")
    store(*(ran(number, "bsub -R rusage[mem=16000] ./a", learned_mib=4000) for number in (1, 2, 3)))
    assert "lsb.acct cannot be read" in jobfit("report", *whose).out
    (jobfit.directory / "logdir").mkdir()
    jobfit.file("logdir/lsb.acct", finished(1, "rusage[mem=4000]") + finished(2, "rusage[mem=8000]") + finished(3, ""))
    report = jobfit.json("report", *whose)
    assert (report["saved_node_hours"], report["node_hours"], report["warnings"]) == (0.75, 1.75, [])
    assert [(row["reason"], row["jobs"]) for row in report["not_lowered"]] == [("changed_by_owner", 2)]
    assert [account["project"] for account in report["accounts"]] == ["default"]


def test_a_queues_default_memory_is_the_request_of_a_job_that_names_none(jobfit, store):
    site = Site(clusters=(Cluster("lsf", (KnownQueue("q", requirement="rusage[mem=2000]"),)),))
    store(ran(1, "bsub -q q ./a", 300, learned_mib=200, site=site))
    report = jobfit.json("report")
    assert (report["lowered"], report["not_lowered"]) == (1, [])
    assert [(row["asked_mib"], row["granted_mib"]) for row in report["undersized_jobs"]] == [(2000, 200)]


def test_the_csv_has_the_account_that_the_scheduler_chose_and_what_was_asked(jobfit, store):
    variables = {"SLURM_JOB_ID": "1", "SLURM_JOB_ACCOUNT": "physics"}
    project = registry.issue("slurm", ME, os.getpid(), variables, None, Site()).project
    store(ran(1, "sbatch -c 2 --mem=8G --wrap ./a", learned_mib=1024, project=project))
    (row,) = csv.DictReader(io.StringIO(jobfit("report", "--csv", "-").out))
    figures = [float(row[column]) for column in ("gib_hours", "asked_gib_hours", "asked_cpu_hours")]
    assert (row["project"], figures) == ("physics", [1, 8, 2])


def test_harm_from_fewer_cpus_names_them(jobfit, store):
    store(ran(1, "bsub -n 8 -R rusage[mem=100] ./a", 50, Ending.WALLTIME, granted=Resources(1, 100)))
    (row,) = jobfit.json("report")["harmed_jobs"]
    assert (row["harm"], row["asked_cpus"], row["granted_cpus"]) == ("timed_out", 8, 1)
    for view in (jobfit("report").out, jobfit("report", "--html", "-").out):
        assert ("1 of 8" in view, "on fewer CPUs, 1 of the 8 that it asked for" in view) == (True, True)


def advice(jobfit):
    (row,) = jobfit.json("report", "--user", ME)["advice"]
    return row, jobfit("report", "--user", ME).out, jobfit("report", "--user", ME, "--html", "-").out


@pytest.mark.parametrize(
    "seen",
    [
        {"hosts": ("a", "b"), "demand_mib": 1100, "usage": {"host_demand_mib": 1000}},
        {"hosts": ("a",), "demand_mib": 1000, "ending": Ending.SCHEDULER_LIMIT},
    ],
    ids=["uneven nodes", "killed before its second node started"],
)
def test_a_job_on_several_nodes_is_advised_for_the_busiest(jobfit, store, seen):
    store(*(ran(number, "sbatch -N 2 --mem=1G --wrap ./a", expected_hosts=2, **seen) for number in range(3)))
    row, *views = advice(jobfit)
    assert 1250 <= int(row["options"].removeprefix("--mem=").rstrip("M")) < 2000
    assert all("1000 MiB on the busiest" in view and "on each of 2 nodes" in view for view in views)


def test_the_need_of_a_job_that_was_killed_for_memory_is_unknown_until_one_ends_well(jobfit, store):
    store(ran(1, "sbatch --mem=100 --wrap ./a", 99, Ending.SCHEDULER_LIMIT))
    row, *views = advice(jobfit)
    assert (row["demand_is_lower_bound"], row["needs_more"]) == (True, True)
    assert all("over 99" in view and "unknown, since it was killed for memory; try" in view for view in views)
    store(ran(2, "sbatch --mem=8G --wrap ./a", 400))
    row, *views = advice(jobfit)
    assert (row["demand_is_lower_bound"], row["demand_mib"], "unknown, since" in views[0]) == (False, 400, False)


def test_advice_is_never_below_what_a_failed_run_took(jobfit, store):
    line = "sbatch --mem=16G --wrap ./a"
    store(ran(1, line, 100), ran(2, line, 4000, Ending.WALLTIME))
    assert advice(jobfit)[0]["advised"]["mem_reserve_mib"] >= 5000


SNAKEMAKE = "--wrap 'python -m snakemake --snakefile S --target-jobs align: --allowed-rules align'"
NEXTFLOW = "#!/bin/bash\n# NEXTFLOW TASK: ALIGN (1)\n./a\n"


@pytest.mark.parametrize(
    ("line", "script", "options"),
    [
        (f"sbatch --mem=16G -t 600 {SNAKEMAKE}", "", "mem_mb=1400, runtime=120"),
        (f"sbatch -c 2 --mem-per-cpu=8G {SNAKEMAKE}", "", "mem_mb_per_cpu=700"),
        ("sbatch --mem=16G -t 600", NEXTFLOW, "memory = '1400 MB'; time = '120m'"),
        ("bsub -R rusage[mem=16000]", NEXTFLOW, "memory = '1400 MB'"),
        ("sbatch --mem=16G --wrap 'snakemake all'", "", "--mem=1400M"),
    ],
)
def test_a_workflows_jobs_are_advised_in_its_engines_terms(jobfit, store, line, script, options):
    store(*(ran(number, line, 1000, stdin=script) for number in range(3)))
    assert advice(jobfit)[0]["options"] == options


def test_an_admin_is_shown_what_every_user_has_taught(jobfit, store):
    store(ran(1, "bsub ./mine", uid=4242), ran(2, "bsub ./yours", uid=4343))
    listed = jobfit.json("cache list")["signatures"]
    assert [(each["user"], each["label"]) for each in listed] == [("4242", "mine"), ("4343", "yours")]
    assert "4343" in jobfit("cache", "list").out
    assert [each["label"] for each in jobfit.json("cache list", "--user", "4343")["signatures"]] == ["yours"]


def test_the_list_says_when_the_policy_in_force_uses_a_value(jobfit, store):
    store(ran(1, "bsub ./a"), ran(2, "bsub ./a"))
    assert "used after 3 good runs" in jobfit("cache", "list").out
    assert "used after" not in jobfit("cache", "list", "--policy", "lean").out


def test_an_idle_job_suggests_no_r_opt_and_a_mistyped_command_is_not_listed(jobfit, store):
    store(
        ran(1, "bsub ./idle", 400, usage={"hot_mib": 0.4}),
        ran(2, "bsub ./slove", 1, Ending.FAILED, usage={"elapsed_s": 0.1}),
    )
    text = jobfit("cache", "list").out
    assert ("idle" in text, "R_opt" in text, "slove" in text) == (True, False, False)


def test_the_year_that_backfill_gives_a_job_with_no_time_limit_is_no_limit():
    (attempt,) = parse_sacct("7|7|1000|COMPLETED|1|2|3|365-00:00:00|main|0:0|cpu=1|cpu=1,mem=1G,node=1|")
    assert attempt.held.walltime_s is UNLIMITED


def test_why_says_that_nothing_enforced_the_limit_of_a_job_with_no_scheduler(jobfit, store):
    store(ran(1, "bsub -M 100 ./a", 300, scheduler="local"))
    text = jobfit("why").out
    assert "limit of 100 MiB was not enforced" in text
    assert ("a scheduler would have killed it" in text, "Ceiling" in text) == (True, False)
