"""Every format that `import` and `replay` read, however it was saved."""

import csv
import gzip
import io
import json
import time
from datetime import datetime

import pytest

from jobcore.errors import InputError
from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.logs.log import Log
from jobfit.logs.tables.values import CellFormat
from jobfit.plan.walltime.samples import read_timelines
from support.rig import ROOT

CSV = """job,user,name,submit,start,end,status,request_mib,peak_mib
1,ann,solve,2024-03-14T10:00:00,2024-03-14T10:01:00,2024-03-14T11:01:00,done,4000,1276.8
2,ann,solve,2024-03-02T10:00:00,2024-03-02T10:02:00,2024-03-02T10:32:00,failed,4000,20.5
"""
SACCT = """JobID|User|JobName|State|Submit|Start|End|Elapsed|NCPUS|NTasks|ReqMem|MaxRSS
7_1|ann|a|b.sh|COMPLETED|2024-03-14T10:00:00|2024-03-14T10:01:00|2024-03-15T11:01:00|1-01:00:00|4||1Gc|
7_1.batch||batch|COMPLETED|2024-03-14T10:01:00|2024-03-14T10:01:00|2024-03-15T11:01:00|1-01:00:00|4|1|1Gc|10240K
7_1.0||solve|COMPLETED|2024-03-14T10:01:00|2024-03-14T10:01:00|2024-03-15T11:01:00|1-01:00:00|4|2|1Gc|798.15M
7_[2-9%2]|ann|a|PENDING|2024-03-14T10:00:00|Unknown|Unknown|00:00:00|4||1Gc|
8|bo|nf-A_B_(x)|FAILED|2024-03-14T10:00:00|2024-03-14T10:01:00|2024-03-14T10:01:10|00:10|1||200M|
8.batch||batch|OUT_OF_MEMORY|2024-03-14T10:01:00|2024-03-14T10:01:00|2024-03-14T10:01:10|00:10|1|1||0
9|bo|c|CANCELLED by 1001|2024-03-14T10:00:00|None|2024-03-14T10:01:10|00:00:00|1||200M|
"""
NEXTFLOW_RAW = """task_id,process,status,exit,memory,submit,start,complete,realtime,peak_rss,rchar
1,A:B,COMPLETED,0,6442450944,1680894456000,1680894460000,1680898183500,3723500,1610612736,999
2,A:B,FAILED,137,6442450944,1680894456000,1680894460000,1680894460500,500,-,-
"""
NEXTFLOW_HUMAN = """task_id\thash\tname\tstatus\texit\tmemory\tsubmit\tduration\trealtime\tpeak_rss
1\t\tA:B (s1)\tCOMPLETED\t0\t6 GB\t{0}\t1h 2m 7.5s\t1h 2m 3.5s\t1.5 GB
2\t\tA:B (s2)\tFAILED\t137\t6 GB\t{0}\t4.5s\t500ms\t-
""".format(time.strftime("%Y-%m-%d %H:%M:%S.000", time.localtime(1680894456)))


@pytest.fixture
def read(tmp_path):
    def jobs(data, **options):
        (tmp_path / "log").write_bytes(data if isinstance(data, bytes) else data.encode())
        jobs.log = Log(tmp_path / "log", Site(), **options)
        return list(jobs.log)

    return jobs


def resaved(text, cell=lambda title, value: value, **dialect):
    titles, *rows = csv.reader(io.StringIO(text))
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([titles, *([cell(*pair) for pair in zip(titles, row)] for row in rows)])
    return output.getvalue()


def dated(layout):
    def cell(title, value):
        return datetime.fromisoformat(value).strftime(layout) if title in ("submit", "start", "end") else value

    return resaved(CSV, cell)


