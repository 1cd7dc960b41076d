"""What real programs cost for each job at half a node, against reserving their demand, on two emulated CPUs.

The node holds 1.35 times a job's demand, so reserving the demand leaves one CPU idle and the saving is at most 50%.
"""

import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

from bench.measuring import finish, in_guest, mean_and_error, report, tell, tune
from lab.guest import Machine
from support.rig import ROOT

IOPS, REPEATS, NODE, SEARCHED = 1000, 3, 1.35, 5
PROGRAMS = {
    "ngspice": "ngspice -b /run/step.cir 2>&1 | grep '^delay'",
    "xz": "xz -3 --threads=1 </run/input | cksum",
    # Pulses take more time steps than ngspice makes room for, so near the end it copies all its results.
    "ngspice-pulses": f"ngspice -b {ROOT}/examples/ladder.cir 2>&1 | grep '^delay'",
}


def inside(name):
    Path("/run/input").write_bytes(Path(shutil.which("ngspice")).read_bytes()[: 1 << 20])
    ladder = (ROOT / "examples/ladder.cir").read_text()
    Path("/run/step.cir").write_text(re.sub(r"pulse\(.*\)", "pwl(0 0 1n 0 2n 1)", ladder))
    command, directory = PROGRAMS[name], Path("/run", name)
    results = {subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, check=True).stdout}
    demand_mib = tune(directory, [command], iops=IOPS)["demand_mib"]
    node_mib = math.ceil(NODE * demand_mib)

    def run(count, *options):
        result = tune(
            directory, [command] * count, "--node-memory", f"{node_mib}MiB", "--slots", 2, *options, iops=IOPS
        )
        results.update(path.read_text() for path in Path(result["directory"]).glob("*.out"))
        return result

    found = run(SEARCHED, "--retune")
    tell(demand_mib=demand_mib, node_mib=node_mib, hot_mib=found["hot_mib"], r_opt_mib=found["r_opt_mib"])
    for _ in range(REPEATS):
        tell(costs_s=[run(count, "--reservation", f"{node_mib // count}MiB")["total_s"] / count for count in (1, 2)])
    assert len(results) == 1, results


def main(names):
    for name in names:
        found, *repeats = in_guest(Machine("v2", swap_iops=IOPS), "bench.saving", name)
        costs = [repeat["costs_s"] for repeat in repeats]
        report(f"{name}: demand, on a node of {found['node_mib']} MiB", found["demand_mib"], "MiB")
        report(f"{name}: the R_opt that tune found, from a hot set of {found['hot_mib']}", found["r_opt_mib"], "MiB")
        report(f"{name}: node time for a job, reserving its demand", mean_and_error([a for a, _ in costs])[0], "s")
        saving, error = mean_and_error([100 * (1 - half / whole) for whole, half in costs])
        target = 40 if name == "ngspice" else None
        report(f"{name}: saved at half the node (standard error {error:.1f})", saving, "%", at_least=target)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:] or PROGRAMS)
