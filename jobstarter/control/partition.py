"""Sets aside a part of this machine to act as a node of a given size, for the local runner."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Optional

from jobcache.site import Site
from jobcache.units import MIB
from jobstarter import cgroups
from jobstarter.cgroups import Placing
from jobstarter.control import attach
from jobstarter.kernel import procfs


@contextlib.contextmanager
def partition(site: Site, memory_mib: Optional[int]) -> Iterator[Optional[str]]:
    """Yield the name of a cgroup limited to `memory_mib`, under which jobs get theirs.

    Yields None where none can be made, or where there is no swap and so none would help.
    """
    parent = attach.parent_cgroup(site)
    inside_job = any(cgroups.scheduler_part(path) for _, path in cgroups.membership(os.getpid()))
    usable = parent and not inside_job and procfs.meminfo()["SwapTotal"]
    cgroup = attach.open_cgroup(Placing((), f"{parent}/set-{os.getpid()}")) if usable else None
    try:
        if cgroup:
            cgroup.enclose(memory_mib and memory_mib * MIB)
    except OSError:
        cgroup = None
    try:
        yield cgroup.name if cgroup else None
    finally:
        if cgroup and not cgroup.processes():  # jobs that outlive a Ctrl-C keep it
            cgroup.remove()
