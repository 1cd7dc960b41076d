"""Node-hours under `lean` on clusters with many users: python -m bench.users TRACE:CPUS:GIB JOBS ...

TRACE has a row for each job, with `job`, `start_s`, `end_s`, `cpus`, `mem_req_mib`, `mem_peak_mib` and `cpu_time_s`,
and is followed by the size of a node. JOBS is the same trace as sacct's text. The targets are for mason and thinking.
The figures of `replay` are worked out here from the grants that it writes.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from bench.following import rows
from bench.measuring import finish, report
from bench.node_hours import jobfit

TARGETS = {"mason": 60, "thinking": 87}
SIMULATED = {"mason": {"100%": 55, None: 70}}
SIZES = {"mason": (4, 5, 6, 8), "thinking": (6, 30, 45, 60)}
NODES, LOAD = 6, "100000"  # so all jobs wait from the start, and the nodes are kept full


def job_by_job(jobs, grants, cpus, mib):
    """Each job is charged the larger of its reservation and its use. Returns percentages."""
    asked = held = used_cpus = used_mib = cpus_above = mib_above = 0
    for job in jobs:
        if not (job["mem_req_mib"] and job["mem_peak_mib"] and job["job"] in grants):
            continue
        grant, elapsed_s = grants[job["job"]], float(job["end_s"]) - float(job["start_s"])
        own_cpus, own_mib = int(job["cpus"]), float(job["mem_req_mib"])
        mean = min(float(job["cpu_time_s"] or 0) / max(elapsed_s, 1), own_cpus)
        peak = min(float(job["mem_peak_mib"]), own_mib)
        reserved_cpus, reserved_mib = int(grant["cpus"]), float(grant["mem_reserve_mib"])
        asked += elapsed_s * max(own_cpus / cpus, own_mib / mib)
        held += elapsed_s * max(max(reserved_cpus, mean) / cpus, max(reserved_mib, peak) / mib)
        used_cpus, used_mib = used_cpus + elapsed_s * mean, used_mib + elapsed_s * peak
        cpus_above += elapsed_s * max(mean - reserved_cpus, 0)
        mib_above += elapsed_s * max(peak - reserved_mib, 0)
    return 100 * held / asked, 100 * cpus_above / used_cpus, 100 * mib_above / used_mib


def replay(name, trace, log, cpus, gib, scratch):
    for steward in (["--resize-pending"], []):
        options = ("--node", f"{cpus}:{gib}GiB", "--grants", scratch / "grants.csv", *steward)
        result = jobfit("lean", "replay", log, *options)
        grants = {row["job"]: row for row in rows(scratch / "grants.csv")}
        share, cpus_above, mib_above = job_by_job(rows(trace), grants, cpus, 1024 * gib)
        print(f"{name}, {'with the steward' if steward else 'at submission'}")
        report("node-hours over those asked", share, "%", at_most=TARGETS.get(name) if steward else None)
        report("  by replay", 100 * result["all_node_hours"] / result["all_requested_node_hours"], "%")
        report("  if each job were known", 100 * result["bound_node_hours"] / result["all_requested_node_hours"], "%")
        report("CPU-hours above the reservation", cpus_above, "%", at_most=10)
        report("memory-hours above the reservation", mib_above, "%", at_most=20)


def simulate(policy, log, scratch, *options):
    words = ("--nodes", scratch / "nodes.csv", "--jobs", log, "--apply-policy", "--resize-pending", "--skip-bad-rows")
    return jobfit(str(policy), "simulate", *words, *options)


def kept_full(name, log, scratch):
    for swap, target in SIMULATED.get(name, {}).items():
        for bursts in ([], ["--bursts"]):
            result = simulate("lean", log, scratch, "--load", LOAD, *(["--swap", swap] if swap else []), *bursts)
            print(f"{name} on {NODES} full nodes, {'with' if swap else 'with no'} swap{', in bursts' * len(bursts)}")
            share = 100 * result["node_hours"] / result["as_asked"]["node_hours"]
            report("node-hours over those asked", share, "%", at_most=None if bursts else target)
            report("jobs lost", result["lost_to_full_node"], "", at_most=0)
            report("extra run time", result["extra_time_pct"], "%", at_most=None if bursts else 2.5)
            report("jobs held", 100 * result["held"] / result["jobs"], "%", at_most=None if bursts else 0.5)
            report("longest wait for memory", result["longest_hold_s"] / 3600, "h")


def backfill(name, log, cpus, gib, scratch):
    """A queue is chaotic, so it is tried on several sizes of cluster."""
    shipped = (Path(__file__).parents[2] / "policies/lean.yaml").read_text()
    (scratch / "keep.yaml").write_text(shipped.replace("time_estimate: predicted", "time_estimate: keep"))
    ratios = []
    for nodes in SIZES.get(name, [NODES]):
        write_nodes(scratch, nodes, cpus, gib)
        told, untold = (simulate(each, log, scratch, "--scheduler", "easy") for each in ("lean", scratch / "keep.yaml"))
        ratios.append(told["mean_wait_s"] / untold["mean_wait_s"])
        print(f"{name} on {nodes} nodes with backfill: {untold['mean_wait_s'] / 3600:.1f} h, times {ratios[-1]:.3f}")
    report(
        "mean wait with `time_estimate`, over that without", 100 * statistics.geometric_mean(ratios), "%", at_most=99.99
    )


def write_nodes(scratch, count, cpus, gib):
    (scratch / "nodes.csv").write_text(f"name,count,cpus,mem_gib\nnode,{count},{cpus},{gib}\n")


def main(words):
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        for described, log in zip(words[::2], words[1::2]):
            trace, cpus, gib = described.rsplit(":", 2)
            name = Path(trace).name.partition(".")[0]
            write_nodes(scratch, NODES, cpus, gib)
            replay(name, Path(trace), log, int(cpus), int(gib), scratch)
            kept_full(name, log, scratch)
            backfill(name, log, cpus, gib, scratch)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])
