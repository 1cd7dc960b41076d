"""`guided` against `one-way`, on sets of paced 24 MiB jobs on a 100 MiB node with 10 slots, where four fit by demand.

Every search starts with no history, and from a request that is already right. It runs until it has chosen. The rest
of its set, and the whole set at the best reservation, are priced from separate batches.
"""

import argparse
import itertools
import shutil
import statistics

from bench.measuring import finish, in_guest, mean_and_error, report, tell, tuning_set
from esub.decision.job_variables import Probe
from jobfit.local.tuning.cost import measure
from jobfit.local.tuning.session import Method, Session
from lab.guest import Machine
from support import workload as workload_source
from support.tiers import swap_on

JOBS, NODE_MIB, FITTING, SLOTS, IOPS = 100, 100, 4, 10, 1000
SETS = {"zswap": "paced 24 100 2 100", "disk": "paced 24 100 4 130"}  # by the tier that each runs on
STRATEGIES = ("guided", "one-way")
_sets = itertools.count()


def fresh_set(command):
    node = ("--node-memory", f"{NODE_MIB}MiB", "--slots", SLOTS, "--memory", f"{NODE_MIB // FITTING}MiB")
    return tuning_set(f"/run/set{next(_sets)}", [command] * JOBS, *node, iops=IOPS)


def inside(tier, repeats):
    shutil.copy(workload_source.BINARY, "/run/workload")
    command, chosen = f"/run/workload {SETS[tier]}", set()
    with swap_on(tier):
        for strategy in STRATEGIES * repeats:
            with fresh_set(command) as (jobset, backend, dispatcher):
                Session(jobset, backend, Method(strategy), str).choose(dispatcher)
            chosen.add(parallelism := backend.node.parallelism(jobset.state.chosen_mib))
            batches = [(batch.parallelism, batch.elapsed_s) for batch in jobset.state.batches]
            tell(strategy=strategy, chosen=parallelism, batches=batches)
        for _ in range(min(repeats, 3)):
            with fresh_set(command) as (_, backend, dispatcher):
                for p in sorted(chosen):
                    runs = dispatcher.batch(p, Probe(NODE_MIB // p, "swap" if p > FITTING else "fits", "default"))
                    tell(strategy="score", p=p, cost_s=measure(runs, p, backend.node.cores).cost_s)


def measure_set(tier, repeats):
    told = in_guest(Machine("v2", swap_iops=IOPS), "bench.search", tier, repeats)
    of = {kind: [t for t in told if t["strategy"] == kind] for kind in ("score", *STRATEGIES)}
    cost_s = {
        p: statistics.fmean(t["cost_s"] for t in of["score"] if t["p"] == p) for p in {t["p"] for t in of["score"]}
    }
    best = min(cost_s, key=cost_s.get)
    report(f"{tier}: the set at the best parallelism that any search chose, {best}", JOBS * cost_s[best], "s")

    def extra_s(search):
        rest = JOBS - sum(p for p, _ in search["batches"])
        return sum(s for _, s in search["batches"]) + rest * cost_s[search["chosen"]] - JOBS * cost_s[best]

    most_s = None
    for strategy in reversed(STRATEGIES):
        mean_s, error_s = mean_and_error(list(map(extra_s, of[strategy])))
        choices = [search["chosen"] for search in of[strategy]]
        report(f"  extra time of {strategy}, which chose {choices} (± {error_s:.1f})", mean_s, "s", at_most=most_s)
        most_s = round(mean_s / 2, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), metavar="SET", help=f"of {list(SETS)}")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for tier in arguments.sets:
        measure_set(tier, arguments.repeats)
    finish()


if __name__ == "__main__":
    main()
