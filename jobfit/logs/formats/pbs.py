"""Reads the accounting log of PBS Pro, OpenPBS and Torque.

A job's request is `mem`, or else `pmem`, `vmem` or `pvmem`. Its tasks are `mpiprocs`, `procs` or its chunks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Optional

from esub.request import Work
from jobcore import codec
from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.logs.formats.neutral import Asked, neutral_request, why_killed
from jobfit.logs.identities import by_name
from jobfit.logs.past_job import (
    CUT_SHORT,
    NEVER_RAN,
    OTHER_RECORD,
    SEVERAL_HOSTS,
    Entry,
    PastJob,
    Skipped,
    checked_mib,
    steady_profile,
    timing,
)
from jobfit.logs.tables.lines import Lines
from jobfit.logs.tables.table import Row, titled

# The time of writing, the kind, the id and the attributes. grep or syslog may have put more in front, and a
# spreadsheet may have changed the date and the separator.
_RECORD = re.compile(r'[^=]{0,200}?\d:\d\d[^=;,\t|]{0,20}([;,\t|]) *"?([A-Za-z])"?\1 *"?([^\s"]*?)"?\1(.*)')
_ATTRIBUTE = re.compile(r"""(?<!\S)([\w.]+)=("[^"]*"|'[^']*'|\S*)""")
_ASKED = "mem pmem vmem pvmem ncpus procs nodect nodes select mpiprocs ngpus walltime place naccesspolicy"
_COLUMNS = titled(
    *"user queue jobname account project ctime start end exit_status exec_host exec_gpus".split(),
    *(f"resource_list.{name}" for name in _ASKED.split()),
    *(f"resources_used.{name}" for name in ("mem", "cput", "walltime")),
)
_SHOWN = frozenset({"queue", "project", "memory", "walltime", "gpus", "exclusive"})
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)([kmgtp]?)([bw]?)", re.I | re.A)
_SLOTS = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?(?:\*(\d{1,9}))?", re.A)
_PARTS = re.compile(r"(?:^|\+)(?:(\d{1,9})(?=[:+]|$))?([^+ ]*)", re.A)
# The two give the same negative exit statuses different meanings.
_PRO_LIMITS = {-26: Ending.SCHEDULER_LIMIT, -27: Ending.SCHEDULER_LIMIT, -28: Ending.WALLTIME, -29: Ending.WALLTIME}
_TORQUE_LIMITS = {-10: Ending.SCHEDULER_LIMIT, -11: Ending.WALLTIME, -12: Ending.WALLTIME}
_ENDED, _RERUN = "E", "R"


def is_pbs(lines: Lines) -> bool:
    """Return whether one of the file's first lines looks like a record of PBS."""
    records = filter(None, (_RECORD.match(line) for _, line in lines.head[:30]))
    return any(re.match(r"""[ "]*(?:user=|queue=|requestor=|floating license)""", each[4], re.I) for each in records)


def read_pbs(lines: Lines, site: Site) -> Iterator[Entry]:
    """Yield a job for each record of an end or a rerun, and a `Skipped` for each other record."""
    for number, line in lines:
        record = _RECORD.match(line)
        if record is None:
            if line.strip(' \t;,|"'):
                yield Skipped(number, "it is not a record of PBS")
        elif record[2].upper() not in (_ENDED, _RERUN):
            yield Skipped(number, OTHER_RECORD, bad=False)
        else:
            try:
                yield _job(record[2].upper(), record[3].partition(".")[0], record[4].strip(" \t;,|"), site, number)
            except ValueError as error:
                yield Skipped(number, str(error))


def _job(kind: str, job_id: str, text: str, site: Site, line: int) -> Entry:
    if text.startswith('"'):  # by a spreadsheet
        text = text[1:-1].replace('""', '"')
    cells = {name.lower(): value.strip("\"' \t") for name, value in _ATTRIBUTE.findall(text)}
    row = Row(cells, _COLUMNS)
    if job_id.endswith("[]") or (kind == _RERUN and "end" not in cells):  # an array's elements have their own
        return Skipped(line, OTHER_RECORD, bad=False)
    if "end" not in cells or (kind == _ENDED and not row.text("exit_status")):
        return Skipped(line, CUT_SHORT)
    submitted, started, ended = row.time("ctime"), row.time("start"), row.time("end")
    if not started:
        return Skipped(line, NEVER_RAN, bad=False)
    elapsed_s = row.seconds("resources_used.walltime")
    if elapsed_s and ended and ended >= started:  # PBS Pro adds the earlier attempts of a job that was rerun
        elapsed_s = min(elapsed_s, ended - started)
    times = timing(submitted or None, started, ended, elapsed_s)
    if row.text("resources_used.mem")[-1:].isdigit() and row.text("resources_used.mem") != "0":
        return Skipped(line, CUT_SHORT)
    asked, peak_mib, name = _asked(row, text), row.read("resources_used.mem", _mib), row.text("jobname")
    return PastJob(
        job_id,
        row.text("user"),
        codec.changed(neutral_request(site, asked), work=Work(name=name)),
        by_name("" if name.upper() == "STDIN" else name, ""),
        Ending.SIGNALLED if kind == _RERUN else _ending(row, asked, times[0], peak_mib),
        peak_mib,
        *times,
        name=name,
        doubt=SEVERAL_HOSTS if asked.hosts > 1 else None,
        cpu_profile=steady_profile(row.seconds("resources_used.cput"), times[0]),
        shows=_SHOWN,
    )


