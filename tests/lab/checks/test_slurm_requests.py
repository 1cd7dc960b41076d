"""With AllowedRAMSpace=1000, a job's limit, variables and id are its own, whatever Slurm adds or jobfit has taken."""

import os

import pytest

from jobcore.records import Ending
from jobcore.site.model import Site
from jobstarter.schedulers.slurm import controller

pytestmark = pytest.mark.long  # they are for sites that still have a raised AllowedRAMSpace


@pytest.fixture(scope="module")
def jobs(slurm, workload):
    """The ids of jobs that have ended, by kind. Each that prints `survived` has held 150 MiB."""
    hold = f"{workload} hold 150 100 && echo survived"
    each = "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_CPU"
    with slurm.constrained(1000):
        ids = {
            "shadow": slurm.sbatch("-J", "shadowed", "--mem=60", "--wrap", hold),
            "cut": slurm.sbatch(
                "-J", "clamped", "-c", 4, "--mem-per-cpu=50", "--wrap", f"{each}; srun sh -c '{each}; {hold}'"
            ),
            "array": slurm.sbatch("-a", 7, "-o", "element", "--wrap", "sbatch --parsable --wrap 'exit 3'"),
            "split": slurm.sbatch("--hold", "--mem-per-cpu=80", "--wrap", f"{each}; {hold}"),
        }
        for kind in ("shadow", "cut", "array"):
            slurm.wait(ids[kind])
        with open("/run/home/alice/element") as file:
            ids["child"] = file.read().strip()
        slurm.wait(ids["child"])
        slurm.run("scontrol", "update", "PartitionName=main", "MaxMemPerCPU=20", user="slurm")  # after the decision
        slurm.run("scontrol", "release", ids["split"])
        slurm.wait(ids["split"])
        slurm.run("scontrol", "update", "PartitionName=main", "MaxMemPerCPU=0", user="slurm")
        slurm.rig.jobfit("off")
        try:
            ids["off"] = slurm.sbatch("--mem=60", "--wrap", f"srun echo step; srun {hold}")
            slurm.wait(ids["off"])
        finally:
            slurm.rig.jobfit("on")
        yield ids


@pytest.mark.parametrize(("kind", "start"), [("shadow", ""), ("off", "step\n"), ("split", "4 20\n")])
def test_a_job_over_its_request_is_killed_for_memory(slurm, jobs, kind, start):
    output = slurm.output(jobs[kind])
    assert (output.startswith(start), "survived" in output, "oom" in output.lower()) == (True, False, True), output


def test_a_job_with_fewer_cpus_sees_its_memory_for_each_and_its_step_may_use_the_total(slurm, jobs):
    assert slurm.output(jobs["cut"]) == "2 50\n2 50\nsurvived\n"


def test_a_job_that_an_element_submits_is_recorded_as_itself(slurm, jobs):
    element, child = (slurm.finish(jobs[kind]) for kind in ("array", "child"))
    assert (element.listed_id, child.listed_id) == (f"{jobs['array']}_7", jobs["child"])


def test_slurm_tells_the_ending_of_a_job_and_its_allowed_ram_space(slurm, jobs):
    uid = os.stat("/run/home/alice").st_uid
    endings = [controller.ask_ending(Site(), jobs[kind], uid, 0) for kind in ("array", "child")]
    assert (endings, controller.ask_allowed_ram_pct(Site())) == ([Ending.COMPLETED, Ending.FAILED], 1000)