@pytest.mark.parametrize(
    "data",
    [
        *(resaved(CSV, delimiter=separator) for separator in "\t;|"),
        resaved(CSV, lambda title, value: value.replace("1276.8", "1.276,8").replace("20.5", "20,5"), delimiter=";"),
        resaved(CSV, lambda title, value: value.replace("1276.8", "1,276.8").replace("4000", "4,000")),
        resaved(CSV, quoting=csv.QUOTE_ALL),
        resaved(CSV, lambda title, value: f" {value.upper() if title == 'status' else value} "),
        CSV.replace("request_mib,peak_mib", "Request (MiB),PEAK MB").replace("job,user", "Job ID,USER"),
        CSV.replace("request_mib", "request").replace(",4000,", ",4000 MB,"),
        "Jobs of March, by user\n\n" + CSV.replace("\n", "\n\n,,,,,,,,\n"),
        CSV.replace("\n2,", f"\n{CSV.splitlines()[0]}\n2,"),
        CSV.replace("peak_mib", "peak_mib,note").replace(".8\n", '.8,"two\nlines"\n').replace(".5\n", ".5,\n"),
        *map(
            dated,
            ("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%d %b %Y %H:%M", "%Y/%m/%d %H:%M", "%s"),
        ),
        CSV.replace("\n", "\r"),
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        gzip.compress(CSV.encode(), mtime=0),
    ],
    ids=lambda data: None if isinstance(data, int) else "",
)
def test_a_table_reads_the_same_however_it_was_saved(read, data):
    clean = read(CSV)
    assert [(job.peak_mib, job.elapsed_s, job.ending) for job in clean] == [
        (1276.8, 3600, Ending.COMPLETED),
        (20.5, 1800, Ending.FAILED),
    ]
    assert (read(data), read.log.bad) == (clean, 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("20.5", "lots", 'peak_mib: "lots" is not a size'),
        ("20.5", "-3", "negative"),
        ("20.5", "1e99", "not a number"),
        (",20.5", "", "8 cells, where the header has 9"),
        ("failed", "meh", '"meh" is not a status'),
        ("2024-03-02T10:32:00", "2024-03-01T10:32:00", "ends before it starts"),
        ("2024-03-02T10:32:00", "2024-02-31T10:32:00", "is not a date"),
        ("2024-03-02T10:32:00", "10:32", "is not a date"),
        ("2024-03-02T10:32:00", "02/03/2024 10:32", "--dates dmy"),
        ("2024-03-02T10:32:00", "1.71E+09", "lost its last digits"),
        ("2,ann", '2,"ann', "2 cells"),
    ],
)
def test_a_bad_row_is_shown_by_its_line_and_spoils_no_other(read, old, new, cause):
    assert len(read(CSV.replace(old, new) + CSV.splitlines()[1])) == 2
    assert [(row.line, cause in row.cause) for row in read.log.bad_rows] == [(3, True)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "empty"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"\x7fELF\0\0", "not a text file"),
        ("x" * (2 << 20), "over 1 MiB"),
        (gzip.compress(CSV.encode(), mtime=0)[:-20], "packed data is damaged"),
        (CSV.replace("peak_mib", "colour"), "no column of peak memory"),
        (CSV.replace("peak_mib", "peak"), "has no unit"),
        ("JobID        State  MaxRSS\n------------ -----  ------\n", "sacct -a -P"),
        (SACCT.replace("MaxRSS", "AveRSS"), "sacct -a -P"),
        (NEXTFLOW_RAW.replace("peak_rss", "rss"), "trace.fields"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, data, cause):
    with pytest.raises(InputError, match=cause):
        read(data)


def test_what_could_be_read_in_two_ways_is_settled_by_the_file_or_refused():
    assert CellFormat.of(["1,5", "1.234"], ";").number("1.234") == 1234
    assert CellFormat.of(["1.5", "1,234"], ";").number("1,234") == 1234
    with pytest.raises(ValueError, match="decimals or thousands"):
        CellFormat.of(["1,234"], ";").number("1,234")
    assert CellFormat.of([], ",", "dmy").time("01/02/2024") == datetime(2024, 2, 1).timestamp()


def test_sacct_joins_steps_to_their_jobs(read):
    element, killed = read(SACCT)
    assert (element.job_id, element.peak_mib, element.elapsed_s, element.name) == ("7_1", 1606.3, 90000, "a|b.sh")
    assert (element.request.resources.reservation_mib, element.request.resources.cpus) == (4096, 4)
    assert (killed.ending, killed.peak_mib, killed.identity.step) == (Ending.SCHEDULER_LIMIT, None, "A_B")
    assert read.log.skipped == {"not finished": 1, "never started": 1}


