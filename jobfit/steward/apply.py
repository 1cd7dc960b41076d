"""The one place where jobfit changes a submitted job: it records the intent, calls the scheduler, records the result.

A crash or a failed call therefore leaves an open intent, which `planners.finishing` or `planners.following` settles
from what the scheduler then shows.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from cachetools import TTLCache

from esub.scheduler.queue import Queue
from jobcache.shared_fs import following, ledger
from jobcache.shared_fs.following import Followed
from jobcache.shared_fs.ledger import Ledger, OptOut
from jobcore.errors import JobfitError
from jobcore.site.paths import Places
from jobfit.steward import observing
from jobfit.steward.changes import Call, JobChange, Record, Release, Requeue
from jobfit.steward.observing import Observer
from jobfit.steward.planners import finishing

Write = Callable[[str, Record], None]  # takes the id of the decision
log = logging.getLogger(__name__)
_CLOSED_NOTICE_S = 600.0


def apply(change: JobChange, queue: Queue, write: Write) -> None:
    """Make a change. A failed call stops the later calls for its own job only, and is raised at the end."""
    if any(call.job.uid != os.geteuid() for call in change.calls):
        queue.require_rights()
    if change.intent:
        write(change.decision_id, change.intent)
    errors: dict[str, JobfitError] = {}
    for call in change.calls:
        if call.job.job_id not in errors:
            try:
                _send(call, queue)
            except JobfitError as error:
                errors[call.job.job_id] = error
    if errors:
        raise next(iter(errors.values()))
    write(change.decision_id, change.result)
    if change.calls and change.reason:
        log.info("job %s: %s", ", ".join(dict.fromkeys(call.job.job_id for call in change.calls)), change.reason)


def _send(call: Call, queue: Queue) -> None:
    if isinstance(call, Requeue):
        queue.requeue_held(call.job)
    elif isinstance(call, Release):
        queue.release(call.job)
    else:
        queue.change(call.job, call.memory_basis, call.old, call.new, call.place)


@contextlib.contextmanager
def isolated(subject: str) -> Iterator[None]:
    """Log any error in the block under `subject`, so that one job, user or file cannot stop work on the others."""
    try:
        yield
    except (JobfitError, OSError, ValueError) as error:
        log.warning("%s: %s", subject, error)
    except Exception:
        log.exception("%s: internal error", subject)


class Journal:
    """Writes each kind of record to its file, and keeps the sidecars' notices in step with running jobs' records."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._closed: TTLCache[str, Followed] = TTLCache(100_000, ttl=_CLOSED_NOTICE_S)
        self._outdated_hosts: set[str] = set()

    @functools.cached_property
    def followed(self) -> dict[str, Followed]:
        """The open records of running jobs, by key."""
        records = following.read_open(self._places)
        self._outdated_hosts.update(record.host for record in records)  # the last steward may not have told them
        return {record.key: record for record in records}

    def write(self, decision_id: str, record: Record) -> None:
        """Write a record of one of this decision's jobs."""
        if isinstance(record, Ledger):
            ledger.write(self._places, decision_id, record)
        elif isinstance(record, OptOut):
            ledger.write_opt_out(self._places, decision_id, record)
        elif isinstance(record, Followed):
            self._save(record)
        else:
            self._close(record.record)

    def catch_up(self) -> None:
        """Write the notices that a crash or a failed write has left out of date."""
        for host in list(self._outdated_hosts):
            try:
                self._notify(host)
            except OSError as error:
                log.warning("%s", error)

    def _save(self, record: Followed) -> None:
        if self.followed.get(record.key) != record:
            following.save(self._places, record)
            self.followed[record.key] = record
            self._outdated_hosts.add(record.host)
            self._notify(record.host)

    def _close(self, record: Followed) -> None:
        self._save(record)
        self._closed[record.key] = record  # its host's notice keeps it a while, since the job may still run
        following.close(self._places, record)
        del self.followed[record.key]

    def _notify(self, host: str) -> None:
        records = {**self._closed, **self.followed}.values()
        following.write_notice(self._places, host, [record for record in records if record.host == host])
        self._outdated_hosts.discard(host)


class Keeper:
    """Applies changes and finishes open ones, for an account that may write the ledgers.

    Hold `lock` from observing a job until the change that was planned for it is made.
    """

    def __init__(self, observer: Observer) -> None:
        self.observer, self.journal = observer, Journal(observer.places)
        self.lock = threading.RLock()

    def carry_out(self, changes: Sequence[JobChange]) -> None:
        """Apply changes in order. After a failed call it tries at once to finish what is open, and raises the error."""
        for change in changes:
            try:
                apply(change, self.observer.queue, self.journal.write)
            except JobfitError:
                if isinstance(change.result, Ledger):  # a job may start, or leave its epilog, before the next round
                    self.finish(change.decision_id)
                raise

    def finish_all(self) -> None:
        """Finish every change that is marked as open."""
        for decision_id in ledger.marked_open(self.observer.places):
            self.finish(decision_id)

    def finish(self, decision_id: str) -> None:
        """Finish the open changes to one decision's jobs. One that fails again stays open, and is only logged."""
        with isolated(f"decision {decision_id}"), self.lock:
            entries = ledger.read(self.observer.places, decision_id)
            if not (entries and entries.open_jobs):
                ledger.unmark(self.observer.places, decision_id)
                return
            for job_id in entries.open_jobs:
                with isolated(f"job {job_id}"):
                    for change in self._plan_finish(decision_id, job_id):
                        apply(change, self.observer.queue, self.journal.write)

    def _plan_finish(self, decision_id: str, job_id: str) -> list[JobChange]:
        observer = self.observer
        jobs = observing.look(observer.queue, job_id, None, decision_id)
        if managed_jobs := observer.managed_jobs(jobs[0].uid, [decision_id]) if jobs else []:
            return finishing.plan_finish(observer.observe(managed_jobs[0], jobs), job_id, observer.queue)
        entries = ledger.read(observer.places, decision_id)
        return finishing.plan_release(decision_id, entries, job_id, jobs, observing.now()) if entries else []
