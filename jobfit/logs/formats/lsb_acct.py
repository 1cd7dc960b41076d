"""Reads lsb.acct, as IBM's LSF and Volclava write it."""

from __future__ import annotations

import csv
import functools
import operator
import posixpath
import pwd
import re
from collections.abc import Iterator
from typing import Any, Optional

from esub.lsf import adapter
from esub.lsf.syntax.parm import COMMAND, RES_REQ
from esub.request import Request, Unreadable
from esub.signature.identify import Identity
from jobcore import codec
from jobcore.records import Ending
from jobcore.schedulers.lsf_configuration import for_logs
from jobcore.site.model import Site
from jobfit.logs.identities import by_command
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
    with_gpus,
)
from jobfit.logs.tables.lines import MAX_LINE, Lines

_INTEGER, _DECIMAL = r"-?\d{1,18}", r"-?\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d\d?)?"
_SHOWN = frozenset({"memory", "constraint", "licences", "exclusive", "qos"})
_SHOWN_BY_VOLCLAVA = _SHOWN | {"gpus"}  # IBM's -gpu is not in the requirement
_FIELDS = csv.reader([], delimiter=" ", skipinitialspace=True).dialect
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
    reader = _Reader(for_logs(site))
    csv.field_size_limit(3 * MAX_LINE)
    for number, record, is_closed in _records(lines):
        if not is_closed and record.startswith('"JOB_'):
            yield Skipped(number, CUT_SHORT)
        elif not _RECORD.match(record):
            yield Skipped(number, "it is not a record of lsb.acct")
        elif record[:12].upper() != '"JOB_FINISH"':
            yield Skipped(number, OTHER_RECORD, bad=False)
        elif uid is not None and record.split(None, 5)[4:5] != [str(uid)]:
            yield Skipped(number, "another user's", bad=False)
        else:
            try:
                yield reader.job(next(csv.reader([record], _FIELDS)), number)
            except IndexError:
                yield Skipped(number, CUT_SHORT)
            except (ValueError, Unreadable, csv.Error) as error:
                yield Skipped(number, str(error))


def _records(lines: Lines) -> Iterator[tuple[int, str, bool]]:
    """Yield each record with its first line's number, and whether its quotes are closed.

    A record spans lines where its command holds line breaks.
    """
    first, parts, quotes, size = 0, list[str](), 0, 0
    for number, line in lines:
        if parts and (_RECORD.match(line) or len(parts) > _LINES_OF_A_RECORD or size > MAX_LINE):
            yield first, "\n".join(parts).strip(), False
            parts, quotes, size = [], 0, 0
        quotes += line.count('"')
        if not parts:
            first = number
        parts.append(line)
        size += len(line)
        if not quotes % 2:
            yield first, "\n".join(parts).strip(), True
            parts, quotes, size = [], 0, 0
    if parts:
        yield first, "\n".join(parts).strip(), False


class _Numbers:
    """Fields that must be numbers, by their places after some field. They are checked all at once."""

    def __init__(self, patterns: dict[int, str]) -> None:
        self._patterns, self._take, self._width = patterns, operator.itemgetter(*patterns), max(patterns) + 1
        self._all = re.compile(" ".join(patterns.values()), re.A).fullmatch

    def at(self, fields: list[str], start: int) -> tuple[str, ...]:
        """Return the numbers. Raises IndexError if the record ends before one, or within it."""
        numbers: tuple[str, ...] = self._take(fields[start : start + self._width])
        if not self._all(" ".join(numbers)):
            for offset, pattern in self._patterns.items():
                _check(fields, start + offset, pattern)
        return numbers


def _check(fields: list[str], at: int, pattern: str) -> None:
    if not re.fullmatch(pattern, fields[at], re.A):
        if at == len(fields) - 1:
            raise IndexError(at)
        raise ValueError(f'field {at + 1} is "{fields[at][:40]}", where a number belongs')


def _length(fields: list[str], at: int) -> int:
    """Return the length of the list that follows a field."""
    if not (fields[at].isdecimal() and len(fields[at]) < 10):
        _check(fields, at, _INTEGER)
    return max(int(fields[at]), 0)


_HEAD = _Numbers(dict.fromkeys((2, 3, 4, 5, 6, 7, 9, 10), _INTEGER))
# From the status on: two CPU times, the largest process, the wait status, the index, the peak and the field after it.
# A record that ends with its peak may have lost digits of it. IBM's LSF has one more field before the index.
_USE = {
    ibm: _Numbers({0: _INTEGER, 4: _DECIMAL, 5: _DECIMAL, **dict.fromkeys((6, 25, at, at + 1, at + 2), _INTEGER)})
    for ibm, at in ((True, 29), (False, 28))
}


