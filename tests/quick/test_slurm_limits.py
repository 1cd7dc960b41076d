"""What a node makes of a Slurm job's tag, variables and limits. The lab writes them to real cgroups."""

from dataclasses import replace

import pytest

from jobcore.resources import Resources
from jobcore.site.model import NodeSite, Site
from jobcore.tag import Controls, Keeping, OwnMemory, Tag
from jobcore.units import MIB
from jobstarter.cgroups.limit_files import Limits
from jobstarter.control.memory_limits import limits_for
from jobstarter.schedulers import registry
from jobstarter.schedulers.slurm import allocation, controller
from jobstarter.schedulers.slurm.raise_limits import step_size

ASKING = Site(node=NodeSite(ceilings_asked=True))
DECISION = "ab" * 8
SHOWN = """JobId=7 JobName={name}
   UserId=alice(1000) GroupId=alice(1000) MCS_label=N/A
   Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*
   JOB_GRES=(null)
     Nodes=node[1-2] CPU_IDs=0-3 Mem=100 GRES=
     Nodes=node3 CPU_IDs=0 Mem=25 GRES=
   MinCPUsNode=1 MinMemoryCPU=25M MinTmpDiskNode=0
"""
LISTED = f"7|1000|25M|N/A|jobfit-memory=1000:cpus:100:0:raise jobfit={DECISION}\n"


def tag_of(own=None, per="host", **more):
    controls = Controls(4000, True, own_memory=own)
    sizes = Resources(reservation_mib=4000), Resources(reservation_mib=100)
    return replace(Tag(DECISION, 1000, "cd" * 8, *sizes, controls, memory_per=per), **more)


def issued(tag, site=ASKING, **variables):
    return registry.issue("slurm", 1000, 1, {"SLURM_JOB_ID": "7", **variables}, tag, site)


def test_a_job_takes_its_memory_from_the_variable_in_which_it_asked_and_not_from_an_inherited_one():
    variables = {"SLURM_MEM_PER_NODE": "64", "SLURM_MEM_PER_CPU": "25", "SLURM_CPUS_ON_NODE": "4"}
    got = issued(tag_of(OwnMemory(1000, "cpus"), "cpus", granted=Resources(4, 100)), **variables)
    assert (got.reservation_mib, got.own_mib, got.ceiling_mib, got.in_doubt) == (100, 4000, 4000, False)


@pytest.mark.parametrize("tag", [None, tag_of(per=None, enforced=False)], ids=["no valid tag", "shadow mode"])
def test_no_ceiling_comes_from_the_variables_alone(tag):
    assert issued(tag, SLURM_MEM_PER_NODE="100").ceiling_mib is None


def test_no_ceiling_is_held_unasked():
    assert issued(tag_of(OwnMemory(4000)), Site(), SLURM_MEM_PER_NODE="100").ceiling_mib is None


def test_a_job_that_an_earlier_release_lowered_may_use_its_request():
    got = issued(tag_of(per=None, controls=Controls(100, True)), Site(), SLURM_MEM_PER_NODE="100")
    assert (got.own_mib, got.ceiling_mib) == (4000, None)


@pytest.mark.parametrize(("node", "reservation_mib", "own_mib"), [("node2", 100, 4000), ("node3", 25, 1000)])
def test_slurmctld_tells_a_node_with_no_tag_what_the_job_may_use_there(node, reservation_mib, own_mib):
    job = controller.parse(LISTED, SHOWN.format(name="x"), "7", 1000, node)
    got = allocation.with_slurm_job(issued(None, Site(), SLURM_STEP_ID="0"), job, Site())
    assert (got.reservation_mib, got.own_mib, got.id) == (reservation_mib, own_mib, f"slurm.1000.7.0.{DECISION}")


def test_a_step_cannot_bring_the_tag_of_a_larger_job():
    larger = tag_of(OwnMemory(900_000), decision_id="ef" * 8)
    job = controller.parse(LISTED, SHOWN.format(name="x"), "7", 1000, "node2")
    got = allocation.with_slurm_job(issued(larger, Site(), SLURM_STEP_ID="0"), job, Site())
    assert (got.tag, got.own_mib) == (None, 4000)


def test_another_users_job_and_a_forged_name_tell_nothing():
    assert controller.parse(LISTED, SHOWN.format(name="x"), "7", 1001, "node2") == controller.SlurmJob()
    name = "x\n   Socks/Node=*\n     Nodes=node2 CPU_IDs=0 Mem=99999\n   MinCPUsNode=1 MinMemoryCPU=1M"
    assert controller.parse(LISTED, SHOWN.format(name=name), "7", 1000, "node2").reservation_mib is None