def test_a_job_with_a_bad_step_is_not_understated(read):
    assert [job.job_id for job in read(SACCT.replace("798.15M", "798.15X"))] == ["8"]
    assert [row.line for row in read.log.bad_rows] == [4]


def test_a_trace_reads_the_same_in_raw_and_human_units(read):
    raw = read(NEXTFLOW_RAW)
    assert [(job.peak_mib, job.elapsed_s, job.ending.for_memory) for job in raw] == [
        (1536, 3723.5, False),
        (None, 0.5, True),
    ]
    assert (raw[0].request.resources.reservation_mib, raw[0].identity.input_mib) == (6144, None)
    assert read(NEXTFLOW_HUMAN) == read(NEXTFLOW_RAW.replace(",", "\t")) == raw


def test_volclavas_accounting_is_read(read):
    jobs = read((ROOT / "tests/cases/lsf-captures/lsb.acct.txt").read_text())
    assert [job.job_id for job in jobs] == ["77", "78", "124[1]", "124[2]", "124[3]", "138"]
    assert [job.request.resources.memory_mib for job in jobs[2:5]] == [30, 10, 30]
    assert (jobs[0].request.work.text, jobs[0].ending, jobs[2].ending) == (
        'sh -c "exit 3"',
        Ending.FAILED,
        Ending.COMPLETED,
    )
    assert (jobs[-1].peak_mib, jobs[-1].elapsed_s, jobs[-1].request.resources.cpus) == (105520 / 1024, 17, 2)


def test_ibms_accounting_has_one_more_field_and_a_reason(read):
    def record(status, reason, command):
        return (
            f'"JOB_FINISH" "10.108" 1700000900 5 1501 0 1 1700000000 0 0 1700000300 "ann" "long"'
            ' "rusage[mem=2000]" "" ""'
            f' "login" "/w" "" "" "" "f" 1 "n1" 1 "n1" {status} 100.0 "" "{command}" 0.1 0.1 3756 '
            f'{"0 " * 16}"" "p" 0 1 "" ""'
            f' 4 2048000 0 "" "" "" "" 0 "" {reason} "" -1\n'
        )

    text = record(64, 0, "./a\n./b") + '"JOB_RESIZE" "10.108" 1\n' + record(32, 16, "./a") + record(64, 0, "./a")[:150]
    done, killed = read(text)
    assert (done.job_id, done.peak_mib, done.elapsed_s, done.identity.label) == ("5[4]", 2000, 600, "a, b")
    assert (killed.ending, read.log.bad_rows[0][:2]) == (Ending.SCHEDULER_LIMIT, (5, "the record is cut short"))


def test_a_title_may_be_only_its_unit(tmp_path):
    (tmp_path / "timeline").write_text("minutes,GiB\n0,1\n10,2\n")
    assert read_timelines(tmp_path / "timeline") == [(600, [(0, 1024), (600, 2048)])]


def test_swf_counts_memory_for_each_processor(read):
    (job,) = read("; UnixStartTime: 1000000000\n1 50 10 600 4 -1 1024 4 900 2048 1 3 1 7 1 -1 -1 -1\n2 60 0\n")
    assert (job.peak_mib, job.request.resources.memory_mib, job.started, job.user) == (4, 8, 1000000060, "swf-3")
    assert [row.line for row in read.log.bad_rows] == [3]


@pytest.mark.parametrize(
    ("separator", "point", "quote"), [(",", ".", ""), (";", ",", ""), ("\t", ".", ""), (",", ".", '"')]
)
@pytest.mark.parametrize("cpu_s", ["150", "150.5"])
def test_swf_that_a_spreadsheet_has_saved_gives_the_same_jobs(read, separator, point, quote, cpu_s):
    comment, row = "; UnixStartTime: 1000000000", f"1 50 10 600 4 {cpu_s} 1024 4 900 2048 1 3 1 7 1 -1 -1 -1"
    rows = [[comment, *[""] * 17], row.replace(".", point).split(), [""] * 18]
    saved = "".join(separator.join(f"{quote}{cell}{quote}" for cell in cells) + "\n" for cells in rows)
    assert read(f"{comment}\n{row}\n") == read(saved)
    assert (read.log.format, read.log.bad) == ("swf", 0)


