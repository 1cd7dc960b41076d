"""Reads the output of sacct, in which a job's row has its request and its steps' rows have the peaks.

A job's request is what Slurm allocated, by AllocTRES and NCPUS. Its kind is the command of --wrap, or else the
Snakemake rule in Comment, or else its name and directory. `replay` also tells scripts, arguments and --export apart.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from esub.request import Request
from esub.signature import imported
from esub.signature.arguments import mask_place
from esub.signature.digests import digest
from esub.signature.identify import Identity
from esub.signature.variables import EXPORTS, read_exports
from jobcore import codec
from jobcore.records import Ending
from jobfit.logs.formats import sacct_rows
from jobfit.logs.formats.sacct_order import BATCH, Group, Grouper
from jobfit.logs.formats.sacct_steps import StepReader, hosts_of, job_peak_mib
from jobfit.logs.formats.submit_line import Asks, read_submit_line
from jobfit.logs.identities import by_command, by_name, by_rule
from jobfit.logs.past_job import NEVER_RAN, UNFINISHED, Entry, PastJob, Skipped, steady_profile, timing, with_work
from jobfit.logs.tables.layout import Cell
from jobfit.logs.tables.table import SPACES, Cells, Header, Row, Table

SHORTEST_S = 30  # Slurm's usual time between samples
NO_STEPS = "no row of a step, and so no peak; run sacct without -X (--allocations)"
NO_TASKS = "a step that may have had several tasks counts as one, so the peak may be far too low; add NTasks"
UNCOUNTED = "the log does not say how many tasks its steps had"
TOO_SHORT = "too short for Slurm's sampling"
NO_STATE = "taken as completed, since the column State is missing"
CUT_NAME = "a name that is cut short, so that different jobs may count as one kind; run sacct with -P"
SIZED = "went through jobfit, so what counts as the request may be lowered already; see `jobfit report`"
_SHOWN = {"gpus": "tres", "gpu_type": "tres", **{key: key for key in ("project", "qos", "constraint", "wckey")}}
_ID = re.compile(r"(?:line-)?\d+(?:_\d+|_\[[^\]]*\]?|\+\d+)?", re.A)
_RULE = re.compile(r"rule_(\w+?)(?:_wildcards_(.*))?", re.S)  # the comment of Snakemake's Slurm executor
_MINUTES = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,2})", re.A)
_SECONDS = re.compile(r"\d{1,2}(?:[.,]\d{1,9})?", re.A)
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


class _Kind(NamedTuple):
    """What the jobs of an array, and others that were submitted alike, have in common."""

    request: Request
    identity: Identity
    name: str
    arguments: str
    imported_as: str
    has_script: bool
    remarks: tuple[str, ...]


def read_sacct(table: Table, cluster: sacct_rows.Cluster) -> Iterator[Entry]:
    """Yield each job with the peak of its steps, and a `Skipped` for each row that cannot be used."""
    read = _Reader(table, cluster).job
    for group in Grouper(table):
        yield read(group) if isinstance(group, list) else group


class _Reader:
    """Reads the jobs of one table. Cells that repeat from job to job are parsed once."""

    def __init__(self, table: Table, cluster: sacct_rows.Cluster) -> None:
        notation, often = table.notation, functools.lru_cache(maxsize=1 << 14)
        self._table, self._cluster, self._steps = table, cluster, StepReader(table)
        self._shows, self._state_at = frozenset(k for k in _SHOWN if _SHOWN[k] in table.columns), table.place("state")
        self._remarks: tuple[str, ...] = () if "state" in table.columns else (NO_STATE,)
        self._own = table.getter("user", "uid", "submit", "start", "end", "elapsed", "cpu_time", "peak", "total")
        self._of_kind = table.getter("name", "directory", "line", "comment", "admin_comment", *sacct_rows.KEYS)
        self._kind, self._request = functools.lru_cache(maxsize=1024)(self._read_kind), often(self._read_request)
        self._submit = functools.lru_cache(maxsize=16)(table.reader("submit", notation.time))
        self._start, self._end = table.reader("start", notation.time), table.reader("end", notation.time)
        self._elapsed = often(table.reader("elapsed", notation.seconds))
        self._uid = often(table.reader("uid", lambda text, _: notation.count(text)))
        self._cpu_time = table.reader("cpu_time", _cpu_seconds)

    def job(self, group: Group) -> Entry:
        """Return the job of these rows. One bad step spoils it, since the others would understate it."""
        line, job_id, cells = group[0]
        try:
            if self._table.header.spans:
                group = [(at, name, self._without_cut_lists(each)) for at, name, each in group]
                cells = group[0][2]
            if not _ID.fullmatch(job_id):
                raise ValueError(f'"{job_id[:40]}" is not a job id')
            if (ending := _ending(self._state(cells))) is None:
                return Skipped(line, UNFINISHED, bad=False)
            user, uid, submit, start, end, elapsed, cpu_time, peak, total = self._own(cells)
            submitted, started, ended = self._submit(submit), self._start(start), self._end(end)
            if "[" in job_id or (started is None and start):
                return Skipped(line, NEVER_RAN, bad=False)
            elapsed_s, submitted, started, ended = timing(submitted, started, ended, self._elapsed(elapsed))
            request, identity, name, arguments, imported_as, has_script, remarks = self._kind(self._of_kind(cells))
            number, profile = self._uid(uid), steady_profile(self._cpu_time(cpu_time), elapsed_s)
            hosts, read_step, steps, may_be_larger = hosts_of(request), self._steps.read, [], False
            peak_mib = job_peak_mib([read_step("", cells, hosts)], 0, request) if peak or total else None
            for line, step_name, cells in group[1:]:  # noqa: B007 - an error names this line
                steps.append(step := read_step(step_name, cells, hosts))
                has_script, may_be_larger = has_script or step_name == BATCH, may_be_larger or step.may_be_larger
                if cells[self._state_at].startswith(("O", "o")):  # out of memory
                    ending = Ending.SCHEDULER_LIMIT
            if steps:
                peak_mib = max(job_peak_mib(steps, elapsed_s, request) or 0, peak_mib or 0) or None
        except ValueError as error:
            is_cut = self._table.header.spans and any(text.endswith("+") for text in cells)
            return Skipped(line, f"{error}; a + marks a value that is cut short, so add -P" if is_cut else str(error))
        if steps and not has_script:
            request = codec.changed(request, interactive=True)
        if "+" in job_id:
            request = codec.changed(request, keeps_request="it is part of a heterogeneous job")
        if identity.label == "unknown" and "_" in job_id and not request.work.text:
            identity = _of_array(job_id.partition("_")[0])
        if may_be_larger or not (steps or peak_mib):
            remarks = (*remarks, NO_TASKS if may_be_larger else NO_STEPS)
        doubt = TOO_SHORT if elapsed_s < SHORTEST_S else UNCOUNTED if may_be_larger else None
        run = (job_id, user, request, identity, ending, peak_mib, elapsed_s, submitted, started, ended, number, name)
        return PastJob._make(run + (doubt, profile, "", self._shows, arguments, remarks, imported_as))  # noqa: RUF005

    def _state(self, cells: Cells) -> str:
        if self._state_at >= 0:
            return cells[self._state_at]
        return "COMPLETED" if cells[self._table.place("exit")] in ("", "0:0") else "FAILED"

    def _without_cut_lists(self, cells: Cells) -> Cells:
        """Keep only the whole entries of each list that a fixed width has cut short. A job can do without the rest."""
        whole = list(cells)
        for key in ("tres", "allocated", "total", "line", "comment"):
            at = self._table.place(key)
            if cells[at].endswith("+"):
                whole[at] = "" if key in ("line", "comment") else cells[at].rpartition(",")[0]
        return whole

    def _row(self, asked: Sequence[str], **more: str) -> Row:
        return Row(dict(zip(sacct_rows.KEYS, asked), **more), self._table.columns, self._table.notation)

    def _read_request(self, asked: tuple[str, ...], asks: Asks) -> Request:
        return sacct_rows.read_request(self._row(asked), asks, self._cluster)

    def _read_kind(self, cells: tuple[str, ...]) -> _Kind:
        (name, directory, line, comment, admin_comment), asked = cells[:5], cells[5:]

        def agrees(option: str, value: str) -> Optional[bool]:
            return sacct_rows.agrees(self._row(asked, name=name, directory=directory), option, value)

        typed = read_submit_line(line, (name, directory, comment), agrees)
        exports = ((EXPORTS, typed.exports),) if typed.exports and typed.wrapped else ()
        request = with_work(self._request(asked, typed.asks), typed.wrapped, directory, name, exports)
        identity = by_command(request) if typed.wrapped else by_name(name, directory)
        if not identity.in_workflow and (rule := _RULE.fullmatch(comment)):
            identity = by_rule(rule[1], directory, rule[2] or "")
        remarks = self._remarks
        if name.endswith("+") and self._table.header.spans:
            remarks += (CUT_NAME,)
        if "jobfit=" in admin_comment:
            remarks += (SIZED,)
        if typed.wrapped or identity.in_workflow:
            return _Kind(request, identity, "", "", "", line.startswith("sbatch"), remarks)
        arguments = typed.arguments
        if typed.exports:
            arguments = " ".join([*map("=".join, read_exports(typed.exports).items()), arguments]).rstrip()
        by_script = _with_script(identity, typed.script, name, directory)
        imported_as = "" if by_script is identity else identity.digest
        return _Kind(request, by_script, name, arguments, imported_as, line.startswith("sbatch"), remarks)


@functools.lru_cache(maxsize=256)
def _ending(text: str) -> Optional[Ending]:
    """Return how a job in this state has ended, or None if it has not."""
    state = text.upper().partition(" ")[0]
    if state not in _ENDINGS and state not in _UNFINISHED:
        raise ValueError(f'"{state[:40]}" is not a state of a Slurm job')
    return _ENDINGS.get(state)


def _cpu_seconds(text: str, unit: object) -> float:
    """Parse TotalCPU, which is [days-][hours:]minutes:seconds, with a fraction where there are no hours."""
    minutes, _, seconds = text.rpartition(":")
    if (whole := _whole_minutes(minutes)) is None or not _SECONDS.fullmatch(seconds):
        raise ValueError(f'"{text[:40]}" is not a time such as 01:02:03 or 02:03.456')
    return 60 * whole + float(seconds.replace(",", "."))


@functools.lru_cache(maxsize=4096)
def _whole_minutes(text: str) -> Optional[int]:
    parts = _MINUTES.fullmatch(text)
    return sum(unit * int(part) for unit, part in zip((1440, 60, 1), parts.groups("0"))) if parts else None


@functools.lru_cache(maxsize=256)
def _of_array(array: str) -> Identity:
    return Identity(imported.of_kind(f"array {array}"), "an array")


def _with_script(named: Identity, script: str, name: str, directory: str) -> Identity:
    """Return an identity that tells apart the scripts which run under one name, as the hooks do."""
    if script in ("", name) or named.unlearnable:
        return named
    path = _path_of(script, directory)
    is_named_after_it = name == path or name.rstrip("0123456789_-") == path.rpartition(".")[0]
    return named if is_named_after_it else codec.changed(named, digest=_with_path(named.digest, path))


def _path_of(script: str, directory: str) -> str:
    """Return a script's path, from the job's directory if it lies there."""
    return posixpath.normpath(script).removeprefix(f"{directory}/") if "/" in script else script


@functools.lru_cache(maxsize=1 << 14)
def _with_path(of_name: str, path: str) -> str:
    return digest(of_name, mask_place(path))
