"""Pages a growing job's cold memory out ahead of need, so that the job does not sleep in reclaim itself.

That saves the job time where a CPU is idle. It needs memory.reclaim, and so cgroup v2 and Linux 5.19. Elsewhere the
job reclaims for itself. The pager's CPU time counts in the job's slowdown, and kswapd's counts in no job's.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from typing import Optional

from jobcore.service.server import Server
from jobcore.units import MIB
from jobstarter.job import Job
from jobstarter.kernel import procfs

AHEAD_S = 2.0  # of growth, which is two samples at the slowest
LEAST_BATCH, MOST_BATCH = 0.02, 0.1  # of the memory that the job is to keep

# A write to memory.reclaim lasts until the pages are out. A process of its own does it, at the lowest priority: where
# every CPU is busy it would only move the work from one process to another, and a thread would hold up the sidecar.
_HELPER = 'while read -r amount file; do echo "$amount" >"$file"; echo; done'
_NICEST = 19


def batch(job: Job, spare: float) -> int:
    """Return the bytes to page out now. `spare` is what the node can still give before the kernel reclaims.

    Only a job that is capped, or was put below its demand on purpose, is paged. It keeps its hot set.
    """
    allocation, meter, ahead = job.allocation, job.meter, AHEAD_S * job.swapping.growth_per_s
    if ahead <= 0 or job.is_stopped or not allocation.enforced:
        return 0
    if cap := job.resident_cap():
        keep, spare = cap, 0
    elif allocation.controls.below_demand and allocation.reservation_mib:
        keep, spare = allocation.reservation_mib * MIB - job.swapping.uncharged, max(spare, 0)
    else:
        return 0
    ahead = min(ahead, MOST_BATCH * keep)  # a burst may well end before it has used up the room
    short = min(ahead - spare, meter.resident + ahead - keep)
    cold = meter.resident - job.earlier_hot
    return max(round(min(max(short, LEAST_BATCH * keep), cold)), 0) if short > 0 else 0


class Pager:
    """Hands one batch at a time to its helper, and books the helper's CPU time to the job."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._helper: Optional[subprocess.Popen[bytes]] = None
        self._busy_with: Optional[Job] = None
        self._booked_ns = 0

    def advance(self, job: Job, spare: float) -> None:
        """Start to page out a batch of the job, if one is due. Call it after each sample of the job's memory."""
        if self._busy_with or not job.cgroup or not (amount := batch(job, spare)):
            return
        if file := job.cgroup.partial_evictor():
            try:
                self._send(b"%d %s\n" % (amount, os.fsencode(file)))
            except OSError:  # the job then reclaims for itself
                self.close()
            else:
                self._busy_with = job

    def close(self) -> None:
        helper, self._helper, self._busy_with = self._helper, None, None
        if helper and helper.stdout:
            self._server.unwatch(helper.stdout.fileno())
            helper.kill()
            with contextlib.suppress(OSError):
                helper.communicate()

    def _send(self, request: bytes) -> None:
        if self._helper is None:
            self._helper = subprocess.Popen(
                ["/bin/sh", "-c", _HELPER, "jobfit-pager"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._booked_ns = 0
            if self._helper.stdout:
                self._server.watch(self._helper.stdout.fileno(), self._answered)
            os.setpriority(os.PRIO_PROCESS, self._helper.pid, _NICEST)
        if self._helper.stdin:
            self._helper.stdin.write(request)

    def _answered(self) -> None:
        helper, job, self._busy_with = self._helper, self._busy_with, None
        if not (helper and helper.stdout and helper.stdout.read(1)):
            self.close()
        elif job:
            used_ns = procfs.cpu_clock_ns(helper.pid) or self._booked_ns
            job.swapping.paging_cpu_s += (used_ns - self._booked_ns) / 1e9
            self._booked_ns = used_ns
