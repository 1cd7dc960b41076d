"""A real circuit simulation, through the installed esub and starter."""

import re

import pytest

from support.lab import CGROUPS, actions, rusage
from support.rig import ROOT, wait_for

NGSPICE = ("ngspice", "-b", ROOT / "examples/ladder.cir")


def test_a_simulation_runs_in_a_cgroup_and_waits_for_swap_under_a_tight_cap(rig, figure):
    job = rig.launch("-q", "capped", "-M", 4000, *rusage(24), *NGSPICE, user="alice")
    run = rig.finish(job)
    figure(f"a demand of {run.usage.demand_mib} MiB held to 24: {run.usage.swapin_delay_s} s of swap-in delay")
    assert re.search(r"^delay += +6\.84\d+e-09", job.output, re.M)
    assert run.cgroup.startswith("/jobfit/job-")
    assert run.usage.swapin_delay_s > 0
    assert actions(run, "resident-cap")
    wait_for(lambda: not list((CGROUPS / "jobfit").glob("job-*")), "the cgroups to go")


@pytest.mark.long
def test_the_next_submission_is_sized_from_the_runs_before(rig, workload):
    submission = ("-q", "learn", "-M", 4000, *rusage(4000), workload, "hold", 100, 500)
    runs = [rig.finish(job) for job in [rig.launch(*submission, user="alice") for _ in range(3)]]
    rig.wait_until_learned(runs[0].signature, 3, runs[0].uid)
    modify = rig.bsub(*submission, user="alice").modify
    assert 100 < int(modify["LSB_SUB_RES_REQ"].removeprefix("rusage[mem=").rstrip("]")) <= 1.5 * 100 + 64
    assert "LSB_SUB_RLIMIT_RSS" not in modify
    assert "LSB_SUB_RES_REQ" not in rig.bsub(*submission, user="bob").modify
