"""Reserved memory-hours under `lean` with `follow_running`: python -m bench.following JOBS...

Each file of jobs has its timelines beside it, with `timelines` for `jobs` in its name. The targets are for phases_eager
and phases_sarek. The figures are worked out here from the grants that `replay` writes, and must agree with its own.
"""

import bisect
import collections
import csv
import gzip
import math
import sys
import tempfile
from pathlib import Path

from bench.measuring import finish, report
from bench.node_hours import jobfit

TARGETS = {"phases_eager": {"both": 45, "down": 66}, "phases_sarek": {"both": 45, "down": 57}}
UPDATES_PER_MINUTE = 120  # the steward's default, which `replay` does not apply


def rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.DictReader(file))


def by_job(table, column):
    series = collections.defaultdict(list)
    for row in table:
        series[row["job"]].append((float(row["t_s"]), float(row[column])))
    return series


def at(series, time):
    return series[bisect.bisect(series, (time, math.inf)) - 1][1]


def score(jobs, use, grants):
    """Reserved over asked, and use above the reservation over reserved, on the log's own run times."""
    asked = reserved = above = 0
    for job in jobs:
        used, held, elapsed = use[job["job"]], grants[job["job"]], float(job["end"]) - float(job["start"])
        asked += float(job["request_mib"]) * elapsed
        times = sorted({time for time, _ in used + held})
        for start, end in zip(times, [*times[1:], elapsed]):
            reserved += at(held, start) * (end - start)
            above += max(at(used, start) - at(held, start), 0) * (end - start)
    return reserved / asked, above / reserved


def busiest_minute(jobs, grants):
    minutes = ((float(job["start"]) + time) // 60 for job in jobs for time, _ in grants[job["job"]][1:])
    return max(collections.Counter(minutes).values(), default=0)


def measure(path, scratch):
    timelines, name = path.with_name(path.name.replace("jobs", "timelines")), path.name.partition("_jobs")[0]
    jobs, use, unfollowed = rows(path), by_job(rows(timelines), "mem_mib"), None
    for follow in (None, "both", "down"):
        options = ["--resize-pending", "--timelines", timelines, "--grants", scratch / "grants.csv"]
        result = jobfit("lean", "replay", path, *options, *(["--follow", follow] if follow else []))
        grants = by_job(rows(scratch / "grants.csv"), "mem_reserve_mib")
        share, above = score(jobs, use, grants)
        own_share, target = result["reserved_gbh"] / result["requested_gbh"], TARGETS.get(name, {}).get(follow)
        unfollowed = unfollowed or share
        print(f"{name}, {f'--follow {follow}' if follow else 'not followed'}: {result['changes']} changes")
        report("reserved memory-hours over those asked", 100 * share, "%", at_most=target)
        report("  by replay", 100 * own_share, "%", at_most=target)
        report("use above the reservation", 100 * above, "%", at_most=0.5)
        report("  by replay", result["above_pct"], "%", at_most=0.5)
        report("node-hours over those asked", 100 * result["node_hours"] / result["requested_node_hours"], "%")
        report("extra run time, if no job could borrow a CPU", result["extra_time_pct"], "%")
        if follow:
            report("memory-hours over those with no following", 100 * share / unfollowed, "%", at_most=99.99)
            report("changes in the busiest minute", busiest_minute(jobs, grants), "", at_most=UPDATES_PER_MINUTE)


def main(paths):
    with tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            measure(path, Path(scratch))
    finish()


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
