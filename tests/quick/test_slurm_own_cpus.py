"""What a Slurm job is told at submission of the CPUs that are its own, and when it keeps more than it needs."""

import json

import pytest

from jobcache.learning.cpus import CpuNeed
from jobcore.site.cluster import Cluster, KnownQueue
from jobcore.site.model import Site
from support.deciding import counter_for, knowing

SERIAL = knowing(1000, elapsed_s=100, cpu_need=CpuNeed(5, steady_extras=()))
JOB = {"op": "slurm", "script": "#!/bin/sh\nsolve\n", "job.cpus_per_task": "8", "job.min_mem_per_node": "8000"}
FILTERED = {**JOB, "env.JOBFIT_HINT": ":"}
CLAMP = {"max": {"cpus": 4}, "over_max": "clamp"}


def reply(message, knowledge=SERIAL, site=Site(), **keys):  # noqa: B008
    rule = {"name": "lean", "reservation": "predicted", "cpus": "predicted", **keys}
    return counter_for(json.dumps({"rules": [rule]}), site, knowledge)(message)


@pytest.mark.parametrize(
    ("fields", "keys", "cpus", "own"),
    [
        ({}, {}, "1", "8:1:8000"),
        ({"job.num_tasks": "3", "job.min_nodes": "1", "job.max_nodes": "1"}, {}, "1", "8:3:8000"),
        ({}, CLAMP, "1", "4:1:8000"),
        ({"job.tres_per_node": "gres/gpu:1"}, {}, "1", "8:1:8000"),
        ({"job.tres_per_node": "gres/gpu:3"}, {}, "6", "8:1:8000"),
    ],
)
def test_a_lowered_job_and_its_admin_comment_carry_what_is_its_own(fields, keys, cpus, own):
    changes = reply({**FILTERED, **fields}, **keys)
    assert (changes["set.cpus_per_task"], changes["env.JOBFIT_OWN"]) == (cpus, own)
    assert f"jobfit-own={own} " in changes["set.admin_comment"]


def test_a_job_that_the_steward_may_lower_carries_it_too():
    changes = reply(FILTERED, knowledge=None)
    assert ("set.cpus_per_task" in changes, changes["env.JOBFIT_OWN"]) == (False, "8:1:8000")


def test_a_clamped_job_borrows_nothing_and_does_not_inherit_what_its_submitter_owns():
    changes = reply({**FILTERED, "env.JOBFIT_OWN": "64:1:100"}, cpus="keep", **CLAMP)
    assert (changes["set.cpus_per_task"], changes["env.JOBFIT_OWN"]) == ("4", "")


def test_a_job_that_did_not_pass_cli_filter_keeps_its_cpus():
    site = Site(clusters=(Cluster("slurm", (KnownQueue("main"),)),))
    with_filter, without = (
        reply({**job, "from_controller": "1", "job.partition": "main"}, site=site) for job in (FILTERED, JOB)
    )
    assert (with_filter["set.cpus_per_task"], "set.cpus_per_task" in without) == ("1", False)
    assert without["set.min_mem_per_node"] == "1000"
