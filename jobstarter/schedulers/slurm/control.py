"""Adds time to a job, requeues it and closes the node, through Slurm's commands and as root."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from jobcore.findings import Finding, note, ok, problem
from jobcore.schedulers import slurm_commands, slurm_time_min
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter.allocation import Allocation
from jobstarter.schedulers.control import CLOSED_S, NodeControl, NodeFacts
from jobstarter.schedulers.slurm import running_job
from jobstarter.schedulers.slurm.controller import lists_node
from jobstarter.schedulers.slurm.node_facts import ThisNode
from jobstarter.schedulers.slurm.running_job import RunningJob

NO_RESERVATIONS = "Slurm does not let root on this node make a reservation"
NO_UPDATES = "Slurm does not let root on this node change a job's time limit"
_RETRY_S = 120.0  # after Slurm has refused a right
_JOBS_TO_TRY = 3  # a job from scrontab takes no update at all
# It leaves running jobs and other reservations alone, and stays on this node even if that is drained.
# So a job in another reservation with OVERLAP or MAINT can still start on a closed node, where it waits like any other.
_RESERVATION = ("Users=root", "Flags=IGNORE_JOBS,OVERLAP,STATIC_ALLOC")


class SlurmControl(NodeControl):
    def __init__(self, site: Site, places: Places, node: str) -> None:
        super().__init__(site, places, node)
        self._here = ThisNode(site, node)
        self._changing_job = threading.Lock()  # an update writes values that it has read just before
        self._may_reserve = self._may_update = False  # each is true once it has been seen to work
        self._refusal: Optional[str] = None
        self._retry_at = 0.0

    def ask(self) -> Optional[NodeFacts]:
        facts = self._here.ask()
        if facts is None:
            return None
        if time.monotonic() >= self._retry_at:
            self._refusal = self._try_rights()
            self._retry_at = time.monotonic() + (_RETRY_S if self._refusal else 0)
        return replace(facts, no_credit=self._refusal)

    def add_time(self, allocation: Allocation, minutes: int) -> bool:
        with self._changing_job:
            job = self._job_of(allocation)
            if job is None:
                return False
            # Root's update frees the limit from MaxTime and MaxWall, also for when Slurm requeues the job.
            settings = running_job.credit_settings(job, allocation, minutes)
            if settings and not self._update(job, *settings):
                self._may_update = False
                return False
            shown = slurm_commands.query(self._site, "scontrol", "--oneliner", "show", "step", job.job_id)
            for step, limit in running_job.step_limits(shown or "", job).items():
                self._scontrol("update", f"StepId={step}", f"TimeLimit={limit + minutes}")
            return True

    def uncut_time(self, allocation: Allocation) -> bool:
        config = slurm_commands.query(self._site, "scontrol", "show", "config") or ""
        if not slurm_time_min.why_not_soft(self._site, config):  # then it was the job's owner who cut it
            return False
        with self._changing_job:
            job, minutes = self._job_of(allocation), (allocation.walltime_s or 0) // 60
            return bool(job and job.minutes and job.minutes < minutes and self._update(job, f"TimeLimit={minutes}"))

    def send_back(self, allocation: Allocation, credited_minutes: int) -> bool:
        """Requeue the job and then change it, in the two minutes for which Slurm keeps a requeued job waiting.

        The job's own record says what was credited, also in its earlier runs, so `credited_minutes` is not needed.
        """
        with self._changing_job:
            job = self._job_of(allocation)
            if job is None or not job.can_go_back:
                return False
            if not (self._update(job, running_job.sent_back_setting(job)) and self._scontrol("requeue", job.listed_id)):
                return False
            self._resize(job, running_job.own_size_settings(job, allocation))
            if job.own_minutes != job.minutes:
                self._update(job, f"TimeLimit={job.own_minutes}")
            if allocation.has_time_estimate:
                self._update(job, "TimeMin=0")
            return True

    def close(self) -> bool:
        name, end = f"ReservationName={self._closing_name}", f"EndTime=now+{CLOSED_S}"
        is_closed = self._scontrol("update", name, end) or self._reserve(self._closing_name, "StartTime=now", end)
        if not is_closed:
            self._may_reserve = False
        return is_closed

    def reopen(self) -> None:
        self._scontrol("delete", f"ReservationName={self._closing_name}")

    def check(self) -> Iterator[Finding]:
        if self._here.ask() is None:  # this is no worker, or doctor says elsewhere that Slurm does not answer
            return
        node = self._here.name
        if os.geteuid() != 0:
            yield note(f"it is not known whether {node} can be closed and can credit jobs", "Run doctor as root")
            return
        if self._try_reserving():
            yield ok(f"root on {node} may make the reservation that closes it")
        else:
            remedy = "Have slurmctld take this node's root for uid 0, and keep root's association in slurmdbd"
            yield problem(f"{NO_RESERVATIONS}, so it cannot be closed", remedy)
        may_update = self._try_updating()
        if may_update is None:
            yield note(f"no job runs on {node}, so adding time to one was not tried", "Run doctor while one does")
        elif may_update:
            yield ok(f"root on {node} may add time to a job")
        else:
            remedy = "Have job_submit's slurm_job_modify accept the updates of uid 0; slurmctld's log has the cause"
            yield problem(f"{NO_UPDATES}, so a job cannot be credited", remedy)

    @property
    def _closing_name(self) -> str:
        return f"jobfit-closed-{self._here.name}"

    def _try_rights(self) -> Optional[str]:
        """Try each right that has not been seen to work, and return which one is missing."""
        self._may_reserve = self._may_reserve or self._try_reserving()
        if not self._may_reserve:
            return NO_RESERVATIONS
        may_update = self._may_update or self._try_updating()
        self._may_update = bool(may_update)
        return NO_UPDATES if may_update is False else None

    def _try_reserving(self) -> bool:
        """Make a reservation that has ended already, and so keeps out no job, and return whether that worked."""
        name = f"jobfit-test-{self._here.name}-{os.urandom(3).hex()}"
        start, end = (time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() - ago)) for ago in (121, 120))
        is_made = self._reserve(name, f"StartTime={start}", f"EndTime={end}")
        if is_made:
            self._scontrol("delete", f"ReservationName={name}")
        return is_made

    def _try_updating(self) -> Optional[bool]:
        """Give a job here the time limit that it has, and return whether that worked. None if there is no job."""
        worked = None
        for job_id in self._here.job_ids()[:_JOBS_TO_TRY]:
            with self._changing_job:
                job = self._look(job_id)
                if job and self._update(job, f"TimeLimit={job.minutes or 'UNLIMITED'}"):
                    return True
            if job and self._look(job_id):  # it has not merely ended meanwhile
                worked = False
        return worked

    def _job_of(self, allocation: Allocation) -> Optional[RunningJob]:
        """Return the job if it is that user's and runs here. Its id is only the user's word."""
        job = self._look(allocation.job_id)
        return job if job and job.uid == allocation.uid and lists_node(job.nodes, self._here.name) else None

    def _look(self, job_id: str) -> Optional[RunningJob]:
        options = ("--noheader", "--all", "--noconvert", running_job.LAYOUT, f"--jobs={job_id}")
        return running_job.parse(slurm_commands.query(self._site, "squeue", *options) or "", job_id)

    def _resize(self, job: RunningJob, settings: list[str]) -> None:
        """Change a waiting job's size, in its owner's name if the site allows that, which keeps its limits in force."""
        if settings and not self._scontrol(f"--uid={job.uid}", "update", f"JobId={job.listed_id}", *settings):
            self._update(job, *settings)

    def _update(self, job: RunningJob, *settings: str) -> bool:
        return self._scontrol("update", f"JobId={job.listed_id}", *settings)

    def _reserve(self, name: str, *times: str) -> bool:
        return self._scontrol("create", f"ReservationName={name}", f"Nodes={self._here.name}", *times, *_RESERVATION)

    def _scontrol(self, *words: str) -> bool:
        return slurm_commands.query(self._site, "scontrol", *words) is not None
