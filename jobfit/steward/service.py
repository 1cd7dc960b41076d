"""The steward's service: a round every so often, and an answer to Slurm's epilog whenever a job fails."""

from __future__ import annotations

import collections
import logging
import math
import time
from collections.abc import Sequence
from typing import Optional

from cachetools import TTLCache

from esub.scheduler import registry
from esub.scheduler.cluster_watch import ClusterWatch
from esub.scheduler.queue import Queue, Queued
from esub.settings import Settings, Sources
from esub.submitters import submitter_of
from jobcache.shared_fs import following, ledger, off_switch
from jobcache.shared_fs.mirror import Mirror
from jobcore.errors import InputError
from jobcore.schedulers.traits import traits_of
from jobcore.service.background import BackgroundCalls, PeriodicTask
from jobcore.service.server import Client, Server
from jobcore.service.wire import Message
from jobcore.site.paths import Places
from jobfit.steward.apply import Keeper, isolated
from jobfit.steward.changes import JobChange, Task
from jobfit.steward.endings import Endings
from jobfit.steward.follower import Follower
from jobfit.steward.idle_jobs import IdleJobs
from jobfit.steward.managed_job import ManagedJob
from jobfit.steward.observing import Observer, Seen
from jobfit.steward.planners import requeueing, resizing, restoring

_EXPIRY_S = 3600.0
_FAILED_S = 600.0  # how long a job's tasks go last after one has failed, so that they starve no other job
_PROMISED = (True, 1 << 61)  # the urgency of giving a job what it was promised
log = logging.getLogger(__name__)


