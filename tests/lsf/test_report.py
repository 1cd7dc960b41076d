"""`report` against what LSF itself holds: its hosts, its queues' defaults, and an owner's bmod."""

import re
import time

from support.rig import wait_for

ASKED = ("-R", "rusage[mem=4000]")


def pinned(lsf, name, mib, *options):
    """Returns the options for `lsf.bsub` of a new kind of job, which is given this much."""
    named = {"env": {**lsf.environment, "JOBFIT_SIGNATURE": name}}
    signature = lsf.finish(lsf.bsub(*options, "sleep 1", **named)).signature
    lsf.rig.wait_until_learned(signature, 1)
    lsf.rig.json("cache", "pin", "--json", signature, f"{mib}MiB")
    wait_for(lambda: "LSB_SUB_RES_REQ" in lsf.rig.bsub(*ASKED, "true", environment=named["env"]).modify, "the pin")
    return named


def report_of(lsf, submit):
    """The report of the jobs that `submit` returns, once they have ended."""
    time.sleep(1)
    since, jobs = time.strftime("%Y-%m-%dT%H:%M:%S"), submit()
    for job in jobs:
        lsf.finish(job)
    report = lsf.rig.json("report", "--json", "--since", since)
    assert (report["jobs"], report["warnings"]) == (len(jobs), [])
    return report


def test_an_owners_bmod_counts_as_the_request_on_the_clusters_own_host(lsf, tmp_path):
    named = pinned(lsf, tmp_path.name, 84, *ASKED)

    def submit():
        left, changed = lsf.bsub(*ASKED, "sleep 1", **named), lsf.bsub(*ASKED, "-H", "sleep 1", **named)
        assert lsf.run("bmod", "-R", "rusage[mem=3000]", changed).returncode == 0
        lsf.run("bresume", changed)
        return left, changed

    report = report_of(lsf, submit)
    assert (report["lowered"], [row["reason"] for row in report["not_lowered"]]) == (1, ["changed_by_owner"])
    assert report["on_default_node"] == 0
    assert re.search(rf" {report['node']['cpus']} ", lsf.run("lshosts", "-w").stdout)
    assert [account["project"] for account in report["accounts"]] == ["default"]


def test_a_queues_default_memory_is_the_request(lsf, tmp_path, workload):
    queue = ("-q", "jobfit_reserves")  # RES_REQ = rusage[mem=200]
    named = pinned(lsf, tmp_path.name, 50, *queue)
    report = report_of(lsf, lambda: [lsf.bsub(*queue, workload, "hold", 100, 2000, **named)])
    assert (report["lowered"], report["not_lowered"]) == (1, [])
    assert [(row["asked_mib"], row["granted_mib"]) for row in report["undersized_jobs"]] == [(200, 50)]
