"""The sidecar: one for each node. It registers jobs, watches them until they end, and spools their runs."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Optional

from cachetools import TTLCache

from jobcache import codec, tag
from jobcache.errors import JobfitError
from jobcache.files import make_directory
from jobcache.records import Ending, NodeState, Record, Run
from jobcache.service.background import BackgroundCalls, PeriodicTask
from jobcache.service.faults import FaultCounter
from jobcache.service.server import Client, Server
from jobcache.service.wire import Message, prefixed
from jobcache.shared_fs import off_switch, site_key, spool
from jobcache.site import Site
from jobcache.site.paths import Places
from jobstarter import allocation, callers
from jobstarter.cgroups.freezer import thaw_all
from jobstarter.control import attach, ceiling, checkpoint, cpusets, resident_cap
from jobstarter.control.guard import Guard
from jobstarter.control.hotset_sampler import HotSampler
from jobstarter.job import Job
from jobstarter.job_output import ErrorOutput
from jobstarter.kernel import procfs
from jobstarter.kernel.inotify import Inotify
from jobstarter.measure.tracking import descendants, open_tracker
from jobstarter.schedulers.slurm.cgroup import SlurmCgroup
from jobstarter.schedulers.slurm.keeper import Keeper, Kept
from jobstarter.sidecar.journal import Journal
from jobstarter.sidecar.run_record import to_run
from jobstarter.sidecar.steward_changes import Amendments

DRAIN_S = 0.1  # events are read in batches: waking for each would cost more than reading it
HOUSEKEEPING_S = 5.0
CHECKPOINT_S = 60.0
REPORT_S = 86400.0
MAX_JOBS = 4096
_BATCH_S = 0.1  # a sample may come this much early, as a share of its job's age, to share a wake-up
_HURRIES, _BUSY_S = 12, 60.0
_OK = {"status": "ok"}
log = logging.getLogger(__name__)


class Sidecar:
    def __init__(
        self, site: Site, places: Places, socket: Path, home: Path, cgroup_parent: Optional[str], *, shared: bool = True
    ) -> None:
        """`home` holds the journal and the outbox. With no `cgroup_parent`, no cgroup is made or changed.

        One that is not `shared` serves a single command, which ships its runs from this machine's common outbox.
        """
        self._site, self._places, self._cgroup_parent, self._shared = site, places, cgroup_parent, shared
        self._server = Server(socket, self._handle)
        if make_directory(home).stat().st_uid != os.geteuid():
            self._server.close()
            raise JobfitError(f"{home} belongs to another user; run the sidecar as that user, or remove the directory")
        self._outbox = home / "outbox" if shared else places.outbox
        self._journal = Journal(home / "jobs")
        self._tags = callers.TagOpener(places)
        self._tracker = open_tracker()
        self._reported: Optional[NodeState] = None
        self._guard = Guard(self._tracker)
        self._cpusets = cpusets.CpuSets(site.node.system_cpus)
        self._errands = BackgroundCalls(self._server.call_soon)
        self._inotify: Optional[Inotify] = None
        with contextlib.suppress(OSError):
            self._inotify = Inotify() if shared else None
        self._keeper = Keeper(site, self._errands, self._inotify)
        if self._inotify:
            self._server.watch(self._inotify.descriptor, self._keeper.undo_rewrites)
        self._hot = HotSampler(self._errands)
        self._amendments = Amendments(places, self._errands)
        self._faults = FaultCounter(places)
        self._jobs: dict[str, Job] = {}
        self._pidfds: dict[int, int] = {}
        self._waiting: dict[Job, list[Client]] = {}
        self._results: TTLCache[tuple[int, int], Run] = TTLCache(1024, ttl=60)
        self._unwritten: list[tuple[Job, Run]] = []
        self._leftover: list[Job] = []  # whose cgroups could not be removed yet
        self._shipper: Optional[PeriodicTask] = None
        self._hurried = collections.deque([-math.inf], maxlen=_HURRIES)
        self._next_drain = self._next_housekeeping = self._next_checkpoint = 0.0
        self._last_busy = time.monotonic()
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        self._server.call_soon(lambda: None)

    def serve(self, idle_exit_s: float = math.inf) -> None:
        if self._shared:
            self._shipper = PeriodicTask("reach the shared filesystem", self._ship, HOUSEKEEPING_S)
        if self._tracker.limitation and self._shared:
            log.warning("%s", self._tracker.limitation)
        try:
            self._recover()
            while not self._stopping and time.monotonic() - self._last_busy < idle_exit_s:
                self._server.poll(min(self._work(), idle_exit_s))
            self._work()
        finally:
            self._shut_down()

    def _work(self) -> float:
        """Do what is due, and say how long there is until the next thing."""
        now = time.monotonic()
        if now >= self._next_drain:
            self._next_drain = math.inf
            self._tracker.update()
            for descriptor in self._tracker.descriptors():
                self._server.watch(descriptor, self._events_arrived)
        if any(job.next_sample <= now for job in self._jobs.values()):
            self._tracker.update()
            for job in list(self._jobs.values()):
                if job.next_sample <= now + min(_BATCH_S * (now - job.began), 0.5) * (not self._guard.urgent):
                    self._contain(job, self._look_at)
        if self._site.node.guard and now >= self._guard.next_tick:
            self._guard.tick()
        for job in self._jobs.values():
            if job.unsaved:
                self._journal.save(job)
        if now >= self._next_housekeeping:
            self._keep_house(now)
        tick = self._guard.next_tick if self._site.node.guard else math.inf
        due = min(self._next_drain, self._next_housekeeping, tick, *(job.next_sample for job in self._jobs.values()))
        return due - time.monotonic()

    def _events_arrived(self) -> None:
        for descriptor in self._tracker.descriptors():
            self._server.unwatch(descriptor)
        self._next_drain = time.monotonic() + DRAIN_S

    def _contain(self, job: Job, step: Callable[[Job], None]) -> None:
        """A fault in the watching of one job must not end the watching of the others."""
        try:
            step(job)
        except Exception:
            log.exception("fault while watching job %s", job.ticket.job_id)
            self._faults.count("internal-error")
            job.gaps[:] = {*job.gaps, "the sidecar met a fault"}
            job.next_sample = time.monotonic() + HOUSEKEEPING_S

    def _look_at(self, job: Job) -> None:
        job.sample(tight=self._guard.urgent)
        ceiling.advance(job, self._site, self._errands)
        running = any(pid in self._pidfds for pid in job.tally.roots)
        if not running and job.is_over():
            self._finish(job)
        else:
            self._hot.advance(job)
            checkpoint.review(job)
            capped = job.capped
            resident_cap.review(job, self._tracker, tight=self._guard.tight)
            if capped and not job.capped and job.slurm_cgroup:
                self._keeper.restore(job.slurm_cgroup)

    def _keep_house(self, now: float) -> None:
        self._next_housekeeping = now + HOUSEKEEPING_S
        self._write_runs()
        if self._shared:
            with contextlib.suppress(OSError):
                self.report_state()
        self._leftover = [job for job in self._leftover if not self._clean_up(job)]
        self._keeper.forget_ended()
        self._guard.renew_protection()
        if self._jobs or self._unwritten:
            self._last_busy = now
        if now >= self._next_checkpoint:
            self._next_checkpoint = now + CHECKPOINT_S
            for job in self._jobs.values():
                self._journal.save(job)

    def report_state(self) -> None:
        """Tell the collector whether jobs can swap here, when that changes and once a day."""
        state, last = (
            resident_cap.node_state(self._site, self._tracker, has_cgroups=bool(self._cgroup_parent)),
            self._reported,
        )
        if last is None or state.lack != last.lack or state.time - last.time > REPORT_S:
            self._write([state])
            self._reported = state

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        pid, environment = callers.named_pid(client, message), prefixed(message, "env.")
        self._last_busy = time.monotonic()
        self._tracker.update()
        if message.get("op") == "start":
            if not callers.may_register(client, pid):
                return callers.REFUSAL
            return self._start(client, pid, message.get("as", ""), environment)
        if message.get("op") in ("exited", "end"):
            return self._end(client, pid, message)
        return {"status": "error", "error": "unknown request"}

    def _start(self, client: Client, pid: int, scheduler: str, environment: Message) -> Optional[Message]:
        """A lowered job has its limits raised even while jobfit is off, and when it asks a second time."""
        opened = self._tags.open(environment, client.uid)
        fresh = allocation.issue(scheduler, client.uid, pid, environment, opened, self._site)
        limited = SlurmCgroup.of(pid) if fresh.scheduler == "slurm" else None
        if limited and not limited.is_of_job(fresh.job_id):
            return {"status": "error", "error": "the process is of another job"}
        owner = self._tracker.owner(pid)  # a starter inside a job starts no new one
        job = next((job for job in self._jobs.values() if job.tally is owner), None) if owner else None
        if not owner and not off_switch.is_off(self._places) and len(self._jobs) < MAX_JOBS:
            if environment.get(tag.VARIABLE) and opened is None:
                self._faults.count("invalid-tag")
            job = self._register(client, pid, fresh, limited)
        if limited:
            done = partial(self._limits_set, client, job)
            self._keeper.keep(
                limited, job.ticket if job else fresh, environment, done, job.resident_cap if job else None
            )
            return None
        return _OK if job or owner or off_switch.is_off(self._places) else {"status": "error", "error": "too many jobs"}

    def _register(
        self, client: Client, pid: int, fresh: allocation.Allocation, limited: Optional[SlurmCgroup]
    ) -> Optional[Job]:
        status = procfs.stat(pid)
        if status is None:
            return None
        job = self._slurm_job(client.uid, fresh.job_id) if fresh.scheduler == "slurm" and not fresh.leads else None
        first = job is None
        if job is None:
            bound = os.sched_getaffinity(pid) < cpusets.online_cpus() & os.sched_getaffinity(1)
            fresh = replace(fresh, ceiling_mib=None) if limited else fresh
            job = Job(fresh, group=status.group, bound=bound, delays_on=procfs.delay_accounting_is_on())
            job.slurm_cgroup, job.error_output = limited, ErrorOutput(pid) if fresh.enforced else None
            self._jobs[fresh.part] = job
        else:
            job.ticket = replace(job.ticket, steps=True)
        job.tally.roots[pid] = status.start
        self._tracker.add(job.tally, pid, pid if status.parent == client.pid else client.pid)
        self._watch_root(job, pid)
        self._give_cgroup(job, pid)
        if first:
            attach.apply_limits(job)
            resident_cap.start(job, self._jobs.values())
            self._cpusets.place(job, self._jobs.values())
            job.next_sample = time.monotonic() + 0.01
            if fresh.in_doubt and not limited:
                self._errands.run(partial(allocation.ask_slurm, fresh, self._site), partial(self._confirmed, job))
            elif fresh.leads and not fresh.in_doubt:
                self._amendments.fetch(job, self._amend)
        if self._site.node.guard:
            self._guard.admit(job)
        self._journal.save(job)
        return job

    def _limits_set(self, client: Optional[Client], job: Optional[Job], kept: Kept) -> None:
        if job:
            job.scheduler_limits, job.unsaved = kept.limits, True
            if job.ticket.in_doubt:
                self._confirmed(job, kept.ticket)
        if client:
            self._server.reply(client, kept.reply)

    def _confirmed(self, job: Job, confirmed: allocation.Allocation) -> None:
        """slurmctld has answered, or has failed to."""
        self._amend(job, replace(confirmed, steps=job.ticket.steps))
        if confirmed.leads:
            self._amendments.fetch(job, self._amend)

    def _slurm_job(self, uid: int, job_id: str) -> Optional[Job]:
        wanted = (uid, "slurm", job_id)
        return next(
            (j for j in self._jobs.values() if (j.ticket.uid, j.ticket.scheduler, j.ticket.job_id) == wanted), None
        )

    def _give_cgroup(self, job: Job, pid: int) -> None:
        if self._cgroup_parent is not None:
            try:
                attach.attach(job, pid, self._cgroup_parent)
            except OSError as error:
                job.unknown[:] = {*job.unknown, f"it has no cgroup ({error.strerror or error}), so no PSI either"}

    def _amend(self, job: Job, amended: allocation.Allocation) -> None:
        if job.ticket.part in self._jobs:
            job.ticket, job.unsaved = amended, True
            attach.apply_backstop(job)
            if self._site.node.guard:
                self._guard.admit(job)

    def _watch_root(self, job: Job, pid: int) -> None:
        """Before Linux 5.3 there is no pidfd, and the end of the job is noticed at its next sample."""
        with contextlib.suppress(OSError, AttributeError):
            self._pidfds[pid] = os.pidfd_open(pid)
            self._server.watch(self._pidfds[pid], partial(self._root_ended, job, pid))

    def _root_ended(self, job: Job, pid: int) -> None:
        self._unwatch_root(pid)
        self._tracker.read_ended(job.tally)
        self._tracker.update()
        if not job.ticket.job_id.startswith("local-"):  # `jobfit run` is about to say what only a parent can know
            self._contain(job, self._look_at)
        else:
            job.next_sample = time.monotonic() + 1.0

    def _unwatch_root(self, pid: int) -> None:
        if pid in self._pidfds:
            self._server.unwatch(self._pidfds[pid])
            os.close(self._pidfds.pop(pid))

    def _end(self, client: Client, pid: int, message: Message) -> Optional[Message]:
        """From TaskEpilog, while Slurm's cgroup still exists; or from `jobfit run`, which waits for the run."""
        if message.get("as") == "slurm":
            if job := self._slurm_job(client.uid, message.get("env.SLURM_JOB_ID", "")):
                job.sample(thorough=True)
                ceiling.advance(job, self._site, self._errands)
            return _OK
        job = next((j for j in self._jobs.values() if pid in j.tally.roots and j.ticket.uid == client.uid), None)
        if message["op"] == "exited":
            if job:
                self._tracker.read_ended(job.tally)
            return _OK
        if job is None:
            run = self._results.get((client.uid, pid))
            return {"status": "ok", "run": codec.dumps(run)} if run else {"status": "error", "error": "no such job"}
        job.tally.statuses.setdefault(pid, int(message["status"]))
        if self._tracker.limitation:
            job.meter.note_high_water(int(message["high_water"]))
        self._waiting.setdefault(job, []).append(client)
        self._unwatch_root(pid)
        self._contain(job, self._look_at)
        return None

    def _finish(self, job: Job, ended: Optional[float] = None) -> None:
        self._jobs.pop(job.ticket.part, None)
        self._tracker.update()
        job.sample(thorough=True)
        if job.killed_for is Ending.CEILING:
            ceiling.send(job, signal.SIGKILL)  # to its daemons
        if job.error_output:
            job.error_output.close()
        self._guard.dismiss(job)
        self._tracker.finish(job.tally)
        run = to_run(job, self._site, self._tracker.limitation, ended)
        self._unwritten.append((job, run))
        self._write_runs()
        if job.cpus:
            self._cpusets.share_out(self._jobs.values(), self._jobs.values())
        for pid in job.tally.roots:
            self._unwatch_root(pid)
            self._results[job.ticket.uid, pid] = run
        for client in self._waiting.pop(job, []):
            self._server.reply(client, {"status": "ok", "run": codec.dumps(run)})

    def _write_runs(self) -> None:
        """A job's journal entry goes only after its run is on disk. Written twice, a run still counts once."""
        records: list[Record] = [*(run for _, run in self._unwritten), *self._faults.take()]
        if not records:
            return
        try:
            self._write(records)
        except OSError as error:
            log.error("cannot write to %s: %s; %d runs wait in memory", self._outbox, error, len(self._unwritten))
            return
        self._leftover += [job for job, _ in self._unwritten if not self._clean_up(job)]
        self._unwritten.clear()

    def _write(self, records: list[Record]) -> None:
        with contextlib.nullcontext() if self._shared else self._places.as_account():
            spool.write_batch(self._outbox, records)
        now = time.monotonic()
        if self._shipper and now - self._hurried[0] > _BUSY_S:  # a busy node ships its runs together, at its own pace
            self._hurried.append(now)
            self._shipper.hurry()

    def _clean_up(self, job: Job) -> bool:
        if job.cgroup and not job.cgroup.remove():
            return False
        self._journal.remove(job)
        return True

    def _ship(self) -> None:
        site_key.shared_key(self._places, create=False)
        self._tags.reload()
        off_switch.follow(self._places)
        spool.ship(self._outbox, self._places)

    def _recover(self) -> None:
        for job, last_seen in self._journal.load():
            roots = job.live_roots()
            family = {pid for root in roots for pid in (root, *descendants(root))}
            if job.cgroup:
                family |= job.cgroup.processes() if job.cgroup.holds_only_the_job() else set()
                thaw_all(job.cgroup.freezers(family))
            for pid in family:
                self._tracker.add(job.tally, pid, None)
            self._jobs[job.ticket.part] = job
            if job.is_over():
                self._contain(job, partial(self._finish, ended=last_seen))
                continue
            for pid in roots:
                self._watch_root(job, pid)
            if roots:
                self._take_up(job, roots[0])
            if self._site.node.guard:
                self._guard.admit(job)

    def _take_up(self, job: Job, root: int) -> None:
        """Find again what the journal cannot hold."""
        job.error_output = ErrorOutput(root) if job.ticket.enforced else None
        job.slurm_cgroup = SlurmCgroup.of(root) if job.ticket.scheduler == "slurm" else None
        if job.slurm_cgroup:
            done = partial(self._limits_set, None, job)
            self._keeper.keep(job.slurm_cgroup, job.ticket, None, done, job.resident_cap)

    def _shut_down(self) -> None:
        for job in self._jobs.values():
            self._guard.dismiss(job, "the sidecar stopped")
            self._journal.save(job)
        for pid in list(self._pidfds):
            self._unwatch_root(pid)
        self._write_runs()
        self._server.close()
        self._tracker.close()
        if self._inotify:
            self._inotify.close()
        if self._shipper:
            self._shipper.finish(2)
