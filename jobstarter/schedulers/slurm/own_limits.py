"""Works out the limits that Slurm would have set on a job or a step, had its reservation not been changed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Optional

from jobcore.resources import number
from jobcore.schedulers.slurm_allowance import ROOM_FOR_STEPS_PCT, allowed_pct
from jobcore.site.model import Site
from jobcore.tag import Keeping, OwnMemory
from jobcore.units import MIB
from jobstarter.allocation import Allocation, integer
from jobstarter.cgroups.limit_files import Limits
from jobstarter.control.memory_limits import limits_for
from jobstarter.schedulers.slurm.allocation import is_step

# From cli_filter: what srun asked for, the share of the lowered job that it got, and the option.
_STEP = re.compile(r"(?P<mib>\d{1,12}):\d+:mem(?P<per_cpu>-per-cpu)?", re.A)


def shown_limit_pct(found: Limits) -> int:
    """Return the AllowedRAMSpace that Slurm's limits show. The node's size and MinRAMSpace can make it seem lower."""
    return round(100 * found.hard / found.soft) if found.hard and found.soft else 100


def may_hide_room(site: Site, shown_pct: int) -> bool:
    """Return whether only Slurm's settings can tell if limits of `shown_pct` are an allowance or room for jobfit."""
    return site.slurm.allowance_pct is None and 100 < shown_pct < ROOM_FOR_STEPS_PCT


def without_room(own: Optional[OwnMemory], site: Site, limit_pct: int) -> Optional[OwnMemory]:
    """Return how to limit a job so that it cannot use the room that AllowedRAMSpace leaves for jobfit.

    This holds whether or not jobfit decided on the job. Left in that room, a job stalls at its request on cgroup v2,
    and takes its neighbours' memory on v1. None leaves Slurm's limits as they are.
    """
    allowed = allowed_pct(site, limit_pct)
    if allowed == limit_pct:
        return own
    return replace(own or OwnMemory(0, limit_pct=allowed), keeping=Keeping.EXACT)


def limits_of_running_step(job_size: int, own: OwnMemory, found: Limits) -> Limits:
    """Return a running step's present limits, or the whole job's if Slurm has rewritten the step's."""
    if found.hard is None or found.soft is None:
        return found
    is_ours = found.hard <= found.soft * own.limit_pct // 100 + MIB
    return found if is_ours else limits_for(job_size, own, found)


def step_size(allocation: Allocation, environment: Mapping[str, str], soft: Optional[int]) -> int:
    """Return the bytes that a step asked for on this node, or the job's where that is not known.

    It does not follow from a limit that may have been raised already, since each task of the step comes here.
    """
    whole, (own_cpus, cpus) = (allocation.own_mib or 0) * MIB, _own_and_present_cpus(allocation)
    unchanged = allocation.own_mib == allocation.reservation_mib and not allocation.first_mib and own_cpus == cpus
    if unchanged:
        return soft or whole
    asked = _STEP.fullmatch(environment.get("JOBFIT_STEP", ""))
    if asked is None or not is_step(environment):
        return whole
    size = int(asked["mib"]) * MIB
    if asked["per_cpu"]:  # for the CPUs that the step would have had
        size = size * (integer(environment, "SLURM_CPUS_ON_NODE") or allocation.cpus) * own_cpus // cpus
    return min(size, whole)


def _own_and_present_cpus(allocation: Allocation) -> tuple[int, int]:
    """Return the CPUs that the job would have had without jobfit, and those that it has. They differ only if cut."""
    tag = allocation.tag
    if tag is None:
        return 1, 1
    cpus = allocation.cpus if allocation.cpus_told and allocation.hosts == 1 else number(tag.granted.cpus)
    if not cpus:
        return 1, 1
    return max(tag.own_cpus or 0, number(tag.requested.cpus) or 0, cpus), cpus
