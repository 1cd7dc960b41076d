"""Keeps the process that reads the GPUs running while the node has jobs, and hands its readings to them."""

from __future__ import annotations

import logging
import math
import os
import subprocess
import time
from collections.abc import Collection, Sequence
from typing import Optional

from jobcore.service.server import Server
from jobstarter.job import Job
from jobstarter.kernel import nvml
from jobstarter.measure import gpus
from jobstarter.measure.tracking import Tracker

_SILENCE_S = 30.0  # after which the driver is taken to hang
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 3600.0
log = logging.getLogger(__name__)


class GpuSampler:
    """Call `work` in each turn of the loop. It never waits for the driver."""

    def __init__(self, jobs: Collection[Job], tracker: Tracker, server: Server) -> None:
        """`jobs` is a live view of the node's jobs."""
        self._jobs, self._tracker, self._server = jobs, tracker, server
        self._reader: Optional[subprocess.Popen[bytes]] = None
        self._pipe, self._unread = -1, b""
        self._due = 0.0 if nvml.is_installed() else math.inf  # for a start, or with a reader for its next line
        self._pause_s = _FIRST_PAUSE_S

    def work(self) -> float:
        """Do what is due, and return the monotonic time at which more is due."""
        if not self._jobs:
            if self._pipe >= 0:  # while it has the driver open, no admin can reset a GPU or unload the driver
                self.close()
                self._due = 0.0
            return math.inf
        if time.monotonic() >= self._due:
            if self._pipe >= 0:
                self._give_up(f"the driver has not answered for {_SILENCE_S:.0f} s")
            else:
                self._start()
        return self._due

    def close(self) -> None:
        if self._reader and self._reader.stdout and self._pipe >= 0:
            self._server.unwatch(self._pipe)
            self._reader.stdout.close()
            self._pipe, self._unread = -1, b""
            self._reader.kill()

    def _start(self) -> None:
        self._due = time.monotonic() + _SILENCE_S
        if self._reader and self._reader.poll() is None:  # it is stuck in the driver, as another would be
            self._due = time.monotonic() + 1.0
            return
        try:
            self._reader = nvml.start()
        except OSError as error:
            self._give_up(str(error))
            return
        if self._reader.stdout:
            self._pipe = self._reader.stdout.fileno()
            self._server.watch(self._pipe, self._read)

    def _read(self) -> None:
        received = os.read(self._pipe, 1 << 20)
        *lines, self._unread = (self._unread + received).split(b"\n")
        if not received:
            self._give_up("NVML does not start, as where there is no driver")
        elif lines:
            try:
                devices = nvml.parse(lines[-1])
            except (ValueError, TypeError):  # a library has printed something
                return
            self._due, self._pause_s = time.monotonic() + _SILENCE_S, _FIRST_PAUSE_S
            self._hand_out(devices)

    def _give_up(self, reason: str) -> None:
        if self._pause_s == _FIRST_PAUSE_S and any(job.gpus.count for job in self._jobs):
            log.warning("the use of GPUs is unknown: %s", reason)
        self.close()
        self._due, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        for job in self._jobs:
            job.gpus.memory = None
            job.gpus.activity.add(job.ran_s, None)

    def _hand_out(self, devices: Sequence[nvml.Device]) -> None:
        self._tracker.update()
        pids = {process.pid for device in devices for process in device.processes}
        owners = {pid: job.gpus for job in self._jobs for pid in pids & job.counters.processes}
        gpus.take_in(devices, owners)
        for job in self._jobs:
            activity, ran_s = job.gpus.activity, job.ran_s
            level = gpus.measure(job.gpus, devices, owners) if job.gpus.count else 0.0
            job.meter.note_driver_memory(job.gpus.host_memory)
            activity.add(ran_s, level if ran_s - activity.at_s < _SILENCE_S else None)
