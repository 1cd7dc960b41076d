"""The accounting of PBS and of Grid Engine, and the parallel jobs of logs that name no scheduler."""

import getpass
import json

import pytest

from jobcore.errors import InputError
from jobcore.records import Ending
from jobcore.resources import number
from jobcore.site.model import Site
from jobfit import cli
from jobfit.logs.log import Log
from support.other_logs import END, START, pbs, qacct, sge, sge_json

GIB = 1024
PRO = "exec_vnode=(n1:ncpus=2)"


@pytest.fixture
def read(tmp_path):
    def jobs(text):
        (tmp_path / "log").write_text(text)
        jobs.log = Log(tmp_path / "log", Site())
        return list(jobs.log)

    return jobs


def shape(job):
    """Return the CPUs, GiB, hosts, tasks and GPUs."""
    asked = job.request.resources
    return asked.cpus, (asked.memory_mib or 0) / GIB, asked.hosts, job.request.notation.cpu_step, number(asked.gpus)


def figures(job):
    return job.user, job.name, job.peak_mib, job.ended - job.started, job.ending, job.cpu_profile, shape(job)[1]


@pytest.mark.parametrize(
    "text",
    [
        pbs(),
        pbs().replace("cput=00:50:00", "cput=3000").replace("walltime=01:00:00", "walltime=3600"),
        pbs().replace("walltime=01:00:00", "walltime=05:00:00"),
        pbs().replace("user=ann", 'user="ann" account="a b=c"'),
        pbs().replace("03/01/2025 09:00:00;E;11.head;", '3/1/25 9:00 AM,E,11.head,"').replace("\n", '"\n'),
        "20250301:" + pbs(),
        "03/01/2025 00:00:01;L;license;floating license hour:0\n" + pbs(kind="S") + pbs() + pbs(job="12[].head"),
        sge(),
        "# Version: 8.1.9\n#\n" + sge("-l h_rt=02:00:00,h_vmem=16G -soft -l mem_free=1G"),
        sge(rss=1, tail=f":NONE:NONE:{2 << 30}:0:login:NONE:qsub -o a:b fit:3600.1:0"),
        sge().replace(f":{START}:{END}:", f":{START}000:{END}000:"),
        sge(rss=0, vmem=2),
        sge().replace(":", "\t"),
        sge().replace(":", ",").replace("-l h_rt=7200,h_vmem=16G", '"-l h_rt=7200,h_vmem=16G"'),
        sge(rss=1, vmem=2).replace(":2990.0:", ":0.1:"),
        qacct() + "Total System Usage\n    WALLCLOCK   UTIME\n=====\n  3600  2990.000\n",
        qacct("2.000MB", "3.000GB", unit="s"),
        qacct("2.000MB", "4.000MB", unit="s"),
        qacct("2.000GB", "9.000GB", unit="s"),
        qacct(dates=("03/01/2025 23:30:00.000", "03/02/2025 00:30:00.000")),
        qacct(dates=("2025-03-01 08:00:00.000000", "2025-03-01 09:00:00.000000"), vmem=3 << 30),
        sge_json(),
        "# Version: 9.0.0\n" + sge_json(),
    ],
    ids=lambda _: "",
)
def test_every_dialect_gives_the_same_job(read, text):
    (job,) = read(text)
    assert figures(job) == ("ann", "fit", 2 * GIB, 3600, Ending.COMPLETED, ((3000 / 3600, 3600),), 16)
    assert (read.log.bad, read.log.format) == (0, "pbs" if "user=" in text else "sge")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (pbs("nodes=2:ppn=4:gpus=2 pmem=1gb", "a/0-3+b/0,2,4-5"), (8, 8, 2, 8, 4)),
        (pbs("nodes=a:ppn=2+b:ppn=6 nodect=2 vmem=1073741824", ""), (8, 1, 2, 8, None)),
        (pbs("procs=3 pvmem=128mw", "a/0+a/1+a/2"), (3, 3, 1, 3, None)),
        (pbs("nodes=1:ppn=2", more="exec_gpus=n1-gpu/0+n1-gpu/1"), (2, 0, 1, 1, 2)),
        (pbs("", "a/0+b/0", more="Resource_Request_2.0=-L tasks=2:lprocs=1:memory=4GB"), (2, 8, 2, 2, None)),
        (pbs("select=2:ncpus=8:mpiprocs=2 ncpus=16 mem=8gb ngpus=2", "a/0*8+b/0*8"), (16, 8, 2, 4, 2)),
        (pbs("select=4:ncpus=1 ncpus=4", "a/0+a/1+a/2+a/3"), (4, 0, 1, 4, None)),
        (pbs("select=1:ncpus=8:mem=1tb ncpus=8 mem=1tb", "a/0*8"), (8, 1024, 1, 1, None)),
        (sge("-l h_vmem=4G,mem_free=2G,gpu=1 -pe smp 4", pe="smp:4"), (4, 8, 1, 1, 1)),
        (sge("-l m_mem_free=1073.741824m -pe openmpi 4", pe="openmpi:4"), (4, 4, 1, 4, None)),
        (sge("-l h_vmem=INFINITY"), (1, 0, 1, 1, None)),
        ("peak_mib,elapsed,nodes,ntasks,cpus_per_task,gpus\n5,60,2,4,3,gres/gpu=2\n", (12, 0, 2, 4, 2)),
        ("peak_mib,elapsed,Nodes,CPUs,gpu\n5,60,n[1-2],64,A100\n", (64, 0, 2, 64, None)),
        ("peak_mib,elapsed,tasks\n5,60,8\n", (8, 0, 1, 8, None)),
        ("; MaxNodes: 10\n; MaxProcs: 160\n1 0 0 60 40 5 9 40 90 -1 1 3 1 7 1 1 -1 -1\n", (40, 0, 3, 40, None)),
        ("; ExtraFields: gpus nodes tasks\n1 0 0 60 40 5 9 40 90 -1 1 3 1 7 1 1 -1 -1 8 2 4\n", (40, 0, 2, 4, 8)),
        ("s\th:m:s\tmax_rss\tthreads\tresources\n9\t0:00:09\t5\t2\t{'mem': '8GB'}\n", (2, 8, 1, 1, None)),
        ("s\th:m:s\tmax_rss\tresources\n9\t0:00:09\t5\t{'tasks': 4, 'mem_mb_per_cpu': 512}\n", (4, 2, 1, 4, None)),
    ],
    ids=lambda _: "",
)
def test_a_request_is_a_total_with_its_layout(read, text, expected):
    assert [shape(job) for job in read(text)] == [expected]


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (pbs(status=1), Ending.FAILED),
        (pbs(status=-10), Ending.SCHEDULER_LIMIT),
        (pbs(status=-11), Ending.WALLTIME),
        (pbs(status=-11, more=PRO), Ending.SIGNALLED),
        (pbs(status=-27, more=PRO), Ending.SCHEDULER_LIMIT),
        (pbs(status=-29, more=PRO), Ending.WALLTIME),
        (pbs(status=271), Ending.SIGNALLED),
        (pbs("walltime=00:59:00", status=271), Ending.WALLTIME),
        (pbs("mem=2gb", status=137), Ending.SCHEDULER_LIMIT),
        (pbs(kind="R"), Ending.SIGNALLED),
        (sge(ends="0:2"), Ending.FAILED),
        (sge(ends="100:137"), Ending.SIGNALLED),
        (sge(ends="37:137", vmem=16), Ending.SCHEDULER_LIMIT),
        (sge("-l h_rt=3600", ends="37:137"), Ending.WALLTIME),
        (qacct().replace("exit_status  0  ", "exit_status  137   (Killed)"), Ending.SIGNALLED),
    ],
    ids=lambda _: "",
)
def test_how_a_job_ended(read, text, ending):
    assert [job.ending for job in read(text)] == [ending]


