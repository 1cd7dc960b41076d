"""`guided` against `one-way` and the exhaustive sweep, on sets of paced 48 MiB jobs on a 200 MiB node with 16 slots.

Every search starts with no history, and from a request that is already right. At full size this takes hours.
"""

import argparse
import itertools
import shutil
import statistics

from bench.measuring import finish, in_guest, mean_and_error, report, tell, tune
from lab.guest import Machine
from support import workload as workload_source

NODE_MIB, FITTING = 200, 4
SETS = {  # the job, operations a second of the swap disk, and the most jobs at once that the sweep tries
    "a third hot": ("paced 48 100 16 {}", 1000, 12),
    "two-phase": ("phases 48 100 {}", 1000, 9),
    "all hot": ("paced 48 100 48 {}", 1000, 6),
    "a third hot, slow disk": ("paced 48 100 16 {}", 220, 8),
}
_runs = itertools.count()


def inside(name, rounds, tasks):
    shutil.copy(workload_source.BINARY, "/run/workload")
    job, iops, most = SETS[name]
    for kind, count, setting in tasks:
        options = {
            "sweep": ["--strategy", "sweep", "--lowest", f"{NODE_MIB // most}MiB"],
            "search": ["--strategy", setting],
        }.get(kind) or ["--reservation", f"{NODE_MIB // setting}MiB"]
        node = ["--node-memory", f"{NODE_MIB}MiB", "--slots", 16, "--memory", f"{NODE_MIB // FITTING}MiB"]
        result = tune(
            f"/run/set{next(_runs)}", [f"/run/workload {job.format(rounds)}"] * count, *node, *options, iops=iops
        )
        batches = [(batch["parallelism"], batch["cost_s"]) for batch in result["batches"]]
        tell(kind=kind, setting=setting, chosen=result["parallelism"], total_s=result["total_s"], batches=batches)


def measure(name, jobs, rounds, repeats):
    """Returns the extra seconds of each strategy."""

    def run(*tasks):
        return in_guest(Machine("v2", swap_iops=SETS[name][1]), "bench.search", name, rounds, tasks * repeats)

    swept = [
        batch for told in run(("sweep", sum(range(FITTING, SETS[name][2] + 1)), None)) for batch in told["batches"]
    ]
    best = min({p for p, _ in swept}, key=lambda p: statistics.fmean(cost for q, cost in swept if q == p))
    sets = run(("search", jobs, "guided"), ("search", jobs, "one-way"), ("fixed", jobs, best))
    guided = [told for told in sets if told["setting"] == "guided"]
    choices = [told["chosen"] for told in guided]
    report(f"{name}: the sweep's best, where guided chose {choices}", best, "jobs")
    if set(choices) != {best}:
        scores = run(*(("fixed", p, p) for p in {best, *choices}))
        cost = {p: mean_and_error([t["total_s"] / p for t in scores if t["setting"] == p]) for p in {best, *choices}}
        chosen_s, error_s = (statistics.fmean(cost[p][part] for p in choices) for part in (0, 1))
        allowed = max(5, round(200 * (error_s**2 + cost[best][1] ** 2) ** 0.5 / cost[best][0], 1))
        report(f"{name}: guided's choice costs more by", 100 * (chosen_s / cost[best][0] - 1), "%", at_most=allowed)
    if name == "all hot":
        report(f"{name}: the most at once", max(p for told in guided for p, _ in told["batches"]), at_most=FITTING)
    totals = {
        key: statistics.fmean(t["total_s"] for t in sets if t["setting"] == key) for key in ("guided", "one-way", best)
    }
    report(f"{name}: the set at the best reservation throughout", totals[best], "s")
    for strategy in ("guided", "one-way"):
        report(f"{name}: extra time of {strategy}", totals[strategy] - totals[best], "s")
    return totals["guided"] - totals[best], totals["one-way"] - totals[best]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), metavar="SET", help=f"of {list(SETS)}")
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=120, help="of a job, each a little over 0.1 s")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    extras = [measure(name, arguments.jobs, arguments.rounds, arguments.repeats) for name in arguments.sets]
    guided_s, one_way_s = map(sum, zip(*extras))
    report("extra time of one-way, summed", one_way_s, "s")
    report("extra time of guided, summed", guided_s, "s", at_most=round(one_way_s / 2, 1))
    finish()


if __name__ == "__main__":
    main()
