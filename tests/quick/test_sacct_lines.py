"""sacct's rows in any order, its SubmitLine, and the few columns that `simulate` needs."""

import random

import pytest

from esub.request import Work
from esub.signature import imported
from jobcore.site.model import Site
from jobfit.logs import identities
from jobfit.logs.formats import sacct_order
from jobfit.logs.log import Log
from jobfit.plan.simulation.model import PER_MIB
from jobfit.plan.simulation.traces import read_trace
from support.rig import ROOT

TITLES, *ROWS = """JobID|User|JobName|State|Start|Elapsed|NTasks|ReqMem|MaxRSS
7|ann|fit|REQUEUED|2025-03-01T08:00:00|10:00||8G|
7.batch||batch|CANCELLED|2025-03-01T08:00:00|10:00|1||1G
7|ann|fit|COMPLETED|2025-03-01T10:00:00|20:00||8G|
7.batch||batch|COMPLETED|2025-03-01T10:00:00|20:00|1||2G
7.0||solve|COMPLETED|2025-03-01T10:05:00|10:00|2||1G
8_1|bo|a|FAILED|2025-03-01T09:00:00|30:00||8G|
8_1.batch||batch|OUT_OF_MEMORY|2025-03-01T09:00:00|30:00|1||8G
9|bo|b|COMPLETED|2025-03-01T09:30:00|40:00||8G|
9||b|COMPLETED|2025-03-01T09:30:00|40:00|1||3G""".splitlines()
FOUND = [("7", 600, 1024), ("7", 1200, 4096), ("8_1", 1800, 8192), ("9", 2400, 3072)]


@pytest.fixture
def read(tmp_path):
    def jobs(*lines):
        (tmp_path / "log").write_text("\n".join(lines) + "\n")
        jobs.log = Log(tmp_path / "log", Site())
        return list(jobs.log)

    return jobs


def found(jobs):
    return sorted((job.job_id, job.elapsed_s, job.peak_mib) for job in jobs)


@pytest.mark.parametrize("column", range(9), ids=TITLES.split("|"))
@pytest.mark.parametrize("falling", [False, True])
def test_rows_may_be_sorted_by_any_column(read, column, falling):
    rows = sorted(ROWS, key=lambda row: row.split("|")[column], reverse=falling)
    assert (found(read(TITLES, *rows)), read.log.bad) == (FOUND, 0)


def test_rows_may_be_shuffled(read):
    for seed in range(20):
        assert found(read(TITLES, *random.Random(seed).sample(ROWS, len(ROWS)))) == FOUND, seed


@pytest.mark.parametrize("chunk", [2, 3])
def test_the_order_is_checked_as_the_rows_come(read, monkeypatch, chunk):
    monkeypatch.setattr(sacct_order, "FIRST_CHUNK", chunk)
    monkeypatch.setattr(sacct_order, "CHUNK", chunk)
    jobs_first = sorted(ROWS, key=lambda row: not row.split("|")[1])
    for rows in (ROWS, jobs_first, [*ROWS[:5], *reversed(ROWS[5:])]):
        assert found(read(TITLES, *rows)) == FOUND


def test_a_real_slurms_rows_may_be_reversed(read):
    text = (ROOT / "tests/cases/slurm-captures/parsable.txt").read_text().replace("\necho done", "")
    titles, *rows = text.splitlines()
    assert found(read(titles, *reversed(rows))) == found(read(titles, *rows))


def test_a_step_with_no_job_is_named(read):
    assert (len(read(TITLES, *ROWS[:5], ROWS[6])), [row.line for row in read.log.bad_rows]) == (2, [7])


