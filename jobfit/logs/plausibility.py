"""Notices figures in a log that are likelier to be misread or mismeasured than true."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from jobcore.records import Ending
from jobcore.resources import number
from jobfit.logs.past_job import PastJob
from jobfit.output import views

_TIB, _LONG_S = 1 << 20, 90 * 86400
_FAR = 300  # times. A wrong unit makes 1,024 of a request that was a few times too large
_AT_REQUEST, _SHARE_AT_REQUEST = 0.98, 0.05
_SIZE_UNIT = "check the unit: in a table, the column's name, and on LSF, lsf.unit in site.yaml"
_SUSPICIONS = {
    "huge request": f"ask for 1 TiB or more on a host, and use under a hundredth of it; {_SIZE_UNIT}",
    "huge peak": f"peak at 4 TiB or more on a host; {_SIZE_UNIT}",
    "tiny request": f"use over a hundred times their request; {_SIZE_UNIT}",
    "tiny peak": f"peak at under 64 KiB; {_SIZE_UNIT}",
    "long": "ran for over 90 days; check the unit of the run time",
}
PAGE_CACHE = "the peaks may include page cache, which jobs do not need, so jobfit would lower them further than shown"


class Plausibility:
    """Give it each job of one log, and then ask for its warnings."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()
        self._asked_mib_s = self._used_mib_s = 0.0

    def add(self, job: PastJob) -> None:
        if not job.peak_mib or job.ending not in (Ending.COMPLETED, Ending.UNKNOWN):
            return
        counts, asked = self._counts, job.request.resources
        peak, request, hosts = job.peak_mib, asked.memory_mib or 0, number(asked.hosts) or 1
        counts["jobs"] += 1
        counts["huge request"] += request >= _TIB * hosts and request > 100 * peak
        counts["huge peak"] += peak >= 4 * _TIB * hosts
        counts["tiny request"] += 0 < 100 * request < peak
        counts["tiny peak"] += peak < 1 / 16
        counts["long"] += job.elapsed_s > _LONG_S
        counts["at request"] += _AT_REQUEST * request <= peak <= request / _AT_REQUEST
        self._asked_mib_s += request * job.elapsed_s
        self._used_mib_s += peak * job.elapsed_s * bool(request)

    def warnings(self, *, may_count_cache: bool) -> Iterator[str]:
        """`may_count_cache` is for a scheduler's log, whose peaks may be those of a cgroup."""
        jobs = self._counts["jobs"]
        found = [key for key in _SUSPICIONS if self._counts[key] > jobs / 4]
        for key in found:
            yield f"{self._counts[key]:,} of {views.counted(jobs, 'job')} {_SUSPICIONS[key]}"
        if not found and self._asked_mib_s > _FAR * self._used_mib_s > 0:
            yield f"the requests are {self._asked_mib_s / self._used_mib_s:,.0f} times the peaks; {_SIZE_UNIT}"
        if may_count_cache and (count := self._counts["at request"]) > _SHARE_AT_REQUEST * jobs:
            yield f"{count:,} of {views.counted(jobs, 'job')} ended well with a peak at their request: {PAGE_CACHE}"
