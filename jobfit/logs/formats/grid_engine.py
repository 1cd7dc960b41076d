"""Reads the accounting of Grid Engine: its file, with colons or as JSON, and the output of `qacct -j`.

A job's request is for each slot, from the first of `_MEMORY` that it names. Each slot is a task, unless its parallel
environment has a name like `smp`. Without maxrss, its peak is ru_maxrss times its slots, up to maxvmem.
"""

from __future__ import annotations

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple, Union

from esub.request import Work
from jobcore import codec
from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.logs.formats.neutral import Asked, neutral_request, why_killed
from jobfit.logs.identities import by_name
from jobfit.logs.past_job import (
    CUT_SHORT,
    NEVER_RAN,
    SEVERAL_HOSTS,
    Entry,
    PastJob,
    Skipped,
    checked_mib,
    steady_profile,
    timing,
)
from jobfit.logs.tables.json_records import cell_of
from jobfit.logs.tables.lines import Lines
from jobfit.logs.tables.table import Row, titled
from jobfit.logs.tables.values import CellFormat

Records = Iterator[tuple[int, Union[dict[str, str], str]]]  # each with its line: the fields, or what is wrong
# The fields by their names in accounting(5). A dash stands for one that is not read.
_BEFORE_CATEGORY = f"""qname hostname - owner job_name job_number - - submission_time start_time end_time failed
    exit_status ru_wallclock ru_utime ru_stime ru_maxrss {"- " * 14} project - granted_pe slots task_number cpu - -
    """.split()
_AFTER_CATEGORY = "pe_taskid maxvmem - - - deleted_by maxrss - - cwd".split()  # those after the fourth are Univa's
_CATEGORY_END = re.compile(r":[\d.,]+:(?=(?:NONE|\d+\.[^:a-z]*[a-z][^:]*):\d)", re.I)  # a category may hold colons
_START = re.compile(r"(?:[^:]*:){5}\d+:[^:]*:-?\d+(?::\d+){5}:")
_OTHER_SEPARATOR = re.compile(r'"?[\w.@-]+"?([,;\t])"?\w')
_QACCT_NAMES = {
    "jobname": "job_name",
    "jobnumber": "job_number",
    "taskid": "task_number",
    "qsub_time": "submission_time",
}
_QACCT_LINE = re.compile(r'[\s"]*(\w+)[\s",;]+(.*)')
_COLUMNS = titled(*_BEFORE_CATEGORY, *_AFTER_CATEGORY, "category")
_NOTATION = CellFormat(day_first=False)
_SHOWN = frozenset({"queue", "project", "memory", "walltime", "gpus", "exclusive"})
# Each site chooses which of these it counts. Those that reserve come before those that only limit.
_MEMORY = "m_mem_free mem_req mem_free mf virtual_free vf mem tmem h_rss h_data h_vmem s_vmem".split()
_GPUS = "gpu gpus ngpus gpu_card cuda".split()
_AMOUNT = re.compile(r"(\d{1,18}(?:\.\d{0,9})?)([kmgt]?)b?", re.I | re.A)
_THREADED = re.compile(r"(?!.*mpi).*(?:smp|thread|omp|openmp|shm|shared|local|serial|multi|def_slot)", re.I)
_SESSIONS = ("QLOGIN", "QRLOGIN", "INTERACTIVE")
_MEMORY_FAILURES = (46, 52)  # Univa's, for h_vmem and for a cgroup
_SAMPLED_MIB = 100  # a smaller maxvmem may be only that of the shell, in a job that ended between two samples
_MOST_OPEN_JOBS = 100_000


class _Use(NamedTuple):
    """What a job used on one host."""

    peak_mib: float
    cpu_s: float


def is_grid_engine(lines: Lines) -> bool:
    """Return whether the file starts as the accounting file or the output of qacct does."""
    return _is_qacct(lines) or any(_is_record(line) for _, line in lines.head[:30])


def _is_record(line: str) -> bool:
    """With another separator than colons, a record has to be whole: any table may have such a row of numbers."""
    text = _with_colons(line)
    return bool(_START.match(text) and (not _OTHER_SEPARATOR.match(line) or _CATEGORY_END.search(text)))


def _is_qacct(lines: Lines) -> bool:
    names = {field[1].lower() for _, line in lines.head[:100] if (field := _QACCT_LINE.match(line))}
    return names >= {"qname", "jobnumber"}


