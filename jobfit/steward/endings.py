"""Hears of jobs that have ended badly, from Slurm's epilog or the snapshot, and requeues those that are due."""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import time
from typing import Optional

from cachetools import TTLCache

from esub.decision.inputs import History
from esub.scheduler.queue import Queued
from jobcache.shared_fs import off_switch, snapshot
from jobcache.shared_fs.mirror import Mirror
from jobcore.errors import JobfitError
from jobcore.records import Ending, KilledRun, Run
from jobfit.steward.apply import Keeper, isolated
from jobfit.steward.managed_job import ManagedJob
from jobfit.steward.observing import Seen
from jobfit.steward.planners import requeueing

RUN_PATIENCE_S = 30.0
DECISION_PATIENCE_S = 20.0  # both together must end well before the epilog's 60 s
KILLED_RUN_S = 3600.0  # an older killed run is left alone, since its owner may have dealt with it
log = logging.getLogger(__name__)


class Endings:
    """Requeues the jobs that a lowered reservation has killed, and those that have used up a planned attempt."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._observer = keeper, keeper.observer
        self._places, self._queue = keeper.observer.places, keeper.observer.queue
        self._heard: TTLCache[KilledRun, bool] = TTLCache(10_000, ttl=2 * KILLED_RUN_S)

    def handle_killed_runs(self) -> None:
        """Handle the killed runs in the snapshot.

        On LSF, jobs that depend on a failed job keep waiting, so doing this once a round is soon enough.
        """
        for killed in snapshot.read_killed_runs(self._places.snapshot):
            age_s = time.time() - killed.ended
            if killed not in self._heard and age_s < KILLED_RUN_S and self._queue.is_job_id(killed.job_id):
                with isolated(f"job {killed.job_id}"), self._keeper.lock:
                    # The sidecar can be quicker than the scheduler, so a job that seems to run is looked at again.
                    is_late = age_s > 4 * RUN_PATIENCE_S
                    if self._handle_killed(killed, is_late=is_late) or is_late:
                        self._heard[killed] = True

    def handle_epilog(self, job_id: str, why: str) -> bool:
        """Handle a job that the epilog keeps from ending, and return whether the epilog may leave it to the steward."""
        job = self._wait_for_decision(job_id, DECISION_PATIENCE_S if why == "failed" else 0)
        managed_jobs = self._observer.managed_jobs(job.uid, [job.decision_id]) if job else []
        if not (job and managed_jobs):
            return why == "failed"
        if why != "failed":
            with self._keeper.lock:
                self._extend(managed_jobs[0], job_id, checkpointed=why == "checkpointed")
        elif self._lowered(managed_jobs[0], job_id) and requeueing.is_to_blame(managed_jobs[0], *self._ending(job)):
            with self._keeper.lock:
                if seen := self._lowered(managed_jobs[0], job_id):  # it may have changed during the wait for its run
                    self._keeper.carry_out(requeueing.plan_requeue(seen, self._queue))
        return True

    def _handle_killed(self, killed: KilledRun, *, is_late: bool) -> bool:
        """Requeue a killed run's job if that is due. Return False if the run should be looked at again."""
        managed_jobs = self._observer.managed_jobs(killed.uid, [killed.decision_id])
        if not managed_jobs:
            return False
        if killed.ending is Ending.WALLTIME:
            return self._extend(managed_jobs[0], killed.job_id, checkpointed=True)
        seen = self._lowered(managed_jobs[0], killed.job_id)
        if seen is None:
            return False
        run = self._run_since(seen.jobs[0], killed.ended)
        if not run and killed.ending is not Ending.NODE_FULL and not is_late:
            return False  # its demand comes with the run, and a busy collector is late with those
        if requeueing.is_to_blame(seen.managed, killed.ending, requeueing.needed_mib(run) if run else None):
            self._keeper.carry_out(requeueing.plan_requeue(seen, self._queue))
        return True

    def _look(self, managed: ManagedJob, job_id: str) -> Optional[Seen]:
        """Observe one job or array element. Return None if it is gone or in the middle of a requeue."""
        seen = self._observer.look(managed, job_id)
        is_this_job = [job.job_id for job in seen.jobs] == [job_id]
        return seen if is_this_job and job_id not in seen.entries.unreleased else None

    def _lowered(self, managed: ManagedJob, job_id: str) -> Optional[Seen]:
        """Observe a job. Return None unless it could be requeued at its own request now."""
        seen = None if off_switch.is_off(self._places) else self._look(managed, job_id)
        return seen if seen and requeueing.lowered_mib(seen, self._queue) else None

    def _wait_for_decision(self, job_id: str, patience_s: float) -> Optional[Queued]:
        """Return the job, after a short wait for its decision, which may be published only after its death."""
        job = next((job for job in self._queue.look(job_id) if job.job_id == job_id), None)
        end = time.monotonic() + (0 if off_switch.is_off(self._places) else patience_s)
        while job and job.rerunnable and time.monotonic() < end and not self._observer.has_decision(job):
            time.sleep(0.5)
        return job

    def _extend(self, managed: ManagedJob, job_id: str, *, checkpointed: bool) -> bool:
        """Requeue a job for its next planned attempt, and return whether it had one."""
        self._keeper.finish(managed.record.id)
        seen = self._look(managed, job_id)
        if seen is None:
            return False
        with contextlib.closing(Mirror(self._places)) as mirror:  # the epilog is answered in a thread of its own
            history = self._latest_history(managed, mirror)
            changes = requeueing.plan_extension(seen, self._queue, history, checkpointed=checkpointed)
        self._keeper.carry_out(changes)
        return bool(changes)

    def _latest_history(self, managed: ManagedJob, mirror: Mirror) -> Optional[History]:
        """Return the history of a job whose attempts have their own memory, or None if nothing may be lowered now."""
        if not managed.record.outcome.attempt_mib or off_switch.is_off(self._places):
            return None
        try:
            mirror.refresh()
        except (OSError, ValueError, JobfitError, sqlite3.Error) as error:  # the job must be requeued all the same
            log.warning("%s", error)
            return None
        return managed.history(mirror)

    def _ending(self, job: Queued) -> tuple[Ending, Optional[float]]:
        """Return how a Slurm job ended, and its demand. This waits a while for its run, which has both."""
        start, ending, demand_mib = time.time(), Ending.UNKNOWN, None
        since = start - 4 * RUN_PATIENCE_S
        while True:
            for killed in snapshot.read_killed_runs(self._places.snapshot):  # a busy collector is late with runs
                if killed.decision_id == job.decision_id and job.job_id in (killed.job_id, *killed.job_aliases):
                    ending = killed.ending if killed.ended >= since else ending
            if run := self._run_since(job, since):
                ending, demand_mib = run.ending, requeueing.needed_mib(run)
            if run or ending is Ending.NODE_FULL or time.time() >= start + RUN_PATIENCE_S:
                return Ending.SCHEDULER_LIMIT if job.out_of_memory and not ending.for_memory else ending, demand_mib
            time.sleep(1)

    def _run_since(self, job: Queued, since: float) -> Optional[Run]:
        """Return the job's latest run, if that ended no earlier than `since`."""
        job_histories = snapshot.job_histories(self._places.snapshot, job.uid, "runs", job.decision_id, most_pages=3)
        runs = (job_history.run for job_history in job_histories if job_history.run and job_history.run.ended >= since)
        return next((run for run in runs if job.job_id in (run.job_id, *run.job_aliases)), None)
