"""Adds up the node-hours, waste and undersizing of replayed jobs, and puts a price on node-hours."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from jobcore.cost import Node
from jobcore.site.model import Site
from jobcore.units import MIB
from jobfit.output.views import money
from jobfit.plan.replay.rows import Row, Size

GBH = MIB / 1e9 / 3600  # GB-hours in a MiB-second
ASSUMED_USD_PER_CPU_HOUR = 0.02
_KNOWN_MARGIN = 1.1


class Piece(NamedTuple):
    """A part of a run in which neither its reservation nor its use changed."""

    seconds: float
    reserved_mib: float
    used_mib: float


def waste_gbh(reservation_mib: float, peak_mib: float, elapsed_s: float) -> float:
    """Return a job's wasted GB-hours. A reservation below the peak is all wasted, and is tried again at double."""
    lost_mib = 0.0
    while reservation_mib < peak_mib:
        lost_mib, reservation_mib = lost_mib + reservation_mib, 2 * reservation_mib
    return (lost_mib + reservation_mib - peak_mib) * elapsed_s * GBH


def taken_if_known(node: Node, asked: Size, peak_mib: float, mean_cpus: Optional[float]) -> float:
    """Return how much of a node a job would take if its use were known: its mean CPUs, and a tenth above its peak."""
    cpus, mib = asked.cpus, _KNOWN_MARGIN * peak_mib
    if mean_cpus is not None and mean_cpus < cpus:
        cpus = math.ceil(mean_cpus) or 1
    return node.taken(cpus, mib if mib < asked.mib else asked.mib, asked.gpus)


def is_in_band(predict_mib: float, peak_mib: float) -> bool:
    """Return whether a prediction meets inequality 2.4 of Lin's thesis, which is in gigabytes."""
    predicted, real = predict_mib / 1024, peak_mib / 1024
    return real <= predicted and (predicted < 4 or predicted < real + 2 + 0.5 * real / math.log(max(real, 3)))


@dataclass
class Score:
    """The totals of some jobs that have a request and a peak."""

    jobs: int = 0
    used_gbh: float = 0.0
    requested_waste_gbh: float = 0.0
    waste_gbh: float = 0.0
    freed_gbh: float = 0.0
    lowered: int = 0
    raised: int = 0
    undersized: int = 0
    requested_undersized: int = 0
    newly_undersized: int = 0
    killed: int = 0  # by a ceiling that the policy lowered
    rejected: int = 0
    predictions: int = 0
    in_band: int = 0
    requested_node_hours: float = 0.0
    node_hours: float = 0.0
    requested_hours: float = 0.0  # of run time
    hours: float = 0.0
    fewer_cpus: int = 0
    requested_gbh: float = 0.0
    reserved_gbh: float = 0.0
    above_gbh: float = 0.0  # use above the reservation. A job with no timeline counts as always at its peak
    followed: int = 0  # jobs whose reservation changed while they ran
    changes: int = 0

    def count_held(
        self,
        node: Node,
        asked: Size,
        granted: Size,
        asked_s: float,
        granted_s: float,
        peak_mib: float,
        pieces: Sequence[Piece] = (),
        changes: int = 0,
    ) -> float:
        """Count one job's run time and its memory over time, and count and return its node-hours.

        A job with no `pieces` is at its peak throughout. `changes` is how often its reservation changed while it ran.
        """
        asked_h, granted_h, whole = asked_s / 3600, granted_s / 3600, ((granted_s, granted.mib, peak_mib),)
        self.requested_node_hours += asked_h * asked.taken
        self.requested_hours += asked_h
        self.requested_gbh += asked.mib * asked_s * GBH
        self.hours += granted_h
        if granted.cpus < asked.cpus:
            self.fewer_cpus += 1
        # Every figure for memory is over the job's own run time, so that none depends on its CPUs.
        gbh = GBH * asked_s / granted_s if granted_s else 0.0
        for seconds, reserved_mib, used_mib in pieces or whole:
            self.reserved_gbh += reserved_mib * seconds * gbh
            if used_mib > reserved_mib:
                self.above_gbh += (used_mib - reserved_mib) * seconds * gbh
        if changes:
            self.followed += 1
            self.changes += changes
            self.freed_gbh += sum([(granted.mib - piece.reserved_mib) * piece.seconds * gbh for piece in pieces])
        node_hours = 0.0
        for seconds, reserved_mib, used_mib in pieces if changes else whole:
            taken = granted.taken
            if changes or used_mib > reserved_mib:
                taken = node.taken(granted.cpus, max(reserved_mib, min(used_mib, asked.mib)), granted.gpus)
            node_hours += seconds / 3600 * taken
        self.node_hours += node_hours
        return node_hours

    @property
    def saved_node_hours(self) -> float:
        return round(self.requested_node_hours - self.node_hours, 9)  # rounding drops the error of a long sum

    @property
    def extra_time(self) -> float:
        """Return the share by which fewer CPUs lengthen the jobs' total run time."""
        return self.hours / self.requested_hours - 1 if self.requested_hours else 0.0

    def count(self, asked_mib: float, granted_mib: float, peak_mib: float, elapsed_s: float) -> None:
        """Count one job's waste, and how its reservation compares with its request and its peak."""
        self.jobs += 1
        self.used_gbh += peak_mib * elapsed_s * GBH
        self.requested_waste_gbh += waste_gbh(asked_mib, peak_mib, elapsed_s)
        self.waste_gbh += waste_gbh(granted_mib, peak_mib, elapsed_s)
        self.freed_gbh += (asked_mib - granted_mib) * elapsed_s * GBH
        if granted_mib < asked_mib:
            self.lowered += 1
        elif granted_mib > asked_mib:
            self.raised += 1
        if granted_mib < peak_mib:
            self.undersized += 1
        if asked_mib < peak_mib:
            self.requested_undersized += 1
        elif granted_mib < peak_mib:
            self.newly_undersized += 1

    def add(self, other: Score) -> None:
        """Count all the jobs of another score."""
        for name, value in vars(other).items():
            vars(self)[name] += value

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: round(value, 6) for name, value in vars(self).items()},
            "extra_time_pct": round(100 * self.extra_time, 4),
            "above_pct": round(100 * self.above_gbh / self.reserved_gbh, 4) if self.reserved_gbh else None,
            "undersized_pct": round(100 * self.undersized / max(self.jobs, 1), 4),
            "requested_undersized_pct": round(100 * self.requested_undersized / max(self.jobs, 1), 4),
            "in_band_pct": round(100 * self.in_band / self.predictions, 4) if self.predictions else None,
        }


