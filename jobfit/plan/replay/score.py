"""Node-hours, waste and undersizing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jobcore.cost import Holding, Node
from jobcore.units import MIB

GBH = MIB / 1e9 / 3600  # in a MiB-second


class Piece(NamedTuple):
    """A part of a run in which neither its reservation nor its use changed."""

    seconds: float
    reserved_mib: float
    used_mib: float


def waste_gbh(reservation_mib: float, peak_mib: float, elapsed_s: float) -> float:
    """A job whose reservation is below its peak is charged all of it, and tried again at double."""
    lost_mib = 0.0
    while reservation_mib < peak_mib:
        lost_mib, reservation_mib = lost_mib + reservation_mib, 2 * reservation_mib
    return (lost_mib + reservation_mib - peak_mib) * elapsed_s * GBH


def is_in_band(predict_mib: float, peak_mib: float) -> bool:
    """Inequality 2.4 of Lin's thesis, which is in gigabytes."""
    predicted, real = predict_mib / 1024, peak_mib / 1024
    return real <= predicted < max(real + 2 + 0.5 * real / math.log(max(real, 3)), 4)


@dataclass
class Score:
    """Of jobs that ended well and have a peak."""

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

    def count_nodes(self, node: Node, asked: Holding, granted: Holding) -> None:
        """Count one job's node-hours and run time."""
        self.requested_node_hours += node.hours(asked)
        self.node_hours += node.hours(granted)
        self.requested_hours += asked.seconds / 3600
        self.hours += granted.seconds / 3600
        self.fewer_cpus += granted.cpus < asked.cpus

    def count_held(self, asked: Holding, pieces: Iterable[Piece]) -> None:
        """Count one job's memory over time."""
        self.requested_gbh += asked.mib * asked.seconds * GBH
        for seconds, reserved_mib, used_mib in pieces:
            self.reserved_gbh += reserved_mib * seconds * GBH
            self.above_gbh += max(used_mib - reserved_mib, 0) * seconds * GBH

    def count_following(
        self, node: Node, asked: Holding, granted: Holding, pieces: Sequence[Piece], changes: int
    ) -> None:
        """Correct a job's node-hours and freed memory, which were counted as if it had kept what it started with."""
        self.followed += 1
        self.changes += changes
        self.node_hours -= node.hours(granted)
        for seconds, reserved_mib, used_mib in pieces:
            self.node_hours += node.hours(Holding(granted.cpus, max(reserved_mib, min(used_mib, asked.mib)), seconds))
            self.freed_gbh += (pieces[0].reserved_mib - reserved_mib) * seconds * GBH

    @property
    def saved_node_hours(self) -> float:
        return round(self.requested_node_hours - self.node_hours, 9)  # less the error of a long sum

    @property
    def extra_time(self) -> float:
        """The share by which fewer CPUs lengthen the jobs' run time, all told."""
        return self.hours / self.requested_hours - 1 if self.requested_hours else 0.0

    def count(self, asked_mib: float, granted_mib: float, peak_mib: float, elapsed_s: float) -> None:
        """Count one job."""
        self.jobs += 1
        self.used_gbh += peak_mib * elapsed_s * GBH
        self.requested_waste_gbh += waste_gbh(asked_mib, peak_mib, elapsed_s)
        self.waste_gbh += waste_gbh(granted_mib, peak_mib, elapsed_s)
        self.freed_gbh += (asked_mib - granted_mib) * elapsed_s * GBH
        self.lowered += granted_mib < asked_mib
        self.raised += granted_mib > asked_mib
        self.undersized += granted_mib < peak_mib
        self.requested_undersized += asked_mib < peak_mib
        self.newly_undersized += granted_mib < peak_mib <= asked_mib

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
