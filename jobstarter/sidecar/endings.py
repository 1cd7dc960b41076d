"""Answers the callers that report a job's end: a scheduler's epilog, and `jobfit run`, which waits for the run."""

from __future__ import annotations

from typing import Optional

from cachetools import TTLCache

from jobcore import codec
from jobcore.records import Run
from jobcore.schedulers.traits import REGISTRY
from jobcore.service.server import Client, Server
from jobcore.service.wire import Message
from jobstarter.job import Job
from jobstarter.schedulers import registry
from jobstarter.sidecar.watcher import Watcher

_OK = {"status": "ok"}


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
