"""What jobfit leaves to LSF and to a site's own esub, and how it ends a job where the admin asks it to."""

import re

import pytest

from support.lab import rusage
from support.rig import wait_for

SITE_ESUB = """#!/bin/sh
. "$LSB_SUB_PARM_FILE" 2>/dev/null
echo "LSB_SUB_RES_REQ=\\"select[ncpus>0] $LSB_SUB_RES_REQ\\"" >>"$LSB_SUB_MODIFY_FILE"
echo 'LSB_SUB_PROJECT_NAME="from-site"' >>"$LSB_SUB_MODIFY_FILE"
"""


@pytest.mark.parametrize("shape", [("-M", 200, "{} hold 300 1500"), ("-n", 4, "-M", 200, "{} grow 480 1 4")], ids=str)
def test_a_job_that_lsf_lets_pass_its_limit_finishes(lsf, workload, shape):
    *options, command = shape
    output = lsf.rig.directory / f"past-{len(options)}"
    done = lsf.run("bsub", "-K", "-o", "/dev/null", *options, f"{command.format(workload)} && echo whole >{output}")
    assert (done.returncode, output.read_text()) == (0, "whole\n")


@pytest.mark.parametrize("shape", ["{} hold 300 60000", "{} hold 300 60000; echo next", "./trapping"])
def test_a_job_that_the_admin_has_ended_fails_and_says_why(lsf, workload, shape):
    script = lsf.rig.directory / "trapping"
    script.write_text(f"#!/bin/sh\ntrap '/bin/echo tidied; exit 0' INT TERM\n{workload} hold 300 60000\n")
    script.chmod(0o755)
    done = lsf.run("bsub", "-K", "-P", "bounded", "-M", 200, "-o", "%J.out", shape.format(workload))
    job = re.search(r"Job <(\d+)>", done.stdout + done.stderr)[1]
    lsf.wait(job)
    output = wait_for(lambda: (lsf.rig.directory / f"{job}.out").exists() and lsf.output(job))
    assert (done.returncode != 0, "Status <EXIT>" in lsf.show(job)) == (True, True)
    assert "passed its ceiling of 200 MiB" in output
    assert ("\ntidied\n" in output) == (shape == "./trapping")


@pytest.mark.parametrize("order", ["site jobfit", "jobfit site"])
def test_a_sites_own_esub_keeps_its_say_and_why_tells_what_lsf_holds(lsf, order):
    named = {**lsf.environment, "JOBFIT_SIGNATURE": order.replace(" ", "-")}
    runs = [lsf.finish(job) for job in [lsf.bsub(*rusage(4000), "sleep 1", env=named) for _ in range(3)]]
    lsf.rig.wait_until_learned(runs[0].signature, 3)
    esub = lsf.rig.hooks / "esub.site"
    esub.write_text(SITE_ESUB)
    esub.chmod(0o755)
    try:
        job = lsf.bsub("-H", *rusage(4000), "sleep", env={**named, "LSB_ESUB_METHOD": order})
    finally:
        esub.unlink()
    shown = lsf.show(job)
    held_mib = int(re.search(r"select\[ncpus>0\] rusage\[mem=(\d+)\]", shown)[1])
    decision = lsf.rig.job_history(re.search(r"jobfit=(\w+)", shown)[1]).decision
    assert ("Project <from-site>" in shown, decision.outcome.granted.reservation_mib) == (True, held_mib)
    assert held_mib < 100 if order == "site jobfit" else held_mib == 4000


def test_off_with_restore_gives_a_waiting_job_its_request_back(lsf):
    named = {**lsf.environment, "JOBFIT_SIGNATURE": "restored"}
    runs = [lsf.finish(job) for job in [lsf.bsub(*rusage(4000), "sleep 1", env=named) for _ in range(3)]]
    lsf.rig.wait_until_learned(runs[0].signature, 3)
    job = lsf.bsub("-H", *rusage(4000), "sleep 1", env=named)
    assert "rusage[mem=4000]" not in lsf.show(job)
    try:
        done = lsf.rig.jobfit("off", "--restore", env=lsf.environment)
    finally:
        lsf.rig.jobfit("on")
    assert re.search(rf"^{job} +reservation .* -> 4000 MiB", done.stdout, re.M), done
    assert "Requested Resources <rusage[mem=4000]>" in lsf.show(job)
