"""Keeps a rewritten job on the same side of the scheduler's own limits as its request.

A job that breaks a limit as it is asked gets no learned value, so that lowering lets none through. Any other job is
rewritten only within the limits, and stays too large for every host that its request was too large for.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, Optional

from esub.decision.job_bounds import JobBounds, least_hosts, parts_of
from esub.decision.protection import room_for_credit
from esub.decision.rewrite import Rewrite
from esub.request import Request
from jobcore.codec import changed
from jobcore.resources import ABSENT, UNKNOWN, Amount, Resources, number
from jobcore.site.bounds import HostKind, Per
from jobcore.site.cluster import Starter
from jobcore.units import ceil_div, format_mib

RULE = "the scheduler's limits"
_FREE_SHARE = 0.8  # the share of its memory that an empty host can be relied on to have free
_MOST_MARGIN = 2  # a learned reservation is at most this many times the memory of a host that ran the job
_MEMORY_FIELDS = ("reservation_mib", "host_reservation_mib")


class _Pieces(NamedTuple):
    """The equal pieces in which a job is placed on hosts: its share of each host, or else its tasks."""

    number: int
    most_on_host: int
    cpus: int
    mib: Optional[int]


class _Floor(NamedTuple):
    amount: int
    reason: str


def why_not_lowered(request: Request, own: Resources, bounds: JobBounds) -> Optional[str]:
    """Return why the limits allow no learned value for a job with these amounts, or None if they allow one."""
    if bounds.unread:
        return bounds.unread
    if not (bounds.bounds or bounds.hosts):
        return None
    if breach := bounds.breach(request, own):
        return f"its request breaks a limit: {breach}"
    if cutting := next((bound for bound, _ in bounds.bounds if bound.cuts_short), None):
        return f"{cutting.name} would end it whatever time it is credited, without AccountingStorageEnforce=safe"
    pieces = _pieces(request, own)
    if bounds.hosts and not any(_fits(pieces, host) for host in bounds.hosts):
        return "it fits none of the hosts on which it may land"
    return None


def keep_within(rewrite: Rewrite, own: Resources, bounds: JobBounds) -> None:
    """Move the CPUs and the reservation back towards `own`, the job without learned values, until the limits hold."""
    request, asked = rewrite.request, rewrite.request.resources
    if not (bounds.bounds or bounds.hosts) or rewrite.now == asked:
        return
    _keep_cpus_harmless(rewrite, own, bounds)
    _stay_off_small_hosts(rewrite, own, bounds)
    _stay_placeable(rewrite, own, bounds)
    breach = bounds.breach(request, rewrite.now)
    if breach is None:
        return
    for cpus in _towards(rewrite.now.cpus, asked.cpus, request.notation.cpu_step):
        candidate = _nearest(request, changed(rewrite.now, cpus=cpus), bounds)
        if not bounds.breach(request, candidate):
            _adopt(rewrite, candidate, breach)
            return
    if not bounds.breach(request, own):
        _adopt(rewrite, own, breach)


def keep_limit_within(rewrite: Rewrite, bounds: JobBounds) -> None:
    """Keep a limit that the policy has set under the queue's maximum, and a stripped one from becoming a lower one."""
    asked, basis = rewrite.request.resources.limit_mib, rewrite.request.notation.limit
    if basis is None or rewrite.now.limit_mib == asked:
        return
    parts = basis.parts(rewrite.now) or 1
    maxima = [
        (bound.most * parts, bound.name) for bound, _ in bounds.bounds if bound.field == "limit_mib" and bound.most
    ]
    limit = number(rewrite.now.limit_mib)
    if limit and maxima and limit > min(maxima)[0]:
        rewrite.set("limit_mib", min(maxima)[0], RULE, f"{min(maxima)[1]} allows no more", down=True)
    defaults = [queue.default_limit_mib * parts for queue in bounds.queues if queue.default_limit_mib]
    if rewrite.now.limit_mib is ABSENT and isinstance(asked, int) and defaults and min(defaults) < asked:
        rewrite.set("limit_mib", asked, RULE, "with none it would get its queue's default, which is lower")


def _keep_cpus_harmless(rewrite: Rewrite, own: Resources, bounds: JobBounds) -> None:
    """Leave a job its CPUs if it could not see them, and else so many that all time lost to sharing can be added."""
    cpus, own_cpus = number(rewrite.now.cpus) or 0, number(own.cpus) or 0
    if not any(change.field == "cpus" and change.source for change in rewrite.changes) or cpus >= own_cpus:
        return
    if Starter.PLAIN in bounds.starters:
        reason = "its queue's JOB_STARTER cannot show it the slots that it asked for"
        rewrite.set("cpus", own_cpus, RULE, reason)
        rewrite.keep_cpus(reason)
    elif (room := room_for_credit(rewrite.request, bounds, own.walltime_s)) and cpus * room[0] < own_cpus:
        reason = f"with fewer, {room[1]} would leave too little room for time that it might lose"
        rewrite.set("cpus", min(math.ceil(own_cpus / room[0]), own_cpus), RULE, reason)


def _stay_placeable(rewrite: Rewrite, own: Resources, bounds: JobBounds) -> None:
    """Keep a learned reservation, for a job that had none, so small that the host on which it ran can still take it."""
    sizes = sorted(host.memory_mib for host in bounds.hosts if host.memory_mib)
    mib = number(rewrite.now.reservation_mib)
    is_learned = any(change.field == "reservation_mib" and change.source for change in rewrite.changes)
    if not (own.reservation_mib is ABSENT and is_learned and mib and sizes):
        return
    size = next((size for size in sizes if size * _MOST_MARGIN >= mib), sizes[-1])
    if mib > size * _FREE_SHARE:
        reason = f"it names no reservation, and a host of {format_mib(size)} never has more to give"
        rewrite.set("reservation_mib", int(size * _FREE_SHARE), RULE, reason, down=True)


