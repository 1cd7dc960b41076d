"""What two real programs cost for each job at R_opt, against reserving their demand, on two emulated CPUs.

The node holds 1.35 times a job's demand, so reserving the demand leaves one CPU idle and the saving is at most 50%.
"""

import math
import shutil
import subprocess
import sys
from pathlib import Path

from bench.measuring import finish, in_guest, mean_and_error, report, tell, tune
from lab.guest import Machine
from support.rig import ROOT

IOPS, REPEATS, NODE = 1000, 3, 1.35
PROGRAMS = {
    "ngspice": f"ngspice -b {ROOT}/examples/ladder.cir 2>&1 | grep '^delay'",
    "xz": "xz -3 --threads=1 </run/input | cksum",
}


def inside(name):
    Path("/run/input").write_bytes(Path(shutil.which("ngspice")).read_bytes()[: 3 << 20])
    command, directory = PROGRAMS[name], Path("/run", name)
    results = {subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, check=True).stdout}
    demand_mib = tune(directory, [command], iops=IOPS)["demand_mib"]
    node_mib = math.ceil(NODE * demand_mib)
    for _ in range(REPEATS):
        for scheme, count in (("demand", 1), ("reservation", 2), ("cap", 2)):
            options = ["--node-memory", f"{node_mib}MiB", "--slots", 2, "--reservation", f"{node_mib // count}MiB"]
            result = tune(
                directory, [command] * count, *options, "--scheme", scheme.replace("demand", "cap"), iops=IOPS
            )
            results |= {path.read_text() for path in Path(result["directory"]).glob("*.out")}
            tell(scheme=scheme, cost_s=result["total_s"] / count, demand_mib=demand_mib, node_mib=node_mib)
    assert len(results) == 1, results


def main(names):
    for name in names:
        told = in_guest(Machine("v2", swap_iops=IOPS), "bench.saving", name)
        costs = {
            scheme: [t["cost_s"] for t in told if t["scheme"] == scheme] for scheme in ("demand", "reservation", "cap")
        }
        report(f"{name}: demand, on a node of {told[0]['node_mib']} MiB", told[0]["demand_mib"], "MiB")
        report(f"{name}: node time for a job, reserving its demand", mean_and_error(costs["demand"])[0], "s")
        for scheme in ("reservation", "cap"):
            saving, error = mean_and_error([100 * (1 - a / b) for a, b in zip(costs[scheme], costs["demand"])])
            target = 40 if (name, scheme) == ("ngspice", "reservation") else None
            report(
                f"{name}: saved at half the node, by {scheme} (standard error {error:.1f})",
                saving,
                "%",
                at_least=target,
            )
    finish()


if __name__ == "__main__":
    main(sys.argv[1:] or PROGRAMS)
