"""Reads logs that name no scheduler: a plain table of jobs, Nextflow's traces, Snakemake's benchmarks and SWF."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional, TypeVar

from esub.request import Placement, Request, Work
from esub.signature import imported
from esub.signature.identify import Identity
from jobcache.learning.cpu_profile import Profile
from jobcore import codec
from jobcore.records import Ending
from jobcore.resources import ABSENT, MemoryBasis, Notation, Resources
from jobcore.schedulers.slurm_gres import gpus_in
from jobcore.schedulers.traits import LSF, SLURM
from jobcore.site.model import Site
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
    by_step,
    checked_mib,
    steady_profile,
    timing,
)
from jobfit.logs.tables.lines import Lines
from jobfit.logs.tables.table import Column, Header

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
    "cpus": "cpus ncpus cores tasks slots",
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
_MEMORY = re.compile(r"""\bmem_(mi?b)['"]?: ['"]?(\d{1,12})""")  # Snakemake's executors ask for mem_mb as so many MiB

_SWF_FIELDS = 18
_NUMBER = r"-?\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d\d?)?"
_SWF_ROW = re.compile(rf"\s*{_NUMBER}(?:\s+{_NUMBER}){{{_SWF_FIELDS - 1}}}(?:\s.*)?", re.A)  # some sites add fields
_SWF_ENDINGS = {1: Ending.COMPLETED, 0: Ending.FAILED, 5: Ending.SIGNALLED, -1: Ending.UNKNOWN}


@functools.lru_cache(maxsize=4096)
def neutral_request(
    site: Site,
    cpus: int,
    mib: Optional[float],
    queue: str = "",
    project: str = "",
    walltime_s: Optional[float] = None,
    gpus: int = 0,
) -> Request:
    """Return a job's request, for a log that names no scheduler."""
    traits = SLURM if site.slurm.constrain_ram else LSF
    return Request(
        traits.name,
        Resources(
            cpus,
            math.ceil(mib) if mib else ABSENT,
            ABSENT,
            math.ceil(walltime_s) if walltime_s else ABSENT,
            gpus=gpus or ABSENT,
        ),
        notation=Notation(limit=MemoryBasis() if traits.has_separate_limit else None, gpus_each=gpus),
        placement=Placement((queue,) if queue else ()),
        project=project or None,
    )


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
    """Return a job's GPUs, from a number or from Slurm's notation, such as gpu:a100:2."""
    return gpus_in(row.text("gpus")) or row.count("gpus") or 0


def _gpus_of_rule(resources: str) -> int:
    named = re.search(r"""\b(?:nvidia_)?gpus?['"]?: ['"]?(\d{1,6})""", resources)
    return int(named[1]) if named else gpus_in(",".join(re.findall(r"\bgpu(?::[\w.-]+)+", resources)))


def plain_job(row: Row, line: int, site: Site) -> Entry:
    """Read a row of a plain table."""
    if row.text("status").lower() in _UNFINISHED:
        return Skipped(line, UNFINISHED, bad=False)
    times = timing(*row.times(), row.seconds("elapsed"))
    memory, peak, size = (checked_mib(row.mib(key, None)) for key in ("memory", "peak", "input"))
    request = neutral_request(
        site, row.count("cpus") or 1, memory, row.text("queue"), row.text("project"), gpus=_gpus(row)
    )
    kind, name, directory = row.text("kind"), row.text("name"), row.text("directory")
    work = Work(row.text("command") or None, cwd=directory, name=name or kind)
    request = codec.changed(request, work=work)
    if work.text and not kind:
        identity, name = by_command(request), ""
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
        cpu_profile=_cpu_profile(row, times[0]),
        shows=row.shown(_SHOWN),
    )


def _if_readable(read: Callable[..., T], *arguments: object) -> Optional[T]:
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
    request = neutral_request(site, row.count("cpus") or 1, memory, queue, "", walltime_s, _gpus(row))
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


def snakemake_job(row: Row, line: int, site: Site, path: Path) -> Entry:
    """Read a row of a benchmark file, which has no dates. If it names no rule, the job is known by the file's path."""
    rule = row.read("rule", str)
    times = timing(None, None, None, row.seconds("elapsed"))
    sizes = dict(_MEMORY.findall(row.text("resources")))
    request = neutral_request(
        site,
        row.count("cpus") or 1,
        int(sizes.get("mb", sizes.get("mib", 0))),
        gpus=_gpus_of_rule(row.text("resources")),
    )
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


def is_swf(lines: Lines) -> bool:
    """Return whether one of the file's first rows is 18 numbers."""
    rows = [line for _, line in lines.head if not line.lstrip().startswith(";")]
    return any(map(_SWF_ROW.fullmatch, rows[:30]))


def read_swf(lines: Lines, site: Site) -> Iterator[Entry]:
    """Yield a job for each row of the Standard Workload Format, and a `Skipped` for each row that cannot be used.

    Its memory is an average for each processor, and so a weak stand-in for a peak.
    """
    epoch = 0
    for number, line in lines:
        if line.lstrip().startswith(";"):
            start = re.search(r"UnixStartTime:\s*(\d{1,12})", line, re.I)
            epoch = int(start[1]) if start else epoch
        elif not _SWF_ROW.fullmatch(line):
            yield Skipped(number, f"it is not {_SWF_FIELDS} numbers")
        else:
            try:
                yield _swf_job([float(word) for word in line.split()[:_SWF_FIELDS]], epoch, site, number)
            except ValueError as error:
                yield Skipped(number, str(error))


def _swf_job(fields: list[float], epoch: int, site: Site, line: int) -> Entry:
    job, submit, wait, elapsed_s, cpus, each_cpu_s, used_kib, asked_cpus, walltime_s, asked_kib, status = fields[:11]
    user, _, program, queue = map(int, fields[11:15])
    if elapsed_s < 0:
        return Skipped(line, NEVER_RAN, bad=False)
    if status not in _SWF_ENDINGS:
        return Skipped(line, "a part of a checkpointed job", bad=False)
    count = max(int(cpus if cpus > 0 else asked_cpus), 1)
    memory, peak = (checked_mib(max(kib, 0) * count / 1024) for kib in (asked_kib, used_kib))
    request = neutral_request(site, count, memory, str(queue) if queue >= 0 else "", "", max(walltime_s, 0))
    name = f"program {program}" if program >= 0 else "any program"
    times = timing(epoch + submit, epoch + submit + max(wait, 0), None, elapsed_s)
    # SWF numbers its users from 1, so a user's number is no uid.
    return PastJob(
        f"{job:.0f}",
        f"swf-{user}",
        request,
        Identity(imported.of_kind(name), name),
        _SWF_ENDINGS[int(status)],
        peak,
        *times,
        cpu_profile=steady_profile(each_cpu_s * count, elapsed_s),
    )
