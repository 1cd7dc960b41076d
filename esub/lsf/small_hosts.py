"""Keeps a job whose reservation is lowered off the hosts that are too small for its request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Optional

from esub.policy.model import Actions
from esub.request import Request
from jobcore.records import DecisionRecord
from jobcore.resources import number
from jobcore.site.cluster import Cluster


def least_host_mib(
    request: Request, record: DecisionRecord, cluster: Cluster, actions: Callable[[], Actions]
) -> Optional[int]:
    """Return the memory that the job's hosts must have, or None if it is not lowered or no host has less.

    A job that the steward may lower later counts too, and so do the hosts of every queue, since bswitch can move it.
    """
    outcome = record.outcome
    learned = [change for change in outcome.changes if change.field == "reservation_mib" and change.source]
    if not (learned or (record.context and record.context.resizable)):
        return None
    own_mib = number(learned[0].before if learned else outcome.granted.reservation_mib)
    if own_mib is None or own_mib <= cluster.smallest_host_mib:
        return None
    cap = actions().max_memory_mib
    if isinstance(cap, int):
        own_mib = min(own_mib, cap)
    on_each = own_mib if outcome.granted.hosts == 1 else request.notation.reservation.each(own_mib, outcome.granted)
    return on_each if on_each > cluster.smallest_host_mib else None