@dataclass
class Share:
    """Some jobs, and their node-hours as asked and under the policy."""

    jobs: int = 0
    requested_node_hours: float = 0.0
    node_hours: float = 0.0

    @property
    def saved_node_hours(self) -> float:
        return round(self.requested_node_hours - self.node_hours, 9)  # rounding drops the error of a long sum

    def add(self, requested_node_hours: float, node_hours: float, jobs: int = 1) -> None:
        self.jobs += jobs
        self.requested_node_hours += requested_node_hours
        self.node_hours += node_hours


def _shares() -> dict[Any, Share]:
    return collections.defaultdict(Share)


@dataclass
class Shares:
    """The node-hours of all jobs that ran, grouped in several ways. A job with no score counts as unchanged."""

    all: Share = field(default_factory=Share)
    run_hours: float = 0.0  # as asked
    requested_gbh: float = 0.0
    bound_node_hours: float = 0.0  # if each job had been known
    lowered: Share = field(default_factory=Share)
    kept: dict[str, Share] = field(default_factory=_shares)  # by the reason
    left_out: dict[str, Share] = field(default_factory=_shares)  # by the cause
    projects: dict[str, Share] = field(default_factory=_shares)
    users: dict[str, Share] = field(default_factory=_shares)
    hours: dict[int, Share] = field(default_factory=_shares)  # by the hour since 1970 in which they ended

    def count(self, group: Share, row: Row, requested_node_hours: float, node_hours: float) -> None:
        """Count a job in all, and in its `group`: `lowered`, or an entry of `kept` or `left_out`."""
        self.run_hours += row.elapsed_s / 3600
        self.all.add(requested_node_hours, node_hours)
        group.add(requested_node_hours, node_hours)

    def count_for_page(self, row: Row, requested_node_hours: float, node_hours: float) -> None:
        for share in (self.projects[row.project], self.users[row.names[0]], self.hours[int(row.ended // 3600)]):
            share.add(requested_node_hours, node_hours)


def largest_first(shares: dict[str, Share]) -> list[tuple[str, Share]]:
    return sorted(shares.items(), key=lambda entry: (-entry[1].requested_node_hours, entry[0]))


class Price(NamedTuple):
    """The price of one node-hour, and where it comes from."""

    amount: float
    currency: str
    source: str  # "--price", "site.yaml" or "assumed"

    def of(self, node_hours: float) -> str:
        return money(self.amount * node_hours, self.currency)


def price_of(node: Node, site: Site, given: Optional[tuple[float, str]]) -> Price:
    """Return the given price, or else one scaled by CPUs from the nearest server type, or else an assumed one."""
    if given:
        return Price(given[0], given[1] or site.currency, "--price")
    priced = [(kind.slots or node.cpus, kind.price_per_hour) for kind in site.server_types if kind.price_per_hour]
    if priced:
        cpus, amount = min(priced, key=lambda each: (abs(each[0] - node.cpus), each[1]))
        return Price(amount * node.cpus / cpus, site.currency, "site.yaml")
    return Price(ASSUMED_USD_PER_CPU_HOUR * node.cpus, "USD", "assumed")
