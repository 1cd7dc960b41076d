"""Where the jobs of a set run. On a scheduler they go through the site's own hooks, like any others."""

from __future__ import annotations

import abc
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Optional

from esub.decision import probe as probes
from esub.decision.probe import Probe
from esub.scheduler.client import Client
from jobcore import tag
from jobcore.errors import JobfitError
from jobcore.records import DecisionRecord, Run
from jobfit.client.hook_emulation import Result, read_submission, submit
from jobfit.client.service_client import Transport, job_histories_of
from jobfit.context import Context
from jobfit.local import runner
from jobfit.local.tuning.cost import Node
from jobfit.local.tuning.jobset import Job, JobSet
from jobfit.output import views

MAX_QUEUED = 1000
_RUN_PATIENCE_S = 60.0
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0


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
        """The decision that this script would get, with nothing submitted. Raises if there is none, or it rejects."""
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
        for name in (tag.VARIABLE, probes.VARIABLE):
            environment.pop(name, None)
        return {**environment, probes.VARIABLE: str(probe)} if probe else environment

    @abc.abstractmethod
    def start(self, jobset: JobSet, jobs: Sequence[Job], probe: Optional[Probe], *, together: bool) -> dict[str, Job]:
        """Start the jobs, and return them by handle. `together` is for a batch: on the one node, and all at once."""

    @abc.abstractmethod
    def room(self, reservation_mib: int) -> int:
        """How many jobs may be handed out at a time."""

    @abc.abstractmethod
    def unfinished(self, handles: Collection[str]) -> set[str]:
        """Those of the handles whose jobs still wait or run."""

    @abc.abstractmethod
    def adopt(self, handles: Collection[str]) -> None:
        """Take over the unfinished jobs of a `tune` that was stopped."""

    @abc.abstractmethod
    def pause(self) -> None:
        """Wait until it is worth asking again which jobs are unfinished."""

    @abc.abstractmethod
    def runs(self, handles: Collection[str]) -> list[Run]:
        """The runs of these finished jobs. One that was not measured is left out."""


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
