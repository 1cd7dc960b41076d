"""Each target takes any bytes, and raises only for a fault of jobfit's: any error but the ones that it documents."""

import base64
import contextlib
import functools
import json
import os
import sqlite3
import tempfile
from dataclasses import replace
from pathlib import Path

from esub.pipeline import Pipeline
from esub.request import Unreadable
from esub.scheduler.registry import of_operation
from esub.settings import VERSION, Settings
from esub.signature.digests import digest
from esub.submit import answer
from jobcache.shared_fs import spool
from jobcache.shared_fs.snapshot import JobHistory
from jobcache.store import intake, learner, schema
from jobcore import codec
from jobcore.errors import InputError
from jobcore.records import Action, Fault, NodeState, Origin, Pin, Reruns, Tuned, Usage
from jobcore.service import wire
from jobcore.site.model import ServerType, Site
from jobcore.tag import Tag, seal_json
from jobfit.client.hook_emulation import read_submission, submit
from jobfit.client.service_client import plain_transport
from jobfit.logs.log import Log
from jobfit.report.figures import Figures
from support import costly
from support.deciding import ALICE, KEY, decide, knowing, made_up_run, policy_of
from support.other_logs import pbs, qacct, sge, sge_json
from support.rig import ROOT
from support.updates import BJOBS

FINDS = Path(__file__).parent / "finds"
SITE = Site(server_types=(ServerType("default", ("n*",), features=("nvme",)),))
POLICY = """
rules:
  - {reservation: optimal, walltime: planned, defaults: {walltime: 1h}}
  - {match: {queue: r*}, ratio: {memory_per_cpu: 1GiB}, memory_limit: reservation}
  - {match: {queue: r*}, max: {cpus: 64, hosts: 1}, over_max: clamp}
  - {match: {queue: s*}, reservation: strip, memory_limit: strip}
  - {match: {queue: r*}, ratio: {cpus_per_gpu: 2}, max: {gpus: 2}, min: {memory: 9MiB, cpus: 2}, over_max: clamp}
  - {match: {queue: [r*, p*]}, set: {constraint: a, licences: "l:2", project: "{project}_x", admin_comment: b}}
  - {match: {queue: p*, granted: {memory: {max: 1GiB}}}, set: {queue: ratio, exclusive: false}}
  - {match: {cpus_per_gpu: {min: 9}, constraint: "*x"}, unless: {given: tasks, workdir: /a/*}, reject: Never.}
  - {match: {cpus_per_host: {min: 9}, licences: m}, require: [gpu_type], warn: Mind.}
"""
KNOWLEDGE = knowing(300, input_mib=10.0)
PIPELINE = Pipeline(Settings(VERSION, SITE, policy_of(POLICY)), KEY, lambda uid, signature: KNOWLEDGE)


def decided(message):
    """The reply must survive the wire."""
    reply = answer(PIPELINE, ALICE, message).reply
    assert wire.unpack(wire.pack(reply)[wire.HEADER :]).keys() == reply.keys()


def text_of(data):
    return os.fsdecode(data.replace(b"\0", b""))


def requirements(data):
    for queue in ("plain", "ratio", "strip"):
        decided(costly.lsf(RES_REQ=text_of(data), QUEUE=queue, NUM_PROCESSORS=2, MAX_NUM_PROCESSORS=2))


def options(data):
    line, _, script = text_of(data).partition("\n")
    for command in ("bsub", "sbatch", "srun"):
        with contextlib.suppress(Unreadable, InputError):
            # No word names a file that exists, so that the target reads none.
            words = line.replace("/", "|").replace("..", ".").split(" ")
            submission = read_submission([command, *words], SITE, {}, lambda: script)
            submit(submission, plain_transport(PIPELINE, ALICE), dry=True)


def shell(data):
    script, _, inner = text_of(data).partition("\f")
    decided({**costly.slurm(script), "file./w/a.sh": inner, "argument.1": "a.dat"})


def protocol(data):
    message = wire.unpack(data)
    if of_operation(message.get("op", "")):
        decided(message)


def tag(data):
    """As it is, as the JSON of a tag that this site sealed, and as that of a hint."""
    assert Tag.open(text_of(data), KEY, ALICE.uid) is None
    sealed = seal_json(data.decode("utf-8", "ignore"), KEY)
    decided(costly.slurm(**{"env.JOBFIT_TAG": sealed}))
    decided(costly.slurm(**{"env.JOBFIT_HINT": f":{digest('solve')}.{base64.b64encode(data).decode()}"}))


