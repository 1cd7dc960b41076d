"""Shows what a job uses now, and a chart of its memory, CPUs and GPUs over its run."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Optional, Union

from jobcache.shared_fs.live import Curves, Job
from jobcore.masking import Block, lines
from jobcore.records import Curve, Run
from jobcore.units import format_mib, format_seconds
from jobfit.output import views

_WIDTH = 48
_BARS = "_▁▂▃▄▅▆▇█"  # the first is for nothing at all
_UNKNOWN = "?"


def now_text(job: Job) -> Block:
    """Describe a running job by its node's latest report."""

    def idle(seconds: Optional[float]) -> str:
        return f", idle for {format_seconds(round(seconds))}" if seconds and seconds >= 1 else ""

    silent = ", which is silent" if job.is_silent else ""
    rows = [
        ("reported", f"{format_seconds(round(job.heard_s))} ago, by {job.hosts}{silent}"),
        ("state", f"{job.state}, after a run time of {format_seconds(round(job.elapsed_s))}"),
        ("CPUs now", "unknown" if job.used_cpus is None else f"{job.used_cpus:.1f} busy{idle(job.cpu_idle_s)}"),
        ("memory now", f"{views.size(job.used_mib)}, and at most {views.size(job.demand_mib)} so far"),
    ]
    if job.gpus:
        rows.append(("GPUs now", views.gpu_text(job.gpus, job.gpu_util_pct, job.gpu_mem_mib) + idle(job.gpu_idle_s)))
    if job.held_s >= 1:
        rows.append(("held", f"{format_seconds(round(job.held_s))}, with {format_seconds(job.credited_s)} credited"))
    return views.table(rows)


def chart(use: Union[Run, Curves], elapsed_s: float) -> Optional[Block]:
    """Return a line of bars for each thing that was measured over time, or None if nothing was."""
    kinds: list[tuple[str, Curve, float, Callable[[float], str]]] = [
        ("memory", use.timeline, 1, format_mib),
        ("CPUs", use.cpu_timeline, 1, lambda cpus: f"{cpus:.1f}"),
        ("GPUs", use.gpu_timeline, 100, lambda percent: f"{percent:.0f}%"),
    ]
    rows = []
    for name, curve, least_top, describe in kinds:
        levels = [level for _, level in curve if level is not None]
        if levels and elapsed_s > 0:
            top = max(least_top, *levels)
            bars = "".join(_bar(level, top) for level in _columns(curve, elapsed_s))
            rows.append(f"{name:<8}{bars}  at most {describe(max(levels))}")
    axis = f"{'':<8}0{format_seconds(round(elapsed_s, 0 if elapsed_s > 10 else 1)):>{_WIDTH - 1}}"
    return lines([*rows, axis]) if rows else None


def _columns(curve: Curve, elapsed_s: float) -> list[Optional[float]]:
    """Return the highest level within each of the chart's columns."""
    times, columns = [at_s for at_s, _ in curve], []
    for number in range(_WIDTH):
        first = max(bisect.bisect_right(times, elapsed_s * number / _WIDTH) - 1, 0)
        end = max(bisect.bisect_left(times, elapsed_s * (number + 1) / _WIDTH), first + 1)
        columns.append(max((level for _, level in curve[first:end] if level is not None), default=None))
    return columns


def _bar(level: Optional[float], top: float) -> str:
    if level is None or not 0 <= level <= top < math.inf:
        return _UNKNOWN
    return _BARS[math.ceil(level / top * (len(_BARS) - 1))]