def read_grid_engine(lines: Lines, site: Site) -> Iterator[Entry]:
    """Yield each job of the accounting file or of qacct, and a `Skipped` for each record that cannot be used."""
    return _jobs(_from_qacct(lines) if _is_qacct(lines) else _from_file(lines), site)


def read_json(records: Iterable[Any], site: Site) -> Iterator[Entry]:
    """Yield the jobs of the accounting file of Open Cluster Scheduler 9, in which the usage stands in groups."""

    def fields(record: Any) -> Union[dict[str, str], str]:
        if not (isinstance(record, dict) and isinstance(record.get("usage"), dict)):
            return "it is not a record of Grid Engine"
        groups = [record, *(group for group in record["usage"].values() if isinstance(group, dict))]
        return {name: cell_of(group[name]) for group in groups for name in _COLUMNS if name in group}

    return _jobs(enumerate(map(fields, records), 1), site)


def _with_colons(line: str) -> str:
    """Return a line of the file as it was before a spreadsheet saved it with quotes or another separator."""
    if separator := _OTHER_SEPARATOR.match(line):
        with contextlib.suppress(csv.Error):
            return ":".join(next(csv.reader([line], delimiter=separator[1])))
    return line.strip(' \t,;"')


def _from_file(lines: Lines) -> Records:
    for number, line in lines:
        text = _with_colons(line)
        if len(text) < 2 or text.startswith("#"):
            continue
        *first, rest = text.split(":", len(_BEFORE_CATEGORY))
        if not _START.match(text):
            yield number, "it is not a record of Grid Engine"
        elif len(first) < len(_BEFORE_CATEGORY) or not (end := _CATEGORY_END.search(rest)):
            yield number, CUT_SHORT
        else:
            fields = [*zip(_BEFORE_CATEGORY, first), *zip(_AFTER_CATEGORY, rest[end.end() :].split(":"))]
            yield number, dict(fields, category=rest[: end.start()])


def _from_qacct(lines: Lines) -> Records:
    first, fields = 0, dict[str, str]()
    for number, line in lines:
        if field := _QACCT_LINE.match(line):
            name = _QACCT_NAMES.get(field[1].lower(), field[1].lower())
            if name == "qname":
                if first:
                    yield first, fields if "maxvmem" in fields else CUT_SHORT
                first, fields = number, {}
            if name in _COLUMNS:
                fields.setdefault(name, field[2].rstrip(' \t",;'))
    yield first, fields if "maxvmem" in fields else CUT_SHORT


def _jobs(records: Records, site: Site) -> Iterator[Entry]:
    """Yield the jobs. What a parallel job started with qrsh has records of its own, which come before the job's."""
    open_jobs: dict[str, dict[str, _Use]] = {}
    for number, fields in records:
        if isinstance(fields, str):
            yield Skipped(number, fields)
            continue
        row = Row(fields, _COLUMNS, _NOTATION)
        element = row.text("task_number")
        job_id = row.text("job_number") + (f".{element}" if element.isdecimal() and element != "0" else "")
        try:
            if row.read("pe_taskid", str) is None:
                yield _job(job_id, row, open_jobs.pop(job_id, {}), site, number)
                continue
            hosts, use = open_jobs.setdefault(job_id, {}), _use(row)
            before = hosts.get(row.text("hostname"), _Use(0, 0))
            hosts[row.text("hostname")] = _Use(max(before.peak_mib, use.peak_mib), before.cpu_s + use.cpu_s)
            if len(open_jobs) > _MOST_OPEN_JOBS:
                del open_jobs[next(iter(open_jobs))]
            yield Skipped(number, "a task of a parallel job, counted with the job", bad=False)
        except ValueError as error:
            yield Skipped(number, str(error))


def _job(job_id: str, row: Row, tasks: dict[str, _Use], site: Site, line: int) -> Entry:
    submitted, started, ended = (row.read(name, _time) for name in ("submission_time", "start_time", "end_time"))
    if not started:
        return Skipped(line, NEVER_RAN, bad=False)
    times = timing(submitted or None, started, ended or None, None if ended else row.seconds("ru_wallclock"))
    asked = _asked(row, hosts=len({row.text("hostname"), *tasks}))
    peak_mib, cpu_s = map(sum, zip(_use(row), *tasks.values()))
    name, directory = row.text("job_name"), row.read("cwd", str) or ""
    return PastJob(
        job_id,
        row.text("owner"),
        codec.changed(neutral_request(site, asked), work=Work(cwd=directory, name=name)),
        by_name("" if name.upper() in ("STDIN", *_SESSIONS) else name, directory),
        _ending(row, asked, times[0], peak_mib),
        checked_mib(peak_mib),
        *times,
        name=name,
        doubt=SEVERAL_HOSTS if asked.hosts > 1 else None,
        cpu_profile=steady_profile(cpu_s, times[0]),
        shows=_SHOWN,
    )


