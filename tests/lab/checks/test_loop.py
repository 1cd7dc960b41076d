"""A real circuit simulation, through the installed esub and starter."""

from support.lab import CGROUPS, actions, rusage
from support.rig import ROOT, wait_for

NGSPICE = ("ngspice", "-b", ROOT / "examples/ladder.cir")


def test_a_simulation_runs_in_a_cgroup_and_waits_for_swap_under_a_tight_cap(rig, figure):
    free = rig.launch("-M", 4000, *rusage(4000), *NGSPICE, user="alice")
    tight = rig.launch("-q", "capped", "-M", 4000, *rusage(16), *NGSPICE, user="alice")
    free_run, tight_run = rig.finish(free), rig.finish(tight)
    figure(f"swap-in delay: {free_run.usage.swapin_delay_s} s free, {tight_run.usage.swapin_delay_s} s in 16 MiB")
    results = [next(line for line in job.output.splitlines() if line.startswith("delay")) for job in (free, tight)]
    assert results[0] == results[1]
    assert free_run.cgroup.startswith("/jobfit/job-")
    assert free_run.usage.swapin_delay_s == 0
    assert tight_run.usage.swapin_delay_s > 0
    assert actions(tight_run, "resident-cap")
    assert abs(tight_run.usage.demand_mib - free_run.usage.demand_mib) <= 8
    wait_for(lambda: not list((CGROUPS / "jobfit").glob("job-*")), "the cgroups to go")


def test_the_next_submission_is_sized_from_the_runs_before(rig, workload):
    submission = ("-q", "learn", "-M", 4000, *rusage(4000), workload, "hold", 100, 500)
    runs = [rig.finish(job) for job in [rig.launch(*submission, user="alice") for _ in range(3)]]
    rig.wait_until_learned(runs[0].signature, 3, runs[0].uid)
    modify = rig.bsub(*submission, user="alice").modify
    assert 100 < int(modify["LSB_SUB_RES_REQ"].removeprefix("rusage[mem=").rstrip("]")) <= 1.5 * 100 + 64
    assert "LSB_SUB_RLIMIT_RSS" not in modify
    assert "LSB_SUB_RES_REQ" not in rig.bsub(*submission, user="bob").modify
