"""What real programs cost for each job at half a node, against reserving their demand, on two emulated CPUs.

The node holds 1.35 times a job's demand, so reserving the demand leaves one CPU idle and the saving is at most 50%.
"""

import math
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.measuring import finish, in_guest, mean_and_error, report, tell, tune
from lab.guest import Machine
from support.lab import CGROUPS, Node
from support.rig import ROOT

IOPS, REPEATS, NODE, SEARCHED, JOBS = 1000, 3, 1.35, 5, 4
PROGRAMS = {
    "ngspice": "ngspice -b /run/ladder.cir 2>&1 | grep '^delay'",
    # Pulses take more time steps than ngspice makes room for, so near the end it copies all its results.
    "ngspice-pulses": f"ngspice -b {ROOT}/examples/ladder.cir 2>&1 | grep '^delay'",
    "xz": "xz -3 --threads=1 </run/input | cksum",
}


def ladder(sections):
    """The example's, with a single step at its input."""
    nodes = ["in", *(f"n{n}" for n in range(1, sections // 50)), "out"]
    chain = "".join(f"X{n} {nodes[n - 1]} {nodes[n]} fifty\n" for n in range(1, len(nodes)))
    text = re.sub(r"(?m)(?:^X.* fifty\n)+", chain, (ROOT / "examples/ladder.cir").read_text())
    return re.sub(r"pulse\(.*\)", "pwl(0 0 1n 0 2n 1)", text)


def bare_cost_s(command, node_mib, together):
    """With no jobfit: what the kernel and the machine allow."""
    node = Node(CGROUPS / "bare")
    node.resize(node_mib)
    start, script = time.perf_counter(), f"echo $$ >{node.directory}/cgroup.procs; {command} >/dev/null"
    with ThreadPoolExecutor(together) as pool:
        assert list(pool.map(lambda _: subprocess.call(script, shell=True), range(JOBS))) == [0] * JOBS
    return (time.perf_counter() - start) / JOBS


def inside(name):
    Path("/run/input").write_bytes(Path(shutil.which("ngspice")).read_bytes()[: 1 << 20])
    Path("/run/ladder.cir").write_text(ladder(600))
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
        tell(
            costs_s=[run(JOBS, "--reservation", f"{node_mib // share}MiB")["total_s"] / JOBS for share in (1, 2)],
            bare_s=[bare_cost_s(command, node_mib, share) for share in (1, 2) if name == "ngspice"],
        )
    assert len(results) == 1, results


def main(names):
    for name in names:
        found, *repeats = in_guest(Machine("v2", swap_iops=IOPS), "bench.saving", name)
        report(f"{name}: demand, on a node of {found['node_mib']} MiB", found["demand_mib"], "MiB")
        report(f"  the R_opt that tune found, from a hot set of {found['hot_mib']}", found["r_opt_mib"], "MiB")
        report(
            "  node time for a job, reserving its demand", mean_and_error([r["costs_s"][0] for r in repeats])[0], "s"
        )
        for key, what in (("costs_s", "saved at half the node"), ("bare_s", "the same with no jobfit")):
            if repeats[0][key]:
                saving, error = mean_and_error([100 * (1 - repeat[key][1] / repeat[key][0]) for repeat in repeats])
                target = 40 if (name, key) == ("ngspice", "costs_s") else None
                report(f"  {what} (standard error {error:.1f})", saving, "%", at_least=target)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:] or PROGRAMS)
