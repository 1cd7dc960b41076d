"""Reads the output of sacct, in which a job's row has its request and its steps' rows have the peaks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Optional

from esub.request import Request
from esub.signature import imported
from esub.signature.identify import Identity
from jobcore import codec
from jobcore.records import Ending
from jobfit.logs.formats import sacct_rows
from jobfit.logs.past_job import (
    NEVER_RAN,
    UNFINISHED,
    Entry,
    PastJob,
    Row,
    Skipped,
    by_command,
    by_name,
    by_rule,
    steady_profile,
    timing,
)
from jobfit.logs.tables.table import SPACES, Cell, Header, Table

SHORTEST_S = 30  # Slurm's usual time between samples
NO_STEPS = "no row of a step, and so no peak; run sacct without -X (--allocations), and keep its order"
NO_TASKS = "a step that may have had several tasks counts as one, so the peak may be far too low; add NTasks"
UNCOUNTED = "the log does not say how many tasks its steps had"
NO_STATE = "taken as completed, since the column State is missing"
CUT_NAME = "a name that is cut short, so that different jobs may count as one kind; run sacct with -P"
SIZED = "went through jobfit, so what counts as the request may be lowered already; see `jobfit report`"
_SHOWN = {"gpus": "tres", "gpu_type": "tres", **{key: key for key in ("project", "qos", "constraint", "wckey")}}
_OPEN_JOBS = 10_000  # the most jobs that are kept while rows of their steps may still follow
_ID = re.compile(r"\d+(?:_\d+|_\[[^\]]*\]?|\+\d+)?", re.A)
_STEP_ID = re.compile(r"([^.,\[]*)[.,](.*)", re.S)  # a spreadsheet may take it for a number, and write a comma
_RULE = re.compile(r"rule_(\w+?)(?:_wildcards_(.*))?", re.S)  # the comment of Snakemake's Slurm executor
_CPU_TIME = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,2}):(\d{1,2}(?:[.,]\d{1,9})?)", re.A)
_UNFINISHED = frozenset({"PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING", "RESIZING", "PD", "R"})
_ENDINGS = {
    **dict.fromkeys(("COMPLETED", "CD"), Ending.COMPLETED),
    **dict.fromkeys(("OUT_OF_MEMORY", "OUT_OF_ME+", "OOM"), Ending.SCHEDULER_LIMIT),
    **dict.fromkeys(("TIMEOUT", "DEADLINE", "TO"), Ending.WALLTIME),
    **dict.fromkeys(("FAILED", "F"), Ending.FAILED),
    **dict.fromkeys(("CANCELLED", "CANCELLED+", "CA", "NODE_FAIL", "PREEMPTED", "REQUEUED"), Ending.SIGNALLED),
    **dict.fromkeys(("BOOT_FAIL", "REVOKED", "SPECIAL_EXIT", "SPECIAL_E+"), Ending.SIGNALLED),
}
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
    **{"admin_comment": "admincomment", "gres": "reqgres", "allocated_gres": "allocgres"},
}
_FREE = frozenset(
    """jobname workdir submitline comment admincomment systemcomment constraints extra wckey stdin stdout stderr
    container licenses reason reservation""".split()
)
_LISTS = re.compile(r".*[tg]res.*|nodelist|partition|flags")  # whose parts are separated by commas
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
    """Return what each column may hold, by which a row is divided when users' text has the separator in it."""
    titles = [re.sub(r"\W", "", title.lower()) for title in header.titles]
    free = set(_FREE)
    if header.separator == SPACES:
        free.add("state")  # as in `CANCELLED by 1001`
    elif header.separator == ",":
        free.update(filter(_LISTS.fullmatch, titles))
    return [Cell(title in free, _STARTS.get(title)) for title in titles]


@dataclass
class _OpenJob:
    """A job whose steps may still follow."""

    job: PastJob
    row: Row
    steps: list[sacct_rows.Step] = field(default_factory=list)
    killed: bool = False

    def closed(self) -> PastJob:
        job, found = self.job, self.steps
        if not found:
            return job if job.peak_mib else job._replace(remarks=(*job.remarks, NO_STEPS))
        peak_mib = sacct_rows.job_peak_mib(found, job.elapsed_s, job.request)
        has_script = any(step.name == sacct_rows.BATCH for step in found) or self.row.text("line").startswith("sbatch")
        may_be_larger = any(step.may_be_larger for step in found)
        return job._replace(
            doubt=job.doubt or (UNCOUNTED if may_be_larger else None),
            request=job.request if has_script else codec.changed(job.request, interactive=True),
            peak_mib=max(peak_mib or 0, job.peak_mib or 0) or None,
            ending=Ending.SCHEDULER_LIMIT if self.killed else job.ending,
            remarks=(*job.remarks, NO_TASKS) if may_be_larger else job.remarks,
        )


