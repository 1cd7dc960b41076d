"""The columns of sacct's output: what jobfit calls them, and what each may hold."""

from __future__ import annotations

import re

from jobfit.logs.tables.table import SPACES, Header
from jobfit.logs.tables.unquoted import Cell

FORMAT = (
    "JobID,User,Account,Partition,JobName,WorkDir,State,Submit,Start,End,Elapsed,AdminComment,NCPUS,ReqCPUS,NNodes"
    ",NTasks,ReqMem,MaxRSS,AveRSS,TotalCPU,ReqTRES,AllocTRES,QOS,Timelimit,Comment,SubmitLine"
)
COMMAND = f"sacct -a -P -o {FORMAT}"
NAMES = {
    **{"job": "jobid jobidraw", "peak": "maxrss", "state": "state", "user": "user", "uid": "uid"},
    **{"project": "account", "queue": "partition", "name": "jobname", "directory": "workdir", "line": "submitline"},
    **{"submit": "submit", "start": "start", "end": "end", "elapsed": "elapsedraw elapsed", "exit": "exitcode"},
    **{"cpus": "ncpus alloccpus", "asked_cpus": "reqcpus", "hosts": "nnodes allocnodes reqnodes", "tasks": "ntasks"},
    **{"memory": "reqmem", "tres": "reqtres alloctres", "allocated": "alloctres", "exclusive": "exclusive"},
    **{"walltime": "timelimit", "minutes": "timelimitraw", "total": "tresusageintot", "mean_peak": "averss"},
    **{"cpu_time": "totalcpu", "qos": "qos", "constraint": "constraints", "wckey": "wckey", "comment": "comment"},
    "admin_comment": "admincomment",
}
_FREE = frozenset(
    """jobname workdir submitline comment admincomment systemcomment constraints extra wckey stdin stdout stderr
    container licenses reason reservation""".split()
)
_LISTS = re.compile(r".*tres.*|nodelist|partition|flags")  # whose parts are separated by commas
_NOTHING = r"\s*$"
_STATES = "COMPLET|CANCELL|FAILED|TIMEOUT|OUT_OF|NODE_F|PREEMPT|REQUEUE|RUNNING|PENDING|SUSPEND|BOOT_F|DEADLINE|RE[VS]"
_STARTS = {
    title: re.compile(pattern, re.A)
    for titles, pattern in (
        ("jobid jobidraw", r"\s*\d+(?:_\d+|_\[[^\]]*\]?|\+\d+)?(?:\.\w+(?:\+\d+)?)?\s*$"),
        ("state", rf"(?i:\s*(?:{_STATES})[A-Z_]*\+?(?: by \S+)?\s*$)|{_NOTHING}"),
        ("submit start end eligible", rf"\s*(?:\d{{2}}|Unknown|None)|{_NOTHING}"),
        ("elapsed elapsedraw totalcpu cputime exitcode", rf"\s*(?:\d[\d:.-]*|INVALID)?{_NOTHING}"),
        (
            "ncpus alloccpus reqcpus nnodes ntasks uid maxrss averss reqmem",
            rf"\s*(?:\d[\d.]*[A-Za-z?]{{0,2}})?{_NOTHING}",
        ),
        ("reqtres alloctres tresusageintot", rf"\s*[\w/:]+=|{_NOTHING}"),
        ("workdir", rf"\s*/|{_NOTHING}"),
        ("submitline", rf"\s*\S*(?:sbatch|srun|salloc)\b|{_NOTHING}"),
    )
    for title in titles.split()
}


def cells_of(header: Header) -> list[Cell]:
    """What each column may hold, by which a row is divided when users' text has the separator in it."""
    titles = [re.sub(r"\W", "", title.lower()) for title in header.titles]
    free = {*_FREE, *["state"] * (header.separator == SPACES)}  # as in `CANCELLED by 1001`
    free.update(filter(_LISTS.fullmatch, titles) if header.separator == "," else ())
    return [Cell(title in free, _STARTS.get(title)) for title in titles]
