"""A job's limit, variables and id are its own, whatever Slurm's settings add or jobfit has taken."""

import os

from jobcache.records import Ending
from support import site
from support.kinds import OWN_LIMIT
from support.rig import wait_for

OVER = "workload hold 300 100 && echo survived"


def state_at_its_end(job):
    wait_for(lambda: site.show(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), f"job {job}", 200)
    return site.show(job)["JobState"]


def test_with_room_for_steps_a_job_that_jobfit_did_not_decide_on_ends_at_its_request():
    with site.room_for_steps():
        site.root("systemctl stop jobfit-submit.socket jobfit-submit")
        try:
            states = [state_at_its_end(site.sbatch("--mem=100 --wrap", OVER))]
        finally:
            site.root("systemctl start jobfit-submit.socket jobfit-submit")
        site.root("jobfit off")
        try:
            jobs = [site.sbatch("--mem=100 --wrap", OVER), site.sbatch("--mem=10000 --wrap", f"srun true; {OWN_LIMIT}")]
            states += map(state_at_its_end, jobs)
        finally:
            site.root("jobfit on")
    assert states == ["OUT_OF_MEMORY", "OUT_OF_MEMORY", "COMPLETED"]
    assert site.output(jobs[1]) == f"{10000 << 20}\n"  # Slurm had stopped at the node's size, short of 1000%


def test_the_cpus_that_max_mem_per_cpu_adds_do_not_multiply_the_limit():
    job = site.sbatch("--hold --mem-per-cpu=1600 --wrap", f"echo $SLURM_CPUS_ON_NODE; {OWN_LIMIT}")
    site.root("scontrol update PartitionName=main MaxMemPerCPU=400")  # after the decision, which so cannot know of it
    try:
        site.root(f"scontrol release {job}")
        state_at_its_end(job)
    finally:
        site.root("scontrol update PartitionName=main MaxMemPerCPU=0")
    assert site.output(job).split() == ["4", str(1600 << 20)]


def test_a_job_with_fewer_cpus_sees_its_memory_for_each_cpu_and_its_step_may_use_the_total():
    script = (
        "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_CPU; srun sh -c 'workload hold 250 100 && echo $SLURM_MEM_PER_CPU'"
    )
    with site.policy("rules: [{name: narrow, max: {cpus: 1}, over_max: clamp}]"):
        job = site.sbatch("-c 4 --mem-per-cpu=100 --wrap", script)
    assert (state_at_its_end(job), site.output(job).split()) == ("COMPLETED", ["1", "100", "100"])


def test_a_job_that_an_element_submits_is_recorded_as_itself():
    array = site.sbatch("-a 6-7 --wrap", "[ $SLURM_ARRAY_TASK_ID = 7 ] || sbatch --parsable --wrap true")
    site.wait(array)
    child = site.output(f"{array}_6").strip()
    assert [site.run_of(job).listed_id for job in (child, f"{array}_6")] == [child, f"{array}_6"]


def test_without_exit_records_a_failed_run_is_still_known_as_one():
    drop_in = f"/run/systemd/system/jobfit-sidecar.service.d/{os.getpid()}.conf"
    restart = "systemctl daemon-reload; systemctl restart jobfit-sidecar"
    setting = r"[Service]\nCapabilityBoundingSet=~CAP_NET_ADMIN CAP_SYS_PTRACE\n"  # so only Slurm can tell
    site.root(f"mkdir -p $(dirname {drop_in}); printf '{setting}' >{drop_in}; {restart}")
    try:
        runs = [site.run_of(job) for job in [site.sbatch("--wrap", f"sleep 1; exit {code}") for code in (0, 3)]]
    finally:
        site.root(f"rm {drop_in}; {restart}")
    assert [(run.ending, run.usage.tasks) for run in runs] == [(Ending.COMPLETED, None), (Ending.FAILED, None)]