@functools.lru_cache(maxsize=4096)
def _home(user: str) -> str:
    try:
        return pwd.getpwnam(user).pw_dir
    except (KeyError, ValueError):
        return ""


def _effective(tail: list[str]) -> Optional[str]:
    """Find effectiveResReq, which includes what the queue or profile reserves. Lists of any length come before it."""
    for field in reversed(tail):
        if "rusage[" in field and _reserves(field):
            return field
    return None


@functools.lru_cache(maxsize=4096)
def _reserves(field: str) -> bool:
    return bool(_RESERVES.match(field))


def _on_one_host(requirement: str, site: Site) -> str:
    """Return the requirement of a job that ran on one host, with that span where it decides the reservation."""
    if "span[" not in requirement and "rusage" in requirement and site.lsf.reserve_per == "host":
        return f"{requirement} span[hosts=1]"
    return requirement


def _ending(status: int, wait_status: int, reason: str) -> Ending:
    if status & _DONE:
        return Ending.COMPLETED
    return _REASONS.get(reason, Ending.SIGNALLED if wait_status & 0x807F else Ending.FAILED)


class _Reader:
    """Reads records for one site. What jobs have in common is worked out once."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._request = functools.lru_cache(maxsize=1 << 14)(self._read_request)
        self._kind = functools.lru_cache(maxsize=4096)(self._read_kind)

    def job(self, fields: list[str], line: int) -> Entry:
        ibm = "." in fields[1]
        ended, job, uid, options, slots, submitted, deadline, started = map(int, _HEAD.at(fields, 0))
        user, queue, requirement = fields[11], fields[12], fields[13]
        at = 18 if not ibm and options & _VOLCLAVA_POST_EXEC else 17
        cwd, at = fields[at], at + 5
        at += 1 + _length(fields, at)  # past the hosts that it asked for
        listed = fields[at + 1 : at + 1 + _length(fields, at)]
        hosts = len({host.rpartition("*")[2] for host in listed}) if listed[1:] else len(listed)
        at += 1 + len(listed)
        status, user_s, system_s, largest_process_kib, wait_status, index, peak_kib, _ = _USE[ibm].at(fields, at)
        if started <= 0:
            return Skipped(line, NEVER_RAN, bad=False)
        name, command, project, reason = fields[at + 2], fields[at + 3], fields[at + 24], ""
        if ibm:
            requirement = _effective(fields[at + 31 :]) or requirement
            reason = fields[at + 38] if len(fields) > at + 38 else ""
        asked = (requirement, slots, hosts, queue, project, options & (_INTERACTIVE | _EXCLUSIVE), deadline > 0)
        request, identity = self._kind(asked, user, cwd, name.removesuffix(f"[{index}]"), command)
        peak_mib = checked_mib(max(int(peak_kib), int(largest_process_kib), 0) / 1024)
        times = timing(submitted, started, ended, None)
        cpu_s = max(float(user_s), 0) + max(float(system_s), 0)  # LSF writes -1 where it has none
        return PastJob(
            f"{job}[{index}]" if int(index) > 0 else str(job),
            user,
            request,
            identity,
            _ending(int(status), int(wait_status), reason),
            peak_mib,
            *times,
            uid=uid,
            doubt=SEVERAL_HOSTS if hosts > 1 else None,
            cpu_profile=steady_profile(cpu_s, times[0]),
            shows=_SHOWN if ibm else _SHOWN_BY_VOLCLAVA,
        )

    def _read_kind(
        self, asked: tuple[Any, ...], user: str, cwd: str, name: str, command: str
    ) -> tuple[Request, Identity]:
        # LSF leaves the home directory off the front.
        directory = (cwd if cwd.startswith("/") else posixpath.join(_home(user), cwd)).rstrip("/") or "/"
        work = adapter.work_of({COMMAND: command, "LSB_SUB_JOB_NAME": name}, directory, {})
        request = codec.changed(self._request(*asked), work=work)
        return request, by_command(request, user)

    def _read_request(
        self, requirement: str, slots: int, hosts: int, queue: str, project: str, options: int, has_deadline: bool
    ) -> Request:
        if hosts == 1 and slots > 1:
            requirement = _on_one_host(requirement, self._site)
        parm = {
            **{RES_REQ: requirement, adapter.TASKS: str(max(slots, 1))},
            **{"LSB_SUB_QUEUE": queue, "LSB_SUB_PROJECT_NAME": project, adapter.DEADLINE: "Y" * has_deadline},
            "LSB_SUB_INTERACTIVE": "Y" if options & _INTERACTIVE else "N",
            "LSB_SUB_EXCLUSIVE": "Y" if options & _EXCLUSIVE else "N",
        }
        return with_gpus(adapter.read_job(parm, self._site, "", {}).request, hosts)
