"""Reads logs that name no scheduler: a plain table of jobs, Nextflow's traces and Snakemake's benchmarks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Optional, TypeVar

from esub.request import Work
from esub.signature import imported
from esub.signature.identify import Identity
from jobcache.learning.cpu_profile import Profile
from jobcore import codec
from jobcore.records import Ending
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.site.hostlist import expand_hosts
from jobcore.site.model import Site
from jobfit.logs.formats.neutral import Asked, neutral_request
from jobfit.logs.identities import by_command, by_name, by_rule, by_step
from jobfit.logs.past_job import (
    SEVERAL_HOSTS,
    UNFINISHED,
    Entry,
    PastJob,
    Skipped,
    checked_mib,
    steady_profile,
    timing,
)
from jobfit.logs.tables.lines import Lines
from jobfit.logs.tables.table import Column, Header, Row
from jobfit.logs.tables.values import NO_TIME_LIMIT, CellFormat

T = TypeVar("T")
NAMES = {
    "job": "jobid job id taskid",
    "user": "user username owner",
    "queue": "queue partition",
    "project": "project account",
    "kind": "signature process namestem kind tool",
    "command": "command cmd",
    "name": "name jobname",
    "directory": "workdir cwd directory",
    "cpus": "cpus ncpus cores slots reqcpus alloccpus numcpus ncores",
    "hosts": "nodes nnodes numnodes nodecount allocnodes reqnodes hosts nhosts",
    "tasks": "tasks ntasks numtasks ranks mpiranks mpiprocs",
    "task_cpus": "cpuspertask threadspertask",
    "walltime": "timelimit walltimelimit runlimit requestedwalltime reqwalltime walltimereq reqduration walltime",
    "gpus": "gpus ngpus gpu numgpus gpucount reqgpus gpusreq allocgpus",
    "memory": "request requested reqmem memreq memrequest requestedmem requestedmemory reservation memory mem",
    "peak": "peak demand peakrss maxrss maxmem peakmem peakmemory maxmemory memused usedmem",
    "input": "input inputsize",
    "submit": "submit submitted submittime",
    "start": "start started starttime",
    "end": "end ended endtime finish finished finishtime complete",
    "elapsed": "elapsed runtime realtime duration",
    "cpu_time": "cputime totalcpu cpuused",
    "cpu_pct": "%cpu cpu% cpupercent",
    "status": "status state stat jobstatus jobstate",
    "exit": "exit exitcode exitstatus returncode rc",
    "reason": "term reason",
}
NEXTFLOW_NAMES = {
    **{name: name for name in ("hash", "process", "name", "status", "exit", "cpus", "memory", "queue", "duration")},
    **{"job": "taskid", "native": "nativeid", "peak": "peakrss", "elapsed": "realtime", "walltime": "time"},
    **{"submit": "submit", "start": "start", "end": "complete", "cpu_pct": "%cpu", "gpus": "accelerator"},
}
_SHOWN = {key: key for key in ("queue", "project", "memory", "walltime", "gpus")}
_UNFINISHED = frozenset("new submitted pending pend running run queued suspended".split())
_ENDINGS = {
    word: ending
    for words, ending in (
        ("completed complete done cached ok success succeeded successful finished", Ending.COMPLETED),
        ("failed fail failure exit exited error", Ending.FAILED),
        ("aborted cancelled canceled killed preempted node_fail", Ending.SIGNALLED),
        ("timeout term_runlimit", Ending.WALLTIME),
        ("oom out_of_memory term_memlimit", Ending.SCHEDULER_LIMIT),
    )
    for word in words.split()
}
_KILLED = "137"  # by SIGKILL, which nf-core too takes for a lack of memory
SNAKEMAKE_NAMES = {
    **{"elapsed": "s", "clock": "hms", "peak": "maxrss", "cpu_time": "cputime", "cpu_pct": "meanload"},
    **{"rule": "rulename", "wildcards": "wildcards", "cpus": "threads", "resources": "resources"},
}
_RESOURCE = re.compile(r"""(\w{1,40})['"]?: ['"]?(\d[\d.]{0,12}(?: ?[KMGT]i?B?\b)?)""", re.I | re.A)


