"""The local runner: packs one machine by reservation, under a sidecar of its own."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Optional

from cachetools import LRUCache

from esub.decision.probe import Probe
from esub.scheduler import registry
from jobcore import tag
from jobcore.records import Run
from jobcore.schedulers.traits import LOCAL
from jobcore.service import wire
from jobfit.client.service_client import decision_transport
from jobfit.context import Context
from jobfit.local import runner
from jobfit.local.tuning.backends import Ask, Backend
from jobfit.local.tuning.cost import Node
from jobfit.local.tuning.jobset import Job, JobSet
from jobfit.output import views
from jobstarter.kernel import procfs

_GATE = "read -r _; exec </dev/null\n"  # the job waits here until it is registered
_PAUSE_S = 0.5


class Local(Backend):
    """The backend that runs jobs on this machine. A handle is a process's id and start time."""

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