def test_the_tasks_of_a_parallel_job_count_with_it(read):
    tasks = [sge(pe="mpi:2", host=host, task=f"1.{host}", rss=3) for host in ("n2", "n3", "n3")]
    (job,) = read("".join(tasks) + sge(pe="mpi:6", rss=1, vmem=2))
    assert (job.peak_mib, shape(job)[2], job.cpu_profile[0][0], bool(job.doubt)) == (8 * GIB, 3, 12000 / 3600, True)


@pytest.mark.parametrize("record", [pbs(), sge(), qacct()], ids=["pbs", "sge", "qacct"])
def test_a_record_that_is_cut_short_is_named(read, record):
    assert len(read(record + record[: len(record) * 2 // 3])) == 1
    assert [row.cause for row in read.log.bad_rows] == ["the record is cut short"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("10/11/2024 14:43:29;0008;Server@a;Job;7.a;Job Queued\n", "server_priv/accounting"),
        ("Job Id: 7.a\n    Job_Name = fit\n", "qstat"),
        ("Total System Usage\n    WALLCLOCK   UTIME\n", "qacct -j"),
        ("1740816000:new_job:1740816000:38:-1:NONE:fit\n", "reporting file"),
    ],
)
def test_their_other_files_are_named(read, text, named):
    with pytest.raises(InputError, match=named):
        read(text)


@pytest.mark.parametrize(("tasks", "is_cut"), [(1, True), (16, False)])
def test_replay_leaves_a_parallel_job_its_cpus(tmp_path, capsys, tasks, is_cut):
    rows = "".join(f"{n},fit,{n}0000,3600,16,{tasks},3600,4000,100,2h\n" for n in range(1, 13))
    (tmp_path / "log").write_text(
        "job,name,start_s,elapsed,cpus,tasks,cpu_time,request_mib,peak_mib,time limit\n" + rows
    )
    arguments = ["replay", "--policy", "lean", "--grants", str(tmp_path / "grants"), str(tmp_path / "log")]
    assert cli.dispatch(["--state", str(tmp_path / "state"), *arguments]) == 0
    assert (int((tmp_path / "grants").read_text().split()[-1].split(",")[2]) < 16) == is_cut
    assert {job.request.resources.walltime_s for job in Log(tmp_path / "log", Site())} == {7200}


@pytest.mark.parametrize("text", [pbs(), sge(), qacct()], ids=["pbs", "sge", "qacct"])
def test_import_and_simulate_take_them(tmp_path, capsys, text):
    (tmp_path / "log").write_text(text)
    (tmp_path / "nodes").write_text("name,mem_gb,cpus\na,64,8\n")

    def run(*arguments):
        assert cli.dispatch(["--state", str(tmp_path / "state"), *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert [run("import", tmp_path / "log")["new"] for _ in range(2)] == [1, 0]
    assert run("simulate", "--jobs", tmp_path / "log", "--nodes", tmp_path / "nodes")["jobs"] == 1


def test_a_job_on_several_hosts_adds_nothing_to_the_demand_of_its_namesakes(jobfit):
    def granted_after(*rows):
        jobfit.json("import", jobfit.file("log", "\n".join(["job,user,name,nodes,request,peak,start,elapsed", *rows])))
        shown = jobfit.json("explain", "--", "sbatch", "-J", "sim", "--mem=32G", "--wrap", "solve")
        return shown["granted"]["mem_reserve_mib"]

    user = getpass.getuser()
    before = granted_after(*(f"{n},{user},sim,1,32G,8G,{START + 7200 * n},3600" for n in range(4)))
    assert granted_after(f"9,{user},sim,64,2048G,512G,{START + 40000},3600") == before < 32 * GIB


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("further", [12, 60])
def test_a_table_with_many_whole_numbers_is_not_taken_for_grid_engines_file(read, separator, further):
    titles = ["name", "elapsed_s", "peak_mib", *(f"extra_{n}" for n in range(further))]
    (job,) = read("\n".join(map(separator.join, [titles, ["fit", "60", "5", *["1"] * further]])))
    assert (read.log.format, job.name, job.peak_mib) == ("csv", "fit", 5)
