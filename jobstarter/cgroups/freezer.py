"""Freezes a job so that it is thawed even if the sidecar is killed."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from jobstarter.cgroups.interface import Freezer
from jobstarter.kernel import procfs

# Waits for the pipe from the sidecar to close, which only the sidecar's death does.
# Meanwhile it pushes the job's pages out: left to the kernel, they go no sooner than those of the jobs that run.
_WATCHDOG = """trap "" HUP INT TERM; word=$1 evictor=$2 amount=$3; shift 3
read -r _ && { echo "$amount" >"$evictor" & }
read -r _; kill -KILL $!; for file do echo "$word" >"$file"; done"""


class Freeze:
    """A frozen job, with a watchdog process that thaws it if the sidecar dies."""

    def __init__(self, freezers: list[Freezer], evictor: Path, resident: int) -> None:
        """Freeze the job, and push `resident` bytes of it out of memory through `evictor`.

        Raises OSError, with the job left running, if it cannot be frozen.
        """
        if not freezers:
            raise FileNotFoundError("the job has no freezer cgroup")
        self._freezers = freezers
        arguments = (freezers[0].thaw, evictor, resident, *(freezer.file for freezer in freezers))
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "jobfit-thaw", *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            for freezer in freezers:
                procfs.write(freezer.file, freezer.freeze)
            if self._watchdog.stdin:
                self._watchdog.stdin.write(b"frozen\n")
        except OSError:
            self.thaw()
            raise

    def thaw(self) -> None:
        thaw_all(self._freezers)
        os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._watchdog.communicate()


def thaw_all(freezers: list[Freezer]) -> None:
    for freezer in freezers:
        with contextlib.suppress(OSError):
            procfs.write(freezer.file, freezer.thaw)
