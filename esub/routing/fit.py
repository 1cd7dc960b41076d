"""Whether a job fits the place to which it would be moved, with all that it may use and not only its reservation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from esub.decision.caps import above_caps
from esub.decision.job_bounds import bounds_of
from esub.decision.server_types import possible_server_types
from esub.decision.within_bounds import why_not_lowered
from esub.request import Placement, Request
from esub.routing.router import Route
from jobcore.records import Outcome
from jobcore.resources import UNKNOWN, UNLIMITED, WORDS, describe, number
from jobcore.site.model import Site
from jobcore.units import ceil_div, format_mib


def misfit(own: Outcome, request: Request, there: Route, site: Site) -> Optional[str]:
    """Return why the job would not fit `there` with all the memory that it may use, or None if it would.

    `own` is what `request` gets with no learned value, as it does after a failure.
    """
    resources, place = own.granted, there.request.placement
    ceiling_mib = max(own.ceiling_mib or 0, resources.memory_mib or 0, number(resources.limit_mib) or 0)
    whole = replace(resources, reservation_mib=ceiling_mib) if ceiling_mib else resources
    if breach := next(above_caps(whole, request.notation, there.rules), None):
        what = "ceiling" if breach.field == "reservation_mib" else WORDS[breach.field]
        bound = f'the maximum of {describe(breach.field, breach.bound)} (rule "{breach.rule.name}")'
        return f"its {what} of {describe(breach.field, breach.amount)} would be above {bound}"
    if bounds_of(there.request, site) == bounds_of(request, site) and place.queues == request.placement.queues:
        return None
    if UNLIMITED in (resources.reservation_mib, resources.limit_mib):
        return "it may use all of a node's memory"
    hosts = number(resources.hosts) or request.notation.least_hosts
    host_mib = ceiling_mib if resources.reservation_mib is UNKNOWN else ceil_div(ceiling_mib, hosts)
    for holder, mib in host_memories(site, request.scheduler, place):
        if host_mib > mib:
            return f"its ceiling of {format_mib(host_mib)} is above the {format_mib(mib)} of {holder}"
    if obstacle := why_not_lowered(there.request, whole, bounds_of(there.request, site)):
        return f"its ceiling of {format_mib(ceiling_mib)} counts there, and {obstacle}"
    return None


def host_memories(site: Site, scheduler: str, place: Placement) -> Iterator[tuple[str, int]]:
    """Yield a description and the MiB of each known kind of host on which a job with this placement may land."""
    for name in possible_server_types(site, place):
        if mib := site.server_type(name).memory_mib:
            yield f"server type {name}", mib
    for queue in site.known_queues(scheduler):
        sizes = [host.memory_mib for host in queue.hosts if host.memory_mib]
        if queue.name in place.queues and sizes:
            yield f"the smallest node in {queue.name}", min(sizes)
