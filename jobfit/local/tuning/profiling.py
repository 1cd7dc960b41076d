"""Summarises, prints and plots a job's delays under each resident cap, over repeated runs."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from jobcore import codec, masking
from jobcore.errors import InputError
from jobcore.records import Run
from jobfit.output import views
from jobfit.output.files import write_plot

_MAX_SAVED_BYTES = 1 << 20
DELAYS = {"swapin": "swap-in", "blkio": "block I/O", "freepages": "reclaim", "thrashing": "thrashing", "cpu": "CPU"}


@dataclass(frozen=True)
class Mean:
    """A mean over runs, with its standard error."""

    mean: float
    error: Optional[float] = None  # the standard error; None for one run

    @classmethod
    def of(cls, values: Iterable[float]) -> Mean:
        numbers = list(values)
        error = round(statistics.stdev(numbers) / math.sqrt(len(numbers)), 6) if len(numbers) > 1 else None
        return cls(round(statistics.fmean(numbers), 6), error)


@dataclass(frozen=True)
class Delay:
    """One kind of delay, such as swap-in, under one limit."""

    name: str
    absolute_s: Mean
    relative: Mean  # to the elapsed time with no limit


@dataclass(frozen=True)
class Point:
    """The figures of the runs under one resident cap."""

    limit_mib: Optional[int]  # None for no limit
    runs: int
    elapsed_s: Mean
    slowdown: Mean
    memory_saved: float
    swaps: bool
    delays: tuple[Delay, ...]


@dataclass(frozen=True)
class Profile:
    """How a job on one host slows down as its resident cap is lowered."""

    server_type: str
    host: str
    demand_mib: float
    points: tuple[Point, ...]  # from no limit down
    hot_mib: Optional[float] = None

    @property
    def swapping_starts_mib(self) -> Optional[int]:
        """Return the highest limit under which the job waited for swap."""
        return next((point.limit_mib for point in self.points[1:] if point.swaps), None)


def summarise(runs: dict[Optional[int], list[Run]]) -> Profile:
    """Build a profile from the runs under each limit. The key None holds the runs that had no limit."""
    free = runs[None]
    base_s = statistics.fmean(run.usage.elapsed_s or 0 for run in free) or 1e-3
    demand_mib = max(run.usage.demand_mib or 0 for run in free)

    def point(limit_mib: Optional[int]) -> Point:
        usages = [run.usage for run in runs[limit_mib]]
        delays = {name: [vars(usage)[f"{name}_delay_s"] for usage in usages] for name in DELAYS}
        return Point(
            limit_mib=limit_mib,
            runs=len(usages),
            elapsed_s=Mean.of(usage.elapsed_s or 0 for usage in usages),
            slowdown=Mean.of((usage.elapsed_s or 0) / base_s - 1 for usage in usages),
            memory_saved=round(max(1 - limit_mib / demand_mib, 0), 4) if limit_mib and demand_mib else 0.0,
            swaps=any(usage.swapin_delay_s for usage in usages)
            or bool(limit_mib and limit_mib < demand_mib and any(usage.freepages_delay_s for usage in usages)),
            delays=tuple(
                Delay(name, Mean.of(values), Mean.of(value / base_s for value in values))
                for name, values in delays.items()
                if None not in values
            ),
        )

    limits = sorted((limit for limit in runs if limit and runs[limit]), reverse=True)
    hot_mib = max(filter(None, (run.usage.hot_mib for run in free)), default=None)
    return Profile(free[0].server_type, free[0].hosts[0], demand_mib, tuple(map(point, [None, *limits])), hot_mib)


def read_saved(path: Path) -> list[Profile]:
    """Read the profiles that `jobfit profile --json` printed."""
    with open(path, "rb") as file:
        data = file.read(_MAX_SAVED_BYTES)
    try:
        profiles = [codec.decode(Profile, entry) for entry in json.loads(data)["profiles"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        profiles = []
    if not profiles or not all(profile.points for profile in profiles):
        raise InputError(f"{path}: not a profile; save one with `jobfit profile --json -- COMMAND >FILE`")
    return profiles


def as_text(profiles: Sequence[Profile]) -> str:
    """Return the tables of each profile and, for several, their slowdowns side by side."""
    parts = list(map(_one_as_text, profiles))
    if len(profiles) > 1:
        parts.append(_side_by_side(profiles))
    return "\n\n".join(parts)


def _cell(value: Mean, scale: float = 1, digits: int = 2) -> str:
    error = "" if value.error is None else f" ± {value.error * scale:.{digits}f}"
    return f"{value.mean * scale:.{digits}f}{error}"


def _one_as_text(profile: Profile) -> str:
    def start(point: Point) -> str:
        return views.size(point.limit_mib, "none")

    starts, points = profile.swapping_starts_mib, profile.points
    names = [DELAYS.get(delay.name, delay.name) for delay in points[0].delays]
    savings = [
        (start(p), p.runs, f"{p.memory_saved:.0%}", _cell(p.elapsed_s), _cell(p.slowdown, 100, 1)) for p in points
    ]
    absolute = [(start(p), *(_cell(delay.absolute_s) for delay in p.delays)) for p in points]
    relative = [(start(p), *(_cell(delay.relative, 100, 1) for delay in p.delays)) for p in points]
    return "\n\n".join(
        [
            masking.one_line(f"Server type {profile.server_type} ({profile.host}): ")
            + f"demand {views.size(profile.demand_mib)}, hot set {views.size(profile.hot_mib)}. "
            + (f"Swapping starts at {views.size(starts)}." if starts else "It swapped under none of these limits."),
            views.table(savings, ("limit", "runs", "memory saved", "elapsed s", "slowdown %")),
            "Delays in seconds\n" + views.table(absolute, ("limit", *names)),
            "Delays in % of the elapsed time with no limit\n" + views.table(relative, ("limit", *names)),
        ]
    )


def _side_by_side(profiles: Sequence[Profile]) -> str:
    cells = [{point.limit_mib: point for point in profile.points} for profile in profiles]
    limits = sorted({limit for points in cells for limit in points}, key=lambda limit: -(limit or math.inf))
    rows = [
        [
            views.size(limit, "none"),
            *(_cell(points[limit].slowdown, 100, 1) if limit in points else "-" for points in cells),
        ]
        for limit in limits
    ]
    headers = [f"{profile.server_type} ({profile.host})" for profile in profiles]
    return "Slowdown in %\n" + views.table(rows, ("limit", *headers))


def plot(profiles: Sequence[Profile], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 5.5 * len(profiles), 4.5), layout="constrained")
    for axes, profile in zip(figure.subplots(1, len(profiles), sharey=True, squeeze=False)[0], profiles):
        points = sorted(profile.points, key=lambda point: point.limit_mib or math.inf)
        top_mib = max(profile.demand_mib, *(point.limit_mib or 0 for point in points))
        curves = {"elapsed": [(point, point.elapsed_s) for point in points]}
        for name, label in DELAYS.items():
            curves[f"{label} delay"] = [
                (p, delay.absolute_s) for p in points for delay in p.delays if delay.name == name
            ]
        for label, curve in curves.items():
            limits = [point.limit_mib or 1.05 * top_mib for point, _ in curve]
            means, errors = [value.mean for _, value in curve], [value.error or 0 for _, value in curve]
            axes.errorbar(limits, means, errors, label=label, marker="o", markersize=4, capsize=3)
        for mib, label, style in ((profile.demand_mib, "demand", "--"), (profile.hot_mib, "hot set", ":")):
            if mib:
                axes.axvline(mib, color="grey", linestyle=style, label=label)
        axes.set_title(f"{profile.server_type} ({profile.host})".replace("$", r"\$"))
        axes.set_xlabel("resident cap in MiB; the last point has none")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("seconds, with standard errors")
    figure.axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    write_plot(path, figure, dpi=120)