def ibm_record(requirement, effective):
    return (
        f'"JOB_FINISH" "10.108" 1700000900 5 1501 0 1 1700000000 0 0 1700000300 "ann" "long" "{requirement}" "" ""'
        f' "login" "/w" "" "" "" "f" 0 1 "n1" 64 100.0 "" "./a" 0.1 0.1 3756 {"0 " * 16}"" "p" 0 1 "" ""'
        f' 0 2048000 0 "" "" "" "" 0 "" 0 "" -1 "asks rusage[mem=1]" 1 "key" "value" 0 -1 0 1024 "{effective}" "" -1\n'
    )


@pytest.mark.parametrize(
    ("requirement", "effective", "mib"),
    [
        ("", "select[type == local] order[r15s:pg] rusage[mem=4096.00] ", 4096),
        ("rusage[mem=100]", "select[mem>1] rusage[mem=8192.00:duration=1h,tmp=5] span[hosts=1]", 8192),
        ("rusage[mem=3000]", "select[type == local] order[r15s:pg] ", 3000),
    ],
)
def test_the_request_in_lsb_acct_is_the_effective_one(read, requirement, effective, mib):
    assert read(ibm_record(requirement, effective))[0].request.resources.memory_mib == mib


BJOBS = [
    "JOBID|STAT|JOB_NAME|START_TIME|FINISH_TIME|RUN_TIME|SLOTS|MEM|MAX_MEM|MEMLIMIT|EFFECTIVE_RESREQ|EXIT_REASON",
    "11|DONE|my fit[3]|Mar  3 08:00|Mar  3 09:00 L|3600 second(s)|2|9 Mbytes|1.5 Gbytes|16 G|rusage[mem=8192.00]|-",
    "12|EXIT|b|Mar  3 08:00|Mar  3 08:01 L|60 second(s)|1|-|900 Mbytes|900 M|-|TERM_MEMLIMIT: job killed",
    "13|RUN|c|Mar  3 08:00|Mar  4 08:00 E|60 second(s)|1|5 Mbytes|5 Mbytes|-|-|-",
    "14|EXIT|d|-|Mar  3 08:00|0 second(s)|-|-|-|-|-|-",
]
BJOBS_ROWS = [line.split("|") for line in BJOBS]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(BJOBS),
        "\n".join(BJOBS).replace("|", "^"),
        "\n".join(BJOBS).replace("|", " "),
        "\n".join("".join(cell.ljust(28) for cell in row) for row in BJOBS_ROWS),
        json.dumps(
            {"COMMAND": "bjobs", "RECORDS": [dict(zip(BJOBS_ROWS[0], row)) for row in BJOBS_ROWS[1:]]}, indent=2
        ),
    ],
    ids=["delimiter", "another", "spaces", "widths", "json"],
)
def test_bjobs_is_read_in_each_of_its_forms(read, text):
    done, killed = read(text)
    assert (done.job_id, done.name, done.peak_mib, done.ended - done.started) == ("11[3]", "my fit", 1536, 3600)
    assert (done.request.resources.memory_mib, done.request.resources.limit_mib) == (8192, 16384)
    assert (killed.ending, killed.request.resources.memory_mib) == (Ending.SCHEDULER_LIMIT, 900)
    assert time.time() - 366 * 86400 < done.started < time.time() + 86400
    assert (read.log.skipped, read.log.bad) == ({"not finished": 1, "never started": 1}, 0)


def test_an_extended_benchmark_of_snakemake_has_its_rule_and_request(read):
    record = {"s": 60.5, "h:m:s": "0:01:00", "max_rss": 300.25, "cpu_time": 121, "rule_name": "trim", "threads": 4}
    record["resources"] = {"_cores": 4, "mem_mb": 2000, "disk_mb": 1}
    table = "\t".join(record) + "\n" + "\t".join(map(str, record.values()))
    (job,) = read(json.dumps(record))
    assert (job.name, job.peak_mib, job.cpu_profile, job.request.resources.memory_mib) == (
        "trim",
        300.25,
        ((2, 60.5),),
        2000,
    )
    assert read(table)[0][1:] == job[1:]
    assert read(table.replace("300.25", "NA"))[0].peak_mib is None


