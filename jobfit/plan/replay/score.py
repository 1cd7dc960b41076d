"""Adds up the node-hours, waste and undersizing of replayed jobs, and puts a price on node-hours."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from jobcore.cost import Holding, Node
from jobcore.site.model import Site
from jobcore.units import MIB
from jobfit.output.views import money
from jobfit.plan.replay.deciding import Row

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


def if_known(asked: Holding, peak_mib: float, mean_cpus: Optional[float]) -> Holding:
    """Return what a job would hold if its use were known: its mean CPUs, and a tenth more than its peak."""
    cpus = asked.cpus if mean_cpus is None else max(math.ceil(mean_cpus), 1)
    return Holding(min(cpus, asked.cpus), min(_KNOWN_MARGIN * peak_mib, asked.mib), asked.seconds, asked.gpus)


def is_in_band(predict_mib: float, peak_mib: float) -> bool:
    """Return whether a prediction meets inequality 2.4 of Lin's thesis, which is in gigabytes."""
    predicted, real = predict_mib / 1024, peak_mib / 1024
    return real <= predicted < max(real + 2 + 0.5 * real / math.log(max(real, 3)), 4)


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
        self, node: Node, asked: Holding, granted: Holding, peak_mib: float, pieces: Sequence[Piece], changes: int
    ) -> None:
        """Count one job's node-hours, run time and memory over time.

        A job with no `pieces` is at its peak throughout. `changes` is how often its reservation changed while it ran.
        """

        def node_hours(piece: Piece) -> float:
            held_mib = max(piece.reserved_mib, min(piece.used_mib, asked.mib))
            return node.hours(Holding(granted.cpus, held_mib, piece.seconds, granted.gpus))

        whole = Piece(granted.seconds, granted.mib, peak_mib)
        self.requested_node_hours += node.hours(asked)
        self.requested_hours += asked.seconds / 3600
        self.requested_gbh += asked.mib * asked.seconds * GBH
        self.hours += granted.seconds / 3600
        if granted.cpus < asked.cpus:
            self.fewer_cpus += 1
        # Every figure for memory is over the job's own run time, so that none depends on its CPUs.
        gbh = GBH * asked.seconds / granted.seconds if granted.seconds else 0.0
        for seconds, reserved_mib, used_mib in pieces or [whole]:
            self.reserved_gbh += reserved_mib * seconds * gbh
            self.above_gbh += max(used_mib - reserved_mib, 0) * seconds * gbh
        if not changes:
            self.node_hours += node_hours(whole)
            return
        self.followed += 1
        self.changes += changes
        for piece in pieces:
            self.node_hours += node_hours(piece)
            self.freed_gbh += (granted.mib - piece.reserved_mib) * piece.seconds * gbh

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

    def count(self, row: Row, why_kept: Optional[str], requested_node_hours: float, node_hours: float) -> None:
        self._add(self.kept[why_kept] if why_kept else self.lowered, row, requested_node_hours, node_hours)

    def leave_out(self, row: Row, cause: str, node_hours: float) -> None:
        self._add(self.left_out[cause], row, node_hours, node_hours)

    def _add(self, group: Share, row: Row, requested_node_hours: float, node_hours: float) -> None:
        self.run_hours += row.elapsed_s / 3600
        hour = self.hours[int(row.ended // 3600)]
        for share in (self.all, group, self.projects[row.project], self.users[row.user], hour):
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
