"""The sidecar's socket and loop, which hand each request and each due task to the other modules of this folder."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Optional

from cachetools import TTLCache

from jobcore import codec
from jobcore.errors import JobfitError
from jobcore.files import make_directory
from jobcore.records import Run
from jobcore.schedulers.traits import REGISTRY
from jobcore.service.background import BackgroundCalls
from jobcore.service.server import Client, Server
from jobcore.service.wire import Message, prefixed
from jobcore.site.model import Site
from jobcore.site.paths import Places
from jobstarter import callers
from jobstarter.cgroups import covers
from jobstarter.job import Job
from jobstarter.schedulers import registry
from jobstarter.sidecar import duty, reporter
from jobstarter.sidecar.following import Following
from jobstarter.sidecar.journal import Journal
from jobstarter.sidecar.live_report import LiveReport
from jobstarter.sidecar.registration import Registrar
from jobstarter.sidecar.reporter import Reporter
from jobstarter.sidecar.watcher import Watcher

HOUSEKEEPING_S = 5.0
CHECKPOINT_S = 60.0  # between writes of every job to the journal
log = logging.getLogger(__name__)
_OK = {"status": "ok"}


class Sidecar:
    """Registers jobs, watches them until they end, and reports their runs."""

    def __init__(
        self,
        site: Site,
        places: Places,
        socket: Path,
        home: Path,
        cgroup_parent: Optional[str],
        *,
        shared: bool = True,
    ) -> None:
        """Listen on `socket`, and keep the journal and the outbox in `home`.

        With no `cgroup_parent`, no cgroup is made or changed. A sidecar that is not `shared` serves a single command,
        which ships its runs from this machine's common outbox. One on the stand-in's socket makes way for any other.
        """
        self._places, self._stands_in = places, socket == places.stand_in_socket
        self._site, self._has_cgroups, self._shared = site, bool(cgroup_parent), shared
        self._server = Server(socket, self._handle)
        if make_directory(home).stat().st_uid != os.geteuid():
            self._server.close()
            raise JobfitError(f"{home} belongs to another user; run the sidecar as that user, or remove the directory")
        try:
            self._duty = duty.take(home, None if self._stands_in else places.stand_in_socket)
        except JobfitError:
            self._server.close()
            raise
        self._journal = Journal(home / "jobs")
        self._reporter = Reporter(places, home / "outbox" if shared else None, self._journal)
        self._endings = Endings(self._server)
        self._watcher = Watcher(site, places, home, self._server, self._reporter, self._endings.finished)
        self._registrar = Registrar(
            site,
            places,
            self._server,
            self._watcher,
            self._journal,
            self._reporter.faults,
            cgroup_parent,
            lasting=shared,
            stands_in=self._stands_in,
        )
        background = BackgroundCalls(self._server.call_soon)
        self._following = Following(site, places, self._watcher, self._registrar.keepers, background)
        self._live = LiveReport(places, self._watcher, background, site.node.report_interval_s)
        self._next_housekeeping = self._next_checkpoint = 0.0
        self._last_busy, self._stopping = time.monotonic(), False

    def stop(self) -> None:
        """Make `serve` return. Any thread or signal handler may call it."""
        self._stopping = True
        self._server.call_soon(lambda: None)

    def serve(self, idle_exit_s: float = math.inf) -> None:
        """Run until stopped, or until there has been no job for `idle_exit_s`."""
        if self._shared:
            self._reporter.start_shipping(HOUSEKEEPING_S, self._registrar.tags.reload)
            if limitation := self._watcher.tracker.limitation:
                log.warning("%s", limitation)
        try:
            self._registrar.recover()
            while not self._stopping and time.monotonic() - self._last_busy < idle_exit_s:
                self._server.poll(min(self._work(), idle_exit_s))
            self._work()
        finally:
            self._shut_down()

    def report_state(self) -> None:
        """Tell the collector whether jobs can swap here and whether lowered ones are safe, if that is news."""
        state, lender = (
            reporter.node_state(self._site, self._watcher.tracker, has_cgroups=self._has_cgroups),
            self._watcher.lender,
        )
        self._reporter.report_state(replace(state, no_lending=lender.coverer.trouble, no_credit=lender.no_credit))

    def _handle(self, client: Client, message: Message) -> Optional[Message]:
        pid = callers.named_pid(client, message)
        self._last_busy = time.monotonic()
        self._watcher.tracker.update()
        if message.get("op") == "start":
            if not callers.may_register(client, pid):
                return callers.REFUSAL
            return self._registrar.start(client, pid, message.get("as", ""), prefixed(message, "env."))
        if message.get("op") in ("exited", "end"):
            return self._endings.answer(self._watcher, client, pid, message)
        if message.get("op") == "make-way" and self._stands_in and client.uid == os.geteuid():
            self._stopping = True
            return _OK
        return {"status": "error", "error": "unknown request"}

    def _work(self) -> float:
        """Do what is due, and return the seconds until more is due."""
        due = self._watcher.work()
        for job in self._watcher.jobs.values():
            if job.unsaved:
                self._journal.save(job)
        if self._shared:  # after the journal, so that a job that is reported as ready stays so through a restart
            due = min(due, self._following.work(), self._live.work())
        if (now := time.monotonic()) >= self._next_housekeeping:
            self._keep_house(now)
        return min(due, self._next_housekeeping) - time.monotonic()

    def _keep_house(self, now: float) -> None:
        self._next_housekeeping = now + HOUSEKEEPING_S
        duty.show_life()
        if self._watcher.lender.is_lending:
            duty.wake(self._places.limits_socket)  # so that it notices if this service dies
        self._reporter.retry()
        if self._shared and not self._places.limits_socket.exists():  # then this sidecar mounts by itself
            covers.sweep()
        if self._shared and not self._stands_in:
            with contextlib.suppress(OSError):
                self.report_state()
        self._registrar.keepers.forget_ended()
        self._watcher.guard.renew_protection()
        if self._watcher.jobs or self._reporter.has_unwritten:
            self._last_busy = now
        if now >= self._next_checkpoint:
            self._next_checkpoint = now + CHECKPOINT_S
            self._save_all()
            self._watcher.report_long_jobs()

    def _save_all(self) -> None:
        for job in self._watcher.jobs.values():
            self._journal.save(job)

    def _shut_down(self) -> None:
        self._watcher.close()
        self._save_all()
        self._server.close()
        self._registrar.keepers.close()
        self._reporter.close()
        os.close(self._duty)


class Endings:
    """Answers the callers that report a job's end, or wait for its run."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._waiting: dict[Job, list[Client]] = {}
        self._results: TTLCache[tuple[int, int], Run] = TTLCache(1024, ttl=60)

    def answer(self, watcher: Watcher, client: Client, pid: int, message: Message) -> Optional[Message]:
        """Return the reply to a report of a job's end, or None if the reply has to wait for the run."""
        if (name := message.get("as", "")) in REGISTRY:  # the scheduler's cgroup still exists, for a last sample
            job_id = message.get(f"env.{registry.get(name).job_id_variable}", "")
            if job := watcher.find(client.uid, name, job_id):
                watcher.sample(job, thorough=True)
            return _OK
        own_jobs = (job for job in watcher.jobs.values() if job.allocation.uid == client.uid)
        job = next((job for job in own_jobs if pid in job.counters.roots), None)
        if message["op"] == "exited":
            if job:
                watcher.tracker.read_ended(job.counters)
                job.sample_cpus(watcher.tracker)
            return _OK
        if job is None:
            run = self._results.get((client.uid, pid))
            return {"status": "ok", "run": codec.dumps(run)} if run else {"status": "error", "error": "no such job"}
        job.counters.statuses.setdefault(pid, int(message["status"]))
        if watcher.tracker.limitation:
            job.meter.note_high_water(int(message["high_water"]))
        self._waiting.setdefault(job, []).append(client)
        watcher.unwatch_root(pid)
        watcher.look_at(job)
        return None

    def finished(self, job: Job, run: Run) -> None:
        """Send the run to the clients that wait for it, and keep it a while for a client that asks late."""
        for pid in job.counters.roots:
            self._results[job.allocation.uid, pid] = run
        for client in self._waiting.pop(job, []):
            self._server.reply(client, {"status": "ok", "run": codec.dumps(run)})
