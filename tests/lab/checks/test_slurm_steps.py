"""Steps, hosts and ceilings on a real Slurm."""

import pytest

from jobcore.records import Ending
from jobcore.units import KIB, MIB
from support.lab import actions, is_close, is_frozen, slurm_node
from support.rig import wait_for


@pytest.mark.long
def test_srun_with_its_own_memory_and_cpus_works_inside_a_resized_job(slurm, workload):
    inner = slurm.script(f"echo $SLURM_MEM_PER_NODE; {workload} hold 30 300")
    script = slurm.script(f"#SBATCH --mem=2000 -c 4\nset -e\nsrun {inner}\nsrun --mem=1500 -c 4 {inner}")
    unchanged = slurm.output(f"{slurm.teach(script).job_aliases[0]}")
    job = slurm.sbatch("-J", "clamped", script)
    run = slurm.finish(job)
    assert (run.granted.cpus, run.granted.reservation_mib < 200) == (2, True)
    assert (slurm.output(job), run.usage.exit_code) == (unchanged, 0)


@pytest.mark.long
def test_a_script_that_only_cli_filter_can_read_tells_jobs_apart(slurm):
    def signature(text):
        with open("/run/home/alice/inner.sh", "w") as file:
            file.write(f"#!/bin/sh\n{text}\n")
        job = slurm.sbatch("--hold", "--wrap", "sh inner.sh")
        return slurm.rig.job_history(slurm.decision_id(job)).decision

    first, again, other = signature("aligner a.fq"), signature("aligner b.fq"), signature("sorter a.fq")
    assert first.signature == again.signature != other.signature
    assert first.label == "aligner"


@pytest.mark.long
def test_steps_side_by_side_add_up(slurm, workload):
    step = f"srun --exact -n 1 --mem=200 sh -c '{workload} readers 8 1; exec {workload} hold 100 6000'"
    run = slurm.finish(slurm.sbatch("-n", 2, "-N", 1, "--mem=400", "--wrap", f"{step} & {step} & wait"))
    assert 200 <= run.usage.demand_mib <= 225  # with srun and slurmstepd, which Slurm counts to the job too
    assert 32 * MIB - 8 * KIB <= run.usage.read_chars < 36 * MIB
    assert (run.incomplete, run.ending) == ((), Ending.COMPLETED)


@pytest.mark.long
def test_hosts_add_up(slurm, workload):
    script = f"srun {workload} hold 100 2000; srun {workload} hold 50 500; srun {workload} readers 4 1"
    job = slurm.sbatch("-p", "both", "-N", 2, "--mem=300", "--wrap", script)
    slurm.wait(job)
    run = wait_for(
        lambda: (r := slurm.rig.job_history(job).run).usage.read_chars >= 16 * MIB - 8 * KIB and r, "all parts"
    )
    assert (sorted(run.hosts), run.incomplete) == (["node1", "node2"], ())
    assert 200 <= run.usage.demand_mib <= 225
    assert len(slurm.rig.job_histories(job)) == 1


@pytest.mark.parametrize("trap", ["", "trap 'echo tidied; exit 0' TERM; "], ids=["plain", "with a trap that ends well"])
def test_where_the_admin_asks_the_users_request_is_the_ceiling(slurm, workload, trap):
    job = slurm.sbatch("--mem=60", "--wrap", f"{trap}{workload} hold 100 20000; sleep 20; echo survived")
    assert slurm.finish(job).ending is Ending.CEILING
    assert slurm.show(job)["JobState"] == ("CANCELLED" if trap else "FAILED")
    assert "survived" not in slurm.output(job)
    assert "ceiling of 60 MiB. Ask for more memory." in slurm.output(job)
    assert ("tidied" in slurm.output(job)) == bool(trap)


def test_shadow_mode_kills_nothing(slurm, workload):
    job = slurm.sbatch("-J", "shadowed", "--mem=100", "--wrap", f"{workload} hold 200 1500 && echo survived")
    run = slurm.finish(job)
    assert (run.ending, run.ceiling_mib, run.actions, slurm.output(job)) == (Ending.COMPLETED, None, (), "survived\n")


@pytest.mark.parametrize(("asks", "ceiling_mib"), [("", 100), ("--mem-per-cpu=150", 150)])
def test_a_job_does_not_inherit_the_ceiling_of_the_one_that_submits_it(slurm, workload, asks, ceiling_mib):
    outer = slurm.sbatch("--mem=40", "--wrap", f"sbatch --parsable {asks} --wrap '{workload} hold 70 1500'")
    slurm.wait(outer)
    run = slurm.finish(slurm.output(outer).strip())
    assert (run.ending, run.ceiling_mib) == (Ending.COMPLETED, ceiling_mib)


def test_a_job_with_no_request_has_the_partitions_default_for_its_ceiling(slurm, workload):
    run = slurm.finish(slurm.sbatch("--wrap", f"{workload} hold 50 300"))
    assert (run.ceiling_mib, run.ending) == (100, Ending.COMPLETED)


@pytest.mark.long
def test_an_owner_who_raises_a_pending_jobs_memory_raises_its_ceiling(slurm, workload):
    job = slurm.sbatch("--hold", "--mem=60", "--wrap", f"{workload} hold 100 2000")
    slurm.run("scontrol", "update", f"JobId={job}", "MinMemoryNode=300")
    slurm.run("scontrol", "release", job)
    run = slurm.finish(job)
    assert (run.ceiling_mib, run.ending) == (300, Ending.COMPLETED)


@pytest.mark.long
def test_a_step_of_an_allocation_is_held_to_the_allocations_memory(slurm, workload):
    step = f"srun --mem=20 sh -c 'echo $SLURM_JOB_ID; exec {workload} hold 80 4000'"
    done = slurm.run("salloc", "--mem=200", "sh", "-c", step)
    run = slurm.finish(done.stdout.strip())
    assert (done.returncode, run.ceiling_mib, run.signature) == (0, 200, None)
    assert is_close(run.usage.demand_mib, 80)
    assert slurm.rig.job_history(run.job_id).decision.requested.reservation_mib == 200


@pytest.mark.long
def test_the_guard_freezes_a_slurm_job_and_scancel_still_ends_it(slurm, workload):
    rig = slurm.rig
    rig.write_policy("rules: [{name: tight, reservation: 8MiB}]")
    wait_for(lambda: slurm.show(slurm.sbatch("--hold", "--mem=200", "--wrap", "true"))["MinMemoryNode"] == "8M")
    node = slurm_node()
    node.resize(node.used_mib() + 64)
    try:
        jobs = [
            slurm.sbatch("--mem=200", "--wrap", f"echo $$; exec {workload} paced 20 100 20 100000") for _ in range(6)
        ]
        pids = {job: int(wait_for(lambda job=job: _output(slurm, job))) for job in jobs}
        frozen = wait_for(lambda: next((job for job in jobs if is_frozen(pids[job])), None), "the guard to freeze")
        slurm.run("scancel", frozen)
        run = slurm.finish(frozen)
        slurm.run("scancel", *jobs)
        for job in jobs:
            slurm.wait(job)
    finally:
        node.resize(None)
        rig.write_policy(slurm.policy)
    assert actions(run, "frozen")
    assert run.ending is Ending.SIGNALLED
    assert slurm.run("sinfo", "-h", "-p", "main", "-o", "%t").stdout.strip() == "idle"


def _output(slurm, job):
    try:
        return slurm.output(job)
    except FileNotFoundError:
        return None
