"""`jobfit procure`: ranks the packages of servers that a budget buys, by simulating a trace on them."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Optional

import numpy as np

from jobcore.errors import InputError
from jobcore.units import format_seconds
from jobfit.context import Context
from jobfit.logs.tables.values import CellFormat
from jobfit.output import files, spreadsheet, views
from jobfit.output.money import money
from jobfit.output.views import Json
from jobfit.plan.procurement import ranking
from jobfit.plan.procurement.packages import GPU_NODES, Constraint, Packages, list_packages, totals
from jobfit.plan.procurement.plotting import plot
from jobfit.plan.procurement.trials import Trials
from jobfit.plan.simulation import figures, options, sheets
from jobfit.plan.simulation.engine import Ints
from jobfit.plan.simulation.model import Server, Simulator

_MAX_TOP, _SHOWN, _LARGEST_BUDGET = 1000, 10, 1e15


def execute(context: Context, arguments: Namespace) -> int:
    _check(arguments)
    budget, quotes = _budget(arguments.budget), sheets.read_quotes(arguments.quotes, arguments.logged_speed)
    currency = _currency(arguments.budget, quotes)
    existing = sheets.read_nodes(arguments.nodes, context.site, arguments.logged_speed) if arguments.nodes else []
    servers, constraints = [*quotes, *existing], _constraints(arguments)
    packages = list_packages(quotes, budget, constraints)  # so that a wrong budget is said before a long trace is read
    trace, what_if = options.prepare(context, arguments, [arguments.reservation], servers)
    if (
        trace.gpus.any()
        and any(quote.gpus for quote in quotes)
        and all(c.name.lower() != GPU_NODES for c in constraints)
    ):
        constraints.append(Constraint(GPU_NODES, 1))
        packages = list_packages(quotes, budget, constraints)
    sizings = what_if.sizings(arguments.reservation, servers)
    trials = Trials(Simulator(trace, servers, arguments.scheduler, sizings), packages, arguments.unplaceable_wait)
    if trials.unplaceable.min() == len(trace):
        raise InputError("no job fits any server that this budget buys; check the units of memory in both files")
    from jobfit.plan.procurement import search, surrogate

    simulations = min(arguments.simulations or search.usual_simulations(len(packages)), len(packages))
    if simulations < min(search.FEWEST, len(packages)):
        raise InputError(f"the model needs more to learn from; raise --simulations to {search.FEWEST} at least")
    if resumed := trials.keep_in(_workdir(context, arguments), restart=arguments.restart):
        views.warn(f"an earlier run simulated {views.counted(resumed, 'package')}; --restart does them again")
    top = min(arguments.top or 50, simulations)
    with views.progress(simulations + ranking.SHAKES * top, "simulation") as (advance, _):
        found = search.search(trials, simulations, arguments.seed, advance)
        order = ranking.in_order(trials, found.simulated)
        leaders = ranking.rank(trials, order[:top], sizings, arguments.seed, advance)
    features = {name: packages.total(each)[found.sample] for name, each in _correlated(quotes).items()}
    result: Json = {
        "packages": len(packages),
        "ranking": leaders,
        **{"listed": packages.listed, "simulated": len(order), "sampled": len(found.sample), "resumed": resumed},
        **{
            "jobs": len(trace),
            "budget": budget,
            "currency": currency or None,
            "scheduler": arguments.scheduler,
            "reservation": arguments.reservation,
        },
        "constraints": [constraint._asdict() for constraint in constraints],
        "existing": _as_it_is(trials.simulator, len(quotes)) if existing else None,
        "budget_split": ranking.budget_split(leaders),
        "best_without_swap": _best_without_swap(trials, order),
        "shortest_wait": _shortest_wait(trials, order),
        "tied": sum(entry["tied"] for entry in leaders),
        "surrogate": found.model,
        "correlations": surrogate.correlations({**features, "mean_wait_s": trials.mean_wait_s[found.sample]}),
        **{"measured": trace.measured, "assumed": trace.assumed},
    }
    if arguments.csv:
        spreadsheet.write(arguments.csv, _rows(trials, order, leaders))
    if arguments.plot:
        plot(trials, order, leaders, arguments.plot)
    if arguments.json:
        views.print_json(result)
    elif not files.is_stdout(arguments.csv):
        print(views.lines([*_lines(result, arguments.top or _SHOWN), "", *options.basis_lines(trace)]))
    if result["tied"] > 1:
        views.warn(
            f"this trace cannot tell {result['tied']} of the best {top} apart: shaking it a little moves their waits "
            "by more than they differ. Choose among those on other grounds, or use a longer trace"
        )
    return 0


def _check(arguments: Namespace) -> None:
    options.check_outputs(arguments)
    if (arguments.top or 0) > _MAX_TOP:
        raise InputError(f"--top goes up to {_MAX_TOP}; --csv lists every package that was simulated")


def _budget(text: str) -> float:
    scale = {"k": 1e3, "m": 1e6}.get(text[-1:].lower(), 1)
    try:
        budget = scale * sheets.money(CellFormat(), text.strip() if scale == 1 else text[:-1].strip(), whole=scale == 1)
    except ValueError as error:
        raise InputError(f"--budget: {error}; give an amount such as 1000000 or 250k") from None
    return min(budget, _LARGEST_BUDGET)


def _currency(budget: str, quotes: Sequence[Server]) -> str:
    named = sheets.currency_of(budget.strip().rstrip("kKmM"))
    if named and quotes[0].currency not in ("", named):
        raise InputError(f"the budget is in {named} and the quotes are in {quotes[0].currency}; convert the budget")
    return named or quotes[0].currency


def _constraints(arguments: Namespace) -> list[Constraint]:
    constraints = []
    for text, at_least in [*((t, True) for t in arguments.at_least), *((t, False) for t in arguments.at_most)]:
        if not (match := re.fullmatch(r"(.+)=\s*(\d{1,12})", text, re.A)):
            raise InputError(f'"{text}" is not a constraint; write it like gpu=1 or cpus=4000')
        constraints.append(Constraint(match[1].strip(), int(match[2]), at_least))
    return constraints


def _workdir(context: Context, arguments: Namespace) -> Path:
    if arguments.workdir or arguments.state:
        return Path(arguments.workdir or context.places.state / "procure")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jobfit", "procure")


def _correlated(quotes: Sequence[Server]) -> dict[str, list[float]]:
    swap: dict[str, list[float]] = {"swap_iops": [quote.swap_iops or 0 for quote in quotes]}
    return {name: each for name, each in {**totals(quotes), **swap}.items() if any(each)}


def _as_it_is(simulator: Simulator, first: int) -> Json:
    nodes = np.arange(first, len(simulator.servers))
    return figures.summarise(simulator, simulator.run(nodes), nodes)


def _best_without_swap(trials: Trials, order: Ints) -> Optional[Json]:
    """The best simulated package that has no swap. None if all of them have swap, or none has."""
    packages: Packages = trials.packages
    swapping = packages.total([quote.swap_iops != 0 for quote in packages.quotes])[order] > 0
    if swapping.all() or not swapping.any():
        return None
    return {"rank": int(swapping.argmin()) + 1, **ranking.describe(trials, int(order[swapping.argmin()]))}


def _shortest_wait(trials: Trials, order: Ints) -> Optional[Json]:
    """The package that would have won, if jobs that fit nowhere did not come first."""
    at = int(trials.mean_wait_s[order].argmin())
    if trials.tier[order[at]] == trials.tier[order[0]]:
        return None
    return {"rank": at + 1, **ranking.describe(trials, int(order[at]))}


def _time(seconds: Optional[float]) -> str:
    return "-" if seconds is None else format_seconds(round(seconds, 1 if seconds < 60 else None))


def _servers(entry: Json) -> str:
    return " + ".join(f"{count} {name}" for name, count in entry["servers"].items())


def _lines(result: Json, shown: int) -> Iterator[str]:
    rules = "".join(f", {c['name']} {'>=' if c['at_least'] else '<='} {c['amount']}" for c in result["constraints"])
    currency, jobs = result["currency"] or "", views.counted(result["jobs"], "job")
    yield f"Packages for {money(result['budget'], currency)}{rules}: {result['packages']:,}."
    yield f"Simulated with {jobs}: {result['simulated']:,}, among them every one below."
    yield ""
    rows = [
        (
            *(
                f"{entry['rank']}{'=' * (entry['tied'] and result['tied'] > 1)}",
                _servers(entry),
                money(entry["price"], currency),
            ),
            *(entry["cpus"], f"{entry['memory_gib']:,.6g}", entry["gpus"], _time(entry["mean_wait_s"])),
            *(_time(entry["shaken_spread_s"]), entry["unplaceable"]),
        )
        for entry in result["ranking"][:shown]
    ]
    yield views.table(rows, ("rank", "servers", "price", "CPUs", "GiB", "GPUs", "mean wait", "spread", "fit nowhere"))
    yield ""
    yield from ["= marks those that the trace cannot tell from the first."] if result["tied"] > 1 else []
    if quickest := result["shortest_wait"]:
        yield (
            f"Rank {quickest['rank']:,} waits only {_time(quickest['mean_wait_s'])}, but leaves out "
            f"{views.counted(quickest['unplaceable'], 'job')}. --unplaceable-wait 30d weighs such jobs against waits."
        )
    if now := result["existing"]:
        wait = _time(now["mean_wait_s"])
        yield f"With nothing bought, the mean wait is {wait}, with {views.counted(now['unplaceable'], 'job')} left out."
    if plain := result["best_without_swap"]:
        wait = _time(plain["mean_wait_s"])
        yield f"The best simulated with no swap is rank {plain['rank']}: {_servers(plain)}, at {wait}."
    split = ", ".join(f"{share:.0%} on {kind}" for kind, share in result["budget_split"].items())
    yield f"The best {len(result['ranking'])} spend {split}."
    related = [
        f"{name} {r:+.2f}" for name, r in result["correlations"]["mean_wait_s"].items() if r and name != "mean_wait_s"
    ]
    if related:
        yield f"Correlation with the mean wait, over {result['sampled']:,} packages at random: {', '.join(related)}."
    if (model := result["surrogate"]) and result["simulated"] < result["packages"]:
        error, spread = _time(model["rmse_s"]), _time(model["spread_s"])
        yield ""
        yield f"The model's RMSE is {error} on {model['held_out']:,} held-out packages, which spread by {spread}."
        scores = [(row["k"], *(f"{row[key]:.2f}" for key in ("precision", "recall", "f1"))) for row in model["at_k"]]
        yield views.table(scores, ("k", "precision", "recall", "F1"))


def _rows(trials: Trials, order: Ints, leaders: Sequence[Json]) -> Iterator[Sequence[object]]:
    packages, sums = trials.packages, totals(trials.packages.quotes)
    yield ("rank", "price", "mean_wait_s", "unplaceable", "tied", *sums, *(quote.name for quote in packages.quotes))
    columns = [ranking.prices(packages), *map(packages.total, sums.values())]
    for at, package in enumerate(order.tolist()):
        price, *amounts = (f"{column[package]:.12g}" for column in columns)
        tied, counts = int(leaders[at]["tied"]) if at < len(leaders) else "", dict(packages.contents(package))
        result = (at + 1, price, float(trials.mean_wait_s[package]), trials.unplaceable[package], tied, *amounts)
        yield (*result, *(counts.get(quote, 0) for quote in range(len(packages.quotes))))