def submitted(read, *lines, name="fit"):
    titles = "JobID|JobName|Partition|WorkDir|State|Elapsed|Timelimit|ReqMem|MaxRSS|SubmitLine"
    return read(titles, *(f"{n}|{name}|long|/w|COMPLETED|9:00|02:00:00|8G|1G|{text}" for n, text in enumerate(lines)))


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("--wrap=./solve --mem=8G --time=2:00:00", "./solve"),
        ("--wra ./solve -v -J fit -o out.log", "./solve -v"),
        ("--wrap ./solve -t 120 -p long", "./solve"),
        ("--wrap ./solve a --cpus-per-task 4 --exclusive", "./solve a"),
        ("--site-option=1 -Hc2 --wrap=./solve", "./solve"),
        ("--wrap bwa -t 4 -i a.in -o b", "bwa -t 4 -i a.in -o b"),
        ("--wrap spades --mem 2G", "spades --mem 2G"),
        ("--mem=8G --wrap spades --mem 8G", "spades --mem 8G"),
        ("--wrap train --batch 32 --time 5", "train --batch 32 --time 5"),
        ("--wrap tool --exclusive a.txt", "tool --exclusive a.txt"),
        ("job.sh --wrap x", None),
    ],
)
def test_the_wrapped_command_is_told_from_sbatchs_options(read, line, command):
    assert submitted(read, f"/usr/bin/sbatch {line}")[0].request.work.text == command


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        *((line, True) for line in ("--exclus job.sh", "--mem 0 job.sh", "--wrap ./a --exclusive", "-n1 : --mem=0 a")),
        *((line, False) for line in ("job.sh --exclusive", "job.sh --mem=0", "-J --exclusive a", "-- a --deadline=1")),
    ],
)
def test_only_sbatchs_own_options_keep_a_request(read, line, is_kept):
    assert bool(submitted(read, f"sbatch {line}")[0].request.keeps_request) == is_kept


def test_scripts_of_one_name_are_apart_and_imported_under_that_name(read):
    scripts = ("trim.sh", "./trim.sh", "/w/trim.sh", "other/trim.sh", "assemble.slurm", "s_1.sh", "s_22.sh")
    jobs = submitted(read, *(f"sbatch -J my fit {script} a" for script in scripts), name="my fit")
    digests = [job.identity.digest for job in jobs]
    assert [digests.index(each) for each in digests] == [0, 0, 0, 3, 4, 5, 5]
    assert {(job.imported_as, job.arguments) for job in jobs} == {(imported.of_name("my fit", "/w"), "a")}


def test_a_job_that_is_named_after_its_script_is_known_by_that_name(read):
    (job,) = submitted(read, "sbatch -J fit_17 ./fit.sh", name="fit_17")
    assert job.identity.digest == imported.of_name("fit_17", "/w")


def test_exports_count_as_they_do_for_the_hooks(read):
    script, wrapped = submitted(read, "sbatch --export=ALL,N=5 fit big", "sbatch --export N=5 --wrap solve $N")
    as_hooks = imported.without_files(Work("solve $N", cwd="/w", name="fit", environment=(("exports", "N=5"),)))
    assert (script.arguments, wrapped.identity.digest) == ("N=5 big", imported.of_command(as_hooks))


def test_a_names_digits_do_not_bear_on_its_digest():
    chance = random.Random(1)
    for _ in range(500):
        name = "".join(chance.choices(["tmp", "_", ".", "x", "af", "7", "19", "4096"], k=5))
        assert identities.by_name(name, "/w").digest == imported.of_name(name, "/w")


@pytest.mark.parametrize(
    "text",
    [
        "Submit|ReqCPUS|ReqMem|Elapsed\n2025-05-02T10:00:00|4|2Gc|30:00\n2025-05-02T10:00:09|4||29:00\n",
        "Submit|ReqTRES|Elapsed\n2025-05-02T10:00:00|cpu=4,mem=8G|30:00\n",
        "JobID|Start|End|NCPUS|ReqMem\n7|2025-05-02T10:00:00|2025-05-02T10:30:00|4|8Gn\n",
        "   Submit NCPUS ReqMem  Elapsed\n--------- ----- ------ --------\n  1700000     4     8G 00:30:00\n",
        "JOBID|SUBMIT_TIME|RUN_TIME|SLOTS|MEMLIMIT\n7|Mar  1 08:00|1800 second(s)|4|8 G\n",
        "start,end,cpus,mem_gb\n2025-05-02T10:00:00,2025-05-02T10:30:00,4,8\n",
    ],
    ids=["steps", "tres", "ends", "fixed", "bjobs", "csv"],
)
def test_simulate_needs_only_times_and_requests(tmp_path, text):
    (tmp_path / "jobs").write_text(text)
    trace = read_trace(tmp_path / "jobs", Site())
    assert [each.tolist() for each in (trace.run_s, trace.cpus, trace.memory)] == [[1800], [4], [8192 * PER_MIB]]
