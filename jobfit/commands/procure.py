"""`jobfit procure`: ranks the packages of servers that a budget buys, by simulating a trace on them."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from jobcore import masking
from jobcore.errors import InputError
from jobfit.context import Context
from jobfit.logs.tables.values import CellFormat
from jobfit.output import files, views
from jobfit.output.views import Json
from jobfit.plan.procurement import output, ranking
from jobfit.plan.procurement.packages import GPU_NODES, Constraint, list_packages
from jobfit.plan.procurement.ranking import Trials
from jobfit.plan.simulation import sheets, whatif
from jobfit.plan.simulation.model import Server, Simulator
from jobfit.plan.simulation.output import basis_lines

_MAX_TOP, _SHOWN, _LARGEST_BUDGET = 1000, 10, 1e15


def execute(context: Context, arguments: Namespace) -> int:
    if (arguments.top or 0) > _MAX_TOP:
        raise InputError(f"--top goes up to {_MAX_TOP}; --csv lists every package that was simulated")
    budget, quotes = _budget(arguments.budget), sheets.read_quotes(arguments.quotes, arguments.logged_speed)
    currency = _currency(arguments.budget, quotes)
    existing = sheets.read_nodes(arguments.nodes, context.site, arguments.logged_speed) if arguments.nodes else []
    servers, constraints = [*quotes, *existing], _constraints(arguments)
    packages = list_packages(quotes, budget, constraints)  # so that a wrong budget is said before a long trace is read
    trace, what_if = whatif.prepare(context, arguments, [arguments.reservation], servers)
    if trace.gpus.any() and _leaves_gpus_open(quotes, constraints):
        constraints.append(Constraint(GPU_NODES, 1))
        packages = list_packages(quotes, budget, constraints)
    sizings = what_if.sizings(arguments.reservation, servers)
    trials = Trials(Simulator(trace, servers, arguments.scheduler, sizings), packages, arguments.unplaceable_wait)
    if trials.unplaceable.min() == len(trace):
        raise InputError("no job fits any server that this budget buys; check the units of memory in both files")
    from jobfit.plan.procurement import search  # XGBoost is slow to import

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
        "existing": ranking.with_nothing_bought(trials.simulator, len(quotes)) if existing else None,
        "budget_split": ranking.budget_split(leaders),
        "best_without_swap": ranking.best_without_swap(trials, order),
        "shortest_wait": ranking.shortest_wait(trials, order),
        "tied": sum(entry["tied"] for entry in leaders),
        "surrogate": found.model,
        "correlations": search.correlations(trials, found.sample),
        **{"measured": trace.measured, "assumed": trace.assumed},
    }
    if arguments.csv:
        files.write_csv(arguments.csv, output.csv_rows(trials, order, leaders))
    if arguments.plot:
        output.plot(trials, order, leaders, arguments.plot)
    if arguments.json:
        views.print_json(result)
    elif not files.is_stdout(arguments.csv):
        print(masking.lines([*output.lines(result, arguments.top or _SHOWN), "", *basis_lines(trace)]))
    output.warn_of_ties(result["tied"], top)
    return 0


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


def _leaves_gpus_open(quotes: Sequence[Server], constraints: Sequence[Constraint]) -> bool:
    """Return whether GPU nodes are on offer, and no constraint says how many to buy."""
    return any(quote.gpus for quote in quotes) and all(each.name.lower() != GPU_NODES for each in constraints)
