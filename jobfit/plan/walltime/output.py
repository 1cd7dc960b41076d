"""Writes a walltime plan as JSON and as text, and draws it below the distribution of run times."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from jobcache.learning.walltime import memory_time
from jobcache.learning.walltime.memory_time import Envelope
from jobcache.learning.walltime.sequences import Costs, Discrete, Law, Step, requests_s
from jobcore.units import format_mib, format_seconds
from jobfit.output import views
from jobfit.output.files import write_plot
from jobfit.output.views import Json
from jobfit.plan.walltime.strategies import MEMORY_PER_ATTEMPT, STRATEGIES, Problem, Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RARE = 1e-3  # an attempt that a smaller share of the runs needs is not shown
_MOST_SHOWN = 20
_UNITS = (("hours", 3600, 4 * 3600), ("minutes", 60, 600))  # each with its seconds, and the span above which it is used
_ROWS = 30


def as_json(problem: Problem, strategy: str, solution: Solution, runs: int, envelope: Optional[Envelope]) -> Json:
    """Return the plan, its cost and the baselines' costs. With an `envelope`, add each attempt's memory."""
    law, steps = problem.law, solution.steps
    others = ("last-five-max", "last-five-mean") if any(problem.recent_s) else ()
    return {
        "requests_s": requests_s(steps, problem.costs),
        "checkpoints": [step.checkpoint for step in steps],
        "expected_cost": problem.cost(steps),
        "cost": "memory" if problem.envelope else "time",
        **_memory(problem, strategy, envelope, steps),
        "milestones_s": [step.milestone_s for step in steps],
        "chances": [1.0, *law.survival([step.milestone_s for step in steps[:-1]])],
        "maximum_s": law.high_s,
        "cost_at_maximum": problem.cost([Step(law.high_s)]),
        "baselines": {name: problem.cost(STRATEGIES[name](problem).steps) for name in others},
        "strategy": strategy,
        "samples": runs,
        "distribution": None if isinstance(law, Discrete) else str(law),
        "periods": solution.periods,
        "coarsened": {"points": solution.points, "rounding_s": solution.rounding_s} if solution.points else None,
    }


def _memory(problem: Problem, strategy: str, envelope: Optional[Envelope], steps: Sequence[Step]) -> Json:
    """Return the memory that each attempt reserves, and the expected GiB-hours."""
    if envelope is None:
        return dict.fromkeys(("memory_mib", "peak_mib", "expected_gib_hours"))
    has_its_own = problem.envelope or strategy == MEMORY_PER_ATTEMPT
    sizes = memory_time.memory_mib(steps, envelope) if has_its_own else [envelope.peak_mib] * len(steps)
    return {
        "memory_mib": [max(math.ceil(mib), 1) for mib in sizes],
        "peak_mib": math.ceil(envelope.peak_mib),
        "expected_gib_hours": memory_time.reserved_mib_s(steps, sizes, problem.law, problem.costs) / 1024 / 3600,
    }


def saving(result: Json) -> str:
    """Return the plan's cost in words, against asking for the longest run time at once."""
    share = 1 - result["expected_cost"] / result["cost_at_maximum"]
    most = format_seconds(result["maximum_s"])
    if result["cost"] == "memory":
        most += " in one attempt"
    if abs(share) < 0.0005:
        return f"the same as asking for {most}"
    return f"{abs(share):.1%} {'less' if share >= 0 else 'more'} than asking for {most}"


def _rest(result: Json, shown: int) -> str:
    """Return the sentence that stands for the attempts after the first `shown`."""
    chance, more = result["chances"][shown], views.counted(len(result["chances"]) - shown, "more attempt")
    share = f"{chance:.1%} of the runs need" if chance >= RARE else f"One run in {1 / max(chance, 1e-12):,.0f} needs"
    return f"{share} longer: up to {format_seconds(result['milestones_s'][-1])}, in {more} that --json lists."


