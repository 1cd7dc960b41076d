"""Reads lsb.acct, as IBM's LSF and Volclava write it."""

from __future__ import annotations

import functools
import posixpath
import pwd
import re
from collections.abc import Iterator
from typing import Optional

from esub.lsf import adapter
from esub.lsf.syntax.parm import COMMAND, RES_REQ
from esub.request import Unreadable
from jobcore.records import Ending
from jobcore.schedulers.lsf_configuration import for_logs
from jobcore.site.model import Site
from jobfit.logs.past_job import (
    CUT_SHORT,
    NEVER_RAN,
    OTHER_RECORD,
    SEVERAL_HOSTS,
    Entry,
    PastJob,
    Skipped,
    by_command,
    checked_mib,
    steady_profile,
    timing,
    with_gpus,
)
from jobfit.logs.tables.lines import MAX_LINE, Lines

_FIELD = re.compile(r'"([^"]*(?:""[^"]*)*)"|(\S+)')
_SHOWN = frozenset({"memory", "constraint", "licences", "exclusive", "qos"})
_RECORD = re.compile(r'"[A-Z_]+" "[\d.]+" ', re.I)
_RESERVES = re.compile(r"(?=\s*(?:\d+\*\{\s*)?(?:select|order|rusage)\[).*rusage\[[^]]*\b(?:mem|ngpus_\w+)=", re.S)
_EXCLUSIVE, _INTERACTIVE, _VOLCLAVA_POST_EXEC = 0x40, 0x4000000, 0x40000000
_DONE = 0x40
_REASONS = {"5": Ending.WALLTIME, "16": Ending.SCHEDULER_LIMIT}  # TERM_RUNLIMIT, TERM_MEMLIMIT
_LINES_OF_A_RECORD = 200


def is_lsb_acct(lines: Lines) -> bool:
    """Return whether one of the file's first lines looks like a record of lsb.acct."""
    return any(_RECORD.match(line.lstrip()) for _, line in lines.head[:30])


def read_lsb_acct(lines: Lines, site: Site, uid: Optional[int] = None) -> Iterator[Entry]:
    """Yield a job for each JOB_FINISH record, and a `Skipped` for each record that cannot be used.

    With `uid`, other users' records are skipped unread, which is far quicker.
    """
    site = for_logs(site)
    for number, record in _records(lines):
        if record.count('"') % 2 and record.startswith('"JOB_'):
            yield Skipped(number, CUT_SHORT)
        elif not _RECORD.match(record):
            yield Skipped(number, "it is not a record of lsb.acct")
        elif record[:12].upper() != '"JOB_FINISH"':
            yield Skipped(number, OTHER_RECORD, bad=False)
        elif uid is not None and record.split(None, 5)[4:5] != [str(uid)]:
            yield Skipped(number, "another user's", bad=False)
        else:
            try:
                yield _job([quoted.replace('""', '"') or bare for quoted, bare in _FIELD.findall(record)], site, number)
            except IndexError:
                yield Skipped(number, CUT_SHORT)
            except (ValueError, Unreadable) as error:
                yield Skipped(number, str(error))


def _records(lines: Lines) -> Iterator[tuple[int, str]]:
    """Yield each record with its first line's number. A record spans lines where its command holds line breaks."""
    first, parts, quotes, size = 0, list[str](), 0, 0
    for number, line in lines:
        if parts and (not quotes % 2 or _RECORD.match(line) or len(parts) > _LINES_OF_A_RECORD or size > MAX_LINE):
            yield first, "\n".join(parts).strip()
            parts, quotes, size = [], 0, 0
        if not parts:
            first = number
        quotes += line.count('"')
        parts.append(line)
        size += len(line)
    yield first, "\n".join(parts).strip()


def _number(fields: list[str], at: int, pattern: str) -> str:
    """Return a field that must be a number. Raises IndexError if the record ends before it, or within it."""
    if re.fullmatch(pattern, fields[at], re.A):
        return fields[at]
    if at == len(fields) - 1:
        raise IndexError(at)
    raise ValueError(f'field {at + 1} is "{fields[at][:40]}", where a number belongs')


def _integer(fields: list[str], at: int) -> int:
    return int(_number(fields, at, r"-?\d{1,18}"))


