"""Reads the finished jobs in the output of `bjobs -o`."""

from __future__ import annotations

import functools
import math
import re
import time
from datetime import datetime
from typing import Optional

from esub.lsf import adapter
from esub.lsf.syntax.parm import COMMAND, RES_REQ
from esub.request import Request
from jobcore import codec
from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.logs.identities import by_command, by_name
from jobfit.logs.past_job import (
    NEVER_RAN,
    SEVERAL_HOSTS,
    UNFINISHED,
    Entry,
    PastJob,
    Skipped,
    checked_mib,
    steady_profile,
    timing,
    with_gpus,
)
from jobfit.logs.tables.layout import Cell
from jobfit.logs.tables.table import Header, Row
from jobfit.logs.tables.values import CellFormat

COMMAND_LINE = (
    'bjobs -d -u all -o "jobid user stat queue job_name submit_time start_time finish_time run_time slots nexec_host '
    "max_mem memlimit cpu_used effective_resreq exit_reason sub_cwd command delimiter='|'\""
)
NAMES = {
    **{"job": "jobid", "index": "jobindex", "user": "user", "status": "stat", "queue": "queue", "name": "jobname"},
    **{"project": "projname project", "line": "command cmd", "directory": "subcwd execcwd", "reason": "exitreason"},
    **{"submit": "submittime", "start": "starttime", "end": "finishtime", "elapsed": "runtime", "cpu_time": "cpuused"},
    **{"cpus": "slots nallocslot nreqslot minreqproc", "hosts": "nexechost", "interactive": "interactive"},
    **{"peak": "maxmem", "limit": "memlimit", "memory": "mem", "requirement": "effectiveresreq combinedresreq resreq"},
    **{"exclusive": "exclusive", "host_list": "exechost", "gpus": "gpunum ngpus"},
}
_FREE = frozenset(
    "command cmd jobname effectiveresreq combinedresreq resreq exitreason subcwd execcwd jobdescription".split()
)
_STARTS = {
    title: re.compile(pattern, re.I)
    for titles, pattern in (
        ("jobid", r"\s*\d+(?:\[\d+\])?\s*$"),
        ("stat", r"\s*[A-Z]{3,5}\s*$"),
        ("runtime cpuused slots maxmem memlimit mem", r"\s*(?:\d|-?\s*$)"),
        ("submittime starttime finishtime", r"\s*(?:[A-Z]{3} +\d|\d{2}|-?\s*$)"),
        ("effectiveresreq combinedresreq resreq", r"\s*(?:\w+\[|\d+\*|\{|-?\s*$)"),
        ("subcwd execcwd", r"\s*(?:[/$]|-?\s*$)"),
    )
    for title in titles.split()
}
_UNFINISHED = frozenset("PEND RUN PROV PSUSP USUSP SSUSP WAIT UNKWN ZOMBI".split())
_REASONS = {"memlimit": Ending.SCHEDULER_LIMIT, "memory": Ending.SCHEDULER_LIMIT, "run": Ending.WALLTIME}
_NO_YEAR = re.compile(r"[A-Za-z]{3} +\d\d? \d\d?:\d\d(?::\d\d)?")
_ESTIMATE = re.compile(r"(?<=\d) +[A-Za-z]$")  # the letter after a finish time
_DAY_S = 86400


def cells_of(header: Header) -> list[Cell]:
    """Return what each column may hold, by which a row is divided when users' text has the delimiter in it."""
    titles = [re.sub(r"[\W_]", "", title.lower()) for title in header.titles]
    return [Cell(title in _FREE, _STARTS.get(title), "[]" if title.endswith("resreq") else "") for title in titles]


def _time(notation: CellFormat, text: str) -> float:
    """Parse one of LSF's times. A date with no year is taken as the latest that is not in the future."""
    text = _ESTIMATE.sub("", text)
    if not _NO_YEAR.fullmatch(text):
        return notation.time(text)
    year = datetime.now().year
    while text.lower().split()[:2] == ["feb", "29"] and year % 4:
        year -= 1
    moment = notation.time(f"{text} {year}")
    return moment if moment < time.time() + _DAY_S else notation.time(f"{text} {year - 1}")


