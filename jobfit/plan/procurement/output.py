"""Writes a ranking of packages as text and CSV, and draws it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from jobcore.units import format_seconds
from jobfit.output import views
from jobfit.output.files import write_plot
from jobfit.output.views import Json, money
from jobfit.plan.procurement import ranking
from jobfit.plan.procurement.packages import totals
from jobfit.plan.procurement.ranking import Trials
from jobfit.plan.simulation.engine import Ints
from jobfit.plan.simulation.output import duration

_MOST_BARS = 50
_TICKS_S = [0, *(n * unit for unit in (1, 60) for n in (1, 2, 5, 10, 30))]
_TICKS_S += [*(n * 3600 for n in (1, 2, 4, 8, 12)), *(n * 86400 for n in (1, 2, 4, 7, 14, 30, 90, 365))]


def _servers(entry: Json) -> str:
    return " + ".join(f"{count} {name}" for name, count in entry["servers"].items())


def lines(result: Json, shown: int) -> Iterator[str]:
    rules = "".join(f", {c['name']} {'>=' if c['at_least'] else '<='} {c['amount']}" for c in result["constraints"])
    currency, jobs = result["currency"] or "", views.counted(result["jobs"], "job")
    yield f"Packages for {money(result['budget'], currency)}{rules}: {result['packages']:,}."
    yield f"Simulated with {jobs}: {result['simulated']:,}, among them every one below."
    yield ""
    rows = [
        (
            f"{entry['rank']}=" if entry["tied"] and result["tied"] > 1 else str(entry["rank"]),
            _servers(entry),
            money(entry["price"], currency),
            *(entry["cpus"], f"{entry['memory_gib']:,.6g}", entry["gpus"], duration(entry["mean_wait_s"])),
            *(duration(entry["shaken_spread_s"]), entry["unplaceable"]),
        )
        for entry in result["ranking"][:shown]
    ]
    yield views.table(rows, ("rank", "servers", "price", "CPUs", "GiB", "GPUs", "mean wait", "spread", "fit nowhere"))
    yield ""
    if result["tied"] > 1:
        yield "= marks those that the trace cannot tell from the first."
    if quickest := result["shortest_wait"]:
        yield (
            f"Rank {quickest['rank']:,} waits only {duration(quickest['mean_wait_s'])}, but leaves out "
            f"{views.counted(quickest['unplaceable'], 'job')}. --unplaceable-wait 30d weighs such jobs against waits."
        )
    if now := result["existing"]:
        wait = duration(now["mean_wait_s"])
        yield f"With nothing bought, the mean wait is {wait}, with {views.counted(now['unplaceable'], 'job')} left out."
    if plain := result["best_without_swap"]:
        wait = duration(plain["mean_wait_s"])
        yield f"The best simulated with no swap is rank {plain['rank']}: {_servers(plain)}, at {wait}."
    split = ", ".join(f"{share:.0%} on {kind}" for kind, share in result["budget_split"].items())
    yield f"The best {len(result['ranking'])} spend {split}."
    related = [
        f"{name} {r:+.2f}" for name, r in result["correlations"]["mean_wait_s"].items() if r and name != "mean_wait_s"
    ]
    if related:
        yield f"Correlation with the mean wait, over {result['sampled']:,} packages at random: {', '.join(related)}."
    if (model := result["surrogate"]) and result["simulated"] < result["packages"]:
        error, spread = duration(model["rmse_s"]), duration(model["spread_s"])
        yield ""
        yield f"The model's RMSE is {error} on {model['held_out']:,} held-out packages, which spread by {spread}."
        scores = [(row["k"], *(f"{row[key]:.2f}" for key in ("precision", "recall", "f1"))) for row in model["at_k"]]
        yield views.table(scores, ("k", "precision", "recall", "F1"))


def warn_of_ties(tied: int, top: int) -> None:
    if tied > 1:
        views.warn(
            f"this trace cannot tell {tied} of the best {top} apart: shaking it a little moves their waits "
            "by more than they differ. Choose among those on other grounds, or use a longer trace"
        )


def csv_rows(trials: Trials, order: Ints, leaders: Sequence[Json]) -> Iterator[Sequence[object]]:
    packages, sums = trials.packages, totals(trials.packages.quotes)
    yield ("rank", "price", "mean_wait_s", "unplaceable", "tied", *sums, *(quote.name for quote in packages.quotes))
    columns = [ranking.prices(packages), *map(packages.total, sums.values())]
    for at, package in enumerate(order.tolist()):
        price, *amounts = (f"{column[package]:.12g}" for column in columns)
        tied, counts = int(leaders[at]["tied"]) if at < len(leaders) else "", dict(packages.contents(package))
        result = (at + 1, price, float(trials.mean_wait_s[package]), trials.unplaceable[package], tied, *amounts)
        yield (*result, *(counts.get(quote, 0) for quote in range(len(packages.quotes))))


def plot(trials: Trials, order: Ints, leaders: Sequence[Json], path: Path) -> None:
    """Draw the simulated packages by price and wait, and what the leaders spend their money on."""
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
