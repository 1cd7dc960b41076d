"""sacct's output as a real Slurm prints it, and as people save it."""

import csv
import io
import json
import time

import pytest

from jobcore.errors import InputError
from jobcore.records import Ending
from jobcore.site.cluster import DefaultMemory, SlurmConfig
from jobcore.site.model import Site, SlurmSite
from jobfit.logs.formats import sacct, sacct_rows
from jobfit.logs.log import Log
from support.rig import ROOT

CAPTURES = ROOT / "tests/cases/slurm-captures"
PEAKS_KIB = {  # job 4: its script and the two steps that ran together, one of them with two tasks
    **{"1": 124736, "2": 51996, "3": 51992, "4": 8892 + 102944 + 123812, "6": 159856, "7": 51008},
    **{"5_1": 82612, "5_2": 82612, "8": 3396, "10": 41384},
}
COLUMNS = "JobID|User|JobName|State|Start|End|Elapsed|NCPUS|NTasks|ReqMem|MaxRSS"


@pytest.fixture
def read(tmp_path):
    def jobs(text, site=None, **options):
        (tmp_path / "log").write_text(text)
        jobs.log = Log(tmp_path / "log", site or Site(), **options)
        return {job.job_id: job for job in jobs.log}

    return jobs


def row(job, minutes=(0, 60), peak="", tasks=1, memory="32G", name="fit"):
    start, end = (f"2025-03-01T{8 + each // 60:02}:{each % 60:02}:00" for each in minutes)
    own = "." not in job
    cells = (job, "ann" * own, name, "COMPLETED", start, end, f"{minutes[1] - minutes[0]}:00", 4)
    return "|".join(map(str, (*cells, "" if own else tasks, memory * own, peak)))


def log(*rows):
    return "\n".join([COLUMNS, *rows]) + "\n"


def without(text, *titles):
    rows = [line.split("|") for line in text.splitlines()]
    return "".join("|".join(cell for cell, title in zip(row, rows[0]) if title not in titles) + "\n" for row in rows)


@pytest.mark.parametrize("form", ["parsable", "noconvert", "fixed", "json"])
def test_each_form_of_a_real_slurm_gives_the_same_jobs(read, form):
    jobs = read((CAPTURES / f"{form}.txt").read_text())
    assert {name: job.peak_mib * 1024 for name, job in jobs.items()} == pytest.approx(PEAKS_KIB, abs=8)
    assert (read.log.format, read.log.bad) == ("sacct", 0)
    assert (jobs["7"].ending, jobs["8"].ending, jobs["4"].elapsed_s) == (Ending.SCHEDULER_LIMIT, Ending.FAILED, 36)
    assert [name for name, job in jobs.items() if job.request.interactive] == ["10"]
    assert (jobs["1"].request.work.name, jobs["5_2"].request.resources.memory_mib) == ("a|b", 1000)


@pytest.mark.parametrize("form", ["parsable", "noconvert", "json"])
def test_a_scripts_own_exclusive_and_mem_0_are_found(read, form):
    jobs = read((CAPTURES / f"{form}.txt").read_text(), nodes=[(16, 32000)])
    kept = {name: job.request.keeps_request for name, job in jobs.items() if job.request.keeps_request}
    assert kept == {"2": sacct_rows.WHOLE_NODES, "3": sacct_rows.WHOLE_MEMORY}
    assert (jobs["2"].request.resources.cpus, jobs["2"].request.resources.memory_mib) == (16, 6400)
    assert (jobs["1"].request.work.text, jobs["4"].arguments) == ("workload hold 120 3000 | cat\necho done", "big")
    assert jobs["4"].cpu_profile[0][0] == pytest.approx(7.547 / 36, rel=0.001)


