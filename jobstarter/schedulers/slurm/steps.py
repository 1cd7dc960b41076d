"""Tells whether a Slurm job has an srun that has yet to get its step."""

from __future__ import annotations

import re
from collections.abc import Collection

from jobstarter.cgroups import interface
from jobstarter.kernel import procfs


def is_starting_step(processes: Collection[int]) -> bool:
    """Whether these, a job's processes, hold more sruns than steps. Each srun has a child of the same name."""
    sruns = {pid for pid in processes if procfs.read(f"/proc/{pid}/comm") == b"srun\n"}
    clients = [status for status in map(procfs.stat, sruns) if status and status.parent not in sruns]
    if not clients:
        return False
    paths = (path for pid in processes for _, path in interface.membership(pid))
    return len(clients) > len({step for path in paths for step in re.findall(r"/step_(\d+)", path)})