def _time(text: str) -> float:
    """Parse a time, which is 0 for a job that never started. qacct's own forms spare the slow general parser."""
    if text == "-/-":
        return 0
    form = "%m/%d/%Y %H:%M:%S.%f" if "/" in text else "%a %b %d %H:%M:%S %Y"
    try:
        return _NOTATION.time(text) if text.isdecimal() else datetime.strptime(text, form).timestamp()
    except (ValueError, OverflowError):
        return _NOTATION.time(text)


def _use(row: Row) -> _Use:
    """Return a record's use. Without maxrss, the peak lies between its largest process and its virtual memory."""
    largest, cpu_s = row.mib("ru_maxrss", "kb") or 0, row.seconds("cpu") or 0
    virtual = row.mib("maxvmem", "b") or 0
    # Son of Grid Engine's qacct scales these KiB as if they were bytes. maxvmem may show that this one has not.
    is_right = virtual >= _SAMPLED_MIB and 32 * largest > virtual
    if row.text("ru_maxrss").upper().endswith("B") and not is_right:
        largest *= 1024
    if resident := row.mib("maxrss", "b"):
        return _Use(max(resident, largest), cpu_s)
    # The ru_ fields leave out the processes that nobody waited for, as when the job was killed.
    if not largest or (row.seconds("ru_utime") or 0) + (row.seconds("ru_stime") or 0) < cpu_s / 2:
        return _Use(max(virtual, largest), cpu_s)
    return _Use(max(min(virtual, largest * (row.count("slots") or 1)), largest), cpu_s)


def _asked(row: Row, hosts: int) -> Asked:
    category, slots = row.text("category"), row.count("slots") or 1
    lists = re.findall(r"(?<!\S)-l +(\S+)", category.partition("-soft")[0])
    resources = dict(re.findall(r"(?:^|,)(\w+)=([^,]*)", ",".join(lists)))
    resources = {name.lower(): value for name, value in resources.items() if value.upper() != "INFINITY"}
    each_mib = next((_bytes(name, resources[name]) / (1 << 20) for name in _MEMORY if name in resources), 0)
    gpus = next((resources[name].partition("(")[0] for name in _GPUS if name in resources), "")
    walltime, environment = resources.get("h_rt") or resources.get("s_rt"), row.read("granted_pe", str)
    return Asked(
        slots,
        checked_mib(each_mib * slots),
        _NOTATION.seconds(walltime) if walltime else None,
        hosts,
        slots if environment and not _THREADED.match(environment) else None,
        int(gpus) if gpus.isdecimal() and len(gpus) < 7 else int(gpus.lower() == "true"),
        row.text("qname").partition("@")[0],
        row.read("project", str) or "",
        exclusive=any(resources.get(name, "").lower() in ("1", "true") for name in ("exclusive", "excl")),
        interactive=row.text("job_name").upper() in _SESSIONS or "-I y" in category,
    )


def _bytes(name: str, text: str) -> float:
    """Parse a size in a request, where a capital letter stands for steps of 1024 and a small one for 1000."""
    size = _AMOUNT.fullmatch(text)
    if size is None:
        raise ValueError(f'{name}: "{text[:40]}" is not a size')
    return float(size[1]) * float(1000 if size[2].islower() else 1024) ** " kmgt".index(size[2].lower() or " ")


def _ending(row: Row, asked: Asked, elapsed_s: float, peak_mib: float) -> Ending:
    def code(name: str) -> int:
        """Return a number that qacct follows with its meaning."""
        return row.read(name, lambda text: _NOTATION.count(re.split("[ :]", text)[0])) or 0

    failed, status = code("failed"), code("exit_status")
    if failed in _MEMORY_FAILURES:
        return Ending.SCHEDULER_LIMIT
    if row.read("deleted_by", str):
        return Ending.SIGNALLED
    if failed or 128 < status < 255:
        return why_killed(asked, elapsed_s, max(peak_mib, row.mib("maxvmem", "b") or 0))
    return Ending.FAILED if status else Ending.COMPLETED
