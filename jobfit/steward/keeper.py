"""Carries out planned changes for an account that may write the ledgers, and finishes those that were left open."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from jobcache.shared_fs import ledger
from jobcache.shared_fs.ledger import Ledger
from jobcore.errors import JobfitError
from jobfit.steward import observing
from jobfit.steward.apply import apply
from jobfit.steward.changes import JobChange
from jobfit.steward.isolation import isolated
from jobfit.steward.journal import Journal
from jobfit.steward.observing import Observer
from jobfit.steward.planners import finishing


class Keeper:
    """The writer of the ledgers. Hold `lock` from observing a job until the change that was planned for it is made."""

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
        if cases := observer.cases(jobs[0].uid, [decision_id]) if jobs else []:
            return finishing.plan_finish(observer.observe(cases[0], jobs), job_id, observer.queue)
        entries = ledger.read(observer.places, decision_id)
        return finishing.plan_release(decision_id, entries, job_id, jobs, observing.now()) if entries else []
