"""Draws the simulated packages by price and wait, and what the leaders spend their money on."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from jobcore.units import format_seconds
from jobfit.output.files import write_plot
from jobfit.output.views import Json
from jobfit.plan.procurement import ranking
from jobfit.plan.procurement.trials import Trials
from jobfit.plan.simulation.engine import Ints

_MOST_BARS = 50
_TICKS_S = [0, *(n * unit for unit in (1, 60) for n in (1, 2, 5, 10, 30))]
_TICKS_S += [*(n * 3600 for n in (1, 2, 4, 8, 12)), *(n * 86400 for n in (1, 2, 4, 7, 14, 30, 90, 365))]


def plot(trials: Trials, order: Ints, leaders: Sequence[Json], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

    figure = Figure(figsize=(12, 5.4), layout="constrained")
    cloud, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    prices, waits_s, rest = ranking.prices(trials.packages), trials.mean_wait_s, order[len(leaders) :]
    leaves_more = trials.unplaceable[rest] > trials.unplaceable[order[0]]
    for packages, label, colour, size in (
        (rest[leaves_more], "more jobs fit nowhere", "lightgrey", 6),
        (rest[~leaves_more], "simulated", "tab:blue", 6),
        (order[1 : len(leaders)], f"the best {len(leaders)}", "tab:orange", 16),
        (order[:1], "the best", "tab:red", 60),
    ):
        if len(packages):
            cloud.scatter(prices[packages], waits_s[packages], size, colour, label=label, linewidths=0, rasterized=True)
    cloud.set_yscale("symlog", linthresh=1)
    low_s, high_s = waits_s[order].min(), waits_s[order].max()
    ticks = [tick for tick in _TICKS_S if low_s <= tick <= high_s]
    ticks = ticks[:: len(ticks) // 12 + 1] if len(ticks) > 1 else [low_s, high_s]
    cloud.set_yticks(ticks, [format_seconds(tick) for tick in ticks])
    cloud.tick_params(axis="y", which="minor", left=False)
    price = ", ".join(filter(None, ["price", trials.packages.quotes[0].currency]))
    cloud.set(xlabel=price, ylabel="mean wait", title=f"{len(order):,} of {len(prices):,} packages")
    cloud.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), major_locator=MaxNLocator(6))
    cloud.grid(alpha=0.3)
    cloud.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=4, frameon=False)
    shown, below, stacks = leaders[:_MOST_BARS], [0.0] * len(leaders[:_MOST_BARS]), []
    for kind in shown[0]["spent"]:
        shares = [100 * entry["spent"][kind] / entry["price"] for entry in shown]
        stacks.append(bars.bar(range(1, len(shown) + 1), shares, 0.9, below))
        below = [low + share for low, share in zip(below, shares)]
    bars.set(xlabel="rank", ylabel="share of the price, %", title="Where the money goes")
    bars.xaxis.set_major_locator(MaxNLocator(integer=True))
    bars.legend(
        stacks, [kind[:30].replace("$", r"\$") for kind in shown[0]["spent"]], loc="upper left", bbox_to_anchor=(1, 1)
    )
    write_plot(path, figure, dpi=110)
