"""`guided` against `one-way` and the exhaustive sweep, on sets of paced 48 MiB jobs on a 200 MiB node with 16 slots.

Every search starts with no history, and from a request that is already right. It runs until it has chosen. The rest
of its set, and the whole set at the best reservation, are priced from separate batches.
"""

import argparse
import contextlib
import itertools
import shutil
import statistics

from bench.measuring import finish, in_guest, mean_and_error, report, tell, tuning_rig
from esub.decision.probe import Probe
from jobfit.cli import build_parser
from jobfit.context import Context
from jobfit.tuning.cost import measure
from jobfit.tuning.dispatch import Dispatcher
from jobfit.tuning.jobset import Job, JobSet
from jobfit.tuning.opening import open_backend
from jobfit.tuning.session import Method, Session
from lab.guest import Machine
from support import workload as workload_source

JOBS, NODE_MIB, FITTING = 100, 200, 4
SETS = {  # the job, operations a second of the swap disk, and the most jobs at once that the sweep tries
    "a third hot": ("paced 48 100 16 {}", 1000, 12),
    "two-phase": ("phases 48 100 {}", 1000, 8),
    "all hot": ("paced 48 100 48 {}", 1000, 5),
    "slow disk": ("paced 48 100 16 {}", 220, 6),
}
STRATEGIES = ("guided", "one-way")
_sets = itertools.count()


@contextlib.contextmanager
def fresh_set(command, iops):
    with tuning_rig(f"/run/set{next(_sets)}", iops) as rig:
        node = ["--node-memory", f"{NODE_MIB}MiB", "--slots", "16", "--memory", f"{NODE_MIB // FITTING}MiB"]
        arguments = build_parser().parse_args([*rig.options, "tune", "--jobs", "-", *node])
        jobset = JobSet([Job(line, command) for line in range(1, JOBS + 1)], rig.directory / "set", "local")
        with open_backend(Context(arguments.site, arguments.policy, arguments.state), arguments, None) as backend:
            yield jobset, backend, Dispatcher(jobset, backend, int)


def inside(name, rounds, repeats):
    shutil.copy(workload_source.BINARY, "/run/workload")
    job, iops, most = SETS[name]
    command, searches = f"/run/workload {job.format(rounds)}", []
    for strategy in ("sweep", *STRATEGIES) * repeats:
        with fresh_set(command, iops) as (jobset, backend, dispatcher):
            Session(jobset, backend, Method(strategy, lowest_mib=NODE_MIB // most), str).choose(dispatcher)
        batches = [(batch.parallelism, batch.elapsed_s, batch.frozen) for batch in jobset.state.batches]
        searches.append({"strategy": strategy, "chosen": NODE_MIB // jobset.state.chosen_mib, "batches": batches})
        tell(**searches[-1])
    swept = [batch for search in searches if search["strategy"] == "sweep" for batch in search["batches"]]
    best = min({p for p, *_ in swept}, key=lambda p: statistics.fmean(s for q, s, _ in swept if q == p) / p)
    scored = sorted({best, *(search["chosen"] for search in searches if search["strategy"] != "sweep")})
    for _ in range(repeats):
        with fresh_set(command, iops) as (_, backend, dispatcher):
            for p in scored:
                runs = dispatcher.batch(p, Probe(NODE_MIB // p, "swap" if p > FITTING else "fits", "default"))
                tell(strategy="score", best=best, p=p, cost_s=measure(runs, p, backend.node.cores).cost_s)


def measure_set(name, rounds, repeats):
    """Returns the extra seconds of each strategy."""
    told = in_guest(Machine("v2", swap_iops=SETS[name][1]), "bench.search", name, rounds, repeats)
    of = {kind: [t for t in told if t["strategy"] == kind] for kind in ("score", *STRATEGIES)}
    cost = {p: mean_and_error([t["cost_s"] for t in of["score"] if t["p"] == p]) for p in {t["p"] for t in of["score"]}}
    best = of["score"][0]["best"]
    choices = {strategy: [search["chosen"] for search in of[strategy]] for strategy in STRATEGIES}
    report(f"{name}: the sweep's best, beside {choices}", best, "jobs")
    report(f"{name}: the set at the best reservation throughout", JOBS * cost[best][0], "s")
    chosen_s, error_s = (statistics.fmean(cost[p][part] for p in choices["guided"]) for part in (0, 1))
    allowed = max(5, round(200 * (error_s**2 + cost[best][1] ** 2) ** 0.5 / cost[best][0], 1))
    report(f"{name}: guided's choice costs more by", 100 * (chosen_s / cost[best][0] - 1), "%", at_most=allowed)
    if name == "all hot":
        most = max(p for search in of["guided"] for p, *_ in search["batches"])
        report(f"{name}: the most that guided ran at once", most, at_most=FITTING)

    def extra_s(search):
        rest = JOBS - sum(p for p, *_ in search["batches"])
        return sum(s for _, s, _ in search["batches"]) + rest * cost[search["chosen"]][0] - JOBS * cost[best][0]

    extras = [statistics.fmean(map(extra_s, of[strategy])) for strategy in STRATEGIES]
    for strategy, extra in zip(STRATEGIES, extras):
        report(f"{name}: extra time of {strategy}", extra, "s")
    return extras


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), metavar="SET", help=f"of {list(SETS)}")
    parser.add_argument("--rounds", type=int, default=60, help="of a job, each a little over 0.1 s")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    extras = [measure_set(name, arguments.rounds, arguments.repeats) for name in arguments.sets]
    guided_s, one_way_s = map(sum, zip(*extras))
    report("extra time of one-way, summed", one_way_s, "s")
    report("extra time of guided, summed", guided_s, "s", at_most=round(one_way_s / 2, 1))
    finish()


if __name__ == "__main__":
    main()
