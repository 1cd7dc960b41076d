"""Finds what users asked for, where a scheduler's log has only what jobfit granted."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Optional

from jobcache.learning.samples import was_given_less
from jobcore.errors import JobfitError
from jobcore.resources import UNKNOWN, Resources, number
from jobfit.context import Context
from jobfit.logs.past_job import PastJob
from jobfit.logs.stored import user_of
from jobfit.output import views
from jobfit.report.sources import open_source

_CLOCKS_DIFFER_S = 300


class _Lowered(NamedTuple):
    """A run to which jobfit gave less than it asked for."""

    started: float
    requested: Resources


class OwnRequests:
    """Puts the users' own requests back into a scheduler's log, which has the lowered ones once jobfit enforces.

    It reads jobfit's records on this machine, if it has any, when the first job with a user and a start comes.
    """

    def __init__(self, context: Context, since: float) -> None:
        self._context, self._since = context, since
        self._lowered: Optional[dict[tuple[str, str], list[_Lowered]]] = None
        self._restored = 0
        self._may_lack_some = False

    def restore(self, job: PastJob) -> PastJob:
        """Return the job with the CPUs and memory that its user asked for, if jobfit lowered them."""
        if job.started is None or not job.user:
            return job
        if self._lowered is None:
            self._lowered = self._read()
        for started, own in self._lowered.get((job.user, job.job_id), ()):
            if abs(started - job.started) <= _CLOCKS_DIFFER_S:
                self._restored += 1
                request = replace(job.request, resources=_as_asked(job.request.resources, own))
                return job._replace(request=request)
        return job

    def warnings(self) -> Iterator[str]:
        if self._restored:
            yield (
                f"jobfit had lowered {views.counted(self._restored, 'job')} already, so each counts with its user's own"
                " request from jobfit's records; `jobfit report` has what was in fact saved"
            )
        if self._may_lack_some:
            yield (
                "jobfit runs here, and not all of its records can be read, so a request that it lowered may count as"
                " the user's own; replay as root on the collector's machine, or see `jobfit report`"
            )

    def _read(self) -> dict[tuple[str, str], list[_Lowered]]:
        lowered: dict[tuple[str, str], list[_Lowered]] = collections.defaultdict(list)
        places = self._context.places
        if not (os.path.exists(places.store) or os.path.exists(places.submit_socket)):
            return lowered
        try:
            source = open_source(self._context, None, self._since, math.inf, views.warn)
            for run in (job_history.run for job_history in source.job_histories):
                if run and run.requested and not run.imported and was_given_less(run):
                    lowered[user_of(run), run.listed_id].append(_Lowered(run.started, run.requested))
            self._may_lack_some = source.uid is not None or bool(source.cut_short)
        except (JobfitError, OSError):
            self._may_lack_some = True
        return lowered


def _as_asked(logged: Resources, own: Resources) -> Resources:
    """Return the log's amounts with the user's own CPUs and memory. The log has what the request left open."""
    mib = own.reservation_mib
    if mib is UNKNOWN:
        each, hosts = number(own.host_reservation_mib), number(logged.hosts)
        mib = each * hosts if each and hosts else logged.reservation_mib
    cpus = max(number(own.cpus) or 1, number(logged.cpus) or 1)
    return replace(logged, cpus=cpus, reservation_mib=mib, limit_mib=own.limit_mib)
