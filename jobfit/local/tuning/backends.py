"""Starts the jobs of a set and follows them: on this machine, or on a scheduler through the site's own hooks."""

from __future__ import annotations

import abc
import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from cachetools import LRUCache

from esub.decision import job_variables
from esub.decision.job_variables import Probe
from esub.scheduler import registry
from esub.scheduler.client import Client
from jobcore import tag
from jobcore.errors import JobfitError
from jobcore.records import DecisionRecord, Run
from jobcore.schedulers.traits import LOCAL
from jobcore.service import wire
from jobfit.client.hook_emulation import Result, read_submission, submit
from jobfit.client.service_client import Transport, decision_transport, job_histories_of
from jobfit.context import Context
from jobfit.local import runner
from jobfit.local.tuning.cost import Node
from jobfit.local.tuning.jobset import Job, JobSet
from jobfit.output import views
from jobstarter.kernel import procfs

MAX_QUEUED = 1000
_RUN_PATIENCE_S = 60.0
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
_GATE = "read -r _; exec </dev/null\n"  # the job waits here until it is registered
_PAUSE_S = 0.5


@dataclass(frozen=True)
class Ask:
    """What each job asks for."""

    cpus: int
    memory_mib: int


class Backend(abc.ABC):
    """Starts the jobs of a set and follows them. Each is known by a handle, such as its job id."""

    def __init__(self, context: Context, client: Client, node: Node, ask: Ask, transport: Transport) -> None:
        self.context, self.node, self.ask, self._client = context, node, ask, client
        self._transport = transport

    def foresee(self, script: str, probe: Optional[Probe]) -> DecisionRecord:
        """Return the decision on this script, with nothing submitted. Raise if there is none or it rejects."""
        result = self._decide(script, probe, dry=True)
        if result.decision is None:
            raise JobfitError(f"jobfit would let these jobs pass untouched, so it cannot size them: {result.passed}")
        if result.decision.outcome.rejected:
            raise JobfitError(f"{result.decision.outcome.rejected} Use --memory and --cpus to say what a job asks for.")
        return result.decision

    def _decide(self, script: str, probe: Optional[Probe], *, dry: bool) -> Result:
        words = self._client.request(self.ask.cpus, self.ask.memory_mib, self.node.host)
        submission = read_submission(words, self.context.site, self._environment(probe), lambda: script)
        return submit(submission, self._transport, dry=dry)

    @staticmethod
    def _environment(probe: Optional[Probe]) -> dict[str, str]:
        environment = runner.original_environment()
        for name in (tag.VARIABLE, job_variables.PROBE_VARIABLE):
            environment.pop(name, None)
        return {**environment, job_variables.PROBE_VARIABLE: str(probe)} if probe else environment

    @abc.abstractmethod
    def start(self, jobset: JobSet, jobs: Sequence[Job], probe: Optional[Probe], *, together: bool) -> dict[str, Job]:
        """Start the jobs, and return them by handle. `together` is for a batch: on the one node, and all at once."""

    @abc.abstractmethod
    def room(self, reservation_mib: int) -> int:
        """Return how many jobs may be handed out at a time."""

    @abc.abstractmethod
    def unfinished(self, handles: Collection[str]) -> set[str]:
        """Return the handles whose jobs still wait or run."""

    @abc.abstractmethod
    def adopt(self, handles: Collection[str]) -> None:
        """Take over the unfinished jobs of a `tune` that was stopped."""

    @abc.abstractmethod
    def pause(self) -> None:
        """Wait until it is worth asking again which jobs are unfinished."""

    @abc.abstractmethod
    def runs(self, handles: Collection[str]) -> list[Run]:
        """Return the runs of these finished jobs, leaving out any job that was not measured."""