def bjobs_job(row: Row, line: int, site: Site) -> Entry:
    """Read a row of bjobs, for a site that `for_logs` has prepared."""
    status = row.text("status").upper() if row.shown({"status": "status"}) else "DONE"
    if status in _UNFINISHED:
        return Skipped(line, UNFINISHED, bad=False)
    if status not in ("DONE", "EXIT"):
        raise ValueError(f'"{status[:40]}" is not a status of an LSF job')
    read_time = functools.partial(_time, row.notation)
    submitted, started, ended = (row.read(key, read_time) for key in ("submit", "start", "end"))
    if started is None and row.text("start") and status == "EXIT":
        return Skipped(line, NEVER_RAN, bad=False)
    times = timing(submitted, started, ended, row.seconds("elapsed"))
    request, index = _request(row, site), _index(row)
    name = row.text("name").removesuffix(index)
    identity = by_command(request, row.text("user")) if request.work.text else by_name(name, request.work.cwd)
    return PastJob(
        row.text("job").removesuffix(index) + index,
        row.text("user"),
        request,
        identity,
        Ending.COMPLETED if status == "DONE" else _failure(row),
        checked_mib(row.mib("peak", site.lsf.unit.lower())),
        *times,
        name="" if request.work.text else name,
        doubt=SEVERAL_HOSTS if max(_hosts(row), request.notation.least_hosts) > 1 else None,
        cpu_profile=steady_profile(row.seconds("cpu_time"), times[0]),
    )


def _failure(row: Row) -> Ending:
    reason = re.search(r"memlimit|memory|run(?= ?(?:time )?limit)", row.text("reason").lower())
    return _REASONS[reason[0]] if reason else Ending.FAILED


def _index(row: Row) -> str:
    """Return an array element's index in brackets, or "" for any other job."""
    if element := re.search(r"\[\d+\]$", row.text("name")):
        return element[0]
    return f"[{row.text('index')}]" if row.count("index") else ""


def _hosts(row: Row) -> int:
    """Return how many hosts the job ran on, or 1 if no column says. exec_host is written like 4*node1:4*node2."""
    named = {host.rpartition("*")[2] for host in row.text("host_list").split(":")}
    return row.count("hosts") or len(named)


def _request(row: Row, site: Site) -> Request:
    def text(key: str) -> str:
        return row.read(key, str) or ""

    def mib(key: str) -> Optional[int]:
        size = checked_mib(row.mib(key, site.lsf.unit.lower()))
        return math.ceil(size) if size else None

    requirement, slots = text("requirement"), row.count("cpus") or 1
    if "span[" not in requirement and _hosts(row) == 1:
        requirement += " span[hosts=1]"
    parm = {
        **{RES_REQ: requirement, adapter.TASKS: str(slots), COMMAND: text("line")},
        **{"LSB_SUB_QUEUE": text("queue"), "LSB_SUB_JOB_NAME": text("name"), "LSB_SUB_PROJECT_NAME": text("project")},
        **{"LSB_SUB_INTERACTIVE": text("interactive")[:1], "LSB_SUB_EXCLUSIVE": text("exclusive")[:1]},
    }
    request = adapter.read_job(
        {key: value for key, value in parm.items() if value}, site, text("directory"), {}
    ).request
    hosts = max(_hosts(row), request.notation.least_hosts)
    request = with_gpus(request, hosts, row.count("gpus"))
    # bjobs shows the limit as it was typed.
    amounts = {"limit_mib": (mib("limit") or 0) * {"task": slots, "host": hosts}.get(site.lsf.limit_per, 1)}
    # LSF's own MEM is the use, in Mbytes or the like. A size that is written otherwise is somebody's request.
    if not (request.resources.memory_mib or text("memory").lower().endswith("bytes")):
        amounts["reservation_mib"] = mib("memory") or 0
    resources = codec.changed(request.resources, **{field: size for field, size in amounts.items() if size})
    return codec.changed(request, resources=resources, work=codec.changed(request.work, text=text("line") or None))
