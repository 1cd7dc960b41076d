"""Finds the cgroups in which Slurm limits the memory of a job and of each of its steps."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from jobstarter.cgroups.hierarchy import UNIFIED, membership, mounts
from jobstarter.cgroups.limit_files import LimitFiles

_STEP = re.compile(r"(/.+?)/(step_[^/]+)(?:/.*)?")


@dataclass(frozen=True)
class SlurmCgroup:
    """The cgroup of a job, seen from one of its steps."""

    job: Path
    step_name: str
    unified: bool
    identity: int  # its inode, since Slurm may remove the directory and make it again

    @classmethod
    def of(cls, pid: int) -> Optional[SlurmCgroup]:
        """Return the cgroup of the process's job, or None unless it is in a Slurm step that has a memory limit."""
        points = mounts()
        hierarchy = "memory" if "memory" in points else UNIFIED
        match = _STEP.fullmatch(dict(membership(pid)).get(hierarchy, ""))
        if match is None or hierarchy not in points:
            return None
        job = points[hierarchy] / match[1][1:]
        try:
            status = job.stat()
        except OSError:
            return None
        found = cls(job, match[2], hierarchy == UNIFIED, status.st_ino)
        # A user can give such names to cgroups that are delegated to them. A limit on the job alone may be jobfit's.
        return found if status.st_uid == 0 and found.step.read().hard is not None else None

    @property
    def files(self) -> LimitFiles:
        """The files of the whole job's limits."""
        return LimitFiles(self.job, self.unified)

    @property
    def step(self) -> LimitFiles:
        """The files of this step's limits."""
        return self.step_files(self.step_name)

    def step_files(self, name: str) -> LimitFiles:
        """Return the files in which Slurm sets the limits of the named step."""
        return LimitFiles(self.job / name / "user" if self.unified else self.job / name, self.unified)

    def all_steps(self) -> list[LimitFiles]:
        """Return the files of each step that the job has now."""
        return [self.step_files(path.name) for path in self.job.glob("step_*")]

    def is_of_job(self, job_id: str) -> bool:
        """Return whether this can be the job's cgroup.

        From Slurm 26.05 its name has no job id, so the answer is always yes.
        """
        return not self.job.name.startswith("job_") or self.job.name == f"job_{job_id}"

    def exists(self) -> bool:
        """Return whether the directory is still there, and has not been removed and made again."""
        try:
            return self.job.stat().st_ino == self.identity
        except OSError:
            return False

    def is_writable(self) -> bool:
        return os.access(self.job / ("memory.max" if self.unified else "memory.limit_in_bytes"), os.W_OK)