def test_json_is_read_however_it_is_laid_out_and_from_older_releases(read):
    document = json.loads((CAPTURES / "json.txt").read_text())
    clean = read(json.dumps(document))
    assert read(json.dumps(document, indent=2)) == read(json.dumps(document["jobs"])) == clean
    assert read(json.dumps({**document, "warnings": ["x " * (1 << 20)]})) == clean
    for job in document["jobs"]:
        job["state"]["current"] = job["state"]["current"][0]
        for step in job["steps"]:
            step["step"]["id"] = {"job_id": job["job_id"], "step_id": step["step"]["id"].partition(".")[2]}
            step["time"]["start"], step["state"] = step["time"]["start"]["number"], step["state"][0]
    assert read(json.dumps(document)) == clean
    document["jobs"][0]["steps"] = [7]
    assert (len(read(json.dumps(document))), read.log.bad) == (len(clean) - 1, 1)
    with pytest.raises(InputError, match="json is damaged or cut short"):
        read(json.dumps(document)[:-500])


@pytest.mark.parametrize(
    ("steps", "peak_mib"),
    [
        ([((0, 30), "4G"), ((30, 60), "6G")], 6144),
        ([((0, 31), "4G"), ((30, 60), "6G")], 10240),
        ([((0, 60), "1G"), ((0, 20), "4G"), ((30, 50), "6G"), ((40, 45), "2G")], 9216),
        ([((5, 5), "4G"), ((5, 5), "4G"), ((5, 6), "3G")], 4096),
        ([((0, 60), "20G"), ((0, 60), "20G")], 32768 - 100),
    ],
    ids=["in turn", "overlapping", "nested", "of no length", "never above what held them"],
)
def test_only_steps_that_ran_together_are_added(read, steps, peak_mib):
    rows = (row(f"1.{n}", minutes, peak) for n, (minutes, peak) in enumerate(steps))
    assert read(log(row("1"), row("1.batch", peak="100M"), *rows))["1"].peak_mib == peak_mib + 100


@pytest.mark.parametrize(("minutes", "peak_mib"), [((40, 40), 2048), ((30, 30), 1024), ((60, 1, 1), 2048)])
def test_steps_with_no_times_are_added_where_they_must_have_overlapped(read, minutes, peak_mib):
    rows = (row(f"1.{n}", (0, each), "1G") for n, each in enumerate(minutes))
    assert read(without(log(row("1"), row("1.batch"), *rows), "Start", "End"))["1"].peak_mib == peak_mib


@pytest.mark.parametrize(
    ("title", "cell", "hosts", "peak_mib"),
    [
        ("TRESUsageInTot", "cpu=01:00:00,mem=12G,vmem=99G", 1, 12288),
        ("TRESUsageInTot", f"vmem=1,mem={12 << 30}", 1, 12288),
        ("AveRSS", "768M", 1, 12288),
        ("TRESUsageInTot", "mem=12G", 2, 2 * (8192 + 7 * 4096 / 15)),  # the largest shares its node with seven more
    ],
)
def test_a_total_takes_the_place_of_the_largest_task_times_all(read, title, cell, hosts, peak_mib):
    text = f"{COLUMNS}|NNodes|{title}\n{row('1')}|{hosts}|\n{row('1.0', peak='8G', tasks=16)}|{hosts}|{cell}\n"
    assert read(text)["1"].peak_mib == pytest.approx(peak_mib)


FREE = ["a|b", "|", "a\nb", "a|\n|b\n\n12|c", 'say "x', '"a', "COMPLETED|x", "a,b;c"]


