"""Draws a walltime plan below the distribution of run times that it was made for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Optional

from jobcache.learning.walltime.memory_time import Envelope
from jobcache.learning.walltime.sequences import Costs, Law, Step, requests_s
from jobcore.units import format_mib
from jobfit.output.files import write_plot

RARE = 1e-3  # an attempt that a smaller share of the runs needs is not shown
_MOST_SHOWN = 20


def plot(
    steps: Sequence[Step],
    law: Law,
    costs: Costs,
    title: str,
    path: Path,
    envelope: Optional[Envelope] = None,
    sizes_mib: Optional[Sequence[int]] = None,
) -> None:
    """With an `envelope`, it also shows the job's memory over time, and with `sizes_mib` what each attempt reserves."""
    from matplotlib.figure import Figure

    reached = [1.0, *law.survival([step.milestone_s for step in steps])]
    shown = [step for step, chance in zip(steps[:_MOST_SHOWN], reached) if chance >= RARE]
    end_s = 1.04 * shown[-1].milestone_s
    unit, unit_s = ("hours", 3600) if end_s > 4 * 3600 else ("minutes", 60) if end_s > 600 else ("seconds", 1)
    figure = Figure(figsize=(9, 4 + 0.25 * len(shown)), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1 + 0.25 * len(shown)))
    times = [end_s * n / 1000 for n in range(1001)]
    above.plot([time / unit_s for time in times], law.survival(times))
    above.set(title=title, ylabel="share of runs that are longer", ylim=(0, 1.03))
    if envelope:
        memory, edges = above.twinx(), [time / unit_s for time in (0, *envelope.times)]
        memory.stairs([mib / 1024 for mib in envelope.mib], edges, fill=True, color="tab:green", alpha=0.2)
        memory.set(ylabel="most memory that a run held, GiB (shaded)", ylim=(0, 1.03 * envelope.peak_mib / 1024))
    saved_s = 0.0
    for row, (step, request_s) in enumerate(zip(shown, requests_s(shown, costs)), 1):
        restart_s = costs.restart_s(saved_s) if saved_s else 0
        below.barh(row, request_s / unit_s, left=(saved_s - restart_s) / unit_s, color="tab:orange")
        below.barh(row, (step.milestone_s - saved_s) / unit_s, left=saved_s / unit_s, color="tab:blue")
        above.axvline(step.milestone_s / unit_s, color="grey", linestyle="-" if step.checkpoint else ":")
        saved_s = step.milestone_s if step.checkpoint else saved_s
    extra = "; a solid line is a checkpoint, and orange is writing or reading one" * any(
        step.checkpoint for step in shown
    )
    below.set(xlabel=f"{unit} of work{extra}", ylabel="attempt", yticks=range(1, len(shown) + 1))
    if sizes_mib:
        below.set_yticklabels([f"{row}: {format_mib(mib)}" for row, mib in enumerate(sizes_mib[: len(shown)], 1)])
    below.set_xlim(
        0, max(end_s / unit_s, *(bar.get_x() + bar.get_width() for bars in below.containers for bar in bars))
    )
    below.invert_yaxis()
    write_plot(path, figure)
