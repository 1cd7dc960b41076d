"""Sets aside a part of this machine to act as a node of a given size, for the local runner."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Optional

from jobcore.records import ZRAM
from jobcore.site.model import Site
from jobcore.units import MIB
from jobstarter.cgroups import hierarchy
from jobstarter.cgroups.interface import Cgroup, Placing
from jobstarter.control import attach, memory_limits
from jobstarter.kernel import procfs, swap

_FOLLOW_S = 0.5
_LEAST_LEFT = 0.25  # of the part, however large the pool


@contextlib.contextmanager
def partition(site: Site, memory_mib: Optional[int]) -> Iterator[Optional[str]]:
    """Yield the name of a cgroup limited to `memory_mib`, under which jobs get theirs.

    Yields None where none can be made, or where there is no swap and so none would help.
    """
    parent = attach.parent_cgroup(site)
    inside_job = any(hierarchy.scheduler_part(path) for _, path in hierarchy.membership(os.getpid()))
    usable = parent and not inside_job and procfs.meminfo()["SwapTotal"]
    cgroup = attach.open_cgroup(Placing((), f"{parent}/set-{os.getpid()}")) if usable else None
    try:
        if cgroup:
            cgroup.enclose(memory_mib and memory_mib * MIB)
    except OSError:
        cgroup = None
    try:
        with less_zram(cgroup, memory_mib * MIB) if cgroup and memory_mib else contextlib.nullcontext():
            yield cgroup.name if cgroup else None
    finally:
        if cgroup and not cgroup.processes():  # jobs that outlive a Ctrl-C keep it
            cgroup.remove()


@contextlib.contextmanager
def less_zram(cgroup: Cgroup, limit: int) -> Iterator[None]:
    """Take what zram's pool grows by out of the cgroup's memory, as it would come out of a real node's.

    That is done by a resident cap, which holds jobs back and kills none.
    """
    if swap.tier() != ZRAM:
        yield
        return
    stopped, before = threading.Event(), swap.zram_bytes()[1]
    files = attach.limit_files(cgroup)
    uncapped = files.read()

    def follow() -> None:
        while not stopped.wait(_FOLLOW_S):
            cap = max(limit - max(swap.zram_bytes()[1] - before, 0), round(_LEAST_LEFT * limit))
            with contextlib.suppress(OSError):
                files.write(memory_limits.with_resident_cap(uncapped, cap, unified=files.unified))

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        with contextlib.suppress(OSError):
            files.write(uncapped)
