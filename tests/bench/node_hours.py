"""Node-hours under `lean` over those asked, on logs of real jobs: python -m bench.node_hours FILE...

The targets are for the eight nfcore_* and cws_* traces, taken together.
"""

import contextlib
import io
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

from bench.measuring import finish, report
from jobcore.site.model import Site
from jobfit.cli import dispatch
from jobfit.logs.log import Log

# With 4 GiB for each CPU, and with 1 GiB, where memory runs out first. Each is scaled up to a trace's largest job.
NODES = {"4 GiB": (64, 256), "1 GiB": (128, 128)}
NODE_COUNT, LOAD = 2, "100000"  # so all jobs wait from the start, and the nodes are kept full


def jobfit(policy, *words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert dispatch(["--policy", policy, *map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def share(result):
    return result["node_hours"] / result["requested_node_hours"]


def replay(paths):
    settings = {
        "default, with the steward": ("default", "--resize-pending"),
        "lean, at submission": ("lean",),
        "lean, with the steward": ("lean", "--resize-pending"),
    }
    for name, (policy, *options) in settings.items():
        results = [jobfit(policy, "replay", path, *options) for path in paths]
        print(f"{name}: " + ", ".join(f"{path.name.split('.')[0]} {share(r):.3f}" for path, r in zip(paths, results)))
        aimed = name == "lean, with the steward"
        undersized, by_policy, jobs = (
            sum(r[key] for r in results) for key in ("undersized", "newly_undersized", "jobs")
        )
        mean = statistics.geometric_mean(map(share, results))
        report("node-hours over those asked", 100 * mean, "%", at_most=48 if aimed else None)
        report("jobs undersized", 100 * undersized / jobs, "%", at_most=8 if aimed else None)
        report("  by the policy", 100 * by_policy / jobs, "%")
        report("  of the worst trace", max(r["undersized_pct"] for r in results), "%")
        report(
            "extra run time of the worst trace",
            max(r["extra_time_pct"] for r in results),
            "%",
            at_most=15 if aimed else None,
        )


def simulate(paths, scratch):
    for name, (cpus, gib) in NODES.items():
        results = []
        for path in paths:
            largest_gib = max(job.request.resources.memory_mib or 0 for job in Log(path, Site())) / 1024
            scale = max(math.ceil(largest_gib / gib), 1)
            (scratch / "nodes.csv").write_text(
                f"name,count,cpus,mem_gb\nnode,{NODE_COUNT},{cpus * scale},{gib * scale}\n"
            )
            options = ("--apply-policy", "--resize-pending", "--load", LOAD, "--skip-bad-rows")
            results.append(jobfit("lean", "simulate", "--nodes", scratch / "nodes.csv", "--jobs", path, *options))
        lost, jobs = (sum(result[key] for result in results) for key in ("lost_to_full_node", "jobs"))
        ratios = [result["makespan_s"] / result["as_asked"]["makespan_s"] for result in results]
        print(f"simulated with {name} for each CPU: {lost} of {jobs} jobs lost")
        report("jobs lost to a full node", 10_000 * lost / jobs, "in 10,000", at_most=1)
        report("makespan over that as asked", 100 * statistics.geometric_mean(ratios), "%")


def main(paths):
    replay(paths)
    with tempfile.TemporaryDirectory() as scratch:
        simulate(paths, Path(scratch))
    finish()


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
