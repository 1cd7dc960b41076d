"""A real Snakemake workflow through its Slurm executor, by the rollout page: a pilot, then ten times the input."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from support import site
from support.rig import ROOT, wait_for

POLICY = Path("/etc/jobfit/policy.yaml")
SNAKEMAKE = "/opt/snakemake/bin/snakemake --executor slurm --jobs 6 --forceall --seconds-between-status-checks 5"
OPTIONS = (
    "--slurm-init-seconds-before-status-checks 5 --set-threads index=2 align=2 call=2"
    " --default-resources slurm_account=science slurm_partition=main"
)
JOBS = 7


def run(where, scale):
    """Its results, its seconds, and for each of its jobs the state, the MiB asked for and reserved, and the CPUs."""
    assert site.alice(ROOT / "examples/workflow/make-inputs", scale, directory=where).returncode == 0
    began = time.monotonic()
    done = site.alice(*f"{SNAKEMAKE} {OPTIONS}".split(), directory=where)
    seconds = time.monotonic() - began
    assert done.returncode == 0, done.stderr[-3000:]
    jobs = re.findall(r"submitted with SLURM jobid (\d+)", done.stderr)
    asked = map(int, re.findall(r"^ +resources: .*\bmem_mb=(\d+)", done.stderr, re.M))
    rows = site.accounted(*jobs)
    cpus = site.root(f"sacct -nPX -o AllocCPUS -j {','.join(jobs)}").split()
    results = {path.name: path.read_bytes() for path in sorted(where.glob("results/*"))}
    return results, seconds, [(rows[job][0], mib, rows[job][2], int(n)) for job, mib, n in zip(jobs, asked, cpus)]


@pytest.fixture(autouse=True)
def _confined():
    with site.confined_to_real_cpus():
        yield


def test_a_pilot_and_then_ten_times_the_input(figure):
    where = site.directory("workflow")
    shutil.copy(ROOT / "examples/workflow/Snakefile", where)
    shutil.copy(ROOT / "policies/observe.yaml", POLICY)  # as the RPM leaves it
    with site.without_jobfit():
        expected, alone_s, _ = run(where, 10)
    assert len(expected) == 6
    assert expected["s1.vcf"].count(b"\ngenome\t") > 100

    since = time.time()
    _, _, pilot = run(where, 1)
    assert [(state, mib, cpus) for state, _, mib, cpus in pilot] == [("COMPLETED", job[1], 2) for job in pilot]

    shutil.copy(ROOT / "policies/lean.yaml", POLICY)
    time.sleep(30)
    results, lean_s, jobs = run(where, 10)
    figure(f"MiB asked, MiB reserved and CPUs: {[job[1:] for job in jobs]}; {alone_s:.0f} s alone, {lean_s:.0f} s lean")
    assert results == expected
    assert [job[0] for job in jobs] == ["COMPLETED"] * JOBS
    assert sum(job[2] for job in jobs) < sum(job[1] for job in jobs) / 2
    assert sum(reserved < asked and cpus == 1 for _, asked, reserved, cpus in jobs) > JOBS / 2
    assert lean_s < alone_s
    report_agrees_with_sacct(since, figure)


def report_agrees_with_sacct(since, figure):
    """Of the pilot and the enforced run. Slurm counts whole seconds, and from before a job's first command."""
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(since))
    listed = site.root(f"sacct -anPX --noconvert -S {start} -o Start,ElapsedRaw,AllocTRES,Account").splitlines()
    rows = [row for row in (line.split("|") for line in listed) if row[0] >= start]
    cpus, mib = map(int, site.root("sinfo -hn node1 -p main -o '%c %m'").split())
    held = [dict(part.split("=") for part in tres.split(",")) for _, _, tres, _ in rows]
    shares = [max(int(each["cpu"]) / cpus, int(each["mem"].rstrip("M")) / mib) for each in held]
    accounted = sum(share * int(row[1]) for share, row in zip(shares, rows)) / 3600

    def whole_report():
        report = json.loads(site.root(f"jobfit report --json --since {start}"))
        return report["jobs"] >= len(rows) and report

    report = wait_for(whole_report, "every run to be collected", 200)
    figure(f"report has {report['node_hours']:.5f} node-hours, and sacct {accounted:.5f}")
    assert (report["jobs"], len(rows)) == (2 * JOBS, 2 * JOBS)
    assert (report["node"], report["on_default_node"]) == ({"cpus": cpus, "memory_mib": mib, "gpus": 4}, 0)
    assert report["node_hours"] == pytest.approx(accounted, abs=0.1 * accounted + sum(shares) / 3600)
    assert {account["project"] for account in report["accounts"]} == {row[3] for row in rows}
    advice = json.loads(site.root(f"jobfit report --json --since {start} --user alice"))["advice"]
    assert [row["options"].partition("=")[0] for row in advice] == ["mem_mb"] * 3