@pytest.mark.parametrize("text", FREE)
@pytest.mark.parametrize(
    "titles",
    [
        "JobID|JobName|WorkDir|State|Elapsed|Comment|MaxRSS|SubmitLine",
        "JobID|State|Elapsed|MaxRSS|Comment|WorkDir|SubmitLine|JobName",
        "JobName|JobID|Constraints|State|SubmitLine|Elapsed|MaxRSS|AdminComment",
    ],
)
def test_free_text_in_any_columns_loses_no_job(read, titles, text):
    def line(job, **cells):
        cells = {"JobID": job, "State": "COMPLETED", "Elapsed": "01:00:00", **cells}
        return "|".join(cells.get(title, "") for title in titles.split("|"))

    free = dict.fromkeys(("JobName", "Comment", "Constraints", "AdminComment"), text)
    odd = line("1", **free, WorkDir=f"/w/{text}", SubmitLine=f"sbatch --wrap {text}")
    rows = [odd, line("1.batch", MaxRSS="2G"), line("2"), line("2.batch", MaxRSS="1G")]
    jobs = read("\n".join([titles, *rows]) + "\n")
    assert {name: job.peak_mib for name, job in jobs.items()} == {"1": 2048, "2": 1024}
    # After a whole row, nothing tells its last column's next line from a row that is cut short.
    assert read.log.bad == 0 or text.endswith("\n12|c")


def test_a_row_that_is_cut_short_is_named_and_spoils_no_other(read):
    jobs = read(log(row("1")[:20], row("2"), "sacct: error: no more", row("2.batch", peak="1G")))
    assert (list(jobs), jobs["2"].peak_mib, [bad.line for bad in read.log.bad_rows]) == (["2"], 1024, [2, 4])


