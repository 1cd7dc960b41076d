"""Gives a job its cgroup and writes its limits there, and sets aside a part of this machine to act as a node."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Optional

from jobcore.records import ZRAM
from jobcore.schedulers.traits import LOCAL
from jobcore.site.model import Site
from jobcore.tag import IoLimit
from jobcore.units import MIB
from jobstarter.cgroups import hierarchy
from jobstarter.cgroups.hierarchy import UNIFIED
from jobstarter.cgroups.interface import Cgroup, Placing
from jobstarter.cgroups.limit_files import LimitFiles, LimitState
from jobstarter.cgroups.v1 import CgroupV1
from jobstarter.cgroups.v2 import CgroupV2
from jobstarter.control import memory_limits
from jobstarter.job import Job
from jobstarter.kernel import procfs, swap

DEFAULT_PARENT = "/jobfit"
_FOLLOW_S = 0.5
_LEAST_LEFT = 0.25  # of the part, however large the pool


def parent_cgroup(site: Site) -> Optional[str]:
    """Return the cgroup under which jobs get their own, or None if site.yaml turns cgroups off.

    The default lies outside systemd's units. A site that wants it inside one names a cgroup that has `Delegate=yes`.
    """
    return {"auto": DEFAULT_PARENT, "off": None}.get(site.node.cgroup, site.node.cgroup)


def open_cgroup(placing: Placing) -> Optional[Cgroup]:
    """Return a handle on a cgroup for this node's cgroup version, or None if none is mounted. It creates nothing."""
    points = hierarchy.mounts()
    if "memory" in points:
        return CgroupV1({name: point for name, point in points.items() if name in CgroupV1.hierarchies}, placing)
    return CgroupV2({UNIFIED: points[UNIFIED]}, placing) if UNIFIED in points else None


def limit_files(cgroup: Cgroup) -> LimitFiles:
    """Return the files that hold the memory limits of the job's cgroup."""
    return LimitFiles(cgroup.memory_directory, cgroup.memory_hierarchy == UNIFIED)


def attach(job: Job, pid: int, parent: str) -> None:
    """Put the process in the job's cgroup: its scheduler's, or else one under `parent`.

    Raises OSError if the job has to do without a cgroup.
    """
    home = hierarchy.membership(pid)
    if job.allocation.traits is LOCAL and any(hierarchy.scheduler_part(path) for _, path in home):
        raise OSError("it runs inside a scheduler's job, whose cgroup it must not leave")
    cgroup = job.cgroup or open_cgroup(Placing(home, f"{parent}/job-{job.allocation.part}"))
    if cgroup is None:
        raise OSError("no cgroup filesystem is mounted")
    affinity = os.sched_getaffinity(pid)
    try:
        cgroup.add(pid)
    except OSError:
        if job.cgroup is None:
            cgroup.remove()
        raise
    job.cgroup = cgroup
    job.limits = job.limits or LimitState.of(limit_files(cgroup))
    if job.bound and os.sched_getaffinity(pid) != affinity:  # a move resets it before Linux 6.2
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, affinity)


def apply_limits(job: Job) -> None:
    """Set the job's backstop, I/O limit and process limit.

    A limit that the kernel refuses is noted on the run, and the job goes on without it.
    """
    cgroup, controls = job.cgroup, job.allocation.controls

    def attempt(what: str, write: Callable[[Cgroup], None]) -> bool:
        try:
            if cgroup is None:
                raise OSError("the job has no cgroup")
            write(cgroup)
        except OSError as error:
            job.note("not-applied", f"{what} could not be set: {error.strerror or error}")
            return False
        return True

    apply_backstop(job)
    io, count = controls.io or IoLimit(), controls.processes or 0
    if controls.io and attempt("its I/O limit", lambda cgroup: cgroup.limit_io(io)):
        job.note("io-limit", ", ".join(f"{name} {value}" for name, value in vars(io).items() if value))
    if count and attempt("its process limit", lambda cgroup: cgroup.limit_processes(count)):
        job.note("process-limit", f"at most {count} processes and threads")


def apply_backstop(job: Job) -> None:
    """Put the backstop of the job's ceiling in force, if it has one. A refusal is noted on the run."""
    if job.cgroup and job.allocation.ceiling_mib:
        try:
            memory_limits.apply(job)
        except OSError as error:
            job.note("not-applied", f"the backstop of its ceiling could not be set: {error.strerror}")


@contextlib.contextmanager
def partition(site: Site, memory_mib: Optional[int]) -> Iterator[Optional[str]]:
    """Yield the name of a cgroup limited to `memory_mib`, under which jobs get theirs.

    Yields None where none can be made, or where there is no swap and so none would help.
    """
    parent = parent_cgroup(site)
    inside_job = any(hierarchy.scheduler_part(path) for _, path in hierarchy.membership(os.getpid()))
    usable = parent and not inside_job and procfs.meminfo()["SwapTotal"]
    cgroup = open_cgroup(Placing((), f"{parent}/set-{os.getpid()}")) if usable else None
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
    files = limit_files(cgroup)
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