class Steward:
    """Resizes the waiting and running jobs of one scheduler, and requeues those that a lowered value has ended."""

    def __init__(self, sources: Sources, settings: Settings, places: Places, queue: Queue) -> None:
        self._sources, self._places, self._queue = sources, places, queue
        self._written = settings  # as in the files, without what the scheduler says of itself
        self._stamps, self._scheduler = settings.stamps, registry.get(queue.name)
        self._clusters, self._mirror = ClusterWatch(places, settings.site), Mirror(places)
        self._observer = Observer(places, queue, self._clusters.apply(settings))
        self._keeper = Keeper(self._observer)
        self._endings = Endings(self._keeper)
        self._follower = Follower(self._observer, self._keeper.journal, self._mirror)
        self._idle_jobs = IdleJobs(self._observer)
        self._failed: TTLCache[str, bool] = TTLCache(100_000, ttl=_FAILED_S)
        self._credit, self._expired = 0.0, -math.inf
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True

    def serve(self) -> None:
        """Run rounds in the background and answer the epilog, until `stop` is called."""
        with self._places.as_account():  # threads inherit it
            self._server = Server(self._places.steward_socket, self._handle)
            rounds = PeriodicTask("look after the queue", self.round, self._written.site.steward.interval_s)
            # In a thread of its own, so that a slow mail server holds up no other work.
            PeriodicTask("look for idle jobs", self._look_for_idle_jobs, self._written.site.steward.interval_s)
            try:
                while not self._stopping:
                    self._server.poll(1.0)
            finally:
                self._server.close()
                rounds.finish(30)

    def round(self) -> None:
        """Finish what is open, requeue the killed jobs that no epilog reports, and do as many tasks as the pace allows.

        A part that fails does not keep the others from being done.
        """
        off_switch.follow(self._places)
        with isolated("the settings"):
            self._reload()
        with isolated("unfinished changes"):
            self._keeper.finish_all()
        if not traits_of(self._queue.name).reports_job_ends:
            with isolated("killed jobs"):
                self._endings.handle_killed_runs()
        if self._stopping:
            return
        stopped, tasks = self._why_nothing_is_lowered(), []
        with isolated("running jobs"):
            interval_s = self._observer.settings.site.steward.interval_s
            tasks += self._follower.tasks(interval_s, stopped or self._why_not_following())
        with isolated("waiting jobs"):
            waiting = self._queue.waiting()
            tasks += self._waiting_tasks(waiting, may_resize=not stopped and self._knows_limits())
            with isolated("old records"):
                self._expire(waiting)
        self._do(tasks)

    def _look_for_idle_jobs(self) -> None:
        if not (self._stopping or off_switch.is_off(self._places)):
            self._idle_jobs.work()

    def _reload(self) -> None:
        if (stamps := self._sources.stamps()) != self._stamps:
            self._stamps = stamps
            try:
                self._written = self._sources.load()
            except InputError as error:
                log.error("%s; keeping policy %s", error, self._written.policy.version)
        self._clusters.poll(self._observer.settings.site)
        self._observer.use(self._clusters.apply(self._written))
        self._queue.use_site(self._observer.settings.site)

    def _why_nothing_is_lowered(self) -> Optional[str]:
        """Refresh what is learned, and return why no job may be lowered now, or None if jobs may be."""
        if off_switch.is_off(self._places):
            return "jobfit was switched off"
        with isolated("no job is resized"):
            self._queue.require_rights()
            self._mirror.refresh()
            return None
        return "the steward cannot size jobs now"

    def _knows_limits(self) -> bool:
        """Return whether the scheduler has told its limits. Until it has, every job would be sized at its request."""
        cluster = self._observer.settings.site.cluster(self._queue.name)
        return not (cluster and cluster.unread)

    def _why_not_following(self) -> Optional[str]:
        policy = self._observer.settings.policy
        if not any(rule.actions.follow_running and (rule.mode or policy.mode) == "enforce" for rule in policy.rules):
            return "the policy no longer follows it"
        return "the scheduler no longer allows that" if self._queue.following_obstacle() else None

    def _waiting_tasks(self, waiting: Sequence[Queued], *, may_resize: bool) -> list[Task]:
        by_user: dict[int, dict[str, list[Queued]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for job in waiting:
            if job.decision_id:
                by_user[job.uid][job.decision_id].append(job)
        tasks = []
        for uid, jobs in by_user.items():
            with isolated(f"the decisions of uid {uid}"):
                for managed in self._observer.managed_jobs(uid, jobs):
                    with isolated(f"job {jobs[managed.record.id][0].job_id}"):
                        seen = self._observer.observe(managed, jobs[managed.record.id])
                        tasks += self._promised_tasks(seen)
                        if may_resize:
                            tasks += self._resize_tasks(seen)
        return tasks

    def _promised_tasks(self, seen: Seen) -> list[Task]:
        """Return the tasks that give waiting jobs back what is theirs, which are done even while jobfit is off."""
        managed = seen.managed
        if seen.entries.unreleased and managed.record.id not in ledger.marked_open(self._places):
            self._keeper.finish(managed.record.id)  # an earlier release did not mark its open changes

        tasks = self._follower.tasks_for_requeued(seen)
        for array_id in {call.job.array_id for change in self._plan_promised(seen) for call in change.calls}:
            tasks.append(self._promised_task(managed, array_id))
        return tasks

    def _promised_task(self, managed: ManagedJob, array_id: str) -> Task:
        return Task(array_id, _PROMISED, lambda _: self._plan_promised(self._observer.look(managed, array_id)), True)

    def _plan_promised(self, seen: Seen) -> list[JobChange]:
        return [*restoring.plan_opted_out(seen, self._queue), *requeueing.plan_cover(seen, self._queue)]

    def _resize_tasks(self, seen: Seen) -> list[Task]:
        resize = resizing.wanted_size(seen, seen.managed.history(self._mirror), self._queue)
        if resize is None:
            return []
        array_id = seen.jobs[0].array_id

        def plan(allowance: int) -> list[JobChange]:
            return resizing.plan_resize(self._observer.look(seen.managed, array_id), resize, self._queue, allowance)

        return [Task(array_id, resize.urgency, plan)]

    def _do(self, tasks: Sequence[Task]) -> None:
        """Do the most urgent tasks, as far as this round's share of the updates goes."""
        pace = self._observer.settings.site.steward
        self._credit = self._credit % 1 + pace.updates_per_minute * pace.interval_s / 60
        for task in sorted(tasks, key=lambda task: (task.job_id not in self._failed, task.urgency), reverse=True):
            if self._credit < 1 or self._stopping:
                return
            off_switch.follow(self._places)  # so that no task undoes a `jobfit off --restore` that has just begun
            if task.while_off or not off_switch.is_off(self._places):
                with isolated(f"job {task.job_id}"), self._keeper.lock:
                    self._spend_on(task)

    def _spend_on(self, task: Task) -> None:
        allowance = int(self._credit)
        self._credit -= 1  # even if it fails
        self._failed[task.job_id] = True
        changes = task.plan(allowance)
        self._credit -= max(sum(len(change.calls) for change in changes) - 1, 0)
        self._keeper.carry_out(changes)
        self._failed.pop(task.job_id, None)

    def _expire(self, waiting: Sequence[Queued]) -> None:
        if time.monotonic() > self._expired + _EXPIRY_S:
            self._expired = time.monotonic()
            ledger.expire(self._places, {job.decision_id for job in waiting})
            following.expire(self._places)

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        job_id = message.get("job", "")
        if message.get("op") != "ended" or not self._queue.is_job_id(job_id):
            return {"status": "error", "error": "unknown request"}
        controller = self._scheduler.controller_account(self._observer.settings.site)
        if client.uid and submitter_of(client.uid).name != controller:
            return {"status": "error", "error": "only SlurmUser may say that a job has ended"}
        BackgroundCalls(self._server.call_soon).run(
            lambda: self._ended(job_id, message.get("why", "failed")), lambda reply: self._server.reply(client, reply)
        )
        return None

    def _ended(self, job_id: str, why: str) -> Message:
        with isolated(f"job {job_id}"):  # the epilog must get its reply
            if self._endings.handle_epilog(job_id, why):
                return {"status": "ok"}
        return {"status": "error"}