def read_sacct(table: Table, cluster: sacct_rows.Cluster) -> Iterator[Entry]:
    """Yield each job with the peak of its steps, and a `Skipped` for each row that cannot be used."""
    jobs: dict[str, Optional[_OpenJob]] = {}  # None for a job that was skipped, along with its steps
    for line, cells in table:
        if isinstance(cells, str):
            yield Skipped(line, cells)
            continue
        row = Row(_without_cut_lists(cells) if table.header.spans else cells, table.columns, table.notation)
        job_id, step = _ids(row, jobs)
        if not step:  # a requeued job has a row for each attempt
            oldest = next(iter(jobs)) if len(jobs) >= _OPEN_JOBS else job_id
            yield from (each.closed() for each in (jobs.pop(job_id, None), jobs.pop(oldest, None)) if each)
        try:
            if not step:
                jobs[job_id] = None
                entry = _job(job_id, row, table, line, cluster)
                if isinstance(entry, Skipped):
                    yield entry
                else:
                    jobs[job_id] = _OpenJob(entry, row)
            elif job_id not in jobs:
                raise ValueError(f"the step's job {job_id[:40]} has no row before it; do not sort or filter the output")
            elif job := jobs[job_id]:
                job.steps.append(sacct_rows.read_step(step, row, job.job.request))
                job.killed |= _ENDINGS.get(_state(row)) is Ending.SCHEDULER_LIMIT
        except ValueError as error:
            is_cut = table.header.spans and any(text.endswith("+") for text in cells.values())
            yield Skipped(line, f"{error}; a + marks a value that is cut short, so add -P" if is_cut else str(error))
            if step and jobs.get(job_id):  # its other steps would understate it
                jobs[job_id] = None
    yield from (job.closed() for job in jobs.values() if job)


def _without_cut_lists(cells: dict[str, str]) -> dict[str, str]:
    """Keep only the whole entries of each list that a fixed width has cut short. A job can do without the rest."""
    cut = [key for key in ("tres", "allocated", "total", "line", "comment") if cells.get(key, "").endswith("+")]
    return {**cells, **{key: "" if key in ("line", "comment") else cells[key].rpartition(",")[0] for key in cut}}


def _ids(row: Row, jobs: dict[str, Optional[_OpenJob]]) -> tuple[str, str]:
    """Return the id of the row's job, and the name of its step, which is empty for the job's own row."""
    text, latest = row.text("job"), next(reversed(jobs), "")
    if text.endswith("+") and latest.startswith(text[:-1]) and (row.text("tasks") or row.text("peak")):
        text = f"{latest}.+"  # a fixed width has cut off the step
    if parts := _STEP_ID.fullmatch(text):
        step = parts[2].lower()
        if step.endswith("+"):  # cut short by the column's width
            names = (row.text("name").lower(), *(name for name in ("batch", "extern") if name[0] == step[0]))
            step = next((name for name in names if name in ("batch", "extern")), step)
        return parts[1], step
    # A spreadsheet saves step 71.0 as 71.
    job = jobs.get(text)
    lacks = job and any(job.row.text(key) and not row.text(key) for key in ("user", "memory", "queue"))
    return text, "0" if lacks and row.text("peak") else ""


def _state(row: Row) -> str:
    return row.text("state").upper().partition(" ")[0]


def _cpu_seconds(text: str) -> float:
    """Parse TotalCPU, which is [days-][hours:]minutes:seconds, with a fraction where there are no hours."""
    parts = _CPU_TIME.fullmatch(text)
    if parts is None:
        raise ValueError(f'"{text[:40]}" is not a time such as 01:02:03 or 02:03.456')
    return sum(unit * float(part.replace(",", ".")) for unit, part in zip((86400, 3600, 60, 1), parts.groups("0")))


def _job(job_id: str, row: Row, table: Table, line: int, cluster: sacct_rows.Cluster) -> Entry:
    has_state = "state" in table.columns
    state = _state(row)
    if not has_state:
        state = "COMPLETED" if row.text("exit") in ("", "0:0") else "FAILED"
    if not _ID.fullmatch(job_id):
        raise ValueError(f'"{job_id[:40]}" is not a job id')
    if state in _UNFINISHED:
        return Skipped(line, UNFINISHED, bad=False)
    if state not in _ENDINGS:
        raise ValueError(f'"{state[:40]}" is not a state of a Slurm job')
    submitted, started, ended = row.times()
    if "[" in job_id or (started is None and row.text("start")):
        return Skipped(line, NEVER_RAN, bad=False)
    times = timing(submitted, started, ended, row.seconds("elapsed"))
    request = sacct_rows.read_request(row, cluster)
    if "+" in job_id:
        request = codec.changed(request, keeps_request="it is part of a heterogeneous job")
    identity = _identity(job_id, request, row.text("comment"))
    remarks = {
        NO_STATE: not has_state,
        CUT_NAME: table.header.spans and request.work.name.endswith("+"),
        SIZED: "jobfit=" in row.text("admin_comment"),
    }
    return PastJob(
        job_id,
        row.text("user"),
        request,
        identity,
        _ENDINGS[state],
        sacct_rows.own_peak_mib(row, request),
        *times,
        uid=row.count("uid"),
        name="" if request.work.text or identity.in_workflow else request.work.name,
        doubt="too short for Slurm's sampling" if times[0] < SHORTEST_S else None,
        cpu_profile=steady_profile(row.read("cpu_time", _cpu_seconds), times[0]),
        shows=row.shown(_SHOWN),
        arguments="" if identity.in_workflow else sacct_rows.read_submit_line(row.text("line")).arguments,
        remarks=tuple(remark for remark, holds in remarks.items() if holds),
    )


def _identity(job_id: str, request: Request, comment: str) -> Identity:
    work = request.work
    identity = by_command(request) if work.text else by_name(work.name, work.cwd)
    if (rule := _RULE.fullmatch(comment)) and not identity.in_workflow:
        return by_rule(rule[1], work.cwd, rule[2] or "")
    if identity.label == "unknown" and not work.text and "_" in job_id:
        return Identity(imported.of_kind(f"array {job_id.partition('_')[0]}"), "an array")
    return identity