def as_text(result: Json) -> str:
    columns = zip(result["requests_s"], result["checkpoints"], result["milestones_s"], result["chances"])
    rows = [
        [str(n), format_seconds(request_s), "yes" if checkpoint else "no", format_seconds(milestone_s), f"{chance:.1%}"]
        for n, (request_s, checkpoint, milestone_s, chance) in enumerate(columns, 1)
    ]
    titles, reserved = ["attempt", "request", "checkpoint", "work done by then", "runs that need it"], []
    if result["memory_mib"]:
        for row, cell in zip([titles, *rows], ["memory", *map(format_mib, result["memory_mib"])]):
            row.insert(2, cell)
        reserved = [f"A run reserves {result['expected_gib_hours']:,.2f} GiB-hours on average."]
    unit = f" seconds at the peak's {format_mib(result['peak_mib'])}" if result["cost"] == "memory" else ""
    shown = min(sum(chance >= RARE for chance in result["chances"]), _ROWS)
    runs = views.counted(result["samples"], "run")
    lines = [
        f"Strategy {result['strategy']}, for {result['distribution'] or runs}.\n",
        views.table(rows[:shown], titles),
        *([_rest(result, shown)] if shown < len(rows) else []),
        f"\nExpected cost: {result['expected_cost']:,.2f}{unit}, which is {saving(result)}.",
    ]
    return "\n".join([*lines, *(f"With {name}: {cost:,.2f}." for name, cost in result["baselines"].items()), *reserved])


def plot(
    steps: Sequence[Step],
    law: Law,
    costs: Costs,
    title: str,
    path: Path,
    envelope: Optional[Envelope] = None,
    sizes_mib: Optional[Sequence[int]] = None,
) -> None:
    """Draw the plan. `envelope` adds the job's memory over time, and `sizes_mib` what each attempt reserves."""
    from matplotlib.figure import Figure

    reached = [1.0, *law.survival([step.milestone_s for step in steps])]
    shown = [step for step, chance in zip(steps[:_MOST_SHOWN], reached) if chance >= RARE]
    end_s = 1.04 * shown[-1].milestone_s
    unit, unit_s = next(((name, size) for name, size, over_s in _UNITS if end_s > over_s), ("seconds", 1))
    figure = Figure(figsize=(9, 4 + 0.25 * len(shown)), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1 + 0.25 * len(shown)))
    times = [end_s * n / 1000 for n in range(1001)]
    above.plot([time / unit_s for time in times], law.survival(times))
    above.set(title=title, ylabel="share of runs that are longer", ylim=(0, 1.03))
    if envelope:
        _plot_memory(above.twinx(), envelope, unit_s)
    saved_s = 0.0
    for row, (step, request_s) in enumerate(zip(shown, requests_s(shown, costs)), 1):
        restart_s = costs.restart_s(saved_s) if saved_s else 0
        below.barh(row, request_s / unit_s, left=(saved_s - restart_s) / unit_s, color="tab:orange")
        below.barh(row, (step.milestone_s - saved_s) / unit_s, left=saved_s / unit_s, color="tab:blue")
        above.axvline(step.milestone_s / unit_s, color="grey", linestyle="-" if step.checkpoint else ":")
        saved_s = step.milestone_s if step.checkpoint else saved_s
    extra = ""
    if any(step.checkpoint for step in shown):
        extra = "; a solid line is a checkpoint, and orange is writing or reading one"
    below.set(xlabel=f"{unit} of work{extra}", ylabel="attempt", yticks=range(1, len(shown) + 1))
    if sizes_mib:
        below.set_yticklabels([f"{row}: {format_mib(mib)}" for row, mib in enumerate(sizes_mib[: len(shown)], 1)])
    below.set_xlim(
        0, max(end_s / unit_s, *(bar.get_x() + bar.get_width() for bars in below.containers for bar in bars))
    )
    below.invert_yaxis()
    write_plot(path, figure)


def _plot_memory(axes: Axes, envelope: Envelope, unit_s: int) -> None:
    edges = [time / unit_s for time in (0, *envelope.times)]
    axes.stairs([mib / 1024 for mib in envelope.mib], edges, fill=True, color="tab:green", alpha=0.2)
    axes.set(ylabel="most memory that a run held, GiB (shaded)", ylim=(0, 1.03 * envelope.peak_mib / 1024))
