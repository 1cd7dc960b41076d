"""Carries out the policy's `idle` action: mails the owners of idle jobs, and cancels a job where a rule says so."""

from __future__ import annotations

import collections
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from email.message import EmailMessage
from typing import Optional

from cachetools import TTLCache

from esub.policy.model import Idle, IdleOf
from esub.scheduler.queue import Queued
from jobcache.shared_fs import live
from jobcache.shared_fs.live import IdleNote, Job
from jobcore.errors import JobfitError
from jobcore.records import DecisionRecord
from jobcore.resources import ABSENT
from jobcore.site.model import MailSite
from jobcore.units import format_seconds
from jobfit.output import mail
from jobfit.steward import observing
from jobfit.steward.apply import isolated
from jobfit.steward.observing import Observer
from jobfit.steward.planners import idling

_LOCAL_SERVER = ("localhost", 25)
_MOST_LOOKS = 100  # at jobs in the scheduler, in one round
_BETWEEN_MAILS_S = 600.0  # to one user, unless a rule's `after` is shorter
log = logging.getLogger(__name__)
Step = tuple[Job, IdleNote]


class IdleJobs:
    """Call `work` in each round."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._places, self._queue = observer, observer.places, observer.queue
        self._notes: dict[tuple[str, bool], IdleNote] = {}  # by the job's id, and whether the step was real
        self._seen_running: TTLCache[str, float] = TTLCache(1_000_000, ttl=3600)  # with its run time then
        self._paused_until: TTLCache[object, float] = TTLCache(1_000_000, ttl=live.KEPT_S)  # by job id, and by uid

    @property
    def _mail(self) -> MailSite:
        """How to send mail. Most sendmail programs gain rights when they start, which the steward's unit forbids."""
        site = self._observer.settings.site.mail
        return site if site.smtp or site.sendmail != MailSite.sendmail else replace(site, smtp=_LOCAL_SERVER)

    def work(self) -> None:
        actions = [rule.actions.idle for rule in self._observer.settings.policy.rules]
        shortest_s = min((action.after_s for action in actions if isinstance(action, Idle)), default=None)
        if shortest_s is None:
            return
        jobs = [job for job in live.read_cluster(self._places).jobs if job.scheduler == self._queue.name]
        self._load(jobs)
        by_user: dict[int, list[Job]] = collections.defaultdict(list)
        for job in jobs:
            if job.decision_id and max(job.cpu_idle_s or 0, job.gpu_idle_s or 0) >= shortest_s:
                by_user[job.uid].append(job)
        for uid, own in by_user.items():
            with isolated(f"the idle jobs of uid {uid}"):
                self._attend(uid, own, shortest_s, max(_MOST_LOOKS // len(by_user), 1))

    def _load(self, jobs: Sequence[Job]) -> None:
        running, oldest = {job.id for job in jobs}, time.time() - live.KEPT_S
        notes = live.read_notes(self._places, self._queue.name)
        self._notes = {(note.id, note.enforced): note for note in notes if note.id in running or note.time > oldest}

    def _save(self, notes: Sequence[IdleNote]) -> None:
        self._notes.update({(note.id, note.enforced): note for note in notes})
        live.write_notes(self._places, self._queue.name, self._notes.values())

    def _attend(self, uid: int, jobs: Sequence[Job], shortest_s: float, most_looks: int) -> None:
        records = self._observer.decisions(uid, {job.decision_id or "" for job in jobs})
        may_mail = not self._is_paused(uid)
        due = [
            (job, note)
            for job in jobs
            if (record := records.get(job.decision_id or "")) and not self._is_paused(job.id)
            for note in self._due_notes(job, record)
            if may_mail or note.step == live.CANCELLED or not note.enforced
        ]
        confirmed = [
            (job, note, found) for job, note in due[:most_looks] if (found := self._confirmed(job, shortest_s))
        ]
        if shadowed := [note for _, note, _ in confirmed if not note.enforced]:
            self._save(shadowed)
            for note in shadowed:
                log.info("job %s: %s", note.job_id, note)
        real = [each for each in confirmed if each[1].enforced]
        cancelled = [
            (job, note) for job, note, found in real if note.step == live.CANCELLED and self._cancel(note, found)
        ]
        if warned := [(job, note) for job, note, _ in real if note.step == live.MAILED]:
            self._paused_until[uid] = time.time() + min(shortest_s, _BETWEEN_MAILS_S)
            with isolated(f"the mail to uid {uid}"):
                self._warn(uid, warned, records)
        if cancelled:
            mail.send(self._mail, self._compose(uid, cancelled, records))

    def _is_paused(self, key: object) -> bool:
        return time.time() < self._paused_until.get(key, -math.inf)

    def _due_notes(self, job: Job, record: DecisionRecord) -> list[IdleNote]:
        """Return the step that the enforced rules call for, and the one that a rule in shadow mode would take."""
        if record.outcome.granted.gpus in (ABSENT, 0):  # it may only have inherited CUDA_VISIBLE_DEVICES
            job = job._replace(gpu_idle_s=None)
        matched = self._observer.rules_now(record.idle_rules)
        is_enforced = record.mode == "enforce"
        modes = [(matched.enforced, True)] if is_enforced else []
        if not is_enforced or matched.active.source.get("idle") is not matched.enforced.source.get("idle"):
            modes.append((matched.active, False))
        notes = (
            idling.next_note(job, rules, self._notes.get((job.id, enforced)), time.time(), enforced=enforced)
            for rules, enforced in modes
        )
        return list(filter(None, notes))

    def _confirmed(self, job: Job, pause_s: float) -> Optional[Queued]:
        """Return the job as its scheduler lists it, once that has said before and after a report that it runs.

        A suspended job looks idle to its node. And a job tells its node its own id, which only the scheduler can check.
        """
        if self._seen_running.get(job.id) == job.elapsed_s:
            return None
        found = None
        if self._queue.is_job_id(job.job_id):
            listed = observing.look(self._queue, job.job_id, job.uid, job.decision_id or "")
            found = next((each for each in listed if each.job_id == job.job_id), None)
        if found is None or not found.running or found.suspended:
            self._seen_running.pop(job.id, None)
            self._paused_until[job.id] = time.time() + pause_s
            return None
        if self._seen_running.pop(job.id, None) is not None:
            return found
        self._seen_running[job.id] = job.elapsed_s
        return None

    def _cancel(self, note: IdleNote, job: Queued) -> bool:
        with isolated(f"job {note.job_id}"):
            self._queue.cancel(job)
            log.warning("job %s: %s", note.job_id, note)
            self._save([note])
            return True
        return False

    def _warn(self, uid: int, steps: Sequence[Step], records: dict[str, DecisionRecord]) -> None:
        """Mail the owner. The intent is saved first, so that after a crash no job is mailed of twice, or cancelled."""
        message, before = self._compose(uid, steps, records), dict(self._notes)
        self._save([replace(note, step=live.MAILING) for _, note in steps])
        try:
            mail.send(self._mail, message)
        except JobfitError:
            self._notes = before
            self._save([])
            raise
        self._save([note for _, note in steps])
        for _, note in steps:
            log.info("job %s: %s", note.job_id, note)

    def _compose(self, uid: int, steps: Sequence[Step], records: dict[str, DecisionRecord]) -> EmailMessage:
        jobs = [
            {
                "job_id": job.job_id,
                "label": records[note.decision_id].label,
                "hosts": job.hosts,
                "what": note.what,
                "idle_for": format_seconds(round(idling.idle_s(job, IdleOf(note.of)))),
                "rule": note.rule,
                "cancel_in": note.cancel_after_s and format_seconds(note.cancel_after_s),
            }
            for job, note in steps
        ]
        is_cancelled = steps[0][1].step == live.CANCELLED
        return mail.compose(self._mail, uid, "idle.txt.j2", jobs=jobs, is_cancelled=is_cancelled)