_STORE = sqlite3.connect(":memory:")
schema.upgrade(_STORE, Path("memory"))


def batch(data):
    """What the collector lets in can be stored, learned from, decided on and reported."""
    header = b'{"jobfit_spool": 1, "records": 0}\n'
    records = [spool.record_of(entry) for entry, _ in spool.parse_batch(header + data, Path()).entries]
    writer, figures = intake.Writer(_STORE), Figures(SITE, 1024, 3)
    try:
        with contextlib.suppress(ValueError, sqlite3.IntegrityError):  # the collector sets such a record aside
            for record in records:
                writer.add(record)
            writer.finish()
        for uid, signature in _STORE.execute("SELECT * FROM stale_signatures").fetchall():
            json.loads(codec.dumps(learner.knowledge_of(_STORE, uid, signature)), parse_constant=int)
        for (body,) in _STORE.execute("SELECT body FROM runs"):
            figures.add(JobHistory(codec.loads(type(_RUN), body)))
        json.dumps(figures.to_json([]), allow_nan=False)
    finally:
        _STORE.rollback()


def tables(data, kind=None):
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(InputError):
        file.write(data)
        file.flush()
        list(Log(Path(file.name), SITE, format=kind))


TARGETS = {
    **{target.__name__: target for target in (requirements, options, shell, protocol, tag, batch, tables)},
    **{kind: functools.partial(tables, kind=kind) for kind in ("pbs", "sge")},
}

_RUN = made_up_run(
    100, 1e9, input_mib=5.0, reruns=Reruns(60, 30, 10), timeline=((0.5, 80),), actions=(Action(1, "a", "b"),)
)
_RECORDS = (
    [
        replace(_RUN, id=str(n), input_mib=n + 1.0, usage=Usage(0, 9.0, demand_mib=n * 50.0, hot_mib=5.0))
        for n in range(6)
    ],
    [_RUN, replace(_RUN, part="2", hosts=("n2",), leads=False, resident_cap_mib=50)],
    [replace(_RUN, imported=Origin("csv", "solve", 1e9)), Pin(1, 1000, "ab", 5), Fault(1, "n1", "hook-failed", 2)],
    [_RUN, Tuned(2e9, 1000, "ab" * 8, "default", 50, 4, 100.0, 0.1), NodeState(1, "n1", "default", "no swap")],
    [decide("bsub -M 4000 solve").decision],
)
_TAG = decide("sbatch --mem=4000 --wrap solve", knowledge=KNOWLEDGE).environment["JOBFIT_TAG"]
_UPDATE = {"job.min_mem_per_cpu": "5", "job.admin_comment": "jobfit-memory=9:cpus:1:0:raise", "new.min_cpus": "9"}
_CASES = ROOT / "tests/cases"


def _lines(records):
    with tempfile.TemporaryDirectory() as directory:
        return spool.write_batch(Path(directory), records).read_bytes().partition(b"\n")[2]


