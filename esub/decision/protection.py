"""Tells whether every node on which a job may land could protect it, were it given less than it asks for."""

from __future__ import annotations

from collections.abc import Collection
from typing import Optional

from esub.decision.inputs import DecisionInputs
from esub.decision.job_bounds import JobBounds
from esub.request import Request
from esub.scheduler import registry
from esub.scheduler.interface import Unprotected
from jobcore.records import Kept
from jobcore.resources import UNLIMITED, Amount, number
from jobcore.site.cluster import Starter
from jobcore.site.model import Site

_LEAST_ROOM = 2  # a queue must let a lowered job's time limit grow to this many times its own


def why_unprotected(
    request: Request,
    site: Site,
    inputs: DecisionInputs,
    server_types: Collection[str],
    bounds: JobBounds,
    walltime_s: Amount,
) -> Optional[Unprotected]:
    """Return why the job must keep its memory and its CPUs, or None if a wrong guess would be harmless."""
    if Starter.NONE in bounds.starters or Starter.OTHER in bounds.starters:
        return Unprotected("it would not get jobfit's JOB_STARTER, so its node would not know what it asked for")
    room = room_for_credit(request, bounds, walltime_s)
    if room and room[0] < _LEAST_ROOM:
        return Unprotected(f"{room[1]} leaves too little room for time that it might lose", Kept.SCHEDULER_LIMITS)
    if _fits_no_node(request, site, server_types):
        return Unprotected("no node in site.yaml could give it all that it asks for", Kept.SCHEDULER_LIMITS)
    limits = registry.get(request.scheduler).memory_limits
    for name in server_types:
        report = inputs.report_of(name)
        if report and report.no_lending:
            return Unprotected(f"a lowered job would not be safe on {report.no_lending}")
        if report and report.no_credit and _has_time_limit(walltime_s, bounds):
            return Unprotected(f"it has a time limit, and no time can be added to a job on {report.no_credit}")
        if found := limits.why_unprotected(site, inputs.measured, name, inputs.measured_on(name), report):
            return found
    return None


def _fits_no_node(request: Request, site: Site, server_types: Collection[str]) -> bool:
    """Return whether a job on one host asks for more than each of these server types has."""
    asked = request.resources
    mib, cpus = asked.memory_mib or 0, number(asked.cpus) or 1
    kinds = map(site.server_type, server_types)
    is_known = asked.hosts == 1 and bool(site.server_types)
    return is_known and all(mib > (kind.memory_mib or mib) or cpus > (kind.slots or cpus) for kind in kinds)


def room_for_credit(request: Request, bounds: JobBounds, walltime_s: Amount) -> Optional[tuple[float, str]]:
    """Return to how many times its own the job's time limit can grow, with the bound that says so. None if to any."""
    if not request.traits.caps_credit:
        return None
    rooms = [
        (bound.most / (number(walltime_s) or queue.default_walltime_s or bound.most), bound.name)
        for bound, queue in bounds.bounds
        if bound.field == "walltime_s" and bound.most
    ]
    return min(rooms, default=None)


def _has_time_limit(walltime_s: Amount, bounds: JobBounds) -> bool:
    """Return whether the job ends at a time limit. One that names none gets a default, or else the longest allowed."""
    if walltime_s is UNLIMITED:
        return False
    has_maximum = any(bound.field == "walltime_s" and bound.most for bound, _ in bounds.bounds)
    return isinstance(walltime_s, int) or bounds.default_walltime_s is not None or has_maximum
