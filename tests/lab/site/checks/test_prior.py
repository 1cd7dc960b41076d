"""The prior and the time estimate of `policies/lean.yaml`, on real Slurm."""

import pytest

from support import site
from support.lab import actions
from support.rig import wait_for

ASKING = "-c 4 --mem=4000"


@pytest.fixture(scope="module", autouse=True)
def _lean():
    with site.shipped_policy("lean"):
        yield


def held(options, script):
    """The job, and what Slurm shows of it."""
    job = site.sbatch(f"--hold {options}", script, directory=script.parent)
    return job, site.show(job)


def finish(where, *jobs):
    site.root(f"scontrol release {','.join(jobs)}")
    site.wait(*jobs)
    ended = [(site.show(job)["JobState"], (where / f"slurm-{job}.out").read_text()) for job in jobs]
    assert ended == [("COMPLETED", "done\n")] * len(jobs)


def test_a_users_first_job_of_a_new_kind_is_lowered_and_may_use_all_that_it_asked_for():
    where = site.directory("prior")
    earlier = [site.sbatch(ASKING, site.script(where / name, "sleep 21", name), directory=where) for name in "abc"]
    site.wait(*earlier)
    for job in earlier:
        site.wait_until_learned(site.run_of(job).signature, 1)
    new = site.script(where / "new", "workload hold 2200 3000 & srun --overlap -c 4 true; wait $! && echo done")
    job, shown = held(ASKING, new)
    assert (shown["NumCPUs"], shown["MinMemoryNode"]) == ("1", "2000M")  # one CPU's share of the node's memory
    finish(where, job)
    assert site.run_of(job).usage.demand_mib > 2200
    assert "the prior" in site.alice("jobfit", "why", job).stdout


@pytest.mark.long
def test_a_job_that_overruns_its_estimate_finishes_with_soft_limits_on_and_off():
    where, stock = site.directory("estimate"), (site.ETC / "slurm.conf").read_text()
    site.teach(("brief", "--mem=100 -t 5", "sleep 1"))
    overruns = site.script(where / "overruns", "sleep 125; echo done", "brief")
    soft = stock.replace("SchedulerParameters=", "SchedulerParameters=time_min_as_soft_limit,bf_interval=5,")
    with site.slurm_files({"slurm.conf": soft}):
        (first, shown), (second, _) = (held("--mem=100 -t 5", overruns) for _ in range(2))
        assert (shown["TimeMin"], shown["TimeLimit"]) == ("00:01:00", "00:05:00")
        own, shown = held("--mem=100 -t 5 --time-min=3", overruns)
        site.root(f"scancel {own}")
        assert shown["TimeMin"] == "00:03:00"
        finish(where, first)
    # The option has gone while a job waits, and Slurm cuts its limit to fit it in before a reservation.
    site.root("scontrol create reservation Reservation=course Nodes=node1 Users=root StartTime=now+110 Duration=10")
    try:
        third, shown = held("--mem=100 -t 5 -p both -w node2", overruns)
        assert shown["TimeMin"] == "N/A"
        site.root(f"scontrol release {second}")
        wait_for(lambda: site.show(second)["JobState"] == "RUNNING", "backfill to start the job")
        finish(where, third)
        site.wait(second)
    finally:
        site.root("scontrol delete Reservation=course")
    assert (site.show(second)["JobState"], bool(actions(site.run_of(second), "uncut"))) == ("COMPLETED", True)