def _mib(text: str) -> Optional[float]:
    """Parse a size. It is in bytes unless it has a unit, which may be words of eight bytes."""
    size = _SIZE.fullmatch(text)
    if size is None:
        raise ValueError(f'"{text[:40]}" is not a size')
    power = " kmgtp".index(size[2].lower() or " ")
    return checked_mib(float(size[1]) * 1024.0 ** (power - 2) * (8 if size[3].lower() == "w" else 1))


def _asked(row: Row, text: str) -> Asked:
    slots, hosts = _held(row.text("exec_host"))
    nodes, chunks = row.text("resource_list.nodes"), row.text("resource_list.select")
    stated = (row.count("resource_list.ncpus"), row.count("resource_list.procs"), _total(nodes, "ppn", 1))
    cpus = max(slots, *(count or 1 for count in stated))
    gpus = row.count("resource_list.ngpus") or _held(row.text("exec_gpus"))[0] or _total(nodes, "gpus")
    tasks = row.count("resource_list.mpiprocs") or row.count("resource_list.procs")
    if "mpiprocs" in chunks or _total(chunks, "", 1) > 1:
        tasks = tasks or _total(chunks, "mpiprocs") or cpus
    project = row.text("account") or row.text("project")
    return Asked(
        cpus,
        _memory(row, cpus) or _memory_of_tasks(text),
        row.seconds("resource_list.walltime"),
        hosts or row.count("resource_list.nodect") or 1,
        tasks,
        gpus,
        row.text("queue"),
        "" if project == "_pbs_project_default" else project,
        "excl" in row.text("resource_list.place") or row.text("resource_list.naccesspolicy").lower() == "singlejob",
    )


def _held(listed: str) -> tuple[int, int]:
    """Return the slots and the hosts in a list such as a/0+a/1, a/0-7,9 or a/0*8."""
    places = [place.partition("/") for place in listed.split("+") if place]
    ranges = (each for _, _, slots in places for each in _SLOTS.findall(slots))
    slots = sum((int(last or first) - int(first) + 1) * int(times or 1) for first, last, times in ranges)
    return slots, len({host for host, _, _ in places})


def _total(parts: str, name: str, default: int = 0) -> int:
    """Add up one resource over the parts of a request such as 2:ppn=8:gpus=1+n5:ppn=4."""
    total = 0
    for count, resources in _PARTS.findall(parts) if parts else ():
        each = re.search(rf"\b{name}=(\d{{1,9}})", resources, re.A) if name else None
        total += int(count or 1) * (int(each[1]) if each else default)
    return total


def _memory(row: Row, cpus: int) -> Optional[float]:
    """Return the job's total. pmem and pvmem are for each process."""
    for name, parts in (("mem", 1), ("pmem", cpus), ("vmem", 1), ("pvmem", cpus)):
        if mib := row.read(f"resource_list.{name}", _mib):
            return checked_mib(mib * parts)
    return None


def _memory_of_tasks(text: str) -> Optional[float]:
    """Return the total of a request in the notation of Torque 6, such as -L tasks=2:lprocs=8:memory=4gb."""
    tasks = re.findall(r"-L tasks=(\d{1,9})\S{0,200}?:memory=(\w+)", text, re.A)
    return checked_mib(sum(int(count) * (_mib(size) or 0) for count, size in tasks))


def _ending(row: Row, asked: Asked, elapsed_s: float, peak_mib: Optional[float]) -> Ending:
    status = round(row.read("exit_status", row.notation.number) or 0)
    if status < 0:
        is_pro = row.text("exec_vnode") or row.text("resource_list.select")
        return {**_PRO_LIMITS, **({} if is_pro else _TORQUE_LIMITS)}.get(status, Ending.SIGNALLED)
    if status > 128 and status != 255:
        return why_killed(asked, elapsed_s, peak_mib)
    return Ending.FAILED if status else Ending.COMPLETED