def _adopt(rewrite: Rewrite, amounts: Resources, reason: str) -> None:
    for field in ("cpus", *_MEMORY_FIELDS):
        if getattr(amounts, field) != getattr(rewrite.now, field):
            rewrite.set(field, getattr(amounts, field), RULE, reason)


def _towards(now: Amount, asked: Amount, step: int) -> Iterator[Amount]:
    """Yield each number of CPUs from `now` to `asked`."""
    if not (isinstance(now, int) and isinstance(asked, int)):
        yield now
    elif now <= asked:
        yield from range(now, asked + 1, step)
    else:
        yield from range(now, asked - 1, -step)


def _nearest(request: Request, amounts: Resources, bounds: JobBounds) -> Resources:
    """Return the amounts with a changed reservation moved within the bounds, and each total as it would be written."""
    notation, asked = request.notation, request.resources
    limit, limit_mib = notation.limit, number(amounts.limit_mib)
    if limit and limit_mib is not None and limit.parts(amounts) != limit.parts(asked):
        amounts = changed(amounts, limit_mib=limit.fit(limit_mib, amounts))
    total, asked_total = bounds.total_mib(request, amounts), bounds.total_mib(request, asked)
    if total is None:
        return amounts
    wanted, is_raised = total, total > (asked_total or 0)
    for bound, _ in bounds.bounds:
        if total == asked_total or bound.field != "reservation_mib" or bound.per is Per.MINUTES:
            continue
        parts = parts_of(bound, request, amounts)
        if bound.least:
            wanted = max(wanted, bound.least * parts)
        if bound.most and is_raised:
            wanted = min(wanted, bound.most * parts)
    if on_each := number(amounts.host_reservation_mib):
        return changed(amounts, host_reservation_mib=ceil_div(wanted * on_each, total))
    return changed(amounts, reservation_mib=notation.reservation.fit(wanted, amounts, down=wanted < total))


def _pieces(request: Request, amounts: Resources) -> _Pieces:
    notation, hosts, cpus = request.notation, least_hosts(request, amounts), number(amounts.cpus) or 1
    if amounts.hosts == 1:
        return _Pieces(1, 1, cpus, amounts.memory_mib)
    tasks = cpus // notation.cpu_step if request.traits.counts_tasks else notation.cpu_step
    if notation.reservation.per != "cpus" or amounts.reservation_mib is UNKNOWN:
        on_each = number(amounts.host_reservation_mib) or ceil_div(amounts.memory_mib or 0, hosts)
        return _Pieces(hosts, 1, ceil_div(cpus, max(tasks, hosts)), on_each or None)
    tasks = max(tasks, hosts)
    most = notation.tasks_per_host or tasks - hosts + 1
    return _Pieces(tasks, most, ceil_div(cpus, tasks), ceil_div(amounts.memory_mib or 0, tasks) or None)


def _fits(pieces: _Pieces, host: HostKind) -> bool:
    if pieces.mib and host.memory_mib and pieces.mib > host.memory_mib:
        return False
    return not host.cpus or pieces.cpus <= host.cpus


def _stay_off_small_hosts(rewrite: Rewrite, own: Resources, bounds: JobBounds) -> None:
    """Keep the job so large that no host takes more of it than it could hold at its request."""
    pieces = _pieces(rewrite.request, own)
    # A job that reserves nothing can land on any host as it is. One that selects its hosts needs no floor, unless
    # several of its pieces can share a host.
    is_selective = bounds.selects_hosts and pieces.most_on_host == 1
    needs_floor = own.reservation_mib is not ABSENT and not is_selective
    memory_floors, cpu_floors = [], []
    for host in bounds.hosts:
        if needs_floor and (floor := _memory_floor(pieces, host)):
            memory_floors.append(floor)
        elif host.cpus and host.cpus < pieces.cpus and own.hosts == 1:
            cpu_floors.append(_Floor(host.cpus + 1, f"it must not land on a host of {host.cpus} CPUs"))
    if cpu_floors and (number(rewrite.now.cpus) or 0) < max(cpu_floors).amount:
        rewrite.set("cpus", max(cpu_floors).amount, RULE, max(cpu_floors).reason)
    if not memory_floors:
        return
    each, reason = max(memory_floors)
    field = "host_reservation_mib" if number(rewrite.now.host_reservation_mib) else "reservation_mib"
    least = min(each if field == "host_reservation_mib" else each * pieces.number, own.memory_mib or 0)
    if (number(getattr(rewrite.now, field)) or least) < least:
        rewrite.set(field, least, RULE, reason)


def _memory_floor(pieces: _Pieces, host: HostKind) -> Optional[_Floor]:
    """Return the least memory for each piece that keeps one piece too many off the host, or None if CPUs do."""
    if not (pieces.mib and host.memory_mib):
        return None
    by_memory = host.memory_mib // pieces.mib
    by_cpus = max((host.cpus or 0) // pieces.cpus, 1) if host.cpus else pieces.most_on_host
    if by_memory >= min(pieces.most_on_host, by_cpus):
        return None
    reason = f"a host of {format_mib(host.memory_mib)} could not hold all that it may use"
    return _Floor(host.memory_mib // (by_memory + 1) + 1, reason)