SEEDS = {
    "requirements": [
        *(_CASES / "lsf-captures/resreq-accepted.txt").read_bytes().splitlines(),
        b"select[mem>4G && hname=='n1' && nvme] rusage[mem=4G/task:lic=1:duration=5] span[ptile=1] affinity[core(2)]",
        b"select[(a || b) && x] rusage[mem=9:ngpus_physical=4/task:gmodel=k#2G,l=1] span[hosts=1]",
        b"2*{rusage[mem=5]} + 1*{rusage[mem=6||mem=7]}",
    ],
    "options": [
        b"-n 2,4 -M 4G -W 1:30 -q ratio -R span[hosts=1] -J a[1-3] -hl solve",
        b"-N1-2 -n4 --mem-per-cpu=1G -t 1-2:3 --gres=gpu:a:2 -p ratio -w n[1-2] --wrap solve : -c2",
        b"-q ratio -gpu num=4/task:gmodel=a -n 2 -P p solve",
        b"-p plain -G a:4 --cpus-per-gpu=1 --exclusive -C a|x -L m:2 -A p --switches=1@5 --wrap solve",
        b"-q strip\n#!/bin/sh\n#SBATCH --mem=1G -c 2\n#BSUB -M 5\n"
        b"#PBS -l nodes=1:ppn=2,mem=1gb,walltime=1:00:00\nsolve",
    ],
    "shell": [
        b'#!/bin/sh\n#JOBFIT rerun checkpoint=1m\nA="java -Xmx2g"; cd /w; $A x <<E\nE\n'
        b"./a.sh $1 | srun -n2 b\fsort -S 1G $1",
        b"singularity exec a.sif python3 -c 'x=1' --seed=3; eval `b`; snakemake --allowed-rules a --snakefile s",
        b"### name: 'A:B'\nnxf_x /w/.command.sh; _toil_worker CWLJob; node --max-old-space-size=9",
    ],
    "protocol": [
        wire.pack(message)[wire.HEADER :]
        for message in (
            costly.slurm(**{"job.num_tasks": "4", "job.tres_per_node": "gpu:2", "job.admin_comment": "{}"}),
            costly.slurm(**{"env.JOBFIT_PROBE": "100:swap:default", "env.JOBFIT_RERUN": "checkpoint=1m"}),
            costly.slurm(**{"sets_text": "1", "job.partition": "ratio", "job.tres_per_task": "cpu=1,gres/gpu:a=3"}),
            {"op": "slurm-update", "job.min_cpus": "4", "job.pn_min_cpus": "2", "job.partition": "ratio", **_UPDATE},
            {"op": "lsf", "parm": 'LSB_SUB_MODIFY=Y\nLSB_SUB_QUEUE="ratio"\n', "job": BJOBS.replace("{user}", "alice")},
            {"op": "slurm-hint", "wrap": "solve a.b", "sizes_files": "1", "size./a.b": "5", "job.work_dir": "/"},
            *({"op": "lsf", "parm": os.fsdecode(path.read_bytes())} for path in _CASES.glob("lsf-captures/*.parm")),
        )
    ],
    "tag": [
        base64.urlsafe_b64decode(_TAG.split(".")[1] + "=="),
        b'{"digest":"d","label":"a","programs":["a"],"floor_mib":5,"input_mib":1.5,"rerun":"yes","own_name":"x"}',
    ],
    "batch": list(map(_lines, _RECORDS)),
    "pbs": [
        pbs("nodes=2:ppn=4:gpus=2+a pmem=1gb walltime=1:00:00", "a/0-3+b/0,2", 271).encode(),
        pbs("select=2:ncpus=8:mpiprocs=2 ncpus=16 ngpus=2 place=excl", "a/0*8", -27, "R").encode(),
        pbs("procs=2", more="exec_gpus=a/0 Resource_Request_2.0=-L tasks=2:memory=4GB").encode(),
    ],
    "sge": [
        (sge(pe="mpi:2", task="1.n2") + sge("-l mf=1g,gpu=1,excl=1", ends="37:137")).encode(),
        sge(tail=":NONE:a@b:5:0:login:/w:qsub fit:3600.1:0").encode(),
        qacct("2.000MB", "3.000GB", unit="s").encode(),
        sge_json().encode(),
    ],
    "tables": [
        (_CASES / "lsf-captures/lsb.acct.txt").read_bytes()[:4000],
        b"JobID|User|JobName|State|Submit|Elapsed|ReqMem|MaxRSS|NCPUS|NNodes\n"
        b"1|a|x.sh|COMPLETED|2026-01-02T03:04:05|1-02:03:04|4Gn||2|1\n1.batch||batch|COMPLETED||02:03||5K|2|1\n",
        b"JobID|State|Start|Elapsed|Timelimit|NNodes|NTasks|ReqMem|MaxRSS|SubmitLine\n1.0|F|9|5||2|4||5K|\n"
        b"1|CA|1|5|2:00|2||1G||sbatch -Hc2 --export=A=1 --wrap a -t 2 --mem=1G --nodes 2\n"
        b"1|CD|8|5|2:00|2||1G||sbatch -J a -n1 : --mem=0 ./a/b.sh c\n",
        b"name,nodes,tasks,gpus,time_limit,elapsed,peak_mib\na,n[1-2],4,gpu:2,1h,5,5\n",
        b"s\th:m:s\tmax_rss\tresources\n9\t0:00:09\t5\t{'tasks': 4, 'mem': '8GB', 'runtime': 5}\n",
        b"job;signature;elapsed (h);end;peak_mib;request\n1;a;1,5;01.02.2026 10:00;100;4 GB\n",
        b"task_id\tname\tstatus\tsubmit\trealtime\tpeak_rss\tmemory\n"
        b"1\tA (x)\tCOMPLETED\t2026-01-02 03:04:05.6\t1m 3s\t1.5 GB\t2 GB\n",
        b"; UnixStartTime: 1000000000\n1 0 5 60 2 50 1024 2 100 2048 1 3 1 7 1 1 -1 -1\n",
    ],
}