def with_status(lines: Lines, header: Header) -> tuple[Header, Optional[str]]:
    """Find a column of outcomes that goes by another name. Return the header with it, and a note for the user."""
    if header.columns.keys() & {"status", "exit"} or not header.unused:
        return header, None
    rows = [header.split(line) for number, line in lines.head if number > header.line]
    used = {column.position for column in header.columns.values()}
    for at, title in enumerate(header.titles):
        words = [row[at].strip().lower().partition(" ")[0] for row in rows if at < len(row) and row[at].strip()]
        if at not in used and 2 * sum(word in _ENDINGS or word in _UNFINISHED for word in words) > len(words):
            columns = {**header.columns, "status": Column(title.strip(), at)}
            return replace(header, columns=columns), f'the column "{title.strip()[:40]}" is taken as the status'
    unused = ", ".join(header.unused[:8])
    return header, f"every job counts as completed, since no column is named status; not used: {unused}"


def _ending(row: Row) -> Ending:
    status, code = row.text("status").lower().partition(" ")[0], row.text("exit")
    if status and status not in _ENDINGS:
        raise ValueError(f'"{status[:40]}" is not a status; write completed, failed, cancelled, timeout or oom')
    ending = _ENDINGS.get(status, Ending.COMPLETED if code in ("", "0", "0:0") else Ending.FAILED)
    if ending is not Ending.FAILED:
        return ending
    return Ending.SCHEDULER_LIMIT if code == _KILLED else _ENDINGS.get(row.text("reason").lower(), ending)


@functools.lru_cache(maxsize=4096)
def _by_kind(kind: str, directory: str) -> Identity:
    return Identity(imported.of_kind(kind, directory), "a named job", portable=imported.of_kind(kind) if kind else None)


def _cpu_profile(row: Row, elapsed_s: float) -> Profile:
    """Return a job's CPU profile from its use in percent of one CPU, or else from its CPU time."""
    percent = row.read("cpu_pct", lambda text: row.notation.amount(text.rstrip("% ")))
    if percent is not None:
        return ((percent / 100, elapsed_s),) if percent and elapsed_s else ()
    return steady_profile(row.seconds("cpu_time"), elapsed_s)


def _gpus(row: Row) -> int:
    """Return a job's GPUs, from a number or from Slurm's notation, such as gpu:a100:2. A model's name counts none."""
    return gpus_in(row.text("gpus")) or _if_readable(row.count, "gpus") or 0


def _asked(row: Row) -> Asked:
    hosts = _if_readable(row.count, "hosts") or _count_hosts(row.text("hosts"))
    tasks = row.count("tasks")
    return Asked(
        row.count("cpus") or (tasks or 1) * (row.count("task_cpus") or 1),
        checked_mib(row.mib("memory", None)),
        None if row.text("walltime").lower() in NO_TIME_LIMIT else row.seconds("walltime"),
        hosts,
        tasks,
        _gpus(row),
        row.text("queue"),
        row.text("project"),
    )


def _count_hosts(names: str) -> int:
    """Return the number of hosts in a cell that lists them."""
    return len(set(expand_hosts(",".join(names.split())))) or 1


def plain_job(row: Row, line: int, site: Site) -> Entry:
    """Read a row of a plain table."""
    if row.text("status").lower() in _UNFINISHED:
        return Skipped(line, UNFINISHED, bad=False)
    times = timing(*row.times(), row.seconds("elapsed"))
    asked, peak, size = _asked(row), checked_mib(row.mib("peak", None)), checked_mib(row.mib("input", None))
    kind, name, directory = row.text("kind"), row.text("name"), row.text("directory")
    work = Work(row.text("command") or None, cwd=directory, name=name or kind)
    request = codec.changed(neutral_request(site, asked), work=work)
    if work.text and not kind:
        identity, name = by_command(request, row.text("user")), ""
    else:
        identity = by_name(name, directory) if name and not kind else _by_kind(kind, directory)
    if size:
        identity = codec.changed(identity, input_mib=size)
    shown = kind or name
    if shown and directory:
        shown += f" in {directory}"
    return PastJob(
        row.text("job") or f"line-{line}",
        row.text("user"),
        request,
        identity,
        _ending(row),
        peak,
        *times,
        name=shown,
        doubt=SEVERAL_HOSTS if asked.hosts > 1 else None,
        cpu_profile=_cpu_profile(row, times[0]),
        shows=row.shown(_SHOWN),
    )