class Cluster(Backend):
    """The backend that submits to a scheduler."""

    _last_change = 0.0

    def start(self, jobset: JobSet, jobs: Sequence[Job], probe: Optional[Probe], *, together: bool) -> dict[str, Job]:
        request = self._client.request(self.ask.cpus, self.ask.memory_mib, self.node.host if together else None)
        started, environment = {}, self._environment(probe)
        for job in jobs:
            handle = self._client.submit(
                request, jobset.script(job), str(jobset.file(job, "out")), environment, together
            )
            jobset.record_handle(job, handle)
            started[handle] = job
        if together:
            self._client.release(started)
        self._last_change = time.monotonic()
        return started

    def room(self, reservation_mib: int) -> int:
        return MAX_QUEUED

    def unfinished(self, handles: Collection[str]) -> set[str]:
        return self._client.unfinished().intersection(handles)

    def adopt(self, handles: Collection[str]) -> None:
        self._last_change = time.monotonic()
        if handles:
            self._client.release(handles)

    def pause(self) -> None:
        time.sleep(min(max((time.monotonic() - self._last_change) / 20, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))

    def runs(self, handles: Collection[str]) -> list[Run]:
        end, found = time.monotonic() + _RUN_PATIENCE_S, dict[str, Run]()
        while True:
            for handle in set(handles) - found.keys():
                job_histories = job_histories_of(self.context, handle, views.warn, str(os.getuid()))
                if job_histories and (run := job_histories[0].run):
                    found[handle] = run
            if len(found) == len(handles) or time.monotonic() > end:
                return list(found.values())
            time.sleep(_SHORTEST_PAUSE_S)


class Local(Backend):
    """The backend that packs this machine by reservation. A handle is a process's id and start time."""

    def __init__(self, context: Context, node: Node, ask: Ask, socket: Path) -> None:
        super().__init__(
            context,
            registry.get(LOCAL.name).client(context.site),
            node,
            ask,
            decision_transport(context, context.settings, views.warn),
        )
        self._socket, self._stale = socket, False
        self._own: set[str] = set()
        self._runs: LRUCache[str, Run] = LRUCache(2 * node.slots)
        self._lock, self._changed = threading.Lock(), threading.Event()

    def start(self, jobset: JobSet, jobs: Sequence[Job], probe: Optional[Probe], *, together: bool) -> dict[str, Job]:
        started, gates = {}, []
        if self._stale:  # the guard is to know the hot set that the last batch showed
            self._transport = decision_transport(self.context, self.context.settings, views.warn)
        self._stale = together
        environments = [self._decide(jobset.script(job), probe, dry=False).environment for job in jobs]
        for job, added in zip(jobs, environments):
            with open(jobset.file(job, "out"), "ab") as output:
                # In a session of its own, so that Ctrl-C stops `tune` and leaves the job to finish.
                process = subprocess.Popen(
                    ["/bin/sh", "-c", _GATE + jobset.script(job)],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env={**self._environment(None), **added},
                    start_new_session=True,
                )
            status = procfs.stat(process.pid)
            handle = f"{process.pid}:{status.start if status else 0}"
            jobset.record_handle(job, handle)
            message = {"op": "start", "pid": str(process.pid), "as": runner.new_job_id()}
            with contextlib.suppress(OSError):
                wire.call(self._socket, {**message, f"env.{tag.VARIABLE}": added.get(tag.VARIABLE, "")}, 30)
            started[handle] = job
            gates.append(process.stdin)
            self._own.add(handle)
            threading.Thread(target=self._wait, args=(process, handle), daemon=True).start()
        for gate in filter(None, gates):
            gate.close()
        return started

    def _wait(self, process: subprocess.Popen[bytes], handle: str) -> None:
        try:
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            process.returncode = 0  # or Popen would wait for a pid that is no longer its own
            if ended and (run := runner.end_job(self._socket, process.pid, runner.wait_status(ended))):
                with self._lock:
                    self._runs[handle] = run
        finally:
            self._own.discard(handle)
            self._changed.set()

    def room(self, reservation_mib: int) -> int:
        return self.node.parallelism(reservation_mib)

    def unfinished(self, handles: Collection[str]) -> set[str]:
        self._changed.clear()
        return {handle for handle in handles if handle in self._own or procfs.is_alive(*map(int, handle.split(":")))}

    def adopt(self, handles: Collection[str]) -> None:
        """Do nothing: the jobs of a stopped `tune` keep running, and are not measured."""

    def pause(self) -> None:
        self._changed.wait(_PAUSE_S)

    def runs(self, handles: Collection[str]) -> list[Run]:
        with self._lock:
            return [self._runs[handle] for handle in handles if handle in self._runs]
