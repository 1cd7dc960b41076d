"""How long `insitu` takes for 30 analyses on 1,000 nodes, and how far its bound is from its plan.

bench.insitu [ANALYSES]
"""

import sys
import time

from bench.measuring import finish, report
from jobfit.plan.insitu.search import solve
from support.insitu import KINDS, made_up_spec

SEEDS, NODES = 10, 1000


def main(analyses=30):
    for kind in KINDS:
        times_s, gaps = [], []
        for seed in range(SEEDS):
            spec = made_up_spec(kind, seed, int(analyses), NODES)
            started = time.process_time()
            solution = solve(spec)
            times_s.append(time.process_time() - started)
            assert solution, (kind, seed)
            gaps.append(solution.split.period_s / solution.bound_s - 1)
        report(f"{kind}: CPU time of the slowest of {SEEDS}", max(times_s), "s", at_most=10)
        report(f"{kind}: {gaps.count(0)} exact, and the widest gap", max(gaps) * 1e6, "ppm")
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
