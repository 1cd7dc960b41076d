"""Waste and undersizing. A job whose reservation is below its peak is charged all of it, and tried again at double."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from jobcache.units import MIB

_GBH = MIB / 1e9 / 3600  # in a MiB-second


def waste_gbh(reservation_mib: float, peak_mib: float, elapsed_s: float) -> float:
    lost_mib = 0.0
    while reservation_mib < peak_mib:
        lost_mib, reservation_mib = lost_mib + reservation_mib, 2 * reservation_mib
    return (lost_mib + reservation_mib - peak_mib) * elapsed_s * _GBH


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

    def count(self, asked_mib: float, granted_mib: float, peak_mib: float, elapsed_s: float) -> None:
        """Count one job."""
        self.jobs += 1
        self.used_gbh += peak_mib * elapsed_s * _GBH
        self.requested_waste_gbh += waste_gbh(asked_mib, peak_mib, elapsed_s)
        self.waste_gbh += waste_gbh(granted_mib, peak_mib, elapsed_s)
        self.freed_gbh += (asked_mib - granted_mib) * elapsed_s * _GBH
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
            "undersized_pct": round(100 * self.undersized / max(self.jobs, 1), 4),
            "requested_undersized_pct": round(100 * self.requested_undersized / max(self.jobs, 1), 4),
            "in_band_pct": round(100 * self.in_band / self.predictions, 4) if self.predictions else None,
        }
