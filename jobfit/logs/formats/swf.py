"""Reads the Standard Workload Format. Its memory is an average for each processor, so a weak stand-in for a peak."""

from __future__ import annotations

import re
from collections.abc import Iterator

from esub.signature import imported
from esub.signature.identify import Identity
from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.logs.formats.plain import neutral_request
from jobfit.logs.past_job import NEVER_RAN, Entry, PastJob, Skipped, checked_mib, steady_profile, timing
from jobfit.logs.tables.lines import Lines

_FIELDS = 18
_NUMBER = r"-?\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d\d?)?"
_ROW = re.compile(rf"\s*{_NUMBER}(?:\s+{_NUMBER}){{{_FIELDS - 1}}}(?:\s.*)?", re.A)  # some sites add fields
_ENDINGS = {1: Ending.COMPLETED, 0: Ending.FAILED, 5: Ending.SIGNALLED, -1: Ending.UNKNOWN}


def is_swf(lines: Lines) -> bool:
    """Return whether one of the file's first rows is 18 numbers."""
    rows = [line for _, line in lines.head if not line.lstrip().startswith(";")]
    return any(map(_ROW.fullmatch, rows[:30]))


def read_swf(lines: Lines, site: Site) -> Iterator[Entry]:
    """Yield a job for each row, and a `Skipped` for each row that cannot be used."""
    epoch = 0
    for number, line in lines:
        if line.lstrip().startswith(";"):
            start = re.search(r"UnixStartTime:\s*(\d{1,12})", line, re.I)
            epoch = int(start[1]) if start else epoch
        elif not _ROW.fullmatch(line):
            yield Skipped(number, f"it is not {_FIELDS} numbers")
        else:
            try:
                yield _job([float(word) for word in line.split()[:_FIELDS]], epoch, site, number)
            except ValueError as error:
                yield Skipped(number, str(error))


def _job(fields: list[float], epoch: int, site: Site, line: int) -> Entry:
    job, submit, wait, elapsed_s, cpus, each_cpu_s, used_kib, asked_cpus, walltime_s, asked_kib, status = fields[:11]
    user, _, program, queue = map(int, fields[11:15])
    if elapsed_s < 0:
        return Skipped(line, NEVER_RAN, bad=False)
    if status not in _ENDINGS:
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
        _ENDINGS[int(status)],
        peak,
        *times,
        cpu_profile=steady_profile(each_cpu_s * count, elapsed_s),
    )
