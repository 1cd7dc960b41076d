"""`replay` on day one: it asks the scheduler, promises only what the hooks would do, and writes the page."""

import os
import time
from html.parser import HTMLParser

import pytest

from support.rig import ROOT

START = int(time.time()) - 5 * 86400
TITLES = "JobID|User|Account|Partition|JobName|State|Submit|Start|End|NCPUS|NTasks|ReqMem|MaxRSS|SubmitLine"
CONFIG = """AccountingStorageType = accounting_storage/slurmdbd
ClusterName = lab
JobAcctGatherType = jobacct_gather/cgroup
SelectType = select/cons_tres
SelectTypeParameters = CR_CORE_MEMORY
TaskPlugin = task/cgroup
TaskProlog = (null)
AllowedRAMSpace = 100.0%
ConstrainRAMSpace = yes
"""
# It answers as sacct does: with the delimiter that it is given, and the jobs that ended within its times.
SACCT = """#!/usr/bin/env python3
import calendar, pathlib, sys, time
given = dict(word.partition("=")[::2] for word in sys.argv[1:])
header, *rows = [line.split("|") for line in (pathlib.Path(__file__).parent / "jobs").read_text().splitlines()]
if "--helpformat" not in given:
    since, until = (calendar.timegm(time.strptime(given[f"--{end}time"], "%Y-%m-%dT%X")) for end in ("start", "end"))
    rows = [row for row in rows if since <= int(row[8]) <= until]
print("\\n".join(given.get("--delimiter", " ").join(row) for row in [header, *rows]))
"""


def runs(
    first, name="fit", *, user="ann", queue="main", memory="32000M", line="sbatch job.sh", steps=("batch",), peak="1G"
):
    """Six jobs of an hour, each after the other."""
    rows = []
    for n in range(6):
        times = f"COMPLETED|{START + 40000 * n}|{START + 40000 * n}|{START + 40000 * n + 3600}"
        rows.append(f"{first + n}|{user}|bio|{queue}|{name}|{times}|1||{memory}||{line}")
        rows += [f"{first + n}.{step}||bio||{step}|{times}|1|1||{peak}|" for step in steps]
    return "\n".join(rows) + "\n"


@pytest.fixture
def commands(tmp_path, monkeypatch):
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")

    def write(**texts):
        for name, text in texts.items():
            (directory / name).write_text(text)
            (directory / name).chmod(0o755)

    return write


@pytest.fixture
def slurm(commands):
    def with_jobs(jobs, config=CONFIG, partition=""):
        commands(
            jobs=f"{TITLES}\n{jobs}",
            sacct=SACCT,
            sinfo="#!/bin/sh\necho 'main n1 16 64000\nmain n2 16 64000\nbig n3 16 640000'\n",
            scontrol=f"#!/bin/sh\n[ $2 = config ] && echo '{config}' || echo 'PartitionName=main {partition}'\n",
        )

    return with_jobs


def from_slurm(jobfit, *options):
    return jobfit.json("replay", "--from", "slurm", "--since", "6d", *options)


def test_slurm_is_asked_for_its_jobs_nodes_and_limits(jobfit, slurm):
    slurm(
        runs(10)
        + runs(20, "mpi", steps=("batch", "0"))
        + runs(30, "shell", line="srun bash", steps=("0",))
        + runs(40, "all", memory="64000M")
        + runs(50, "sys/dashboard/sys/jupyter")
        + runs(60, "large", queue="big")
    )
    result = from_slurm(jobfit)
    assert (result["jobs"], result["lowered"], result["node"]) == (36, 9, {"cpus": 16, "memory_mib": 64000})
    assert result["requested_node_hours"] == pytest.approx(6 * (4 * 0.5 + 1 + 1 / 16))
    assert result["requested_node_hours"] - result["node_hours"] == pytest.approx(6 * (0.5 - 1 / 16))
    assert {each["reason"].partition(",")[0]: each["jobs"] for each in result["kept"]} == {
        "it asks for all of its nodes' memory": 6,
        "an interactive job can do anything": 6,
        "a pilot job's work is decided after it starts": 6,
        "too few runs of its kind had finished": 9,
    }
    assert [warning for warning in result["warnings"] if "page cache" in warning]
    assert not (jobfit.directory / "state").exists()


@pytest.mark.parametrize(
    ("config", "partition", "lowered"),
    [
        (CONFIG.replace("_MEMORY", ""), "", 3),
        (CONFIG, "OverSubscribe=EXCLUSIVE", 3),
        (CONFIG + "JobAcctGatherParams = OverMemoryKill", "", 0),
    ],
    ids=["memory is not set aside", "nodes are not shared", "it kills at the reservation"],
)
def test_nothing_is_promised_where_slurms_settings_rule_a_saving_out(jobfit, slurm, config, partition, lowered):
    slurm(runs(10), config, partition)
    result = from_slurm(jobfit)
    assert (result["lowered"], result["node_hours"], result["saved_money"]) == (
        lowered,
        result["requested_node_hours"],
        0,
    )


def test_a_slurm_that_cannot_answer_is_named(jobfit, slurm, commands):
    slurm(runs(10), CONFIG.replace("jobacct_gather/cgroup", "(null)"))
    assert "JobAcctGatherType" in jobfit("replay", "--from", "slurm", status=1).err
    slurm(runs(10))
    commands(sacct="#!/bin/sh\necho 'sacct: error: Connection refused' >&2; exit 1\n")
    assert "Connection refused" in jobfit("replay", "--from", "slurm", status=1).err


