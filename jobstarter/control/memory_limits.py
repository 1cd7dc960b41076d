"""Works out the memory limits that a job should have, and puts them in force."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Optional

from jobcore.tag import Keeping, OwnMemory
from jobcore.units import MIB
from jobstarter.cgroups.limit_files import Limits, LimitState
from jobstarter.job import Job

# A cgroup also counts page tables and dirty page cache, so the backstop lies a little above the ceiling.
_BACKSTOP_FACTOR, _BACKSTOP_MARGIN_MIB = 1.05, 16


def wanted_limits(job: Job) -> Limits:
    """Return the limits that the job should have now.

    They are its `own_limits`, narrowed by the backstop of its ceiling, by its resident cap and by its fence.
    """
    state = job.limits
    if state is None:
        return Limits()
    limits, unified = own_limits(state), state.files.unified
    if job.allocation.ceiling_mib and not state.has_steps:
        backstop = round(job.allocation.ceiling_mib * _BACKSTOP_FACTOR + _BACKSTOP_MARGIN_MIB) * MIB
        limits = _with_backstop(limits, backstop, unified=unified)
    if cap := job.resident_cap():
        limits = with_resident_cap(limits, cap, unified=unified)
    if job.loan.fence:
        limits = replace(limits, soft=_at_most(limits.soft, job.loan.fence))
    return limits


def own_limits(state: LimitState) -> Limits:
    """Return the limits that a job would have had without jobfit: the scheduler's, for the memory that it asked for."""
    if state.own is None:
        return state.found
    limits = limits_for(state.own_bytes, state.own, state.found)
    if not state.files.unified and limits.hard and limits.swap is not None:
        # At each step Slurm writes its own limit first. v1 refuses that, and fails the step, if it is above the
        # limit on memory and swap together. So that one never falls, and the steps' own limits do the killing.
        return replace(limits, swap=max(limits.swap, (state.found.total or 0) - limits.hard))
    return limits


def limits_for(size: int, own: OwnMemory, found: Limits) -> Limits:
    """Return the limits for `size` bytes of memory, where Slurm has set `found`. Only EXACT lowers the hard limit."""
    size = max(size, found.soft or 0)  # MinRAMSpace, or a request that its owner has raised
    hard = size * own.limit_pct // 100
    if own.keeping is not Keeping.EXACT:
        hard = max(hard, found.hard or 0)
    swap = found.swap
    if swap and found.hard and hard < found.hard <= swap:
        swap -= found.hard - hard  # on cgroup v2, Slurm up to 23.02 adds its hard limit, room and all, to that on swap
    if swap is not None:
        swap = max(swap, size * own.swap_pct // 100)
    return Limits(hard, found.soft and min(size, hard), swap, found.waits)


def _with_backstop(limits: Limits, backstop: int, *, unified: bool) -> Limits:
    hard = _at_most(limits.hard, backstop)
    if unified:  # v2 cannot limit the sum of memory and swap, so this only bounds what sampling may miss
        return replace(limits, hard=hard, swap=_at_most(limits.swap, backstop))
    return replace(limits, hard=hard, swap=_at_most(limits.total, backstop) - hard)


def with_resident_cap(limits: Limits, cap: int, *, unified: bool) -> Limits:
    """Return the limits under which memory above `cap` goes to swap, and kills nothing."""
    if unified:
        return replace(limits, soft=_at_most(limits.soft, cap))
    if limits.hard is not None and limits.hard <= cap:
        return limits
    # v1 has only the hard limit to push pages to swap with. Where that fails, the job waits for the sidecar.
    return replace(limits, hard=cap, swap=None if limits.total is None else limits.total - cap, waits=True)


def _at_most(limit: Optional[int], most: int) -> int:
    return most if limit is None else min(limit, most)


def apply(job: Job) -> None:
    """Write the job's wanted limits to its cgroup. Call it whenever one of their inputs changes. Raises OSError."""
    state = job.limits
    if state is None:
        raise OSError("the job has no cgroup")
    before = state.found, state.written
    state.notice_changes()
    try:
        state.files.write(wanted_limits(job))
        state.files.show(own_limits(state))
    finally:
        state.written = state.files.read()
        job.unsaved |= (state.found, state.written) != before


def take_up(job: Job) -> None:
    """Put the job's limits in force after a restart. Raises OSError.

    The last sidecar may have narrowed a limit and died before it wrote the journal. Taken for the scheduler's, such a
    limit would stay for good. So only a limit that has risen above the job's own counts as changed by the scheduler.
    """
    state = job.limits
    if state is None or not job.allocation.enforced:
        return
    own, present = own_limits(state), state.files.read()
    if _is_within(present.hard, own.hard) and _is_within(present.total, own.total):
        state.written = replace(state.written, hard=present.hard, swap=present.swap)
    if _is_within(present.soft, own.soft):
        state.written = replace(state.written, soft=present.soft)
    apply(job)


def _is_within(limit: Optional[int], most: Optional[int]) -> bool:
    return most is None or (limit is not None and limit <= most)


def undo_resize(job: Job) -> None:
    """Put back what Slurm writes to the limit files of a job and of its steps when it changes the reservation."""
    if job.limits and job.limits.has_steps:
        with contextlib.suppress(OSError):  # the job has ended
            apply(job)
        for files, limits in job.limits.steps.items():
            with contextlib.suppress(OSError):  # the step has ended
                files.write(limits)
                files.show(limits)
