"""A shell process that outlives the sidecar, and looks after the jobs that it may have to hold.

When the sidecar ends, the watchdog stops those jobs at once, since nobody is left to see them grow. The next sidecar
lets them go on. If none has come after two minutes, the watchdog releases them all, so that no job stays held.
"""

from __future__ import annotations

import contextlib
import logging
import subprocess
import time
from pathlib import Path
from typing import Optional

from jobcore.files import make_directory, write_atomic
from jobstarter.job import Job
from jobstarter.lending import pausing

_STAMP = "stopped"
# A sidecar has a lock on its home directory for as long as it runs.
_SCRIPT = f"""trap "" HUP INT TERM; home=$1 marker=$2
read -r _
flock -w 1 "$home" sh -c 'for file in *.stop; do . "./$file"; done; : >{_STAMP}' || exit
for _ in $(seq 24); do sleep 5; flock -n "$home" true || exit; done
for file in *.resume; do . "./$file"; done
rm -f {_STAMP} "$marker"
"""
log = logging.getLogger(__name__)


class Watchdog:
    """Keeps a pair of scripts for each watched job, and the process that runs them."""

    def __init__(self, home: Path, marker: Path) -> None:
        """`home` is the sidecar's directory, and `marker` the file that tells the hooks of lowered jobs."""
        self._home, self._marker, self._directory = home, marker, make_directory(home / "watchdog")
        self._process: Optional[subprocess.Popen[bytes]] = None
        self._jobs: set[Job] = set()

    def watches(self, job: Job) -> bool:
        return job in self._jobs

    def watch(self, job: Job) -> None:
        """Watch a job. Call it again when the job has gained a step, or has been held."""
        self._jobs.add(job)
        try:
            for suffix, text in (("stop", pausing.stop_script(job)), ("resume", pausing.resume_script(job))):
                write_atomic(self._file(job, suffix), text.encode(), sync=False)
            if self._process is None or self._process.poll() is not None:
                self._process = self._launch()
        except OSError as error:
            log.error("cannot watch over job %s: %s", job.allocation.job_id, error)

    def forget(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            for suffix in ("stop", "resume"):
                self._file(job, suffix).unlink(missing_ok=True)

    def was_watching(self, job: Job) -> bool:
        """Return whether an earlier sidecar watched this job, as it does before it ever stops one."""
        return self._file(job, "resume").exists()

    def stopped_for_s(self, job: Job) -> float:
        """Return for how long an earlier sidecar's watchdog has had this job stopped."""
        with contextlib.suppress(OSError):
            if self._file(job, "stop").stat().st_size:
                return max(time.time() - (self._directory / _STAMP).stat().st_mtime, 0.0)
        return 0.0

    def take_over(self) -> None:
        """Drop what an earlier sidecar has left. Call it once its jobs have been taken up."""
        for file in self._directory.iterdir():
            file.unlink(missing_ok=True)

    def close(self) -> None:
        """End the process if it has no job to look after. Otherwise it acts once this one has ended."""
        if self._process and not self._jobs:
            self._process.kill()
            self._process.communicate()

    def _file(self, job: Job, suffix: str) -> Path:
        return self._directory / f"{job.allocation.part}.{suffix}"

    def _launch(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "jobfit-watchdog", self._home, self._marker],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self._directory,
            env={"PATH": "/usr/bin:/bin"},
            start_new_session=True,
        )