def resaved(text, cell=lambda value: value, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([cell(value) for value in line.split("|")] for line in text.splitlines())
    return output.getvalue()


CLEAN = log(row("71"), row("71.batch", peak="70M"), row("71.0", (0, 30), "2G"), row("71.1", (20, 60), "1G", tasks=2))


@pytest.mark.parametrize(
    "text",
    [
        *(resaved(CLEAN, delimiter=separator) for separator in ",;\t"),
        *(CLEAN.replace("|", separator) for separator in ("^|^", "@", "\x1f")),
        resaved(CLEAN, delimiter="|", quoting=csv.QUOTE_ALL),
        resaved(CLEAN, lambda value: {"71.0": "71", "71.1": "71,1"}.get(value, value), delimiter=";"),
        resaved(CLEAN, lambda value: {"": "NaN", "4": "4.0", "2": "2.0"}.get(value, value)),
        resaved(CLEAN, lambda value: value if value == "ann" else value.lower()),
        "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(resaved(CLEAN).splitlines())),
        CLEAN.replace("\n", "|\n"),
        "$ sacct -P\n\n" + CLEAN,
        "".join(
            f"| {line.replace('|', ' | ')} |\n" for line in CLEAN.replace("\n", f"\n{'---|' * 10}---\n", 1).split()
        ),
    ],
    ids=lambda _: "",
)
def test_sacct_reads_the_same_once_it_was_saved_again(read, text):
    def figures(jobs):
        return [(job.user, job.peak_mib, job.started, job.request.resources) for job in jobs.values()]

    clean = figures(read(CLEAN))
    assert (figures(read(text)), read.log.bad, clean[0][1]) == (clean, 0, 70 + 2048 + 2048)


def test_a_value_that_a_fixed_width_cuts_short_is_named(read):
    text = (CAPTURES / "fixed.txt").read_text()
    jobs = read(
        text.replace("   124736K", "127729664+")
        .replace("     st.sh", "st_long_n+")
        .replace("4.batch     ", "4.b+        ")
    )
    assert ("1" in jobs, "add -P" in read.log.bad_rows[0].cause, jobs["4"].request.interactive) == (False, True, False)
    assert read.log.remarks[sacct.CUT_NAME] == 1


def test_long_ids_and_lists_that_a_fixed_width_cuts_short_lose_no_job(read):
    rows = [
        ("JobID", "JobName", "State", "Elapsed", "ReqMem", "MaxRSS", "AllocTRES", "TRESUsageInTot"),
        ("-" * 12,) * 8,
        ("12345678_123", "fit", "COMPLETED", "10:00", "16G", "", "cpu=2,mem=1+", ""),
        ("12345678_12+", "batch", "COMPLETED", "10:00", "", "2G", "cpu=2,mem=1+", "mem=2+"),
    ]
    (job,) = read("".join(" ".join(cell.rjust(12) for cell in each) + "\n" for each in rows)).values()
    assert (job.peak_mib, job.request.resources.cpus, job.request.resources.memory_mib) == (2048, 2, 16384)
    assert (job.request.interactive, read.log.bad) == (False, 0)


@pytest.mark.parametrize(("zone", "dropped"), [("Europe/Berlin", ()), ("Europe/Berlin", ("Elapsed",)), ("UTC", ())])
def test_a_job_across_the_end_of_summer_time_keeps_its_length(read, monkeypatch, zone, dropped):
    text = log("1|ann|fit|COMPLETED|2025-10-26T02:45:00|2025-10-26T02:15:00|00:30:00|4||16G|1G")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        job = read(without(text, *dropped))["1"]
    time.tzset()
    assert (job.elapsed_s, job.ended - job.started) == (1800, 1800)


NO_DEFAULT = Site(slurm=SlurmSite(config=SlurmConfig(default_memory=(DefaultMemory("main"),))))
DEFAULT = Site(slurm=SlurmSite(config=SlurmConfig(default_memory=(DefaultMemory("main", per_cpu=4000),))))


@pytest.mark.parametrize(
    ("cells", "site", "reason"),
    [
        ("4|4|16G|sbatch --exclusive job.sh", None, sacct_rows.WHOLE_NODES),
        ("4|4|16G|sbatch --exclusive=user job.sh", None, None),
        ("4|64|16G|sbatch job.sh", None, sacct_rows.WHOLE_NODES),
        ("48|64|16G|", None, sacct_rows.WHOLE_NODES),
        ("3|4|16G|", None, None),
        ("4|8|16G|", None, None),
        ("4|4|250G|sbatch --mem=0 job.sh", None, sacct_rows.WHOLE_MEMORY),
        ("4|4|0n|", None, sacct_rows.WHOLE_MEMORY),
        ("4|4||", None, sacct_rows.NO_DEFAULT),
        ("4|4|250G|sbatch --wrap ./fit", None, sacct_rows.NO_DEFAULT),
        ("4|4|16000M|sbatch --wrap ./fit", NO_DEFAULT, sacct_rows.NO_DEFAULT),
        ("4|4|16000M|sbatch --wrap ./fit", DEFAULT, None),
    ],
)
def test_a_job_that_the_hooks_leave_alone_is_known(read, cells, site, reason):
    text = (
        f"JobID|Partition|State|Elapsed|MaxRSS|ReqCPUS|AllocCPUS|ReqMem|SubmitLine\n1|main|COMPLETED|10:00|1G|{cells}\n"
    )
    assert read(text, site)["1"].request.keeps_request == reason


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        *((name, False) for name in ("sys/dashboard/sys/bc_jupyter", "spawner-jupyterhub", "RStudio", "dask-worker")),
        *((name, False) for name in ("OOD_desktop", "sinteractive", "run_5e1c0b7a-41d2-4c7e-9a55-0c3f8d2b6e11")),
        *((name, True) for name in ("blood_counts", "tunnelling.sh", "flood")),
    ],
)
def test_a_session_or_a_workflows_run_is_not_learned_by_its_name(read, name, learned):
    assert (read(log(row("1", peak="1G", name=name)))["1"].identity.unlearnable is None) == learned


def test_a_snakemake_rule_is_one_kind_in_every_run_and_for_every_sample(read):
    comments = ("rule_bwa_map_wildcards_A", "rule_bwa_map_wildcards_B_2", "rule_bwa_map", "rule_bwa_index")
    rows = (f"{row(str(n), peak='1G', name='run' + 'x' * n)}|{text}" for n, text in enumerate(comments))
    jobs = read("\n".join([f"{COLUMNS}|Comment", *rows]))
    assert [job.identity.label for job in jobs.values()] == ["snakemake bwa_map"] * 3 + ["snakemake bwa_index"]
    assert len({job.identity.digest for job in jobs.values()}) == 2
