"""Reports runs, faults and the node's state through the outbox. Asks the scheduler for any ending that is unknown."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Optional

from jobcache.shared_fs import keys, off_switch, spool
from jobcore.records import Ending, Fault, NodeState, Record, Run, StillRunning
from jobcore.schedulers.traits import LOCAL
from jobcore.service.background import BackgroundCalls, PeriodicTask
from jobcore.service.faults import FaultCounter
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation
from jobstarter.job import Job
from jobstarter.kernel import procfs, swap
from jobstarter.measure.tracking import Tracker
from jobstarter.schedulers import registry
from jobstarter.sidecar.journal import Journal

REPORT_S = 86400.0
_HURRIES, _BUSY_S = 12, 60.0
_PAUSES_S = (0.5, 1, 2, 4, 8, 16, 32)  # the scheduler hears of the end only after its own clean-up
_MOST_OPEN = 256

log = logging.getLogger(__name__)


class Reporter:
    """Writes records to its `outbox`, or with none to this machine's common one, which a command ships."""

    def __init__(self, places: Places, outbox: Optional[Path], journal: Journal) -> None:
        self.faults = FaultCounter(places)
        self._places, self._own_outbox, self._journal = places, outbox, journal
        self._unwritten: list[tuple[Job, Run]] = []
        self._unwritten_faults: list[Fault] = []
        self._leftover: list[Job] = []  # whose cgroups could not be removed yet
        self._reported: Optional[NodeState] = None
        self._shipper: Optional[PeriodicTask] = None
        self._hurried = collections.deque([-math.inf], maxlen=_HURRIES)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def start_shipping(self, interval_s: float, keys_fetched: Callable[[], None]) -> None:
        """Start a background task that ships the outbox, and follows the site's keys and the off switch."""

        def ship() -> None:
            keys.shared_key(self._places, create=False)
            keys_fetched()
            off_switch.follow(self._places)
            spool.ship(self._own_outbox or self._places.outbox, self._places)

        self._shipper = PeriodicTask("reach the shared filesystem", ship, interval_s)

    def add_run(self, job: Job, run: Run) -> None:
        self._unwritten.append((job, run))
        self._write_runs()

    def add_running(self, run: Run) -> None:
        """Report a job so far. Nothing is lost if that cannot be written, since its run will come."""
        with contextlib.suppress(OSError):
            self._write([StillRunning(run)])

    def report_state(self, state: NodeState) -> None:
        """Tell the collector whether and how jobs can swap here, when that changes and once a day."""
        last = self._reported
        if last is None or replace(last, time=state.time) != state or state.time - last.time > REPORT_S:
            self._write([state])
            self._reported = state

    def retry(self) -> None:
        """Write what could not be written, and remove the cgroups that were still busy."""
        self._write_runs()
        self._leftover = [job for job in self._leftover if not self._clean_up(job)]

    def close(self) -> None:
        self._write_runs()
        if self._shipper:
            self._shipper.finish(2)

    def _write_runs(self) -> None:
        """Write the waiting runs and faults, and only then remove those runs' jobs from the journal."""
        self._unwritten_faults = self._unwritten_faults or list(self.faults.take())
        records: list[Record] = [*(run for _, run in self._unwritten), *self._unwritten_faults]
        if not records:
            return
        try:
            self._write(records)
        except OSError as error:
            outbox = self._own_outbox or self._places.outbox
            log.error("cannot write to %s: %s; %d runs wait in memory", outbox, error, len(self._unwritten))
            return
        written, self._unwritten, self._unwritten_faults = self._unwritten, [], []
        self._leftover += [job for job, _ in written if not self._clean_up(job)]

    def _write(self, records: list[Record]) -> None:
        with contextlib.nullcontext() if self._own_outbox else self._places.as_account():
            spool.write_batch(self._own_outbox or self._places.outbox, records)
        now = time.monotonic()
        if self._shipper and now - self._hurried[0] > _BUSY_S:  # a busy node ships its runs together, at its own pace
            self._hurried.append(now)
            self._shipper.hurry()

    def _clean_up(self, job: Job) -> bool:
        try:
            if job.cgroup and not job.cgroup.remove():
                return False
            self._journal.remove(job)
        except OSError as error:
            log.error("cannot clean up after job %s: %s", job.allocation.job_id, error)
            return False
        return True


class Inquiries:
    """Holds back a run whose ending is unknown for up to about a minute, while it asks the scheduler.

    The scheduler is the last source. Before it come the kernel's exit record, which needs CAP_NET_ADMIN; `jobfit run`,
    which is the job's parent; and /proc or the job's pidfd.
    """

    def __init__(self, site: Site, background: BackgroundCalls) -> None:
        self._site, self._background = site, background
        self._open: dict[str, tuple[Run, Callable[[Run], None]]] = {}

    def settle(self, allocation: Allocation, run: Run, report: Callable[[Run], None]) -> None:
        """Call `report` with the run: at once if its ending is known, and else when the scheduler has answered."""
        can_ask = allocation.leads and allocation.traits is not LOCAL and len(self._open) < _MOST_OPEN
        if run.ending is not Ending.UNKNOWN or not can_ask:
            report(run)
            return
        self._open[run.part] = run, report
        self._background.run(partial(self._ask, allocation), partial(self._answered, run.part))

    def give_up(self) -> None:
        """Report the waiting runs as they are."""
        for part in list(self._open):
            self._answered(part, Ending.UNKNOWN)

    def _ask(self, allocation: Allocation) -> Ending:
        scheduler = registry.get(allocation.scheduler)
        ending = scheduler.ask_ending(allocation, self._site)
        for pause_s in _PAUSES_S:
            if ending is None:
                time.sleep(pause_s)
                ending = scheduler.ask_ending(allocation, self._site)
        return ending or Ending.UNKNOWN

    def _answered(self, part: str, ending: Ending) -> None:
        if part in self._open:
            run, report = self._open.pop(part)
            usage = replace(run.usage, exit_code=0) if ending is Ending.COMPLETED else run.usage
            report(replace(run, ending=ending, usage=usage))


def node_state(site: Site, tracker: Tracker, *, has_cgroups: bool) -> NodeState:
    """Return this node's report, with the reason why no job can go below its demand here, if there is one."""
    lack = None
    if not procfs.meminfo()["SwapTotal"]:
        lack = "swap is off"
    elif not swap.is_wanted():
        lack = "vm.swappiness is 0"
    elif tracker.limitation or not procfs.delay_accounting_is_on():
        lack = "delays cannot be measured"
    elif not has_cgroups or not site.node.guard:
        lack = "the guard is off or has no cgroups"
    host = os.uname().nodename
    return NodeState(time.time(), host, site.server_type_of(host), lack, swap.tier())
