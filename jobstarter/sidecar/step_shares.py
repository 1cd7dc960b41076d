"""Tells the sruns of a job how much of its reservation is left. cli_filter reads this, and fits each step into it.

The file `following/UID.JOB` in the run directory holds the job's first and its present reservation, and the time until
which a new step has to wait for a change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from jobcore.files import finished_files, make_directory, write_atomic
from jobcore.site.paths import Places
from jobstarter.job import Job


class StepShares:
    """The files of this node's jobs. They outlast the sidecar."""

    def __init__(self, places: Places) -> None:
        self._places, self._directory = places, places.run / "following"
        self._written = {path.name: "" for path in finished_files(self._directory)}

    def set(self, job: Job, first_mib: int, present_mib: int, wait_until: float) -> None:
        """Raises OSError."""
        name, text = _name(job), f"{first_mib} {present_mib} {round(wait_until)}\n"
        if not job.allocation.job_id.isdecimal():
            raise OSError("the job's id is not a number")
        if self._written.get(name) != text:
            with self._places.as_account():
                write_atomic(make_directory(self._directory, 0o755) / name, text.encode(), 0o644, sync=False)
            self._written[name] = text

    def keep_only(self, jobs: Iterable[Job]) -> None:
        """Remove the files of the jobs that have ended."""
        for name in (
            self._written.keys() - {_name(job) for job in jobs if job.allocation.first_mib} if self._written else ()
        ):
            with contextlib.suppress(OSError), self._places.as_account():
                (self._directory / name).unlink(missing_ok=True)
                del self._written[name]


def _name(job: Job) -> str:
    return f"{job.allocation.uid}.{job.allocation.job_id}"