def _seconds(fields: list[str], at: int) -> float:
    """Return a CPU time. LSF writes -1 where it has none."""
    return max(float(_number(fields, at, r"-?\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d\d?)?")), 0)


@functools.lru_cache(maxsize=4096)
def _home(user: str) -> str:
    try:
        return pwd.getpwnam(user).pw_dir
    except (KeyError, ValueError):
        return ""


def _effective(tail: list[str]) -> Optional[str]:
    """Find effectiveResReq, which includes what the queue or profile reserves. Lists of any length come before it."""
    return next((field for field in reversed(tail) if _RESERVES.match(field)), None)


def _on_one_host(requirement: str, site: Site) -> str:
    """Return the requirement of a job that ran on one host, with that span where it decides the reservation."""
    if "span[" not in requirement and "rusage" in requirement and site.lsf.reserve_per == "host":
        return f"{requirement} span[hosts=1]"
    return requirement


def _ending(status: int, wait_status: int, reason: str) -> Ending:
    if status & _DONE:
        return Ending.COMPLETED
    return _REASONS.get(reason, Ending.SIGNALLED if wait_status & 0x807F else Ending.FAILED)


def _job(fields: list[str], site: Site, line: int) -> Entry:
    ibm = "." in fields[1]
    ended, job, uid, options, slots, submitted, started = (_integer(fields, at) for at in (2, 3, 4, 5, 6, 7, 10))
    user, queue, requirement = (fields[at] for at in (11, 12, 13))
    at = 18 if not ibm and options & _VOLCLAVA_POST_EXEC else 17
    cwd, at = fields[at], at + 5
    at += 1 + max(_integer(fields, at), 0)  # past the hosts that it asked for
    hosts = fields[at + 1 : at + 1 + max(_integer(fields, at), 0)]
    at += 1 + len(hosts)
    status, name, command = _integer(fields, at), fields[at + 2], fields[at + 3]
    cpu_s = _seconds(fields, at + 4) + _seconds(fields, at + 5)
    largest_process_kib, at = _integer(fields, at + 6), at + 23  # its rusage has 19 numbers
    project, wait_status, at = fields[at + 1], _integer(fields, at + 2), at + (6 if ibm else 5)
    index, peak_kib = _integer(fields, at), _integer(fields, at + 1)
    _integer(fields, at + 2)  # a record that ends with its peak may have lost digits of it
    if started <= 0:
        return Skipped(line, NEVER_RAN, bad=False)
    if ibm:
        requirement = _effective(fields[at + 2 :]) or requirement
    host_count = len({host.rpartition("*")[2] for host in hosts})
    if host_count == 1 and slots > 1:
        requirement = _on_one_host(requirement, site)
    parm = {
        **{RES_REQ: requirement, adapter.TASKS: str(max(slots, 1)), COMMAND: command},
        **{"LSB_SUB_QUEUE": queue, "LSB_SUB_JOB_NAME": name, "LSB_SUB_PROJECT_NAME": project},
        "LSB_SUB_INTERACTIVE": "Y" if options & _INTERACTIVE else "N",
        "LSB_SUB_EXCLUSIVE": "Y" if options & _EXCLUSIVE else "N",
        adapter.DEADLINE: fields[9] if _integer(fields, 9) > 0 else "",
    }
    # LSF leaves the home directory off the front.
    request = adapter.read_job(parm, site, posixpath.join(_home(user), cwd).rstrip("/") or "/", {}).request
    request = with_gpus(request, host_count)
    ending = _ending(status, wait_status, fields[at + 9] if ibm and len(fields) > at + 9 else "")
    identity, peak_mib = by_command(request), checked_mib(max(peak_kib, largest_process_kib, 0) / 1024)
    times = timing(submitted, started, ended, None)
    return PastJob(
        f"{job}[{index}]" if index > 0 else str(job),
        user,
        request,
        identity,
        ending,
        peak_mib,
        *times,
        uid=uid,
        doubt=SEVERAL_HOSTS if host_count > 1 else None,
        cpu_profile=steady_profile(cpu_s, times[0]),
        shows=_SHOWN if ibm else _SHOWN | {"gpus"},  # IBM's -gpu is not in the requirement
    )
