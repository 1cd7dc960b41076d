"""`procure` with a million dollars, and against the truth on a budget whose packages are all simulated.

python -m bench.procure DATA [million|truth]: DATA holds the Beocat files and the quotes.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.measuring import finish, report
from bench.simulator import BUSY_WEEK, first
from jobcore.site.model import Site
from jobfit.plan.procurement import ranking, search
from jobfit.plan.procurement.packages import Constraint, list_packages
from jobfit.plan.procurement.ranking import Trials
from jobfit.plan.simulation.model import Simulator
from jobfit.plan.simulation.sheets import read_quotes
from jobfit.plan.simulation.traces import read_trace

JOBS, TOP, BUDGET, SEEDS = 16_000, 50, 250_000, (1, 2, 3, 4, 5)


def million(jobs, quotes):
    options = ["--jobs", jobs, "--quotes", quotes, "--budget", "1000000", "--workdir", jobs.parent]
    start = time.perf_counter()
    printed = subprocess.run([sys.executable, "-m", "jobfit", "procure", "--json", *options], stdout=subprocess.PIPE)
    minutes, result = (time.perf_counter() - start) / 60, json.loads(printed.stdout)
    report("packages", result["listed"], at_least=126_688, at_most=126_688)
    report("  distinct", result["packages"], at_least=123_742, at_most=123_742)
    report(f"procure, with {result['simulated']} simulations", minutes, "min", at_most=30)
    print(
        json.dumps({key: result[key] for key in ("surrogate", "budget_split", "tied")}), result["ranking"][0], sep="\n"
    )


def truth(jobs, quotes):
    """The search is given the true waits only as it asks for them, so that no package is simulated twice."""
    quotes = read_quotes(quotes)
    packages = list_packages(quotes, BUDGET, [Constraint("gpu", 1)])
    simulator, everything = Simulator(read_trace(jobs, Site()), quotes, "best-fit"), np.arange(len(packages))
    report(f"packages for {BUDGET:,}", len(packages), at_least=5000)
    known = Trials(simulator, packages)
    known.run(everything, lambda _: None)
    report("  of which leave the fewest jobs unplaced", (known.tier == known.tier.min()).sum())
    for name, charge_s in (("by default", None), ("with --unplaceable-wait 30d", 30 * 86400)):
        true = Trials(simulator, packages, charge_s)
        true.mean_wait_s, results = known.mean_wait_s, []
        keys = list(zip(true.tier, true.score_s(true.mean_wait_s)))
        last, last_hit = (sorted(keys)[count - 1] for count in (TOP, math.ceil(search.HITS * len(keys))))
        for seed in SEEDS:
            trials = Trials(simulator, packages, charge_s)
            trials.wait_s = known.mean_wait_s.__getitem__
            found = search.search(trials, search.usual_simulations(len(packages)), seed, lambda _: None)
            assert (~np.isnan(trials.mean_wait_s)).sum() <= 0.15 * len(packages)
            best = ranking.in_order(trials, found.simulated)[:TOP]
            guessed = np.lexsort((trials.score_s(found.first_guess_s), trials.tier))[:TOP]
            results.append(
                [sum(keys[at] <= bound for at in top) for top in (best, guessed) for bound in (last, last_hit)]
            )
        ours, hits, by_model, model_hits = np.array(results).T
        report(f"{name}: of the true top {TOP}, the fewest of {ours}", ours.min(), at_least=45)
        report("  precision@50 for the best 5%", 100 * hits.mean() / TOP, "%")
        report("  the model alone, from the random sample: of the true top 50", by_model.mean())
        report("  its precision@50", 100 * model_hits.mean() / TOP, "%")


def main(data, *parts):
    with tempfile.TemporaryDirectory() as directory:
        for part in parts or ("million", "truth"):
            {"million": million, "truth": truth}[part](
                first(Path(data, BUSY_WEEK), JOBS, directory), Path(data, "server_quotes.csv")
            )
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