def test_lsfs_accounting_and_unit_are_found_from_its_configuration(jobfit, commands, monkeypatch):
    hosts = "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES\nn1 X86_64 I 60.0 4 8G 1G Yes ()"
    commands(lsid="#!/bin/sh\necho 'My cluster name is one'\n", lshosts=f"#!/bin/sh\necho '{hosts}'\n")
    monkeypatch.setenv("LSF_ENVDIR", str(jobfit.directory))
    jobfit.file("lsf.conf", f"LSB_SHAREDIR={jobfit.directory}\nLSF_UNIT_FOR_LIMITS=GB\n")
    assert "shows no lsb.acct" in jobfit("replay", "--from", "lsf", status=1).err
    records = (ROOT / "tests/cases/lsf-captures/lsb.acct.txt").read_text().splitlines(keepends=True)
    (jobfit.directory / "one/logdir").mkdir(parents=True)
    jobfit.file("one/logdir/lsb.acct.1", "".join(records[:3]))
    jobfit.file("one/logdir/lsb.acct", "".join(records[2:]))
    result, in_mb = (
        jobfit.json("replay", *how) for how in (["--from", "lsf", "--since", "2020-01-01"], ["one/logdir/lsb.acct"])
    )
    assert (result["node"], len(result["files"])) == ({"cpus": 4, "memory_mib": 8192}, 2)
    assert result["jobs"] + sum(result["left_out"].values()) == 6
    assert result["requested_gbh"] > 500 * in_mb["requested_gbh"] > 0


def test_a_scripts_arguments_tell_its_jobs_apart(jobfit):
    jobs = runs(10, line="sbatch job.sh align a.fq") + runs(20, line="sbatch -p main job.sh align b.fq")
    result = jobfit.json(
        "replay", jobfit.file("log", f"{TITLES}\n{jobs}{runs(30, line='sbatch job.sh sort', peak='20G')}")
    )
    assert sorted(each["jobs"] for each in result["by_signature"]) == [6, 12]


def test_a_job_counts_once_however_often_it_is_listed(jobfit):
    first, both = f"{TITLES}\n{runs(10)}", f"{TITLES}\n{runs(10)}{runs(20)}"
    result = jobfit.json("replay", jobfit.file("a", first + first), jobfit.file("b", both))
    assert (result["jobs"], [file["skipped"] for file in result["files"]]) == (12, [{"listed more than once": 6}] * 2)
    table = jobfit.file("c", "start,elapsed_s,request_mib,peak_mib\n" + "1700000000,60,100,10\n" * 3)
    assert jobfit.json("replay", table, table)["jobs"] == 3


@pytest.mark.parametrize("order", [list, sorted, reversed])
def test_joined_exports_that_overlap_give_the_result_of_one(jobfit, order):
    rows = runs(10, steps=("batch", "0", "1")).splitlines()
    once, twice = (
        jobfit.json("replay", jobfit.file("log", "\n".join([TITLES, *order(rows * copies)]))) for copies in (1, 2)
    )
    assert twice.pop("files")[0]["skipped"] == {"listed more than once": 6}
    assert once.pop("files")[0]["skipped"] == {}
    assert (twice["jobs"], twice) == (6, once)


def test_tasks_that_are_alike_by_chance_both_count(jobfit):
    trace = "task_id,process,status,memory,start,realtime,peak_rss\n1,A,COMPLETED,1G,1700000000000,1000,5M\n"
    first, resumed = trace + "2,A,COMPLETED,1G,1700000000000,1000,5M\n", trace.replace("1,A,COMPLETED", "7,A,CACHED")
    assert jobfit.json("replay", jobfit.file("first", first), jobfit.file("resumed", resumed))["jobs"] == 2


def test_benchmarks_in_separate_files_teach_each_other(jobfit):
    files = [jobfit.file(f"s{n}.tsv", "s\th:m:s\tmax_rss\n60\t0:01:00\t100\n") for n in range(5)]
    result = jobfit.json("replay", *files)
    assert (result["jobs"], result["lowered"]) == (5, 2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_the_page_has_the_saving_its_worth_and_the_further_steps(jobfit, slurm):
    slurm(runs(10) + runs(20, "mpi", steps=("batch", "0")) + runs(30, peak=""))
    result = from_slurm(jobfit, "--html", "page.html", "--price", "€200")
    text = " ".join(Page(jobfit.directory / "page.html").text.split())
    assert (result["saved_money"], result["all_requested_node_hours"]) == (525, 9)
    assert "29% saved2.62 of the 9.00 node-hours" in text
    assert "€525at €200 a node-hour " in text
    assert "With the steward, which resizes waiting jobs29%" in text
    assert "Counted with no saving: they have no peak633%" in text


def test_users_text_stays_text_in_the_page(jobfit):
    odd = "<img src=x onerror=alert(1)>{{7*7}}&amp;\"'</table>"
    jobfit(
        "replay",
        "--html",
        "page.html",
        jobfit.file("<i>log", f"{TITLES}\n{runs(10, odd[:28], user=odd)}".replace("bio", odd)),
    )
    page = Page(jobfit.directory / "page.html")
    assert (page.text.count(odd) >= 3, page.tags & {"img", "i", "script", "onerror", "src", "href"}) == (True, set())


def test_a_page_with_nothing_to_show_says_why(jobfit):
    jobfit("replay", "--html", "page.html", jobfit.file("log", f"{TITLES}\n{runs(10, steps=())}"))
    text = Page(jobfit.directory / "page.html").text
    assert ("Nothing to show" in text, "without -X" in text) == (True, True)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [(["--html", "log"], "would be lost"), (["--html", "no/page"], "cannot be written"), (["--from", "lsf"], "either")],
)
def test_options_that_cannot_work_are_refused_before_the_work(jobfit, options, remedy):
    assert remedy in jobfit("replay", *options, jobfit.file("log", "nothing"), status=2).err
