"""`jobfit off --restore` through a real bjobs and bmod, and a requeue whose brequeue fails."""

import os
import re
import shutil

import pytest

from support.lsf import QUEUE, Lsf
from support.rig import Rig, wait_for

LARGE = "jobfit_big"
POLICY = f"""
rules:
  - {{name: learned, reservation: predicted, cpus: predicted, min_runs: 1, signature: "{{name}}"}}
  - {{name: sized, match: {{queue: {LARGE}, granted: {{memory: {{max: 500MiB}}}}}}, set: {{queue: {QUEUE}}}}}
  - {{name: tied, match: {{project: tied}}, memory_limit: reservation}}
"""
ASKED = "select[mem>{0} && cs] span[hosts=1] rusage[mem={0}]"


@pytest.fixture(scope="module")
def lsf(tmp_path_factory):
    site = {"lsf": {"ibm": False}, "steward": {"interval": "1s"}}
    with Rig(tmp_path_factory.mktemp("restore"), POLICY, site) as rig:
        cluster = Lsf(rig)
        cluster.run("bkill", "0")  # `off --restore` would meet the jobs that other modules have left waiting
        run = cluster.finish(cluster.bsub(*request(4000), "sleep 3"))
        rig.wait_until_learned(run.signature, 1)
        yield cluster
        cluster.run("bkill", *cluster.submitted)
        assert "Traceback" not in "".join(map(rig.log, rig.services))


def request(mib, name="kind"):
    return "-J", name, "-n", 2, "-M", mib, "-R", ASKED.format(mib)


def shown(lsf, job):
    text = lsf.show(job)
    fields = (
        r"Requested Resources <(.*?)>[,;]",
        r"Queue <(\w+)>",
        r"Job Description <(?!jobfit=)(.*?)>",
        r"(\d+) Task",
    )
    return tuple(found and found[1] for found in (re.search(field, text) for field in fields))


def jobfit(lsf, *words):
    done = lsf.rig.jobfit(*words, env=lsf.environment)
    assert done.returncode == 0, done
    return done.stdout


def test_one_job_gets_everything_back_and_the_steward_leaves_it_so(lsf):
    described = lsf.bsub("-H", "-q", LARGE, "-Jd", "my own words", *request(4000), "sleep 3")
    array = lsf.bsub("-H", *request(4000, "kind[1-2]"), "sleep 3")
    lowered = shown(lsf, described)
    assert (lowered[0] != ASKED.format(4000), lowered[1]) == (True, QUEUE)
    assert "R_predict" in jobfit(lsf, "why", described)
    assert "Restored 1 waiting job" in jobfit(lsf, "off", "--restore", described)
    assert "Restored 1 waiting job" in jobfit(lsf, "off", "--restore", f"{array}[1]")
    assert shown(lsf, described) == (ASKED.format(4000), LARGE, "my own words", "2")
    assert shown(lsf, f"{array}[2]")[0] == lowered[0]
    lsf.run("bresume", f"{array}[2]")
    later = lsf.bsub("-H", *request(4000, "new"), "sleep 1")
    lsf.rig.start("steward")
    try:
        lsf.finish(lsf.bsub(*request(4000, "new"), "sleep 1"))
        wait_for(lambda: shown(lsf, later)[0] != ASKED.format(4000), "the steward to resize another job", 60)
    finally:
        lsf.rig.stop("steward")
    assert shown(lsf, f"{array}[1]") == (ASKED.format(4000), QUEUE, None, "2")
    lsf.run("bresume", described)
    assert lsf.finish(described).granted.reservation_mib == 4000


def test_jobs_with_descriptions_of_their_own_each_get_their_own_request(lsf):
    sizes = (4000, 3000, 3500)
    jobs = [lsf.bsub("-H", "-Jd", "mine", "-J", "kind", "-R", ASKED.format(mib), "sleep 3") for mib in sizes]
    assert not {shown(lsf, job)[0] for job in jobs} & set(map(ASKED.format, sizes))
    try:
        jobfit(lsf, "off", "--restore")
    finally:
        jobfit(lsf, "on")
    assert [shown(lsf, job)[0] for job in jobs] == list(map(ASKED.format, sizes))


def test_a_requeue_of_a_job_with_its_own_description_outlasts_a_failing_brequeue(lsf, workload, monkeypatch):
    directory = lsf.rig.directory
    (directory / "size").write_text("20")
    job = ("-J", "tied", "-P", "tied", "-R", "rusage[mem=400]", f"read size <size; {workload} hold $size 2000")
    lsf.rig.wait_until_learned(lsf.finish(lsf.bsub(*job)).signature, 1)
    (directory / "size").write_text("200")
    (directory / "bin").mkdir()
    real = shutil.which("brequeue")
    wrapper = directory / "bin/brequeue"
    wrapper.write_text(f'#!/bin/sh\n[ -e {directory}/mended ] && exec {real} "$@"\necho no; exit 1\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    lsf.rig.start("steward")
    try:
        killed = lsf.bsub("-r", "-Jd", "mine", *job)
        wait_for(lambda: "brequeue failed" in lsf.rig.log("steward"), "the first try", 60)
        jobfit(lsf, "off")
        (directory / "mended").touch()
        wait_for(lambda: "Status <DONE>" in lsf.show(killed), "the second attempt", 60)
    finally:
        lsf.rig.stop("steward")
        jobfit(lsf, "on")
    assert shown(lsf, killed)[0] == "rusage[mem=400]"
