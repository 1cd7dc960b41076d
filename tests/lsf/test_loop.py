"""The loop through a real bsub."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from jobcore.records import Ending
from support.deciding import decide
from support.lab import is_close, rusage
from support.rig import ROOT, wait_for

NGSPICE = ("ngspice", "-b", ROOT / "examples/ladder.cir")


def test_a_simulation_is_measured_and_its_successor_resized(lsf):
    request = ("-M", 4000, "-R", "select[mem>4000] rusage[mem=4000] span[hosts=1]")
    runs = [lsf.finish(job) for job in [lsf.bsub(*request, *NGSPICE) for _ in range(3)]]
    lsf.rig.wait_until_learned(runs[0].signature, 3)
    job = lsf.bsub("-H", *request, *NGSPICE)
    shown = lsf.show(job)
    selected, reserved = map(int, re.search(r"select\[mem>(\d+)\] rusage\[mem=(\d+)\] span", shown).groups())
    demand = max(run.usage.demand_mib for run in runs)
    assert demand < selected == reserved <= 1.5 * demand + 64
    assert "MEMLIMIT" in shown
    wait_for(lambda: "R_predict" in lsf.rig.jobfit("why", job).stdout, "the decision of the held job")
    lsf.run("bresume", job)
    assert (lsf.finish(job).ceiling_mib, "delay" in lsf.output(job)) == (None, True)
    assert "rusage[mem=4000]" in lsf.show(lsf.bsub("-H", *request, "sort", "/dev/null"))


def test_the_teras_rules_reach_lsf(lsf):
    job = lsf.bsub("-P", "teras", "-M", 4096, *rusage(4096), "echo vmid=$PVM_VMID slots=$LSB_MCPU_HOSTS")
    shown, run = lsf.show(job), lsf.finish(job)
    assert re.search(rf"vmid={run.decision_id} slots=\S+ 4\b", lsf.output(job))
    assert "MEMLIMIT" not in shown
    assert re.search(r"RUNLIMIT\s+90\.0 min", shown)
    assert "rusage[mem=8192]" in lsf.show(lsf.bsub("-H", "-P", "teras", "-n", 8, "true"))
    refused = lsf.run("bsub", "-P", "teras", "-W", "360:00", "true")
    assert (refused.returncode != 0, refused.stdout) == (True, "")
    assert "walltime 15d is above the maximum of 14d" in refused.stderr


@pytest.mark.parametrize("shape", ["compound", "script", "script with no shebang"])
def test_every_shape_of_job_is_covered_whole(lsf, workload, shape):
    text = f"cd /tmp && A='x y' {workload} hold 20 300 | cat; {workload} hold 70 600; echo \"it's\" $((6 * 7)); exit 3"
    if shape == "compound":
        job = lsf.bsub(text)
    else:
        job = lsf.bsub(input=f"{'#!/bin/bash' if shape == 'script' else ''}\n#BSUB -M 200\n{text}\n")
    run = lsf.finish(job)
    assert is_close(run.usage.demand_mib, 70)
    assert run.usage.exit_code in (3, None)  # None without privilege
    assert "it's 42" in lsf.output(job)
    assert "exit code 3" in lsf.show(job)


def test_array_elements_are_runs_of_one_signature(lsf, workload):
    job = lsf.bsub("-J", "sweep[1-3]", workload, "hold", "2$LSB_JOBINDEX", 400)
    lsf.wait(job)
    runs = [lsf.rig.job_history(f"{job}[{index}]").run for index in (1, 2, 3)]
    assert len({run.signature for run in runs}) == 1
    assert [round(run.usage.demand_mib) for run in runs] == pytest.approx([21, 22, 23], abs=1)


def test_bmod_passes_through_and_raises_the_ceiling(lsf, workload):
    job = lsf.bsub("-H", "-P", "bounded", "-M", 30, *rusage(20), workload, "hold", 60, 1500)
    assert lsf.run("bmod", "-M", 300, job).returncode == 0
    assert "rusage[mem=20]" in lsf.show(job)
    lsf.run("bresume", job)
    run = lsf.finish(job)
    assert (run.ceiling_mib, run.ending.for_memory) == (300, False)
    assert lsf.finish(lsf.bsub("-P", "bounded", "-M", 30, workload, "hold", 60, 9000)).ending is Ending.CEILING


def test_a_pack_is_rewritten_line_by_line(lsf):
    (lsf.rig.directory / "pack").write_text("-H -P teras -n 2 true\n-H -P teras -n 3 true\n")
    jobs = re.findall(r"Job <(\d+)>", lsf.run("bsub", "-pack", "pack").stdout)
    lsf.submitted += jobs
    assert [re.search(r"rusage\[mem=(\d+)", lsf.show(job))[1] for job in jobs] == ["2048", "3072"]


@pytest.mark.parametrize(
    "words",
    [
        ["-n", "4", "-M", "800", "-R", "rusage[mem=100] span[hosts=1]", "-W", "1:30", "./solve", "two words", "it's"],
        ["-n", "2,8", "-J", "a[1-3]", "cd /tmp && ./solve | wc -l"],
        ["./solve", "in.dat", ">", "log"],
    ],
)
def test_explain_agrees_with_what_bsub_hands_the_esub(lsf, words):
    decision_id = re.search(r"jobfit=(\w+)", lsf.show(lsf.bsub("-H", *words)))[1]
    seen = lsf.rig.job_history(decision_id).decision
    explained = lsf.rig.json("explain", "--json", "--", "bsub", *words)
    assert (seen.requested, seen.signature) == (decide(["bsub", *words]).decision.requested, explained["signature"])


def test_doctor_compares_the_site_with_lsf_conf(lsf):
    assert "lsf.unit is MB" in lsf.rig.jobfit("doctor", env=lsf.environment).stdout


def test_a_submission_goes_through_once_with_the_service_gone(lsf):
    lsf.rig.stop("submit", signal.SIGKILL)
    try:
        job = lsf.bsub("-H", "-J", f"alone-{lsf.rig.directory.parent.name}", "-P", "teras", "-n", 2, "true")
    finally:
        lsf.rig.start("submit")
    assert "rusage[mem=2048]" in lsf.show(job)
    assert len(lsf.run("bjobs", "-J", f"alone-{lsf.rig.directory.parent.name}").stdout.splitlines()) == 2


def test_tune_runs_a_set_once(lsf, workload):
    lines = [f"echo {n} >>ran; {workload} hold 20 500" for n in range(5)]
    (lsf.rig.directory / "jobs").write_text("\n".join([*lines, "exit 3"]))
    options = ("--on", "lsf", "--node", os.uname().nodename, "--node-memory", "200MiB", "--slots", 4)
    result = json.loads(lsf.rig.jobfit("tune", "--json", "--jobs", "jobs", *options, env=lsf.environment).stdout)
    assert sorted((lsf.rig.directory / "ran").read_text().split()) == list("01234")
    assert [(job["line"], job["exit_code"]) for job in result["failed"]] == [(6, 3)]
    second_job = dict(line.split()[:2] for line in Path(result["directory"], "handles").read_text().split("\n")[1:])[
        "2"
    ]
    assert result["batches"][0]["demand_mib"] < lsf.finish(second_job).granted.reservation_mib < 200
