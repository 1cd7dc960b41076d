"""Freezes a job so that it is thawed even if the sidecar is killed."""

from __future__ import annotations

import contextlib
import subprocess

from jobstarter import procfs
from jobstarter.cgroups import Freezer

# Waits for the pipe from the sidecar to close, which only the sidecar's death does.
_WATCHDOG = 'trap "" HUP INT TERM; read -r _; word=$1; shift; for file do echo "$word" >"$file"; done'


class Freeze:
    def __init__(self, freezers: list[Freezer]) -> None:
        """Raises OSError, with the job left running, if it cannot be frozen."""
        if not freezers:
            raise FileNotFoundError("the job has no freezer cgroup")
        self._freezers = freezers
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "jobfit-thaw", freezers[0].thaw, *(freezer.file for freezer in freezers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            for freezer in freezers:
                procfs.write(freezer.file, freezer.freeze)
        except OSError:
            self.thaw()
            raise

    def thaw(self) -> None:
        thaw_all(self._freezers)
        self._watchdog.kill()
        self._watchdog.communicate()


def thaw_all(freezers: list[Freezer]) -> None:
    for freezer in freezers:
        with contextlib.suppress(OSError):
            procfs.write(freezer.file, freezer.thaw)
