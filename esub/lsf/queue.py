"""Runs bjobs, bmod and brequeue for the steward, in the forms that IBM's LSF and Volclava share."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Optional

from esub.lsf import adapter
from esub.lsf.syntax.parm import HOST_LIMIT, LIMIT, RES_REQ, RESET
from esub.lsf.syntax.resreq import parse_resreq, with_default_memory
from esub.request import Unreadable
from esub.scheduler.client import call
from esub.scheduler.queue import STAYS, TIMEOUT_S, Placing, Queue, Queued, Stage
from esub.submitters import uid_of
from jobcore.findings import Finding, note
from jobcore.resources import ABSENT, MemoryBasis, Resources, number
from jobcore.schedulers.lsf_configuration import is_ibm
from jobcore.schedulers.lsf_listings import entries, shown_limit
from jobcore.units import MIB, ceil_div, unit_bytes

ENTRY_START = re.compile(r"^(?=Job <\d+(?:\[\d+\])?>,)", re.M)
_FIELDS = {
    "user": r", User <([^>\s]+)>,",
    "status": r", Status <(\w+)>, Queue <([^>\s]+)>",
    "decision": r"Job Description <jobfit=([0-9a-f]{16})>",
    "requirement": r", Requested Resources <(.*?)>(?=, [A-Z]|;\s*$)",
    "tasks": r", (\d+) (?:Task\(s\)|Processors Requested)",
    "-o": r", Output File ?\(overwrite\) <(.*?)>(?=, [A-Z\d]|;\s*$)",
    "-e": r", Error File ?\(overwrite\) <(.*?)>(?=, [A-Z\d]|;\s*$)",
}
_STAGES = {"PEND": Stage.WAITING, "PSUSP": Stage.WAITING, "EXIT": Stage.REQUEUEABLE}
_ANY_UNIT_MIB = 1024  # a bare number is written back in the unit in which it was read, with its decimals
_MISCOUNTS = "this LSF miscounts a host's memory after a change to a reservation that has no duration"
_OPTIONS = {RES_REQ: "-R", LIMIT: "-M", adapter.TASKS: "-n"}
_PLACES = {"queue": "-q", "project": "-P", "app": "-app"}
_SUBMITTED = re.compile(r"^(\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d(?: \d{4})?): *(?:\[\d+\] )?Submitted from host", re.M)
_YEARS_BACK = 12  # within which a date falls on every weekday
_uid = functools.lru_cache(maxsize=4096)(uid_of)


class LsfQueue(Queue):
    name = "lsf"
    movable = tuple(_PLACES)

    def waiting(self) -> list[Queued]:
        return [job for job in self._list("-u", "all", "-p", fine="No pending job") if job.stage is Stage.WAITING]

    def look(self, job_id: str) -> list[Queued]:
        """List one job or array.

        That output has one owner, whereas in a list of all jobs one user could forge another's entry.
        """
        array = job_id.partition("[")[0]
        found = self._list("-a", job_id, fine="is not found")
        return [job for job in found if job.job_id.partition("[")[0] == array]

    def _list(self, *options: str, fine: str) -> list[Queued]:
        text = call(["bjobs", "-UF", *options], fine=fine, timeout_s=TIMEOUT_S)
        return list(filter(None, map(parse_entry, ENTRY_START.split(text))))

    def _read(self, job: Queued) -> adapter.LsfJob:
        parm = {RES_REQ: job.memory, adapter.TASKS: str(job.cpus // _cores_per_task(job.memory) or 1)}
        if job.limit_per_host:
            parm[HOST_LIMIT] = "Y"
        return adapter.read_job(parm, self._site, "", {})

    def reservation_mib(self, job: Queued, basis: MemoryBasis) -> Optional[int]:
        try:
            reservation = self._read(job).request.resources.reservation_mib
        except Unreadable:
            return None
        return 0 if reservation is ABSENT else number(reservation)

    @functools.cached_property
    def _is_ibm(self) -> bool:
        return is_ibm(call(["lsid"], timeout_s=TIMEOUT_S))

    def following_obstacle(self) -> Optional[Finding]:
        return None

    def check_following(self) -> list[Finding]:
        if self._is_ibm:
            return [note("running jobs are followed with bmod -R", "That needs LSB_MOD_ALL_JOBS=Y in lsf.conf")]
        queues = entries(call(["bqueues", "-l"], timeout_s=TIMEOUT_S), "QUEUE")
        if untimed := [name for name, text in queues if not re.search(r"^RES_REQ:.*duration=", text, re.M)]:
            remedy = "Add `RES_REQ = rusage[duration=525600]` to each in lsb.queues, and run: badmin reconfig"
            return [note(f"running jobs are not followed in the queues {', '.join(untimed)}: {_MISCOUNTS}", remedy)]
        return super().check_following()

    def why_not_followed(self, job: Queued) -> Optional[str]:
        """Refuse a reservation with its own duration, and on Volclava one with no duration at all.

        Volclava takes a job's first such reservation off its host and adds back the last, and loses the difference.
        """
        if re.search(r"\b(duration|decay)\s*=", job.memory):
            return "its reservation has a duration or a decay of its own"
        return None if job.timed or self._is_ibm else _MISCOUNTS

    def updates(self, jobs: Sequence[Queued], others: Sequence[Queued]) -> list[Queued]:
        """Name the whole array where possible, since bmod then reaches every waiting element and no other."""
        if (
            len(jobs) > 1
            and len({(job.memory, job.cpus) for job in jobs}) == 1
            and all(o.stage is not Stage.WAITING for o in others)
        ):
            return [replace(jobs[0], job_id=jobs[0].array_id)]
        return list(jobs)

    def change(self, job: Queued, basis: MemoryBasis, old: Resources, new: Resources, place: Placing = STAYS) -> None:
        read = self._read(job)
        wanted = read.request.resources
        if new.reservation_mib != old.reservation_mib:
            wanted = replace(wanted, reservation_mib=new.reservation_mib)
        if new.cpus != old.cpus:
            wanted = replace(wanted, cpus=new.cpus, hosts=new.hosts)
        limit_basis = read.request.notation.limit
        if new.limit_mib != old.limit_mib or (new.cpus != old.cpus and limit_basis and limit_basis.per == "cpus"):
            wanted = replace(wanted, limit_mib=new.limit_mib)
        changes = adapter.modifications(read, wanted)
        changes.pop(adapter.MAX_TASKS, None)  # -n with one number sets both
        if number(new.limit_mib) is None and number(old.limit_mib) is not None:
            changes[LIMIT] = RESET
        words = []
        for name, value in changes.items():
            words += [f"{_OPTIONS[name]}n"] if value is RESET else [_OPTIONS[name], str(value)]
        if new.walltime_s != old.walltime_s and (seconds := number(new.walltime_s)):
            words += ["-W", str(ceil_div(seconds, 60))]
        for key, value in place.items():
            text = value.replace(",", " ") if key == "queue" else value
            words += [_PLACES[key], text] if text else [f"{_PLACES[key]}n"]
        if words:
            call(["bmod", *words, job.job_id], timeout_s=TIMEOUT_S)

    def cancel(self, job: Queued) -> None:
        call(["bkill", job.job_id], timeout_s=TIMEOUT_S)

    def requeue_held(self, job: Queued) -> None:
        call(["brequeue", "-e", "-H", job.job_id], timeout_s=TIMEOUT_S)

    def release(self, job: Queued) -> None:
        if job.overwritten:
            self._keep_output(job)
        call(["bresume", job.job_id], timeout_s=TIMEOUT_S)

    def _keep_output(self, job: Queued) -> None:
        """Turn -oo and -eo into -o and -e. Where LSF still means to overwrite, the next run gets a file of its own."""
        call(["bmod", *(word for pair in job.overwritten for word in pair), job.job_id], timeout_s=TIMEOUT_S)
        for option, path in (pair for now in self.look(job.job_id) for pair in now.overwritten):
            if path != os.devnull:
                call(["bmod", f"{option}o", f"{path}.rerun", job.job_id], timeout_s=TIMEOUT_S)


def _cores_per_task(requirement: str) -> int:
    if "affinity" in requirement:
        with contextlib.suppress(Unreadable):
            return parse_resreq(requirement, 1).cores_per_task or 1
    return 1


def parse_entry(text: str) -> Optional[Queued]:
    """Parse one job of `bjobs -UF`. None if its own text imitates one of the fields."""
    job_id = re.match(r"Job <([^>]+)>", text)
    found = {name: re.findall(pattern, text, re.M) for name, pattern in _FIELDS.items()}
    if not (job_id and found["user"] and found["status"]) or max(map(len, found.values())) > 1:
        return None
    uid, (status, queue) = _uid(found["user"][0]), found["status"][0]
    if uid is None:
        return None
    limit, minutes = shown_limit(text, "MEMLIMIT"), shown_limit(text, "RUNLIMIT")
    requirement = _with_default_memory("".join(found["requirement"]), text)
    stamps = [] if found["decision"] else _SUBMITTED.findall(text)
    return Queued(
        job_id=job_id[1],
        uid=uid,
        decision_id="".join(found["decision"]),
        stage=_STAGES.get(status, Stage.OTHER),
        queue=queue,
        cpus=(int(found["tasks"][0]) if found["tasks"] else 1) * _cores_per_task(requirement),
        memory=requirement,
        limit_mib=limit and limit[0] * unit_bytes(limit[1][0]) / MIB,
        walltime_s=minutes and round(minutes[0] * 60),
        rerunnable=bool(re.search(r"Submitted from host.*, Re-runnable", text)),
        held=status == "PSUSP",
        running=status in ("RUN", "SSUSP", "USUSP"),
        suspended=status in ("SSUSP", "USUSP"),
        timed=any("duration=" in line for line in re.findall(r"^ Effective: .*", text, re.M)[-1:]),
        submitted=(parse_moment(stamps[-1]) or 0.0) if stamps else 0.0,
        overwritten=tuple((option, path) for option in ("-o", "-e") for path in found[option]),
    )


def _with_default_memory(requirement: str, entry: str) -> str:
    """Return a job's requirement, with the reservation of its queue or profile if it has none of its own."""
    combined = re.findall(r"^ Combined: (.*)", entry, re.M)
    if len(combined) != 1 or "mem=" not in combined[0]:
        return requirement
    with contextlib.suppress(Unreadable):
        own, default = parse_resreq(requirement, _ANY_UNIT_MIB), parse_resreq(combined[0], _ANY_UNIT_MIB).memory
        if default and default.mib and not (own.memory or own.no_total or own.why_fixed):
            return with_default_memory(own, default)
    return requirement


def parse_moment(stamp: str) -> Optional[float]:
    """Parse a time that LSF has printed. With no year, it is in the latest in which that date fell on that weekday."""
    weekday, *words = stamp.split()
    this_year, tomorrow = time.localtime().tm_year, time.time() + 86400
    for year in words[3:] or range(this_year + 1, this_year - _YEARS_BACK, -1):
        with contextlib.suppress(ValueError):
            parts = time.strptime(f"{' '.join(words[:3])} {year}", "%b %d %H:%M:%S %Y")
            if time.strftime("%a", parts) == weekday and time.mktime(parts) < tomorrow:
                return time.mktime(parts)
    return None