def test_a_column_of_outcomes_is_known_by_its_words(read):
    assert read(CSV.replace("status", "Outcome")) == read(CSV)
    read(CSV.replace("status", "good").replace("done", "1").replace("failed", "0"))
    assert read.log.warnings() == ["every job counts as completed, since no column is named status; not used: good"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("7.batch,ann,batch,COMPLETED,01:00:00,2048M\n", "--noheader"),
        ("7            fit  main  COMPLETED  0:0\n", "--noheader"),
        ("11 ann DONE normal 2 Gbytes\n", "-noheader"),
        ("Accounting information about jobs that are: \n  - submitted by all users.\n", "bacct"),
        ("JOBID   USER    STAT  QUEUE   FROM_HOST   EXEC_HOST   JOB_NAME\n1 ann DONE normal a b c\n", "max_mem"),
        ("Job ID: 71\nCluster: lab\nMemory Utilized: 2.00 GB\n", "seff"),
        ("JobId=71 UserId=ann(1001) Name=fit JobState=COMPLETED\n", "scontrol"),
        ("  JOBID PARTITION     NAME     USER ST   TIME\n  1 main fit ann R 0:10\n", "squeue"),
        ('{"meta": {}, "jobs": [{"job_id": 1, "job_state": ["RUNNING"]}]}', "squeue"),
        ('{"colour": "red"}', "json"),
        ("[]", "json"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_form_that_cannot_be_read_is_named(read, text, named):
    with pytest.raises(InputError, match=named):
        read(text)


@pytest.mark.parametrize(
    ("request_mib", "peak_mib", "elapsed_s", "warning"),
    [
        (16000, 2000, 3600, None),
        (16000 << 10, 2000, 3600, "1 TiB or more"),
        (16000, 2, 3600, "8,000 times the peaks"),
        (16, 2000, 3600, "a hundred times their request"),
        ("", 2000 << 20, 3600, None),
        ("", 8000 << 10, 3600, "4 TiB or more"),
        (16000, 2000, 36_000_000, "over 90 days"),
    ],
)
def test_an_implausible_unit_gets_a_warning(read, request_mib, peak_mib, elapsed_s, warning):
    read(f"start,elapsed_s,request_mib,peak_mib\n1,{elapsed_s},{request_mib},{peak_mib}\n1,1,,0\n")
    assert [warning in text and "unit" in text for text in read.log.warnings()] == [True] * bool(warning)


def test_peaks_that_stop_at_the_request_are_taken_for_page_cache(read):
    read(SACCT.replace("798.15M", "2043M"))
    assert [text for text in read.log.warnings() if "page cache" in text]
    read(SACCT)
    assert not read.log.warnings()


def test_joined_files_are_read_only_if_their_columns_are_the_same(read):
    assert len(read(CSV + "\ufeff" + CSV.upper().replace("\n1,", "\n3,").replace("\n2,", "\n4,"))) == 4
    assert read.log.bad == 0
    for first, old, new in (
        (CSV, "request_mib,peak_mib", "peak_mib,request_mib"),
        (SACCT, "ReqMem|MaxRSS", "MaxRSS|ReqMem"),
        (SACCT, "JobID|User", "User|JobID|Account"),
    ):
        with pytest.raises(InputError, match=f"log:{first.count(chr(10)) + 1}: a second header, with other columns"):
            read(first + first.replace(old, new))


def test_a_log_with_no_cpus_is_warned_of(read):
    read(SACCT)
    assert not any("one CPU" in warning for warning in read.log.warnings())
    read(SACCT.replace("NCPUS", "Priority"))
    assert any("no column NCPUS, so each job counts as one CPU" in warning for warning in read.log.warnings())


def test_bjobs_may_have_its_delimiter_in_a_requirement(read):
    (job,) = read(
        "JOBID|STAT|RUN_TIME|SLOTS|MAX_MEM|EFFECTIVE_RESREQ|EXIT_REASON|SUB_CWD|COMMAND\n"
        "7|DONE|60 second(s)|1|2 Gbytes|select[(type == local) || big || a] rusage[mem=4000.00] |-|$HOME/w|a | b || c\n"
    )
    assert (job.request.resources.memory_mib, job.request.work.text) == (4000, "a | b || c")
