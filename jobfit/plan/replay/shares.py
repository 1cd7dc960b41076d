"""Where a replay's node-hours lie: in which projects and hours, and with the jobs that were kept or left out."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any, Optional

from jobfit.plan.replay.deciding import Row


@dataclass
class Share:
    """Some jobs, and their node-hours as asked and under the policy."""

    jobs: int = 0
    requested_node_hours: float = 0.0
    node_hours: float = 0.0

    @property
    def saved_node_hours(self) -> float:
        return round(self.requested_node_hours - self.node_hours, 9)  # less the error of a long sum

    def add(self, requested_node_hours: float, node_hours: float, jobs: int = 1) -> None:
        self.jobs += jobs
        self.requested_node_hours += requested_node_hours
        self.node_hours += node_hours


def _shares() -> dict[Any, Share]:
    return collections.defaultdict(Share)


@dataclass
class Shares:
    """Of every job that ran. One that is left out of the scores counts as unchanged."""

    all: Share = field(default_factory=Share)
    run_hours: float = 0.0  # as asked
    requested_gbh: float = 0.0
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
