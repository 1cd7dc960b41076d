"""Reads the Standard Workload Format."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from esub.signature import imported
from esub.signature.identify import Identity
from jobcore.records import Ending
from jobcore.site.model import Site
from jobcore.units import ceil_div
from jobfit.logs.formats.neutral import Asked, neutral_request
from jobfit.logs.past_job import NEVER_RAN, Entry, PastJob, Skipped, checked_mib, steady_profile, timing
from jobfit.logs.tables.lines import Lines

_FIELDS = 18
_NUMBER = r"-?\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d\d?)?"
_ROW = re.compile(rf"\s*{_NUMBER}(?:\s+{_NUMBER}){{{_FIELDS - 1}}}(?:\s.*)?", re.A)  # some sites add fields
_ENDINGS = {1: Ending.COMPLETED, 0: Ending.FAILED, 5: Ending.SIGNALLED, -1: Ending.UNKNOWN}
_SETTING = re.compile(r"\b(UnixStartTime|MaxNodes|MaxProcs):\s*(\d{1,12})", re.I | re.A)
_EXTRA_FIELDS = re.compile(r"\bExtraFields:(.*)", re.I)


@dataclass
class _Comments:
    """What the comments so far say of the rows."""

    unixstarttime: int = 0
    maxnodes: int = 0
    maxprocs: int = 0
    extra: tuple[str, ...] = ()  # the names of the fields after the 18th

    def read(self, line: str) -> None:
        if setting := _SETTING.search(line):
            setattr(self, setting[1].lower(), int(setting[2]))
        elif names := _EXTRA_FIELDS.search(line):
            self.extra = tuple(re.findall(r"\w+", names[1].lower()))

    def hosts_for(self, cpus: int) -> int:
        """Return the fewest nodes that have so many processors."""
        return ceil_div(cpus * self.maxnodes, self.maxprocs) if 0 < self.maxnodes <= self.maxprocs else 1


def is_swf(lines: Lines) -> bool:
    """Return whether one of the file's first rows is 18 numbers."""
    rows = [row for _, line in lines.head if (row := _with_spaces(line)) and not row.startswith(";")]
    return any(map(_ROW.fullmatch, rows[:30]))


def _with_spaces(line: str) -> str:
    """Return a line as it was before a spreadsheet saved it with quotes, commas or semicolons."""
    text = line.replace('"', "").strip()
    if ";" in text and not text.startswith(";"):
        return text.replace(",", ".").replace(";", " ")
    return text.replace(",", " ").strip()


def read_swf(lines: Lines, site: Site) -> Iterator[Entry]:
    """Yield a job for each row, and a `Skipped` for each row that cannot be used.

    Its memory is an average for each processor, and so a weak stand-in for a peak.
    """
    comments = _Comments()
    for number, saved in lines:
        line = _with_spaces(saved)
        if not line or line.startswith(";"):
            comments.read(line)
        elif not _ROW.fullmatch(line):
            yield Skipped(number, f"it is not {_FIELDS} numbers")
        else:
            try:
                yield _job(line.split(), comments, site, number)
            except ValueError as error:
                yield Skipped(number, str(error))


def _job(words: list[str], comments: _Comments, site: Site, line: int) -> Entry:
    fields = list(map(float, words[:_FIELDS]))
    job, submit, wait, elapsed_s, cpus, each_cpu_s, used_kib, asked_cpus, walltime_s, asked_kib, status = fields[:11]
    user, _, program, queue = map(int, fields[11:15])
    if elapsed_s < 0:
        return Skipped(line, NEVER_RAN, bad=False)
    if status not in _ENDINGS:
        return Skipped(line, "a part of a checkpointed job", bad=False)
    extra = {name: int(word[:9]) for name, word in zip(comments.extra, words[_FIELDS:]) if word.isdecimal()}
    count = max(int(cpus if cpus > 0 else asked_cpus), 1)
    memory, peak = (checked_mib(max(kib, 0) * count / 1024) for kib in (asked_kib, used_kib))
    hosts, tasks = extra.get("nodes") or comments.hosts_for(count), extra.get("tasks") or count
    asked = Asked(count, memory, max(walltime_s, 0), hosts, tasks, extra.get("gpus", 0), str(queue) * (queue >= 0))
    name, submitted = f"program {program}" if program >= 0 else "any program", comments.unixstarttime + submit
    # SWF numbers its users from 1, so a user's number is no uid.
    return PastJob(
        f"{job:.0f}",
        f"swf-{user}",
        neutral_request(site, asked),
        Identity(imported.of_kind(name), name),
        _ENDINGS[int(status)],
        peak,
        *timing(submitted, submitted + max(wait, 0), None, elapsed_s),
        cpu_profile=steady_profile(each_cpu_s * count, elapsed_s),
    )