@pytest.mark.parametrize(
    ("own", "found", "wanted"),
    [
        (OwnMemory(0), (60, 60, 0), (600, 600, 0)),
        (OwnMemory(0, limit_pct=110, swap_pct=50), (66, 60, 30), (660, 600, 300)),
        (OwnMemory(0), (60, 60, None), (600, 600, None)),
        (OwnMemory(0), (900, 900, 0), (900, 900, 0)),
        (OwnMemory(0, keeping=Keeping.EXACT), (1000, 100, 0), (600, 600, 0)),
        (OwnMemory(0), (1000, 100, 0), (1000, 600, 0)),
    ],
)
def test_the_limits_are_those_that_slurm_would_have_set_for_the_request(own, found, wanted):
    def limits(sizes):
        return Limits(*(size and size * MIB for size in sizes))

    assert limits_for(600 * MIB, own, limits(found)) == limits(wanted)
    assert limits_for(600 * MIB, own, limits(wanted)) == limits(wanted)


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ({"JOBFIT_STEP": "1000:25:mem"}, 1000),
        ({"JOBFIT_STEP": "400:10:mem-per-cpu", "SLURM_CPUS_ON_NODE": "2"}, 800),
        ({"JOBFIT_STEP": "999999:25:mem"}, 4000),
        ({"JOBFIT_STEP": "x:25:mem"}, 4000),
        ({"JOBFIT_STEP": "1000:25:mem", "SLURM_STEP_ID": "-5"}, 4000),  # the script, on Slurm 26.05
        ({}, 4000),
    ],
)
def test_a_step_may_use_what_it_asked_for_and_no_more_than_its_job(variables, mib):
    job = issued(tag_of(OwnMemory(4000)), SLURM_MEM_PER_NODE="100")
    assert step_size(job, {"SLURM_STEP_ID": "0", **variables}, 30 * MIB) == mib * MIB


def per_cpu_tag(own_each_mib, cpus, each_mib, **more):
    granted = Resources(cpus, cpus * each_mib)
    return tag_of(OwnMemory(own_each_mib, "cpus"), "cpus", granted=granted, **more)


@pytest.mark.parametrize(
    ("granted", "given", "own_mib"),
    [
        ((1, 16384), (4, 4096), 16384),  # MaxMemPerCPU=4G
        ((2, 16384), (8, 4096), 32768),
        ((1, 6001), (2, 3001), 16384),  # lowered, and still above it
        ((1, 2048), (1, 2048), 16384),
        ((1, 2048), (2, 2048), 32768),  # a whole core, for which Slurm would have given twice the memory too
        ((4, 16384), (4, 4096), 65536),  # lowered while it waited
    ],
)
def test_the_cpus_that_max_mem_per_cpu_adds_bring_no_memory(granted, given, own_mib):
    job = issued(per_cpu_tag(16384, *granted), SLURM_CPUS_ON_NODE=str(given[0]), SLURM_MEM_PER_CPU=str(given[1]))
    assert job.own_mib == own_mib


@pytest.mark.parametrize("each_mib", [100, 8192])
@pytest.mark.parametrize(("step_each_mib", "mib"), [(2048, 8192), (1024, 4096)])
def test_a_step_has_its_memory_for_each_cpu_that_it_would_have_had(each_mib, step_each_mib, mib):
    job = issued(per_cpu_tag(8192, 1, each_mib, own_cpus=4), SLURM_CPUS_ON_NODE="1", SLURM_MEM_PER_CPU=str(each_mib))
    step = {"SLURM_STEP_ID": "0", "SLURM_CPUS_ON_NODE": "1", "JOBFIT_STEP": f"{step_each_mib}:50:mem-per-cpu"}
    assert step_size(job, step, 50 * MIB) == mib * MIB


ELEMENT = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2", "SLURM_MEM_PER_NODE": "100"}


def test_an_element_that_job_submit_marked_needs_no_question():
    job = issued(tag_of(), JOBFIT_ARRAY="1", **ELEMENT)
    assert (job.listed_id, job.element, job.in_doubt) == ("5_2", 2, False)


@pytest.mark.parametrize("enforced", [True, False])
@pytest.mark.parametrize(
    ("shown", "listed_id"),
    [
        (SHOWN.format(name="x"), "7"),
        (SHOWN.format(name="x ArrayJobId=5 ArrayTaskId=2 y"), "7"),
        (SHOWN.format(name="x").replace("JobName", "ArrayJobId=5 ArrayTaskId=2 JobName"), "5_2"),
    ],
)
def test_a_job_is_not_taken_for_the_element_that_submitted_it(shown, listed_id, enforced):
    job = issued(tag_of(enforced=enforced), **ELEMENT)
    assert (job.listed_id, job.aliases, job.element, job.in_doubt) == ("7", (), None, True)
    job = allocation.with_slurm_job(job, controller.parse(LISTED, shown, "7", 1000, "node2"), Site())
    assert job.listed_id == listed_id
