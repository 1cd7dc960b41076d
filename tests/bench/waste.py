"""The default policy beside simpler rules, on logs of real jobs: python -m bench.waste FILE...

The totals are of the Nextflow traces among them. Each compares rules that decide at the same moment.
"""

import collections
import contextlib
import heapq
import io
import json
import math
import statistics
import sys
from pathlib import Path

from bench.measuring import finish, report
from jobcore.records import Ending
from jobcore.site.model import Site
from jobfit.cli import dispatch
from jobfit.logs.log import Log
from jobfit.plan.replay.engine import ASSUMED_MIB
from jobfit.plan.replay.score import Score

COLD = 5  # runs, before which a rule leaves the request alone


def largest(runs):
    return 1.1 * max(peak for _, peak in runs)


def like_wr(runs):
    """The largest but for the top 5%, and at least the top five, rounded up to 100 MiB."""
    peaks = sorted(peak for _, peak in runs)
    dropped = max(len(peaks) // 20, 5)
    return 100 * math.ceil((peaks[-dropped - 1] if len(peaks) > dropped else peaks[-1]) / 100)


def like_vpa(runs):
    """The 90th percentile with a half-life of a day, plus 15%, and at least 250 MiB."""
    weighted = sorted((peak, 2 ** ((ended - runs[-1][0]) / 86400)) for ended, peak in runs)
    left = 0.9 * sum(weight for _, weight in weighted)
    for peak, weight in weighted:
        if (left := left - weight) <= 1e-9:
            return max(1.15 * peak, 250)
    raise AssertionError


def score_rule(kinds, rule, *, at_start):
    score = Score()
    for jobs in kinds:
        running, finished, value = [], [], None
        for time, job in sorted(
            ((max(j.submitted, j.started) if at_start else j.submitted, j) for j in jobs), key=lambda e: e[0]
        ):
            before = len(finished)
            while running and running[0][0] <= time:
                finished.append(heapq.heappop(running))
            value = rule(finished) if len(finished) > max(before, COLD - 1) else value
            asked = job.request.resources.memory_mib or ASSUMED_MIB
            score.count(asked, value or asked, job.peak_mib, job.elapsed_s)
            heapq.heappush(running, (job.ended, job.peak_mib))
    return score.to_json()


def replay(path, *options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert dispatch(["--policy", "default", "replay", "--json", *options, str(path)]) == 0
    return json.loads(output.getvalue())


def main(paths):
    traces = []
    for path in map(Path, paths):
        log, kinds = Log(path, Site()), collections.defaultdict(list)
        for job in log:
            if job.ending is Ending.COMPLETED and job.peak_mib:
                kinds[job.user, job.identity.digest].append(job)
        results = {"jobfit": (replay(path), replay(path, "--resize-pending"))}
        for rule in (largest, like_wr, like_vpa):
            results[rule.__name__] = [score_rule(kinds.values(), rule, at_start=late) for late in (False, True)]
        ours = results["jobfit"][1]
        print(
            f"{path.name}: {ours['jobs']} jobs, which waste {ours['requested_waste_gbh']:.1f} GB-hours as asked", end=""
        )
        print(f" ({ours['requested_undersized_pct']:.2f}% undersized); {ours['in_band_pct']:.1f}% in the band")
        for name, pair in results.items():
            cells = (f"{result['waste_gbh']:12.1f} ({result['undersized_pct']:5.2f}%)" for result in pair)
            print(f"    {name:<10}{' at submission,'.join(cells)} at the start")
        if log.format == "nextflow":
            traces.append(results)
    for late, moment in enumerate(("at submission", "with pending resize")):
        ratio = statistics.geometric_mean(
            t["jobfit"][late]["waste_gbh"] / t["largest"][late]["waste_gbh"] for t in traces
        )
        report(f"waste over that of largest x 1.1, both {moment}", 100 * ratio, "%")
        for name in ("jobfit", "largest"):
            undersized, jobs = (sum(t[name][late][key] for t in traces) for key in ("undersized", "jobs"))
            most = 0.5 if late and name == "jobfit" else None
            report(f"jobs undersized by {name} {moment}", 100 * undersized / jobs, "%", at_most=most)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])