def _if_readable(read: Callable[..., Optional[T]], *arguments: object) -> Optional[T]:
    """Read a value that a job can do without, or return None. Nextflow writes negative times where clocks differ."""
    try:
        return read(*arguments)
    except ValueError:
        return None


def nextflow_job(row: Row, line: int, site: Site) -> Entry:
    """Read a row of a Nextflow trace. Its `rchar` is known only after the run, and so is no input size."""
    if row.text("status").lower() in _UNFINISHED:
        return Skipped(line, UNFINISHED, bad=False)
    submitted, started, ended = row.times()
    elapsed_s = row.seconds("elapsed", "ms")
    whole_s, walltime_s = (_if_readable(row.seconds, key, "ms") for key in ("duration", "walltime"))
    if ended is None and submitted is not None and whole_s is not None:
        ended = submitted + whole_s
    ending = _ending(row)
    if elapsed_s is None and ending is not Ending.COMPLETED and (started is None or ended is None):
        elapsed_s = 0.0
    process = row.text("process") or re.sub(r" ?\(.*", "", row.text("name"))
    if not process:
        raise ValueError("it names no process")
    memory, peak = (checked_mib(row.mib(key, "b")) for key in ("memory", "peak"))
    queue = row.read("queue", str) or ""
    request = neutral_request(site, Asked(row.count("cpus") or 1, memory, walltime_s, gpus=_gpus(row), queue=queue))
    job_id = row.read("native", str) or row.text("hash") or row.text("job") or f"line-{line}"
    times = timing(submitted, started, ended, elapsed_s)
    return PastJob(
        job_id,
        "",
        request,
        by_step(process),
        ending,
        peak,
        *times,
        name=process,
        cpu_profile=_if_readable(_cpu_profile, row, times[0]) or (),
        log_id=row.text("job"),
        shows=row.shown(_SHOWN),
    )


def _asked_by_rule(row: Row) -> Asked:
    """Read a rule's threads and resources. Snakemake's executors ask for mem_mb as so many MiB."""
    text, notation = row.text("resources"), CellFormat()
    resources = dict(_RESOURCE.findall(text))

    def count(*names: str) -> int:
        return next((round(notation.amount(resources[name])) for name in names if name in resources), 0)

    hosts, gpus = count("nodes") or 1, count("gpu", "gpus", "nvidia_gpu")
    gpus = gpus or gpus_in(",".join(re.findall(r"\bgpu(?::[\w.-]+)+", text)))
    tasks = count("tasks") or count("tasks_per_node") * hosts
    cpus = (count("cpus_per_task") or row.count("cpus") or count("_cores") or 1) * (tasks or 1)
    sizes = (
        *(("mem_mb_per_cpu", "mib", cpus), ("mem_mb", "mib", hosts), ("mem_mib", "mib", hosts)),
        *(("mem_gb", "gib", hosts), ("mem", "mib", hosts), ("mem_mb_per_gpu", "mib", gpus)),
    )
    mib = next((notation.mib(resources[name], unit) * parts for name, unit, parts in sizes if name in resources), 0)
    minutes = resources.get("runtime", "")
    return Asked(cpus, checked_mib(mib), 60 * int(minutes) if minutes.isdecimal() else None, hosts, tasks or None, gpus)


def snakemake_job(row: Row, line: int, site: Site, path: Path) -> Entry:
    """Read a row of a benchmark file, which has no dates. If it names no rule, the job is known by the file's path."""
    rule = row.read("rule", str)
    times = timing(None, None, None, row.seconds("elapsed"))
    request = neutral_request(site, _asked_by_rule(row))
    identity = by_rule(rule, "", row.text("wildcards")) if rule else by_name(path.name, str(path.absolute().parent))
    peak_mib = checked_mib(row.mib("peak", "mib"))
    return PastJob(
        f"line-{line}",
        "",
        request,
        identity,
        Ending.COMPLETED,
        peak_mib,
        *times,
        name=rule or str(path),
        cpu_profile=steady_profile(row.seconds("cpu_time"), times[0]),
    )
