"""Requeues a running job with its own request. A sidecar runs this as a program, which outlives it if need be."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Optional

from esub.lsf.queue import LsfQueue
from esub.scheduler.client import call
from esub.scheduler.queue import Queued, Stage
from jobcache.shared_fs import ledger
from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.resources import ABSENT, MemoryBasis, Resources
from jobcore.schedulers import lsf_configuration
from jobcore.schedulers.lsf_send_back import REQUEUED, SendBack
from jobcore.site.model import Site
from jobcore.site.paths import Places

REASON = "its node could not give it its request in time"
_PATIENCE_S = 30.0
_LONGEST_END_S = 86400.0  # a job's own TERMINATE action or post-execution may take long


def main(text: str) -> None:
    """Carry out the order. Whatever fails on the way, a job that this has put on hold is let go again."""
    order = codec.loads(SendBack, text)
    queue = LsfQueue(lsf_configuration.as_configured(Site(lsf=order.lsf)))
    patience_s = _PATIENCE_S  # LSF may have taken a requeue whose answer was lost
    with _told(order):
        call(["brequeue", "-H", order.job_id], timeout_s=_PATIENCE_S)
        patience_s = _LONGEST_END_S
        os.write(1, f"{REQUEUED}\n".encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    job = _once_held(queue, order, patience_s)
    if job is None:
        return
    with _told(order):
        _restore(queue, job, order)
    with _told(order):
        if order.run_limit:
            call(["bmod", "-W", order.run_limit, job.job_id], timeout_s=_PATIENCE_S)
    while job:
        with _told(order):
            queue.release(job)
            return
        time.sleep(1)
        job = _once_held(queue, order, _LONGEST_END_S)
        job = job and replace(job, overwritten=())  # so that a refused bmod does not keep it on hold


@contextlib.contextmanager
def _told(order: SendBack) -> Iterator[None]:
    """Report a failed step in the service's log, and go on to the next."""
    try:
        yield
    except (JobfitError, OSError, ValueError) as error:
        with contextlib.suppress(OSError):
            os.write(2, f"sending back job {order.job_id}: {error}\n".encode())


def _once_held(queue: LsfQueue, order: SendBack, patience_s: float) -> Optional[Queued]:
    """Wait until the job is on hold in the queue, and return it. Return None if it is gone, or never gets there."""
    began = time.monotonic()
    while (waited_s := time.monotonic() - began) < patience_s:
        with _told(order):
            jobs = queue.look(order.job_id)
            if not jobs or jobs[0].stage is Stage.WAITING:
                return jobs[0] if jobs and jobs[0].held else None
        time.sleep(min(0.5 + waited_s / 10, _PATIENCE_S))
    return None


def _restore(queue: LsfQueue, job: Queued, order: SendBack) -> None:
    """Give the job its own memory and tasks, and write that in its ledger, where its next node finds it."""
    now = Resources(job.cpus, queue.reservation_mib(job, MemoryBasis()) or ABSENT, hosts=1)
    own = replace(now, cpus=order.cpus or job.cpus, reservation_mib=order.reservation_mib or now.reservation_mib)
    queue.change(job, MemoryBasis(), now, own)
    restored = ledger.Amendment(
        time.time(), ledger.RESTORED, order.reservation_mib or 0, REASON, cpus=order.cpus or 0, only=order.job_id
    )
    opt_out = ledger.OptOut(ledger.VERSION, order.job_id, (restored,))
    writer = threading.Thread(target=_write, args=(order, opt_out), daemon=True)  # the shared filesystem may hang
    writer.start()
    writer.join(_PATIENCE_S)


def _write(order: SendBack, opt_out: ledger.OptOut) -> None:
    places = Places(*map(Path, order.directories))
    with _told(order), places.as_account():
        ledger.write_opt_out(places, order.decision_id or "", opt_out)


if __name__ == "__main__":
    main(sys.argv[1])
